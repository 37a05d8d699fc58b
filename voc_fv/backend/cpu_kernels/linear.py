"""A neural network's linear layer in int16. It applies the product of `pca_projection` to rows of any norm.

Each row is quantized separately (`product.quantize_rows`), so results do not depend on how threads split the rows.
"""

import numpy as np

from voc_fv.backend.cpu_kernels import product
from voc_fv.backend.cpu_kernels.jit import allocate_aligned, allocate_aligned_zeros, kernel
from voc_fv.backend.cpu_kernels.pca_projection import GROUP_SIZE, ProjectionBatch, pack_axes, project_batch
from voc_fv.backend.threads import map_in_order

BLOCK_BYTES = 100_000  # size of a block of quantized rows, which stays in the L2 cache while all weights are read


class IntegerLinear:
    """Computes inputs·weightsᵀ + bias, with the inputs and weights quantized to int16.

    Parameters
    ----------
    weights : (output_dim, input_dim), where input_dim is a multiple of `product.LANES`.
    bias : (output_dim,).
    """

    def __init__(self, weights: np.ndarray, bias: np.ndarray) -> None:
        input_dim = weights.shape[1]
        self._axes = pack_axes(weights, np.zeros(input_dim), use_int16=True)
        self._bias = bias
        self._column_scales = product.pad_rows(np.ones(input_dim))
        self._block_rows = GROUP_SIZE * max(BLOCK_BYTES // (2 * input_dim * GROUP_SIZE), 1)

    def __call__(self, inputs: np.ndarray, thread_count: int) -> np.ndarray:
        """Map float32 `inputs` (..., input_dim) to float32 (..., output_dim), using `thread_count` threads."""
        rows = np.ascontiguousarray(inputs).reshape(-1, inputs.shape[-1])
        out = np.empty((len(rows), len(self._bias)), np.float32)
        if thread_count == 1:
            self._transform_rows(rows, out)
        else:
            chunks = zip(np.array_split(rows, thread_count), np.array_split(out, thread_count), strict=True)
            list(map_in_order(lambda chunk: self._transform_rows(*chunk), chunks, thread_count))
        return out.reshape(*inputs.shape[:-1], len(self._bias))

    def _transform_rows(self, rows: np.ndarray, out: np.ndarray) -> None:
        """Apply the layer to the (T, input_dim) `rows` in this thread, and write the result to `out`."""
        operands = allocate_aligned_zeros(self._block_rows, rows.shape[1] // 2, np.int32)
        results = allocate_aligned(self._block_rows, len(self._axes.offsets), np.float32)
        batch = ProjectionBatch(self._axes, operands, results)
        row_scales = np.empty(self._block_rows, np.float32)
        _apply_layer(rows, self._column_scales, batch, operands.view(np.int16), row_scales, self._bias, out)


@kernel
def _apply_layer(
    rows: np.ndarray,
    column_scales: np.ndarray,
    batch: ProjectionBatch,
    quantized: np.ndarray,
    row_scales: np.ndarray,
    bias: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write rows·weightsᵀ + bias to `out`, in blocks of len(row_scales) rows. The weights are `batch.axes`.

    `column_scales` is all ones. `quantized`, the int16 view of `batch.operands`, and `row_scales` are scratch arrays.
    """
    for first_row in range(0, len(rows), len(row_scales)):
        block = rows[first_row : first_row + len(row_scales)]
        product.quantize_rows(block, column_scales, quantized, row_scales)
        project_batch(batch, len(block), out, first_row)
        for row in range(len(block)):
            row_norm = row_scales[row] * np.float32(product.QUANTIZED_NORM)
            out_row = out[first_row + row]
            for column in range(len(out_row)):
                out_row[column] = out_row[column] * row_norm + bias[column]
