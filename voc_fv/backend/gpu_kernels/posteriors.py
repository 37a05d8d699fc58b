"""Posterior sums in four launches per block, with no N x K matrix and no host synchronization."""

import math

import numpy as np
from triton import cdiv

from voc_fv.backend.array_kernels import SufficientStatistics, sum_over_blocks
from voc_fv.backend.centered_feature_map import CenteredFeatureMap
from voc_fv.backend.device import Array, Device
from voc_fv.backend.gpu_kernels.launching import Launcher
from voc_fv.backend.gpu_kernels.posterior_passes import compute_row_normalizers, merge_chunk_sums, sum_row_chunks
from voc_fv.backend.gpu_kernels.split_float16 import ROW_ALIGNMENT, SEGMENT_WIDTH, SplitFloat16, split_to_float16
from voc_fv.backend.gpu_kernels.tiles import TileConfig
from voc_fv.backend.linear_scores import LinearScores

WIDE_ROW_PANEL_WIDTH = 128  # columns per program, if whole rows do not fit in shared memory
MAX_CHUNK_ROWS = 4096  # the maximum number of rows that are summed in float32
MERGE_BLOCK_COMPONENTS = 16  # components per program of `merge_chunk_sums`
MERGE_BLOCK_COLUMNS = 64
MAX_ARRAY_SIZE = 2**30  # elements; the kernels use 32-bit offsets


