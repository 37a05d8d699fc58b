"""The Fisher vector of a Dirichlet mixture (Dixit et al. 2015, and its supplement).

    score_k = Σ_t γ_tk·(ψ(Σα_k) − ψ(α_k) + log π_t) / T
    F_k     = w_k·(diag ψ′(α_k) − ψ′(Σα_k)·11ᵀ)                  (the supplement's equation 3)

The vector concatenates F_k^(−1/2)·score_k over the components. It has no mixture-weight terms.
"""

from typing import Literal

import numpy as np

from voc_fv.backend import Array, Device
from voc_fv.encoders.base import BoundEncoder, Encoder, PosteriorEncoder, make_indexed_names
from voc_fv.encoders.normalize import VectorShape
from voc_fv.vocabularies.dirichlet import Dmm, compute_trigamma
from voc_fv.vocabularies.statistics import PosteriorStatistics, Scorer

# Quadrature parameters of `InverseSqrtOperator`, in units of u. They give a relative error of about 1e-8.
QUADRATURE_STEP = 0.5
QUADRATURE_TAIL_LENGTH = 6.0


class DirichletFisher(Encoder):
    """Settings of the Dirichlet-mixture Fisher vector, which encodes probability vectors."""

    kind: Literal["dirichlet"] = "dirichlet"

    vocabulary_type = Dmm
    is_linear = True

    def get_vector_shape(self, word_count: int, descriptor_dim: int) -> VectorShape:
        return VectorShape(word_count, descriptor_dim)

    def get_feature_names(self, word_count: int, descriptor_dim: int) -> list[str]:
        return make_indexed_names("alpha", word_count, descriptor_dim)

    def bind_vocabulary(self, vocabulary: Dmm, device: Device, use_float64: bool = False) -> BoundEncoder:
        """Return an encoder for the mixture `vocabulary` on `device`. `use_float64` selects float64 posteriors."""
        return _BoundDirichlet(vocabulary, device, use_float64)


class _BoundDirichlet(PosteriorEncoder):
    """Computes Fisher vectors under the mixture `dmm` on `device`, with float64 posteriors if `use_float64`."""

    def __init__(self, dmm: Dmm, device: Device, use_float64: bool) -> None:
        self.xp = device.xp
        self.shape = VectorShape(*dmm.alphas.shape)
        self.scorer = Scorer(dmm.to_linear_scores(device, use_float64, keep_small_posteriors=True), device)
        self.centered_mean_logs = device.to_device(dmm.mean_logs - dmm.origin)
        weights = dmm.weights[:, None]
        alpha_sums = dmm.alphas.sum(axis=1, keepdims=True)
        self.inverse_sqrt_information = InverseSqrtOperator(
            weights * compute_trigamma(dmm.alphas), weights * compute_trigamma(alpha_sums), device
        )

    def compute_vector(self, statistics: PosteriorStatistics) -> Array:
        """Return the unnormalized (K·D,) Fisher vector for the accumulated `statistics`."""
        statistics.check_finite()
        scores = (statistics.sums - statistics.mass[:, None] * self.centered_mean_logs) / statistics.row_count
        return self.xp.reshape(self.inverse_sqrt_information.multiply_vectors(scores), (-1,))

    def apply_adjoint(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Apply the adjoint of `compute_vector` to the (K, D) `weights`. Return (K, D) slopes and (K,) offsets."""
        slopes = self.inverse_sqrt_information.multiply_vectors(weights)  # F^(−1/2) is symmetric
        return slopes, -np.vecdot(slopes, self.centered_mean_logs)


class InverseSqrtOperator:
    """Multiplies by the symmetric F^(−1/2) of K matrices F = diag(d) − c·11ᵀ, without forming D x D arrays.

    `diagonals` is the (K, D) array of d, and `coefficients` the (K, 1) array of c. The result is stored on `device`.

    F^(−1/2) = (2/π)·∫₀^∞ (F + t²)⁻¹ dt, and by Sherman–Morrison, with v = 1/(d + t²),

        (F + t²)⁻¹ = diag(v) + v·vᵀ·c / (1 − c·Σv).

    The first term integrates to diag(d)^(−1/2). The second is summed over a few dozen nodes t = s·sinh(u), where s² is
    a lower bound on the eigenvalues of F; in u, the midpoint rule converges exponentially.
    """

    def __init__(self, diagonals: np.ndarray, coefficients: np.ndarray, device: Device) -> None:
        inverse_sums = (1 / diagonals).sum(axis=1, keepdims=True)
        s = np.sqrt(diagonals.min(axis=1, keepdims=True) * (1 - coefficients * inverse_sums))
        max_u = np.arcsinh(np.sqrt(diagonals) / s).max() + QUADRATURE_TAIL_LENGTH
        u = np.arange(QUADRATURE_STEP / 2, max_u, QUADRATURE_STEP)
        v = 1 / (diagonals[:, None] + (s * np.sinh(u))[..., None] ** 2)  # (K, nodes, D)
        node_weights = 2 / np.pi * QUADRATURE_STEP * s * np.cosh(u) * coefficients / (1 - coefficients * v.sum(axis=2))
        self.diagonal_terms = device.to_device(diagonals**-0.5)
        self.low_rank_factors = device.to_device(v * np.sqrt(node_weights)[..., None])

    def multiply_vectors(self, vectors: Array) -> Array:
        """Return the (K, D) array whose row k is F_k^(−1/2) times row k of `vectors`."""
        projections = self.low_rank_factors @ vectors[..., None]
        return self.diagonal_terms * vectors + (projections.mT @ self.low_rank_factors)[:, 0, :]
