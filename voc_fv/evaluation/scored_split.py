"""The scores and labels of a test split, from which its metrics and confidence intervals are computed."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from voc_fv.classifiers.calibration import is_single_label
from voc_fv.classifiers.ranking import Metric, is_ap_defined
from voc_fv.evaluation.bootstrap import BootstrapDistribution, bootstrap_average_precision, bootstrap_count_ratio
from voc_fv.evaluation.intervals import compute_class_intervals, compute_confidence_interval
from voc_fv.evaluation.metrics import compute_prediction_metrics, compute_score_metrics, find_top_classes
from voc_fv.support.stored_fields import stored_as

# The folds share training images, so their errors are correlated, and the final model differs from each fold's model.
# A bootstrap over the scored images captures neither. `scripts/small_set_figures.py` measures the resulting coverage.
CROSS_VALIDATION_VARIANCE_FACTOR = 1.5


@dataclass(frozen=True)
class ScoredSplit:
    """The scores of N images for C classes, with everything needed to evaluate them. It is stored in scores.h5."""

    classes: list[str] = stored_as("classes")
    labels: np.ndarray | None = stored_as("labels")  # (N, C) of 1, −1 and 0 (difficult); None if unlabeled
    scores: np.ndarray = stored_as("scores")  # (N, C)
    groups: np.ndarray = stored_as("groups")  # (N,) group indices from 0; duplicates of an image share a group
    metric: Metric = stored_as("metric")
    ties_keep_order: bool = stored_as("ties_keep_order", default=False)
    # (N, C) bool: the labels that the model predicted. None if only the scores are known.
    predicted_labels: np.ndarray | None = stored_as("given", default=None)
    cross_validated: bool = stored_as("cross_validated", default=False)

    @property
    def classes_with_ap(self) -> list[str]:
        """The names of the classes whose AP is defined: those with a positive and a negative."""
        if self.labels is None:
            return []
        return [self.classes[column] for column in np.flatnonzero(is_ap_defined(self.labels))]

    def compute_metrics(self) -> dict[str, Any]:
        """Return the metrics under their keys in results.json, without confidence intervals."""
        metrics = compute_score_metrics(self.classes, self.labels, self.scores, self.metric, self.ties_keep_order)
        if self.predicted_labels is not None:
            metrics |= compute_prediction_metrics(self.classes, self.labels, self.predicted_labels)
        return metrics

    def bootstrap_metrics(self) -> dict[str, BootstrapDistribution]:
        """Return the bootstrap distribution of each summary metric that is defined, by its key in results.json."""
        if self.labels is None or not (self.labels > 0).any():
            return {}
        is_positive = self.labels > 0
        distributions = {}
        if self.classes_with_ap:
            distributions["map"] = bootstrap_average_precision(
                self.labels, self.scores, self.groups, self.metric, self.ties_keep_order
            )
        if is_single_label(self.labels):
            is_top_class = find_top_classes(self.scores)[:, None] == np.arange(len(self.classes))
            is_true_positive = is_positive & is_top_class
            is_correct = is_true_positive.any(axis=1, keepdims=True)
            distributions["accuracy"] = bootstrap_count_ratio(is_correct, [np.ones_like(is_correct)], self.groups)
            distributions["mean_class_accuracy"] = bootstrap_count_ratio(is_true_positive, [is_positive], self.groups)
        if self.predicted_labels is not None:
            is_predicted = self.predicted_labels & (self.labels != 0)
            distributions["f1"] = bootstrap_count_ratio(
                is_predicted & is_positive, [is_positive, is_predicted], self.groups
            )
        if self.cross_validated:
            for key, distribution in distributions.items():
                distributions[key] = distribution.inflate_variance(CROSS_VALIDATION_VARIANCE_FACTOR)
        return distributions

    def compute_intervals(self, distributions: dict[str, BootstrapDistribution]) -> dict[str, Any]:
        """Return the 95% confidence intervals of the bootstrap `distributions`, under their keys in results.json.

        Each summary metric has `<key>_interval`, and `ap_interval` is by class name. An undefined interval is None.
        """
        metric_intervals: dict[str, Any] = {"map_interval": None}
        if self.predicted_labels is not None:
            metric_intervals["f1_interval"] = None
        for key, distribution in distributions.items():
            metric_intervals[f"{key}_interval"] = compute_confidence_interval(distribution)
        ap_intervals: dict[str, list[float] | None] = {} if self.labels is None else dict.fromkeys(self.classes)
        if "map" in distributions:
            ap_intervals.update(zip(self.classes_with_ap, compute_class_intervals(distributions["map"]), strict=True))
        return metric_intervals | {"ap_interval": ap_intervals}

    def compute_results(self) -> dict[str, Any]:
        """Return the metrics and their confidence intervals, under their keys in results.json."""
        return self.compute_metrics() | self.compute_intervals(self.bootstrap_metrics())
