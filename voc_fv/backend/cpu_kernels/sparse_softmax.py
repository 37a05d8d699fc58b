"""Sparse softmax: turns the scores of a batch of 64 rows into its non-negligible posteriors, and accumulates them.

A row has a nonzero posterior for a component if that score is within the component's pruning threshold of the row's
max score. A row whose max score is infinite has no posteriors. The package docstring defines the terms.
"""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from voc_fv.backend.assignments import Assignments
from voc_fv.backend.cpu_kernels import simd
from voc_fv.backend.cpu_kernels.jit import kernel_subroutine
from voc_fv.backend.cpu_kernels.product import BATCH_ROWS, LANES

# In nats:
PRUNING_THRESHOLD = 13.0
MAX_PRUNING_THRESHOLD = 25.0  # for low-mass components, and in float64
DOMINANCE_MARGIN = 6.0  # a low-mass component ignores posteriors this far below its largest posterior so far
RESCORING_THRESHOLD = 3.0  # int16 scores this close to the max score are recomputed in float32

# `accumulate_statistics` keeps a strip of a component's sums in registers. The strip is three vectors rather than one,
# because LLVM compiles a vector well only if its length is a power of two.
VECTOR_BYTES = 128
STRIP_BYTES = 3 * VECTOR_BYTES
UINT64_ONE = np.uint64(1)


@kernel_subroutine
def prune_components(
    components: np.ndarray,
    component_count: int,
    scores: np.ndarray,
    max_scores: np.ndarray,
    thresholds: np.ndarray,
    min_threshold: float,
    row_masks: np.ndarray,
) -> int:
    """Remove from `components` those that have no row within their pruning threshold, and return how many remain.

    Parameters
    ----------
    components : Component indices, of which the first `component_count` are valid. Compacted in place.
    component_count : Number of components before pruning.
    scores : (K, 64) scores of the batch.
    max_scores : (64,) max score of each row.
    thresholds : (K,) pruning thresholds, in nats.
    min_threshold : Replaces any smaller threshold.
    row_masks : Output: row_masks[i] is the mask of the rows within the threshold of components[i].
    """
    active_count = 0
    row_max = simd.load(max_scores, 0, BATCH_ROWS)
    for i in range(component_count):
        k = components[i]
        mask = simd.mask_greater_equal(
            simd.load(scores, k * BATCH_ROWS, BATCH_ROWS) - row_max,
            -(thresholds[k] if thresholds[k] > min_threshold else min_threshold),
        )
        # Branchless compaction: always write, then advance conditionally. A branch would often be mispredicted.
        components[np.uint64(active_count)] = k
        row_masks[np.uint64(active_count)] = mask
        active_count += mask != 0
    return active_count


@kernel_subroutine
def rescore_top_scores(
    components: np.ndarray,
    component_count: int,
    scores: np.ndarray,
    max_scores: np.ndarray,
    features: np.ndarray,
    slopes: np.ndarray,
    offsets: np.ndarray,
    flat_indices: np.ndarray,
) -> None:
    """Recompute in float32 the scores within `RESCORING_THRESHOLD` of their row's max score.

    Parameters
    ----------
    components : Component indices, of which the first `component_count` are examined.
    component_count : Number of active components.
    scores : (K, 64) scores from the int16 product, updated in place.
    max_scores : (64,) max score of each row, updated in place. An entry of +infinity is preserved.
    features : (64, at least L) float32 features of the rows.
    slopes : (K, L) float32, where L is a multiple of `LANES`.
    offsets : (K,) constant terms of the scores.
    flat_indices : (K·64,) scratch array for indices into `scores`.
    """
    row_max = simd.load(max_scores, 0, BATCH_ROWS)
    index_count = 0
    for i in range(component_count):
        k = components[i]
        mask = simd.mask_greater_equal(simd.load(scores, k * BATCH_ROWS, BATCH_ROWS) - row_max, -RESCORING_THRESHOLD)
        while mask:
            flat_indices[np.uint64(index_count)] = k * BATCH_ROWS + np.intp(trailing_zeros(mask))
            mask &= mask - UINT64_ONE
            index_count += 1
    for row in range(BATCH_ROWS):
        max_scores[row] = np.inf if max_scores[row] == np.inf else -np.inf
    for j in range(index_count):
        k = flat_indices[j] // np.uint32(BATCH_ROWS)
        row = flat_indices[j] % np.uint32(BATCH_ROWS)
        products = simd.zeros(features, LANES)
        for column in range(0, slopes.shape[1], LANES):
            values = simd.load(features, row * features.shape[1] + column, LANES)
            products = values * simd.load(slopes, k * slopes.shape[1] + column, LANES) + products
        score = simd.reduce_sum(products) + offsets[k]
        scores[k, row] = score
        max_scores[row] = score if score > max_scores[row] else max_scores[row]


@kernel_subroutine
def tighten_thresholds(
    components: np.ndarray,
    component_count: int,
    scores: np.ndarray,
    max_scores: np.ndarray,
    thresholds: np.ndarray,
    min_threshold: float,
) -> None:
    """Decrease the (K,) pruning `thresholds` of components[:component_count] in place, to at least `min_threshold`.

    A component's log-odds are its (64,) `scores` minus `max_scores`. From now on it ignores rows whose log-odds are
    more than `DOMINANCE_MARGIN` below its largest log-odds in this batch.
    """
    for i in range(component_count):
        k = components[i]
        if thresholds[k] > min_threshold:
            log_odds = simd.load(scores, k * BATCH_ROWS, BATCH_ROWS) - simd.load(max_scores, 0, BATCH_ROWS)
            # `simd.maximum` also replaces NaN.
            new_threshold = DOMINANCE_MARGIN - simd.reduce_max(simd.maximum(log_odds, -MAX_PRUNING_THRESHOLD))
            if new_threshold < thresholds[k]:
                thresholds[k] = new_threshold if new_threshold > min_threshold else min_threshold


