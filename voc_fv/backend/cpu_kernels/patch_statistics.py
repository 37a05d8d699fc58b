"""CPU-only kernels on per-patch posteriors: patch scores for evidence maps, and the Fisher vectors of windows.

Shapes use T patches, K components, L entries per component (padded to `LANES`), N windows, R regions per window and
C classes. A window's vector has K·R·L entries, in that order.
"""

from typing import NamedTuple

import numpy as np

from voc_fv.backend.assignments import Assignments
from voc_fv.backend.cpu_kernels import simd
from voc_fv.backend.cpu_kernels.jit import allocate_aligned_zeros, kernel, kernel_subroutine, round_up

LANES = 16  # rows are padded to a multiple of this, and so are the window weights in a model file
CLASS_LANES = 32  # number of classes that are scored together
MIN_REGION_MASS = 0.5  # in patches: a component with less mass in a region is treated as absent from it


@kernel
def add_patch_scores(
    assignments: Assignments, features: np.ndarray, slopes: np.ndarray, offsets: np.ndarray, patch_scores: np.ndarray
) -> None:
    """Compute patch_scores[t] += Σ_k γ_tk·(features[t]·slopes[k] + offsets[k]), for the γ_tk in `assignments`.

    The rows of `features` (T, L) and `slopes` (K, L) must be padded to a multiple of `LANES`.
    """
    width = features.shape[1]
    for i in range(len(assignments.rows)):
        t = assignments.rows[i]
        k = assignments.components[i]
        products = simd.zeros(features, LANES)
        for d in range(0, width, LANES):
            products = simd.load(features, t * width + d, LANES) * simd.load(slopes, k * width + d, LANES) + products
        patch_scores[t] += assignments.posteriors[i] * (simd.reduce_sum(products) + offsets[k])


def get_padded_width(width: int) -> int:
    """Return `width` rounded up to a multiple of `LANES`."""
    return round_up(width, LANES)


def pad_to_lane_multiple(rows: np.ndarray) -> np.ndarray:
    """Return the matrix `rows` as contiguous float32, with each row zero-padded to a multiple of `LANES`."""
    padding = get_padded_width(rows.shape[1]) - rows.shape[1]
    if padding:
        rows = np.pad(rows, ((0, 0), (0, padding)))
    return np.ascontiguousarray(rows, np.float32)


class CellVectors(NamedTuple):
    """The unnormalized Fisher vectors of the cells of a square grid, with one entry per nonzero (component, cell)."""

    grid_size: int  # cells per side
    component_starts: np.ndarray  # (K + 1,) component k has the entries from component_starts[k] to that of k + 1
    cell_indices: np.ndarray  # (E,) row·grid_size + column, ascending within a component
    mass: np.ndarray  # (E,) float32 sum of the posteriors
    values: np.ndarray  # (E, L) float32 gradients with respect to the mean and the deviation, padded


def compute_cell_vectors(
    assignments: Assignments, descriptors: np.ndarray, patch_cells: np.ndarray, grid_size: int, terms: np.ndarray
) -> CellVectors:
    """Sum the Fisher gradients of the patches in each cell of a square grid.

    Parameters
    ----------
    assignments : The nonzero posteriors of the patches.
    descriptors : (T, D) descriptors of the patches.
    patch_cells : (T, 2) grid row and column of each patch.
    grid_size : Number of cells per side.
    terms : (K, 4, D) μ, σ², and the factors of x − μ and of (x − μ)² − σ², as in `BoundFisher.stacked_parameters`.
    """
    rows, components, posteriors = assignments
    cell_count = grid_size**2
    key_count = len(terms) * cell_count
    patch_cell_indices = patch_cells[:, 0] * grid_size + patch_cells[:, 1]
    keys = components.astype(np.intp) * cell_count + patch_cell_indices.take(rows)
    mass = np.bincount(keys, posteriors, key_count).astype(np.float32)
    unique_keys = np.flatnonzero(np.bincount(keys))
    entry_by_key = np.empty(key_count, np.intp)
    entry_by_key[unique_keys] = np.arange(len(unique_keys))
    values = allocate_aligned_zeros(len(unique_keys), get_padded_width(2 * descriptors.shape[1]), np.float32)
    _accumulate_gradients(assignments, entry_by_key.take(keys), descriptors, terms, values)
    component_starts = np.searchsorted(unique_keys, np.arange(0, key_count + 1, cell_count))
    return CellVectors(grid_size, component_starts, unique_keys % cell_count, mass[unique_keys], values)


