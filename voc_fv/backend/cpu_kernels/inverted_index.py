"""Top-k search of visual words in an inverted index: the inner loops of `vocabularies.inverted_index`.

A row's top words are stored in descending order as float64 keys, floor(score) + word / MAX_WORD_COUNT. One number then
holds both the score and the word index, so a word is inserted without a branch. The caller must scale the scores so
that their fractional part is negligible. A row whose scores are too large to leave bits for the index gets no words.
"""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from voc_fv.backend.cpu_kernels import product, simd
from voc_fv.backend.cpu_kernels.jit import allocate_aligned, allocate_aligned_zeros, kernel, kernel_subroutine, round_up
from voc_fv.backend.cpu_kernels.product import BATCH_ROWS, LANES, PackedWeights
from voc_fv.backend.cpu_kernels.sparse_softmax import UINT64_ONE

MAX_WORD_COUNT = 2**24  # larger than any vocabulary
MAX_KEY = 2**53 // MAX_WORD_COUNT
KEY_LANES = 4  # keys per SIMD vector
BOUND_REFRESH_INTERVAL = 8  # words that are compared with the same bounds: a stale bound only admits a few more words


class InvertedListScorer:
    """Finds the highest-scoring words in selected inverted lists, where score = row·slopes[word] + offsets[word].

    Parameters
    ----------
    slopes : (K, D), with the words sorted by list.
    offsets : (K,) constant terms of the scores.
    list_starts : List i holds the words from list_starts[i] up to, but not including, list_starts[i + 1].
    """

    def __init__(self, slopes: np.ndarray, offsets: np.ndarray, list_starts: np.ndarray) -> None:
        self._list_starts = list_starts
        self._use_int16 = product.is_int16_fast()
        column_scales = np.ones(slopes.shape[1])
        if self._use_int16:
            self._weights = product.pack_weights(product.pad_rows(slopes), offsets, column_scales)
        else:
            self._weights = product.pack_weights(slopes.astype(np.float32), offsets, None)
        self._column_scales = product.pad_rows(column_scales)

    def find_top_words(self, rows: np.ndarray, list_indices: np.ndarray, top_k: int) -> np.ndarray:
        """Return the (T, top_k) indices of each row's highest-scoring words, best first, padded with −1.

        Parameters
        ----------
        rows : (T, D) query vectors.
        list_indices : (T, P) the lists to search for each row. An entry of −1 is ignored.
        top_k : Number of words per row.
        """
        operands = product.pad_rows(rows)
        row_scales = np.ones(len(rows), np.float32)
        if self._use_int16:
            quantized = np.empty(operands.shape, np.int16)
            product.quantize_rows(operands, self._column_scales, quantized, row_scales)
            operands = quantized.view(np.int32)

        # Group the rows by the lists that they search. The entries of −1 sort first, before query_starts[0].
        index_dtype = np.min_scalar_type(-len(self._list_starts))
        query_rows = np.argsort(list_indices.astype(index_dtype), axis=None, kind="stable") // list_indices.shape[1]
        query_starts = np.cumsum(np.bincount(list_indices.ravel() + 1, minlength=len(self._list_starts)))

        max_list_size = int(np.diff(self._list_starts).max())
        operand_width = round_up(self._weights.values.shape[1], 8)
        workspace = (
            allocate_aligned_zeros(BATCH_ROWS, operands.shape[1], operands.dtype),
            allocate_aligned(operand_width, BATCH_ROWS, operands.dtype),
            allocate_aligned(max_list_size, BATCH_ROWS, np.float32),
            np.empty(max_list_size + product.GROUP_SIZE, np.uint32),
            np.ones((3, BATCH_ROWS), np.float32),
        )
        top_keys = _create_top_keys(len(rows), top_k)
        _scan_lists(
            self._weights, self._list_starts, operands, row_scales, query_rows, query_starts, workspace, top_keys, top_k
        )
        return _decode_words(top_keys, top_k)


def rerank_candidates(
    rows: np.ndarray, words: np.ndarray, candidates: np.ndarray, top_k: int, scale: float
) -> np.ndarray:
    """Return the (T, top_k) candidates nearest to each row in Euclidean distance, nearest first, padded with −1.

    Parameters
    ----------
    rows : (T, D) query vectors.
    words : The codebook, converted by `product.pad_rows`.
    candidates : (T, M) word indices. An entry of −1 is ignored.
    top_k : Number of words per row.
    scale : Converts distances to scores: score = −scale·squared distance.
    """
    top_keys = _create_top_keys(len(rows), top_k)
    _rank_candidates(product.pad_rows(rows), words, candidates, np.float32(scale), top_keys)
    return _decode_words(top_keys, top_k)


def _create_top_keys(row_count: int, top_k: int) -> np.ndarray:
    """Return an empty table of `top_k` keys for each of `row_count` rows: a sentinel column, then padded −infinity."""
    top_keys = np.full((row_count, 1 + round_up(top_k, KEY_LANES)), -np.inf)
    top_keys[:, 0] = np.inf  # the sentinel gives the first key a predecessor
    return top_keys


def _decode_words(top_keys: np.ndarray, top_k: int) -> np.ndarray:
    """Return the (T, top_k) word indices that `top_keys` holds."""
    word_indices = np.empty((len(top_keys), top_k), np.int64)
    _write_word_indices(top_keys, word_indices)
    return word_indices


