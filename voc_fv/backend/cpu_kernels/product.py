"""The matrix product that scores a batch of 64 rows against a list of components, in floating point or in int16.

Each SIMD lane holds one row, so the scores have shape (components, 64). The int16 product is up to twice as fast.

For int16, every row of both operands is scaled to an L2 norm of 32767 and rounded. By the Cauchy–Schwarz inequality no
sum overflows, and the error of an entry has a standard deviation of 1.2e-5 times the product of the two rows' norms.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from llvmlite.binding import get_host_cpu_features, get_host_cpu_name

from voc_fv.backend.cpu_kernels import simd
from voc_fv.backend.cpu_kernels.jit import allocate_aligned_zeros, kernel, kernel_subroutine, round_up

BATCH_ROWS = 64  # a subset of a batch fits in the bits of one uint64
LANES = 32  # floats in a SIMD vector that runs along a row
QUANTIZED_NORM = 32767  # the L2 norm of a quantized row: the largest int16
# The inner loop scores GROUP_SIZE components against PANEL_BYTES of rows. Its accumulators use 3/4 of the registers.
GROUP_SIZE = 6
PANEL_BYTES = 256 if simd.HAS_AVX512 else 64


@cache
def is_int16_fast() -> bool:
    """Return whether the int16 product is faster than the float32 product on this CPU.

    VNNI multiplies and adds in one instruction. Zen 3 needs two, but executes them in parallel in separate units.
    """
    cpu_features = get_host_cpu_features()
    has_vnni = any(cpu_features.get(name) for name in ("avx512vnni", "avxvnni"))
    return has_vnni or get_host_cpu_name() == "znver3"


class PackedWeights(NamedTuple):
    """The slopes and offsets of K components, in the layout that `compute_scores` reads."""

    values: np.ndarray  # (K, L) floats, or (K, L / 2) int32 that each hold two int16
    scales: np.ndarray  # (K,) slopes[k] ≈ values[k]·scales[k]
    offsets: np.ndarray  # (K,)


def pack_weights(slopes: np.ndarray, offsets: np.ndarray, column_scales: np.ndarray | None) -> PackedWeights:
    """Convert `slopes` and `offsets` to the layout that `compute_scores` reads.

    Parameters
    ----------
    slopes : (K, L) floats. For quantization, pass the result of `pad_rows`.
    offsets : (K,) constant terms of the scores.
    column_scales : (L,) typical magnitude of each feature. If provided, slopes·column_scales is quantized to int16,
        and the rows must be divided by it. If None, `slopes` is used unchanged.
    """
    values = slopes
    scales = np.ones(len(slopes), slopes.dtype)
    if column_scales is not None:
        quantized = np.empty(slopes.shape, np.int16)
        quantize_rows(slopes, pad_rows(column_scales), quantized, scales)
        pair_count = (len(column_scales) + 1) // 2
        values = np.ascontiguousarray(quantized.view(np.int32)[:, :pair_count])
    return PackedWeights(values, scales, offsets.astype(slopes.dtype))


def pad_rows(values: np.ndarray) -> np.ndarray:
    """Return `values` (one row or a matrix) as an aligned float32 matrix, with rows zero-padded to whole `LANES`."""
    width = values.shape[-1]
    result = allocate_aligned_zeros(values.size // width, round_up(width, LANES), np.float32)
    result[:, :width] = values
    return result


@kernel
def quantize_rows(rows: np.ndarray, column_scales: np.ndarray, quantized: np.ndarray, row_scales: np.ndarray) -> None:
    """Quantize `rows` to int16, so that rows[t]·column_scales ≈ quantized[t]·row_scales[t].

    Parameters
    ----------
    rows : (T, at least L) float32.
    column_scales : L multipliers, where L is a multiple of `LANES` (see `pad_rows`).
    quantized : (T, at least L) int16 output. Each row has an L2 norm of `QUANTIZED_NORM`.
    row_scales : (T,) output.
    """
    for row in range(len(rows)):
        squares = simd.zeros(column_scales, LANES)
        for column in range(0, column_scales.size, LANES):
            value = simd.load(rows, row * rows.shape[1] + column, LANES) * simd.load(column_scales, column, LANES)
            squares = value * value + squares
        row_scales[row] = np.sqrt(simd.reduce_sum(squares) + np.float32(1e-30)) / np.float32(QUANTIZED_NORM)
    for row in range(len(rows)):
        inverse_scale = np.float32(1) / row_scales[row]
        for column in range(0, column_scales.size, LANES):
            value = simd.load(rows, row * rows.shape[1] + column, LANES) * simd.load(column_scales, column, LANES)
            simd.store(quantized, row * quantized.shape[1] + column, simd.round_to_int16(value * inverse_scale))


@kernel_subroutine
def compute_scores(
    weights: PackedWeights,
    components: np.ndarray,
    component_count: int,
    rows: np.ndarray,
    row_scales: np.ndarray,
    transposed_rows: np.ndarray,
    scores: np.ndarray,
    max_scores: np.ndarray,
) -> None:
    """Set scores[k] = slopes[k]·rowsᵀ + offsets[k] for each k in components[:component_count].

    Parameters
    ----------
    weights : The slopes and offsets of all K components.
    components : Component indices. The `GROUP_SIZE` − 1 entries after the first `component_count` are overwritten.
    component_count : Number of components to score.
    rows : (64, at least W) in the dtype of `weights.values`, whose width rounded up to a multiple of 8 is W.
    row_scales : (64,) multiplier of each row: its quantization scale, or 1.
    transposed_rows : (W, 64) scratch array.
    scores : (K, 64) output.
    max_scores : (64,) output: each row's maximum over the scored components.
    """
    values, weight_scales, offsets = weights
    for row in range(0, BATCH_ROWS, 8):
        for column in range(0, len(transposed_rows), 8):
            simd.transpose_8x8(rows, row, column, transposed_rows)
    simd.store(max_scores, 0, simd.zeros(max_scores, BATCH_ROWS) - np.inf)
    # Pad the last group by repeating the last component.
    for padding_index in range(component_count, component_count + GROUP_SIZE - 1):
        components[padding_index] = components[component_count - 1]

    panel_rows = simd.get_lane_count(transposed_rows, PANEL_BYTES)
    for i in range(0, component_count, GROUP_SIZE):
        k0, k1, k2 = components[i], components[i + 1], components[i + 2]
        k3, k4, k5 = components[i + 3], components[i + 4], components[i + 5]
        for row in range(0, BATCH_ROWS, panel_rows):
            sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = simd.zeros(transposed_rows, panel_rows)
            for column in range(values.shape[1]):
                panel = simd.load(transposed_rows, column * BATCH_ROWS + row, panel_rows)
                sum0 = simd.multiply_accumulate(sum0, panel, values[k0, column])
                sum1 = simd.multiply_accumulate(sum1, panel, values[k1, column])
                sum2 = simd.multiply_accumulate(sum2, panel, values[k2, column])
                sum3 = simd.multiply_accumulate(sum3, panel, values[k3, column])
                sum4 = simd.multiply_accumulate(sum4, panel, values[k4, column])
                sum5 = simd.multiply_accumulate(sum5, panel, values[k5, column])
            panel_scales = simd.load(row_scales, row, panel_rows)
            panel_max = simd.load(max_scores, row, panel_rows)
            for k, sums in ((k0, sum0), (k1, sum1), (k2, sum2), (k3, sum3), (k4, sum4), (k5, sum5)):
                score = simd.convert_to_float(sums) * panel_scales * weight_scales[k] + offsets[k]
                simd.store(scores, k * BATCH_ROWS + row, score)
                panel_max = simd.maximum(score, panel_max)
            simd.store(max_scores, row, panel_max)
