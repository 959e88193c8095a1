import numpy as np
from scipy import ndimage
from scipy.stats import multivariate_normal
from sklearn.mixture import GaussianMixture

from morphoslide.nuclei.classical import local_colours
from morphoslide.nuclei.classical.mrgc import MAX_PRIOR_LOG_ODDS, GlobalPrior
from morphoslide.nuclei.classical.references import (
    Mixture,
    build_colour_map,
    compute_blob_response,
    compute_colour_ranks,
    compute_log_blue_ratio,
    read_references,
)
from morphoslide.nuclei.segmenters import load_weights
from morphoslide.synthetic.render import render_field

IDENTITY_COLOUR_MAP = np.tile(np.arange(256), (3, 1))


def test_colour_map_inverts_stain_shift_regardless_of_pixel_counts():
    reference = np.random.default_rng(0).integers(60, 200, (5000, 3)).astype(np.uint8)
    shifted = reference + np.array([40, 0, 15], np.uint8)
    mostly_one_colour = np.concatenate([shifted, shifted[:1].repeat(50_000, axis=0)])
    colours = build_colour_map(compute_colour_ranks(mostly_one_colour), compute_colour_ranks(reference))
    np.testing.assert_allclose(colours[range(3), shifted], reference, atol=0.05)


def test_mixture_densities_match_scikit_learn():
    points = np.random.default_rng(0).gamma(2, 20, (300, 3))
    model = GaussianMixture(3, random_state=0).fit(points)
    mixture = Mixture(model.weights_, model.means_, model.covariances_)
    np.testing.assert_allclose(mixture.compute_log_density(points * 9), model.score_samples(points * 9))


def test_blob_response_is_scaled_laplacian_of_log_blue_ratio():
    rgb, _ = render_field("tumour", size_um=40, mpp=0.25, seed=0)
    r, g, b = rgb.astype(float).transpose(2, 0, 1)
    ratio = np.log1p(100 * b / (1 + r + g) * 256 / (1 + r + g + b))
    np.testing.assert_allclose(compute_log_blue_ratio(rgb, IDENTITY_COLOUR_MAP), ratio, rtol=1e-5)
    expected = 16 * ndimage.gaussian_laplace(ratio - ratio.mean(), 4, mode="mirror")
    actual = compute_blob_response(ratio.astype(np.float32), 0.25)
    np.testing.assert_allclose(actual, expected, atol=0.03 * np.abs(expected).max())


def test_global_prior_tables_match_reference_priors():
    rgb, _ = render_field("tumour", size_um=100, mpp=0.5, seed=0)
    pixels = rgb.reshape(-1, 3)
    reference = read_references(load_weights("mrgc"))[0]
    prior = GlobalPrior.from_references(pixels, [reference])
    normalised = build_colour_map(compute_colour_ranks(pixels), reference.ranks)[range(3), pixels]
    exact = reference.colour.compute_log_odds(normalised).clip(-MAX_PRIOR_LOG_ODDS, MAX_PRIOR_LOG_ODDS)
    assert np.corrcoef(prior.compute_colour_log_odds(rgb).ravel(), exact)[0, 1] > 0.9
    responses = np.linspace(-0.2, 0.2, 41, dtype=np.float32)[:, None]
    np.testing.assert_allclose(
        prior.compute_blob_log_odds(responses).ravel(), reference.blob.compute_log_odds(responses), atol=0.01
    )


def test_local_log_odds_match_gaussians_of_seed_patches():
    rgb = np.random.default_rng(0).integers(90, 160, (16, 16, 3)).astype(np.uint8)
    response = np.zeros((16, 16), np.float32)
    response[2::4, 3] = -1
    response[2::4, 12] = 1
    rule = local_colours.SeedRule(min_peak=0.5, nuclear_ratio=0.0)
    nucleus, background = (
        multivariate_normal(
            seed_pixels.mean(axis=0),
            np.cov(seed_pixels.T, bias=True) + local_colours.MIN_VARIANCE * np.eye(3),
        )
        for seed_pixels in (rgb[ndimage.maximum_filter(response == sign, 3)] for sign in (-1, 1))
    )
    actual = local_colours.compute_local_log_odds(rgb, -response, response, rule, 0.5)
    np.testing.assert_allclose(actual, nucleus.logpdf(rgb) - background.logpdf(rgb), atol=1e-4)
    response[8:, 3] = 0  # two nuclear seeds are too few
    assert not local_colours.compute_local_log_odds(rgb, -response, response, rule, 0.5).any()
