"""Average precision as the Pascal VOC devkit computes it (Everingham et al. 2010).

Labels are 1 (present), −1 (absent) or 0 (difficult: excluded). A score of NaN ranks last.
"""

from typing import Literal

import numpy as np

Metric = Literal["voc07", "area"]


def rank_by_score(labels: np.ndarray, scores: np.ndarray, ties_keep_order: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the nonzero (N,) `labels` by descending `scores`, and a mask of the operating points.

    An operating point is a rank at which precision and recall are measured. If `ties_keep_order`, every rank is one,
    and equal scores keep their input order, as in the devkit. Otherwise only the last of equal scores is one.
    """
    order = np.argsort(-scores, kind="stable")
    order = order[labels[order] != 0]
    sorted_scores = np.nan_to_num(scores[order], nan=-np.inf)
    is_last_of_ties = np.append(sorted_scores[1:] != sorted_scores[:-1], True)
    return order, is_last_of_ties | ties_keep_order


def compute_precision_recall(
    labels: np.ndarray, scores: np.ndarray, ties_keep_order: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the precision and the recall at each operating point of `rank_by_score`. `labels` must have a positive."""
    order, is_operating_point = rank_by_score(labels, scores, ties_keep_order)
    true_positive_counts = np.cumsum(labels[order] > 0)
    precision = true_positive_counts / np.arange(1, len(order) + 1)
    recall = true_positive_counts / true_positive_counts[-1]
    return precision[is_operating_point], recall[is_operating_point]


def is_ap_defined(labels: np.ndarray) -> np.ndarray:
    """Return a (C,) mask of the columns of `labels` with a positive and a negative. Without one, AP is trivial."""
    return (labels > 0).any(axis=0) & (labels < 0).any(axis=0)


def compute_class_ap(
    labels: np.ndarray, scores: np.ndarray, metric: Metric, ties_keep_order: bool = False
) -> float | None:
    """Return the average precision of one class's (N,) `scores`, or None if `labels` has no positive.

    `metric` is "area" for the area under the interpolated precision-recall curve, or "voc07" for its mean at 11 recall
    levels. For `ties_keep_order`, see `rank_by_score`.
    """
    if not (labels > 0).any():
        return None
    precision, recall = compute_precision_recall(labels, scores, ties_keep_order)
    interpolated_precision = np.maximum.accumulate(precision[::-1])[::-1]
    if metric == "area":
        return float(np.sum(np.diff(recall, prepend=0) * interpolated_precision))
    return float(interpolated_precision[np.searchsorted(recall, np.arange(11) / 10)].mean())