@kernel
def _accumulate_gradients(
    assignments: Assignments, entry_indices: np.ndarray, descriptors: np.ndarray, terms: np.ndarray, values: np.ndarray
) -> None:
    """Add the mean and deviation gradients of assignment i to values[entry_indices[i]]. See `compute_cell_vectors`."""
    dim = descriptors.shape[1]
    for i in range(len(entry_indices)):
        t = assignments.rows[i]
        k = assignments.components[i]
        entry = np.uint64(entry_indices[i])
        posterior = assignments.posteriors[i]
        for d in range(dim):
            values[entry, d] += posterior * (descriptors[t, d] - terms[k, 0, d]) * terms[k, 2, d]
        for d in range(dim):
            deviation = descriptors[t, d] - terms[k, 0, d]
            values[entry, np.uint64(dim + d)] += posterior * (deviation * deviation - terms[k, 1, d]) * terms[k, 3, d]


def write_window_vectors(
    cells: CellVectors, rectangles: np.ndarray, norm: float, out: np.ndarray, first_column: int
) -> None:
    """Write the normalized Fisher vector of each window to K·R·L columns of `out`.

    Each component's sum over a region gets a signed square root and is L2-normalized. The whole vector is then scaled.

    Parameters
    ----------
    cells : The Fisher vectors of the grid cells.
    rectangles : (N, R, 4) top, left, bottom and right of each region of each window, in cells.
    norm : L2 norm of each window's vector.
    out : (N, at least first_column + K·R·L) float32.
    first_column : The first column of `out` to write.
    """
    component_count = len(cells.component_starts) - 1
    column_count = component_count * rectangles.shape[1] * cells.values.shape[1]
    columns = out[:, first_column : first_column + column_count]
    columns[:] = 0
    block_counts = np.zeros(len(rectangles), np.float32)
    corner_indices = _compute_corner_indices(cells, rectangles)
    integral_mass, integral_sums = _allocate_integral_images(cells)
    _write_window_blocks(cells, corner_indices, integral_mass, integral_sums, out, first_column, block_counts)
    columns *= norm / np.sqrt(block_counts.clip(1))[:, None]


def compute_window_scores(
    cells: CellVectors, rectangles: np.ndarray, weights: np.ndarray, first_column: int
) -> np.ndarray:
    """Return the (N, C) dot products of the windows' unit-norm vectors with `weights`, without storing the vectors.

    Parameters
    ----------
    cells : The Fisher vectors of the grid cells.
    rectangles : (N, R, 4) top, left, bottom and right of each region of each window, in cells.
    weights : (C, at least first_column + K·R·L) classifier weights.
    first_column : The first column of `weights` to use.
    """
    padded_class_count = round_up(len(weights), CLASS_LANES)
    block_width = cells.values.shape[1]
    scores = allocate_aligned_zeros(len(rectangles), padded_class_count, np.float32)
    block_weights = allocate_aligned_zeros(block_width, padded_class_count, np.float32)
    block = allocate_aligned_zeros(1, block_width, np.float32)[0]
    block_counts = np.zeros(len(rectangles), np.float32)
    corner_indices = _compute_corner_indices(cells, rectangles)
    integral_mass, integral_sums = _allocate_integral_images(cells)
    _accumulate_window_scores(
        cells,
        corner_indices,
        integral_mass,
        integral_sums,
        weights,
        first_column,
        block_weights,
        block,
        scores,
        block_counts,
    )
    return scores[:, : len(weights)] / np.sqrt(block_counts.clip(1))[:, None]


def _compute_corner_indices(cells: CellVectors, rectangles: np.ndarray) -> np.ndarray:
    """Return the corners of the (N, R, 4) `rectangles` as (R, N, 4) flat indices into an integral image of `cells`.

    Their order is top left, top right, bottom left, bottom right.
    """
    indices = rectangles[..., [0, 0, 2, 2]] * (cells.grid_size + 1) + rectangles[..., [1, 3, 1, 3]]
    return np.ascontiguousarray(indices.swapaxes(0, 1), np.uint32)


