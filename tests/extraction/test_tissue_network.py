import numpy as np
import pytest

from morphoslide.core.errors import InputError
from morphoslide.core.grid import Box, compute_fine_patch_px
from morphoslide.core.networks import Weights
from morphoslide.extraction.tissue_network import TissueNetwork
from morphoslide.nuclei.columns import CELL_TYPES
from morphoslide.nuclei.segmenters import TISSUE_NETWORK, load_weights


def test_network_types_only_small_dark_discs_as_lymphocytes():
    y, x = np.indices((240, 480))
    discs = (np.hypot(y % 16 - 8, x % 16 - 8) < 5.5) & (x < 240)
    rgb = np.where(discs[..., None], (50, 25, 100), (230, 170, 205)).astype(np.uint8)
    box = Box(1003, 2005, 480, 240)
    output = TissueNetwork(Weights.from_path(TISSUE_NETWORK)).run_inference(rgb, box, box, 40)
    embeddings = output.sample_embeddings(np.array([[120.5, 120.5], [400, 120]]) + np.array([box.x, box.y]))
    assert [CELL_TYPES[kind] == "lymphocyte" for kind in embeddings[:, :3].argmax(axis=1)] == [True, False]
    assert output.sample_embeddings(np.zeros((0, 2))).shape == (0, embeddings.shape[1])


def test_patches_are_at_most_20_um():
    assert [compute_fine_patch_px(mpp) for mpp in (0.1, 0.263, 0.5, 0.526, 1)] == [200, 76, 40, 38, 20]


def test_tissue_network_rejects_segmentation_weights():
    with pytest.raises(InputError, match="another kind"):
        TissueNetwork(load_weights("unet"))
