"""Principal component analysis, by eigendecomposition of a covariance matrix that is accumulated over blocks."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from voc_fv.backend import Array, Device
from voc_fv.backend.l2_normalization import l2_normalize
from voc_fv.backend.projection import Projection
from voc_fv.backend.threads import limit_blas_to_one_thread
from voc_fv.errors import DataError
from voc_fv.support.settings import PositiveInt, Settings
from voc_fv.support.stored_fields import stored_as

SHIFT_ROW_COUNT = 64  # a block is centered on the mean of this many rows before its moments are summed
MIN_CORRELATION_EIGENVALUE = 3e-4
MAX_UNCENTERED_MEAN = 10.0  # in standard deviations; data with a larger mean are centered before the matrix product
MIN_APPROXIMATE_PROJECTION_STD = 5e-3  # 500 times the error of an approximate projection
MIN_RELATIVE_VARIANCE = 1e-6  # relative to the largest variance; stops whitening from amplifying rounding errors


class PcaSettings(Settings):
    """The `pca` section of a config."""

    dim: PositiveInt = 96
    whiten: Annotated[float, Field(ge=0, le=1)] = 0.0


@dataclass(frozen=True)
class Pca:
    """A fitted PCA that reduces descriptors from D to dim dimensions."""

    mean: np.ndarray = stored_as("mean")  # (D,)
    components: np.ndarray = stored_as("components")  # (dim, D), orthonormal rows
    explained_variance: np.ndarray = stored_as("explained_variance")  # (dim,), in descending order

    def create_projector(self, device: Device, whiten: float = 0) -> Callable[[Array], Array]:
        """Return the function x -> (x − mean)·componentsᵀ for (T, D) float32 blocks on `device`.

        If `whiten` is nonzero, each output dimension is divided by its standard deviation to the power `whiten`, and
        each row is then L2-normalized (Delhumeau et al. 2013).
        """
        host_matrix = self._compute_projection_matrix(whiten)
        # Centering after the product is cheaper, but suffers catastrophic cancellation if the mean is far from zero.
        should_center_first = np.sum(self.mean**2) > MAX_UNCENTERED_MEAN**2 * self.explained_variance.sum()
        matrix = device.to_device(host_matrix, np.float32)
        shift = device.to_device(self.mean if should_center_first else self.mean @ host_matrix, np.float32)

        def project_vectors(vectors: Array) -> Array:
            if should_center_first:
                projected = (vectors - shift) @ matrix
            else:
                projected = vectors @ matrix
                projected -= shift
            return l2_normalize(projected, device) if whiten else projected

        return project_vectors

    def create_projection(self, device: Device, whiten: float = 0, allow_approximate: bool = False) -> Projection:
        """Return the mean and the projection matrix on `device`, for a kernel that projects while it extracts.

        `whiten` scales the output dimensions as in `create_projector`, but the rows are not L2-normalized. If
        `allow_approximate`, the kernel may use reduced precision, provided that the standard deviation along every
        principal axis is far larger than the resulting error.
        """
        is_approximate = allow_approximate and bool(self.explained_variance[-1] >= MIN_APPROXIMATE_PROJECTION_STD**2)
        matrix = np.ascontiguousarray(self._compute_projection_matrix(whiten))
        return Projection(device.to_device(self.mean, np.float32), device.to_device(matrix, np.float32), is_approximate)

    def _compute_projection_matrix(self, whiten: float) -> np.ndarray:
        """Return the (D, dim) principal axes, each divided by its standard deviation to the power `whiten`."""
        min_variance = MIN_RELATIVE_VARIANCE * self.explained_variance[0]
        if min_variance == 0:
            min_variance = 1
        variances = np.maximum(self.explained_variance, min_variance)
        return self.components.T / variances ** (whiten / 2)


def fit_pca(blocks: Iterable[Array], dim: int, device: Device) -> Pca:
    """Fit a PCA with `dim` components on `device`, in one pass over the (T, D) descriptor `blocks`.

    Raises `DataError` if `dim` exceeds D or is not less than the number of descriptors.
    """

    def compute_moments(block: Array) -> tuple[int, np.ndarray, np.ndarray]:
        """Return the row count, mean and scatter matrix of `block`, recomputed in float64 if necessary."""
        with np.errstate(all="ignore"):
            mean, scatter = _compute_mean_and_scatter(device.to_device(block), device)
            if not _is_well_conditioned(scatter):
                mean, scatter = _compute_mean_and_scatter(device.to_device(block, np.float64), device)
        return block.shape[0], mean, scatter

    row_count = 0
    mean = np.zeros(1)
    scatter = np.zeros(1)
    for block_row_count, block_mean, block_scatter in device.map(compute_moments, blocks):
        # The pairwise update of Chan, Golub and LeVeque (1979).
        mean_difference = block_mean - mean
        block_fraction = block_row_count / (row_count + block_row_count)
        scatter = scatter + block_scatter + row_count * block_fraction * np.outer(mean_difference, mean_difference)
        mean = mean + block_fraction * mean_difference
        row_count += block_row_count
    if dim > min(row_count - 1, len(mean)):
        raise DataError(
            f"Cannot find {dim} principal components in {row_count} descriptors of dimension {len(mean)}: "
            "the PCA dimension must be less than the number of descriptors and at most their dimension."
        )

    with limit_blas_to_one_thread():
        variances, eigenvectors = np.linalg.eigh(scatter / (row_count - 1))
    components = eigenvectors.T[::-1][:dim]
    # The sign of an eigenvector is arbitrary: make the entry with the largest magnitude positive.
    signs = np.sign(components[np.arange(dim), np.abs(components).argmax(axis=1)])
    return Pca(mean, components * signs[:, None], np.maximum(variances[::-1][:dim], 0))


def _compute_mean_and_scatter(rows: Array, device: Device) -> tuple[np.ndarray, np.ndarray]:
    """Return the (D,) mean and (D, D) scatter matrix of the (T, D) `rows` on `device`, as float64 host arrays.

    An approximate mean is subtracted first, so that data far from zero lose no precision.
    """
    xp = device.xp
    row_count = rows.shape[0]
    shift = xp.mean(rows[: min(row_count, SHIFT_ROW_COUNT), :], axis=0)
    rows = rows - shift
    sums = xp.ones_like(rows[:, 0]) @ rows
    products = rows.T @ rows
    shift, sums, products = (device.to_numpy(array).astype(np.float64) for array in (shift, sums, products))
    return shift + sums / row_count, products - np.outer(sums, sums / row_count)


def _is_well_conditioned(scatter: np.ndarray) -> bool:
    """Return whether float32 precision is sufficient for the (D, D) matrix `scatter`.

    Rounding perturbs the correlation matrix by about 1e-6, so its smallest eigenvalue must be well above that.
    """
    try:
        cholesky_factor = np.linalg.cholesky(scatter - np.diag(MIN_CORRELATION_EIGENVALUE * scatter.diagonal()))
    except np.linalg.LinAlgError:
        return False
    return bool(np.isfinite(cholesky_factor).all())
