"""Logistic regression, on vectors or on a kernel matrix (Jaakkola and Haussler 1999; section 2.4 of the paper).

Each class minimizes ½·|w|² + C·Σ_i log(1 + exp(−y_i·(w·x_i + b))). With a kernel K = L·Lᵀ, the rows of L serve as
the x_i, and w = Lᵀ·a.
"""

import logging

import numpy as np

from voc_fv.backend.threads import limit_blas_to_one_thread, map_in_order
from voc_fv.classifiers.cholesky import compute_cholesky_factor
from voc_fv.classifiers.one_vs_rest import DualSolution, OneVsRestSolver
from voc_fv.errors import DataError

log = logging.getLogger(__name__)

RELATIVE_JITTER = 1e-5  # relative to the mean diagonal; it exceeds the rounding error of a float32 kernel
TOLERANCE = 1e-9  # on the relative decrease of the objective in one iteration
MAX_ITERATIONS = 1000
LBFGS_BYTES_PER_WEIGHT = 300


def fit_logistic(blocks: list[np.ndarray], labels: np.ndarray, c: float, workers: int) -> tuple[np.ndarray, np.ndarray]:
    """Return (C, D) weights and (C,) biases. One L-BFGS run fits all classes, which share each pass over the rows.

    Parameters
    ----------
    blocks : consecutive row blocks of the (N, D) vectors
    labels : (N, C) of ±1, where 0 excludes a row from that class
    c : the inverse regularization strength
    workers : the number of threads
    """
    from scipy.optimize import minimize
    from scipy.special import expit, log_expit

    label_blocks = np.split(labels, np.cumsum([len(block) for block in blocks[:-1]], dtype=int))
    labeled_blocks = list(zip(blocks, label_blocks, strict=True))
    # Preconditioning: b = bias_scale·β − w·mean, where the parameter β has about the curvature of a weight.
    mean = np.sum([block.sum(axis=0) for block in blocks], axis=0, dtype=np.float64) / len(labels)
    bias_scale = np.sqrt(10 / (c * len(labels)) + blocks[0][:256].var(axis=0).mean())

    def unpack_parameters(parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        by_class = parameters.reshape(labels.shape[1], -1)
        weights = by_class[:, :-1]
        return weights, bias_scale * by_class[:, -1] - weights @ mean

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        weights, biases = unpack_parameters(parameters)
        weight_columns = weights.astype(blocks[0].dtype).T

        def evaluate_block(labeled_block: tuple[np.ndarray, np.ndarray]) -> tuple[float, np.ndarray, np.ndarray]:
            block, signs = labeled_block
            margins = signs * (block @ weight_columns + biases)
            score_gradients = -c * signs * expit(-margins)
            block_loss = -c * log_expit(margins[signs != 0]).sum()
            return block_loss, score_gradients.T.astype(block.dtype) @ block, score_gradients.sum(axis=0)

        loss = np.sum(weights * weights) / 2
        weight_gradient = weights.copy()
        bias_gradient = np.zeros(len(biases))
        for block_loss, weight_term, bias_term in map_in_order(evaluate_block, labeled_blocks, workers):
            loss += block_loss
            weight_gradient += weight_term
            bias_gradient += bias_term
        gradient = np.column_stack([weight_gradient - np.outer(bias_gradient, mean), bias_scale * bias_gradient])
        return loss, gradient.ravel()

    initial = np.zeros((labels.shape[1], blocks[0].shape[1] + 1))
    initial[:, -1] = np.log((labels > 0).sum(axis=0) / (labels < 0).sum(axis=0)) / bias_scale
    options = {"ftol": TOLERANCE, "gtol": 0, "maxiter": MAX_ITERATIONS}
    with limit_blas_to_one_thread():
        result = minimize(compute_loss_and_gradient, initial.ravel(), method="L-BFGS-B", jac=True, options=options)
        if result.nit >= MAX_ITERATIONS:
            log.warning("Logistic regression did not converge in %d iterations. Try a C below %g.", MAX_ITERATIONS, c)
        return unpack_parameters(result.x)


class KernelLogistic(OneVsRestSolver):
    """Logistic regression on `kernel`, a precomputed (N, N) kernel matrix."""

    def __init__(self, kernel: np.ndarray) -> None:
        kernel = np.asarray(kernel)
        mean_diagonal = kernel.diagonal().mean()
        jitter = RELATIVE_JITTER * (mean_diagonal if mean_diagonal else 1)
        self._cholesky_factor = compute_cholesky_factor(kernel, np.arange(len(kernel)), jitter)

    def solve(self, labels: np.ndarray, c: float) -> DualSolution:
        """Return the (N,) coefficients a and the bias b such that the log-odds of x are Σ_i a_i·K(x_i, x) + b.

        `labels` is (N,) of ±1, where 0 excludes a row. `c` is the inverse regularization strength.
        """
        from scipy.linalg import solve_triangular

        factor = self._cholesky_factor
        labels = np.sign(np.asarray(labels, np.float64))
        if labels.shape != factor.shape[:1]:
            raise DataError(f"labels must have shape ({len(factor)},), to match the kernel; got {labels.shape}")
        if not labels.min() < 0 < labels.max():
            raise DataError(f"labels must include both 1 and -1 (0 excludes a row); got {np.unique(labels).tolist()}")
        if not c > 0:
            raise DataError(f"c must be greater than 0; got {c}")
        (weights,), (bias,) = fit_logistic([factor], labels[:, None], c, workers=1)
        with limit_blas_to_one_thread():
            return solve_triangular(factor, weights, trans="T", lower=True, check_finite=False), float(bias)
