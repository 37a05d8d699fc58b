"""Late fusion: the weight of a second classifier's score relative to the first's, fitted to held-out scores."""

import numpy as np

from voc_fv.classifiers.ranking import compute_class_ap

# Weights of the second score, after it is scaled to the standard deviation of the first.
WEIGHT_CANDIDATES = np.array([0, 0.125, 0.25, 0.375, 0.5, 0.7, 1, 1.4, 2, 3])
# A class's APs are shrunk towards the mean APs of all classes, which count as this many of its positives.
MEAN_AP_PSEUDO_COUNT = 200


def fit_fusion_weights(first_scores: np.ndarray, second_scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the (C,) weights w that maximize the AP of `first_scores` + w·`second_scores`.

    All three arguments are (N, C). Rows in which `first_scores` has NaN are ignored.
    """
    is_scored = ~np.isnan(first_scores).any(axis=1)
    first_scores = first_scores[is_scored]
    second_scores = second_scores[is_scored]
    labels = labels[is_scored]
    second_sd = second_scores.std(axis=0).mean()
    scale = first_scores.std(axis=0).mean() / (second_sd if second_sd else np.inf)
    aps = np.zeros((labels.shape[1], len(WEIGHT_CANDIDATES)))
    for column, index in np.ndindex(aps.shape):
        fused_scores = first_scores[:, column] + scale * WEIGHT_CANDIDATES[index] * second_scores[:, column]
        ap = compute_class_ap(labels[:, column], fused_scores, "area")
        if ap is not None:
            aps[column, index] = ap
    positive_counts = (labels > 0).sum(axis=0)[:, None]
    best_indices = (positive_counts * aps + MEAN_AP_PSEUDO_COUNT * aps.mean(axis=0)).argmax(axis=1)
    return scale * WEIGHT_CANDIDATES[best_indices]
