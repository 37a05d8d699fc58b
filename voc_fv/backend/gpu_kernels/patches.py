"""Kernels for dense descriptors: a separable filter without copies, and a fused gather, normalize and project."""

import numpy as np
import triton
import triton.language as tl

from voc_fv.backend import array_kernels
from voc_fv.backend.device import Array
from voc_fv.backend.gpu_kernels.launching import Launcher
from voc_fv.backend.projection import Projection

NORM_EPSILON = tl.constexpr(array_kernels.NORM_EPSILON)
FILTER_VALUES_PER_PROGRAM = 1024
PATCHES_PER_PROGRAM = 64
ENTRIES_PER_LOAD = 16  # descriptor entries per patch that a program loads at once
MAX_OUTPUTS_PER_PROGRAM = 128  # projected dimensions


def launch_separable_filter(
    launcher: Launcher, planes: Array, taps: np.ndarray, anchor: int, row_indices: np.ndarray
) -> Array:
    """Compute `array_kernels.apply_separable_filter` on `launcher`, with one vertical and one horizontal launch."""
    height, width, plane_count = planes.shape
    line_length = width * plane_count
    device_taps = launcher.array_module.asarray(taps, np.float32)
    device_row_indices = launcher.array_module.asarray(row_indices, np.int32)
    vertically_filtered = launcher.allocate_array((len(row_indices), width, plane_count))
    filtered = launcher.allocate_array((len(row_indices), width, plane_count))
    grid = (len(row_indices), triton.cdiv(line_length, FILTER_VALUES_PER_PROGRAM))
    sizes = (len(taps), anchor, height, line_length, plane_count, FILTER_VALUES_PER_PROGRAM)
    launcher.launch_kernel(
        filter_lines, grid, launcher.as_contiguous(planes), device_taps, device_row_indices, vertically_filtered, *sizes
    )
    launcher.launch_kernel(filter_lines, grid, vertically_filtered, device_taps, None, filtered, *sizes)
    return filtered


@triton.jit(do_not_specialize=["tap_count", "anchor", "height", "line_length", "plane_count"])
def filter_lines(
    input_ptr, taps_ptr, row_indices_ptr, output_ptr, tap_count, anchor, height, line_length, plane_count,
    BLOCK_SIZE: tl.constexpr,
):  # fmt: skip
    """Filter the image `input_ptr` vertically at the rows `row_indices_ptr`, or horizontally if that is None.

    output[i] = Σ_j taps[j]·input[i + j − anchor], with replicated borders. A line is one image row of `line_length`
    values, with the `plane_count` planes interleaved. Each program writes `BLOCK_SIZE` values of one line.
    """
    row = tl.program_id(0).to(tl.int64)
    indices = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    if row_indices_ptr is None:
        base_offsets = row * line_length + indices % plane_count
        position = indices // plane_count
        last_position = line_length // plane_count - 1
        stride = plane_count
    else:
        base_offsets = indices
        position = tl.load(row_indices_ptr + row).to(tl.int64)
        last_position = height - 1
        stride = line_length
    accumulator = tl.zeros([BLOCK_SIZE], tl.float32)
    for tap_index in range(0, tap_count):
        clamped_position = tl.minimum(tl.maximum(position + tap_index - anchor, 0), last_position)
        values = tl.load(input_ptr + base_offsets + clamped_position * stride, indices < line_length, 0.0)
        accumulator = tl.fma(values, tl.load(taps_ptr + tap_index), accumulator)
    tl.store(output_ptr + row * line_length + indices, accumulator, indices < line_length)


def launch_patch_histograms(
    launcher: Launcher,
    cells: Array,
    corners: Array,
    offsets: Array,
    weights: Array,
    clip: float,
    root: bool,
    projection: Projection | None = None,
) -> tuple[Array, Array]:
    """Compute `array_kernels.compute_patch_histograms` on `launcher`, and apply `projection` in the same launch if
    given.
    """
    patch_count = corners.shape[0]
    descriptor_dim = weights.shape[0]
    mean, axes = (projection.mean, projection.axes) if projection else (None, None)
    output_dim = descriptor_dim if axes is None else axes.shape[1]
    outputs_per_program = min(max(triton.next_power_of_2(output_dim), 16), MAX_OUTPUTS_PER_PROGRAM)
    output_block_count = triton.cdiv(output_dim, outputs_per_program) if projection else 1
    vectors = launcher.allocate_array((patch_count, output_dim))
    totals = launcher.allocate_array(patch_count)
    launcher.launch_kernel(
        compute_patch_descriptors, (triton.cdiv(patch_count, PATCHES_PER_PROGRAM), output_block_count),
        launcher.as_contiguous(cells), corners, offsets, weights, mean, axes, vectors, totals, float(clip), patch_count,
        cells.shape[1], descriptor_dim, root, output_dim, PATCHES_PER_PROGRAM, ENTRIES_PER_LOAD, outputs_per_program,
        num_warps=4, num_stages=1,
    )  # fmt: skip
    return vectors, totals


