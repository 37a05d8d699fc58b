"""The SVM, logistic and least-squares solvers against reference implementations, and the search for C."""

from pathlib import Path

import numpy as np
import pytest
from helpers import build_tiny_arguments, read_hdf5_array, run_vocfv, run_vocfv_in_subprocess
from sklearn import linear_model
from threadpoolctl import threadpool_limits

from voc_fv.backend import create_cpu_device
from voc_fv.classifiers.folds import FALLBACK_C, assign_folds, choose_c
from voc_fv.classifiers.image_vectors import ChannelColumns, ImageVectors
from voc_fv.classifiers.least_squares import KernelLeastSquares
from voc_fv.classifiers.logistic import KernelLogistic
from voc_fv.classifiers.streaming import fit_streaming
from voc_fv.classifiers.svm import OfficialSvm, ScikitSvm
from voc_fv.classifiers.trainers import KERNEL_SOLVERS_BY_LOSS
from voc_fv.classifiers.training import Svm, fit_classifiers
from voc_fv.encoders.normalize import Normalize, Normalizer, VectorShape


def create_image_vectors(raw, device):
    """Return the rows of the (N, D) array `raw` as `ImageVectors` on `device`, with L2 normalization only."""
    normalizer = Normalizer(Normalize(alpha=1), VectorShape(1, raw.shape[1]), 1, device)
    return ImageVectors([ChannelColumns(raw, normalizer)], device)


@pytest.mark.parametrize("first_label", [1, -1])
@pytest.mark.parametrize("solver_class", [OfficialSvm, ScikitSvm])
def test_primal_weights_match_libsvm_decision_values(solver_class, first_label, rng):
    svmutil = pytest.importorskip("libsvm.svmutil")
    vectors = rng.normal(size=(80, 9)) * (rng.random((80, 9)) < 0.3)  # sparse, so the kernel has exact zeros
    labels = np.where(vectors[:, 0] + rng.normal(0, 0.5, 80) > 0, 1, -1)
    labels[0] = first_label
    labels[5::7] = 0
    coefficients, bias = solver_class(vectors @ vectors.T).solve(labels, 2.0)
    reference = svmutil.svm_train(labels[labels != 0].tolist(), vectors[labels != 0].tolist(), "-t 0 -c 2 -e 1e-6 -q")
    test_vectors = rng.normal(size=(20, 9))
    expected = np.ravel(svmutil.svm_predict([], test_vectors.tolist(), reference, "-q")[2])
    np.testing.assert_allclose(test_vectors @ (coefficients @ vectors) + bias, expected, atol=1e-2)
    assert not coefficients[labels == 0].any()


def test_kernel_logistic_on_linear_kernel_matches_sklearn(rng):
    vectors = rng.normal(size=(80, 5))
    labels = np.where(vectors[:, 0] + rng.normal(size=80) > 0, 1, -1)
    labels[::9] = 0
    coefficients, bias = KernelLogistic(vectors @ vectors.T).solve(labels, 3.0)
    expected = linear_model.LogisticRegression(alpha=1 / 3, tol=1e-10).fit(vectors[labels != 0], labels[labels != 0])
    np.testing.assert_allclose([*coefficients @ vectors, bias], [*expected.coef_[0], *expected.intercept_], atol=2e-3)


@pytest.mark.parametrize("c", [0.1, 100.0])
@pytest.mark.parametrize("dim", [3, 500])
def test_least_squares_matches_sklearn_ridge(dim, c, rng, monkeypatch):
    monkeypatch.setattr("voc_fv.classifiers.cholesky.TILE_SIZE", 16)
    vectors = rng.normal(size=(80, dim)) + 1
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    vectors[1] = vectors[3]  # a duplicate
    vectors[2] = 0  # a blank image
    labels = np.int8(np.where(rng.random((80, 3)) < 0.2, 1, -1))
    labels[::9] = 0  # a held-out fold, which all classes exclude
    labels[:, 1:] *= rng.random((80, 2)) > [0.05, 0.5]  # rows that only some classes exclude
    solutions = KernelLeastSquares(vectors @ vectors.T).solve_classes(labels, c, workers=2)
    for class_labels, (coefficients, bias) in zip(labels.T, solutions, strict=True):
        is_labeled = class_labels != 0
        expected = linear_model.Ridge(alpha=1 / c).fit(vectors[is_labeled], class_labels[is_labeled])
        np.testing.assert_allclose([*coefficients @ vectors, bias], [*expected.coef_, expected.intercept_], atol=1e-8)
        assert not coefficients[~is_labeled].any()


