"""The steps from an item to one channel's raw vector, for every caller: extract, project, encode and pool.

After extraction, a patch's center is expressed in fractions of its image's width and height.
"""

import operator
from collections.abc import Iterable, Iterator
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from voc_fv.backend import Device
from voc_fv.backend.lattice import MIN_LATTICE_ROWS, Lattice
from voc_fv.descriptors import DescriptorExtractor, Patches
from voc_fv.descriptors.base import ExtractFunction
from voc_fv.encoders import BoundEncoder
from voc_fv.encoders.pooling import Pooling, Tiling
from voc_fv.images.views import Views
from voc_fv.sources import Item
from voc_fv.vocabularies.projection import Projector

EncoderStatistics = Any  # a `BoundEncoder`'s sufficient statistics for a set of patches, which support `+`


class PatchBlock(NamedTuple):
    """Patches to encode, with their lattice if they have one that the device can use."""

    patches: Patches
    lattice: Lattice | None = None


def prepare_blocks(
    extractor: DescriptorExtractor, blocks: Iterable[Patches], shape: tuple[int, ...], device: Device
) -> Iterator[PatchBlock]:
    """Yield each of `blocks`, which `extractor` took from an image of `shape`, with normalized frames.

    A block of at least `MIN_LATTICE_ROWS` patches also gets its lattice, if `device` uses lattices.
    """
    for patches in blocks:
        uses_lattice = device.uses_lattices and len(patches.frames) >= MIN_LATTICE_ROWS
        normalized_patches = extractor.normalize_frames(patches, *shape[:2])
        yield PatchBlock(normalized_patches, extractor.get_lattice(patches.frames) if uses_lattice else None)


def extract_descriptors(
    extractor: DescriptorExtractor,
    views: Views,
    item: Item,
    device: Device,
    extract_projected: ExtractFunction | None = None,
) -> Iterator[PatchBlock]:
    """Lazily yield the blocks of descriptors that `extractor` computes on `device` for each of the `views` of `item`.

    `extract_projected`, if given, replaces the extractor's own extraction of a view.
    """
    for view in extractor.iter_views(item, views):
        blocks = extract_projected(view) if extract_projected else extractor.extract_blocks(view, device)
        yield from prepare_blocks(extractor, blocks, view.shape, device)


def sample_descriptors(
    extractor: DescriptorExtractor, seed: int, device: Device, item: Item, sample_size: int, item_index: int
) -> Patches:
    """Return at most `sample_size` random descriptors of `item`, with normalized frames, for fitting a vocabulary.

    The generator is seeded by `seed` and the training set index `item_index`, so the order of execution is irrelevant.
    """
    rng = np.random.default_rng([seed, item_index])
    return extractor.normalize_frames(extractor.sample_patches(item, device, sample_size, rng), *item.shape[:2])


class ChannelEncoder:
    """Projects descriptors with `project`, encodes them with `bound_encoder`, and pools them by region on `device`."""

    def __init__(self, project: Projector, bound_encoder: BoundEncoder, pooling: Pooling, device: Device) -> None:
        self.project = project
        self.bound_encoder = bound_encoder
        self.device = device
        self.tiling = Tiling(pooling, device)
        self.dim = pooling.region_count * bound_encoder.shape.dim

    def encode(self, blocks: Iterable[PatchBlock]) -> np.ndarray:
        """Return the (dim,) raw vector of one image's `blocks`. A region with no descriptors gets zeros."""
        statistics_by_tile: dict[int, EncoderStatistics] = {}
        for tile, patches, lattice in self.project_and_split(blocks):
            statistics_by_tile[tile] = self.bound_encoder.accumulate_statistics(
                statistics_by_tile.get(tile), patches.vectors, lattice
            )
        return self.assemble_vector(self.pool_regions(statistics_by_tile))

    def project_and_split(self, blocks: Iterable[PatchBlock]) -> Iterator[tuple[int, Patches, Lattice | None]]:
        """Project `blocks`, and yield (tile index, patches, lattice) for each block's patches in each pooling tile."""
        for patches, lattice in _merge_small_blocks(blocks, self.device):
            yield from self.tiling.split_by_tile(Patches(self.project(patches), patches.frames), lattice)

    def pool_regions(self, statistics_by_tile: dict[int, EncoderStatistics]) -> dict[int, EncoderStatistics]:
        """Return the sum of `statistics_by_tile` over each region that has descriptors, by region index."""
        statistics_by_region = {}
        for region, tiles in enumerate(self.tiling.tiles_by_region):
            tile_statistics = [statistics_by_tile[tile] for tile in tiles if tile in statistics_by_tile]
            if tile_statistics:
                statistics_by_region[region] = reduce(operator.add, tile_statistics)
        return statistics_by_region

    def assemble_vector(self, statistics_by_region: dict[int, EncoderStatistics]) -> np.ndarray:
        """Return the (dim,) raw vector for `statistics_by_region`, with zeros for the missing regions."""
        vector = np.zeros((len(self.tiling.tiles_by_region), self.bound_encoder.shape.dim), np.float32)
        for region, statistics in statistics_by_region.items():
            vector[region] = self.device.to_numpy(self.bound_encoder.compute_vector(statistics))
        return vector.ravel()


def _merge_small_blocks(blocks: Iterable[PatchBlock], device: Device) -> Iterator[PatchBlock]:
    """Concatenate consecutive `blocks` up to the minimum block size of `device`. One with a lattice is never merged.

    Each scale of a thumbnail has too few rows to amortize the overhead of the calls that follow.
    """
    pending: list[Patches] = []
    for patches, lattice in blocks:
        if not lattice:
            pending.append(patches)
        pending_row_count = sum(len(block.frames) for block in pending)
        if pending and (lattice or pending_row_count >= device.get_min_block_row_count(patches.vectors.shape[1])):
            yield PatchBlock(Patches.concatenate(pending, device.xp))
            pending.clear()
        if lattice:
            yield PatchBlock(patches, lattice)
    if pending:
        yield PatchBlock(Patches.concatenate(pending, device.xp))
