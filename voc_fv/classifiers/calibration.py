"""Decision thresholds and probabilities, fitted to the held-out scores of the training images.

A classifier's own zero is a poor threshold: for a rare class, nearly every score is negative. The biases are therefore
shifted so that zero becomes the threshold, which changes no ranking.

For multi-label data, each class has a sigmoid p = 1 / (1 + exp(−a·s − b)) (Platt 1999). For single-label data, the
classes share one threshold and a softmax (see `softmax_calibration`), whose offsets are also added to the biases.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from voc_fv.classifiers.softmax_calibration import fit_softmax
from voc_fv.support.stored_fields import stored_as

# Prior standard deviations of a class's slope (relative to the shared slope) and offset, around the shared values.
RELATIVE_SLOPE_PRIOR_SD = 0.3
OFFSET_PRIOR_SD = 1.0
# The final classifiers train on more images than a fold's, so their scores have about this much more spread.
FINAL_SCORE_SCALE = 1.05
MAX_NEWTON_STEPS = 50
# The target fraction of correctly classified images that get no label.
FALSE_REJECTION_RATE = 0.005
# The highest rejection threshold, on a scale from the score of a zero vector (0) to the median top score (1).
MAX_RELATIVE_THRESHOLD = 1 / 3


class Decisions(NamedTuple):
    """A model's outputs for N images."""

    scores: np.ndarray  # (N, C)
    labels: np.ndarray  # (N, C) bool: the predicted classes of each image
    probabilities: np.ndarray | None  # (N, C), or None if the model is not calibrated
    unfamiliar: np.ndarray  # (N,) bool: blank, or unlike the training set


@dataclass(frozen=True)
class Calibration:
    """The mapping from scores to probabilities: a softmax of the logits if `single_label`, otherwise sigmoids."""

    slopes: np.ndarray = stored_as("slopes")  # (C,)
    offsets: np.ndarray = stored_as("offsets")  # (C,) for scores whose threshold is zero
    priors: np.ndarray = stored_as("priors")  # (C,) the fraction of the training images that have each class
    single_label: bool = stored_as("single_label")

    def decide(self, scores: np.ndarray, unfamiliar: np.ndarray) -> Decisions:
        """Return the labels and probabilities for the (N, C) `scores`.

        An image in the (N,) mask `unfamiliar` gets no label and has `priors` as probabilities, whatever its scores.
        """
        logits = scores * self.slopes + self.offsets
        labels = (scores > 0) & ~unfamiliar[:, None]
        if self.single_label:
            labels &= np.arange(scores.shape[1]) == scores.argmax(axis=1)[:, None]
            probabilities = _apply_softmax(logits)
        else:
            probabilities = _apply_sigmoid(logits)
        return Decisions(scores, labels, np.where(unfamiliar[:, None], self.priors, probabilities), unfamiliar)


def is_single_label(labels: np.ndarray) -> bool:
    """Return whether the (N, C) `labels` have several classes, and exactly one positive in each row."""
    return labels.shape[1] > 1 and bool(((labels > 0).sum(axis=1) == 1).all())


def calibrate(
    held_out_scores: np.ndarray, labels: np.ndarray, biases: np.ndarray, folds: np.ndarray
) -> tuple[Calibration, np.ndarray]:
    """Return the calibration, and the (C,) thresholds to subtract from the scores.

    Parameters
    ----------
    held_out_scores, labels : (N, C) of the training images
    biases : (C,) of the final classifiers
    folds : (N,) the fold that scored each row, or −1 for a row that has no held-out scores
    """
    priors = (labels > 0).mean(axis=0)
    class_count = labels.shape[1]
    if is_single_label(labels):
        rows = _find_learnable_rows(labels.argmax(axis=1), folds)
        scores = held_out_scores[rows].astype(np.float64)
        true_classes = labels[rows].argmax(axis=1)
        slope, class_offsets = fit_softmax(scores, true_classes, (labels > 0).sum(axis=0))
        threshold = _compute_rejection_threshold(scores + class_offsets, true_classes, biases + class_offsets)
        calibration = Calibration(np.full(class_count, slope), np.zeros(class_count), priors, single_label=True)
        return calibration, threshold - class_offsets
    scores = held_out_scores[folds >= 0].astype(np.float64)
    labels = labels[folds >= 0]
    slopes, offsets = _fit_class_sigmoids(scores, labels)
    thresholds = (_find_f1_optimal_logits(scores * slopes + offsets, labels != 0) - offsets) / slopes
    return Calibration(slopes, offsets + slopes * thresholds, priors, single_label=False), thresholds


