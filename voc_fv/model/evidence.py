"""Attributes a class's score to the patches (Lapuschkin et al. 2016), and rasterizes the result as a heatmap.

Entry j of the normalized vector φ adds the relevance R_j = w_j·φ_j to the score. Before normalization it was z_j, a sum
over the patches, and R_j is divided among them in proportion to their terms of z_j. Where the terms nearly cancel, that
would give huge attributions of both signs, so only R_j·z_j² / (z_j² + ε²) is divided in that way. The rest of a
component's relevance is divided in proportion to its posteriors. Relevance that belongs to no patch, such as that of a
Fisher vector's weight terms, is spread uniformly over the image.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from voc_fv.backend import create_cpu_device
from voc_fv.backend.threads import limit_blas_to_one_thread
from voc_fv.config import Config
from voc_fv.descriptors import OutputCache, Precomputed
from voc_fv.encoders.base import PosteriorEncoder
from voc_fv.images import resize_image
from voc_fv.model.channel import FittedChannel
from voc_fv.model.embedder import Embedder
from voc_fv.model.patch_assignments import AssignmentEncoder, EncodedPatches
from voc_fv.model.window_encoder import CellGrid, WindowEncoder, WindowWeights
from voc_fv.store import InMemoryOutputCache

RELATIVE_STABILIZER = 0.1  # ε², as a fraction of the component's mean z²


def get_unexplainable_reason(config: Config) -> str:
    """Return a message that says why a model with `config` cannot be explained, or "" if it can."""
    for channel in config.all_channels.values():
        if isinstance(channel.descriptor, Precomputed):
            return "This model takes precomputed descriptors, so it has no image to draw evidence on."
        if not channel.encoder.is_linear:
            return (
                f"This model cannot be explained, since the encoder {channel.encoder.kind} is not a mean over the "
                "patches. encoder.kind must be fisher, dirichlet, vlad or bow."
            )
    return ""


class PatchAttributions(NamedTuple):
    boxes: np.ndarray  # (T, 4) as in `AssignedPatches`
    values: np.ndarray  # (T,) each patch's contribution to the score


class Explainer:
    """Computes the `Evidence` of images on the CPU, for a model for which `get_unexplainable_reason` gives no reason.

    Parameters
    ----------
    channels : the model's channels, by name
    weights, biases : (C, D) and (C,), of its whole-image classifiers
    windows : the encoder and the weights of its window classifiers, or None
    """

    def __init__(
        self,
        channels: Mapping[str, FittedChannel],
        weights: np.ndarray,
        biases: np.ndarray,
        windows: tuple[WindowEncoder, WindowWeights] | None,
    ) -> None:
        self.embedder = Embedder(channels, create_cpu_device(1))
        self.encoders = [AssignmentEncoder(channel) for channel in channels.values()]
        self.weights = weights
        self.biases = biases
        self.windows = windows

    def __call__(self, image: np.ndarray, output_cache: OutputCache | None = None) -> "Evidence":
        """Encode `image`, which is already resized for the model. `output_cache` holds a network's outputs."""
        with limit_blas_to_one_thread():
            return Evidence(self, image, output_cache or InMemoryOutputCache())


class Evidence:
    """One image, encoded once, from which the attributions of any class are computed. `scores` is (C,)."""

    def __init__(self, explainer: Explainer, image: np.ndarray, output_cache: OutputCache) -> None:
        self._explainer = explainer
        self._image_shape = image.shape[:2]
        self.encoded_channels: list[EncodedPatches] = []
        self._raw_vectors = []
        for encoder, channel in zip(explainer.encoders, explainer.embedder.channels.values(), strict=True):
            extractor = channel.settings.descriptor.with_output_cache(output_cache)
            encoded = encoder.encode_patches(extractor, channel.settings.augment.test, image)
            self.encoded_channels.append(encoded)
            self._raw_vectors.append(encoder.channel_encoder.assemble_vector(encoded.statistics_by_region))
        self._vector = explainer.embedder.fuse_channels(self._raw_vectors)
        self.scores = explainer.weights @ self._vector + explainer.biases
        if explainer.windows:
            window_encoder, window_weights = explainer.windows
            self._cell_grids = window_encoder.encode_cells(image, output_cache)
            window_scores = window_encoder.score_windows(self._cell_grids, window_weights.weights)
            self.best_windows = window_scores.argmax(axis=0)
            self.scores += window_weights.fusion_weights * window_scores.max(axis=0)

    def compute_heatmap(self, class_index: int, height: int, width: int) -> np.ndarray:
        """Return a (`height`, `width`) float32 heatmap, which sums to the score of `class_index` minus its bias."""
        heatmap = _rasterize_attributions(list(self.iter_attributions(class_index)), *self._image_shape)
        heatmap = resize_image(heatmap * np.float32(heatmap.size / (height * width)), height, width)
        expected_sum = self.scores[class_index] - self._explainer.biases[class_index]
        heatmap += (expected_sum - heatmap.sum(dtype=np.float64)) / heatmap.size
        return heatmap

    def iter_attributions(self, class_index: int) -> Iterator[PatchAttributions]:
        """Yield every patch's contribution to the score of `class_index`: by channel, and then for the best window."""
        channel_starts = np.cumsum([len(raw_vector) for raw_vector in self._raw_vectors])[:-1]
        relevances = np.split(self._explainer.weights[class_index] * self._vector, channel_starts)
        channels = zip(self._explainer.encoders, self.encoded_channels, self._raw_vectors, relevances, strict=True)
        for encoder, encoded, raw_vector, relevance in channels:
            yield from _iter_channel_attributions(encoder, encoded, raw_vector, relevance)
        if self._explainer.windows:
            window_encoder, window_weights = self._explainer.windows
            best_window = self.best_windows[class_index]
            window_vector = window_encoder.compute_vectors(self._cell_grids, best_window[None])[0]
            class_weights = window_weights.fusion_weights[class_index] * window_weights.weights[class_index]
            relevances = window_encoder.split_by_channel(class_weights * window_vector)
            for encoder, grid, relevance in zip(window_encoder.encoders, self._cell_grids, relevances, strict=True):
                yield from _iter_window_attributions(encoder, grid, window_encoder.regions[best_window], relevance)


