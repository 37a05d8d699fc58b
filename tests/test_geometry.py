"""Tests of the Fisher kernel and the Fisher distances."""

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import softmax

import voc_fv
from voc_fv.geometry import KernelLogistic, categorical_distance, fisher_kernel, gaussian_distance


def compute_geodesic_length(start, end, compute_squared_steps):
    """Return the length of the minimum-energy path of 40 steps from `start` to `end`.

    `compute_squared_steps` maps the (41, D) points of a path to the squared lengths of its steps.
    """

    def build_path(interior_points):
        return np.vstack([start, interior_points.reshape(39, -1), end])

    def compute_energy(interior_points):
        return 40 * compute_squared_steps(build_path(interior_points)).sum()

    straight_line = np.linspace(start, end, 41)[1:-1].ravel()
    geodesic = build_path(minimize(compute_energy, straight_line, method="BFGS").x)
    return np.sqrt(compute_squared_steps(geodesic)).sum()


@pytest.mark.parametrize(("first", "second"), [((0, 1), (3, 1)), ((1, 0.5), (-2, 2)), ((0, 1), (0, 4))])
def test_gaussian_distance_equals_geodesic_length(first, second):
    def compute_squared_steps(path):
        """Return ds² = (dμ² + 2·dσ²) / σ² for each step of `path`, whose points are (μ, log σ)."""
        return np.diff(path[:, 0]) ** 2 / np.exp(path[1:, 1] + path[:-1, 1]) + 2 * np.diff(path[:, 1]) ** 2

    start, end = ([mean, np.log(sigma)] for mean, sigma in (first, second))
    expected = compute_geodesic_length(start, end, compute_squared_steps)
    assert gaussian_distance(*first, *second) == pytest.approx(expected, rel=1e-3)


def test_categorical_distance_equals_geodesic_length():
    def compute_squared_steps(logits):
        """Return ds² = Σ dp² / p for each step of the path p = softmax(`logits`)."""
        path = softmax(logits, axis=1)
        return (np.diff(path, axis=0) ** 2 / ((path[1:] + path[:-1]) / 2)).sum(axis=1)

    p, q = [0.7, 0.2, 0.1], [0.05, 0.35, 0.6]
    expected = compute_geodesic_length(np.log(p), np.log(q), compute_squared_steps)
    assert categorical_distance(p, q) == pytest.approx(expected, rel=1e-3)
    np.testing.assert_allclose(categorical_distance([[1, 0], [0, 1]], [1, 0]), [0, np.pi])


def test_invalid_parameters_raise_value_error():
    with pytest.raises(ValueError, match="positive"):
        gaussian_distance(0, 0, 1, 1)
    with pytest.raises(ValueError, match="sum to 1"):
        categorical_distance([1, 1], [0.5, 0.5])
    with pytest.raises(ValueError, match="same number"):
        categorical_distance([1], [0.5, 0.5])
    with pytest.raises(ValueError, match="both 1 and -1"):
        KernelLogistic(np.eye(2)).solve([0, 1], 1)


def test_fisher_kernel_matches_closed_form_for_single_gaussian(rng):
    gmm = voc_fv.GaussianMixture().fit(rng.normal(1, 2, (100, 1)))
    descriptor_sets = [rng.normal(size=(count, 1)) for count in (3, 10, 7)]
    z_scores = [(descriptors - gmm.means_) / np.sqrt(gmm.covariances_) for descriptors in descriptor_sets]
    gradients = np.array([[z.sum() / np.sqrt(len(z)), (z**2 - 1).sum() / np.sqrt(2 * len(z))] for z in z_scores])
    np.testing.assert_allclose(fisher_kernel(descriptor_sets, gmm), gradients @ gradients.T)
    np.testing.assert_allclose(fisher_kernel(descriptor_sets[:1], gmm, descriptor_sets), gradients[:1] @ gradients.T)
