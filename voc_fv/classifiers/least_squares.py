"""The least-squares SVM (Suykens and Vandewalle 1999): ridge regression onto labels of ±1.

Each class minimizes ½·|w|² + C·Σ_i ½·(y_i − w·x_i − b)². With w = Σ_i a_i·x_i, that is

    (K + I / C)·a + b = y        Σ_i a_i = 0

Unlike the hinge loss, it depends on every image, and not only on those near the margin.

All classes share one factorization of A = K + I / C. A class excludes a row by giving it a bias of its own, which
makes its a_i zero. With E = [1, e_i for each excluded row] and those biases in β:

    A·a + E·β = y,  Eᵀ·a = 0     so     β = (Eᵀ·A⁻¹·E)⁻¹·Eᵀ·A⁻¹·y,  a = A⁻¹·y − A⁻¹·E·β
"""

import threading
from collections.abc import Iterator

import numpy as np

from voc_fv.backend.threads import limit_blas_to_one_thread
from voc_fv.classifiers.cholesky import compute_cholesky_factor
from voc_fv.classifiers.one_vs_rest import DualSolution

C_RANGE = (1e-6, 1e4)  # with a higher C, the solver would fit the rounding error of a float32 kernel
MAX_CONCURRENT_FITS = 2  # each holds a copy of the kernel, or two if the classes exclude many rows


class KernelLeastSquares:
    """A `KernelSolver` for the squared loss on the (N, N) matrix `kernel`."""

    def __init__(self, kernel: np.ndarray) -> None:
        self._kernel = kernel
        self._semaphore = threading.Semaphore(MAX_CONCURRENT_FITS)

    def solve_classes(self, labels: np.ndarray, c: float, workers: int) -> Iterator[DualSolution]:
        """Yield the solution for each column of the (N, C) `labels`. `workers` threads factorize the kernel."""
        with self._semaphore, limit_blas_to_one_thread():
            # Solve eagerly, so that the memory is freed when the semaphore is released.
            return iter(list(self._iter_solutions(labels, c, workers)))

    def _iter_solutions(self, labels: np.ndarray, c: float, workers: int) -> Iterator[DualSolution]:
        from scipy.linalg import cho_solve

        rows = np.flatnonzero(labels.any(axis=1))
        targets = labels[rows]
        partly_labeled_rows = np.flatnonzero(~targets.all(axis=1))  # excluded by some classes
        # The right-hand sides are the columns of every class's E, followed by each class's y.
        first_target_column = 1 + len(partly_labeled_rows)
        right_hand_sides = np.zeros((len(rows), first_target_column + labels.shape[1]), order="F")
        right_hand_sides[:, 0] = 1
        right_hand_sides[partly_labeled_rows, np.arange(1, first_target_column)] = 1
        right_hand_sides[:, first_target_column:] = targets
        upper_factor = compute_cholesky_factor(self._kernel, rows, 1 / c, workers).T
        solved_columns = cho_solve((upper_factor, False), right_hand_sides, overwrite_b=True, check_finite=False)
        del upper_factor  # it is as large as the kernel

        for target_column, class_targets in enumerate(targets.T, first_target_column):
            excluded_indices = np.flatnonzero(class_targets[partly_labeled_rows] == 0)
            excluded_rows = partly_labeled_rows[excluded_indices]
            class_columns = solved_columns[:, [0, *(1 + excluded_indices), target_column]]  # A⁻¹·[E, y]
            system = np.vstack([class_columns.sum(axis=0), class_columns[excluded_rows]])  # Eᵀ·A⁻¹·[E, y]
            beta = np.linalg.solve(system[:, :-1], system[:, -1])
            coefficients = np.zeros(len(labels))
            coefficients[rows] = class_columns @ np.append(-beta, 1)
            coefficients[rows[excluded_rows]] = 0
            yield coefficients, float(beta[0])
