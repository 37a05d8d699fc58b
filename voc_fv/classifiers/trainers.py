"""The three trainers of linear classifiers: on the kernel matrix, on vectors in memory, or streaming from disk.

Each has two methods, where `labels` is (N, C) and `c` is the inverse regularization strength:

    fit(labels, c)                  returns (C, D) weights and (C,) biases
    fit_and_score(labels, rows, c)  fits, and returns the (len(rows), C) scores of the images at the indices `rows`
"""

from collections.abc import Callable, Iterable
from functools import lru_cache

import numpy as np

from voc_fv.backend.threads import limit_blas_to_one_thread
from voc_fv.classifiers.folds import choose_c
from voc_fv.classifiers.image_vectors import ImageVectors
from voc_fv.classifiers.least_squares import KernelLeastSquares
from voc_fv.classifiers.logistic import KernelLogistic, fit_logistic
from voc_fv.classifiers.one_vs_rest import DualSolution, KernelSolver
from voc_fv.classifiers.streaming import fit_streaming
from voc_fv.classifiers.svm import create_kernel_svm
from voc_fv.support.progress import create_progress_bar

KERNEL_SOLVERS_BY_LOSS: dict[str, Callable[[np.ndarray], KernelSolver]] = {
    "hinge": create_kernel_svm,
    "logistic": KernelLogistic,
    "squared": KernelLeastSquares,
}


class KernelTrainer:
    """Computes the kernel matrix of `vectors` once, and minimizes `loss` on it for each fit."""

    def __init__(self, vectors: ImageVectors, loss: str) -> None:
        with create_progress_bar(None, "kernel matrix", "columns", vectors.dim) as progress_bar:
            self._kernel = vectors.compute_kernel_matrix(progress_bar.update)
        self._vectors = vectors
        self._solver = KERNEL_SOLVERS_BY_LOSS[loss](self._kernel)
        self._workers = vectors.device.workers

    def fit(self, labels: np.ndarray, c: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the (C, D) weights and (C,) biases for the (N, C) `labels`."""
        coefficients, biases = _stack_solutions(self._solve_with_progress(labels, c))
        return self._vectors.combine_rows(coefficients), biases

    def fit_and_score(self, labels: np.ndarray, rows: np.ndarray, c: float) -> np.ndarray:
        """Fit to the (N, C) `labels`, and return the scores of the images at the indices `rows`."""
        return self._score_rows(self._solve_with_progress(labels, c), rows)

    def search_c(self, labels: np.ndarray, folds: np.ndarray) -> float:
        """Return the C that `choose_c` finds. Trials run in parallel, since there may be fewer classes than threads."""

        def fit_and_score_serially(training_labels: np.ndarray, rows: np.ndarray, c: float) -> np.ndarray:
            return self._score_rows(self._solver.solve_classes(training_labels, c, workers=1), rows)

        return choose_c(fit_and_score_serially, labels, folds, self._workers)

    def _solve_with_progress(self, labels: np.ndarray, c: float) -> Iterable[DualSolution]:
        solutions = self._solver.solve_classes(labels, c, self._workers)
        return create_progress_bar(solutions, "classifiers", "classes", labels.shape[1])

    def _score_rows(self, solutions: Iterable[DualSolution], rows: np.ndarray) -> np.ndarray:
        coefficients, biases = _stack_solutions(solutions)
        return (coefficients @ self._kernel).T[rows] + biases  # kernel[rows] would be a large copy for each thread


def _stack_solutions(solutions: Iterable[DualSolution]) -> tuple[np.ndarray, np.ndarray]:
    """Return the (C, N) coefficients and (C,) biases of `solutions`."""
    coefficients, biases = zip(*solutions, strict=True)
    return np.array(coefficients), np.array(biases)


class InMemoryTrainer:
    """Loads `vectors` into memory once, and fits logistic regression to them."""

    def __init__(self, vectors: ImageVectors) -> None:
        self._blocks = vectors.load_row_blocks()
        self._workers = vectors.device.workers

    def fit(self, labels: np.ndarray, c: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the (C, D) weights and (C,) biases for the (N, C) `labels`."""
        return fit_logistic(self._blocks, labels, c, self._workers)

    def fit_and_score(self, labels: np.ndarray, rows: np.ndarray, c: float) -> np.ndarray:
        """Fit to the (N, C) `labels`, and return the scores of the images at the indices `rows`."""
        weights, biases = self.fit(labels, c)
        with limit_blas_to_one_thread():
            return np.concatenate([block @ weights.T.astype(np.float32) for block in self._blocks])[rows] + biases

    def search_c(self, labels: np.ndarray, folds: np.ndarray) -> float:
        """Return the C that `choose_c` finds. Trials run one at a time, to bound memory."""
        return choose_c(self.fit_and_score, labels, folds, workers=1)


class StreamingTrainer:
    """Minimizes `loss` by SGD, reading `vectors` again in each epoch, in an order drawn from `rng`."""

    def __init__(self, vectors: ImageVectors, loss: str, rng: np.random.Generator) -> None:
        self._vectors = vectors
        self._loss = loss
        self._rng = rng

    def fit(self, labels: np.ndarray, c: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the (C, D) weights and (C,) biases for the (N, C) `labels`."""
        return fit_streaming(self._vectors, labels, c=c, loss=self._loss, rng=self._rng)

    def fit_and_score(self, labels: np.ndarray, rows: np.ndarray, c: float) -> np.ndarray:
        """Fit to the (N, C) `labels`, and return the scores of the images at the indices `rows`."""
        weights, biases = self.fit(labels, c)
        return self._vectors.select_rows(rows).map_row_blocks(
            lambda block: block @ weights.T.astype(np.float32) + biases
        )


ClassifierTrainer = KernelTrainer | InMemoryTrainer | StreamingTrainer


class PerFoldTrainer:
    """Scores each fold's rows with a trainer on that fold's own vectors. One trainer is cached at a time."""

    def __init__(self, create_trainer: Callable[[int], ClassifierTrainer], folds: np.ndarray) -> None:
        """`create_trainer` takes a fold index, and the (N,) `folds` holds each row's."""
        self._get_trainer = lru_cache(maxsize=1)(create_trainer)
        self._folds = folds

    def fit_and_score(self, labels: np.ndarray, rows: np.ndarray, c: float) -> np.ndarray:
        """Fit to the (N, C) `labels`, and return the scores of the images at `rows`, which must be of one fold."""
        return self._get_trainer(int(self._folds[rows[0]])).fit_and_score(labels, rows, c)