@pytest.mark.parametrize(("loss", "create_solver"), KERNEL_SOLVERS_BY_LOSS.items())
def test_streaming_objective_is_within_2_percent_of_kernel_optimum(loss, create_solver, rng, device):
    raw = (rng.normal(size=(600, 30)) + 0.5).astype(np.float32)
    labels = np.where(raw[:, :2] + rng.normal(0, 0.5, (600, 2)) > [0.5, 1.5], 1, -1)
    labels[labels[:, 0].argsort()[-150:], 0] = 0  # excluded positives: treating them as negatives would fail the test
    order = labels[:, 1].argsort()  # sorted by class, as with one directory for each class
    raw, labels = raw[order], labels[order]
    unit_vectors = raw / np.linalg.norm(raw, axis=1, keepdims=True)

    def compute_objective(class_labels, weights, bias):
        margins = (class_labels * (unit_vectors @ weights + bias))[class_labels != 0]
        losses = {
            "hinge": np.maximum(1 - margins, 0),
            "logistic": np.logaddexp(0, -margins),
            "squared": (1 - margins) ** 2 / 2,
        }[loss]
        return weights @ weights / 2 + 2.0 * losses.sum()

    weights, biases = fit_streaming(create_image_vectors(raw, device), labels, 2.0, loss, rng)
    for class_labels, class_weights, bias in zip(labels.T, weights, biases, strict=True):
        solver = create_solver(unit_vectors @ unit_vectors.T)
        ((coefficients, optimal_bias),) = solver.solve_classes(class_labels[:, None], 2.0, workers=1)
        optimum = compute_objective(class_labels, coefficients @ unit_vectors, optimal_bias)
        assert compute_objective(class_labels, class_weights, bias) < 1.02 * optimum


@pytest.mark.parametrize("settings", [{"c": 50.0, "solver": "streaming"}, {"c": 1e4}], ids=["streaming", "maximum C"])
def test_least_squares_does_not_diverge_on_similar_vectors_with_outliers(settings, rng):
    raw = 1 + 0.02 * rng.normal(size=(300, 50))
    raw[::40] = rng.normal(size=(8, 50))
    labels = np.where(np.arange(300) % 3, -1, 1)[:, None]
    vectors = create_image_vectors(np.float32(raw), create_cpu_device())
    weights, biases, *_ = fit_classifiers(vectors, labels, np.arange(300), Svm(loss="squared", **settings), 0, "none")
    assert np.mean((vectors.read_rows(slice(None)) @ weights.T + biases - labels) ** 2) < 1.02 * labels.var()


@pytest.mark.parametrize("solver_class", [KernelLogistic, KernelLeastSquares])
def test_solver_accepts_kernel_made_indefinite_by_rounding_of_duplicates(solver_class, rng):
    vectors = rng.normal(size=(10, 3))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    rounding_error = rng.normal(0, 1e-5, (10, 10))
    rows = np.repeat(np.arange(10), 30)
    kernel = (vectors @ vectors.T + rounding_error + rounding_error.T)[np.ix_(rows, rows)]
    labels = np.sign(vectors[rows, :1])
    assert np.linalg.eigvalsh(kernel)[0] < -2e-4
    ((coefficients, bias),) = solver_class(kernel).solve_classes(labels, 1e4, workers=1)
    assert np.mean(np.sign(vectors[rows] @ (coefficients @ vectors[rows]) + bias) == labels[:, 0]) >= 0.9


