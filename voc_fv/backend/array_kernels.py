"""The reference implementation of `Kernels`, in array API code. A GPU uses it where no fused kernel applies.

Shapes: T rows of D values, K components, L features per row, and images of H x W pixels with C planes.
"""

import math
from collections.abc import Callable

import numpy as np
from array_api_compat import array_namespace
from array_api_compat import device as get_array_device

from voc_fv.backend.device import Array, Device
from voc_fv.backend.linear_scores import LinearScores
from voc_fv.backend.projection import Projection

NORM_EPSILON = 1e-20  # added to a norm to avoid division by zero
FILTER_BAND_ROWS = 256  # output rows that the filter computes with one matrix product
SufficientStatistics = tuple[Array, Array, Array]  # mass (K,), feature sums (K, L), log-likelihood


class PosteriorKernel:
    """Computes the posterior-weighted sums of `model` on `device`, with two dense matrix products per block."""

    def __init__(self, model: LinearScores, device: Device) -> None:
        self.model = model
        self.xp = device.xp
        self.dtype = np.float32 if model.supports_float32 else np.float64
        # The features get a column of ones, so the two products also add the offsets and sum the posteriors.
        self.weights = device.to_device(np.vstack([model.slopes.T, model.offsets]), self.dtype)
        self.block_row_count = device.get_block_row_count(max(self.weights.shape))

    def compute_sums(self, vectors: Array) -> SufficientStatistics:
        """Return Σ_t γ_tk, Σ_t γ_tk·φ(x_t) and Σ_t log Σ_k exp(score_tk) over the rows x_t of `vectors` (T, D).

        γ is the posterior and φ the model's feature map. The results are float64 and stay on the device, so the host
        does not synchronize.
        """
        return sum_over_blocks(self._compute_block_sums, self.block_row_count, vectors)

    def _compute_block_sums(self, vectors: Array) -> SufficientStatistics:
        """Return the mass, feature sums and log-likelihood of one block of `vectors` (T, D)."""
        xp = self.xp
        features = self.model.feature_map(vectors, self.dtype)
        features = xp.concat([features, xp.ones_like(features[:, :1])], axis=1)
        scores = features @ self.weights
        max_scores = xp.max(scores, axis=1, keepdims=True)
        scores -= max_scores
        unnormalized_posteriors = xp.astype(scores == 0, scores.dtype) if self.model.hard_assignment else xp.exp(scores)
        normalizers = xp.sum(unnormalized_posteriors, axis=1, keepdims=True)
        features /= normalizers  # equivalent to normalizing the posteriors, but this array is smaller
        weighted_sums = xp.astype(unnormalized_posteriors.T @ features, xp.float64)
        log_likelihood = xp.sum(max_scores + xp.log(normalizers), dtype=xp.float64)
        return weighted_sums[:, -1], weighted_sums[:, :-1], log_likelihood


def sum_over_blocks(
    compute_block_sums: Callable[[Array], SufficientStatistics], block_row_count: int, vectors: Array
) -> SufficientStatistics:
    """Apply `compute_block_sums` to each `block_row_count` rows of `vectors` (T, D), and add the results in order."""
    row_count = vectors.shape[0]
    mass, feature_sums, log_likelihood = compute_block_sums(vectors[: min(block_row_count, row_count), :])
    for start in range(block_row_count, row_count, block_row_count):
        block = vectors[start : min(start + block_row_count, row_count), :]
        block_mass, block_feature_sums, block_log_likelihood = compute_block_sums(block)
        mass = mass + block_mass
        feature_sums = feature_sums + block_feature_sums
        log_likelihood = log_likelihood + block_log_likelihood
    return mass, feature_sums, log_likelihood


def center_and_append_squares(vectors: Array, origin: Array) -> Array:
    """Return [x − origin, (x − origin)²] for each row x of `vectors` (T, D), as (T, 2D) in the dtype of `origin`."""
    xp = array_namespace(vectors)
    centered = xp.astype(vectors - origin, origin.dtype, copy=False)
    return xp.concat([centered, centered * centered], axis=1)


def compute_centered_logs(values: Array, min_value: float, origin: Array) -> Array:
    """Return log(max(`values`, `min_value`)) − `origin`. `values` (T, D) must have the dtype of `origin` (D,)."""
    xp = array_namespace(values)
    return xp.log(xp.maximum(values, min_value)) - origin


def convert_to_polar(gradient_y: Array, gradient_x: Array) -> tuple[Array, Array]:
    """Return the magnitude of each gradient (`gradient_y`, `gradient_x`) and its angle in turns, in [−½, ½]."""
    xp = array_namespace(gradient_y)
    magnitude = xp.sqrt(gradient_y * gradient_y + gradient_x * gradient_x)
    return magnitude, xp.atan2(gradient_y, gradient_x) / math.tau


def compute_orientation_planes(magnitude: Array, orientation: Array, bin_count: int) -> Array:
    """Distribute each `magnitude` (H, W) linearly between the two bins nearest to its `orientation` (H, W).

    `orientation` is in [0, `bin_count`] and wraps around. Returns an array of shape (H, W, `bin_count`).
    """
    xp = array_namespace(magnitude)
    bin_centers = xp.arange(bin_count, dtype=xp.float32, device=get_array_device(magnitude))
    distance = xp.abs(orientation[..., None] - bin_centers)
    bin_weights = 1 - xp.minimum(distance, bin_count - distance)
    return magnitude[..., None] * bin_weights * xp.astype(bin_weights > 0, xp.float32)


