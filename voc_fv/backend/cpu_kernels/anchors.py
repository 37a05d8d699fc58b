"""Anchor pruning: selects a block's anchors, and the candidate components of the patches between them.

Some columns and rows of the patch grid are anchor lines, and an anchor is a patch at the intersection of two. A patch's
site is its position relative to these lines: along each axis it is 2i on line i, and 2i + 1 between lines i and i + 1.
The two coordinates are packed as y_site·stride + x_site, where the stride is a power of two.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from voc_fv.backend.cpu_kernels import simd
from voc_fv.backend.cpu_kernels.jit import kernel, kernel_subroutine, round_up
from voc_fv.backend.cpu_kernels.product import BATCH_ROWS
from voc_fv.backend.cpu_kernels.sparse_softmax import UINT64_ONE
from voc_fv.backend.lattice import Lattice

STRIP_HEIGHT = 8  # in patches: a batch of 64 then forms a square, which has fewer candidates than a line
# Two anchors disagree if the best component of one scores this many nats below the max score at the other. The image
# then has a discontinuity between them, which a component on neither shortlist may fit best.
DISAGREEMENT_THRESHOLD = 35.0
SHORTLIST_THRESHOLD_SCALE = 4.5  # see `compute_shortlist_thresholds`
HIGH_MASS = 30.0  # in patches: the statistics of a component with this much mass barely change if it misses one patch
MISSING = -1  # sentinel for an anchor index, or for an anchor's best component
MASK_BITS = np.uint64(BATCH_ROWS)  # anchors per mask


class AnchorResults(NamedTuple):
    """The results of scoring B batches of anchors. Anchor a is bit a % 64 of the masks in row a // 64."""

    shortlist_masks: np.ndarray  # (B, K) the anchors that have the component on their shortlist
    agreement_masks: np.ndarray  # (B, K) the anchors at which it is within DISAGREEMENT_THRESHOLD of the max score
    best_components: np.ndarray  # (B·64,) each anchor's highest-scoring component, or MISSING


class ScoringPlan(NamedTuple):
    """The rows of one round of scoring, which processes them in batches of 64."""

    row_indices: np.ndarray  # (N,) in processing order
    exhaustive_count: int  # this many leading rows are scored against every component
    corner_anchors: np.ndarray  # (N, 4) for each other row, the indices of the four surrounding anchors
    anchor_results: AnchorResults
    rows_are_anchors: bool  # if true, scoring the rows fills `anchor_results`
    # Whether the top int16 scores are recomputed in float32. False on a lattice, where the error of the shortlists is
    # larger than the error that rescoring removes.
    needs_rescoring: bool = False


def compute_shortlist_thresholds(lattice: Lattice, sensitivity: np.ndarray, mass: np.ndarray) -> np.ndarray:
    """Return (K,): how many nats below an anchor's max score each component may score and still be on its shortlist.

    A score changes more between anchors that are far apart on `lattice`, and faster for a narrow Gaussian, which has a
    high `sensitivity` (K,). The threshold is up to twice as large for a component with little accumulated `mass` (K,),
    because one missed patch can flip the signs of its entries. With 512 Gaussians and anchors one cell apart, the
    median is 19 nats for a high-mass component.
    """
    low_mass_weight = np.clip(1 - np.log(mass) / np.log(HIGH_MASS), 0, 1)
    return (
        SHORTLIST_THRESHOLD_SCALE
        * lattice.max_anchor_spacing
        / lattice.cell_size
        * np.sqrt(sensitivity)
        * (1 + low_mass_weight)
    )


def create_plans(row_count: int, lattice: Lattice | None, component_count: int) -> Iterable[ScoringPlan]:
    """Return the plans for scoring `row_count` rows against `component_count` components.

    If `lattice` has anchors there are two plans, and the first must be executed before the second is requested.
    Otherwise one plan scores every row against every component.
    """
    if lattice and lattice.max_anchor_spacing:
        return _generate_lattice_plans(lattice, component_count)
    exhaustive_plan = ScoringPlan(
        row_indices=np.arange(row_count),
        exhaustive_count=row_count,
        corner_anchors=np.empty((0, 4), np.uint32),
        anchor_results=_allocate_anchor_results(0, 0),
        rows_are_anchors=False,
        needs_rescoring=lattice is None,
    )
    return [exhaustive_plan]


