"""Support vector machines on a precomputed kernel, by LibSVM (Chang and Lin 2011). No other module calls it.

libsvm-official does not build on macOS, where scikit-learn's bundled copy of LibSVM is used instead.
"""

import ctypes
import threading
from importlib.util import find_spec

import numpy as np
from threadpoolctl import ThreadpoolController

from voc_fv.classifiers.one_vs_rest import DualSolution, OneVsRestSolver

PRECOMPUTED_KERNEL_TYPE = 4  # the value of LibSVM's option -t
KERNEL_COPY_BUDGET_BYTES = 2**30  # for scikit-learn's concurrent copies of the kernel matrix, beyond the first two


def create_kernel_svm(kernel: np.ndarray) -> OneVsRestSolver:
    """Return a thread-safe SVM solver for any number of binary problems on the (N, N) matrix `kernel`."""
    return OfficialSvm(kernel) if find_spec("libsvm") else ScikitSvm(kernel)


class OfficialSvm(OneVsRestSolver):
    """An SVM solver that calls libsvm-official. All problems share one copy of the (N, N) matrix `kernel`."""

    def __init__(self, kernel: np.ndarray) -> None:
        from libsvm import svm

        # LibSVM's node layout: row i is (0, i + 1), (1, K_i1), … (N, K_iN), and a terminator with index −1.
        # LibSVM looks columns up by the serial number in the first node, so any subset of the rows is a valid problem.
        row_count = len(kernel)
        self._nodes = np.empty((row_count, row_count + 2), np.dtype(svm.svm_node))
        self._nodes["index"] = [*range(row_count + 1), -1]
        self._nodes["value"][:, 0] = np.arange(1, row_count + 1)
        self._nodes["value"][:, 1:-1] = kernel
        self._svm = svm
        self._openmp = ThreadpoolController().select(user_api="openmp")

    def solve(self, labels: np.ndarray, c: float) -> DualSolution:
        """Solve one binary problem. The (N,) `labels` include both 1 and −1, and 0 excludes a row."""
        svm = self._svm
        rows = np.flatnonzero(labels)
        targets = labels[rows].astype(np.float64)
        row_addresses = (self._nodes.ctypes.data + rows * self._nodes.strides[0]).astype(np.uintp)
        problem = svm.svm_problem.__new__(svm.svm_problem)  # its constructor would copy the rows, in Python
        problem.l = len(rows)
        problem.y = targets.ctypes.data_as(ctypes.POINTER(ctypes.c_double))
        problem.x = row_addresses.ctypes.data_as(ctypes.POINTER(ctypes.POINTER(svm.svm_node)))
        parameters = svm.svm_parameter(f"-t {PRECOMPUTED_KERNEL_TYPE} -c {c} -q")

        with self._openmp.limit(limits=1):  # otherwise LibSVM would start an OpenMP team from each calling thread
            model = svm.toPyModel(svm.libsvm.svm_train(problem, parameters))
        support_rows = rows[np.array(model.sv_indices[: model.l], int) - 1]
        coefficients = np.zeros(len(labels))
        coefficients[support_rows] = model.sv_coef[0][: model.l]
        return coefficients, -model.rho[0]


class ScikitSvm(OneVsRestSolver):
    """An SVM solver that calls scikit-learn's `SVC` on the (N, N) matrix `kernel`."""

    def __init__(self, kernel: np.ndarray) -> None:
        self._kernel = kernel
        # Each problem copies its submatrix of the kernel, so the number of concurrent solves is limited.
        self._semaphore = threading.Semaphore(2 + KERNEL_COPY_BUDGET_BYTES // (8 * kernel.size + 1))

    def solve(self, labels: np.ndarray, c: float) -> DualSolution:
        """Solve one binary problem. The (N,) `labels` include both 1 and −1, and 0 excludes a row."""
        from sklearn.svm import SVC

        rows = np.flatnonzero(labels)
        with self._semaphore:
            submatrix = self._kernel if len(rows) == len(labels) else self._kernel[np.ix_(rows, rows)]
            model = SVC(C=c, kernel="precomputed", random_state=0).fit(submatrix, labels[rows])
        coefficients = np.zeros(len(labels))
        coefficients[rows[model.support_]] = model.dual_coef_[0]
        return coefficients, float(model.intercept_[0])
