"""The three kernels that compute posterior sums from split rows. Scores are in bits, because a GPU computes 2^x.

Parameters that the kernels share:
    features_ptr, row_scales_ptr   The `SplitFloat16` features of the `row_count` rows, with `WIDTH` padded columns.
    slopes_ptr, slope_scales_ptr   The `SplitFloat16` slopes of the `component_count` components.
    offsets_ptr                    The score offset of each component; −∞ for padding.
    PANEL_WIDTH                    The columns per program. If it equals `WIDTH`, whole rows fit in shared memory.
    TILE_ROWS, TILE_COMPONENTS     The tile size.
    HARD_ASSIGNMENT                Whether a row's highest-scoring component gets a posterior of 1.
"""

import triton
import triton.language as tl

from voc_fv.backend.gpu_kernels.split_float16 import (
    SEGMENT_WIDTH,
    TARGET_EXPONENT,
    compute_power_of_two,
    extract_exponent,
    load_segments,
    multiply_segments,
    multiply_wide_rows,
    split_high_low,
)

MIN_SCORE = tl.constexpr(-3e38)  # replaces −∞ in a subtraction, where −∞ − (−∞) would be NaN
MIN_SUM_EXPONENT = tl.constexpr(-900.0)  # 2 to this power is representable in float64


@triton.jit(do_not_specialize=["row_count", "component_count"])
def compute_row_normalizers(
    features_ptr, row_scales_ptr, slopes_ptr, slope_scales_ptr, offsets_ptr,
    max_scores_ptr, argmax_ptr, log_weights_ptr, log_likelihoods_ptr, row_count, component_count,
    WIDTH: tl.constexpr, PANEL_WIDTH: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COMPONENTS: tl.constexpr,
    HARD_ASSIGNMENT: tl.constexpr,
):  # fmt: skip
    """Score one tile of rows against all components, with an online softmax (Milakov and Gimelshein 2018).

    Outputs:
        max_scores_ptr       The maximum score of each row.
        argmax_ptr           The component with that score.
        log_weights_ptr      log₂(that component's posterior × the row scale); −∞ for padding.
        log_likelihoods_ptr  The total log-likelihood of each tile.
    """
    rows = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    row_scales = tl.load(row_scales_ptr + rows)
    if PANEL_WIDTH == WIDTH:
        features = load_segments(features_ptr, rows, 0, WIDTH, WIDTH)
    max_scores = tl.full([TILE_ROWS], float("-inf"), tl.float32)
    argmax = tl.zeros([TILE_ROWS], tl.int32)
    normalizers = tl.full([TILE_ROWS], 1.0 if HARD_ASSIGNMENT else 0.0, tl.float32)
    for component_start in range(0, component_count, TILE_COMPONENTS):
        components = component_start + tl.arange(0, TILE_COMPONENTS)
        if PANEL_WIDTH == WIDTH:
            scores = multiply_segments(features, load_segments(slopes_ptr, components, 0, WIDTH, WIDTH))
        else:
            scores = multiply_wide_rows(features_ptr, rows, slopes_ptr, components, WIDTH)
        scores *= tl.load(slope_scales_ptr + components)[None, :]
        scores = tl.fma(scores, row_scales[:, None], tl.load(offsets_ptr + components)[None, :])
        tile_max = tl.max(scores, 1)
        is_new_max = tile_max > max_scores
        tile_argmax = tl.min(tl.where(scores == tile_max[:, None], components[None, :], 2**30), 1)
        argmax = tl.where(is_new_max, tile_argmax, argmax)
        if not HARD_ASSIGNMENT:
            shift = tl.maximum(tl.maximum(max_scores, tile_max), MIN_SCORE)
            normalizers = normalizers * tl.exp2(max_scores - shift) + tl.sum(tl.exp2(scores - shift[:, None]), 1)
        max_scores = tl.maximum(max_scores, tile_max)

    # A GPU's maximum ignores NaN, so propagate NaN explicitly for a row that is not finite.
    log_normalizers = tl.where(row_scales < float("inf"), tl.log2(normalizers), float("nan"))
    tl.store(max_scores_ptr + rows, max_scores)
    tl.store(argmax_ptr + rows, argmax)
    tl.store(
        log_weights_ptr + rows,
        tl.where(rows < row_count, extract_exponent(row_scales).to(tl.float32) - log_normalizers, float("-inf")),
    )
    log_likelihoods = max_scores.to(tl.float64) + log_normalizers.to(tl.float64)
    tl.store(log_likelihoods_ptr + tl.program_id(0), tl.sum(tl.where(rows < row_count, log_likelihoods, 0.0), 0))


