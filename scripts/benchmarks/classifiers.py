"""Benchmarks each classifier, including normalization, on 100, 1,000 and 10,000 synthetic vectors of 5 classes."""

from functools import partial

import numpy as np
from harness import measure_time_and_result
from joblib import parallel_config
from sklearn.linear_model import LogisticRegression, Ridge, SGDClassifier
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import normalize
from sklearn.svm import LinearSVC

from benchmarks.inputs import THREAD_COUNT, BenchmarkContext
from voc_fv.classifiers.image_vectors import ChannelColumns, ImageVectors
from voc_fv.classifiers.streaming import get_epoch_count
from voc_fv.classifiers.training import Svm, fit_classifiers
from voc_fv.encoders.normalize import Normalize, Normalizer, VectorShape

VECTOR_DIM = 8192
CLASS_COUNT = 5
LOSS_FUNCTIONS = {
    "hinge": lambda margins: np.maximum(1 - margins, 0),
    "logistic": lambda margins: np.logaddexp(0, -margins),
    "squared": lambda margins: (1 - margins) ** 2 / 2,
}


def run_classifier_benchmarks(context: BenchmarkContext):
    """Compare the training time and the objective of each solver with those of scikit-learn."""
    rng = np.random.default_rng(0)
    normalizer = Normalizer(Normalize(alpha=0.5), VectorShape(1, VECTOR_DIM), 1, context.device)
    for row_count in (100, 1000, 10_000):
        factors = rng.standard_normal((row_count, 40), np.float32)
        raw_vectors = factors @ rng.standard_normal((40, VECTOR_DIM), np.float32)
        raw_vectors += 20 * rng.standard_normal((row_count, VECTOR_DIM), np.float32)
        labels = np.where(factors[:, :CLASS_COUNT] + rng.normal(0, 0.7, (row_count, CLASS_COUNT)) > 1.5, 1, -1)
        sgd = SGDClassifier(alpha=1 / row_count, max_iter=get_epoch_count(row_count), tol=None, average=True)
        for name, settings, peer, min_speedup in (
            ("LibSVM", Svm(), LinearSVC(loss="hinge"), 1),
            ("Logistic regression", Svm(loss="logistic"), LogisticRegression(), 1),
            ("Least squares", Svm(loss="squared"), Ridge(), 0.5),  # Ridge factorizes in float32, and vocfv in float64
            ("Streaming", Svm(solver="streaming"), sgd, None),  # by default, only larger sets use this solver
        ):
            vectors = ImageVectors([ChannelColumns(raw_vectors, normalizer)], context.device)
            run_training = partial(fit_classifiers, vectors, labels, np.arange(row_count), settings, 0, "none")
            seconds, (weights, biases, *_) = measure_time_and_result(run_training)
            peer_seconds, peer_parameters = measure_time_and_result(partial(_fit_peer, peer, raw_vectors, labels))
            label = f"{name}, {row_count:,} x {VECTOR_DIM:,}"
            context.table.check_speedup(label, seconds, type(peer).__name__, peer_seconds, min_speedup)
            compute_objective = partial(_compute_objective, _normalize_vectors(raw_vectors), labels, settings.loss)
            objective_ratio = compute_objective(weights, biases) / compute_objective(*peer_parameters)
            context.table.check_at_most("  objective, relative to the peer", objective_ratio, 1.01, "x")


def _normalize_vectors(raw_vectors):
    """Return the signed square roots of `raw_vectors` (N, D), with each row L2-normalized."""
    return normalize(np.copysign(np.sqrt(np.abs(raw_vectors)), raw_vectors))


def _fit_peer(peer, raw_vectors, labels):
    """Fit the estimator `peer` to the normalized `raw_vectors` and ±1 `labels` (N, C); return weights and biases."""
    if isinstance(peer, Ridge):  # it supports multiple outputs
        peer.fit(_normalize_vectors(raw_vectors), labels)
        return peer.coef_, peer.intercept_
    with parallel_config("threading"):
        one_vs_rest = OneVsRestClassifier(peer, n_jobs=THREAD_COUNT).fit(_normalize_vectors(raw_vectors), labels > 0)
    weights = np.vstack([estimator.coef_ for estimator in one_vs_rest.estimators_])
    biases = np.ravel([estimator.intercept_ for estimator in one_vs_rest.estimators_])
    return weights, biases


def _compute_objective(vectors, labels, loss_name, weights, biases):
    """Return ‖`weights`‖²/2 plus the total loss `loss_name` on `vectors` (N, D) with ±1 `labels` (N, C)."""
    margins = labels * (vectors @ np.float32(weights).T + biases)
    return np.sum(weights**2) / 2 + np.sum(LOSS_FUNCTIONS[loss_name](margins))
