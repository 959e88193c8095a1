import numpy as np
import pytest
from PIL import Image

from morphoslide.core.errors import InputError
from morphoslide.training.annotated_images import read_annotated_images

RGB = np.random.default_rng(0).integers(0, 255, (4, 6, 3), np.uint8)
IDS = np.tile(np.array([0, 700, 700, 0, 3, 60000], np.uint16), (4, 1))


@pytest.fixture
def read_images(tmp_path):
    for name, array in {"a.png": RGB, "ids.png": IDS, "small.png": IDS[:2]}.items():
        Image.fromarray(array).save(tmp_path / name)

    def read_images(text, split=None):
        (tmp_path / "index.csv").write_text(text)
        return list(read_annotated_images(tmp_path / "index.csv", split))

    return read_images


def test_ids_are_renumbered_and_group_defaults_to_image_name(read_images):
    (image,) = read_images("image,labels,mpp\na.png,ids.png,0.25")
    assert np.array_equal(image.rgb, RGB)
    assert image.labels[0].tolist() == [0, 2, 2, 0, 1, 3]
    assert (image.mpp, image.group) == (0.25, "a")


def test_split_selects_rows(read_images):
    text = "image,labels,mpp,group,split\na.png,ids.png,0.5,007,train\na.png,ids.png,0.5,7,test"
    assert [image.group for image in read_images(text, "train")] == ["007"]
    with pytest.raises(InputError, match="Its splits are: test, train"):
        read_images(text, "tset")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("a.png,ids.png,", "need a value"),
        ("a.png,ids.png,-1", "above zero"),
        ("a.png,gone.png,0.5", "gone.png cannot be read"),
        ("a.png,small.png,0.5", "same size"),
        ("a.png,a.png,0.5", "colours are not ids"),
    ],
)
def test_invalid_rows_are_rejected(read_images, row, message):
    with pytest.raises(InputError, match=message):
        read_images(f"image,labels,mpp\n{row}")


def test_na_group_falls_back_to_image_name(read_images):
    assert read_images("image,labels,mpp,group\na.png,ids.png,0.25,NA")[0].group == "a"
