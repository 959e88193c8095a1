import pytest
import shapely

import morphoslide
from morphoslide import analysis
from morphoslide.nuclei.segmenters import SegmentationSettings, load_weights
from morphoslide.slides.reader import open_array
from morphoslide.synthetic.render import render_field


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    path = tmp_path_factory.mktemp("cache") / "nuclei.h5"
    slide = open_array(render_field("tumour", size_um=150, mpp=0.5)[0], 0.5)
    segmentation = SegmentationSettings("unet", load_weights("unet"), 0.5)
    analysis.extract_features(path, slide, analysis.find_tissue(slide), segmentation, 1000)
    return path


@pytest.mark.parametrize("rows", [slice(None), slice(5, 40, 3), slice(3, 3)])
def test_read_outlines_has_the_index_of_read_nuclei(cache, rows):
    nuclei = morphoslide.read_nuclei(cache, rows)
    outlines = morphoslide.read_outlines(cache, rows)
    assert outlines.index.equals(nuclei.index)
    for nucleus_id, nucleus in nuclei.iterrows():
        assert outlines[nucleus_id].centroid.distance(shapely.Point(nucleus["x"], nucleus["y"])) < 1