@kernel
def _write_word_indices(top_keys: np.ndarray, word_indices: np.ndarray) -> None:
    """Write the word index in each of `top_keys` to `word_indices`, or −1 if the key is empty or out of range."""
    for row in range(len(word_indices)):
        for i in range(word_indices.shape[1]):
            key = top_keys[row, i + 1]
            is_exact = key > -MAX_KEY and top_keys[row, 1] < MAX_KEY
            word_indices[row, i] = int((key - np.floor(key)) * MAX_WORD_COUNT) if is_exact else -1


@kernel_subroutine
def _insert_key(top_keys: np.ndarray, row: int, score: float, word: int) -> None:
    """Insert the key of `score` and `word` into the sorted top_keys[row], dropping the smallest key.

    It computes keys[i] = max(keys[i], min(keys[i − 1], key)), from the last i to the first.
    """
    key = np.float64(np.floor(score)) + word / MAX_WORD_COUNT
    row_start = row * top_keys.shape[1]
    for index in range(row_start + top_keys.shape[1] - KEY_LANES, row_start, -KEY_LANES):
        shifted_keys = simd.minimum(simd.load(top_keys, index - 1, KEY_LANES), key)
        simd.store(top_keys, index, simd.maximum(shifted_keys, simd.load(top_keys, index, KEY_LANES)))


@kernel
def _scan_lists(
    weights: PackedWeights,
    list_starts: np.ndarray,
    operands: np.ndarray,
    row_scales: np.ndarray,
    query_rows: np.ndarray,
    query_starts: np.ndarray,
    workspace: tuple[np.ndarray, ...],
    top_keys: np.ndarray,
    top_k: int,
) -> None:
    """Score each inverted list against the rows that search it, in batches of 64, and update their `top_keys`.

    Parameters
    ----------
    weights : The slopes and offsets of all words.
    list_starts : List i holds the words from list_starts[i] to list_starts[i + 1].
    operands : (T, padded width) rows, as floats or as int32 pairs of int16.
    row_scales : (T,) the quantization scale of each row, or 1.
    query_rows : Row indices, grouped by list.
    query_starts : The rows that search list i are query_rows[query_starts[i] : query_starts[i + 1]].
    workspace : Scratch arrays.
    top_keys : From `_create_top_keys`, updated in place.
    top_k : Number of words per row. A word is inserted only if its score reaches the row's k-th key.
    """
    batch, transposed_batch, scores, components, lane_values = workspace
    batch_scales, max_scores, lower_bounds = lane_values[0], lane_values[1], lane_values[2]
    width = operands.shape[1]
    for i in range(len(list_starts) - 1):
        first_word = list_starts[i]
        list_size = list_starts[i + 1] - list_starts[i]
        list_weights = PackedWeights(
            weights.values[first_word:], weights.scales[first_word:], weights.offsets[first_word:]
        )
        for batch_start in range(query_starts[i], query_starts[i + 1] if list_size else 0, BATCH_ROWS):
            row_indices = query_rows[batch_start : min(batch_start + BATCH_ROWS, query_starts[i + 1])]
            # Unused lanes keep a bound of NaN, with which every comparison is false.
            simd.store(lower_bounds, 0, simd.zeros(lower_bounds, BATCH_ROWS) + np.nan)
            for lane in range(len(row_indices)):
                row_scale = row_scales[row_indices[lane]]
                kth_key = top_keys[row_indices[lane], top_k]
                batch_scales[lane] = row_scale
                lower_bounds[lane] = kth_key
                for d in range(0, width, 16):
                    simd.store(batch, lane * width + d, simd.load(operands, row_indices[lane] * width + d, 16))
            for k in range(list_size):
                components[k] = k
            product.compute_scores(
                list_weights, components, list_size, batch, batch_scales, transposed_batch, scores, max_scores
            )
            for group_start in range(0, list_size, BOUND_REFRESH_INTERVAL):
                bounds = simd.load(lower_bounds, 0, BATCH_ROWS)
                for k in range(group_start, min(group_start + BOUND_REFRESH_INTERVAL, list_size)):
                    mask = simd.mask_greater_equal(simd.load(scores, k * BATCH_ROWS, BATCH_ROWS), bounds)
                    while mask:
                        lane = trailing_zeros(mask)
                        mask = mask & (mask - UINT64_ONE)
                        row = np.uint64(row_indices[lane])
                        _insert_key(top_keys, row_indices[lane], scores[np.uint64(k), lane], first_word + k)
                        lower_bounds[lane] = top_keys[row, np.uint64(top_k)]


@kernel
def _rank_candidates(
    rows: np.ndarray, words: np.ndarray, candidates: np.ndarray, scale: float, top_keys: np.ndarray
) -> None:
    """Insert each row's `candidates` into `top_keys`, with the score −scale·|rows[row] − words[candidate]|²."""
    width = rows.shape[1]
    for row in range(len(rows)):
        for word in candidates[row]:
            if word >= 0:
                squares = simd.zeros(rows, LANES)
                for d in range(0, width, LANES):
                    difference = simd.load(rows, row * width + d, LANES) - simd.load(words, word * width + d, LANES)
                    squares = difference * difference + squares
                _insert_key(top_keys, row, -scale * simd.reduce_sum(squares), word)
