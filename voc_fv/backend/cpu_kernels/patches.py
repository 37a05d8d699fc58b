"""Kernels of the dense descriptors: gradients, orientation planes, pooling into cells, and patch histograms."""

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from voc_fv.backend.cpu_kernels import pca_projection, simd
from voc_fv.backend.cpu_kernels.jit import allocate_aligned, allocate_aligned_zeros, kernel, kernel_subroutine
from voc_fv.backend.cpu_kernels.product import QUANTIZED_NORM
from voc_fv.backend.projection import Projection

EPSILON = np.float32(1e-20)  # lower bound of a divisor
LANES = 16
BATCH_PATCHES = 4 * pca_projection.GROUP_SIZE  # gathered, normalized and projected while they are in the L1 cache
FILTER_BATCH_ROWS = 8  # image rows that the filter computes together
STRIP_WIDTH = 128  # floats that the filter accumulates in registers
# arctan(r) / 2π ≈ r·Σ_i c_i·r²ⁱ on [0, 1], to float32 precision, highest power first. Without AVX-512, NumPy's arctan2
# is ten times slower.
_ARCTAN_SERIES = Chebyshev.interpolate(lambda square: np.arctan(square**0.5) / square**0.5 / (2 * np.pi), 8, (0, 1))
ARCTAN_COEFFICIENTS = tuple(_ARCTAN_SERIES.convert(kind=Polynomial).coef[::-1].astype(np.float32))


