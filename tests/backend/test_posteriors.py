"""Tests of the CPU posterior kernel, at sizes on both sides of its batch, group and strip boundaries."""

import numpy as np
import pytest
from numba import njit
from scipy.special import logsumexp, softmax

from voc_fv.backend import create_cpu_device
from voc_fv.backend.cpu_kernels import product
from voc_fv.backend.linear_scores import LinearScores
from voc_fv.vocabularies.statistics import Scorer


@pytest.mark.parametrize("hard_assignment", [False, True])
@pytest.mark.parametrize(("precision", "tolerance"), [("int16", 2e-3), ("float32", 1e-4), ("float64", 1e-9)])
def test_statistics_match_dense_softmax(precision, tolerance, hard_assignment, rng, monkeypatch):
    monkeypatch.setattr(product, "is_int16_fast", lambda: precision == "int16")
    for _ in range(60):
        row_count = rng.choice([1, 63, 64, 65, 200])
        component_count = rng.choice([1, 5, 6, 7, 33, 70])
        dim = rng.choice([1, 2, 9, 47, 48, 96, 97, 193])
        rows = rng.normal(size=(row_count, dim)).astype(np.float32)
        slopes = rng.normal(0, 6 / dim**0.5, (component_count, dim))
        offsets = rng.normal(-50, 2, component_count)
        model = LinearScores(
            create_cpu_device().to_device,
            slopes,
            offsets,
            np.ones(dim),
            hard_assignment,
            precision == "float64",
            keep_small_posteriors=row_count > 64,
        )
        actual = Scorer(model, create_cpu_device()).compute_statistics(rows)

        scores = rows @ slopes.T + offsets
        if hard_assignment:
            posteriors = np.eye(component_count)[scores.argmax(axis=1)]
            expected_log_likelihood = scores.max(axis=1).sum()
        else:
            posteriors = softmax(scores, axis=1)
            expected_log_likelihood = logsumexp(scores, axis=1).sum()
        np.testing.assert_allclose(actual.mass, posteriors.sum(axis=0), atol=tolerance, rtol=tolerance)
        np.testing.assert_allclose(actual.sums, posteriors.T @ rows, atol=2 * tolerance, rtol=tolerance)
        assert actual.log_likelihood == pytest.approx(expected_log_likelihood, rel=1e-6)


def test_hard_assignment_splits_a_row_equally_between_tied_components(rng):
    slopes = np.repeat(rng.normal(size=(20, 8)), 2, axis=0)
    model = LinearScores(create_cpu_device().to_device, slopes, np.zeros(40), np.ones(8), hard_assignment=True)
    mass = Scorer(model, create_cpu_device()).compute_statistics(rng.normal(size=(100, 8)).astype(np.float32)).mass
    assert mass.sum() == 100
    assert (mass[::2] == mass[1::2]).all()


@pytest.mark.parametrize("use_int16", [False, True])
def test_scores_are_correct_with_the_panel_size_of_other_cpus(use_int16, rng, monkeypatch):
    slopes, rows = rng.integers(-9, 9, (2, 64, 32)).astype(np.float32)
    weights = product.pack_weights(slopes, np.zeros(64), np.ones(32) if use_int16 else None)
    row_scales = np.ones(64, np.float32)
    operands = rows
    if use_int16:
        operands = np.zeros((64, 16), np.int32)
        product.quantize_rows(rows, np.ones(32, np.float32), operands.view(np.int16), row_scales)
    monkeypatch.setattr(product, "PANEL_BYTES", 64 if product.PANEL_BYTES == 256 else 256)
    scores = np.empty((64, 64), np.float32)
    max_scores = np.empty(64, np.float32)
    components = np.arange(1, 64, 2, np.uint32)
    padded_components = np.resize(components, 40)
    compute_scores = njit(product.compute_scores)
    compute_scores(weights, padded_components, 32, operands, row_scales, operands.T.copy(), scores, max_scores)
    np.testing.assert_allclose(scores[components], slopes[components] @ rows.T, atol=0.05 if use_int16 else 0)
    np.testing.assert_array_equal(max_scores, scores[components].max(axis=0))


def test_mass_is_correct_when_slopes_overflow_float32(rng):
    rows = rng.normal(size=(50, 2))
    slopes = rng.normal(size=(9, 2))
    model = LinearScores(create_cpu_device().to_device, slopes * [1, 4e38], np.zeros(9), np.array([1, 1 / 4e38]))
    actual = Scorer(model, create_cpu_device()).compute_statistics((rows / [1, 4e38]).astype(np.float32))
    np.testing.assert_allclose(actual.mass, softmax(rows @ slopes.T, axis=1).sum(axis=0), rtol=1e-4)