def test_choose_c_returns_candidate_with_best_held_out_map(rng):
    labels = np.where(np.arange(30) % 3 == 0, 1, -1)[:, None]

    def fit_and_score(training_labels, rows, c):
        assert (training_labels == 0).sum() == 10
        assert (training_labels > 0).sum() in (6, 7)
        assert len(rows) == 10
        assert not training_labels[rows].any()
        return labels[rows] if c == 3 else -labels[rows]

    folds = assign_folds(labels, np.arange(30), rng)
    assert choose_c(fit_and_score, labels, folds, workers=2) == 3
    assert choose_c(fit_and_score, labels[:4], folds[:4], workers=2) == FALLBACK_C


@pytest.mark.parametrize("c", [0.1, 100.0])
@pytest.mark.parametrize("dim", [30, 900], ids=["in-memory trainer", "kernel trainer"])
def test_logistic_regression_matches_sklearn_with_either_trainer(dim, c, rng, device, monkeypatch):
    monkeypatch.setattr("voc_fv.classifiers.image_vectors.ROW_BLOCK_FLOATS", 500)
    raw = (rng.normal(size=(100, dim)) + 0.5).astype(np.float32)
    labels = np.where(raw[:, :3] + rng.normal(0, 0.5, (100, 3)) > [0, 0.5, 2], 1, -1)
    labels[rng.random((100, 3)) <= 0.1] = 0
    vectors = create_image_vectors(raw, device)
    weights, biases, *_ = fit_classifiers(vectors, labels, np.arange(100), Svm(loss="logistic", c=c), 0, "none")
    unit_vectors = raw / np.linalg.norm(raw.astype(float), axis=1, keepdims=True)
    for class_labels, scores in zip(labels.T, (unit_vectors @ weights.T + biases).T, strict=True):
        reference = linear_model.LogisticRegression(alpha=1 / c, tol=1e-10, max_iter=999)
        reference.fit(unit_vectors[class_labels != 0], class_labels[class_labels != 0])
        np.testing.assert_allclose(scores, reference.decision_function(unit_vectors), atol=0.01)


def test_logistic_regression_chooses_same_c_with_either_trainer(rng):
    raw = (rng.normal(size=(120, 12)) * np.geomspace(1, 0.1, 12)).astype(np.float32)
    labels = np.where(raw[:, [2, 6]] + rng.normal(0, 0.2, (120, 2)) > 0, 1, -1)
    vectors = create_image_vectors(raw, create_cpu_device())
    in_memory, on_kernel = (
        fit_classifiers(vectors, labels, np.arange(120), Svm(loss="logistic", c="auto", solver=solver), 0)
        for solver in ("auto", "kernel")
    )
    assert in_memory.c == on_kernel.c
    np.testing.assert_allclose(in_memory.held_out_scores, on_kernel.held_out_scores, atol=0.02)


def test_run_without_libsvm_official_gives_same_scores(voc):
    run_vocfv("run", *build_tiny_arguments(voc, "svm.c=auto"))
    expected = read_hdf5_array("out/scores.h5", "scores")
    Path("out/model.h5").unlink()
    assert (
        run_vocfv_in_subprocess(
            "import sys; sys.modules['libsvm'] = None", "run", *build_tiny_arguments(voc, "svm.c=auto")
        ).returncode
        == 0
    )
    np.testing.assert_allclose(read_hdf5_array("out/scores.h5", "scores"), expected, atol=1e-2)


@pytest.mark.parametrize("solver_class", [KernelLogistic, KernelLeastSquares])
def test_cholesky_solvers_are_bit_identical_for_any_thread_count(solver_class, rng, monkeypatch):
    monkeypatch.setattr("voc_fv.classifiers.cholesky.TILE_SIZE", 128)
    vectors = rng.normal(size=(400, 50))
    coefficients_by_thread_count = {}
    for thread_count in (1, 2):
        with threadpool_limits(thread_count):
            solutions = solver_class(vectors @ vectors.T).solve_classes(np.sign(vectors[:, :2]), 1.0, thread_count)
            coefficients_by_thread_count[thread_count] = [coefficients for coefficients, _ in solutions]
    np.testing.assert_array_equal(coefficients_by_thread_count[1], coefficients_by_thread_count[2])
