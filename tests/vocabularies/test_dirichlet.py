"""Tests of the Dirichlet mixture and of its Fisher vector."""

import numpy as np
import pytest
from helpers.references import compute_relative_error
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import voc_fv
from voc_fv.encoders import DirichletFisher
from voc_fv.vocabularies import em
from voc_fv.vocabularies.dirichlet import Dmm, DmmTrainer, compute_log_probabilities, compute_trigamma, estimate_alphas
from voc_fv.vocabularies.sample import DescriptorSample


def sample_dmm(dmm, row_count, rng):
    """Return `row_count` random probability vectors from the mixture `dmm`, in random order."""
    counts = rng.multinomial(row_count, dmm.weights)
    component_rows = [rng.dirichlet(alpha, count) for alpha, count in zip(dmm.alphas, counts, strict=True)]
    return rng.permutation(np.vstack(component_rows))


def compute_mean_log_likelihood(rows, dmm):
    """Return the mean log-likelihood of the (T, D) `rows` under `dmm`, computed with SciPy."""
    log_joint = [
        np.log(weight) + stats.dirichlet(alpha).logpdf(rows.T)
        for weight, alpha in zip(dmm.weights, dmm.alphas, strict=True)
    ]
    return special.logsumexp(log_joint, axis=0).mean()


def encode_rows(rows, dmm, device):
    """Return the raw Fisher vector of `rows` under `dmm`, computed on `device` in the dtype of `rows`."""
    bound_encoder = DirichletFisher().bind_vocabulary(dmm, device, use_float64=rows.dtype == np.float64)
    return device.to_numpy(bound_encoder.compute_vector(bound_encoder.compute_statistics(device.to_device(rows))))


def compute_information_power(weight, alpha, power):
    """Return the Fisher information matrix of the component with `weight` and `alpha`, raised to `power`."""
    information = weight * (np.diag(special.polygamma(1, alpha)) - special.polygamma(1, alpha.sum()))
    eigenvalues, eigenvectors = np.linalg.eigh(information)
    return eigenvectors * eigenvalues**power @ eigenvectors.T


def test_fit_renormalizes_rows_that_nearly_sum_to_one(rng):
    rows = rng.dirichlet([20, 30, 50], 2000)
    expected = voc_fv.DirichletMixture().fit(rows).alphas_
    actual = voc_fv.DirichletMixture().fit(rows * 0.995).alphas_
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_log_probabilities_match_numpy(device):
    values = np.float32([[0, 1e-42, np.nan, 1, *np.geomspace(1e-38, 1, 5000)]])
    expected = np.log(np.maximum(values, np.finfo(np.float32).tiny), dtype=np.float64)
    np.testing.assert_allclose(
        device.to_numpy(compute_log_probabilities(device.to_device(values), device)), expected, rtol=3e-7
    )


def test_trigamma_matches_scipy():
    x = np.geomspace(1e-4, 1e9, 500)
    np.testing.assert_allclose(compute_trigamma(x), special.polygamma(1, x), rtol=1e-12)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.sampled_from([2, 3, 20, 1000]), st.floats(-2, 3), st.floats(0, 2.5), st.integers(0, 99))
def test_estimate_alphas_inverts_mean_logs(dim, min_exponent, exponent_range, seed):
    alphas = 10 ** (min_exponent + exponent_range * np.random.default_rng(seed).random((3, dim)))
    mean_logs = special.digamma(alphas) - special.digamma(alphas.sum(axis=1, keepdims=True))
    np.testing.assert_allclose(estimate_alphas(mean_logs), alphas, rtol=1e-5)


@pytest.mark.parametrize(("component_count", "dim"), [(3, 8), (4, 1000), (34, 30)])
def test_em_recovers_true_mixture(component_count, dim, rng, device):
    alphas = np.exp(rng.uniform(1.5, 5.5, (component_count, dim)))
    true_dmm = Dmm(rng.dirichlet(np.full(component_count, 200)), alphas)
    rows = sample_dmm(true_dmm, 1000 * component_count, rng).astype(np.float32)
    trainer = DmmTrainer(DescriptorSample(device.split_into_blocks(rows, dim), device), 1e-6)
    fit = em.fit_model(trainer, trainer.initialize_model(component_count, rng), 30, 1e-4)
    nearest_components = np.linalg.norm(true_dmm.mean_logs[:, None] - fit.model.mean_logs, axis=2).argmin(axis=1)
    np.testing.assert_allclose(fit.model.weights[nearest_components], true_dmm.weights, rtol=0.15)
    np.testing.assert_allclose(fit.model.alphas[nearest_components], true_dmm.alphas, rtol=0.1)
    normalized_rows = rows / rows.sum(axis=1, keepdims=True, dtype=np.float64)
    assert fit.log_likelihoods[-1] == pytest.approx(compute_mean_log_likelihood(normalized_rows, fit.model), abs=5e-3)


