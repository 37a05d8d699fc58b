"""The main loop of the posterior kernel, and its choice of precision. The package docstring has the steps and terms."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from voc_fv.backend.assignments import Assignments
from voc_fv.backend.centered_feature_map import CenteredFeatureMap
from voc_fv.backend.cpu_kernels import anchors, product, simd, sparse_softmax
from voc_fv.backend.cpu_kernels.jit import allocate_aligned, allocate_aligned_zeros, kernel, kernel_subroutine, round_up
from voc_fv.backend.cpu_kernels.product import BATCH_ROWS
from voc_fv.backend.device import Device
from voc_fv.backend.lattice import MIN_LATTICE_COMPONENTS, MIN_LATTICE_ROWS, Lattice
from voc_fv.backend.linear_scores import MAX_FLOAT32_SENSITIVITY, LinearScores

MAX_INT16_SENSITIVITY = 300.0  # a more sensitive component is ill-conditioned in int16
MIN_INT16_COMPONENTS = 33  # with fewer components, quantizing the rows costs more time than it saves
MAX_INT16_ROW_NORM = (
    200.0  # in units of `LinearScores.feature_magnitudes`: the int16 scores of a larger row are too imprecise
)
ROW_PADDING = 16  # unused floats after each row, so that one column of all rows does not map to only a few cache sets
# In nats:
LATTICE_PRUNING_THRESHOLD = 10.0  # on a lattice, the error of the shortlists exceeds the error of this pruning
MASS_MARGIN = 8.0  # a component ignores posteriors this far below its mass from the image's earlier blocks


class PosteriorKernel:
    """Computes the posterior statistics of rows under `model`, in the fastest precision that is accurate enough.

    `device` is part of the interface of all kernels, and is not used on the CPU.
    """

    def __init__(self, model: LinearScores, device: Device) -> None:
        self.model = model

    @cached_property
    def _single_precision_pass(self) -> "_ScoringPass":
        use_int16 = len(self.model.offsets) >= MIN_INT16_COMPONENTS and product.is_int16_fast()
        return _ScoringPass(self.model, np.float32, use_int16)

    @cached_property
    def _double_precision_pass(self) -> "_ScoringPass":
        return _ScoringPass(self.model, np.float64, use_int16=False)

    def compute_sums(self, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        """Return Σ_t γ_tk (K,), Σ_t γ_tk·φ(x_t) (K, L) and the log-likelihood of the (T, D) `vectors`, in float64."""
        mass = np.zeros(len(self.model.offsets))
        sums = np.zeros(self.model.slopes.shape)
        log_likelihood = self.accumulate_sums(vectors, mass, sums)
        return mass, sums, log_likelihood

    def accumulate_sums(
        self,
        vectors: np.ndarray,
        mass: np.ndarray,
        sums: np.ndarray,
        lattice: Lattice | None = None,
        recorded_assignments: list[Assignments] | None = None,
    ) -> float:
        """Add the statistics of `vectors` to `mass` and `sums` in place. Implements
        `LatticePosteriorKernel.accumulate_sums`.

        Parameters
        ----------
        vectors : (T, D) rows.
        mass : (K,) float64, accumulates Σ_t γ_tk.
        sums : (K, L) float64, accumulates Σ_t γ_tk·φ(x_t).
        lattice : The positions of the rows on a dense grid, which enable anchor pruning.
        recorded_assignments : If not None, the nonzero posteriors are appended to this list.

        Returns
        -------
        The log-likelihood of the rows, or NaN if a row has no finite score.
        """
        if len(mass) < MIN_LATTICE_COMPONENTS or len(vectors) < MIN_LATTICE_ROWS:
            lattice = None
        log_likelihood = 0.0
        deferred_rows = None
        with np.errstate(all="ignore"):  # invalid input is reported through the log-likelihood
            if not self.model.requires_float64:
                log_likelihood, deferred_rows = self._single_precision_pass.accumulate_statistics(
                    vectors, mass, sums, lattice, recorded_assignments
                )
                vectors = vectors[deferred_rows]
            if len(vectors):
                double_log_likelihood, invalid_rows = self._double_precision_pass.accumulate_statistics(
                    vectors, mass, sums, None, recorded_assignments
                )
                log_likelihood += np.nan if len(invalid_rows) else double_log_likelihood
                if recorded_assignments and deferred_rows is not None:
                    # Convert indices into the deferred rows back to indices into the input.
                    recorded_assignments[-1].rows[:] = deferred_rows[recorded_assignments[-1].rows]
        return log_likelihood


class _Quantization(NamedTuple):
    """The additional arrays of an int16 pass."""

    column_scales: np.ndarray  # (L,) multipliers that give all features a similar magnitude
    float_slopes: np.ndarray  # (K, L) float32, for rescoring
    quantized_features: np.ndarray  # (64, L) int16
    rescoring_indices: np.ndarray  # (K·64,) scratch for `sparse_softmax.rescore_top_scores`


class _Workspace(NamedTuple):
    """The scratch arrays of one call of `_ScoringPass.accumulate_statistics`. Widths exclude padding."""

    features: np.ndarray  # (64, L) φ(x) of the current batch
    operands: np.ndarray  # `features`, or `_Quantization.quantized_features` viewed as int32 pairs
    transposed_operands: np.ndarray
    scores: np.ndarray  # (K, 64) scores, then odds, then posteriors
    partial_sums: np.ndarray  # (K, L) the weighted features of this call
    max_scores: np.ndarray  # (64,)
    row_scales: np.ndarray  # (64,) the quantization scale of each row, or 1
    normalizers: np.ndarray  # (64,) softmax normalizers
    components: np.ndarray  # indices of the active components, which pruning compacts
    row_masks: np.ndarray  # (K,) one mask per active component
    candidate_flags: np.ndarray  # (K,) for `anchors.collect_candidates`
    anchor_masks: np.ndarray  # for `anchors.collect_candidates`
    assignments: Assignments  # with capacity for every posterior, or empty if they are not requested
    assignment_count: np.ndarray  # (1,) number of entries written to `assignments`


class _ScoringPass:
    """`model`, prepared for scoring in one precision: `dtype`, with the matrix product in int16 if `use_int16`."""

    def __init__(self, model: LinearScores, dtype: type[np.floating], use_int16: bool) -> None:
        self.model = model
        self.dtype = dtype
        self.use_int16 = use_int16
        if use_int16:
            self.slopes = product.pad_rows(model.slopes)
            max_sensitivity = MAX_INT16_SENSITIVITY
        else:
            self.slopes = model.slopes.astype(dtype, order="C")
            max_sensitivity = np.inf if dtype == np.float64 else MAX_FLOAT32_SENSITIVITY
        # The score of an ill-conditioned component is imprecise. Increase it by more than its rounding error, so that
        # every row near the component is detected and deferred to float64.
        self.ill_conditioned = np.flatnonzero(model.sensitivity > max_sensitivity).astype(np.uint32)
        offsets = model.offsets.copy()
        offsets[self.ill_conditioned] += model.sensitivity[self.ill_conditioned] / max_sensitivity
        self.weights = product.pack_weights(self.slopes, offsets, model.feature_magnitudes if use_int16 else None)

    def accumulate_statistics(
        self,
        vectors: np.ndarray,
        mass: np.ndarray,
        sums: np.ndarray,
        lattice: Lattice | None,
        recorded_assignments: list[Assignments] | None,
    ) -> tuple[float, np.ndarray]:
        """Add the statistics of the (T, D) `vectors` to `mass` (K,) and `sums` (K, L) in place.

        `lattice` enables anchor pruning. If `recorded_assignments` is a list, nonzero posteriors are appended to it.

        Returns
        -------
        The log-likelihood of the scored rows, and the indices of the rows that this precision cannot score.
        """
        values, origin, append_squares = self._prepare_feature_map(vectors)
        thresholds, min_threshold = self._compute_pruning_thresholds(mass, has_lattice=lattice is not None)
        workspace, quantization = self._allocate_workspace(
            len(vectors), keep_assignments=recorded_assignments is not None
        )
        is_deferred = np.zeros(len(vectors), np.bool_)
        shortlist_margins = np.zeros(len(mass), self.dtype)
        if lattice:
            shortlist_thresholds = anchors.compute_shortlist_thresholds(lattice, self.model.sensitivity, mass)
            shortlist_margins[:] = np.maximum(shortlist_thresholds - min_threshold, 0)
            # A very narrow Gaussian can peak between two anchors and score low at both, so it is always shortlisted.
            shortlist_margins[self.ill_conditioned] = np.inf
        log_likelihood = sum(
            _execute_plan(
                values,
                origin,
                append_squares,
                plan,
                self.weights,
                self.ill_conditioned,
                shortlist_margins,
                workspace,
                quantization,
                thresholds,
                min_threshold,
                mass,
                is_deferred,
            )
            for plan in anchors.create_plans(len(vectors), lattice, len(mass))
        )
        sums += workspace.partial_sums[:, : sums.shape[1]]
        if recorded_assignments is not None:
            assignment_count = workspace.assignment_count[0]
            recorded_assignments.append(
                Assignments(*(array[:assignment_count].copy() for array in workspace.assignments))
            )
        return log_likelihood, np.flatnonzero(is_deferred)

    def _prepare_feature_map(self, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool]:
        """Return the (values, origin, append_squares) from which `_gather_features` computes φ(vectors).

        Centering and squaring are fused into the kernel. Any other feature map is applied here.
        """
        feature_map = self.model.feature_map
        if isinstance(feature_map, CenteredFeatureMap) and np.can_cast(vectors.dtype, self.dtype):
            return (
                np.ascontiguousarray(vectors, self.dtype),
                feature_map.origin.astype(self.dtype),
                feature_map.append_squares,
            )
        features = feature_map(vectors, self.dtype)
        return features, np.zeros(features.shape[1], self.dtype), False

    def _compute_pruning_thresholds(self, mass: np.ndarray, has_lattice: bool) -> tuple[np.ndarray, float]:
        """Return the (K,) initial pruning thresholds for the accumulated `mass`, and their lower bound, in nats."""
        if self.model.hard_assignment:
            return np.zeros(len(mass), self.dtype), 0.0
        if self.dtype == np.float64:
            min_threshold = sparse_softmax.MAX_PRUNING_THRESHOLD
        elif has_lattice:
            min_threshold = LATTICE_PRUNING_THRESHOLD
        else:
            min_threshold = sparse_softmax.PRUNING_THRESHOLD
        max_threshold = sparse_softmax.MAX_PRUNING_THRESHOLD if self.model.keep_small_posteriors else min_threshold
        thresholds = (MASS_MARGIN - np.log(mass)).clip(min_threshold, max_threshold)
        return thresholds.astype(self.dtype), min_threshold

    def _allocate_workspace(self, row_count: int, keep_assignments: bool) -> tuple[_Workspace, _Quantization | None]:
        """Allocate the scratch arrays for `row_count` rows, and for their posteriors if `keep_assignments`."""
        component_count, feature_count = self.model.slopes.shape
        padded_feature_count = round_up(feature_count, sparse_softmax.STRIP_BYTES // self.slopes.itemsize)
        features = allocate_aligned_zeros(BATCH_ROWS, padded_feature_count + ROW_PADDING, self.dtype)
        operands = features
        quantization = None
        if self.use_int16:
            column_scales = product.pad_rows(1 / self.model.feature_magnitudes)
            operands = allocate_aligned_zeros(BATCH_ROWS, column_scales.size // 2, np.int32)
            rescoring_indices = np.empty(component_count * BATCH_ROWS, np.uint32)
            quantization = _Quantization(column_scales, self.slopes, operands.view(np.int16), rescoring_indices)
        operand_width = round_up(self.weights.values.shape[1], 8)
        max_scores, row_scales, normalizers = allocate_aligned_zeros(3, BATCH_ROWS, self.dtype)
        row_scales += 1
        row_masks, candidate_flags = np.zeros((2, component_count), np.uint64)
        # This capacity is large, but only the few memory pages that are written are ever committed.
        assignment_capacity = row_count * component_count if keep_assignments else 0
        workspace = _Workspace(
            features=features,
            operands=operands,
            transposed_operands=allocate_aligned_zeros(operand_width, BATCH_ROWS, self.weights.values.dtype),
            scores=allocate_aligned(component_count, BATCH_ROWS, self.dtype),
            partial_sums=allocate_aligned_zeros(component_count, padded_feature_count, self.dtype),
            max_scores=max_scores,
            row_scales=row_scales,
            normalizers=normalizers,
            components=np.empty(component_count + product.GROUP_SIZE, np.uint32),
            row_masks=row_masks,
            candidate_flags=candidate_flags,
            anchor_masks=np.zeros(row_count // BATCH_ROWS + 1, np.uint64),
            assignments=Assignments.allocate(assignment_capacity),
            assignment_count=np.zeros(1, np.intp),
        )
        return workspace, quantization


@kernel
def _execute_plan(
    values: np.ndarray,
    origin: np.ndarray,
    append_squares: bool,
    plan: anchors.ScoringPlan,
    weights: product.PackedWeights,
    ill_conditioned: np.ndarray,
    shortlist_margins: np.ndarray,
    workspace: _Workspace,
    quantization: _Quantization | None,
    thresholds: np.ndarray,
    min_threshold: float,
    mass: np.ndarray,
    is_deferred: np.ndarray,
) -> float:
    """Score the rows of `plan`, accumulate their statistics, and return their log-likelihood.

    Parameters
    ----------
    values : (T, D) rows.
    origin : (D,) subtracted from each row.
    append_squares : Whether the features also include the squares of the centered row.
    plan : Which rows to score, and against which components.
    weights : The model's slopes and offsets.
    ill_conditioned : Indices of the components that this precision cannot score.
    shortlist_margins : (K,) how many nats beyond its pruning threshold a component is still shortlisted.
    workspace : Scratch arrays. The weighted features are added to its `partial_sums`.
    quantization : The arrays for the int16 product, or None for floating point.
    thresholds : (K,) pruning thresholds, decreased in place.
    min_threshold : Lower bound of `thresholds`.
    mass : (K,) accumulates Σ_t γ_tk.
    is_deferred : (T,) output: true for the rows that this precision cannot score.
    """
    (
        features,
        operands,
        transposed_operands,
        scores,
        partial_sums,
        max_scores,
        row_scales,
        normalizers,
        components,
        row_masks,
        candidate_flags,
        anchor_masks,
        assignments,
        assignment_count,
    ) = workspace
    component_count = len(mass)
    row_indices = plan.row_indices
    log_likelihood = 0.0
    max_row_scale = np.inf if quantization is None else MAX_INT16_ROW_NORM / product.QUANTIZED_NORM
    for start in range(0, len(row_indices), BATCH_ROWS):
        stop = start + BATCH_ROWS if start + BATCH_ROWS < len(row_indices) else len(row_indices)
        _gather_features(values, origin, row_indices, start, stop, append_squares, features)
        if quantization is not None:
            product.quantize_rows(features, quantization.column_scales, quantization.quantized_features, row_scales)

        if start < plan.exhaustive_count:
            active_count = component_count
            for k in range(component_count):
                components[k] = k
        else:
            active_count = anchors.collect_candidates(plan, start, stop, anchor_masks, candidate_flags, components)
        product.compute_scores(
            weights, components, active_count, operands, row_scales, transposed_operands, scores, max_scores
        )
        deferred_mask = _defer_imprecise_rows(
            scores, max_scores, row_scales, max_row_scale, ill_conditioned, thresholds, stop - start
        )
        for row in range(stop - start):
            is_deferred[np.uint64(row_indices[start + row])] = (
                deferred_mask >> np.uint64(row)
            ) & sparse_softmax.UINT64_ONE
        if plan.rows_are_anchors:
            anchors.record_anchor_results(plan.anchor_results, start, scores, max_scores, thresholds, shortlist_margins)

        if quantization is not None and plan.needs_rescoring:
            rescoring_threshold = np.float32(sparse_softmax.RESCORING_THRESHOLD)
            active_count = sparse_softmax.prune_components(
                components, active_count, scores, max_scores, thresholds, rescoring_threshold, row_masks
            )
            sparse_softmax.rescore_top_scores(
                components,
                active_count,
                scores,
                max_scores,
                features,
                quantization.float_slopes,
                weights.offsets,
                quantization.rescoring_indices,
            )
        active_count = sparse_softmax.prune_components(
            components, active_count, scores, max_scores, thresholds, np.float32(0), row_masks
        )
        sparse_softmax.tighten_thresholds(components, active_count, scores, max_scores, thresholds, min_threshold)
        log_likelihood += sparse_softmax.exponentiate_scores(
            components, active_count, scores, max_scores, thresholds, normalizers
        )
        sparse_softmax.accumulate_statistics(
            components, active_count, row_masks, scores, normalizers, features, mass, partial_sums
        )
        if len(assignments.rows):
            assignment_count[0] = sparse_softmax.write_assignments(
                components, active_count, row_masks, scores, row_indices, start, assignments, assignment_count[0]
            )
    return log_likelihood


@kernel_subroutine
def _gather_features(
    values: np.ndarray,
    origin: np.ndarray,
    row_indices: np.ndarray,
    start: int,
    stop: int,
    append_squares: bool,
    features: np.ndarray,
) -> None:
    """Write values[row_indices[start:stop]] − origin to `features`, followed by its squares if `append_squares`."""
    dim = len(origin)
    for row in range(stop - start):
        source_row = np.uint64(row_indices[start + row])
        if stop + row < len(row_indices):  # prefetch the corresponding row of the next batch
            for d in range(0, dim, 16):
                simd.prefetch(values, row_indices[stop + row] * dim + d)
        for d in range(dim):
            features[row, d] = values[source_row, d] - origin[d]
        if append_squares:
            for d in range(dim):
                features[row, np.uint64(dim + d)] = features[row, d] * features[row, d]


@kernel_subroutine
def _defer_imprecise_rows(
    scores: np.ndarray,
    max_scores: np.ndarray,
    row_scales: np.ndarray,
    max_row_scale: float,
    ill_conditioned: np.ndarray,
    thresholds: np.ndarray,
    row_count: int,
) -> np.uint64:
    """Exclude from the batch the rows that this precision cannot score, and return their mask.

    Parameters
    ----------
    scores : (K, 64) scores of the batch.
    max_scores : (64,) a row is excluded if this is not finite. Set to infinity for each excluded row, so that all
        its posteriors are pruned.
    row_scales : (64,) quantization scale of each row.
    max_row_scale : A row with a larger scale is excluded.
    ill_conditioned : Component indices. A row within the threshold of one of them is excluded.
    thresholds : (K,) pruning thresholds.
    row_count : Number of valid rows. The remaining lanes are excluded too.
    """
    row_max = simd.load(max_scores, 0, BATCH_ROWS)
    finite_mask = simd.mask_greater_equal(row_max - row_max, 0)
    negated_scales = simd.zeros(row_scales, BATCH_ROWS) - simd.load(row_scales, 0, BATCH_ROWS)
    small_scale_mask = simd.mask_greater_equal(negated_scales, -max_row_scale)
    deferred_mask = ~(finite_mask & small_scale_mask & (~np.uint64(0) >> np.uint64(BATCH_ROWS - row_count)))
    for i in range(len(ill_conditioned)):
        k = ill_conditioned[i]
        threshold = (
            thresholds[k] if thresholds[k] > sparse_softmax.RESCORING_THRESHOLD else sparse_softmax.RESCORING_THRESHOLD
        )
        deferred_mask |= simd.mask_greater_equal(simd.load(scores, k * BATCH_ROWS, BATCH_ROWS) - row_max, -threshold)
    for row in range(BATCH_ROWS):
        if (deferred_mask >> np.uint64(row)) & sparse_softmax.UINT64_ONE:
            max_scores[row] = np.inf
    return deferred_mask
