"""Spatial pooling (Lazebnik, Schmid and Ponce 2006): one vector for each region of one or more grids.

The union of the grid lines partitions the image into tiles. Each descriptor belongs to one tile and is scored once. The
statistics of a region are the sum of the statistics of its tiles.
"""

from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import product
from typing import Annotated

import numpy as np
from pydantic import Field

from voc_fv.backend import Device
from voc_fv.backend.lattice import Lattice
from voc_fv.descriptors import Patches
from voc_fv.support.settings import NonEmptyTuple, Settings

DivisionCount = Annotated[int, Field(gt=0, le=64)]
GridShape = Annotated[tuple[DivisionCount, DivisionCount], Field(strict=False)]  # (row count, column count)


class Pooling(Settings):
    """The `pooling` section of a config."""

    grids: NonEmptyTuple[GridShape] = ((1, 1),)

    @property
    def region_count(self) -> int:
        """The total number of pooling regions in all grids."""
        return sum(row_count * column_count for row_count, column_count in self.grids)


class Tiling:
    """The partition of an image into tiles by all grids of `pooling`, for descriptors on `device`.

    Tiles are indexed in row-major order. `tiles_by_region` lists the tile indices of each pooling region.
    """

    def __init__(self, pooling: Pooling, device: Device) -> None:
        self.device = device
        row_counts, column_counts = zip(*pooling.grids, strict=True)
        self.top_edges = _compute_tile_edges(row_counts)
        self.left_edges = _compute_tile_edges(column_counts)
        tile_corners = list(product(self.top_edges, self.left_edges))
        self.tiles_by_region: list[list[int]] = []
        for row_count, column_count in pooling.grids:
            tile_regions = [(int(top * row_count), int(left * column_count)) for top, left in tile_corners]
            for region in product(range(row_count), range(column_count)):
                tile_indices = [index for index, tile_region in enumerate(tile_regions) if tile_region == region]
                self.tiles_by_region.append(tile_indices)

    def split_by_tile(self, patches: Patches, lattice: Lattice | None) -> Iterator[tuple[int, Patches, Lattice | None]]:
        """Yield the index of each non-empty tile, with its subset of `patches` and of their `lattice`, if any.

        The patch centers must be fractions of the image's width and height.
        """
        if len(self.top_edges) == len(self.left_edges) == 1:
            yield 0, patches, lattice
            return
        vectors, frames = patches
        # Round the edges to float32 like the patch centers, so that a center on an edge compares equal to it.
        row_indices = np.searchsorted(np.array(self.top_edges[1:], np.float32), frames[:, 1], side="right")
        column_indices = np.searchsorted(np.array(self.left_edges[1:], np.float32), frames[:, 0], side="right")
        tile_indices = row_indices * len(self.left_edges) + column_indices
        for tile_index in np.flatnonzero(np.bincount(tile_indices)):
            patch_indices = np.flatnonzero(tile_indices == tile_index)
            tile_vectors = self.device.xp.take(vectors, self.device.to_device(patch_indices), axis=0)
            tile_lattice = lattice.take(patch_indices) if lattice else None
            yield int(tile_index), Patches(tile_vectors, frames.take(patch_indices, axis=0)), tile_lattice


def _compute_tile_edges(division_counts: Iterable[int]) -> list[Fraction]:
    """Return the sorted, distinct start points of the intervals that divide [0, 1) by each of `division_counts`."""
    edges: set[Fraction] = set()
    for division_count in division_counts:
        edges.update(Fraction(index, division_count) for index in range(division_count))
    return sorted(edges)
