import numpy as np
import pytest

from morphoslide.nuclei.objects import resize_labels


def render_disc(side):
    y, x = (np.indices((side, side)) + 0.5) / side
    return 7 * (np.hypot(x - 0.46, y - 0.53) < 0.3)


@pytest.mark.parametrize("side", [48, 67, 96])
def test_upsampling_is_more_accurate_than_nearest_neighbour(side):
    nearest = ((np.arange(side) + 0.5) * 24 / side).astype(int)
    smooth = resize_labels(render_disc(24), (side, side))
    blocky = render_disc(24)[nearest][:, nearest]
    assert np.sum(smooth != render_disc(side)) < np.sum(blocky != render_disc(side))
    assert smooth.sum() == pytest.approx(render_disc(side).sum(), rel=0.03)


def test_downsampling_takes_majority_id():
    labels = np.random.default_rng(0).choice([0, 5], (30, 12))
    votes = (labels == 5).reshape(10, 3, 4, 3).sum(axis=(1, 3))
    assert np.array_equal(resize_labels(labels, (10, 4)), 5 * (votes > 4))


def test_touching_nuclei_keep_their_ids_and_border():
    assert resize_labels(np.array([[1, 1, 9, 9]]), (2, 8)).tolist() == [[1] * 4 + [9] * 4] * 2
