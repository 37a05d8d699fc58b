"""Fits the one-vs-rest classifiers: selects a trainer, searches for C if requested, and computes held-out scores."""

import logging
from collections.abc import Mapping
from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from voc_fv.classifiers import least_squares, logistic
from voc_fv.classifiers.folds import assign_folds, choose_c, compute_held_out_scores, get_fold_count
from voc_fv.classifiers.image_vectors import ImageVectors
from voc_fv.classifiers.trainers import (
    ClassifierTrainer,
    InMemoryTrainer,
    KernelTrainer,
    PerFoldTrainer,
    StreamingTrainer,
)
from voc_fv.support.settings import Settings

log = logging.getLogger(__name__)

MAX_KERNEL_IMAGES = 15_000
KERNEL_ENTRY_BYTES = 32  # 8 for the float64 matrix, 8 for a copy while it is built, and 16 for the solver
MAX_C_SEARCH_IMAGES = 5_000  # the streaming solver searches for C on a random subset of this size
# Which rows get held-out scores. "enough" means enough for calibration: one fold of a large set, or all of a small one.
HoldOut = Literal["none", "enough", "all"]


class Svm(Settings):
    """The `svm` section of a config."""

    c: Annotated[float, Field(gt=0)] | Literal["auto"] = 1.0
    loss: Literal["hinge", "logistic", "squared"] = "hinge"
    solver: Literal["auto", "kernel", "streaming"] = "auto"

    @model_validator(mode="after")
    def _validate_c_range(self) -> Self:
        min_c, max_c = least_squares.C_RANGE
        if self.loss == "squared" and self.c != "auto" and not min_c <= self.c <= max_c:
            raise ValueError(f"svm.c: must lie between {min_c:f} and {max_c:,.0f} for the squared loss; got {self.c:g}")
        return self


def uses_streaming_solver(svm: Svm, image_count: int) -> bool:
    """Return whether the settings `svm` select the streaming solver for `image_count` training images."""
    return svm.solver == "streaming" or (svm.solver == "auto" and image_count > MAX_KERNEL_IMAGES)


def count_held_out_folds(image_count: int, hold_out: HoldOut) -> int:
    """Return the number of folds that get held-out scores under `hold_out`, for `image_count` training images."""
    if hold_out == "none":
        return 0
    if hold_out == "enough" and image_count > MAX_KERNEL_IMAGES:
        return 1
    return get_fold_count(image_count)


class FittedClassifiers(NamedTuple):
    weights: np.ndarray  # (C, D)
    biases: np.ndarray  # (C,)
    c: float  # as configured, or as chosen by cross-validation
    held_out_scores: np.ndarray  # (N, C), NaN in the rows that no fold held out


def assign_training_folds(labels: np.ndarray, groups: np.ndarray, seed: int, hold_out: HoldOut) -> np.ndarray:
    """Return the (N,) folds that `fit_classifiers` uses for these arguments, with −1 for a row that is not held out."""
    folds = assign_folds(labels, groups, np.random.default_rng(seed), get_fold_count(len(labels)))
    scored_folds = np.unique(folds)[: count_held_out_folds(len(labels), hold_out)]
    return np.where(np.isin(folds, scored_folds), folds, -1)


def fit_classifiers(
    vectors: ImageVectors,
    labels: np.ndarray,
    groups: np.ndarray,
    svm: Svm,
    seed: int,
    hold_out: HoldOut = "enough",
    fold_vectors: Mapping[int, ImageVectors] | None = None,
) -> FittedClassifiers:
    """Fit a classifier for each class, and score the held-out rows of each fold.

    Parameters
    ----------
    vectors : the (N, D) training vectors
    labels : (N, C) of ±1, where 0 excludes a row from that class
    groups : (N,); rows with the same value share a fold
    svm : the loss, the solver and C
    seed : for the fold assignment and for shuffling
    hold_out : which rows get held-out scores
    fold_vectors : if not empty, the replacement for `vectors` in each fold of `assign_training_folds`
    """
    rng = np.random.default_rng([seed, 1])
    folds = assign_training_folds(labels, groups, seed, hold_out)
    is_streaming = uses_streaming_solver(svm, len(labels))
    if is_streaming:
        reason = f"there are over {MAX_KERNEL_IMAGES:,} images" if svm.solver == "auto" else "svm.solver is streaming"
        log.info("train: streaming the vectors through a linear solver, with no kernel matrix, since %s", reason)

    def create_trainer(training_vectors: ImageVectors) -> ClassifierTrainer:
        if is_streaming:
            return StreamingTrainer(training_vectors, svm.loss, rng)
        return _create_exact_trainer(training_vectors, labels, svm)

    trainer = create_trainer(vectors)
    fit_and_score = trainer.fit_and_score
    if fold_vectors:
        fit_and_score = PerFoldTrainer(lambda fold: create_trainer(fold_vectors[fold]), folds).fit_and_score
    c = svm.c
    if c == "auto":
        if isinstance(trainer, StreamingTrainer):
            rows = np.sort(rng.permutation(len(labels))[:MAX_C_SEARCH_IMAGES])
            subset_trainer = _create_exact_trainer(vectors.select_rows(rows), labels[rows], svm)
            c = subset_trainer.search_c(labels[rows], assign_folds(labels[rows], groups[rows], rng))
        elif fold_vectors:
            c = choose_c(fit_and_score, labels, folds, workers=1)
        else:
            c = trainer.search_c(labels, assign_folds(labels, groups, rng))
        log.info("train: cross-validation chose C = %g", c)
    weights, biases = trainer.fit(labels, c)
    return FittedClassifiers(weights, biases, c, compute_held_out_scores(fit_and_score, labels, folds, c))


def _create_exact_trainer(vectors: ImageVectors, labels: np.ndarray, svm: Svm) -> InMemoryTrainer | KernelTrainer:
    """Return a non-streaming trainer. Logistic regression skips the kernel matrix if that needs no more memory."""
    image_count, class_count = labels.shape
    in_memory_bytes = vectors.dim * (4 * image_count + logistic.LBFGS_BYTES_PER_WEIGHT * class_count)
    kernel_bytes = KERNEL_ENTRY_BYTES * image_count**2
    if svm.loss == "logistic" and svm.solver == "auto" and in_memory_bytes <= kernel_bytes:
        return InMemoryTrainer(vectors)
    return KernelTrainer(vectors, svm.loss)
