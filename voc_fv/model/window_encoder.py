"""Computes the Fisher vectors and the scores of an image's windows, from the statistics of a grid of cells."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import accumulate
from math import prod
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from voc_fv.backend import Device
from voc_fv.backend.assignments import Assignments
from voc_fv.descriptors import DescriptorExtractor, OutputCache
from voc_fv.encoders.fisher import BoundFisher
from voc_fv.encoders.windows import GRID_SIZE, Windows
from voc_fv.images.views import Views
from voc_fv.model.channel import FittedChannel
from voc_fv.model.patch_assignments import AssignedPatches, AssignmentEncoder
from voc_fv.store import InMemoryOutputCache
from voc_fv.support.stored_fields import stored_as

if TYPE_CHECKING:  # Numba is slow to import, so the kernels are imported where they are called.
    from voc_fv.backend.cpu_kernels.patch_statistics import CellVectors

MIN_POSTERIOR = 0.02  # smaller posteriors would only add negligible components to the sparse cell vectors


@dataclass(frozen=True)
class WindowWeights:
    """The window classifiers. Class c's score gains `fusion_weights`[c] times the maximum of `weights`[c]·window
    vector.
    """

    weights: np.ndarray = stored_as("weights")  # (C, D)
    fusion_weights: np.ndarray = stored_as("shares")  # (C,)


class CellGrid(NamedTuple):
    """One image in one channel, encoded on a square grid with `GRID_SIZE` cells on each side."""

    patches: AssignedPatches  # all patches, with the posteriors of at least MIN_POSTERIOR
    patch_cells: np.ndarray  # (T, 2) the grid row and column of each patch
    vectors: "CellVectors"

    def sum_rectangle(self, rectangle: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the (K,) posterior mass and (K, L) raw vector of `rectangle`, and a (T,) mask of its patches.

        `rectangle` is (top, left, bottom, right), in cells.
        """

        def is_inside(cells: np.ndarray) -> np.ndarray:
            return np.asarray(((cells >= rectangle[:2]) & (cells < rectangle[2:])).all(axis=1))

        _, component_starts, cell_indices, masses, values = self.vectors
        components = np.arange(len(component_starts) - 1)
        entries = np.flatnonzero(is_inside(np.column_stack(np.divmod(cell_indices, GRID_SIZE))))
        is_of_component = components[:, None] == np.repeat(components, np.diff(component_starts))[entries]
        return is_of_component @ masses[entries], is_of_component @ values[entries], is_inside(self.patch_cells)