def _generate_lattice_plans(lattice: Lattice, component_count: int) -> Iterator[ScoringPlan]:
    """Yield the plan for the anchors of `lattice` and, once the caller has executed it, the plan for the other rows."""
    x, y = np.ascontiguousarray(lattice.centers.T, np.intp)
    x_sites, _ = _compute_axis_sites(x, lattice.max_anchor_spacing)
    y_sites, y_ranks = _compute_axis_sites(y, lattice.max_anchor_spacing)
    stride = 1 << int(x_sites[-1] + 1).bit_length()
    sites = (y_sites * stride).take(y) + x_sites.take(x)

    # Sort the anchors first, and then each strip from left to right. A strip usually ends on an anchor line.
    strip_indices = 1 + (y_ranks - 1).clip(0) // STRIP_HEIGHT
    is_between_anchors = (sites & (stride | 1)) != 0
    strip_offsets = (strip_indices * len(x_sites)).take(y)
    sort_keys = strip_offsets * is_between_anchors + x  # anchors get the offset 0
    # A stable sort of keys with at most 16 bits is a radix sort.
    sorted_rows = np.argsort(sort_keys.astype(np.min_scalar_type(sort_keys.max())), kind="stable")
    anchor_count = len(sorted_rows) - int(np.count_nonzero(is_between_anchors))
    anchor_rows = sorted_rows[:anchor_count]
    other_rows = sorted_rows[anchor_count:]

    corner_anchors = np.empty((len(other_rows), 4), np.uint32)
    results = _allocate_anchor_results(anchor_count, component_count)
    yield ScoringPlan(anchor_rows, anchor_count, corner_anchors, results, rows_are_anchors=True)

    anchor_by_site = np.full((y_sites[-1] + 1) * stride, MISSING)
    anchor_by_site[sites.take(anchor_rows)] = np.arange(anchor_count)
    partitioned_rows = np.empty_like(other_rows)
    exhaustive_count = _partition_rows(
        other_rows, sites, stride, anchor_by_site, results, partitioned_rows, corner_anchors
    )
    yield ScoringPlan(partitioned_rows, exhaustive_count, corner_anchors, results, rows_are_anchors=False)


