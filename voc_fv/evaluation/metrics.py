"""Classification metrics: average precision (AP), accuracy, precision, recall and F1."""

from collections.abc import Sequence
from typing import Any, get_args

import numpy as np
from numpy.typing import ArrayLike

from voc_fv.classifiers.calibration import is_single_label
from voc_fv.classifiers.ranking import Metric, compute_class_ap, is_ap_defined
from voc_fv.errors import ConfigError, DataError


def average_precision(labels: ArrayLike, scores: ArrayLike, metric: Metric = "voc07") -> float | None:
    """Compute the average precision of one class as the Pascal VOC devkit does.

    Parameters
    ----------
    labels : array-like of shape (N,)
        1 (present), −1 (absent) or 0 (difficult, and ignored).
    scores : array-like of shape (N,)
        Equal scores keep their order, and NaN ranks last.
    metric : {"voc07", "area"}
        "voc07" averages the precision at recall 0, 0.1, … 1, and "area" averages it over all recall values.

    Returns
    -------
    float or None
        None if `labels` has no positive.
    """
    labels = np.asarray(labels)
    scores = np.asarray(scores, np.float64)
    if metric not in get_args(Metric):
        raise ConfigError(f"metric must be 'voc07' or 'area'; got {metric!r}.")
    if labels.ndim != 1 or labels.shape != scores.shape:
        raise DataError(f"labels and scores must both have shape (N,); got shapes {labels.shape} and {scores.shape}.")
    label_values = set(labels.tolist())
    if label_values == {0, 1} or not label_values <= {-1, 0, 1}:
        examples = ", ".join(sorted(map(repr, label_values))[:5])
        raise DataError(
            f"labels must be 1 (present), -1 (absent) or 0 (difficult, and ignored); got values such as {examples}. "
            "For labels of 0 and 1, or False and True, pass np.where(labels, 1, -1)."
        )
    return compute_class_ap(labels, scores, metric, ties_keep_order=True)


def find_top_classes(scores: np.ndarray) -> np.ndarray:
    """Return the (N,) index of the highest-scoring class in each row of the (N, C) `scores`. NaN ranks last."""
    return np.nan_to_num(scores, nan=-np.inf).argmax(axis=1)


def compute_score_metrics(
    classes: Sequence[str], labels: np.ndarray | None, scores: np.ndarray, metric: Metric, ties_keep_order: bool = False
) -> dict[str, Any]:
    """Compute the metrics that depend only on the scores, under their keys in results.json.

    Parameters
    ----------
    classes : sequence of C class names
    labels : (N, C) array of 1, −1 and 0 (difficult), or None for an unlabeled split
    scores : (N, C) array
    metric : the definition of AP, "voc07" or "area"
    ties_keep_order : whether equal scores are ranked in row order, as in the devkit

    Returns
    -------
    dict
        The AP of each class (None unless it has a positive and a negative) and their mean. With exactly one label per
        image, also the accuracy, the mean class accuracy and the confusion matrix.
    """
    metrics: dict[str, Any] = {"map": None, "ap": {}, "metric": metric, "images": len(scores)}
    if labels is None:
        return metrics
    metrics["ap"] = dict.fromkeys(classes)
    for column in np.flatnonzero(is_ap_defined(labels)).tolist():
        metrics["ap"][classes[column]] = compute_class_ap(labels[:, column], scores[:, column], metric, ties_keep_order)
    defined_aps = [ap for ap in metrics["ap"].values() if ap is not None]
    if defined_aps:
        metrics["map"] = float(np.mean(defined_aps))
    if is_single_label(labels):
        confusion_matrix = np.zeros((len(classes), len(classes)), int)
        np.add.at(confusion_matrix, (labels.argmax(axis=1), find_top_classes(scores)), 1)
        correct_counts = confusion_matrix.diagonal()
        image_counts = confusion_matrix.sum(axis=1)
        has_images = image_counts > 0
        metrics["accuracy"] = float(correct_counts.sum() / image_counts.sum())
        metrics["mean_class_accuracy"] = float(np.mean(correct_counts[has_images] / image_counts[has_images]))
        metrics["confusion"] = confusion_matrix.tolist()
    return metrics


def compute_prediction_metrics(
    classes: Sequence[str], true_labels: np.ndarray | None, predicted_labels: np.ndarray
) -> dict[str, Any]:
    """Compute precision, recall and F1, under their keys in results.json.

    Parameters
    ----------
    classes : sequence of C class names
    true_labels : (N, C) array of 1, −1 and 0 (difficult, and ignored), or None for an unlabeled split
    predicted_labels : (N, C) boolean array

    Returns
    -------
    dict
        The three metrics of each class, their means over the classes that have a positive, and the number of images
        with no predicted label. An undefined metric is None.
    """
    keys = ("precision", "recall", "f1")
    unlabeled_count = int((~predicted_labels.any(axis=1)).sum())
    metrics: dict[str, Any] = dict.fromkeys(keys) | {"by_class": {}, "unlabelled": unlabeled_count}
    if true_labels is None:
        return metrics
    true_positive_counts = (predicted_labels & (true_labels > 0)).sum(axis=0)
    predicted_counts = (predicted_labels & (true_labels != 0)).sum(axis=0)
    positive_counts = (true_labels > 0).sum(axis=0)
    precision = true_positive_counts / predicted_counts.clip(1)
    recall = true_positive_counts / positive_counts.clip(1)
    f1 = 2 * true_positive_counts / (predicted_counts + positive_counts).clip(1)
    class_metrics = np.column_stack([precision, recall, f1])
    for name, values, positive_count in zip(classes, class_metrics.tolist(), positive_counts, strict=True):
        metrics["by_class"][name] = dict(zip(keys, values, strict=True)) if positive_count else dict.fromkeys(keys)
    if positive_counts.any():
        metrics.update(zip(keys, class_metrics[positive_counts > 0].mean(axis=0).tolist(), strict=True))
    return metrics
