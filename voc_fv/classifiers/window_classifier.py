"""A linear window classifier for each class, trained one image at a time. An image's score is its best window's.

A positive window should score 1, and every window of an image without the class at most 0. The loss is the squared
hinge, with one slack variable for all the negative windows of an image and class. It is minimized by dual coordinate
descent (Hsieh et al. 2008) on one image's coefficients at a time, so that only window indices and coefficients are
kept between epochs.

Each class has three classifiers, each of which holds out one fold of the images, and the model uses their mean. The
classifier that holds out an image gives its held-out score, and selects its positive window if it has no box, so that
a selection cannot reinforce itself (Cinbis, Verbeek and Schmid 2014). The other two each mine their own hard negatives
in it: a classifier trained only on another's would keep its own false positives, which determine its best window.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from voc_fv.classifiers.folds import DEFAULT_FOLD_COUNT

BIAS_FEATURE = 0.2  # the constant feature of the bias: small, or each update would shift all of a class's scores
# Each classifier mines negatives for at most this many classes in one image, which bounds the cost for any class count.
MAX_MINED_CLASSES = 10
WINDOWS_PER_BOX = 2
MAX_BOXES_PER_CLASS = 6  # in one image; those with the highest IoU are kept
MIN_IOU = 0.3  # a box whose best window has a lower IoU is too small, and is used only if the image has no better one


class WindowExamples(NamedTuple):
    """The E training examples of one image. Each is a pair of a window and a class."""

    windows: np.ndarray  # (E,) window indices
    classes: np.ndarray  # (E,) class indices
    signs: np.ndarray  # (E,) ±1, or 0 for a former positive
    coefficients: np.ndarray  # (E, folds) the dual coefficients in each classifier of the example's class

    @classmethod
    def create_empty(cls) -> "WindowExamples":
        empty = np.empty(0, np.intp)
        return cls(empty, empty, empty, np.empty((0, DEFAULT_FOLD_COUNT)))


def select_positive_windows(ious: np.ndarray, box_classes: np.ndarray) -> dict[int, list[int]]:
    """Return, by class index, the indices of the windows that best match an image's boxes.

    `ious` is the (boxes, windows) intersection over union, and `box_classes` holds each box's class index.
    """
    best_ious = ious.max(axis=1)
    best_windows = np.argsort(-ious, axis=1, kind="stable")[:, :WINDOWS_PER_BOX]
    windows_by_class = {}
    for class_index in np.unique(box_classes).tolist():
        ranked_boxes = sorted(np.flatnonzero(box_classes == class_index), key=lambda box: -best_ious[box])
        boxes = [box for box in ranked_boxes[:MAX_BOXES_PER_CLASS] if best_ious[box] >= MIN_IOU]
        if not boxes:
            boxes = ranked_boxes[:1]
        windows_by_class[class_index] = np.unique(best_windows[boxes]).tolist()
    return windows_by_class


def mine_examples(
    scores: np.ndarray,
    held_out_fold: int,
    previous: WindowExamples,
    labels: np.ndarray,
    positive_windows: dict[int, list[int]],
) -> WindowExamples:
    """Return one image's examples: the previous ones, its positives, and its hardest negatives.

    Parameters
    ----------
    scores : (windows, folds, C) from the current classifiers, with their biases
    held_out_fold : the image's fold
    previous : its examples after the last epoch, whose coefficients are carried over
    labels : (C,) its labels
    positive_windows : the result of `select_positive_windows`. A positive class with no entry uses its best held-out
        window.
    """
    best_windows = scores.argmax(axis=0).tolist()
    best_negative_scores = np.where(labels < 0, scores.max(axis=0), -np.inf)
    # The keys of both dicts are (window, class index).
    previous_coefficients = {}
    signs = {}
    for window, class_index, _, coefficients in zip(*previous, strict=True):
        key = (int(window), int(class_index))
        previous_coefficients[key] = coefficients
        signs[key] = -1 if labels[class_index] < 0 else 0
    for class_index in np.flatnonzero(labels > 0).tolist():
        for window in positive_windows.get(class_index, [best_windows[held_out_fold][class_index]]):
            signs[window, class_index] = 1
    for fold in set(range(DEFAULT_FOLD_COUNT)) - {held_out_fold}:
        for class_index in np.argsort(-best_negative_scores[fold], kind="stable")[:MAX_MINED_CLASSES].tolist():
            if best_negative_scores[fold, class_index] >= 0:
                signs[best_windows[fold][class_index], class_index] = -1
    if not signs:
        return WindowExamples.create_empty()
    windows, classes = np.array(list(signs)).T
    coefficients = np.array([previous_coefficients.get(key, np.zeros(DEFAULT_FOLD_COUNT)) for key in signs])
    return WindowExamples(windows, classes, np.array(list(signs.values())), coefficients)


@dataclass(frozen=True)
class FoldClassifiers:
    """The window classifier of each fold and class."""

    weights: np.ndarray  # (folds, C, D) float32
    biases: np.ndarray  # (folds, C)

    def fit_image(
        self, examples: WindowExamples, vectors: np.ndarray, vector_rows: np.ndarray, held_out_fold: int, c: float
    ) -> WindowExamples:
        """Optimize one image's dual coefficients, and update `weights` and `biases` in place.

        Example i of `examples` has the vector `vectors[vector_rows[i]]`. The classifiers of `held_out_fold` do not
        change. `c` is the inverse regularization strength. Returns the examples that have a nonzero coefficient.
        """
        coefficients = np.zeros_like(examples.coefficients)
        for class_index in np.unique(examples.classes):
            indices = np.flatnonzero(examples.classes == class_index)
            class_vectors = vectors[vector_rows[indices]]
            # In float32, the Gram matrix would not stay positive definite.
            gram = np.matmul(class_vectors, class_vectors.T, dtype=np.float64) + BIAS_FEATURE**2
            for fold in set(range(DEFAULT_FOLD_COUNT)) - {held_out_fold}:
                old_coefficients = examples.coefficients[indices, fold]
                scores = class_vectors @ self.weights[fold, class_index] + self.biases[fold, class_index]
                base_scores = scores - gram @ old_coefficients
                coefficients[indices, fold] = _solve_dual_block(gram, base_scores, examples.signs[indices], c)
                change = coefficients[indices, fold] - old_coefficients
                self.weights[fold, class_index] += np.dot(change.astype(np.float32), class_vectors)
                self.biases[fold, class_index] += BIAS_FEATURE**2 * change.sum()
        is_support = coefficients.any(axis=1)
        return WindowExamples(*(array[is_support] for array in examples._replace(coefficients=coefficients)))


def _solve_dual_block(gram: np.ndarray, base_scores: np.ndarray, signs: np.ndarray, c: float) -> np.ndarray:
    """Return the (E,) coefficients signs·α, for the α ≥ 0 that minimizes ½·αᵀ(gram + S / 2c)α − violationsᵀα.

    `gram` is (E, E), for the examples of one image and class. `base_scores` are their scores without their own
    contribution to the weights. S couples the examples that share a slack variable.
    """
    from scipy.optimize import nnls

    active = np.flatnonzero(signs)
    if signs.max() > 0:
        violations = 1 - base_scores[active]
        slack_coupling = np.eye(len(active))
    else:
        violations = base_scores[active]
        slack_coupling = 1 + 1e-3 * np.eye(len(active))  # the ridge keeps it definite for identical windows
    factor = np.linalg.cholesky(gram[np.ix_(active, active)] + slack_coupling / (2 * c))
    coefficients = np.zeros(len(signs))
    coefficients[active] = signs[active] * nnls(factor.T, np.linalg.solve(factor, violations))[0]
    return coefficients


def compute_fold_offsets(held_out_scores: np.ndarray, labels: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Return the (folds, C) mean of the (N, C) `held_out_scores` over the negative `labels` of each of `folds`.

    A classifier's last updates shift all its scores equally, so folds are comparable only after this is subtracted.
    """
    is_fold_negative = (folds == np.arange(DEFAULT_FOLD_COUNT)[:, None])[..., None] & (labels < 0)
    return (is_fold_negative * held_out_scores).sum(axis=1) / is_fold_negative.sum(axis=1).clip(1)