def test_log_likelihood_increases_for_overlapping_components(rng):
    rows = sample_dmm(Dmm(np.array([0.3, 0.7]), np.array([[2.0, 3, 4], [6, 3, 2]])), 20_000, rng)
    dmm = voc_fv.DirichletMixture(2, tol=1e-7, max_iter=300, random_state=0).fit(rows)
    assert (np.diff(dmm.lower_bounds_) > -1e-9).all()
    np.testing.assert_allclose(dmm.alphas_[dmm.weights_.argsort()], [[2, 3, 4], [6, 3, 2]], rtol=0.1)
    assert dmm.score(rows) == pytest.approx(compute_mean_log_likelihood(rows, Dmm(dmm.weights_, dmm.alphas_)), abs=1e-7)
    assert dmm.score_samples(rows).mean() == pytest.approx(dmm.score(rows))
    assert dmm.predict_proba(rows).shape == (20_000, 2)


def test_fit_and_encoding_handle_underflowed_probabilities(rng, device):
    logits = 40 * rng.normal(size=(5, 1000))[rng.integers(5, size=1500)] + 5 * rng.normal(size=(1500, 1000))
    rows = special.softmax(logits.astype(np.float32), axis=1)
    rows[:, 0] = 0
    rows[0] = np.eye(1000)[3]
    assert (rows == 0).mean() > 0.5
    trainer = DmmTrainer(DescriptorSample(device.split_into_blocks(rows, 1000), device), 0.01)
    fit = em.fit_model(trainer, trainer.initialize_model(8, rng), 5, 0)
    assert (fit.model.alphas > 0).all()
    assert (np.diff(fit.log_likelihoods) > -0.05).all()
    float32_vector = encode_rows(rows[:50], fit.model, device)
    float64_vector = encode_rows(rows[:50].astype(np.float64), fit.model, device)
    assert compute_relative_error(float32_vector, float64_vector) < 3e-3


def test_identical_rows_give_finite_parameters():
    rows = np.tile([0.2, 0.3, 0.5], (50, 1))
    dmm = voc_fv.DirichletMixture(1).fit(rows)
    np.testing.assert_allclose(dmm.alphas_[0] / dmm.alphas_.sum(), rows[0], rtol=1e-4)
    assert np.isfinite(voc_fv.dirichlet_fisher_vector(rows[:, ::-1], dmm)).all()


def test_fisher_vector_matches_finite_differences_of_scipy_log_likelihood(rng, device):
    dmm = Dmm(np.array([0.2, 0.5, 0.3]), rng.uniform(0.5, 6, (3, 5)))
    rows = rng.dirichlet(np.full(5, 2), 200)
    steps = 1e-5 * np.eye(15).reshape(15, 3, 5)
    forward_values = [compute_mean_log_likelihood(rows, Dmm(dmm.weights, dmm.alphas + step)) for step in steps]
    backward_values = [compute_mean_log_likelihood(rows, Dmm(dmm.weights, dmm.alphas - step)) for step in steps]
    gradients = np.subtract(forward_values, backward_values).reshape(3, 5) / 2e-5
    expected = [
        compute_information_power(weight, alpha, -0.5) @ gradient
        for weight, alpha, gradient in zip(dmm.weights, dmm.alphas, gradients, strict=True)
    ]
    np.testing.assert_allclose(encode_rows(rows, dmm, device), np.ravel(expected), atol=1e-6)
    np.testing.assert_allclose(encode_rows(rows.astype(np.float32), dmm, device), np.ravel(expected), atol=1e-4)


def test_scaling_matches_dense_inverse_sqrt_in_1000_dimensions(rng, device):
    dmm = Dmm(np.ones(1), 10 ** rng.uniform(-1, 2, (1, 1000)))
    rows = rng.dirichlet(np.ones(1000), 20)
    expected = compute_information_power(1, dmm.alphas[0], -0.5) @ (np.log(rows).mean(axis=0) - dmm.mean_logs[0])
    assert compute_relative_error(encode_rows(rows, dmm, device), expected) < 1e-7


def test_fisher_vectors_have_identity_covariance(rng):
    dmm = Dmm(np.array([0.35, 0.65]), np.array([[40.0, 5, 3], [4, 9, 50]]))
    bound_encoder = DirichletFisher().bind_vocabulary(dmm, voc_fv.backend.create_cpu_device(1), use_float64=True)
    descriptor_sets = sample_dmm(dmm, 40_000, rng).reshape(-1, 10, 3)
    vectors = np.array(
        [bound_encoder.compute_vector(bound_encoder.compute_statistics(rows)) for rows in descriptor_sets]
    )
    np.testing.assert_allclose(10 * vectors.T @ vectors / len(vectors), np.eye(6), atol=0.08)


@pytest.mark.parametrize("rows", [[[0.5, 0.6], [0.5, 0.5]], [[1.5, -0.5], [0.5, 0.5]], [[1.0], [1.0]]])
def test_fit_rejects_rows_that_are_not_probability_vectors(rows):
    with pytest.raises(ValueError, match="probability vectors"):
        voc_fv.DirichletMixture().fit(rows)
