"""Mixtures of Dirichlet distributions over probability vectors π.

    log w_k·Dir(π | α_k) = log π·(α_k − 1) + log w_k + log Γ(Σ_l α_kl) − Σ_l log Γ(α_kl)

so one matrix product of log π scores all components. As in a Gaussian mixture, the input is centered on the mixture's
mean, here that of log π.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import ClassVar

import numpy as np

from voc_fv.backend import Array, Device
from voc_fv.backend.linear_scores import LinearScores
from voc_fv.support.stored_fields import stored_as
from voc_fv.vocabularies.kmeans import fit_initial_clusters
from voc_fv.vocabularies.sample import DescriptorSample
from voc_fv.vocabularies.statistics import PosteriorStatistics, Scorer, round_to_float32

# Probabilities are clipped to this value in float32 and float64, because one that underflowed to zero has no logarithm.
MIN_PROBABILITY = float(np.finfo(np.float32).tiny)
MIN_DISPERSION = 1e-9
NEWTON_MAX_ITER = 50
NEWTON_TOL = 1e-4  # relative size of the last step; the remaining error is about its square


@dataclass(frozen=True)
class Dmm:
    """A Dirichlet mixture model with K components over probability vectors of dimension D."""

    weights: np.ndarray = stored_as("weights")  # (K,)
    alphas: np.ndarray = stored_as("alphas")  # (K, D) concentration parameters

    file_stem: ClassVar[str] = "dmm"

    @classmethod
    def create_trainer(cls, sample: DescriptorSample, variance_floor: float) -> "DmmTrainer":
        """Create an EM trainer for `sample`. See `DmmTrainer` for `variance_floor`."""
        return DmmTrainer(sample, variance_floor)

    def __len__(self) -> int:
        return len(self.weights)

    @cached_property
    def mean_logs(self) -> np.ndarray:
        """(K, D) expected log-probabilities of each component: E[log π] = ψ(α) − ψ(Σα)."""
        return _compute_mean_logs(self.alphas)

    @cached_property
    def origin(self) -> np.ndarray:
        """(D,) mean of log π under the mixture, rounded to float32 precision."""
        return round_to_float32(np.einsum("k,kd->d", self.weights, self.mean_logs))

    def to_linear_scores(
        self, device: Device, use_float64: bool = False, keep_small_posteriors: bool = False
    ) -> LinearScores:
        """Return log p(π, k) as a linear function of log π − origin, for evaluation on `device`.

        If `use_float64`, it is evaluated in float64. If `keep_small_posteriors`, even very small posteriors keep their
        relative accuracy.
        """
        from scipy.special import gammaln

        slopes = self.alphas - 1
        alpha_sums = self.alphas.sum(axis=1, keepdims=True)
        log_normalizers = gammaln(self.alphas).sum(axis=1) - gammaln(alpha_sums[:, 0])
        log_variances = compute_trigamma(self.alphas) - compute_trigamma(alpha_sums)
        mean_squares = log_variances + (self.mean_logs - self.origin) ** 2
        origin_by_dtype: dict[type, Array] = {
            dtype: device.to_device(self.origin, dtype) for dtype in (np.float32, np.float64)
        }

        def compute_centered_logs(probabilities: Array, dtype: type) -> Array:
            probabilities = device.to_device(probabilities, dtype)
            return device.kernels.compute_centered_logs(probabilities, MIN_PROBABILITY, origin_by_dtype[dtype])

        return LinearScores(
            feature_map=compute_centered_logs,
            slopes=slopes,
            offsets=np.log(self.weights) - log_normalizers + np.einsum("kd,d->k", slopes, self.origin),
            feature_magnitudes=np.sqrt(np.einsum("k,kd->d", self.weights, mean_squares)),
            use_float64=use_float64,
            keep_small_posteriors=keep_small_posteriors,
        )


def compute_log_probabilities(probabilities: Array, device: Device) -> Array:
    """Return log(max(`probabilities`, MIN_PROBABILITY)) for a (T, D) array on `device`."""
    return device.kernels.compute_centered_logs(
        probabilities, MIN_PROBABILITY, device.xp.zeros_like(probabilities[0, :])
    )


class DmmTrainer:
    """Fits a Dirichlet mixture to `sample` by EM.

    The dispersion of each component (see `_compute_dispersion`) is at least `variance_floor` times that of `sample`.
    """

    def __init__(self, sample: DescriptorSample, variance_floor: float) -> None:
        self.sample = sample
        self.device = sample.device
        xp = self.device.xp

        def sum_logs(block: Array) -> Array:
            return xp.sum(compute_log_probabilities(block, self.device), axis=0, dtype=xp.float64)

        mean_logs = self.device.to_numpy(self.device.map_and_sum(sum_logs, sample.blocks)) / sample.row_count
        self.min_dispersion = max(variance_floor * _compute_dispersion(mean_logs).item(), MIN_DISPERSION)

    def initialize_model(self, component_count: int, rng: np.random.Generator) -> Dmm:
        """Return an initial mixture from `component_count` k-means clusters of log π, seeded with `rng`."""
        transform = partial(compute_log_probabilities, device=self.device)
        codebook, blocks = fit_initial_clusters(self.sample, component_count, rng, transform)
        scorer = Scorer(codebook.to_linear_scores(self.device, use_float64=True), self.device)
        return self._run_m_step(scorer.sum_statistics(blocks), codebook.origin)

    def run_iteration(self, dmm: Dmm) -> tuple[Dmm, float]:
        """Run one EM iteration. Return the updated mixture and the mean log-likelihood under `dmm`."""
        statistics = self.sample.compute_statistics(dmm)
        return self._run_m_step(statistics, dmm.origin), statistics.log_likelihood / statistics.row_count

    def _run_m_step(self, statistics: PosteriorStatistics, origin: np.ndarray) -> Dmm:
        """Return the maximum-likelihood mixture for `statistics` of log π − `origin`, without empty components."""
        weights, centered_mean_logs = statistics.estimate_weights_and_means()
        mean_logs = centered_mean_logs + origin
        # Subtracting a constant from a row of mean_logs increases its dispersion by that constant.
        dispersion_deficits = np.maximum(self.min_dispersion - _compute_dispersion(mean_logs), 0)
        return Dmm(weights, estimate_alphas(mean_logs - dispersion_deficits))


def estimate_alphas(mean_logs: np.ndarray) -> np.ndarray:
    """Return the (K, D) maximum-likelihood Dirichlet parameters for `mean_logs`, the (K, D) means of log π.

    For each row m, solves ψ(α) − ψ(Σα) = m by Newton's method (Minka, "Estimating a Dirichlet distribution"). The
    Hessian, ψ′(Σα)·11ᵀ − diag ψ′(α), is inverted by the Sherman–Morrison formula.
    """
    from scipy.special import digamma

    initial_alpha_sums = (mean_logs.shape[1] - 1) / (2 * _compute_dispersion(mean_logs))
    digammas = mean_logs + digamma(initial_alpha_sums)
    # Invert ψ approximately: ψ(x) is about log(x − ½) for a large x, and −1/x − γ for a small x.
    alphas = np.where(digammas > -2.22, np.exp(digammas) + 0.5, -1 / (np.minimum(digammas, -2.22) + np.euler_gamma))
    active_indices = np.arange(len(alphas))  # the rows that have not converged
    for _ in range(NEWTON_MAX_ITER):
        current = alphas[active_indices]
        gradient = mean_logs[active_indices] - _compute_mean_logs(current)
        inverse_diagonal = 1 / compute_trigamma(current)
        denominator = 1 / compute_trigamma(current.sum(axis=1)) - inverse_diagonal.sum(axis=1)
        rank_one_term = (gradient * inverse_diagonal).sum(axis=1) / denominator
        step = (gradient + rank_one_term[:, None]) * inverse_diagonal
        # A negative step is applied to 1/α instead, so that α stays positive.
        alphas[active_indices] = np.where(step > 0, current + step, current / (1 + np.abs(step) / current))
        active_indices = active_indices[(np.abs(step) > NEWTON_TOL * current).any(axis=1)]
        if not len(active_indices):
            break
    return alphas


def compute_trigamma(x: np.ndarray) -> np.ndarray:
    """Return ψ′(`x`) elementwise to 12 digits, several times faster than SciPy.

    Applies the recurrence ψ′(x) = 1/x² + ψ′(x + 1) eight times, then the asymptotic series in 1/x.
    """
    recurrence_sum = np.zeros_like(x)
    for shift in range(8):
        recurrence_sum += np.square(1 / (x + shift))
    reciprocal = 1 / (x + 8)
    bernoulli_numbers = (-691 / 2730, 5 / 66, -1 / 30, 1 / 42, -1 / 30, 1 / 6)
    series = np.polyval(bernoulli_numbers, reciprocal * reciprocal)
    return recurrence_sum + reciprocal * (1 + reciprocal * (0.5 + reciprocal * series))


def _compute_mean_logs(alphas: np.ndarray) -> np.ndarray:
    """Return E[log π] = ψ(α) − ψ(Σα) for each row α of the (K, D) array `alphas`."""
    from scipy.special import digamma

    return digamma(alphas) - digamma(alphas.sum(axis=1, keepdims=True))


def _compute_dispersion(mean_logs: np.ndarray) -> np.ndarray:
    """Return −log Σ_l exp(E[log π_l]) along the last axis of `mean_logs`, which is kept with length 1.

    This is the analog of a variance: zero for a point mass, and about (D − 1) / 2Σα for a Dirichlet distribution.
    """
    return -np.log(np.exp(mean_logs).sum(axis=-1, keepdims=True))