def _allocate_integral_images(cells: CellVectors) -> tuple[np.ndarray, np.ndarray]:
    """Return zero-filled integral images for the mass (G,) and the values (G, L) of `cells`; G = (grid_size + 1)²."""
    corner_count = (cells.grid_size + 1) ** 2
    return np.zeros(corner_count, np.float32), allocate_aligned_zeros(corner_count, cells.values.shape[1], np.float32)


@kernel
def _write_window_blocks(
    cells: CellVectors,
    corner_indices: np.ndarray,
    integral_mass: np.ndarray,
    integral_sums: np.ndarray,
    out: np.ndarray,
    first_column: int,
    block_counts: np.ndarray,
) -> None:
    """Write each window's unit-norm block of L entries per (component, region) to out[window, first_column:].

    Blocks of absent components are skipped, and the others are counted in `block_counts` (N,). `corner_indices` is from
    `_compute_corner_indices`. `integral_mass` and `integral_sums` are scratch arrays.
    """
    region_count, window_count, _ = corner_indices.shape
    block_width = integral_sums.shape[1]
    for k in range(len(cells.component_starts) - 1 if window_count else 0):
        _write_integral_images(cells, k, integral_mass, integral_sums)
        for region in range(region_count):
            for window in range(window_count):
                start = window * out.shape[1] + first_column + (k * region_count + region) * block_width
                scale = _write_signed_sqrt(integral_mass, integral_sums, corner_indices, region, window, out, start)
                if scale:
                    block_counts[window] += 1
                    for d in range(start, start + block_width, LANES):
                        simd.store(out, d, simd.load(out, d, LANES) * scale)


@kernel
def _accumulate_window_scores(
    cells: CellVectors,
    corner_indices: np.ndarray,
    integral_mass: np.ndarray,
    integral_sums: np.ndarray,
    weights: np.ndarray,
    first_column: int,
    block_weights: np.ndarray,
    block: np.ndarray,
    scores: np.ndarray,
    block_counts: np.ndarray,
) -> None:
    """Add to `scores` the product of `weights` with each window's unit-norm block per (component, region).

    Parameters
    ----------
    cells : The Fisher vectors of the grid cells.
    corner_indices : (R, N, 4) from `_compute_corner_indices`.
    integral_mass : Scratch array from `_allocate_integral_images`.
    integral_sums : Scratch array from `_allocate_integral_images`.
    weights : (C, at least first_column + K·R·L) classifier weights.
    first_column : The first column of `weights` to use.
    block_weights : (L, padded C) scratch array for the transposed weights of one block.
    block : (L,) scratch array.
    scores : (N, padded C) accumulator.
    block_counts : (N,) counts the blocks of each window whose component is present.
    """
    region_count, window_count, _ = corner_indices.shape
    block_width, padded_class_count = block_weights.shape
    for k in range(len(cells.component_starts) - 1):
        if cells.component_starts[k] == cells.component_starts[k + 1]:
            continue
        _write_integral_images(cells, k, integral_mass, integral_sums)
        for region in range(region_count):
            start = np.uint64(first_column + (k * region_count + region) * block_width)
            for class_index in range(len(weights)):
                for d in range(block_width):
                    block_weights[d, class_index] = weights[class_index, start + np.uint64(d)]
            for window in range(window_count):
                scale = _write_signed_sqrt(integral_mass, integral_sums, corner_indices, region, window, block, 0)
                if scale:
                    block_counts[window] += 1
                    for first_class in range(0, padded_class_count, CLASS_LANES):
                        score_index = window * padded_class_count + first_class
                        _add_block_scores(block, scale, block_weights, first_class, scores, score_index)


