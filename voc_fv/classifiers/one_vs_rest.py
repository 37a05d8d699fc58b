"""The interface of the solvers that fit one binary classifier for each class on a kernel matrix."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from voc_fv.backend.threads import map_in_order

DualSolution = tuple[np.ndarray, float]  # (N,) coefficients a and a bias b: score(x) = Σ_i a_i·K(x_i, x) + b


class KernelSolver(Protocol):
    def solve_classes(self, labels: np.ndarray, c: float, workers: int) -> Iterator[DualSolution]:
        """Yield the solution for each column of the (N, C) `labels`, using `workers` threads. It is thread-safe.

        Labels are ±1, and 0 excludes a row. `c` is the inverse regularization strength.
        """


class OneVsRestSolver:
    """A `KernelSolver` that solves each class independently. Subclasses implement `solve`."""

    def solve(self, labels: np.ndarray, c: float) -> DualSolution:
        """Solve one binary problem. The (N,) `labels` include both 1 and −1, and 0 excludes a row."""
        raise NotImplementedError

    def solve_classes(self, labels: np.ndarray, c: float, workers: int) -> Iterator[DualSolution]:
        """Yield the result of `solve` for each column of the (N, C) `labels`, using `workers` threads."""
        return map_in_order(lambda class_labels: self.solve(class_labels, c), labels.T, workers)
