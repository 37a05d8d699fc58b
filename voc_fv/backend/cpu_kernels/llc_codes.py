"""Locality-constrained linear coding (LLC): solves the small least-squares problem of `encoders.llc` for each row."""

import numpy as np

from voc_fv.backend.cpu_kernels.jit import kernel, kernel_subroutine


def compute_max_pooled_codes(
    rows: np.ndarray, words: np.ndarray, neighbor_indices: np.ndarray, beta: float
) -> np.ndarray:
    """Compute the LLC code of each row, and return each word's largest coefficient (at least 0) as (K,) float32.

    Parameters
    ----------
    rows : (T, D) descriptors.
    words : (K, D) codebook.
    neighbor_indices : (T, M) indices of the words that encode each row.
    beta : Ridge penalty, relative to the trace of a row's local covariance matrix.
    """
    neighbor_count = neighbor_indices.shape[1]
    max_codes = np.zeros(len(words), np.float32)
    differences = np.empty((neighbor_count, rows.shape[1]), np.float32)
    system = np.empty((neighbor_count, neighbor_count + 1))
    _max_pool_codes(rows, words, neighbor_indices, beta, differences, system, max_codes)
    return max_codes


@kernel
def _max_pool_codes(
    rows: np.ndarray,
    words: np.ndarray,
    neighbor_indices: np.ndarray,
    beta: float,
    differences: np.ndarray,
    system: np.ndarray,
    max_codes: np.ndarray,
) -> None:
    """Update the (K,) `max_codes` with the LLC code of each of `rows`.

    For a row x, let C = differences·differencesᵀ, where differences = words[neighbor_indices[row]] − x. Its code is the
    solution c of (C + beta·trace(C)·I)·c = 1, divided by its sum. `differences` (M, D) and `system` (M, M + 1) are
    scratch arrays.
    """
    neighbor_count, dim = differences.shape
    for row in range(len(rows)):
        trace = 0.0
        for i in range(neighbor_count):
            word = neighbor_indices[row, i]
            for d in range(dim):
                differences[i, d] = words[word, d] - rows[row, d]
            for j in range(i + 1):
                dot_product = np.float32(0)
                for d in range(dim):
                    dot_product += differences[i, d] * differences[j, d]
                system[i, j] = system[j, i] = dot_product
            trace += system[i, i]
        for i in range(neighbor_count):
            system[i, i] += beta * trace if trace > 0 else 1.0
            system[i, neighbor_count] = 1.0
        solution_sum = _solve_in_place(system)
        for i in range(neighbor_count):
            max_codes[neighbor_indices[row, i]] = max(
                max_codes[neighbor_indices[row, i]], system[i, neighbor_count] / solution_sum
            )


@kernel_subroutine
def _solve_in_place(system: np.ndarray) -> float:
    """Solve the (M, M + 1) augmented matrix `system` by Gaussian elimination, and return the sum of the solution.

    The solution overwrites the last column. The matrix is positive definite, so no pivoting is needed.
    """
    size = len(system)
    solution_sum = 0.0
    for i in range(size):
        inverse_pivot = 1 / system[i, i]
        for j in range(i + 1, size):
            multiplier = system[j, i] * inverse_pivot
            for k in range(i + 1, size + 1):
                system[j, k] -= multiplier * system[i, k]
    for i in range(size - 1, -1, -1):
        for j in range(i + 1, size):
            system[i, size] -= system[i, j] * system[j, size]
        system[i, size] /= system[i, i]
        solution_sum += system[i, size]
    return solution_sum
