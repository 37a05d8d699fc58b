"""Tests of the Gaussian-mixture Fisher vector."""

from types import SimpleNamespace

import numpy as np
import pytest
from helpers.references import compute_relative_error, compute_skimage_fisher_vector
from scipy.special import logsumexp
from scipy.stats import norm
from sklearn.mixture import GaussianMixture

import voc_fv
from voc_fv.api import functions
from voc_fv.api.functions import as_gmm
from voc_fv.backend.cpu_kernels import product
from voc_fv.encoders import Fisher


def make_random_gmm(rng, component_count, dim):
    """Return a scikit-learn mixture of `component_count` random components in `dim` dimensions.

    The weights and variances are unequal, so that confusing a standard deviation with a variance fails a test.
    """
    gmm = GaussianMixture(component_count, covariance_type="diag")
    gmm.weights_ = rng.dirichlet(np.full(component_count, 3))
    gmm.means_ = rng.normal(2, 1, (component_count, dim))
    set_variances(gmm, rng.uniform(0.3, 3, (component_count, dim)))
    return gmm


def set_variances(gmm, variances):
    """Set the (K, D) `variances` of the scikit-learn mixture `gmm`, and the precisions derived from them."""
    gmm.covariances_ = variances
    gmm.precisions_cholesky_ = variances**-0.5


def sample_gmm(gmm, descriptor_count, rng):
    """Return `descriptor_count` random descriptors from the mixture `gmm`."""
    component_indices = rng.choice(gmm.n_components, descriptor_count, p=gmm.weights_)
    return rng.normal(gmm.means_[component_indices], np.sqrt(gmm.covariances_[component_indices]))


def encode_on_device(descriptors, gmm, device):
    """Return the raw_vector Fisher vector of `descriptors` under `gmm`, computed in blocks on `device`."""
    bound_encoder = Fisher(weights=False).bind_vocabulary(as_gmm(gmm), device)
    return device.to_numpy(
        bound_encoder.compute_vector(
            device.map_and_sum(bound_encoder.compute_statistics, device.split_into_blocks(descriptors, 512))
        )
    )


@pytest.fixture(params=[False, True], ids=["float32", "int16"])
def product_kernel(request, monkeypatch):
    """Run the test once with the float32 and once with the int16 matrix product kernel."""
    monkeypatch.setattr(product, "is_int16_fast", lambda: request.param)
    functions._create_bound_encoder.cache_clear()


def test_fisher_vector_matches_finite_differences_of_log_likelihood(rng):
    gmm = make_random_gmm(rng, 4, 3)
    descriptor_count = 60
    descriptors = rng.normal(2, 1.5, (descriptor_count, 3))
    weights = gmm.weights_
    sigmas = np.sqrt(gmm.covariances_)

    def compute_log_likelihood(theta):
        means = theta[:12].reshape(4, 3)
        sigmas = theta[12:24].reshape(4, 3)
        free_weights = theta[24:]  # the first weight is determined by the others
        log_weights = np.log([1 - free_weights.sum(), *free_weights])
        return logsumexp(log_weights + norm.logpdf(descriptors[:, None], means, sigmas).sum(axis=2), axis=1).sum()

    theta = np.concatenate([gmm.means_.ravel(), sigmas.ravel(), weights[1:]])
    steps = 1e-6 * np.eye(len(theta))
    gradient = [(compute_log_likelihood(theta + step) - compute_log_likelihood(theta - step)) / 2e-6 for step in steps]
    mean_information = (weights[:, None] / sigmas**2).ravel()
    information = descriptor_count * np.concatenate(
        [mean_information, 2 * mean_information, 1 / weights[1:] + 1 / weights[0]]
    )
    expected = gradient / np.sqrt(information) / np.sqrt(descriptor_count)
    np.testing.assert_allclose(voc_fv.fisher_vector(descriptors, gmm, weights=True), expected, atol=1e-7)


@pytest.mark.parametrize(
    ("component_count", "dim", "descriptor_count"), [(1, 1, 1), (5, 7, 300), (64, 16, 5000), (130, 33, 9001)]
)
def test_fisher_vector_matches_scikit_image(component_count, dim, descriptor_count, rng, device, product_kernel):
    gmm = make_random_gmm(rng, component_count, dim)
    descriptors = (sample_gmm(gmm, descriptor_count, rng) + 0.2).astype(np.float32)
    assert (
        compute_relative_error(
            encode_on_device(descriptors, gmm, device), compute_skimage_fisher_vector(descriptors, gmm)
        )
        < 2e-4
    )