class WindowEncoder:
    """Encodes windows. A window's vector concatenates each channel's unit vector, weighted as in `Embedder`.

    Parameters
    ----------
    settings : the windows' geometry, and the names of their channels
    channels : the fitted channels, by name
    output_cache : the default cache of a network's outputs
    """

    def __init__(
        self, settings: Windows, channels: Mapping[str, FittedChannel], output_cache: OutputCache | None = None
    ) -> None:
        from voc_fv.backend.cpu_kernels.patch_statistics import get_padded_width

        window_channels = [channels[name] for name in settings.channels]
        self.regions = settings.regions  # (windows, R, 4) the pooling rectangles of each window
        self.encoders = [AssignmentEncoder(channel) for channel in window_channels]
        self._descriptors = [channel.settings.descriptor for channel in window_channels]
        self._output_cache = output_cache
        channel_weights = np.array([channel.settings.weight for channel in window_channels])
        self._scales = np.sqrt(channel_weights / channel_weights.sum()).tolist()
        self._shapes = [
            (len(channel.vocabulary), self.regions.shape[1], get_padded_width(2 * channel.shape.block_size))
            for channel in window_channels
        ]
        *self._offsets, self.dim = accumulate((int(prod(shape)) for shape in self._shapes), initial=0)

    def encode_cells(self, image: np.ndarray, output_cache: OutputCache | None = None) -> list[CellGrid]:
        """Return the cell grid of `image` in each channel. `output_cache` overrides the encoder's default cache."""
        output_cache = output_cache or self._output_cache or InMemoryOutputCache()
        return [
            _encode_cell_grid(encoder, descriptor.with_output_cache(output_cache), image)
            for encoder, descriptor in zip(self.encoders, self._descriptors, strict=True)
        ]

    def compute_vectors(self, grids: list[CellGrid], window_indices: np.ndarray) -> np.ndarray:
        """Return the (len(window_indices), dim) vectors of those windows, from the `grids` of `encode_cells`."""
        from voc_fv.backend.cpu_kernels.patch_statistics import write_window_vectors

        vectors = np.empty((len(window_indices), self.dim), np.float32)
        for grid, offset, scale in zip(grids, self._offsets, self._scales, strict=True):
            write_window_vectors(grid.vectors, self.regions[window_indices], scale, vectors, offset)
        return vectors

    def split_by_channel(self, vector: np.ndarray) -> list[np.ndarray]:
        """Split a window's (dim,) `vector` into a (K, R, entries) array for each channel, without the padding."""
        segments = zip(np.split(vector, self._offsets[1:]), self._shapes, self.encoders, strict=True)
        return [
            segment.reshape(shape)[..., : 2 * encoder.bound_encoder.shape.block_size]
            for segment, shape, encoder in segments
        ]

    def score_windows(self, grids: list[CellGrid], weights: np.ndarray) -> np.ndarray:
        """Return the (windows, C) products of all windows of `grids` with the (C, dim) `weights`, without biases."""
        from voc_fv.backend.cpu_kernels.patch_statistics import compute_window_scores

        channel_scores = [
            scale * compute_window_scores(grid.vectors, self.regions, weights, offset)
            for grid, offset, scale in zip(grids, self._offsets, self._scales, strict=True)
        ]
        return np.sum(channel_scores, axis=0)


def _encode_cell_grid(encoder: AssignmentEncoder, extractor: DescriptorExtractor, image: np.ndarray) -> CellGrid:
    """Encode the patches that `extractor` gives for `image`, and sum their Fisher vectors in each grid cell."""
    from voc_fv.backend.cpu_kernels.patch_statistics import compute_cell_vectors

    fisher_encoder = cast(BoundFisher, encoder.bound_encoder)
    encoded = encoder.encode_patches(extractor, Views(), image)
    patches = _concatenate_patches(encoded.blocks, fisher_encoder.shape.block_size)
    patch_cells = (patches.boxes[:, 1::-1] * GRID_SIZE).astype(np.intp).clip(0, GRID_SIZE - 1)
    vectors = compute_cell_vectors(
        patches.assignments, patches.vectors, patch_cells, GRID_SIZE, fisher_encoder.stacked_parameters
    )
    return CellGrid(patches, patch_cells, vectors)


def _concatenate_patches(blocks: list[AssignedPatches], dim: int) -> AssignedPatches:
    """Merge `blocks` of `dim`-dimensional descriptors, which may be none, dropping posteriors below `MIN_POSTERIOR`."""
    vectors = [np.empty((0, dim), np.float32)]
    boxes = [np.empty((0, 4), np.float32)]
    assignments = [Assignments.allocate(0)]
    row_offset = 0
    for block in blocks:
        retained = block.assignments.take(np.flatnonzero(block.assignments.posteriors >= MIN_POSTERIOR))
        assignments.append(retained._replace(rows=retained.rows + np.uint32(row_offset)))
        vectors.append(block.vectors)
        boxes.append(block.boxes)
        row_offset += len(block.vectors)
    return AssignedPatches(0, np.concatenate(vectors), np.concatenate(boxes), Assignments.concatenate(assignments))


def create_best_window_scorer(
    create_encoder: Callable[[], WindowEncoder], weights: np.ndarray, _device: Device
) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from an image to its (C,) maximum window scores under the (C, dim) `weights`.

    With the first two arguments bound, this is a `Task`. It runs on the CPU, whatever the device.
    """
    encoder = create_encoder()
    return lambda image: encoder.score_windows(encoder.encode_cells(image), weights).max(axis=0)