def _iter_channel_attributions(
    encoder: AssignmentEncoder, encoded: EncodedPatches, raw_vector: np.ndarray, relevance: np.ndarray
) -> Iterator[PatchAttributions]:
    """Yield the attributions of each block of `encoded`, for one channel's (dim,) `raw_vector` and `relevance`."""
    shape = encoder.bound_encoder.shape
    region_vectors = raw_vector.reshape(-1, shape.dim)
    region_relevances = relevance.reshape(-1, shape.dim)
    rules_by_tile: dict[int, np.ndarray] = {}
    for region, statistics in encoded.statistics_by_region.items():
        sums = shape.group_by_word(region_vectors[region]).astype(np.float64) * statistics.row_count
        rule = _compute_attribution_rule(
            encoder.bound_encoder, shape.group_by_word(region_relevances[region]), sums, statistics.mass
        )
        for tile in encoder.channel_encoder.tiling.tiles_by_region[region]:
            rules_by_tile[tile] = rules_by_tile.get(tile, 0) + rule
    scorers_by_tile = {tile: encoder.create_patch_scorer(rule) for tile, rule in rules_by_tile.items()}
    for block in encoded.blocks:
        yield PatchAttributions(block.boxes, scorers_by_tile[block.tile](block))


def _iter_window_attributions(
    encoder: AssignmentEncoder, grid: CellGrid, regions: np.ndarray, relevance: np.ndarray
) -> Iterator[PatchAttributions]:
    """Yield the attributions of the patches of `grid` in each of the (R, 4) `regions` of one window.

    `relevance` is (K, R, entries), for one channel.
    """
    patches = grid.patches
    entry_count = relevance.shape[2]
    for region, rectangle in enumerate(regions):
        mass, sums, is_inside = grid.sum_rectangle(rectangle)
        rule = _compute_attribution_rule(encoder.bound_encoder, relevance[:, region], sums[:, :entry_count], mass)
        inside_assignments = patches.assignments.take(is_inside[patches.assignments.rows])
        values = encoder.create_patch_scorer(rule)(patches._replace(assignments=inside_assignments))
        yield PatchAttributions(patches.boxes[is_inside], values[is_inside])


def _compute_attribution_rule(
    encoder: PosteriorEncoder, relevance: np.ndarray, sums: np.ndarray, mass: np.ndarray
) -> np.ndarray:
    """Return a row for each component, of slopes followed by an offset, for `create_patch_scorer`.

    Parameters
    ----------
    encoder : the encoder that computed `sums`
    relevance : (K, entries) the R_j of one region
    sums : (K, entries) its z_j, not divided by the patch count
    mass : (K,) the sum of each component's posteriors
    """
    squares = sums * sums
    denominators = squares + RELATIVE_STABILIZER * squares.mean(axis=1, keepdims=True)
    weights = np.divide(relevance * sums, denominators, out=np.zeros_like(sums), where=denominators > 0)
    slopes, offsets = encoder.apply_adjoint(weights)
    remainders = relevance.sum(axis=1) - np.vecdot(weights, sums)
    remainders_per_mass = np.divide(remainders, mass, out=np.zeros_like(remainders), where=mass > 0)
    return np.column_stack([slopes, offsets + remainders_per_mass])


def _rasterize_attributions(attributions: list[PatchAttributions], height: int, width: int) -> np.ndarray:
    """Return a (`height`, `width`) float32 image in which each value of `attributions` is spread over its box.

    Each box adds four corners to a difference image, whose integral image is the result.
    """
    if not attributions:
        return np.zeros((height, width), np.float32)
    import cv2

    boxes = np.concatenate([block.boxes for block in attributions])
    values = np.concatenate([block.values for block in attributions])
    top, bottom = _compute_pixel_ranges(boxes[:, 1], boxes[:, 3], height)
    left, right = _compute_pixel_ranges(boxes[:, 0], boxes[:, 2], width)
    densities = values / ((bottom - top) * (right - left))
    differences = np.zeros((height + 1) * (width + 1))
    for rows, columns, sign in ((top, left, 1), (top, right, -1), (bottom, left, -1), (bottom, right, 1)):
        np.add.at(differences, rows * (width + 1) + columns, sign * densities)
    difference_image = differences.reshape(height + 1, width + 1)[:-1, :-1]
    return cv2.integral(difference_image)[1:, 1:].astype(np.float32)  # several times as fast as two calls of cumsum


def _compute_pixel_ranges(centers: np.ndarray, sizes: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and stop pixels of non-empty intervals, for `centers` and `sizes` in fractions of `side`."""
    starts = ((centers - sizes / 2) * side + 0.5).astype(np.intp).clip(0, side - 1)
    stops = ((centers + sizes / 2) * side + 0.5).astype(np.intp).clip(starts + 1, side)
    return starts, stops