def convert_to_polar(gradient_y: np.ndarray, gradient_x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Convert the (H, W) `gradient_y` and `gradient_x` to magnitudes, and angles in turns from −½ to ½."""
    magnitudes = np.empty_like(gradient_y)
    angles = np.empty_like(gradient_y)
    _write_polar(gradient_y, gradient_x, magnitudes, angles)
    return magnitudes, angles


@kernel
def _write_polar(gradient_y: np.ndarray, gradient_x: np.ndarray, magnitudes: np.ndarray, angles: np.ndarray) -> None:
    """Write each gradient's norm to `magnitudes`, and arctan2(gradient_y, gradient_x) / 2π to `angles`."""
    for y in range(gradient_y.shape[0]):
        for x in range(gradient_y.shape[1]):
            abs_y = abs(gradient_y[y, x])
            abs_x = abs(gradient_x[y, x])
            magnitudes[y, x] = np.sqrt(abs_y * abs_y + abs_x * abs_x)
            ratio = min(abs_y, abs_x) / max(abs_y, abs_x, EPSILON)
            series = np.float32(0)
            for coefficient in ARCTAN_COEFFICIENTS:
                series = series * (ratio * ratio) + coefficient
            # Compute the angle in the first octant, and then reflect it. 45° must be exact: it may be a bin edge.
            angle = np.float32(1 / 8) if abs_y == abs_x else series * ratio
            angle = np.float32(1 / 4) - angle if abs_y > abs_x else angle
            angle = np.float32(1 / 2) - angle if gradient_x[y, x] < 0 else angle
            angles[y, x] = -angle if gradient_y[y, x] < 0 else angle


def compute_orientation_planes(magnitude: np.ndarray, orientation: np.ndarray, bin_count: int) -> np.ndarray:
    """Return (H, W, bin_count) planes: each `magnitude` split between the two bins nearest to its `orientation`.

    Both inputs are (H, W). `orientation` is in [0, bin_count].
    """
    planes = np.zeros((*magnitude.shape, bin_count), np.float32)
    _write_orientation_planes(magnitude, orientation, planes)
    return planes


@kernel
def _write_orientation_planes(magnitude: np.ndarray, orientation: np.ndarray, planes: np.ndarray) -> None:
    """Interpolate each `magnitude` linearly between two circular bins of the zero-initialized `planes`."""
    height, width, bin_count = planes.shape
    for y in range(height):
        for x in range(width):
            lower_bin = min(max(int(orientation[y, x]), 0), bin_count - 1)
            upper_bin = lower_bin + 1 if lower_bin + 1 < bin_count else 0
            upper_weight = magnitude[y, x] * (orientation[y, x] - np.float32(lower_bin))
            planes[y, x, lower_bin] = magnitude[y, x] - upper_weight
            planes[y, x, upper_bin] += upper_weight


def apply_separable_filter(planes: np.ndarray, taps: np.ndarray, anchor: int, row_indices: np.ndarray) -> np.ndarray:
    """Filter `planes` vertically and then horizontally, replicating the border. Return (len(row_indices), W, C).

    Parameters
    ----------
    planes : (H, W, C) float32.
    taps : Filter coefficients. Along each axis, out[i] = Σ_j taps[j]·planes[i + j − anchor].
    anchor : Index of the coefficient that is aligned with the output pixel.
    row_indices : Indices of the output rows to compute.
    """
    height, width, channel_count = planes.shape
    row_length = width * channel_count
    border_length = (len(taps) - 1) * channel_count
    out = np.empty((len(row_indices), row_length), np.float32)
    row_buffer = np.empty((FILTER_BATCH_ROWS, row_length + border_length), np.float32)
    tap_indices = np.arange(len(taps))
    vertical_starts = np.clip(row_indices[:, None] + tap_indices - anchor, 0, height - 1) * row_length
    horizontal_starts = np.arange(FILTER_BATCH_ROWS)[:, None] * row_buffer.shape[1] + tap_indices * channel_count
    _apply_filter(
        np.ascontiguousarray(planes).reshape(height, row_length),
        taps,
        vertical_starts,
        horizontal_starts,
        anchor * channel_count,
        channel_count,
        row_buffer,
        out,
    )
    return out.reshape(len(row_indices), width, channel_count)


@kernel
def _apply_filter(
    planes: np.ndarray,
    taps: np.ndarray,
    vertical_starts: np.ndarray,
    horizontal_starts: np.ndarray,
    left_border: int,
    channel_count: int,
    row_buffer: np.ndarray,
    out: np.ndarray,
) -> None:
    """Filter a batch of rows vertically into `row_buffer`, then horizontally into `out`, until all rows are done.

    Parameters
    ----------
    planes : (H, W·C) input.
    taps : (J,) filter coefficients.
    vertical_starts : (N, J) flat index into `planes` of each tap's input, for each output row.
    horizontal_starts : (FILTER_BATCH_ROWS, J) flat index into `row_buffer` of each tap's input, for each of its rows.
    left_border : Number of border values at the start of each row of `row_buffer`.
    channel_count : C.
    row_buffer : (FILTER_BATCH_ROWS, (W + J − 1)·C) scratch array.
    out : (N, W·C) output.
    """
    row_length = out.shape[1]
    row_count = len(vertical_starts)
    for first_row in range(0, row_count, FILTER_BATCH_ROWS):
        batch_size = FILTER_BATCH_ROWS if first_row + FILTER_BATCH_ROWS < row_count else row_count - first_row
        _write_weighted_sums(planes, vertical_starts, first_row, batch_size, taps, row_buffer, left_border, row_length)
        for row in range(batch_size):
            # Replicate the first and the last pixel into the borders.
            for i in range(left_border - 1, -1, -1):
                row_buffer[row, i] = row_buffer[row, i + channel_count]
            for i in range(left_border + row_length, row_buffer.shape[1]):
                row_buffer[row, i] = row_buffer[row, i - channel_count]
            out_offset = (first_row + row) * row_length
            _write_weighted_sums(row_buffer, horizontal_starts, row, np.intp(1), taps, out, out_offset, row_length)


@kernel_subroutine
def _write_weighted_sums(
    values: np.ndarray,
    starts: np.ndarray,
    first_row: int,
    row_count: int,
    weights: np.ndarray,
    out: np.ndarray,
    out_offset: int,
    row_length: int,
) -> None:
    """Set out[n, out_offset + i] = Σ_j weights[j]·values.flat[starts[first_row + n, j] + i].

    n ranges over `row_count` and i over `row_length`. Adjacent rows read mostly the same values, so all rows process
    one strip of columns while it is in the L1 cache.
    """
    if row_length < STRIP_WIDTH:
        for n in range(row_count):
            for i in range(row_length):
                scalar_sum = np.float32(0)
                for j in range(len(weights)):
                    scalar_sum += weights[j] * values[0, starts[first_row + n, j] + i]
                out[n, out_offset + i] = scalar_sum
        return
    for strip_start in range(0, row_length, STRIP_WIDTH):
        # The last strip overlaps the previous one.
        i = strip_start if strip_start + STRIP_WIDTH < row_length else row_length - STRIP_WIDTH
        for n in range(row_count):
            strip_sum = simd.zeros(out, STRIP_WIDTH)
            out_index = n * out.shape[1] + out_offset + i
            for prefetch_offset in range(2 * STRIP_WIDTH, 3 * STRIP_WIDTH, LANES):
                simd.prefetch(values, starts[first_row + n, len(weights) - 1] + i + prefetch_offset)
                simd.prefetch(out, out_index + prefetch_offset)
            for j in range(len(weights)):
                strip_sum = simd.load(values, starts[first_row + n, j] + i, STRIP_WIDTH) * weights[j] + strip_sum
            simd.store(out, out_index, strip_sum)


def compute_patch_histograms(
    cells: np.ndarray,
    corners: np.ndarray,
    offsets: np.ndarray,
    weights: np.ndarray,
    clip: float,
    root: bool,
    projection: Projection | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Concatenate the cell histograms of each patch, then weight, clip, normalize and optionally project them.

    Parameters
    ----------
    cells : (N, bins) float32 histograms.
    corners : (T,) index into `cells` of each patch's first cell.
    offsets : (16,) ascending indices of a patch's cells, relative to its first.
    weights : (D,) multiplier of each entry, where D = 16·bins.
    clip : Upper bound of an entry, as a fraction of the descriptor's L2 norm.
    root : If true, L1-normalize and take the square root. Otherwise L2-normalize.
    projection : Applied to each descriptor, unless it is None.

    Returns
    -------
    The (T, D or projected dimension) descriptors, and the (T,) sums of their entries before clipping.
    """
    output_dim = projection.axes.shape[1] if projection else len(weights)
    descriptors = allocate_aligned(len(corners), output_dim, np.float32)
    totals = np.empty(len(corners), np.float32)
    batch = allocate_aligned_zeros(BATCH_PATCHES + 1, len(weights), np.float32)
    clip_limits, scales = np.empty((2, BATCH_PATCHES), np.float32)
    projection_batch = quantized = None
    if projection:
        projection_batch, quantized = pca_projection.create_batch(projection, batch, BATCH_PATCHES)
    _write_histograms(
        cells,
        corners,
        offsets,
        weights,
        np.float32(clip),
        root,
        batch,
        clip_limits,
        scales,
        projection_batch,
        quantized,
        descriptors,
        totals,
    )
    return descriptors, totals


compute_projected_histograms = (
    compute_patch_histograms  # one function implements both kernels, because `projection` is optional
)


@kernel
def _write_histograms(
    cells: np.ndarray,
    first_cells: np.ndarray,
    cell_offsets: np.ndarray,
    weights: np.ndarray,
    clip: np.float32,
    use_sqrt: bool,
    batch: np.ndarray,
    clip_limits: np.ndarray,
    scales: np.ndarray,
    projection_batch: pca_projection.ProjectionBatch | None,
    quantized: np.ndarray | None,
    descriptors: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Fill `descriptors` and `totals` for `compute_patch_histograms`, which documents the first six parameters.

    `batch` (BATCH_PATCHES + 1, D), `clip_limits` and `scales` (BATCH_PATCHES,) are scratch arrays. `projection_batch`
    and `quantized` come from `pca_projection.create_batch`, or are None if there is no projection.

    Each stage processes a whole batch of patches, so that the CPU can overlap their sums, square roots and divisions.
    A patch has 16 cells, so D is a multiple of `LANES` and no loop needs a remainder.
    """
    bin_count = cells.shape[1]
    dim = len(weights)
    output_dim = descriptors.shape[1]
    zero = simd.zeros(descriptors, LANES)
    # The last patch position at which a vector load of each cell stays within `cells`.
    max_vector_cell = (
        (cells.size - LANES) // bin_count - cell_offsets[len(cell_offsets) - 1] if bin_count <= LANES else -1
    )
    for start in range(0, len(first_cells), BATCH_PATCHES):
        batch_size = BATCH_PATCHES if start + BATCH_PATCHES < len(first_cells) else len(first_cells) - start

        # Gather the cells.
        for row in range(batch_size):
            first_cell = first_cells[start + row]
            if first_cell <= max_vector_cell:
                # Each cell is copied as LANES floats, even if it has fewer bins. The next cell overwrites the excess,
                # and the extra row of `batch` receives the excess of the last cell.
                for cell in range(len(cell_offsets)):
                    simd.store(
                        batch,
                        row * dim + cell * bin_count,
                        simd.load(cells, (first_cell + cell_offsets[cell]) * bin_count, LANES),
                    )
            else:
                for d in range(dim):
                    batch[row, d] = cells[first_cell + cell_offsets[d // bin_count], d % bin_count]

        # Apply the weights, and compute the clipping limits.
        for row in range(batch_size):
            total = squares = zero
            for d in range(0, dim, LANES):
                value = simd.load(batch, row * dim + d, LANES) * simd.load(weights, d, LANES)
                simd.store(batch, row * dim + d, value)
                total = total + value
                squares = value * value + squares
            entry_sum = simd.reduce_sum(total)
            clip_limit = clip * np.sqrt(simd.reduce_sum(squares))
            totals[start + row] = entry_sum
            clip_limits[row] = clip_limit

        # Compute the norms after clipping.
        for row in range(batch_size):
            total = zero
            for d in range(0, dim, LANES):
                value = simd.minimum(simd.load(batch, row * dim + d, LANES), clip_limits[row])
                total = total + (value if use_sqrt else value * value)
            norm = simd.reduce_sum(total) if use_sqrt else np.sqrt(simd.reduce_sum(total))
            scales[row] = np.float32(1) / (EPSILON if norm < EPSILON else norm)

        # Normalize, and store the result in the output or in the input buffer of the projection.
        for row in range(batch_size):
            clip_limit = clip_limits[row]
            scale = scales[row]
            for d in range(0, dim, LANES):
                value = simd.minimum(simd.load(batch, row * dim + d, LANES), clip_limit) * scale
                value = simd.sqrt(value) if use_sqrt else value
                if d < output_dim:
                    simd.prefetch(descriptors, (start + row + BATCH_PATCHES) * output_dim + d)
                if projection_batch is None:
                    simd.store(descriptors, (start + row) * dim + d, value)
                elif quantized is None:
                    simd.store(batch, row * dim + d, value)
                if quantized is not None:
                    simd.store(quantized, row * dim + d, simd.round_to_int16(value * QUANTIZED_NORM))
        if projection_batch is not None:
            pca_projection.project_batch(projection_batch, batch_size, descriptors, start)


def compute_root_moments(cells: np.ndarray, variance_offset: float) -> np.ndarray:
    """Return (N, 6): the signed square roots of each cell's three color means and three standard deviations.

    Each row of `cells` holds three means and three mean squares. `variance_offset` is added to the variances.
    """
    roots = np.empty(cells.shape, np.float32)
    _write_root_moments(cells.reshape(-1), np.float32(variance_offset), roots.reshape(-1))
    return roots


@kernel
def _write_root_moments(moments: np.ndarray, variance_offset: np.float32, roots: np.ndarray) -> None:
    """Write the result of `compute_root_moments` to `roots`. `moments` and `roots` are flat, with 6 values per cell."""
    for cell in range(len(moments) // 6):
        for color in range(3):
            mean = moments[6 * cell + color]
            mean_square = moments[6 * cell + color + 3]
            roots[6 * cell + color] = np.copysign(np.sqrt(abs(mean)), mean)
            roots[6 * cell + color + 3] = np.sqrt(np.sqrt(abs(mean_square - mean * mean + variance_offset)))


def permute_rows_where_negative(
    vectors: np.ndarray, direction: np.ndarray, permutation: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Replace each row v of the (T, D) `vectors` by v[permutation] in place if v·direction < 0.

    Returns
    -------
    `vectors`, and the (T,) boolean mask of the permuted rows.
    """
    is_negative = np.empty(len(vectors), np.bool_)
    row_buffer = np.empty(len(permutation), np.float32)
    unsigned_permutation = permutation.astype(np.uint32)  # unsigned indices need no check for negative values
    _permute_negative_rows(vectors, direction, unsigned_permutation, row_buffer, is_negative)
    return vectors, is_negative


@kernel
def _permute_negative_rows(
    vectors: np.ndarray, direction: np.ndarray, permutation: np.ndarray, row_buffer: np.ndarray, is_negative: np.ndarray
) -> None:
    """Set is_negative = vectors·direction < 0, and apply `permutation` to those rows. `row_buffer` is (D,) scratch."""
    for row in range(len(vectors)):
        dot_product = np.float32(0)
        for d in range(len(direction)):
            row_buffer[d] = vectors[row, d]
            dot_product += vectors[row, d] * direction[d]
        is_negative[row] = dot_product < 0
        if is_negative[row]:
            for d in range(len(permutation)):
                vectors[row, d] = row_buffer[permutation[d]]
