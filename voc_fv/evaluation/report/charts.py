"""The data of the report's charts. A point is (x, y), with both coordinates in [0, 1]."""

from typing import NamedTuple

import numpy as np

from voc_fv.classifiers.ranking import compute_precision_recall
from voc_fv.datasets.types import DIFFICULT, PRESENT
from voc_fv.evaluation.report.confusion_masks import ConfusionMasks

RECALL_LEVEL_COUNT = 100
RELIABILITY_BIN_COUNT = 10
MAX_VALUES_PER_BLOCK = 2**20

Points = list[tuple[float, float]]


class ReliabilityBin(NamedTuple):
    """The samples whose predicted probability is between `low` and `high`."""

    low: float
    high: float
    sample_count: int
    mean_probability: float
    positive_fraction: float  # the fraction of the samples in which the class is present

    @property
    def point(self) -> tuple[float, float]:
        """The bin's position in the reliability diagram."""
        return self.mean_probability, self.positive_fraction


def compute_precision_recall_curve(masks: ConfusionMasks, class_index: int, ties_keep_order: bool) -> Points:
    """Return subsampled (recall, precision) points for `class_index`, or no points if the class has no positive.

    If `ties_keep_order` is true, equal scores are ranked in row order, as in the devkit.
    """
    labels = np.ascontiguousarray(masks.true_labels[:, class_index])
    if PRESENT not in labels:
        return []
    precision, recall = compute_precision_recall(labels, masks.decisions.scores[:, class_index], ties_keep_order)
    # Keep the first point at each recall level, the point before it, and the last point.
    level_indices = np.searchsorted(recall, np.linspace(0, 1, RECALL_LEVEL_COUNT))
    indices = np.unique(np.concatenate([level_indices, np.maximum(level_indices - 1, 0), [len(recall) - 1]]))
    return [(0, precision[0]), *zip(recall[indices], precision[indices], strict=True)]


def compute_reliability_bins(masks: ConfusionMasks, single_label: bool) -> list[ReliabilityBin]:
    """Return the non-empty bins of the reliability diagram, or no bins if `masks` lacks probabilities or true labels.

    A sample is an (image, class) pair. With `single_label`, only each image's top class is used (Guo et al. 2017).
    """
    probabilities = masks.decisions.probabilities
    true_labels = masks.split.labels
    if probabilities is None or true_labels is None:
        return []
    if single_label:
        top_classes = masks.decisions.scores.argmax(axis=1)[:, None]
        probabilities = np.take_along_axis(probabilities, top_classes, axis=1)
        true_labels = np.take_along_axis(true_labels, top_classes, axis=1)

    sample_counts, probability_sums, positive_counts = bin_sums = np.zeros((3, RELIABILITY_BIN_COUNT))
    block_row_count = max(MAX_VALUES_PER_BLOCK // true_labels.shape[1], 1)
    for start in range(0, len(true_labels), block_row_count):
        block = slice(start, start + block_row_count)
        is_known = true_labels[block] != DIFFICULT
        block_probabilities = probabilities[block][is_known]
        is_positive = true_labels[block][is_known] == PRESENT
        bin_indices = np.minimum((block_probabilities * RELIABILITY_BIN_COUNT).astype(int), RELIABILITY_BIN_COUNT - 1)
        sample_counts += np.bincount(bin_indices, minlength=RELIABILITY_BIN_COUNT)
        probability_sums += np.bincount(bin_indices, block_probabilities, minlength=RELIABILITY_BIN_COUNT)
        positive_counts += np.bincount(bin_indices, is_positive, minlength=RELIABILITY_BIN_COUNT)
    return [
        ReliabilityBin(
            low=index / RELIABILITY_BIN_COUNT,
            high=(index + 1) / RELIABILITY_BIN_COUNT,
            sample_count=int(sample_count),
            mean_probability=probability_sum / sample_count,
            positive_fraction=positive_count / sample_count,
        )
        for index, (sample_count, probability_sum, positive_count) in enumerate(bin_sums.T.tolist())
        if sample_count
    ]


def compute_convergence_curve(log_likelihood: np.ndarray) -> Points:
    """Return the `log_likelihood` of each EM iteration, scaled to the unit square. One iteration gives no points."""
    if len(log_likelihood) < 2:
        return []
    scaled_values = (log_likelihood - log_likelihood.min()) / (np.ptp(log_likelihood) or 1)
    return list(zip(np.linspace(0, 1, len(scaled_values)), scaled_values, strict=True))
