"""Gaussian mixtures with diagonal covariances.

    log w_k·N(x | μ_k, σ_k²) = x·(μ_k/σ_k²) − x²·(1/2σ_k²) + log w_k − ½ Σ_d (log 2πσ_kd² + μ_kd²/σ_kd²)

so one matrix product of [x, x²] scores all components. Both x and μ are centered on the mixture's mean, because
these terms suffer catastrophic cancellation far from zero.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from voc_fv.backend import Device
from voc_fv.backend.centered_feature_map import CenteredFeatureMap
from voc_fv.backend.linear_scores import LinearScores
from voc_fv.support.stored_fields import stored_as
from voc_fv.vocabularies.kmeans import fit_initial_clusters
from voc_fv.vocabularies.sample import DescriptorSample
from voc_fv.vocabularies.statistics import PosteriorStatistics, Scorer, round_to_float32


@dataclass(frozen=True)
class Gmm:
    """A Gaussian mixture model with K diagonal-covariance components in D dimensions."""

    weights: np.ndarray = stored_as("weights")  # (K,)
    means: np.ndarray = stored_as("means")  # (K, D)
    variances: np.ndarray = stored_as("variances")  # (K, D)

    file_stem: ClassVar[str] = "gmm"

    @classmethod
    def create_trainer(cls, sample: DescriptorSample, variance_floor: float) -> "GmmTrainer":
        """Create an EM trainer for `sample`. See `GmmTrainer` for `variance_floor`."""
        return GmmTrainer(sample, variance_floor)

    def __len__(self) -> int:
        return len(self.weights)

    @cached_property
    def origin(self) -> np.ndarray:
        """(D,) mean of the mixture, rounded to float32 precision."""
        return round_to_float32(np.einsum("k,kd->d", self.weights, self.means))

    def to_linear_scores(
        self, device: Device, use_float64: bool = False, keep_small_posteriors: bool = False
    ) -> LinearScores:
        """Return log p(x, k) as a linear function of [x − origin, (x − origin)²], for evaluation on `device`.

        If `use_float64`, it is evaluated in float64. If `keep_small_posteriors`, even very small posteriors keep their
        relative accuracy.
        """
        means = self.means - self.origin
        precisions = 1 / self.variances
        scaled_means = means * precisions
        log_normalizers = 0.5 * (np.log(2 * np.pi * self.variances) + means * scaled_means).sum(axis=1)
        total_variance = np.einsum("k,kd->d", self.weights, self.variances + means * means)
        # The root mean squares of x − origin and of its square, assuming that x is normally distributed.
        feature_scales = np.concatenate([np.sqrt(total_variance), np.sqrt(3) * total_variance])
        return LinearScores(
            feature_map=CenteredFeatureMap(self.origin, True, device),
            slopes=np.hstack([scaled_means, -0.5 * precisions]),
            offsets=np.log(self.weights) - log_normalizers,
            feature_magnitudes=feature_scales,
            use_float64=use_float64,
            keep_small_posteriors=keep_small_posteriors,
        )


class GmmTrainer:
    """Fits a Gaussian mixture to `sample` by EM.

    Each variance is at least `variance_floor` times the variance of `sample` in the same dimension.
    """

    def __init__(self, sample: DescriptorSample, variance_floor: float) -> None:
        self.sample = sample
        self.device = sample.device
        # A constant dimension has zero variance, so it uses the largest variance, or 1 if all are zero.
        fallback_variance = sample.variance.max() or 1.0
        self.min_variances = variance_floor * np.where(sample.variance > 0, sample.variance, fallback_variance)

    def initialize_model(self, component_count: int, rng: np.random.Generator) -> Gmm:
        """Return an initial mixture from `component_count` k-means clusters, seeded with `rng`."""
        codebook, blocks = fit_initial_clusters(self.sample, component_count, rng)
        kmeans_scores = codebook.to_linear_scores(self.device)
        # Append squared features with zero slopes: the assignments are unchanged, and the sums include second moments.
        scores_with_squares = replace(
            kmeans_scores,
            feature_map=CenteredFeatureMap(codebook.origin, True, self.device),
            slopes=np.hstack([kmeans_scores.slopes, np.zeros_like(kmeans_scores.slopes)]),
            feature_magnitudes=np.concatenate([kmeans_scores.feature_magnitudes, kmeans_scores.feature_magnitudes**2]),
            use_float64=True,
        )
        return self._run_m_step(Scorer(scores_with_squares, self.device).sum_statistics(blocks), codebook.origin)

    def run_iteration(self, gmm: Gmm) -> tuple[Gmm, float]:
        """Run one EM iteration. Return the updated mixture and the mean log-likelihood under `gmm`."""
        statistics = self.sample.compute_statistics(gmm)
        return self._run_m_step(statistics, gmm.origin), statistics.log_likelihood / statistics.row_count

    def _run_m_step(self, statistics: PosteriorStatistics, origin: np.ndarray) -> Gmm:
        """Return the maximum-likelihood mixture for `statistics` of x − `origin`, without empty components.

        w = Σγ / T,  μ = Σγx / Σγ,  σ² = Σγx² / Σγ − μ².
        """
        weights, moments = statistics.estimate_weights_and_means()
        means, mean_squares = np.hsplit(moments, 2)
        return Gmm(weights, means + origin, np.maximum(mean_squares - means * means, self.min_variances))
