"""The Fisher kernel and Fisher distances, from section 2 of Daróczy, Benczúr and Rónyai (2013)."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from voc_fv.api.functions import fisher_vector
from voc_fv.classifiers.logistic import KernelLogistic
from voc_fv.errors import DataError

__all__ = ["KernelLogistic", "categorical_distance", "fisher_kernel", "gaussian_distance"]


def fisher_kernel(images: Iterable[Any], gmm: Any, others: Iterable[Any] | None = None) -> np.ndarray:
    """Return the (M, N) Fisher kernel matrix between M `images` and N `others`, which default to `images`.

    Each image is a (T, D) array of descriptors, and `gmm` is a fitted Gaussian mixture with diagonal covariances.
    K(X, Y) = U_Xᵀ·F⁻¹·U_Y = G_X·G_Y (eq. 2.9), without power or L2 normalization.
    """

    def compute_gradients(descriptor_sets: Iterable[Any]) -> np.ndarray:
        """Return one row G_X = F^(−1/2)·U_X for each X in `descriptor_sets`."""
        return np.array([np.sqrt(len(X)) * fisher_vector(X, gmm, weights=True) for X in descriptor_sets], np.float64)

    gradients = compute_gradients(images)
    other_gradients = gradients if others is None else compute_gradients(others)
    return gradients @ other_gradients.T


def gaussian_distance(mean1: ArrayLike, sigma1: ArrayLike, mean2: ArrayLike, sigma2: ArrayLike) -> Any:
    """Return the Fisher distance between the univariate Gaussians N(`mean1`, `sigma1`²) and N(`mean2`, `sigma2`²).

    The arguments broadcast. The result is √2 times the distance between the points P = (μ/√2, σ) in the Poincaré
    half-plane, which is 2·arsinh(|P₁ − P₂| / (2·√(σ₁·σ₂))) (section 2.1).

    Raises `DataError` if a standard deviation is not positive.
    """
    for name, sigma in (("sigma1", sigma1), ("sigma2", sigma2)):
        if not np.all(np.greater(sigma, 0)):
            raise DataError(f"The standard deviation {name} must be positive; got {np.asarray(sigma).min()}.")
    chord_length = np.hypot(np.subtract(mean1, mean2) / np.sqrt(2), np.subtract(sigma1, sigma2))
    return 2 * np.sqrt(2) * np.arcsinh(chord_length / (2 * np.sqrt(sigma1) * np.sqrt(sigma2)))


def categorical_distance(p: ArrayLike, q: ArrayLike) -> Any:
    """Return the Fisher distance 2·arccos Σ √(p_i·q_i) between the categorical distributions `p` and `q`.

    The last axis indexes the outcomes, and the other axes broadcast (section 2.2). The distance is computed from the
    chord length, as 4·arcsin(|√p − √q| / 2), because arccos loses half of the significant digits near 1.

    Raises `DataError` unless `p` and `q` are probability distributions with the same number of outcomes.
    """
    p = np.asarray(p, np.float64)
    q = np.asarray(q, np.float64)
    if p.shape[-1:] != q.shape[-1:]:
        raise DataError(f"p and q must have the same number of outcomes; got shapes {p.shape} and {q.shape}.")
    for name, probabilities in (("p", p), ("q", q)):
        sums = probabilities.sum(axis=-1)
        if (probabilities < 0).any() or not np.allclose(sums, 1):
            raise DataError(
                f"{name} must have no negative entries and sum to 1 along its last axis; "
                f"got {np.count_nonzero(probabilities < 0)} negative entries and sum={sums}."
            )
    return 4 * np.arcsin(np.linalg.norm(np.sqrt(p) - np.sqrt(q), axis=-1) / 2)
