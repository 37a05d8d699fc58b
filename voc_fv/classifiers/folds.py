"""Cross-validation: fold assignment, held-out scores, and the search for the regularization parameter C."""

from collections.abc import Callable
from itertools import product

import numpy as np

from voc_fv.backend.threads import map_in_order
from voc_fv.classifiers.ranking import compute_class_ap
from voc_fv.support.progress import create_progress_bar

DEFAULT_FOLD_COUNT = 3
# A small set gets more folds, since classifiers trained without a third of it differ much from the final ones.
MAX_SMALL_SET_SIZE = 2000
SMALL_SET_FOLD_COUNT = 5
# Up to this many independent training images, each fold has its own vocabulary. At this size, sharing one lowers
# the held-out margins by about 6%, and the effect falls in inverse proportion to the size.
MAX_REFIT_GROUP_COUNT = 150
C_CANDIDATES = (0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0)
FALLBACK_C = 10.0  # used if no class can be cross-validated
MAX_C_SEARCH_CLASSES = 40  # all classes share one C, and searching on more would hardly change it

# (labels, rows, c) -> scores: trains a classifier for each column of `labels`, and scores the images at `rows`.
FitAndScore = Callable[[np.ndarray, np.ndarray, float], np.ndarray]


def get_fold_count(image_count: int) -> int:
    """Return the number of cross-validation folds for a training set of `image_count` images."""
    return SMALL_SET_FOLD_COUNT if image_count <= MAX_SMALL_SET_SIZE else DEFAULT_FOLD_COUNT


def assign_folds(
    labels: np.ndarray, groups: np.ndarray, rng: np.random.Generator, count: int = DEFAULT_FOLD_COUNT
) -> np.ndarray:
    """Return (N,) fold indices below `count`, stratified by the (N, C) `labels`. Equal `groups` share a fold.

    Each group belongs to the stratum of its rarest class, and each stratum is spread evenly over the folds. Strata
    of equal size are spread identically, so that no fold trains on fewer images of the class that it holds out most.
    With fewer groups than folds, some folds are empty.
    """
    group_indices = np.unique(groups, return_inverse=True)[1]
    is_positive = labels > 0
    class_sizes = np.append(is_positive.sum(axis=0), len(labels) + 1)  # the last entry is for groups with no class
    class_size_ranks = np.argsort(np.argsort(class_sizes, kind="stable"))
    strata = np.full(group_indices.max() + 1, class_size_ranks[-1])
    rows, columns = is_positive.nonzero()
    np.minimum.at(strata, group_indices[rows], class_size_ranks[columns])
    stratum_sizes = np.bincount(strata)
    stratum_starts = stratum_sizes.cumsum() - stratum_sizes
    ranks_in_stratum = np.argsort(np.lexsort((rng.random(len(strata)), strata))) - stratum_starts[strata]
    group_folds = (2 * ranks_in_stratum + 1) * count // (2 * stratum_sizes[strata])
    return group_folds[group_indices]


def compute_held_out_scores(fit_and_score: FitAndScore, labels: np.ndarray, folds: np.ndarray, c: float) -> np.ndarray:
    """Return the (N, C) scores of each row from classifiers trained without its fold. They are NaN in fold −1.

    `fit_and_score` is called once for each fold of the (N,) `folds`, with the remaining `labels` and with `c`.
    """
    scores = np.full(labels.shape, np.nan, np.float32)
    for fold in np.unique(folds[folds >= 0]):
        rows = np.flatnonzero(folds == fold)
        training_labels = _mask_labels(labels, folds == fold)
        has_positives = (training_labels > 0).any(axis=0)
        has_negatives = (training_labels < 0).any(axis=0)
        scores[rows] = np.where(has_positives, 1, -1)  # a constant classifier, for a class with labels of one sign
        learnable_columns = np.flatnonzero(has_positives & has_negatives)
        if learnable_columns.size:
            scores[np.ix_(rows, learnable_columns)] = fit_and_score(training_labels[:, learnable_columns], rows, c)
    return scores


def choose_c(fit_and_score: FitAndScore, labels: np.ndarray, folds: np.ndarray, workers: int) -> float:
    """Return the one of `C_CANDIDATES` with the highest held-out mAP for the (N, C) `labels` and (N,) `folds`.

    Only classes with positives and negatives in every fold count. `workers` threads call `fit_and_score` concurrently.
    """
    fold_masks = [folds == fold for fold in np.unique(folds[folds >= 0])]
    is_usable = np.ones(labels.shape[1], bool)
    for mask in fold_masks:
        is_usable &= (labels[mask] == 1).any(axis=0) & (labels[mask] == -1).any(axis=0)
    usable_columns = np.flatnonzero(is_usable)
    if len(fold_masks) < 2 or not len(usable_columns):
        return FALLBACK_C
    spaced_indices = np.unique(np.linspace(0, len(usable_columns) - 1, MAX_C_SEARCH_CLASSES).round().astype(int))
    search_labels = labels[:, usable_columns[spaced_indices]]

    def compute_held_out_map(trial: tuple[np.ndarray, float]) -> float:
        is_held_out, c = trial
        scores = fit_and_score(_mask_labels(search_labels, is_held_out), np.flatnonzero(is_held_out), c)
        columns = zip(search_labels[is_held_out].T, scores.T, strict=True)
        return np.array(
            [compute_class_ap(class_labels, class_scores, "area") for class_labels, class_scores in columns]
        ).mean()

    trials = list(product(fold_masks, C_CANDIDATES))
    trial_maps = list(
        create_progress_bar(map_in_order(compute_held_out_map, trials, workers), "choosing C", "fits", len(trials))
    )
    candidate_maps = np.reshape(trial_maps, (len(fold_masks), -1)).mean(axis=0).round(4)
    # Ties, which are common with little data, go to the largest C: a small C compresses the range of the scores.
    _, best_c = max(zip(candidate_maps, C_CANDIDATES, strict=True))
    return best_c


def _mask_labels(labels: np.ndarray, is_held_out: np.ndarray) -> np.ndarray:
    """Return the (N, C) `labels` with 0 in the rows of the (N,) mask `is_held_out`."""
    return np.where(is_held_out[:, None], 0, labels)
