"""Patches of 4 x 4 square cells on a regular grid, whose step may be fractional.

A descriptor computes a feature map, with a few values per pixel. Filtering that map once gives the value of a cell at
every pixel, and the descriptor of a patch is then gathered from 16 of those values.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import pairwise
from typing import Annotated, ClassVar, NamedTuple

import numpy as np
from pydantic import Field

from voc_fv.backend import Array, Device
from voc_fv.backend.lattice import Lattice
from voc_fv.descriptors.base import Descriptor, Patches, RandomSubset
from voc_fv.support.settings import NonEmptyTuple

CELLS_PER_SIDE = 4
ANCHOR_SPACING_IN_CELLS = 0.75  # the distance between anchor patches, unless two grid steps are longer
MAX_ANCHOR_SPACING_IN_STEPS = 5  # beyond this, anchors cost almost nothing, and their candidate lists grow
BAND_PATCHES_PER_COLUMN = 48  # a block with a lattice has this many patches per pixel of the image's width
# Maps the (T,) index of each patch's first cell to (T, D) descriptors, and a (T,) mask of those to keep (None for all).
PatchGatherer = Callable[[Array], tuple[Array, Array | None]]
GathererFactory = Callable[[Array, Array, int, Device], PatchGatherer]  # the signature of `CellGrid._create_gatherer`


class CellFilter(NamedTuple):
    """The 1-D filter that pools pixels into a cell. It is applied along both axes."""

    taps: np.ndarray  # the coefficients, which sum to 1
    origin_index: int  # the index of the tap that is aligned with the output pixel
    center_offset: float  # the distance from the top left corner of that pixel to the center of the cell


class CellGrid(Descriptor):
    """The base class of descriptors with a patch every `step` pixels, at each of `cell_sizes` (in pixels)."""

    cell_sizes: NonEmptyTuple[Annotated[int, Field(gt=0, le=4096)]] = (4, 6, 8, 10)
    step: Annotated[float, Field(ge=1)] = 3.0

    drops_low_contrast_patches: ClassVar[bool] = False  # if true, the `PatchGatherer` returns a mask

    @abstractmethod
    def _compute_feature_maps(self, image: np.ndarray, device: Device) -> Iterator[Array]:
        """Yield an (H, W, C) feature map of `image` on `device` for each of `cell_sizes`, in order."""

    @abstractmethod
    def _create_gatherer(self, cells: Array, cell_offsets: Array, cell_size: int, device: Device) -> PatchGatherer:
        """Return the function that builds descriptors from `cells` of `cell_size` pixels.

        `cells` is the filtered feature map, of shape (pixel_count, C). `cell_offsets` holds the row indices of the
        16 cells of a patch, relative to its first cell.
        """

    def _get_patch_starts(self, image_length: int, cell_size: int) -> np.ndarray:
        """Return the pixel coordinate of each patch's first cell, along an axis of `image_length` pixels."""
        return compute_patch_starts(image_length, CELLS_PER_SIDE * cell_size, self.step)

    def _create_cell_filter(self, cell_size: int) -> CellFilter:
        """Return a box filter of `cell_size` pixels."""
        return CellFilter(np.full(cell_size, 1 / cell_size, np.float32), 0, cell_size / 2)

    @property
    def _has_lattices(self) -> bool:
        """Whether the grid is dense enough for anchor patches at any of `cell_sizes`."""
        return any(map(self._compute_anchor_spacing, self.cell_sizes))

    def _compute_anchor_spacing(self, cell_size: int) -> int:
        """Return the distance between anchor patches in pixels, or 0 if two grid steps exceed `cell_size`."""
        step_count = math.floor(ANCHOR_SPACING_IN_CELLS * cell_size / self.step)
        step_count = min(max(step_count, 2), MAX_ANCHOR_SPACING_IN_STEPS)
        spacing = math.ceil(step_count * self.step)
        return spacing if spacing <= cell_size else 0

    def get_lattice(self, frames: np.ndarray) -> Lattice | None:
        """Return the lattice of a block with (T, 3) `frames` of one cell size, or None if the grid is too sparse."""
        if not self._has_lattices:
            return None
        cell_size = round(2 ** float(frames[0, 2]))
        return Lattice(frames[:, :2], cell_size, self._compute_anchor_spacing(cell_size))

    def _compute_block_slices(self, frames: np.ndarray, device: Device, is_full_grid: bool = True) -> list[slice]:
        """Return the slices that split (T, 3) `frames`, of one cell size and in row-major order, into blocks.

        If `is_full_grid` and `device` uses lattices, a block is a horizontal band of the image. The boundaries of a
        band do not depend on which low-contrast patches were dropped.
        """
        if is_full_grid and device.uses_lattices and self._has_lattices:
            band_height = BAND_PATCHES_PER_COLUMN * self.step**2  # in pixels: there is one patch per step² pixels
            band_tops = np.arange(0, frames[-1, 1], band_height, dtype=np.float32)
            starts = np.unique(np.searchsorted(frames[:, 1], band_tops))
        else:
            starts = np.arange(0, len(frames), device.get_block_row_count(self.dim))
        return [slice(start, end) for start, end in pairwise([*starts.tolist(), len(frames)])]

    def split_into_blocks(self, patches: Patches, device: Device) -> Iterator[Patches]:
        """Split `patches` from `extract_patches` by cell size, then into blocks on `device` like `extract_blocks`."""
        y_changes, scale_changes = np.diff(patches.frames[:, 1:], axis=0).T
        scale_starts = 1 + np.flatnonzero((scale_changes != 0) | (y_changes < 0))
        vectors_by_scale = np.split(patches.vectors, scale_starts)
        frames_by_scale = np.split(patches.frames, scale_starts)
        for vectors, frames in zip(vectors_by_scale, frames_by_scale, strict=True):
            if len(frames):
                for rows in self._compute_block_slices(frames, device):
                    yield Patches(device.to_device(vectors[rows]), frames[rows])

    def compute_patch_sizes(self, frames: np.ndarray, height: int, width: int) -> np.ndarray:
        """Return the (T, 1) side lengths in pixels of the patches at (T, 3) `frames`."""
        return CELLS_PER_SIDE * np.exp2(frames[:, 2:])

    def count_patches(self, height: int, width: int) -> int:
        """Return the number of grid positions in an image of `height` x `width`, summed over `cell_sizes`."""
        return sum(
            len(self._get_patch_starts(height, cell_size)) * len(self._get_patch_starts(width, cell_size))
            for cell_size in self.cell_sizes
        )

    def extract_blocks(
        self, image: np.ndarray, device: Device, subset: RandomSubset | None = None
    ) -> Iterator[Patches]:
        """Yield the descriptors of `image`, or of a `subset` of its patches, in blocks of one cell size on `device`."""
        return self._extract_all_scales(image, device, subset, self._create_gatherer)

    def _extract_all_scales(
        self, image: np.ndarray, device: Device, subset: RandomSubset | None, create_gatherer: GathererFactory
    ) -> Iterator[Patches]:
        """Implement `extract_blocks` with the gatherers from `create_gatherer`, and drop the masked patches."""
        if not self.count_patches(*image.shape[:2]):
            return

        def iter_blocks_with_masks() -> Iterator[tuple[Patches, Array]]:
            for cell_size, feature_map in zip(self.cell_sizes, self._compute_feature_maps(image, device), strict=False):
                yield from self._extract_scale(feature_map, cell_size, device, subset, create_gatherer)

        if not self.drops_low_contrast_patches:
            yield from (patches for patches, _ in iter_blocks_with_masks())
            return
        for patches, keep_mask in device.copy_masks_to_host(iter_blocks_with_masks(), self.dim):
            indices = np.flatnonzero(keep_mask)
            if len(indices) == len(keep_mask):
                yield patches
            elif len(indices):
                vectors = device.xp.take(patches.vectors, device.to_device(indices), axis=0)
                yield Patches(vectors, patches.frames.take(indices, axis=0))

    def _extract_scale(
        self,
        feature_map: Array,
        cell_size: int,
        device: Device,
        subset: RandomSubset | None,
        create_gatherer: GathererFactory,
    ) -> Iterator[tuple[Patches, Array]]:
        """Yield the blocks of one `cell_size` from an (H, W, C) `feature_map`, each with a mask of the rows to keep."""
        height, width, channel_count = feature_map.shape
        tops = self._get_patch_starts(height, cell_size)
        lefts = self._get_patch_starts(width, cell_size)
        if len(tops) == 0 or len(lefts) == 0:
            return
        cell_filter = self._create_cell_filter(cell_size)
        cell_starts = cell_size * np.arange(CELLS_PER_SIDE)  # in pixels, relative to the first cell of a patch
        # If cells start on every second or third row only, the other rows need no filtering.
        row_stride = int(np.gcd.reduce(tops - tops[0], initial=cell_size))
        row_indices = np.arange(tops[0], tops[-1] + cell_starts[-1] + 1, row_stride)
        cells = device.kernels.apply_separable_filter(
            feature_map, cell_filter.taps, cell_filter.origin_index, row_indices
        )
        cells = device.xp.reshape(cells, (-1, channel_count))
        cell_offsets = device.to_device((cell_starts[:, None] // row_stride * width + cell_starts).ravel())
        gather_patches = create_gatherer(cells, cell_offsets, cell_size, device)

        first_cell_indices = ((tops[:, None] - tops[0]) // row_stride * width + lefts).ravel()
        center_offset = cell_filter.center_offset + cell_starts[-1] / 2
        frames = create_grid_frames(lefts + center_offset, tops + center_offset, cell_size)
        if subset:
            indices = subset.sample_indices(len(first_cell_indices))
            first_cell_indices = first_cell_indices[indices]
            frames = frames[indices]

        for rows in self._compute_block_slices(frames, device, is_full_grid=subset is None):
            vectors, keep_mask = gather_patches(device.to_device(first_cell_indices[rows]))
            yield Patches(vectors, frames[rows]), keep_mask


@lru_cache(maxsize=256)
def compute_patch_starts(image_length: int, patch_length: int, step: float) -> np.ndarray:
    """Return the multiples of `step`, rounded to pixels, at which a patch of `patch_length` fits in `image_length`."""
    patch_count = math.floor((image_length - patch_length) / step + 1e-9) + 1
    starts = np.floor(np.arange(max(patch_count, 0)) * step + 0.5).astype(np.int64)
    starts.flags.writeable = False  # callers share the cached array
    return starts


def create_grid_frames(centers_x: np.ndarray, centers_y: np.ndarray, scale: float) -> np.ndarray:
    """Return the (T, 3) frames (x, y, log₂ `scale`) of the grid `centers_y` x `centers_x`, in row-major order."""
    frames = np.empty((len(centers_y), len(centers_x), 3), np.float32)
    frames[..., 0] = centers_x
    frames[..., 1] = centers_y[:, None]
    frames[..., 2] = math.log2(scale)
    return frames.reshape(-1, 3)
