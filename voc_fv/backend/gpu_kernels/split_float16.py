"""Float32 rows as two float16 parts, whose products on tensor cores keep 22 bits (Ootomo and Yokota 2022).

    row = row_scale·(high + low)        a·b ≈ a_high·b_high + a_high·b_low + a_low·b_high

The row scale is the power of two that puts the row's largest entry just under the float16 maximum, so that nothing
overflows.
"""

from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl

from voc_fv.backend.device import Array
from voc_fv.backend.gpu_kernels.launching import Launcher

SEGMENT_WIDTH = tl.constexpr(64)  # columns in one tensor core product
TARGET_EXPONENT = tl.constexpr(14)  # a row's largest entry is scaled into [2^14, 2^15)
MIN_SCALE_EXPONENT = tl.constexpr(-60)  # gives a row of zeros a valid row scale
ROW_ALIGNMENT = 128  # a multiple of every tile's row count, so that the products need no masks
SPLIT_BLOCK_ROWS = 32  # rows per program of `split_rows`
MAX_SPLIT_BLOCK_COLUMNS = 256  # columns per load of `split_rows`


class SplitFloat16(NamedTuple):
    """A float32 matrix in split form: row i is row_scales[i]·(values[i, 0] + values[i, 1])."""

    values: Array  # (rows, 2, width) float16: the high part, then the low part. Rows and columns are zero-padded.
    row_scales: Array  # (rows,) float32; infinite for a row that is not finite