@triton.jit(do_not_specialize=["row_count", "chunk_row_count"])
def sum_row_chunks(
    features_ptr, row_scales_ptr, slopes_ptr, slope_scales_ptr, offsets_ptr,
    max_scores_ptr, argmax_ptr, log_weights_ptr, chunk_exponents_ptr, chunk_mass_ptr, chunk_sums_ptr,
    row_count, chunk_row_count,
    WIDTH: tl.constexpr, PANEL_WIDTH: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COMPONENTS: tl.constexpr,
    HARD_ASSIGNMENT: tl.constexpr,
):  # fmt: skip
    """Sum γ and γ·row for one tile of components, one chunk of `chunk_row_count` rows and one panel of columns.

    `max_scores_ptr`, `argmax_ptr` and `log_weights_ptr` are the outputs of `compute_row_normalizers`.

    Outputs, for each chunk and component:
        chunk_exponents_ptr  The largest log₂(γ × row scale), rounded up. Scaling by it lets the posteriors use the
                             full float16 range, even for a component with almost no mass.
        chunk_mass_ptr       Σγ, divided by 2^(exponent − TARGET_EXPONENT).
        chunk_sums_ptr       Σγ·row, divided by the same factor.
    """
    components = tl.program_id(0) * TILE_COMPONENTS + tl.arange(0, TILE_COMPONENTS)
    chunk_index = tl.program_id(1)
    column_start = tl.program_id(2) * PANEL_WIDTH
    if not HARD_ASSIGNMENT:
        slope_scales = tl.load(slope_scales_ptr + components)
        offsets = tl.load(offsets_ptr + components)
        if PANEL_WIDTH == WIDTH:
            slopes = load_segments(slopes_ptr, components, 0, WIDTH, WIDTH)
    exponents = tl.full([TILE_COMPONENTS], MIN_SUM_EXPONENT, tl.float32)
    mass = tl.zeros([TILE_COMPONENTS], tl.float32)
    segment_sums = ()
    for start in tl.static_range(0, PANEL_WIDTH, SEGMENT_WIDTH):
        segment_sums += (
            tl.zeros(
                [TILE_COMPONENTS, SEGMENT_WIDTH if PANEL_WIDTH - start > SEGMENT_WIDTH else PANEL_WIDTH - start],
                tl.float32,
            ),
        )

    chunk_start = chunk_index * chunk_row_count
    chunk_stop = tl.minimum((chunk_index + 1) * chunk_row_count, row_count)
    for row_start in range(chunk_start, chunk_stop, TILE_ROWS):
        rows = tl.multiple_of(row_start, TILE_ROWS) + tl.arange(0, TILE_ROWS)
        features = load_segments(features_ptr, rows, column_start, PANEL_WIDTH, WIDTH)
        row_scales = tl.load(row_scales_ptr + rows)
        if HARD_ASSIGNMENT:
            relative_scores = float("-inf")
        else:
            if PANEL_WIDTH == WIDTH:
                scores = multiply_segments(slopes, features)
            else:
                scores = multiply_wide_rows(slopes_ptr, components, features_ptr, rows, WIDTH)
            scores = tl.fma(scores * slope_scales[:, None], row_scales[None, :], offsets[:, None])
            relative_scores = tl.minimum(scores - tl.load(max_scores_ptr + rows)[None, :], 0.0)
        # Use the stored argmax, not its recomputed score: for an outlier row, a difference in the last bit of the
        # score changes the posterior substantially.
        is_argmax = components[:, None] == tl.load(argmax_ptr + rows)[None, :]
        log_weights = tl.where(is_argmax, 0.0, relative_scores) + tl.load(log_weights_ptr + rows)[None, :]
        new_exponents = tl.maximum(exponents, tl.ceil(tl.max(log_weights, 1)))
        rescale_factors = tl.exp2(exponents - new_exponents)
        weights = tl.exp2(log_weights - (new_exponents - TARGET_EXPONENT)[:, None])
        exponents = new_exponents
        mass = mass * rescale_factors + tl.sum(
            weights * compute_power_of_two(-extract_exponent(row_scales))[None, :], 1
        )
        high, low = split_high_low(weights)
        new_sums = ()
        for index in tl.static_range(len(features)):
            # Start each tile's product from zero, and accumulate it outside the tensor cores, which truncate.
            low_terms = tl.dot(high, features[index][1])
            if not HARD_ASSIGNMENT:  # hard weights are powers of two, so their low part is zero
                low_terms = tl.dot(low, features[index][0], low_terms)
            new_sums += (
                tl.fma(segment_sums[index], rescale_factors[:, None], tl.dot(high, features[index][0], low_terms)),
            )
        segment_sums = new_sums

    output_rows = chunk_index * tl.num_programs(0) * TILE_COMPONENTS + components
    if column_start == 0:
        tl.store(chunk_exponents_ptr + output_rows, exponents)
        tl.store(chunk_mass_ptr + output_rows, mass)
    for index in tl.static_range(len(segment_sums)):
        columns = column_start + index * SEGMENT_WIDTH + tl.arange(0, segment_sums[index].shape[1])
        tl.store(chunk_sums_ptr + output_rows[:, None] * WIDTH + columns[None, :], segment_sums[index])


