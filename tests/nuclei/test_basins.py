import numpy as np
import pytest
from scipy import ndimage

from morphoslide.nuclei.unet import label_peaks

LEVELS = np.arange(256.0)


def label_heights(heights, prominence=1, min_peak=0, min_pixel_count=1):
    bordered = np.pad(np.array(heights, np.uint8, ndmin=2), 1)
    return label_peaks(
        bordered, LEVELS, prominence=prominence, min_peak=min_peak, min_pixel_count=min_pixel_count
    )


def test_label_peaks_splits_only_at_deep_saddle():
    ridge = [5, 90, 60, 50, 80, 5]
    assert label_heights(ridge, prominence=30).tolist() == [[1, 1, 1, 2, 2, 2]]
    assert label_heights(ridge, prominence=31).tolist() == [[1] * 6]


def test_label_peaks_removes_low_and_small_basins():
    assert label_heights([9, 9, 9, 0, 50, 0, 50, 40], min_peak=10, min_pixel_count=2).tolist() == [
        [0] * 6 + [1, 1]
    ]


@pytest.mark.parametrize("seed", range(3))
def test_each_prominent_peak_has_one_connected_basin(seed):
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(50, 60)), 1.5)
    heights = np.clip(40 + 300 * field, 0, 255).astype(np.uint8)
    labels = label_heights(heights, prominence=20)
    # A peak is prominent if it is the maximum of its connected component above (height - prominence).
    prominent_count = 0
    for height in np.unique(heights[heights > 0]).tolist():
        components, count = ndimage.label(heights > max(0, height - 20))
        prominent_count += np.sum(ndimage.maximum(heights, components, np.arange(1, count + 1)) == height)
    assert labels.max() == prominent_count > 10
    assert np.array_equal(labels > 0, heights > 0)
    assert all(ndimage.label(labels == label)[1] == 1 for label in range(1, prominent_count + 1))