def apply_separable_filter(planes: Array, taps: np.ndarray, anchor: int, row_indices: np.ndarray) -> Array:
    """Filter `planes` (H, W, C) vertically and then horizontally: out[i] = Σ_j taps[j]·planes[i + j − anchor].

    Border pixels are replicated. Only the rows `row_indices` are computed, so the result is (len(row_indices), W, C).
    """
    xp = array_namespace(planes)
    array_device = get_array_device(planes)

    def filter_first_axis(values: Array, output_indices: np.ndarray) -> Array:
        """Return the filtered rows `output_indices` of `values`. A banded matrix product avoids copying `values`."""
        output_count = len(output_indices)
        input_indices = np.clip(output_indices[:, None] + np.arange(len(taps)) - anchor, 0, values.shape[0] - 1)
        start = int(input_indices.min())
        stop = int(input_indices.max()) + 1
        banded_matrix = np.zeros((output_count, stop - start), np.float32)
        tap_indices = (np.arange(output_count)[:, None], input_indices - start)
        np.add.at(banded_matrix, tap_indices, np.broadcast_to(taps, input_indices.shape))
        input_rows = xp.reshape(values[start:stop, ...], (stop - start, -1))
        filtered = xp.asarray(banded_matrix, device=array_device) @ input_rows
        return xp.reshape(filtered, (output_count, *values.shape[1:]))

    def filter_and_transpose(values: Array, output_indices: np.ndarray) -> Array:
        """Compute the filtered rows `output_indices` of `values` band by band, and swap the first two axes."""
        bands = np.array_split(output_indices, math.ceil(len(output_indices) / FILTER_BAND_ROWS))
        return xp.permute_dims(xp.concat([filter_first_axis(values, band) for band in bands]), (1, 0, 2))

    vertically_filtered = filter_and_transpose(planes, row_indices)
    return filter_and_transpose(vertically_filtered, np.arange(planes.shape[1]))


def compute_patch_histograms(
    cells: Array, corners: Array, offsets: Array, weights: Array, clip: float, root: bool
) -> tuple[Array, Array]:
    """Concatenate the cell histograms of each patch, weight them, and normalize the result.

    Parameters
    ----------
    cells : (N, C) the histogram of each cell.
    corners : (T,) the index in `cells` of each patch's first cell.
    offsets : (D / C,) the index of each cell of a patch, relative to its corner.
    weights : (D,) the factor for each descriptor entry.
    clip : Entries are clipped to `clip` times the L2 norm before normalization (Lowe 2004).
    root : If true, L1-normalize and take square roots (Arandjelović and Zisserman 2012). Otherwise L2-normalize.

    Returns
    -------
    The descriptors (T, D), and the sum of each descriptor's weighted entries before clipping (T,).
    """
    xp = array_namespace(cells)
    gathered = xp.take(cells, xp.reshape(corners[:, None] + offsets, (-1,)), axis=0)
    vectors = xp.reshape(gathered, (corners.shape[0], weights.shape[0])) * weights
    totals = xp.sum(vectors, axis=1)
    vectors = xp.minimum(vectors, clip * xp.sqrt(xp.sum(vectors * vectors, axis=1, keepdims=True)))
    if root:
        return xp.sqrt(vectors / (xp.sum(vectors, axis=1, keepdims=True) + NORM_EPSILON)), totals
    return vectors / (xp.sqrt(xp.sum(vectors * vectors, axis=1, keepdims=True)) + NORM_EPSILON), totals


def compute_projected_histograms(
    cells: Array, corners: Array, offsets: Array, weights: Array, clip: float, root: bool, projection: Projection
) -> tuple[Array, Array]:
    """Call `compute_patch_histograms` with the other arguments, and apply `projection` to its descriptors."""
    vectors, totals = compute_patch_histograms(cells, corners, offsets, weights, clip, root)
    return (vectors - projection.mean) @ projection.axes, totals


def compute_root_moments(cells: Array, variance_offset: float) -> Array:
    """Return the signed square roots of the three means and the three standard deviations of each cell, as (N, 6).

    A row of `cells` (N, 6) holds three means and three mean squares. `variance_offset` is added to each variance.
    """
    xp = array_namespace(cells)
    means = cells[:, :3]
    mean_squares = cells[:, 3:]
    standard_deviations = xp.sqrt(xp.abs(mean_squares - means * means + variance_offset))
    moments = xp.concat([means, standard_deviations], axis=1)
    return xp.copysign(xp.sqrt(xp.abs(moments)), moments)


def permute_rows_where_negative(vectors: Array, direction: Array, permutation: Array) -> tuple[Array, Array]:
    """Replace each row v of `vectors` (T, D) by v[`permutation`] if v·`direction` < 0.

    Returns the rows and a mask (T,) of the permuted ones. An implementation may modify `vectors` in place.
    """
    xp = array_namespace(vectors)
    is_negative = vectors @ direction < 0
    return xp.where(is_negative[:, None], xp.take(vectors, permutation, axis=1), vectors), is_negative