@kernel_subroutine
def _write_integral_images(cells: CellVectors, k: int, integral_mass: np.ndarray, integral_sums: np.ndarray) -> None:
    """Write the integral images of component `k` of `cells` (van de Sande et al. 2014).

    At each grid corner, `integral_mass` and `integral_sums` get the totals of the cells above and to the left of it.
    Their first row and column must be zero.
    """
    grid_size = cells.grid_size
    width = integral_sums.shape[1]
    entry = cells.component_starts[k]
    for y in range(grid_size):
        for x in range(grid_size):
            corner = np.uint64((y + 1) * (grid_size + 1) + x + 1)
            left = corner - np.uint64(1)
            above = corner - np.uint64(grid_size + 1)
            above_left = corner - np.uint64(grid_size + 2)
            has_entry = entry < cells.component_starts[k + 1] and cells.cell_indices[entry] == y * grid_size + x
            integral_mass[corner] = (
                integral_mass[left]
                + integral_mass[above]
                - integral_mass[above_left]
                + (cells.mass[entry] if has_entry else 0)
            )
            for d in range(0, width, LANES):
                total = _load_lanes(integral_sums, above, d) + (
                    _load_lanes(integral_sums, left, d) - _load_lanes(integral_sums, above_left, d)
                )
                if has_entry:
                    total = total + _load_lanes(cells.values, entry, d)
                simd.store(integral_sums, np.intp(corner) * width + d, total)
            entry += has_entry


@kernel_subroutine
def _load_lanes(matrix: np.ndarray, row: int, column: int) -> simd.Vector:
    """Return matrix[row, column : column + LANES] as a SIMD vector."""
    return simd.load(matrix, np.intp(row) * matrix.shape[1] + column, LANES)


@kernel_subroutine
def _write_signed_sqrt(
    integral_mass: np.ndarray,
    integral_sums: np.ndarray,
    corner_indices: np.ndarray,
    region: int,
    window: int,
    out: np.ndarray,
    out_offset: int,
) -> np.float32:
    """Write the signed square root of one component's sum over a `region` of a `window` to out.flat[out_offset:].

    The sum is read from the component's integral images at corner_indices[region, window].

    Returns
    -------
    The factor that L2-normalizes the result, or 0 if the mass is below `MIN_REGION_MASS` and nothing was written.
    """
    top_left = corner_indices[region, window, 0]
    top_right = corner_indices[region, window, 1]
    bottom_left = corner_indices[region, window, 2]
    bottom_right = corner_indices[region, window, 3]
    mass = integral_mass[bottom_right] - integral_mass[top_right] - integral_mass[bottom_left] + integral_mass[top_left]
    if mass < MIN_REGION_MASS:
        return np.float32(0)
    squares = simd.zeros(integral_sums, LANES)
    for d in range(0, integral_sums.shape[1], LANES):
        right_sum = _load_lanes(integral_sums, bottom_right, d) - _load_lanes(integral_sums, top_right, d)
        left_sum = _load_lanes(integral_sums, bottom_left, d) - _load_lanes(integral_sums, top_left, d)
        total = right_sum - left_sum
        magnitude = simd.maximum(total, simd.zeros(integral_sums, LANES) - total)
        simd.store(out, out_offset + d, simd.copysign(simd.sqrt(magnitude), total))
        squares = squares + magnitude
    return np.float32(1) / np.sqrt(simd.reduce_sum(squares) + np.float32(1e-20))


@kernel_subroutine
def _add_block_scores(
    block: np.ndarray, scale: float, weights: np.ndarray, first_class: int, scores: np.ndarray, score_index: int
) -> None:
    """Add scale·block·weights[:, first_class : first_class + CLASS_LANES] to scores.flat[score_index:].

    Four independent accumulators hide the latency of the multiply-add instruction.
    """
    stride = weights.shape[1]
    sum0 = sum1 = sum2 = sum3 = simd.zeros(weights, CLASS_LANES)
    for d in range(0, len(block), 4):
        start = d * stride + first_class
        i = np.uint64(d)
        sum0 = simd.multiply_accumulate(sum0, simd.load(weights, start, CLASS_LANES), block[i])
        sum1 = simd.multiply_accumulate(sum1, simd.load(weights, start + stride, CLASS_LANES), block[i + np.uint64(1)])
        sum2 = simd.multiply_accumulate(
            sum2, simd.load(weights, start + 2 * stride, CLASS_LANES), block[i + np.uint64(2)]
        )
        sum3 = simd.multiply_accumulate(
            sum3, simd.load(weights, start + 3 * stride, CLASS_LANES), block[i + np.uint64(3)]
        )
    previous_scores = simd.load(scores, score_index, CLASS_LANES)
    simd.store(scores, score_index, simd.multiply_accumulate(previous_scores, (sum0 + sum1) + (sum2 + sum3), scale))