def split_to_float16(
    launcher: Launcher,
    rows: Array,
    width: int,
    column_scales: Array,
    origin: Array | None = None,
    append_squares: bool = False,
) -> SplitFloat16:
    """Compute the scaled features of `rows`, and split them into high and low float16 parts.

    Parameters
    ----------
    launcher : Runs the kernel.
    rows : (T, D) input. The output is padded to a multiple of `ROW_ALIGNMENT` rows.
    width : The number of output columns, including padding.
    column_scales : The factor for each feature, applied last: (D,), or (2D,) with `append_squares`.
    origin : (D,) subtracted from each row, unless it is None.
    append_squares : Whether the squares of the centered values follow them.
    """
    row_count, input_dim = rows.shape
    padded_row_count = triton.cdiv(row_count, ROW_ALIGNMENT) * ROW_ALIGNMENT
    values = launcher.allocate_array((padded_row_count, 2, width), np.float16)
    row_scales = launcher.allocate_array(padded_row_count)
    block_columns = min(triton.next_power_of_2(width), MAX_SPLIT_BLOCK_COLUMNS)
    launcher.launch_kernel(
        split_rows, (padded_row_count // SPLIT_BLOCK_ROWS,),
        launcher.as_contiguous(rows), origin, column_scales, values, row_scales, row_count,
        input_dim, append_squares, width, SPLIT_BLOCK_ROWS, block_columns,
        num_warps=8,
    )  # fmt: skip
    return SplitFloat16(values, row_scales)


@triton.jit(do_not_specialize=["row_count"])
def split_rows(
    input_ptr, origin_ptr, column_scales_ptr, output_ptr, row_scales_ptr, row_count,
    INPUT_DIM: tl.constexpr, APPEND_SQUARES: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    """The kernel of `split_to_float16`: each program converts `BLOCK_ROWS` rows of `input_ptr` (row_count, INPUT_DIM).

    The first pass writes their scales to `row_scales_ptr`, and the second their parts to `output_ptr` (rows, 2, WIDTH).
    """
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    row_max = tl.zeros([BLOCK_ROWS], tl.float32)
    for column_start in range(0, WIDTH, BLOCK_COLUMNS):
        columns = column_start + tl.arange(0, BLOCK_COLUMNS)
        magnitudes = tl.abs(
            _load_features(
                input_ptr, origin_ptr, column_scales_ptr, rows, row_count, columns, INPUT_DIM, APPEND_SQUARES
            )
        )
        magnitudes = tl.where(magnitudes < float("inf"), magnitudes, float("inf"))  # NaN becomes infinity
        row_max = tl.maximum(row_max, tl.max(magnitudes, 1))
    exponents = tl.maximum(extract_exponent(row_max) - TARGET_EXPONENT, MIN_SCALE_EXPONENT)
    tl.store(row_scales_ptr + rows, tl.where(row_max < float("inf"), compute_power_of_two(exponents), float("inf")))
    for column_start in range(0, WIDTH, BLOCK_COLUMNS):
        columns = column_start + tl.arange(0, BLOCK_COLUMNS)
        features = _load_features(
            input_ptr, origin_ptr, column_scales_ptr, rows, row_count, columns, INPUT_DIM, APPEND_SQUARES
        )
        high, low = split_high_low(features * compute_power_of_two(-exponents)[:, None])
        high_ptrs = output_ptr + rows[:, None] * (2 * WIDTH) + columns[None, :]
        tl.store(high_ptrs, high, columns[None, :] < WIDTH)
        tl.store(high_ptrs + WIDTH, low, columns[None, :] < WIDTH)


@triton.jit
def _load_features(
    input_ptr, origin_ptr, column_scales_ptr, rows, row_count, columns,
    INPUT_DIM: tl.constexpr, APPEND_SQUARES: tl.constexpr,
):  # fmt: skip
    """Return the centered and scaled features at the indices `rows` and `columns`. The padding is zero."""
    column_mask = columns < (2 * INPUT_DIM if APPEND_SQUARES else INPUT_DIM)
    mask = (rows < row_count)[:, None] & column_mask[None, :]
    values = tl.load(input_ptr + rows[:, None] * INPUT_DIM + (columns % INPUT_DIM)[None, :], mask, 0.0)
    if origin_ptr is not None:
        values = tl.where(mask, values - tl.load(origin_ptr + columns % INPUT_DIM)[None, :], 0.0)
    if APPEND_SQUARES:
        values = tl.where((columns < INPUT_DIM)[None, :], values, values * values)
    return values * tl.load(column_scales_ptr + columns, column_mask, 0.0)[None, :]


@triton.jit
def split_high_low(values):
    """Return the float32 `values` rounded to float16, and the rounding residual as float16."""
    high = values.to(tl.float16)
    return high, (values - high.to(tl.float32)).to(tl.float16)


@triton.jit
def extract_exponent(values):
    """Return ⌊log₂ x⌋ for the positive float32 `values`, from their exponent bits."""
    return (values.to(tl.int32, bitcast=True) >> 23) - 127


@triton.jit
def compute_power_of_two(exponents):
    """Return 2 to the int32 `exponents` as float32, by setting the exponent bits."""
    return ((exponents + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def load_segments(split_ptr, rows, column_start, COLUMN_COUNT: tl.constexpr, WIDTH: tl.constexpr):
    """Load `COLUMN_COUNT` columns, from `column_start`, of `rows` of the split matrix `split_ptr` (N, 2, WIDTH).

    Returns one (high, low) pair per segment, because the width of a Triton block must be a power of two.
    """
    segments = ()
    for offset in tl.static_range(0, COLUMN_COUNT, SEGMENT_WIDTH):
        columns = (
            column_start
            + offset
            + tl.arange(0, SEGMENT_WIDTH if COLUMN_COUNT - offset > SEGMENT_WIDTH else COLUMN_COUNT - offset)
        )
        high_ptrs = split_ptr + rows[:, None] * (2 * WIDTH) + columns[None, :]
        segments += ((tl.load(high_ptrs), tl.load(high_ptrs + WIDTH)),)
    return segments


@triton.jit
def multiply_segments(left, right):
    """Return left·rightᵀ in float32. `left` and `right` are results of `load_segments`.

    The small terms are added first, because tensor cores truncate relative to the magnitude of the accumulator.
    """
    accumulator = tl.zeros([left[0][0].shape[0], right[0][0].shape[0]], tl.float32)
    for index in tl.static_range(len(left)):
        accumulator = tl.dot(left[index][0], tl.trans(right[index][1]), accumulator)
        accumulator = tl.dot(left[index][1], tl.trans(right[index][0]), accumulator)
    for index in tl.static_range(len(left)):
        accumulator = tl.dot(left[index][0], tl.trans(right[index][0]), accumulator)
    return accumulator


@triton.jit
def multiply_wide_rows(left_ptr, left_rows, right_ptr, right_rows, WIDTH: tl.constexpr):
    """Return left[left_rows]·right[right_rows]ᵀ for the split matrices `left_ptr` and `right_ptr`, each (N, 2, WIDTH).

    It loads one segment at a time, for rows that do not fit in shared memory.
    """
    accumulator = tl.zeros([left_rows.shape[0], right_rows.shape[0]], tl.float32)
    for column_start in range(0, WIDTH, SEGMENT_WIDTH):
        accumulator += multiply_segments(
            load_segments(left_ptr, left_rows, column_start, SEGMENT_WIDTH, WIDTH),
            load_segments(right_ptr, right_rows, column_start, SEGMENT_WIDTH, WIDTH),
        )
    return accumulator
