"""Cholesky factorization of a kernel matrix whose entries were accumulated in float32.

The factor is computed tile by tile, from left to right, so that it is parallel and yet bit-identical for any number of
threads, which LAPACK's is not. For tiles j ≥ k:

    L_jk·L_kkᵀ = A_jk − Σ_{i<k} L_ji·L_kiᵀ
"""

from functools import partial

import numpy as np

from voc_fv.backend.threads import limit_blas_to_one_thread, map_in_order
from voc_fv.classifiers.image_vectors import split_range

TILE_SIZE = 384
MAX_RELATIVE_RIDGE = 0.01  # relative to the mean diagonal; rounding error cannot require more


def compute_cholesky_factor(kernel: np.ndarray, rows: np.ndarray, ridge: float, workers: int = 1) -> np.ndarray:
    """Return the lower triangular L with L·Lᵀ = A = kernel[rows][:, rows] + ridge·I, using `workers` threads.

    Duplicates of one vector have the same rounding error, which accumulates and can make `kernel` indefinite. `ridge`
    is then multiplied by 10 until A is positive definite. Raises `LinAlgError` beyond `MAX_RELATIVE_RIDGE`.
    """
    while True:
        try:
            with limit_blas_to_one_thread():
                return _factorize_by_tiles(kernel, rows, ridge, workers)
        except np.linalg.LinAlgError:
            if ridge > MAX_RELATIVE_RIDGE * kernel.diagonal().mean():
                raise
            ridge *= 10


def _factorize_by_tiles(kernel: np.ndarray, rows: np.ndarray, ridge: float, workers: int) -> np.ndarray:
    """Make one attempt at `compute_cholesky_factor`. The slices `j` and `k` are as in the module's formula."""
    from scipy.linalg import cholesky, solve_triangular

    factor = np.zeros((len(rows), len(rows)))
    tile_slices = split_range(len(rows), TILE_SIZE)

    def compute_schur_complement(j: slice, k: slice) -> np.ndarray:
        return kernel[np.ix_(rows[j], rows[k])] - factor[j, : k.start] @ factor[k, : k.start].T

    def solve_subdiagonal_tile(j: slice, k: slice) -> np.ndarray:
        return solve_triangular(factor[k, k], compute_schur_complement(j, k).T, lower=True).T

    for index, k in enumerate(tile_slices):
        factor[k, k] = cholesky(compute_schur_complement(k, k) + ridge * np.eye(k.stop - k.start), lower=True)
        lower_slices = tile_slices[index + 1 :]
        tiles = map_in_order(partial(solve_subdiagonal_tile, k=k), lower_slices, workers)
        for j, tile in zip(lower_slices, tiles, strict=True):
            factor[j, k] = tile
    return factor