@triton.jit(do_not_specialize=["chunk_count", "padded_component_count", "component_count", "feature_count"])
def merge_chunk_sums(
    chunk_exponents_ptr, chunk_mass_ptr, chunk_sums_ptr, column_scales_ptr, total_mass_ptr, total_sums_ptr,
    chunk_count, padded_component_count, component_count, feature_count,
    WIDTH: tl.constexpr, BLOCK_COMPONENTS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    """Add the outputs of `sum_row_chunks` over `chunk_count` chunks, and divide the sums by `column_scales_ptr`.

    It writes `total_mass_ptr` (component_count,) and `total_sums_ptr` (component_count, feature_count). The chunks are
    added in order and in float64, so the result is bitwise reproducible.
    """
    components = tl.program_id(0) * BLOCK_COMPONENTS + tl.arange(0, BLOCK_COMPONENTS)
    columns = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    mask = (components < component_count)[:, None] & (columns < feature_count)[None, :]
    mass = tl.zeros([BLOCK_COMPONENTS], tl.float64)
    sums = tl.zeros([BLOCK_COMPONENTS, BLOCK_COLUMNS], tl.float64)
    for chunk_index in range(0, chunk_count):
        input_rows = chunk_index * padded_component_count + components
        exponents = (tl.load(chunk_exponents_ptr + input_rows) - TARGET_EXPONENT).to(tl.int64)
        factors = ((exponents + 1023) << 52).to(tl.float64, bitcast=True)  # 2^exponents
        mass += factors * tl.load(chunk_mass_ptr + input_rows).to(tl.float64)
        chunk_sums = tl.load(chunk_sums_ptr + input_rows[:, None] * WIDTH + columns[None, :], mask, 0.0)
        sums += factors[:, None] * chunk_sums.to(tl.float64)
    sums /= tl.load(column_scales_ptr + columns, columns < feature_count, 1.0).to(tl.float64)[None, :]
    tl.store(total_sums_ptr + components[:, None] * feature_count + columns[None, :], sums, mask)
    if tl.program_id(1) == 0:
        tl.store(total_mass_ptr + components, mass, components < component_count)