def test_low_mass_components_stay_accurate_under_small_alpha(photograph, product_kernel):
    descriptors = voc_fv.dense_hog(photograph).vectors[:, ::3]
    fitted_gmm = voc_fv.GaussianMixture(96, max_iter=5, variance_floor=0.01, random_state=0).fit(descriptors)
    gmm = GaussianMixture(96, covariance_type="diag")
    gmm.weights_ = fitted_gmm.weights_
    gmm.means_ = fitted_gmm.means_
    set_variances(gmm, fitted_gmm.covariances_)
    expected = compute_skimage_fisher_vector(descriptors[:3000], gmm)
    expected = np.sign(expected) * np.abs(expected) ** 0.125
    actual = voc_fv.fisher_vector(descriptors[:3000], gmm, alpha=0.125, l2=True)
    assert actual @ expected / np.linalg.norm(expected) > 0.9999


@pytest.mark.parametrize("variance_factor", [1e-2, 1e-4, 1e-7])
def test_fisher_vector_is_accurate_for_low_variance_components(variance_factor, rng, device, product_kernel):
    gmm = make_random_gmm(rng, 40, 8)
    set_variances(gmm, gmm.covariances_ * np.where(np.arange(40) < 5, variance_factor, 1)[:, None])
    descriptors = sample_gmm(gmm, 3000, rng).astype(np.float32)
    assert (
        compute_relative_error(
            encode_on_device(descriptors, gmm, device), compute_skimage_fisher_vector(descriptors, gmm)
        )
        < 2e-3
    )


def test_fisher_vector_is_accurate_for_outlier_at_100_standard_deviations(rng, device, product_kernel):
    gmm = make_random_gmm(rng, 40, 8)
    descriptors = np.vstack([sample_gmm(gmm, 50, rng), np.full((1, 8), 200)]).astype(np.float32)
    assert (
        compute_relative_error(
            encode_on_device(descriptors, gmm, device), compute_skimage_fisher_vector(descriptors, gmm)
        )
        < 1e-4
    )


def test_fisher_vector_is_accurate_for_data_with_large_offset(rng, device):
    gmm = make_random_gmm(rng, 6, 4)
    descriptors = (sample_gmm(gmm, 500, rng) + 9999).astype(np.float32)
    expected = compute_skimage_fisher_vector(descriptors.astype(np.float64) - 9999, gmm)
    gmm.means_ = gmm.means_ + 9999
    assert compute_relative_error(encode_on_device(descriptors, gmm, device), expected) < 1e-4


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_non_finite_descriptors_raise_value_error(value, rng, device, product_kernel):
    descriptors = rng.normal(size=(200, 8)).astype(np.float32)
    descriptors[77, 3] = value
    with pytest.raises(ValueError, match="NaN, infinity"):
        encode_on_device(descriptors, make_random_gmm(rng, 40, 8), device)


def test_fisher_vector_normalization_and_dtypes(rng):
    gmm = make_random_gmm(rng, 3, 4)
    descriptors = rng.integers(0, 5, (50, 4), np.uint8)
    raw_vector = voc_fv.fisher_vector(descriptors, gmm)
    assert raw_vector.dtype == np.float32
    assert voc_fv.fisher_vector(descriptors / 1, gmm).dtype == np.float64
    power_normalized = np.sign(raw_vector) * np.sqrt(np.abs(raw_vector))
    np.testing.assert_allclose(
        voc_fv.fisher_vector(descriptors, gmm, 0.5, True),
        power_normalized / np.linalg.norm(power_normalized),
        atol=1e-6,
    )
    np.testing.assert_array_equal(voc_fv.fisher_vector(descriptors[:0], gmm, l2=True, weights=True), np.zeros(26))


def test_in_place_change_to_gmm_invalidates_cached_encoder(rng):
    gmm = make_random_gmm(rng, 3, 4)
    descriptors = sample_gmm(gmm, 50, rng)
    voc_fv.fisher_vector(descriptors, gmm)
    gmm.means_ += 1
    assert (
        compute_relative_error(voc_fv.fisher_vector(descriptors, gmm), compute_skimage_fisher_vector(descriptors, gmm))
        < 1e-6
    )


def test_error_messages_identify_invalid_arguments(rng):
    gmm = make_random_gmm(rng, 3, 4)
    with pytest.raises(ValueError, match=r"\(T, 4\)"):
        voc_fv.fisher_vector(np.ones((5, 3)), gmm)
    with pytest.raises(ValueError, match="alpha"):
        voc_fv.fisher_vector(np.ones((5, 4)), gmm, alpha=0)
    with pytest.raises(ValueError, match="fitted"):
        voc_fv.fisher_vector(np.ones((5, 4)), GaussianMixture())
    with pytest.raises(ValueError, match="diag"):
        voc_fv.fisher_vector(np.ones((5, 4)), SimpleNamespace(covariances_=1, covariance_type="full"))
