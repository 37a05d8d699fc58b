"""Comparison of the predicted labels of a split with its true labels."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from voc_fv.classifiers.calibration import Decisions
from voc_fv.datasets import Split
from voc_fv.datasets.types import ABSENT, DIFFICULT, PRESENT


class ConfusedPair(NamedTuple):
    """Two class indices, and the number of images that are false negatives of one and false positives of the other."""

    true_class: int
    predicted_class: int
    image_count: int


class ClassCounts(NamedTuple):
    """Numbers of images by class. Each array has shape (C,)."""

    predictions: np.ndarray
    positives: np.ndarray
    false_negatives: np.ndarray
    false_positives: np.ndarray


@dataclass(frozen=True, eq=False)
class ConfusionMasks:
    """The true positives, false negatives and false positives of `decisions` on `split`, as (N, C) boolean masks.

    A difficult or unknown label is in none of the masks. Instances are hashed by identity.
    """

    split: Split
    decisions: Decisions

    @property
    def predicted_labels(self) -> np.ndarray:
        """The (N, C) boolean mask of the predicted classes."""
        return self.decisions.labels

    @cached_property
    def true_labels(self) -> np.ndarray:
        """The (N, C) labels of the split. All are `DIFFICULT` if it is unlabeled."""
        if self.split.labels is None:
            return np.full(self.predicted_labels.shape, DIFFICULT, np.int8)
        return self.split.labels

    @cached_property
    def true_positives(self) -> np.ndarray:
        return self.predicted_labels & (self.true_labels == PRESENT)

    @cached_property
    def false_negatives(self) -> np.ndarray:
        return ~self.predicted_labels & (self.true_labels == PRESENT)

    @cached_property
    def false_positives(self) -> np.ndarray:
        return self.predicted_labels & (self.true_labels == ABSENT)

    @cached_property
    def has_no_prediction(self) -> np.ndarray:
        """The (N,) mask of the images with no predicted label."""
        return ~self.predicted_labels.any(axis=1)

    @property
    def confidences(self) -> np.ndarray:
        """The (N, C) probabilities, or the scores if the model is not calibrated."""
        return self.decisions.scores if self.decisions.probabilities is None else self.decisions.probabilities

    def count_by_class(self) -> ClassCounts:
        """Count the predictions, positives, false negatives and false positives of each class."""
        false_negative_counts = self.false_negatives.sum(axis=0)
        return ClassCounts(
            predictions=self.predicted_labels.sum(axis=0),
            positives=self.true_positives.sum(axis=0) + false_negative_counts,
            false_negatives=false_negative_counts,
            false_positives=self.false_positives.sum(axis=0),
        )

    def compute_confusion_matrix(self) -> np.ndarray:
        """Return the (C, C + 1) image counts by true and predicted class. The last column is for no prediction."""
        predictions = np.column_stack([self.predicted_labels, self.has_no_prediction])
        return _count_cooccurrences(self.true_labels == PRESENT, predictions)

    def find_confused_pairs(self, max_count: int) -> list[ConfusedPair]:
        """Return up to `max_count` pairs of classes, the most frequently confused first.

        With one label per image, their counts are the off-diagonal entries of the confusion matrix.
        """
        counts = _count_cooccurrences(self.false_negatives, self.false_positives)
        class_pairs = np.argwhere(counts)
        order = np.argsort(-counts[counts > 0], kind="stable")
        return [
            ConfusedPair(true_class, predicted_class, int(counts[true_class, predicted_class]))
            for true_class, predicted_class in class_pairs[order[:max_count]].tolist()
        ]

    def count_correct_without_prediction(self) -> int:
        """Count the images that have no predicted label, but whose top class is a true class.

        Accuracy, which uses the top class, counts them as correct. Recall counts them as false negatives.
        """
        rows = np.flatnonzero(self.has_no_prediction)
        top_classes = self.decisions.scores[rows].argmax(axis=1)
        return int((self.true_labels[rows, top_classes] == PRESENT).sum())


def _count_cooccurrences(sparse_mask: np.ndarray, other_mask: np.ndarray) -> np.ndarray:
    """Return the (A, B) integer product sparse_maskᵀ · other_mask of boolean arrays of shapes (N, A) and (N, B).

    Only the rows that `sparse_mask` selects are summed, so this is fast when it has few true entries.
    """
    return np.array([other_mask[row_mask].sum(axis=0) for row_mask in sparse_mask.T])
