"""The PCA projection, applied to a small batch of descriptors while they are in the L1 cache.

A descriptor has an L2 norm of at most 1, so it can be quantized to int16 with a fixed scale, as the rows in `product`
are. The error of each result is then about 1e-5 times the norm of its axis.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from voc_fv.backend.cpu_kernels import product, simd
from voc_fv.backend.cpu_kernels.jit import allocate_aligned, allocate_aligned_zeros, kernel_subroutine
from voc_fv.backend.projection import Projection

# The inner loop keeps GROUP_SIZE rows of PANEL_WIDTH results in registers.
GROUP_SIZE = 6
PANEL_WIDTH = 32 if simd.HAS_AVX512 else 16


class PackedAxes(NamedTuple):
    """Projection axes, zero-padded to P panels of `PANEL_WIDTH` axes. result = rows·panels·scales + offsets."""

    panels: np.ndarray  # (P, D, PANEL_WIDTH) floats, or (P, D / 2, PANEL_WIDTH) int32 that each hold two int16
    scales: np.ndarray  # (P·PANEL_WIDTH,)
    offsets: np.ndarray  # (P·PANEL_WIDTH,)


class ProjectionBatch(NamedTuple):
    """The axes and buffers for projecting B rows, where B is a multiple of `GROUP_SIZE`."""

    axes: PackedAxes
    operands: np.ndarray  # (B, D) floats, or (B, D / 2) int32 that each hold two int16
    results: np.ndarray  # (B, P·PANEL_WIDTH) scratch


def create_batch(
    projection: Projection, descriptors: np.ndarray, row_count: int
) -> tuple[ProjectionBatch, np.ndarray | None]:
    """Allocate the buffers for applying `projection` to the first `row_count` rows of the buffer `descriptors`.

    Returns
    -------
    The batch, and None if it reads `descriptors` directly. If the projection runs in int16, the second item is
    instead the (row_count, D) int16 array to which the caller must write the quantized descriptors.
    """
    use_int16 = projection.allow_int16 and product.is_int16_fast()
    axes = _get_packed_axes(projection, use_int16)
    results = allocate_aligned(row_count, len(axes.offsets), np.float32)
    if not use_int16:
        return ProjectionBatch(axes, descriptors, results), None
    operands = allocate_aligned_zeros(row_count, axes.panels.shape[1], np.int32)
    return ProjectionBatch(axes, operands, results), operands.view(np.int16)


@lru_cache(maxsize=16)
def _get_packed_axes(projection: Projection, use_int16: bool) -> PackedAxes:
    """Return the cached result of `pack_axes` for `projection`."""
    return pack_axes(projection.axes.T, projection.mean, use_int16)


def pack_axes(directions: np.ndarray, mean: np.ndarray, use_int16: bool) -> PackedAxes:
    """Pack the (N, D) `directions` and (D,) `mean`, so that `project_batch` computes (rows − mean)·directionsᵀ.

    With `use_int16` the directions are quantized, and the rows must be multiplied by `product.QUANTIZED_NORM`.
    """
    axes = np.pad(directions.astype(np.float64), ((0, -len(directions) % PANEL_WIDTH), (0, 0)))
    if use_int16:
        step_sizes = np.linalg.norm(axes, axis=1, keepdims=True).clip(1e-30) / product.QUANTIZED_NORM
        quantized = np.rint(axes / step_sizes).astype(np.int16, order="C")
        axes = quantized * step_sizes
        values = quantized.view(np.int32)
        scales = step_sizes[:, 0] / product.QUANTIZED_NORM
    else:
        values = axes.astype(np.float32, order="C")
        scales = np.ones(len(axes))
    panel_count = len(values) // PANEL_WIDTH
    panels = allocate_aligned(values.shape[0], values.shape[1], values.dtype).reshape(panel_count, -1, PANEL_WIDTH)
    panels[:] = values.reshape(panel_count, PANEL_WIDTH, -1).transpose(0, 2, 1)
    return PackedAxes(panels, scales.astype(np.float32), (-axes @ mean).astype(np.float32))


@kernel_subroutine
def project_batch(batch: ProjectionBatch, row_count: int, out: np.ndarray, first_row: int) -> None:
    """Project batch.operands[:row_count], and write the results to out[first_row : first_row + row_count]."""
    (panels, scales, offsets), rows, results = batch
    input_width = panels.shape[1]
    output_width = out.shape[1]
    for panel in range(len(panels)):
        panel_scales = simd.load(scales, panel * PANEL_WIDTH, PANEL_WIDTH)
        panel_offsets = simd.load(offsets, panel * PANEL_WIDTH, PANEL_WIDTH)
        for row in range(0, row_count, GROUP_SIZE):
            sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = simd.zeros(panels, PANEL_WIDTH)
            for d in range(input_width):
                weights = simd.load(panels, (panel * input_width + d) * PANEL_WIDTH, PANEL_WIDTH)
                sum0 = simd.multiply_accumulate(sum0, weights, rows[np.uint64(row), d])
                sum1 = simd.multiply_accumulate(sum1, weights, rows[np.uint64(row + 1), d])
                sum2 = simd.multiply_accumulate(sum2, weights, rows[np.uint64(row + 2), d])
                sum3 = simd.multiply_accumulate(sum3, weights, rows[np.uint64(row + 3), d])
                sum4 = simd.multiply_accumulate(sum4, weights, rows[np.uint64(row + 4), d])
                sum5 = simd.multiply_accumulate(sum5, weights, rows[np.uint64(row + 5), d])
            result_index = row * len(offsets) + panel * PANEL_WIDTH
            for sums in (sum0, sum1, sum2, sum3, sum4, sum5):
                simd.store(results, result_index, simd.convert_to_float(sums) * panel_scales + panel_offsets)
                result_index += len(offsets)
    for row in range(row_count):
        for d in range(output_width):
            out[np.uint64(first_row + row), d] = results[row, d]