def _fit_class_sigmoids(scores: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (C,) sigmoid slopes and offsets for (N, C) `scores` and `labels`, shrunk towards a shared sigmoid.

    The shared sigmoid takes each class's scores centered on the mean of its negatives, and adds the class's prior
    log-odds. A rare class thus takes its slope from the others, and keeps its own score level and prior.
    """
    is_labeled = labels != 0
    positive_counts = (labels > 0).sum(axis=0)
    negative_counts = (labels < 0).sum(axis=0)
    # Platt's targets keep the slope finite where the scores separate the classes.
    targets = np.where(labels > 0, 1 - 1 / (positive_counts.sum() + 2), 1 / (negative_counts.sum() + 2))
    negative_means = (scores * (labels < 0)).sum(axis=0) / np.maximum(negative_counts, 1)
    log_odds = np.log((positive_counts + 0.5) / (negative_counts + 0.5))
    centered_scores = scores - negative_means

    inputs = (centered_scores, targets, is_labeled, log_odds)
    pooled_inputs = [array.reshape(-1, 1) for array in np.broadcast_arrays(*inputs)]  # all classes in one column
    (shared_slope,), (shared_offset,) = _fit_sigmoids((1.0, 0.0), (300.0, 30.0), *pooled_inputs)
    shared_slope = max(shared_slope, 0.1)  # the probability must rise with the score, even if that is uninformative

    prior_sds = (RELATIVE_SLOPE_PRIOR_SD * shared_slope, OFFSET_PRIOR_SD)
    slopes, offsets = _fit_sigmoids((shared_slope, shared_offset), prior_sds, *inputs)
    slopes = np.maximum(slopes, shared_slope / 10) / FINAL_SCORE_SCALE
    return slopes, offsets + log_odds - slopes * negative_means


def _fit_sigmoids(
    prior_means: tuple[float, float],
    prior_sds: tuple[float, float],
    scores: np.ndarray,
    targets: np.ndarray,
    is_labeled: np.ndarray,
    base_logits: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (C,) MAP slopes a and offsets b of σ(a·scores + b + base_logits), found by damped Newton steps.

    Parameters
    ----------
    prior_means, prior_sds : of the normal priors on a and on b
    scores : (N, C), with one sigmoid for each column
    targets : (N, C) target probabilities
    is_labeled : (N, C) mask of the entries that enter the loss
    base_logits : fixed terms, which broadcast to (N, C)
    """
    means = np.array(prior_means)
    precisions = np.array(prior_sds) ** -2.0

    def compute_logits(parameters: np.ndarray) -> np.ndarray:
        return scores * parameters[:, 0] + parameters[:, 1] + base_logits

    def compute_losses(parameters: np.ndarray) -> np.ndarray:
        logits = compute_logits(parameters)
        cross_entropies = (is_labeled * (np.logaddexp(0, logits) - targets * logits)).sum(axis=0)
        return cross_entropies + (parameters - means) ** 2 @ precisions / 2

    parameters = np.tile(means, (scores.shape[1], 1))
    step_sizes = np.ones((scores.shape[1], 1))
    losses = compute_losses(parameters)
    for _ in range(MAX_NEWTON_STEPS):
        probabilities = _apply_sigmoid(compute_logits(parameters))
        errors = is_labeled * (probabilities - targets)
        gradients = np.column_stack([(errors * scores).sum(axis=0), errors.sum(axis=0)])
        gradients += (parameters - means) * precisions
        curvatures = is_labeled * probabilities * (1 - probabilities)
        slope_terms = (curvatures * scores * scores).sum(axis=0)
        cross_terms = (curvatures * scores).sum(axis=0)
        offset_terms = curvatures.sum(axis=0)
        hessians = np.array([[slope_terms, cross_terms], [cross_terms, offset_terms]]).transpose(2, 0, 1)
        steps = step_sizes * np.linalg.solve(hessians + np.diag(precisions), gradients[..., None])[..., 0]
        if np.abs(steps).max() < 1e-4:
            break
        trial_losses = compute_losses(parameters - steps)
        is_accepted = (trial_losses <= losses)[:, None]
        parameters = parameters - is_accepted * steps
        step_sizes = np.where(is_accepted, 1, step_sizes / 4)
        losses = np.minimum(trial_losses, losses)
    return parameters[:, 0], parameters[:, 1]


def _find_f1_optimal_logits(logits: np.ndarray, is_labeled: np.ndarray) -> np.ndarray:
    """Return the (C,) thresholds on the (N, C) `logits` that maximize F1 over the entries in the mask `is_labeled`.

    The optimal probability threshold is half the maximal F1 (Lipton, Elkan and Naryanaswamy 2014). The F1 of the top k
    rows is taken as its expectation, 2·Σ_top p / (k + Σ p), which has far less variance than a count of few positives.
    """
    sorted_probabilities = -np.sort(-_apply_sigmoid(logits) * is_labeled, axis=0)
    expected_true_positives = sorted_probabilities.cumsum(axis=0)
    predicted_counts = np.arange(1, len(logits) + 1)[:, None]
    half_f1 = expected_true_positives / (predicted_counts + expected_true_positives[-1])
    thresholds = np.clip(half_f1.max(axis=0), 1e-6, 0.5)
    return np.log(thresholds / (1 - thresholds))


def _find_learnable_rows(true_classes: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Return an (N,) mask of the rows whose fold was trained both on their class and on another."""
    is_learnable = np.zeros(len(folds), bool)
    for fold in np.unique(folds[folds >= 0]):
        trained_classes = np.unique(true_classes[folds != fold])
        if len(trained_classes) > 1:
            is_learnable |= (folds == fold) & np.isin(true_classes, trained_classes)
    return is_learnable


def _compute_rejection_threshold(scores: np.ndarray, true_classes: np.ndarray, biases: np.ndarray) -> float:
    """Return the top score that all but `FALSE_REJECTION_RATE` of the correctly classified rows exceed.

    `scores` is (N, C), `true_classes` (N,) and `biases` (C,). Few rows give a wide Student's t prediction bound.
    """
    from scipy.special import stdtrit

    top_scores = scores.max(axis=1)[scores.argmax(axis=1) == true_classes]
    if len(top_scores) < 3:
        return float(scores.min(initial=biases.min())) - 1
    bound = np.quantile(top_scores, FALSE_REJECTION_RATE)
    if len(top_scores) < 1 / FALSE_REJECTION_RATE:
        prediction_sd = top_scores.std(ddof=1) * np.sqrt(1 + 1 / len(top_scores))
        bound = min(bound, top_scores.mean() + stdtrit(len(top_scores) - 1, FALSE_REJECTION_RATE) * prediction_sd)
    zero_vector_score = biases.max()
    return float(min(bound, zero_vector_score + MAX_RELATIVE_THRESHOLD * (np.median(top_scores) - zero_vector_score)))


# These two avoid importing `scipy.special` when `vocfv predict` starts.
def _apply_sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))


def _apply_softmax(logits: np.ndarray) -> np.ndarray:
    exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
    return exponentials / exponentials.sum(axis=1, keepdims=True)