@triton.jit(do_not_specialize=["patch_count"])
def compute_patch_descriptors(
    cells_ptr, corners_ptr, offsets_ptr, weights_ptr, mean_ptr, axes_ptr, vectors_ptr, totals_ptr, clip, patch_count,
    BIN_COUNT: tl.constexpr, DIM: tl.constexpr, ROOT: tl.constexpr, OUTPUT_DIM: tl.constexpr,
    BLOCK_PATCHES: tl.constexpr, BLOCK_ENTRIES: tl.constexpr, BLOCK_OUTPUTS: tl.constexpr,
):  # fmt: skip
    """The kernel of `launch_patch_histograms`. It writes `vectors_ptr` (patch_count, OUTPUT_DIM) and `totals_ptr`.

    A descriptor has `DIM` entries, `BIN_COUNT` per cell. `mean_ptr` and `axes_ptr` are None without a projection. Each
    patch is read three times, from the cache: for its norm, for its norm after clipping, and for the output.
    """
    patches = tl.program_id(0).to(tl.int64) * BLOCK_PATCHES + tl.arange(0, BLOCK_PATCHES)
    patch_mask = patches < patch_count
    patch_ptrs = cells_ptr + tl.load(corners_ptr + tl.minimum(patches, patch_count - 1))[:, None] * BIN_COUNT

    sums = tl.zeros([BLOCK_PATCHES, BLOCK_ENTRIES], tl.float32)
    sums_of_squares = tl.zeros([BLOCK_PATCHES, BLOCK_ENTRIES], tl.float32)
    for entry_start in range(0, DIM, BLOCK_ENTRIES):
        entries = entry_start + tl.arange(0, BLOCK_ENTRIES)
        values = _gather_entries(patch_ptrs, offsets_ptr, weights_ptr, entries, BIN_COUNT, DIM)
        sums += values
        sums_of_squares += values * values
    max_value = clip * tl.sqrt(tl.sum(sums_of_squares, 1))[:, None]
    if tl.program_id(1) == 0:
        tl.store(totals_ptr + patches, tl.sum(sums, 1), patch_mask)

    sums = tl.zeros([BLOCK_PATCHES, BLOCK_ENTRIES], tl.float32)
    for entry_start in range(0, DIM, BLOCK_ENTRIES):
        entries = entry_start + tl.arange(0, BLOCK_ENTRIES)
        values = tl.minimum(_gather_entries(patch_ptrs, offsets_ptr, weights_ptr, entries, BIN_COUNT, DIM), max_value)
        sums += values if ROOT else values * values
    clipped_total = tl.sum(sums, 1)[:, None]  # the L1 norm if ROOT, otherwise the squared L2 norm
    inverse_norm = 1 / ((clipped_total if ROOT else tl.sqrt(clipped_total)) + NORM_EPSILON)

    outputs = tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    projected = tl.zeros([BLOCK_PATCHES, BLOCK_OUTPUTS], tl.float32)
    for entry_start in range(0, DIM, BLOCK_ENTRIES):
        entries = entry_start + tl.arange(0, BLOCK_ENTRIES)
        values = _gather_entries(patch_ptrs, offsets_ptr, weights_ptr, entries, BIN_COUNT, DIM)
        values = tl.minimum(values, max_value) * inverse_norm
        if ROOT:
            values = tl.sqrt(values)
        if axes_ptr is None:
            entry_ptrs = vectors_ptr + patches[:, None] * DIM + entries[None, :]
            tl.store(entry_ptrs, values, patch_mask[:, None] & (entries < DIM))
        else:
            values -= tl.load(mean_ptr + entries, entries < DIM, 0.0)[None, :]
            axes_mask = (entries < DIM)[:, None] & (outputs < OUTPUT_DIM)[None, :]
            axes = tl.load(axes_ptr + entries[:, None] * OUTPUT_DIM + outputs[None, :], axes_mask, 0.0)
            projected = tl.dot(values, axes, projected, input_precision="tf32x3")  # three products of split operands
    if axes_ptr is not None:
        output_ptrs = vectors_ptr + patches[:, None] * OUTPUT_DIM + outputs[None, :]
        tl.store(output_ptrs, projected, patch_mask[:, None] & (outputs < OUTPUT_DIM))


@triton.jit
def _gather_entries(patch_ptrs, offsets_ptr, weights_ptr, entries, BIN_COUNT: tl.constexpr, DIM: tl.constexpr):
    """Return the weighted descriptor `entries` of the patches whose first cells are at `patch_ptrs`.

    Entries at index `DIM` or above are zero.
    """
    entry_mask = entries < DIM
    entry_offsets = tl.load(offsets_ptr + entries // BIN_COUNT, entry_mask, 0) * BIN_COUNT + entries % BIN_COUNT
    return tl.load(patch_ptrs + entry_offsets[None, :]) * tl.load(weights_ptr + entries, entry_mask, 0.0)[None, :]