def _allocate_anchor_results(anchor_count: int, component_count: int) -> AnchorResults:
    """Allocate the results of `anchor_count` anchors, with uninitialized masks and all best components `MISSING`."""
    padded_count = round_up(anchor_count, BATCH_ROWS)
    shortlist_masks, agreement_masks = np.empty((2, padded_count // BATCH_ROWS, component_count), np.uint64)
    return AnchorResults(shortlist_masks, agreement_masks, np.full(padded_count, MISSING))


def _compute_axis_sites(coordinates: np.ndarray, max_gap: int) -> tuple[np.ndarray, np.ndarray]:
    """Select anchor lines at most `max_gap` pixels apart along one axis, from the (T,) pixel `coordinates` of patches.

    Returns
    -------
    Two tables indexed by pixel coordinate: the site, and the rank (the number of preceding grid lines).
    """
    sites, ranks = np.zeros((2, coordinates.max() + 1), np.intp)
    _mark_anchor_lines(coordinates, max_gap, sites, ranks)
    return sites, ranks


@kernel
def _mark_anchor_lines(coordinates: np.ndarray, max_gap: int, sites: np.ndarray, ranks: np.ndarray) -> None:
    """Fill the zero-initialized tables `sites` and `ranks` (see `_compute_axis_sites`) at each of `coordinates`.

    Anchor lines are as far apart as `max_gap` allows, and include the first and the last grid line.
    """
    for i in range(len(coordinates)):
        sites[coordinates[i]] = 1
    rank = 0
    anchor_line_count = 0
    last_anchor_pixel = -max_gap - 1
    previous_pixel = -1
    for pixel in range(len(sites)):
        if sites[pixel]:
            if previous_pixel >= 0 and pixel - last_anchor_pixel > max_gap:
                # The gap would exceed `max_gap`, so the previous grid line becomes an anchor line.
                sites[previous_pixel] = 2 * anchor_line_count
                anchor_line_count += 1
                last_anchor_pixel = previous_pixel
            sites[pixel] = 2 * anchor_line_count - 1
            ranks[pixel] = rank
            rank += 1
            previous_pixel = pixel
    sites[previous_pixel] = 2 * anchor_line_count


@kernel
def _partition_rows(
    row_indices: np.ndarray,
    sites: np.ndarray,
    stride: int,
    anchor_by_site: np.ndarray,
    results: AnchorResults,
    partitioned_rows: np.ndarray,
    corner_anchors: np.ndarray,
) -> int:
    """Separate the rows that must be scored against every component from the others, and return their number.

    A row is scored exhaustively if two diagonally opposite anchors disagree, or if one is missing, as a flat patch is.
    For a row on an anchor line, the four anchors coincide in pairs.

    Parameters
    ----------
    row_indices : (N,) the rows that are not anchors.
    sites : (T,) packed site of every row.
    stride : Multiplier of y_site in a packed site.
    anchor_by_site : Index of the anchor at each packed site, or `MISSING`.
    results : The results of scoring the anchors.
    partitioned_rows : (N,) output: exhaustive rows fill it from the front, and the others from the back.
    corner_anchors : (N, 4) output: the surrounding anchors of each of the others, aligned with `partitioned_rows`.
    """
    front = 0
    back = len(row_indices)
    for i in range(len(row_indices)):
        site = sites[row_indices[i]]
        y_offset = site & stride
        x_offset = site & 1
        top_left = anchor_by_site[site - y_offset - x_offset]
        top_right = anchor_by_site[site - y_offset + x_offset]
        bottom_left = anchor_by_site[site + y_offset - x_offset]
        bottom_right = anchor_by_site[site + y_offset + x_offset]
        if _is_agreeing_pair(results, top_left, bottom_right) and _is_agreeing_pair(results, top_right, bottom_left):
            back -= 1
            partitioned_rows[back] = row_indices[i]
            corner_anchors[back, 0] = top_left
            corner_anchors[back, 1] = top_right
            corner_anchors[back, 2] = bottom_left
            corner_anchors[back, 3] = bottom_right
        else:
            partitioned_rows[front] = row_indices[i]
            front += 1
    return front


@kernel_subroutine
def _is_agreeing_pair(results: AnchorResults, anchor_a: int, anchor_b: int) -> bool:
    """Return whether both anchors were scored, and each one's best component also scores well at the other."""
    _, masks, best_components = results
    if (
        anchor_a == MISSING
        or anchor_b == MISSING
        or best_components[anchor_a] == MISSING
        or best_components[anchor_b] == MISSING
    ):
        return False
    bits_a = masks[np.uint64(anchor_a) // MASK_BITS, best_components[anchor_b]] >> (np.uint64(anchor_a) % MASK_BITS)
    bits_b = masks[np.uint64(anchor_b) // MASK_BITS, best_components[anchor_a]] >> (np.uint64(anchor_b) % MASK_BITS)
    return (bits_a & bits_b & UINT64_ONE) != 0


@kernel_subroutine
def record_anchor_results(
    results: AnchorResults,
    first_anchor: int,
    scores: np.ndarray,
    max_scores: np.ndarray,
    thresholds: np.ndarray,
    shortlist_margins: np.ndarray,
) -> None:
    """Store the shortlists, agreement masks and best components of one batch of anchors in `results`.

    Parameters
    ----------
    results : Output.
    first_anchor : Index of the batch's first anchor, a multiple of 64.
    scores : (K, 64) scores of the batch.
    max_scores : (64,) max score of each anchor. Where it is infinite, the best component stays `MISSING`.
    thresholds : (K,) pruning thresholds.
    shortlist_margins : (K,) a component is shortlisted within its threshold plus its margin of the max score.
    """
    row_max = simd.load(max_scores, 0, BATCH_ROWS)
    batch_index = first_anchor // BATCH_ROWS
    for k in range(len(thresholds)):
        log_odds = simd.load(scores, k * BATCH_ROWS, BATCH_ROWS) - row_max
        results.shortlist_masks[batch_index, k] = simd.mask_greater_equal(
            log_odds, -thresholds[k] - shortlist_margins[k]
        )
        results.agreement_masks[batch_index, k] = simd.mask_greater_equal(log_odds, -DISAGREEMENT_THRESHOLD)
        argmax_mask = simd.mask_greater_equal(log_odds, 0)
        while argmax_mask:
            results.best_components[first_anchor + np.intp(trailing_zeros(argmax_mask))] = k
            argmax_mask &= argmax_mask - UINT64_ONE


@kernel_subroutine
def collect_candidates(
    plan: ScoringPlan,
    batch_start: int,
    batch_stop: int,
    anchor_masks: np.ndarray,
    candidate_flags: np.ndarray,
    candidates: np.ndarray,
) -> int:
    """Write the union of the shortlists of the anchors around a batch's rows to `candidates`, and return its size.

    Parameters
    ----------
    plan : The plan for the rows between the anchors.
    batch_start : Position of the batch's first row in `plan`.
    batch_stop : Position after its last row.
    anchor_masks : uint64 scratch array, with one mask per batch of anchors. All zero on entry and on return.
    candidate_flags : (K,) uint64 scratch array. All zero on entry and on return.
    candidates : (at least K,) output: component indices in ascending order.
    """
    corner_anchors = plan.corner_anchors
    shortlist_masks = plan.anchor_results.shortlist_masks
    for position in range(batch_start, batch_stop):
        for corner in range(4):
            anchor = np.uint64(corner_anchors[position, corner])
            anchor_masks[anchor // MASK_BITS] |= UINT64_ONE << (anchor % MASK_BITS)
    for anchor_batch in range(len(shortlist_masks)):
        mask = anchor_masks[anchor_batch]
        anchor_masks[anchor_batch] = 0
        if mask:
            for component in range(len(candidate_flags)):
                candidate_flags[component] |= shortlist_masks[anchor_batch, component] & mask
    candidate_count = 0
    for component in range(len(candidate_flags)):  # branchless compaction
        candidates[np.uint64(candidate_count)] = component
        candidate_count += candidate_flags[component] != 0
        candidate_flags[component] = 0
    return candidate_count
