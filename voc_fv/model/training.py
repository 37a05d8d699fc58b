"""Trains a `Model` from encoded items: classifiers, calibration and novelty limits, for the CLI and for Python."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from voc_fv.classifiers.calibration import calibrate
from voc_fv.classifiers.folds import MAX_REFIT_GROUP_COUNT
from voc_fv.classifiers.fusion import fit_fusion_weights
from voc_fv.classifiers.novelty import NoveltyFeatures, fit_novelty_detector
from voc_fv.classifiers.training import HoldOut, assign_training_folds, fit_classifiers
from voc_fv.config import Config
from voc_fv.errors import summarize_cases
from voc_fv.model.embedder import Encodings
from voc_fv.model.trained_model import Model
from voc_fv.model.training_record import TrainingRecord
from voc_fv.model.window_encoder import WindowWeights


@dataclass(frozen=True)
class FoldPlan:
    """How a training set is cross-validated."""

    labels: np.ndarray  # (N, C): 1 for present, −1 for absent, 0 to exclude a row from that class
    groups: np.ndarray  # (N,): rows with the same value share a fold
    seed: int
    hold_out: HoldOut = "enough"

    @cached_property
    def folds(self) -> np.ndarray:
        """(N,) the fold that holds out each row, or −1."""
        return assign_training_folds(self.labels, self.groups, self.seed, self.hold_out)

    @cached_property
    def refitted_folds(self) -> list[int]:
        """The folds that need their own PCA and vocabulary: all of them if there are few groups, otherwise none.

        At the maximum-likelihood mixture, the Fisher scores of the training images sum to zero. An image that the
        vocabulary was fitted to is therefore anti-correlated with the rest of its class, and a new image is not.
        """
        if len(np.unique(self.groups)) > MAX_REFIT_GROUP_COUNT:
            return []
        return np.unique(self.folds[self.folds >= 0]).tolist()


@dataclass(frozen=True)
class TrainingItems:
    """The metadata of the N training items."""

    shapes: list[tuple[int, int]]  # the first two sizes of each loaded item
    is_blank: np.ndarray  # (N,)
    digests: list[str]  # of each item's content
    perceptual_hashes: np.ndarray = field(default_factory=lambda: np.empty(0))  # see `TrainingRecord`


class WindowClassifier(NamedTuple):
    """The result of window training, before it is fused with the whole-image classifiers."""

    weights: np.ndarray  # (C, D)
    biases: np.ndarray  # (C,)
    held_out_scores: np.ndarray  # (N, C): of each training image's best window


def train_model(
    config: Config,
    classes: list[str],
    items: TrainingItems,
    plan: FoldPlan,
    encodings: Encodings,
    fold_encodings: Mapping[int, Encodings],
    log_likelihoods: np.ndarray,
    window_classifier: WindowClassifier | None = None,
) -> Model:
    """Train a classifier for each class, and calibrate it on held-out scores.

    Parameters
    ----------
    config : supplies the `svm` settings, and is stored in the model
    classes : the names of the columns of `plan.labels`
    items, plan : the training items, and their labels and folds
    encodings : the items' raw vectors, with the embedder that the model will use
    fold_encodings : the items' raw vectors under the embedder of each refitted fold, if any
    log_likelihoods : the EM history of the first channel, for the report
    window_classifier : fused with the whole-image classifiers, if the config has windows
    """
    labels = plan.labels
    fold_vectors = {fold: refitted.normalize() for fold, refitted in fold_encodings.items()}
    weights, biases, c, held_out_scores = fit_classifiers(
        encodings.normalize(), labels, plan.groups, config.svm, plan.seed, plan.hold_out, fold_vectors
    )
    window_weights = None
    if window_classifier:
        window_factors = fit_fusion_weights(held_out_scores, window_classifier.held_out_scores, labels)
        window_weights = WindowWeights(window_classifier.weights, window_factors)
        held_out_scores = held_out_scores + window_factors * window_classifier.held_out_scores
        biases = biases + window_factors * window_classifier.biases

    calibration, thresholds = calibrate(held_out_scores, labels, biases, plan.folds)
    rows = np.flatnonzero(plan.folds >= 0)
    scores = (held_out_scores[rows] - thresholds).astype(np.float32)
    novelty_features = _compute_held_out_novelty_features(items, plan, encodings, fold_encodings)
    novelty_detector = fit_novelty_detector(novelty_features.select(rows), scores, labels[rows])
    blank_counts = (labels[items.is_blank] > 0).sum(axis=0)
    has_blank_class = bool((2 * blank_counts > (labels > 0).sum(axis=0)).any())
    digests = np.array(items.digests, "S")
    record = TrainingRecord(c, log_likelihoods, digests, rows, scores, items.perceptual_hashes, plan.groups)
    return Model(
        config,
        encodings.embedder,
        classes,
        weights,
        biases - thresholds,
        record,
        calibration,
        has_blank_class,
        window_weights,
        novelty_detector,
    )


def find_training_warnings(model: Model, items: TrainingItems, labels: np.ndarray) -> list[str]:
    """Return a warning if `model` never predicts some class of the (N, C) `labels` for its held-out positives."""
    rows = model.training_record.held_out_rows
    scores = model.training_record.held_out_scores
    is_predicted = model.decide(scores, items.is_blank[rows], np.zeros(len(rows), bool)).labels
    is_positive = labels[rows] > 0
    is_missed = is_positive.any(axis=0) & ~(is_predicted & is_positive).any(axis=0)
    groups = model.training_record.groups
    is_missed |= [len(set(groups[column > 0])) < 2 for column in labels.T]  # no fold both learned and held it out
    if not is_missed.any():
        return []
    problem = "Classes that were not predicted for any of their held-out training images. Add examples"
    return [summarize_cases(problem, np.compress(is_missed, model.classes).tolist())]


def _compute_held_out_novelty_features(
    items: TrainingItems, plan: FoldPlan, encodings: Encodings, fold_encodings: Mapping[int, Encodings]
) -> NoveltyFeatures:
    """Return the features of `items`: from `fold_encodings` for the rows that those folds hold out."""
    features = encodings.embedder.compute_novelty_features(encodings.raw_vectors, items.shapes, for_training=True)
    for fold, (embedder, raw_vectors) in fold_encodings.items():
        is_held_out = plan.folds == fold
        fold_features = embedder.compute_novelty_features(raw_vectors, items.shapes, for_training=True)
        features.statistics[is_held_out] = fold_features.statistics[is_held_out]
    return features