@kernel_subroutine
def exponentiate_scores(
    components: np.ndarray,
    component_count: int,
    scores: np.ndarray,
    max_scores: np.ndarray,
    thresholds: np.ndarray,
    normalizers: np.ndarray,
) -> float:
    """Replace the scores by odds, exp(score − max score), and return the log-likelihood of the batch.

    Parameters
    ----------
    components : Component indices, of which the first `component_count` are processed.
    component_count : Number of active components.
    scores : (K, 64), overwritten with the odds.
    max_scores : (64,) max score of each row.
    thresholds : (K,) pruning thresholds. The odds of a pruned score are 0.
    normalizers : (64,) output: 1 / Σ_k odds, so that posteriors = odds·normalizers; 0 for a row without posteriors.
    """
    log_likelihood = 0.0
    for first_row in range(0, BATCH_ROWS, LANES):
        row_max = simd.load(max_scores, first_row, LANES)
        odds_sum = simd.zeros(max_scores, LANES)
        for i in range(component_count):
            k = components[i]
            log_odds = simd.load(scores, k * BATCH_ROWS + first_row, LANES) - row_max
            odds = simd.compute_truncated_exp(log_odds, -thresholds[k])
            simd.store(scores, k * BATCH_ROWS + first_row, odds)
            odds_sum = odds_sum + odds
        simd.store(normalizers, first_row, odds_sum)
        product_of_sums = 1.0  # each sum is between 1 and K, so one logarithm of their product suffices
        for row in range(first_row, first_row + LANES):
            if normalizers[row]:
                log_likelihood += max_scores[row]
                product_of_sums *= normalizers[row]
                normalizers[row] = 1 / normalizers[row]
        log_likelihood += np.log(product_of_sums)
    return log_likelihood


@kernel_subroutine
def accumulate_statistics(
    components: np.ndarray,
    component_count: int,
    row_masks: np.ndarray,
    odds: np.ndarray,
    normalizers: np.ndarray,
    features: np.ndarray,
    mass: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Add the batch's posteriors to `mass`, and its posterior-weighted features to `sums`.

    Parameters
    ----------
    components : Component indices, of which the first `component_count` are processed.
    component_count : Number of active components.
    row_masks : row_masks[i] is the mask of the rows that contribute to components[i].
    odds : (K, 64), overwritten with the posteriors, odds·normalizers.
    normalizers : (64,) from `exponentiate_scores`.
    features : (64, at least L) features of the rows.
    mass : (K,) accumulates Σ_t γ_tk.
    sums : (K, L) accumulates Σ_t γ_tk·features[t]. Its rows are padded to a multiple of `STRIP_BYTES`.
    """
    for i in range(component_count):
        k = components[i]
        posteriors = simd.load(odds, k * BATCH_ROWS, BATCH_ROWS) * simd.load(normalizers, 0, BATCH_ROWS)
        simd.store(odds, k * BATCH_ROWS, posteriors)
        mass[k] += simd.reduce_sum(posteriors)

    lane_count = simd.get_lane_count(features, VECTOR_BYTES)
    for column in range(0, sums.shape[1], 3 * lane_count):
        for i in range(component_count):
            k = components[i]
            mask = row_masks[i]
            target = k * sums.shape[1] + column
            sum0 = simd.load(sums, target, lane_count)
            sum1 = simd.load(sums, target + lane_count, lane_count)
            sum2 = simd.load(sums, target + 2 * lane_count, lane_count)
            while mask:
                row = trailing_zeros(mask)
                mask &= mask - UINT64_ONE
                source = np.intp(row) * features.shape[1] + column
                posterior = odds[k, row]
                sum0 = simd.multiply_accumulate(sum0, simd.load(features, source, lane_count), posterior)
                sum1 = simd.multiply_accumulate(sum1, simd.load(features, source + lane_count, lane_count), posterior)
                sum2 = simd.multiply_accumulate(
                    sum2, simd.load(features, source + 2 * lane_count, lane_count), posterior
                )
            simd.store(sums, target, sum0)
            simd.store(sums, target + lane_count, sum1)
            simd.store(sums, target + 2 * lane_count, sum2)


@kernel_subroutine
def write_assignments(
    components: np.ndarray,
    component_count: int,
    row_masks: np.ndarray,
    posteriors: np.ndarray,
    row_indices: np.ndarray,
    batch_start: int,
    assignments: Assignments,
    assignment_count: int,
) -> int:
    """Append the batch's nonzero posteriors to `assignments`, and return the new number of entries.

    Parameters
    ----------
    components : Component indices, of which the first `component_count` are processed.
    component_count : Number of active components.
    row_masks : row_masks[i] is the mask of the rows that have a posterior for components[i].
    posteriors : (K, 64) from `accumulate_statistics`.
    row_indices : Row i of the batch is row row_indices[batch_start + i] of the input.
    batch_start : Position of the batch in `row_indices`.
    assignments : Output buffers.
    assignment_count : Number of entries that `assignments` already holds.
    """
    for i in range(component_count):
        k = components[i]
        mask = row_masks[i]
        while mask:
            row = np.uint64(trailing_zeros(mask))
            index = np.uint64(assignment_count)
            mask &= mask - UINT64_ONE
            assignments.rows[index] = row_indices[np.uint64(batch_start) + row]
            assignments.components[index] = k
            assignments.posteriors[index] = posteriors[k, row]
            assignment_count += 1
    return assignment_count
