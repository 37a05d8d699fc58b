"""The Bayesian bootstrap (Rubin 1981) of per-class metrics: each draw recomputes them with random image weights.

Each group of images gets a weight from Exp(1), which its members share. Unlike sampling with replacement, this never
leaves a rare class without positives. The weights depend only on `groups`, so two runs on the same images are paired.

Throughout, `groups` holds the (N,) group index of each image, from 0 to G − 1; duplicates of an image share a group.
`weights` has shape (G, draws).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from voc_fv.classifiers.ranking import Metric, is_ap_defined, rank_by_score

if TYPE_CHECKING:
    from scipy.sparse import csr_array

DRAW_COUNT = 1000
HALF_SPLIT_COUNT = 24  # random splits into two halves, for the estimate of AP's bias
MAX_WEIGHTS_PER_BATCH = 2**23
MIN_DRAWS_PER_BATCH = 16
MIN_WEIGHT = 1e-7
# Negatives are weighted only down to this depth of the ranking. Below it precision is under 1/20, and the total weight
# of so many negatives is close to their count. Using the count makes the time proportional to the number of positives,
# instead of to images times classes.
WEIGHTED_DEPTH_PER_POSITIVE = 20
MIN_WEIGHTED_DEPTH = 500
# The bias of AP on half of a test set, relative to that on the whole set. It comes mostly from the precision envelope,
# and the bias of such a maximum scales as n^(−2/3).
HALF_SAMPLE_BIAS_RATIO = 2 ** (2 / 3)

WeightedMetric = Callable[[np.ndarray], np.ndarray]  # maps (G, draws) weights to (C, draws) values


@dataclass(frozen=True)
class BootstrapDistribution:
    """The bootstrap distribution of one metric, for each of the C classes for which it is defined."""

    observed: np.ndarray  # (C,) the metric with equal weights
    draws: np.ndarray  # (C, DRAW_COUNT)
    bias: np.ndarray  # (C,) the expected excess of `observed` over the metric on a very large test set
    effective_sample_sizes: np.ndarray  # (C,) the equivalent number of independent positives
    is_rank_based: bool = False  # true for AP, and false for metrics that count predictions
    is_difference: bool = False  # whether this is the difference between two runs

    def __sub__(self, other: "BootstrapDistribution") -> "BootstrapDistribution":
        """Return the distribution of the paired difference from `other`."""
        return replace(
            self,
            observed=self.observed - other.observed,
            draws=self.draws - other.draws,
            bias=self.bias - other.bias,
            is_difference=True,
        )

    def inflate_variance(self, factor: float) -> "BootstrapDistribution":
        """Return a copy whose draws have the same mean and `factor` times the variance."""
        means = self.draws.mean(axis=1, keepdims=True)
        return replace(self, draws=means + factor**0.5 * (self.draws - means))

    @property
    def min_value(self) -> float:
        """The smallest possible value of the metric. The largest is 1."""
        return -1.0 if self.is_difference else 0.0


def average_distributions(distributions: Sequence[BootstrapDistribution]) -> BootstrapDistribution:
    """Return the draw-by-draw mean of paired `distributions`."""
    return replace(
        distributions[0],
        observed=np.mean([distribution.observed for distribution in distributions], axis=0),
        draws=np.mean([distribution.draws for distribution in distributions], axis=0),
        bias=np.mean([distribution.bias for distribution in distributions], axis=0),
    )


def bootstrap_average_precision(
    labels: np.ndarray, scores: np.ndarray, groups: np.ndarray, metric: Metric, ties_keep_order: bool
) -> BootstrapDistribution:
    """Return the bootstrap distribution of the AP of each class that has a positive and a negative.

    `labels` and `scores` are (N, C), and `groups` is (N,). `metric` and `ties_keep_order` are as in `compute_class_ap`.
    """
    columns = np.flatnonzero(is_ap_defined(labels))
    curves = [
        _PrecisionRecallCurve(labels[:, column].copy(), scores[:, column].copy(), groups, ties_keep_order)
        for column in columns
    ]

    def compute_aps(weights: np.ndarray) -> np.ndarray:
        return np.array([curve.compute_weighted_ap(weights, metric) for curve in curves])

    observed, draws = _run_bootstrap(compute_aps, groups)
    # Continuous weights hide most of AP's bias. Estimate it from half-samples, whose bias is larger by a known ratio.
    bias = (_compute_half_sample_mean(compute_aps, groups) - observed) / (HALF_SAMPLE_BIAS_RATIO - 1)
    sample_sizes = _compute_effective_sample_sizes(labels[:, columns] > 0, groups)
    return BootstrapDistribution(observed, draws, bias, sample_sizes, is_rank_based=True)


def bootstrap_count_ratio(
    numerator_mask: np.ndarray, denominator_masks: Sequence[np.ndarray], groups: np.ndarray
) -> BootstrapDistribution:
    """Return the bootstrap distribution of a per-class ratio of image counts, such as recall or F1.

    Parameters
    ----------
    numerator_mask : (N, C) boolean array
        The images that the numerator counts.
    denominator_masks : sequence of (N, C) boolean arrays
        The denominator is the mean of their counts. The first must mark the positives; classes with none are omitted.
    groups : (N,) array of group indices
    """
    has_positive = denominator_masks[0].any(axis=0)
    numerator_counts = _count_by_group(numerator_mask[:, has_positive], groups)
    counts_by_mask = [_count_by_group(mask[:, has_positive], groups) for mask in denominator_masks]
    denominator_counts = sum(counts_by_mask[1:], start=counts_by_mask[0])

    def compute_ratios(weights: np.ndarray) -> np.ndarray:
        return len(denominator_masks) * (numerator_counts @ weights) / (denominator_counts @ weights)

    observed, draws = _run_bootstrap(compute_ratios, groups)
    sample_sizes = _compute_effective_sample_sizes(denominator_masks[0][:, has_positive], groups)
    return BootstrapDistribution(observed, draws, draws.mean(axis=1) - observed, sample_sizes)


def _run_bootstrap(compute_metric: WeightedMetric, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `compute_metric` for equal weights, (C,), and for random Exp(1) weights of `groups`, (C, DRAW_COUNT)."""
    rng = np.random.default_rng(0)
    group_count = int(groups.max()) + 1
    batch_size = max(MAX_WEIGHTS_PER_BATCH // group_count, MIN_DRAWS_PER_BATCH)
    batches = []
    for start in range(0, DRAW_COUNT, batch_size):
        weights = rng.standard_exponential((group_count, min(batch_size, DRAW_COUNT - start)), np.float32)
        batches.append(compute_metric(np.maximum(weights, MIN_WEIGHT, out=weights)))
    observed = compute_metric(np.ones((group_count, 1)))[:, 0]
    return observed, np.hstack(batches)


def _compute_half_sample_mean(compute_metric: WeightedMetric, groups: np.ndarray) -> np.ndarray:
    """Return the (C,) mean of `compute_metric` over random halves of the `groups`.

    Each half is used together with its complement, which cancels most of the sampling noise. A half without a positive
    of a class gives NaN for that class, and is ignored.
    """
    in_first_half = np.random.default_rng(0).integers(2, size=(groups.max() + 1, HALF_SPLIT_COUNT), dtype=bool)
    weights = np.hstack([in_first_half, ~in_first_half]) * np.float32(2)
    with np.errstate(invalid="ignore"):
        return np.nanmean(compute_metric(weights), axis=1)


def _compute_effective_sample_sizes(is_positive: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return Kish's effective sample size for each column of the (N, C) mask `is_positive`.

    It is (Σ m)² / Σ m², where m is the number of positives in each of the `groups`.
    """
    positive_counts = _count_by_group(is_positive, groups).astype(float)
    return positive_counts.sum(axis=1) ** 2 / (positive_counts * positive_counts).sum(axis=1)


def _count_by_group(mask: np.ndarray, groups: np.ndarray) -> "csr_array":
    """Return the sparse (C, G) number of true entries of the (N, C) `mask` for each class and each of the `groups`."""
    image_indices, class_indices = np.nonzero(mask)
    return _build_count_matrix(class_indices, groups[image_indices], (mask.shape[1], groups.max() + 1))


def _build_count_matrix(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> "csr_array":
    """Return a sparse float32 matrix of `shape` that counts the occurrences of each pair (rows[i], columns[i])."""
    from scipy.sparse import csr_array  # slow to import, and most commands compute no intervals

    return csr_array((np.ones(len(rows), np.float32), (rows, columns)), shape)


class _PrecisionRecallCurve:
    """The ranking of one class, prepared for computing its AP under many sets of group weights.

    The ranking is divided into S segments, each of which ends where recall increases. Only those points affect AP.
    `labels`, `scores` and `groups` are (N,), and `ties_keep_order` is as in `compute_class_ap`.
    """

    def __init__(self, labels: np.ndarray, scores: np.ndarray, groups: np.ndarray, ties_keep_order: bool) -> None:
        order, is_threshold = rank_by_score(labels, scores, ties_keep_order)
        is_positive = labels[order] > 0
        threshold_ranks = np.flatnonzero(is_threshold)
        increases_recall = np.diff(np.cumsum(is_positive)[threshold_ranks], prepend=0) > 0
        segment_ends = threshold_ranks[increases_recall]
        segment_count = len(segment_ends)
        segment_indices = np.repeat(np.arange(segment_count), np.diff(segment_ends, prepend=-1))

        # Images that rank below the last segment do not affect AP.
        ranked_count = segment_ends[-1] + 1
        is_positive = is_positive[:ranked_count]
        ranked_groups = groups[order[:ranked_count]]

        weighted_depth = max(WEIGHTED_DEPTH_PER_POSITIVE * is_positive.sum(), MIN_WEIGHTED_DEPTH)
        if weighted_depth < ranked_count:
            # Extend the depth to the end of a run of tied scores, whose order is arbitrary.
            weighted_depth += is_threshold[weighted_depth - 1 :].argmax()
        is_weighted = is_positive | (np.arange(ranked_count) < weighted_depth)

        shape = (segment_count, groups.max() + 1)
        self.positive_counts = _build_count_matrix(segment_indices[is_positive], ranked_groups[is_positive], shape)
        self.image_counts = _build_count_matrix(segment_indices[is_weighted], ranked_groups[is_weighted], shape)
        unweighted_counts = np.bincount(segment_indices[~is_weighted], minlength=segment_count)
        self.unweighted_negative_counts = unweighted_counts.astype(np.float32)[:, None]

    def compute_weighted_ap(self, weights: np.ndarray, metric: Metric) -> np.ndarray:
        """Return the (draws,) AP by `metric`, with each image weighted by its group's entry in (G, draws) `weights`."""
        true_positives = np.cumsum(self.positive_counts @ weights, axis=0)
        precision = true_positives / np.cumsum(self.image_counts @ weights + self.unweighted_negative_counts, axis=0)
        envelope = np.fmax.accumulate(precision[::-1])[::-1]
        recall = true_positives / true_positives[-1]
        # A segment's precision is weighted by the recall that it adds ("area"), or by the fraction of the 11 recall
        # levels that it is the first to reach ("voc07").
        covered_recall = recall if metric == "area" else (np.floor(10 * recall + 2e-6) + 1) / 11
        return covered_recall[0] * envelope[0] + np.einsum("sd,sd->d", np.diff(covered_recall, axis=0), envelope[1:])
