from functools import cache

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

import morphoslide
from morphoslide.cli import main
from morphoslide.core.errors import InputError
from morphoslide.nuclei.classical.clumps import label_nuclei
from morphoslide.nuclei.classical.references import read_references
from morphoslide.nuclei.objects import find_objects
from morphoslide.nuclei.scores import score_labels
from morphoslide.nuclei.segmenters import SEGMENTERS, load_weights
from morphoslide.slides.sample import TissueSample
from morphoslide.synthetic.render import render_field

parametrise_methods = pytest.mark.parametrize("method", ["otgr", "srcd", "mrgc"])


@cache
def render_cached_field(kind, mpp=0.5, nuclei=True, seed=0):
    return render_field(kind, size_um=160, mpp=mpp, seed=seed, nuclei=nuclei)


@cache
def prepare_segmenter(method, mpp=0.5):
    patches = [render_cached_field(kind, mpp)[0] for kind in ("tumour", "stroma", "necrosis")]
    sample = TissueSample(patches, [np.ones(patch.shape[:2], bool) for patch in patches], np.full(3, 243.0))
    return SEGMENTERS[method].prepare_segmenter(lambda: sample, mpp, load_weights(method))


def count_nuclei(labels):
    return len(find_objects(labels))


@parametrise_methods
@pytest.mark.parametrize("kind", ["tumour", "stroma", "necrosis"])
def test_segment_finds_synthetic_nuclei(method, kind):
    rgb, truth = render_cached_field(kind)
    assert score_labels(truth, morphoslide.segment(rgb, mpp=0.5, method=method))["f1"] > 0.85


@parametrise_methods
@pytest.mark.parametrize("kind", ["tumour", "stroma", "necrosis", "glass"])
def test_segment_finds_no_nuclei_in_acellular_tissue(method, kind):
    rgb, _ = render_cached_field(kind, nuclei=False)
    assert count_nuclei(morphoslide.segment(rgb, mpp=0.5, method=method)) <= 1
    assert count_nuclei(prepare_segmenter(method).find_nuclei(rgb)) <= 1


@parametrise_methods
def test_nucleus_count_is_independent_of_mpp(method):
    coarse, fine = (
        count_nuclei(prepare_segmenter(method, mpp).find_nuclei(render_cached_field("tumour", mpp)[0]))
        for mpp in (0.5, 0.25)
    )
    assert coarse > 50
    assert fine == pytest.approx(coarse, rel=0.05)


@parametrise_methods
def test_window_gives_same_nuclei_where_clumps_cross_it(method):
    # Overlaid fields give clumps of every shape, and sheets that extend beyond the halo.
    rgb = np.minimum.reduce([render_cached_field("tumour", seed=seed)[0] for seed in range(3)])
    halo = -(-round(prepare_segmenter(method).halo_um / 0.5) // 16) * 16

    def find_central_nuclei(corner, end):
        labels = prepare_segmenter(method).find_nuclei(rgb[corner:end, corner:end].copy())
        objects = find_objects(labels)
        inside = ((objects.centroids + corner >= 96) & (objects.centroids + corner < 224)).all(axis=1)
        for label in objects.ids[inside]:
            nucleus = labels == label
            assert ndimage.label(nucleus)[1] == 1
            assert (ndimage.binary_fill_holes(nucleus) == nucleus).all()
        return {(np.argwhere(labels == label) + corner).tobytes() for label in objects.ids[inside]}

    expected = find_central_nuclei(0, 320)
    assert len(expected) > 15
    assert find_central_nuclei(96 - halo, 224 + halo) == expected


@parametrise_methods
@pytest.mark.parametrize("shape", [(1, 1), (1, 40), (40, 1), (33, 17)])
@pytest.mark.parametrize("grey", [0, 128, 255])
def test_tiny_and_flat_images_have_no_nuclei(method, shape, grey):
    labels = morphoslide.segment(np.full((*shape, 3), grey, np.uint8), mpp=0.5, method=method)
    assert labels.shape == shape
    assert not labels.any()


@pytest.mark.parametrize(
    ("colour", "radius", "is_nucleus"),
    [
        ((90, 70, 150), 8, True),
        ((90, 70, 150), 45, False),  # a sheet
        ((205, 140, 195), 8, False),  # too faint
        ((180, 40, 60), 8, False),  # blood
        ((70, 50, 60), 8, False),  # dust
    ],
)
def test_label_nuclei_filters_by_size_and_colour(colour, radius, is_nucleus):
    mask = np.hypot(*np.mgrid[-60:60, -60:60]) < radius
    rgb = np.where(mask[..., None], colour, (220, 150, 200)).astype(np.uint8)
    assert label_nuclei(mask.astype(np.uint8), rgb, 0.5).any() == is_nucleus


def fit_references(directory, relabel=lambda labels: labels, output="library.h5"):
    rows = ["image\tlabels\tmpp\tgroup"]
    for seed, mpp in enumerate((0.5, 0.25)):
        rgb, labels = render_field("tumour", size_um=50, mpp=mpp, seed=seed + 5)
        Image.fromarray(rgb).save(directory / f"{seed}.png")
        Image.fromarray(relabel(labels).astype(np.uint16)).save(directory / f"{seed}_labels.png")
        rows.append(f"{seed}.png\t{seed}_labels.png\t{mpp}\tslide{seed}")
    (directory / "index.tsv").write_text("\n".join(rows))
    return main(["fit-references", str(directory / "index.tsv"), "--output", str(directory / output)])


def test_fit_references_is_reproducible_and_usable(tmp_path):
    assert fit_references(tmp_path) == fit_references(tmp_path, output="again.h5") == 0
    library = tmp_path / "library.h5"
    assert library.read_bytes() == (tmp_path / "again.h5").read_bytes()
    references = read_references(load_weights("mrgc", library))
    assert [reference.name for reference in references] == ["slide0", "slide1"]
    rgb, truth = render_cached_field("tumour")
    for method in ("srcd", "mrgc"):
        labels = morphoslide.segment(rgb, mpp=0.5, method=method, segmenter_file=library)
        assert score_labels(truth, labels)["f1"] > 0.85
        assert (labels != morphoslide.segment(rgb, mpp=0.5, method=method)).any()


@pytest.mark.parametrize(
    ("relabel", "message"), [(np.zeros_like, "has 0 um^2 of nuclei"), (np.logical_not, "is 0 the background")]
)
def test_fit_references_rejects_empty_or_inverted_labels(tmp_path, capsys, relabel, message):
    assert fit_references(tmp_path, relabel) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "library.h5").exists()


def test_segment_rejects_invalid_reference_library(tmp_path):
    (tmp_path / "weights.onnx").write_text("not HDF5")
    for name, message in (("weights.onnx", "not HDF5"), ("missing.h5", "does not exist")):
        with pytest.raises(InputError, match=message):
            morphoslide.segment(
                render_cached_field("glass")[0], mpp=0.5, method="mrgc", segmenter_file=tmp_path / name
            )