class FusedPosteriorKernel:
    """Computes the posterior sums of `model` for float32 rows on `device`, using `launcher` and `tile_config`."""

    def __init__(self, model: LinearScores, device: Device, launcher: Launcher, tile_config: TileConfig) -> None:
        self.model = model
        self.launcher = launcher
        self.tile_config = tile_config
        component_count, feature_count = model.slopes.shape
        self.width, self.panel_width = _compute_padded_widths(feature_count, tile_config.max_resident_width)

        # Scale the feature columns to a common magnitude with powers of two, and the slopes by the inverse.
        column_scales = np.ldexp(1.0, -np.frexp(model.feature_magnitudes)[1].clip(-100, 100))
        self.column_scales = device.to_device(column_scales, np.float32)
        # `split_rows` computes a centered feature map itself, from its origin and whether it appends squares.
        self.centering: tuple[Array, bool] | None = None
        if isinstance(model.feature_map, CenteredFeatureMap):
            self.centering = (device.to_device(model.feature_map.origin, np.float32), model.feature_map.append_squares)
        self.duplicates = _find_duplicate_components(model, device) if model.hard_assignment else None

        # Dividing by log 2 converts the scores from nats to bits.
        slopes = device.to_device(model.slopes / (column_scales * math.log(2)), np.float32)
        self.slopes = split_to_float16(
            launcher, slopes, self.width, device.to_device(np.ones(feature_count), np.float32)
        )
        padded_component_count = self.slopes.row_scales.shape[0]
        padding = (0, padded_component_count - component_count)
        self.offsets = device.to_device(
            np.pad(model.offsets / math.log(2), padding, constant_values=-np.inf), np.float32
        )

        # Memory per row: its two float16 parts, and its fraction of the chunk sums.
        floats_per_row = self.width * (2 + padded_component_count // MAX_CHUNK_ROWS)
        self.block_row_count = min(device.get_block_row_count(floats_per_row), MAX_ARRAY_SIZE // floats_per_row)

    def compute_sums(self, vectors: Array) -> SufficientStatistics:
        """Return the posterior mass (K,), the weighted feature sums (K, L) and the log-likelihood of `vectors`."""
        mass, feature_sums, log_likelihood = sum_over_blocks(self._compute_block_sums, self.block_row_count, vectors)
        if self.duplicates:
            first_indices, fractions = self.duplicates
            mass = mass[first_indices] * fractions
            feature_sums = feature_sums[first_indices] * fractions[:, None]
        return mass, feature_sums, log_likelihood

    def _split_features(self, vectors: Array) -> SplitFloat16:
        """Return the scaled features of `vectors` (T, D) in split float16 form."""
        if self.centering:
            return split_to_float16(self.launcher, vectors, self.width, self.column_scales, *self.centering)
        return split_to_float16(
            self.launcher, self.model.feature_map(vectors, np.float32), self.width, self.column_scales
        )

    def _compute_block_sums(self, vectors: Array) -> SufficientStatistics:
        """Queue the four kernels for one block of `vectors` (T, D); return its mass, sums and log-likelihood."""
        launcher = self.launcher
        row_count = vectors.shape[0]
        component_count, feature_count = self.model.slopes.shape
        features = self._split_features(vectors)

        tile = self.tile_config.normalizer_tile
        padded_row_count = features.row_scales.shape[0]
        row_tile_count = padded_row_count // tile.row_count
        max_scores = launcher.allocate_array(padded_row_count)
        argmax = launcher.allocate_array(padded_row_count, np.int32)
        log_weights = launcher.allocate_array(padded_row_count)
        log_likelihoods = launcher.allocate_array(row_tile_count, np.float64)
        launcher.launch_kernel(
            compute_row_normalizers, (row_tile_count,),
            *features, *self.slopes, self.offsets,
            max_scores, argmax, log_weights, log_likelihoods, row_count, component_count,
            self.width, self.panel_width, tile.row_count, tile.component_count, self.model.hard_assignment,
            num_warps=tile.num_warps, num_stages=tile.num_stages,
        )  # fmt: skip

        tile = self.tile_config.sum_tile
        panel_count = self.width // self.panel_width
        component_tile_count = cdiv(component_count, tile.component_count)
        padded_component_count = component_tile_count * tile.component_count
        programs_per_chunk = component_tile_count * panel_count
        chunk_row_count = _compute_chunk_row_count(row_count, programs_per_chunk, launcher.multiprocessor_count)
        chunk_count = cdiv(row_count, chunk_row_count)
        chunk_exponents = launcher.allocate_array((chunk_count, padded_component_count))
        chunk_mass = launcher.allocate_array((chunk_count, padded_component_count))
        chunk_sums = launcher.allocate_array((chunk_count, padded_component_count, self.width))
        launcher.launch_kernel(
            sum_row_chunks, (component_tile_count, chunk_count, panel_count),
            *features, *self.slopes, self.offsets,
            max_scores, argmax, log_weights, chunk_exponents, chunk_mass, chunk_sums, row_count, chunk_row_count,
            self.width, self.panel_width, tile.row_count, tile.component_count, self.model.hard_assignment,
            num_warps=tile.num_warps, num_stages=tile.num_stages,
        )  # fmt: skip

        mass = launcher.allocate_array(component_count, np.float64)
        feature_sums = launcher.allocate_array((component_count, feature_count), np.float64)
        launcher.launch_kernel(
            merge_chunk_sums, (cdiv(component_count, MERGE_BLOCK_COMPONENTS), cdiv(feature_count, MERGE_BLOCK_COLUMNS)),
            chunk_exponents, chunk_mass, chunk_sums, self.column_scales, mass, feature_sums,
            chunk_count, padded_component_count, component_count, feature_count,
            self.width, MERGE_BLOCK_COMPONENTS, MERGE_BLOCK_COLUMNS,
        )  # fmt: skip
        return mass, feature_sums, log_likelihoods.sum() * math.log(2)


def _find_duplicate_components(model: LinearScores, device: Device) -> tuple[Array, Array] | None:
    """Return, for each component of `model`, the index of the first identical one and 1 / the number of them.

    Both arrays are (K,) and on `device`. Returns None if all offsets differ. The kernels assign a tied row to the
    first component, and these arrays redistribute it among identical components. Other exact ties are not split.
    """
    if len(np.unique(model.offsets)) == len(model.offsets):
        return None
    parameters = np.column_stack([model.slopes, model.offsets])
    _, first_indices, group_indices, group_sizes = np.unique(
        parameters, axis=0, return_index=True, return_inverse=True, return_counts=True
    )
    return device.to_device(first_indices[group_indices]), device.to_device(1 / group_sizes[group_indices])


def _compute_padded_widths(feature_count: int, max_resident_width: int) -> tuple[int, int]:
    """Return the padded row width for `feature_count` columns, and the panel width.

    The last segment is padded to 16, 32 or 64 columns. A row wider than `max_resident_width` has several panels.
    """
    full_segment_count, remainder = divmod(feature_count - 1, SEGMENT_WIDTH.value)
    width = full_segment_count * SEGMENT_WIDTH.value + max(2 ** remainder.bit_length(), 16)
    if width <= max_resident_width:
        return width, width
    return cdiv(feature_count, WIDE_ROW_PANEL_WIDTH) * WIDE_ROW_PANEL_WIDTH, WIDE_ROW_PANEL_WIDTH


def _compute_chunk_row_count(row_count: int, programs_per_chunk: int, multiprocessor_count: int) -> int:
    """Return a chunk size for `row_count` rows that is a multiple of `ROW_ALIGNMENT`.

    With `programs_per_chunk` programs each, the chunks fill a whole number of waves of `multiprocessor_count` programs.
    """
    wave_count = cdiv(cdiv(row_count, MAX_CHUNK_ROWS) * programs_per_chunk, multiprocessor_count)
    chunk_count = wave_count * multiprocessor_count // programs_per_chunk
    return cdiv(row_count, chunk_count * ROW_ALIGNMENT) * ROW_ALIGNMENT
