"""Tests of PCA, Gaussian mixtures, k-means and blockwise normalization."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn import cluster, mixture

import voc_fv
from voc_fv.classifiers.image_vectors import ChannelColumns, ImageVectors, compute_mean_squares
from voc_fv.encoders.normalize import Normalize, Normalizer, VectorShape
from voc_fv.vocabularies import em
from voc_fv.vocabularies.gmm import Gmm, GmmTrainer
from voc_fv.vocabularies.kmeans import Codebook, KmeansTrainer
from voc_fv.vocabularies.pca import fit_pca
from voc_fv.vocabularies.sample import DescriptorSample


def make_blobs(rng, row_count=6000, component_count=5, dim=6, center_std=2.0):
    """Return `row_count` rows from a random Gaussian mixture, and its (`component_count`, `dim`) means and sigmas.

    `center_std` is the standard deviation of the means.
    """
    true_centers = rng.normal(0, center_std, (component_count, dim))
    sigmas = rng.uniform(0.5, 1.5, (component_count, dim))
    component_indices = rng.choice(component_count, row_count, p=rng.dirichlet(np.full(component_count, 20)))
    return (
        rng.normal(true_centers[component_indices], sigmas[component_indices]).astype(np.float32),
        true_centers,
        sigmas,
    )


def make_sample(device, rows):
    """Return a `DescriptorSample` of `rows`, split into blocks on `device`."""
    return DescriptorSample(device.split_into_blocks(rows, 512), device)


@pytest.mark.parametrize("offset", [0, 9999])
def test_pca_matches_svd(offset, rng, device):
    rows = (rng.normal(size=(9000, 10)) @ rng.normal(size=(10, 10)) + offset).astype(np.float32)
    pca = fit_pca(device.split_into_blocks(rows, 512), 4, device)
    centered = rows - rows.mean(axis=0, dtype=np.float64)
    _, singular_values, axes = np.linalg.svd(centered, full_matrices=False)
    np.testing.assert_allclose(np.abs(pca.components @ axes[:4].T), np.eye(4), atol=1e-5)
    np.testing.assert_allclose(pca.explained_variance, singular_values[:4] ** 2 / 8999, rtol=1e-6)
    np.testing.assert_allclose(
        device.to_numpy(pca.create_projector(device)(device.to_device(rows))), centered @ pca.components.T, atol=2e-3
    )
    whitened = normalize_l2(centered @ pca.components.T / np.sqrt(singular_values[:4]), 1)
    np.testing.assert_allclose(
        device.to_numpy(pca.create_projector(device, 0.5)(device.to_device(rows))), whitened, atol=2e-3
    )


@pytest.mark.parametrize(("common_std", "scale"), [(1e4, 1), (0, 1e18)])
def test_pca_is_accurate_when_float32_is_insufficient(common_std, scale, rng, device):
    independent_noise = rng.normal(size=(5000, 6)) * np.arange(1, 7)
    common_noise = rng.normal(0, common_std, (5000, 1))
    rows = (scale * (independent_noise + common_noise)).astype(np.float32)
    expected = np.linalg.eigvalsh(np.cov(rows.T.astype(float)))[::-1]
    np.testing.assert_allclose(
        fit_pca(device.split_into_blocks(rows, 512), 6, device).explained_variance, expected, rtol=1e-4
    )


@pytest.mark.filterwarnings("ignore:Best performing")
@pytest.mark.parametrize("component_count", [5, 40])
def test_em_matches_scikit_learn_from_same_initialization(component_count, rng, device):
    rows, _, _ = make_blobs(rng, component_count=component_count)
    initial_gmm = Gmm(
        rng.dirichlet(np.full(component_count, 9)),
        rows[:component_count].astype(float),
        rng.uniform(2, 4, (component_count, 6)),
    )
    reference = mixture.GaussianMixture(component_count, covariance_type="diag", max_iter=6, tol=0, reg_covar=0)
    reference.set_params(
        weights_init=initial_gmm.weights, means_init=initial_gmm.means, precisions_init=1 / initial_gmm.variances
    )
    reference.fit(rows.astype(float))
    fit = em.fit_model(GmmTrainer(make_sample(device, rows), 1e-9), initial_gmm, 6, 0)
    np.testing.assert_allclose(fit.model.weights, reference.weights_, rtol=2e-3)
    np.testing.assert_allclose(fit.model.means, reference.means_, atol=2e-3)
    np.testing.assert_allclose(fit.model.variances, reference.covariances_, rtol=4e-3)
    assert fit.log_likelihoods[-1] == pytest.approx(reference.lower_bound_, abs=1e-4)
    assert (np.diff(fit.log_likelihoods) > 0).all()


@pytest.mark.parametrize(("center_std", "offset"), [(10, 0), (10, 9999), (300, 0)])
def test_em_recovers_true_components_from_kmeans_initialization(center_std, offset, rng, device):
    rows, true_centers, sigmas = make_blobs(rng, center_std=center_std)
    trainer = GmmTrainer(make_sample(device, rows + np.float32(offset)), 1e-6)
    fit = em.fit_model(trainer, trainer.initialize_model(5, rng), 50, 1e-3)
    assert fit.has_converged(1e-3)
    fitted_order = np.argsort(fit.model.means[:, 0])
    true_order = np.argsort(true_centers[:, 0])
    np.testing.assert_allclose(fit.model.means[fitted_order] - offset, true_centers[true_order], atol=0.2)
    np.testing.assert_allclose(np.sqrt(fit.model.variances[fitted_order]), sigmas[true_order], rtol=0.1)


def test_sample_larger_than_device_memory_is_streamed(rng, accelerator):
    rows = make_blobs(rng, 20_000)[0]
    fits = []
    small_accelerator = replace(accelerator, get_free_bytes=lambda: rows.nbytes)
    for device, is_resident in ((accelerator, True), (small_accelerator, False)):
        sample = DescriptorSample(device.split_into_blocks(rows, 12), device)
        assert isinstance(sample.blocks[0], np.ndarray) != is_resident
        assert (len(sample.blocks) == 1) == is_resident
        initial_gmm = Gmm(np.full(4, 0.25), rows[:4].copy(), np.ones((4, 6)))
        fits.append(em.fit_model(GmmTrainer(sample, 0.01), initial_gmm, 3, 0))
    np.testing.assert_allclose(fits[0].model.means, fits[1].model.means, atol=1e-4)


@pytest.mark.filterwarnings("ignore:Dropped")
@pytest.mark.parametrize("distinct_count", [1, 5])
def test_gmm_fits_more_components_than_distinct_points(distinct_count, rng):
    points = rng.normal(size=(distinct_count, 3)).astype(np.float32)
    gmm = voc_fv.GaussianMixture(16, random_state=0).fit(np.repeat(points, 40, axis=0))
    assert gmm.weights_.sum() == pytest.approx(1)
    assert (gmm.covariances_ > 0).all()
    np.testing.assert_allclose(gmm.means_[gmm.predict(points)], points, atol=1e-5)
    assert np.isfinite(voc_fv.fisher_vector(points + 1, gmm, weights=True)).all()
    with pytest.raises(ValueError, match="Cannot fit 16 components to 10"):
        gmm.fit(np.resize(points, (10, 3)))


def test_empty_component_is_dropped(rng):
    initial_parameters = {"weights_init": [0.5, 0.5], "means_init": [[0], [99]], "precisions_init": [[1], [1]]}
    with pytest.warns(UserWarning, match="Dropped 1 of 2"):
        assert voc_fv.GaussianMixture(2, **initial_parameters).fit(rng.normal(size=(100, 1))).weights_.tolist() == [1]


def test_variance_floor_is_relative_to_sample_variance(rng):
    rows = np.vstack([rng.normal(0, [1, 100], (500, 2)), np.tile([20, 2000], (500, 1))])
    gmm = voc_fv.GaussianMixture(2, variance_floor=0.001, random_state=0).fit(rows)
    np.testing.assert_allclose(gmm.covariances_.min(axis=0), 0.001 * rows.var(axis=0))


def test_fit_is_bitwise_identical_for_any_worker_count(rng):
    rows = make_blobs(rng, 20_000, 40)[0]
    serial_gmm = voc_fv.GaussianMixture(40, max_iter=3, random_state=1, device="cpu", workers=1).fit(rows)
    parallel_gmm = voc_fv.GaussianMixture(40, max_iter=3, random_state=1, device="cpu", workers=3).fit(rows)
    np.testing.assert_array_equal(serial_gmm.means_, parallel_gmm.means_)


@pytest.mark.parametrize("component_count", [5, 70])
def test_kmeans_matches_scikit_learn_from_same_initialization(component_count, rng, device):
    rows = make_blobs(rng)[0] + 50
    reference = cluster.KMeans(component_count, init=rows[:component_count], n_init=1, max_iter=2, tol=0).fit(
        rows.astype(float)
    )
    fit = em.fit_model(KmeansTrainer(make_sample(device, rows)), Codebook(rows[:component_count].astype(float)), 2, 0)
    np.testing.assert_allclose(fit.model.centers, reference.cluster_centers_, atol=1e-3)
    _, log_density = KmeansTrainer(make_sample(device, rows)).run_iteration(fit.model)
    assert log_density == pytest.approx(-3 * np.log(2 * np.pi * np.e * reference.inertia_ / rows.size), abs=1e-3)


def test_batched_kmeans_plusplus_seeds_every_true_cluster(rng, device):
    true_centers = rng.normal(0, 100, (150, 8))
    rows = rng.normal(np.repeat(true_centers, 20, axis=0)).astype(np.float32)
    seeds = KmeansTrainer(make_sample(device, rows)).initialize_model(150, rng).centers
    assert len(set(np.linalg.norm(seeds[:, None] - true_centers, axis=2).argmin(axis=1))) == 150


def normalize_l2(values, axis):
    """Return `values` divided by their L2 norm along `axis`. Zero vectors stay zero."""
    return values / np.maximum(np.sqrt(np.sum(values**2, axis=axis, keepdims=True)), 1e-9)


@pytest.mark.parametrize("region_count", [1, 3])
@pytest.mark.parametrize("per_component", [False, True])
def test_blockwise_products_match_products_of_normalized_vectors(region_count, per_component, rng, device, monkeypatch):
    for name, value in (("SLAB_FLOATS", 350), ("TILE_ROWS", 16), ("ROW_BLOCK_FLOATS", 500)):
        monkeypatch.setattr(f"voc_fv.classifiers.image_vectors.{name}", value)
    first_raw = rng.normal(size=(50, 19 * region_count)).astype(np.float32)
    second_raw = rng.normal(size=(50, 7)).astype(np.float32)
    first_raw[3] = 0  # an empty image
    first_raw[4, :19] = 0  # an empty region
    second_raw *= np.arange(1, 8, dtype=np.float32)
    power_normalized = (np.sign(first_raw) * np.abs(first_raw) ** 0.25).reshape(50, region_count, 19)
    if per_component:  # means and sigmas of 4 components in 2 dimensions, then 3 weight terms
        word_blocks = normalize_l2(power_normalized[..., :16].reshape(50, region_count, 2, 4, 2), (2, 4)).reshape(
            50, region_count, 16
        )
        power_normalized = np.concatenate([word_blocks, normalize_l2(power_normalized[..., 16:], 2)], axis=2)
    first_normalized = normalize_l2(normalize_l2(power_normalized, 2).reshape(50, -1), 1)
    second_normalized = normalize_l2(second_raw / np.sqrt(np.mean(second_raw**2, axis=0)), 1)
    expected = np.hstack([0.6 * first_normalized, 0.8 * second_normalized])

    settings = Normalize(alpha=0.25, per_component=per_component)
    channels = [
        ChannelColumns(
            first_raw, Normalizer(settings, VectorShape(4, 2, 2, 3), region_count, device, fusion_weight=0.36)
        ),
        ChannelColumns(
            second_raw,
            Normalizer(
                Normalize(alpha=1), VectorShape(1, 7), 1, device, compute_mean_squares(second_raw, device), 0.64
            ),
        ),
    ]
    vectors = ImageVectors(channels, device)
    coefficients = rng.normal(size=(2, 64))
    subset_indices = np.array([9, 4, 30])
    np.testing.assert_allclose(
        vectors.select_rows(subset_indices).compute_kernel_matrix(),
        expected[subset_indices] @ expected[subset_indices].T,
        atol=1e-5,
    )
    np.testing.assert_allclose(vectors.compute_kernel_matrix(), expected @ expected.T, atol=1e-5)
    np.testing.assert_allclose(
        vectors.map_row_blocks(lambda rows: rows @ coefficients[:, : vectors.dim].T),
        expected @ coefficients[:, : vectors.dim].T,
        atol=1e-5,
    )
    np.testing.assert_allclose(vectors.combine_rows(coefficients[:, :50]), coefficients[:, :50] @ expected, atol=1e-5)
