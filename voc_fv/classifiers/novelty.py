"""Novelty detection: whether an image is unlike the training set, judged by its vectors before normalization.

With c_k the norm of component k's block of the vector, each channel gives two statistics:

    magnitude   log √(Σ c_k²)                        Rao's score statistic for "the descriptors come from the mixture"
    sparsity    log mean(c_k) − 2·log mean(√c_k)     0 if all c_k are equal; high if a few dominate

Pages of text have a high magnitude. Noise and dark frames, whose patches are all similar, have a high sparsity.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from voc_fv.encoders.normalize import VectorShape
from voc_fv.support.stored_fields import stored_as

# The probability that a statistic of a known image exceeds its limit, were it normally distributed.
TAIL_PROBABILITY = 0.001
# The real tails are heavier, so a limit is at least this many standard deviations above the class's mean.
MIN_LIMIT_DEVIATIONS = 4.0
# Both statistics rise as an image has fewer patches: by at most about this much for each unit of log(patch count).
SIZE_SLOPES = np.array([0.4, 0.18])
# A class's variance is shrunk towards the pooled one, as if this many more images had been seen.
POOLED_VARIANCE_WEIGHT = 10
MIN_STANDARD_DEVIATION = 0.05
MIN_IMAGE_COUNT = 3


class NoveltyFeatures(NamedTuple):
    statistics: np.ndarray  # (N, channels, 2): magnitude and sparsity; NaN where a channel's vector is zero
    patch_counts: np.ndarray  # (N,) summed over channels and views

    def select(self, rows: np.ndarray) -> "NoveltyFeatures":
        """Return the features of the images at `rows`, an index array or a mask."""
        return NoveltyFeatures(self.statistics[rows], self.patch_counts[rows])


def compute_statistics(raw: np.ndarray, shape: VectorShape) -> np.ndarray:
    """Return the (N, 2) magnitude and sparsity of `raw`, one channel's (N, regions · shape.dim) vectors."""
    by_region = raw.reshape(len(raw), -1, shape.dim)[..., : shape.dim - shape.tail_size]
    blocks = by_region.reshape(len(raw), -1, shape.part_count, shape.word_count, shape.block_size)
    squared_norms = np.vecdot(blocks, blocks).sum(axis=(1, 2), dtype=np.float64)
    norms = np.sqrt(np.where(squared_norms.any(axis=1, keepdims=True), squared_norms, np.nan))
    magnitude = np.log(np.linalg.norm(norms, axis=1))
    sparsity = np.log(norms.mean(axis=1)) - 2 * np.log(np.sqrt(norms).mean(axis=1))
    return np.column_stack([magnitude, sparsity])


@dataclass(frozen=True)
class NoveltyDetector:
    """Per-class upper limits on the statistics, fitted by `fit_novelty_detector`."""

    centers: np.ndarray = stored_as("centers")  # (channels, 2): the median statistics of the training images
    reference_patch_count: float = stored_as("reference_patch_count")  # their median patch count
    # (C, 2): the largest familiar deviations, for an image with each top class
    limits: np.ndarray = stored_as("limits")

    def find_unfamiliar(self, features: NoveltyFeatures, scores: np.ndarray) -> np.ndarray:
        """Return an (N,) mask of the images that exceed a limit of their top class in the (N, C) `scores`."""
        deviations = _compute_deviations(features, self.centers, self.reference_patch_count)
        return (deviations > self.limits[scores.argmax(axis=1)]).any(axis=1)


def fit_novelty_detector(features: NoveltyFeatures, scores: np.ndarray, labels: np.ndarray) -> NoveltyDetector | None:
    """Set each class's limits from held-out `features`, and their (N, C) `scores` and `labels`.

    A limit is a one-sided Student's t prediction bound over the images that have the class or rank it first, so a rare
    class is judged by its own images. Returns None if fewer than `MIN_IMAGE_COUNT` images have descriptors.
    """
    from scipy.special import stdtrit

    has_descriptors = np.isfinite(features.statistics).all(axis=2).any(axis=1)
    if has_descriptors.sum() < MIN_IMAGE_COUNT:
        return None
    features = features.select(has_descriptors)
    centers = np.ma.median(np.ma.masked_invalid(features.statistics), axis=0).filled(np.nan)
    reference_patch_count = float(np.median(features.patch_counts))
    deviations = _compute_deviations(features, centers, reference_patch_count)

    is_member = labels[has_descriptors] > 0
    is_member[np.arange(len(is_member)), scores[has_descriptors].argmax(axis=1)] = True
    is_member[:, ~is_member.any(axis=0)] = True
    by_class = [deviations[rows] for rows in is_member.T]
    counts = is_member.sum(axis=0)[:, None]
    means = np.array([values.mean(axis=0) for values in by_class])
    squared_errors = counts * np.array([values.var(axis=0) for values in by_class])

    pooled_dof = (counts - 1).sum()
    if not pooled_dof:
        return None
    pooled_variance = squared_errors.sum(axis=0) / pooled_dof
    variances = (squared_errors + POOLED_VARIANCE_WEIGHT * pooled_variance) / (counts - 1 + POOLED_VARIANCE_WEIGHT)
    prediction_sds = np.maximum(np.sqrt(variances), MIN_STANDARD_DEVIATION) * np.sqrt(1 + 1 / counts)
    dofs = np.minimum(counts - 1 + POOLED_VARIANCE_WEIGHT, pooled_dof)
    limits = means + np.maximum(-stdtrit(dofs, TAIL_PROBABILITY), MIN_LIMIT_DEVIATIONS) * prediction_sds
    return NoveltyDetector(centers, reference_patch_count, limits)


def _compute_deviations(features: NoveltyFeatures, centers: np.ndarray, reference_patch_count: float) -> np.ndarray:
    """Return the (N, 2) mean excess over `centers` across channels, minus the part due to a low patch count.

    It is −inf for an image with no descriptors in any channel.
    """
    excess = np.ma.masked_invalid(features.statistics - centers).mean(axis=1).filled(-np.inf)
    log_size_ratios = np.log(max(reference_patch_count, 1) / np.maximum(features.patch_counts, 1))
    return excess - np.maximum(log_size_ratios, 0)[:, None] * SIZE_SLOPES
