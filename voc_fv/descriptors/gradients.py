"""Dense histograms of gradient orientations: the base class of HOG and SIFT.

Each pixel adds its gradient magnitude to the bins of its gradient orientation, in the cells around it.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from voc_fv.backend import Array, Device
from voc_fv.backend.projection import Projection
from voc_fv.descriptors.base import ExtractFunction, Patches, RandomSubset, convert_to_float32
from voc_fv.descriptors.grid import CELLS_PER_SIDE, CellGrid, PatchGatherer

HistogramKernel = Callable[..., tuple[Array, Array]]  # has the signature of the kernel `compute_patch_histograms`


class GradientHistograms(CellGrid):
    """A descriptor with one histogram of `orientations` bins per cell.

    Entries are clipped at `clip` times the L2 norm. The descriptor is then L2-normalized or, with `root`, L1-normalized
    and square-rooted. A patch whose mean gradient magnitude is below `min_gradient` is dropped. `mirror` makes the
    descriptors invariant to a horizontal flip.
    """

    orientations: Annotated[int, Field(ge=2, le=64)] = 9
    clip: Annotated[float, Field(gt=0, le=1)] = 0.2
    root: bool = True
    min_gradient: Annotated[float, Field(ge=0, le=1)] = 0.001
    mirror: bool = False

    drops_low_contrast_patches = True

    @model_validator(mode="after")
    def _validate_mirror_orientations(self) -> Self:
        """With `mirror`, the mirror image of each orientation bin must be a bin too."""
        if self.mirror and self.orientations % 2:
            raise ValueError(
                f"descriptor.mirror: needs an even descriptor.orientations, such as 8; got {self.orientations}"
            )
        return self

    @property
    def _has_lattices(self) -> bool:
        """False with `mirror`, which may flip only one of two adjacent patches, so that they are not similar."""
        return not self.mirror and super()._has_lattices

    def _compute_cell_weights(self, cell_size: int) -> np.ndarray:
        """Return the (4, 4) weights of the cells of a patch, for cells of `cell_size` pixels."""
        return np.ones((CELLS_PER_SIDE, CELLS_PER_SIDE))

    @property
    def dim(self) -> int:
        return CELLS_PER_SIDE**2 * self.orientations

    def _create_gatherer(
        self,
        cells: Array,
        cell_offsets: Array,
        cell_size: int,
        device: Device,
        histogram_kernel: HistogramKernel | None = None,
    ) -> PatchGatherer:
        """Return a function that gives each patch's normalized histograms, and whether it reaches `min_gradient`.

        `histogram_kernel` replaces the device's `compute_patch_histograms`. See the base class for the other
        parameters.
        """
        weights = device.to_device(
            np.repeat(self._compute_cell_weights(cell_size).ravel(), self.orientations), np.float32
        )
        kernel = histogram_kernel or device.kernels.compute_patch_histograms

        def gather_patches(first_cell_indices: Array) -> tuple[Array, Array]:
            vectors, magnitude_sums = kernel(cells, first_cell_indices, cell_offsets, weights, self.clip, self.root)
            return vectors, magnitude_sums >= self.min_gradient * CELLS_PER_SIDE**2

        return gather_patches

    def extract_blocks(
        self, image: np.ndarray, device: Device, subset: RandomSubset | None = None
    ) -> Iterator[Patches]:
        """Yield the descriptors of `image`, or of a `subset` of its patches, in blocks on `device`.

        With `mirror`, a patch whose gradients point mostly left gets the descriptor and the frame that it has in the
        flipped image. An image and its mirror image then have the same descriptors, as in RIDE (Xie et al. 2015).
        """
        return (patches for patches, _ in self.extract_with_source_frames(image, device, subset))

    def extract_with_source_frames(
        self, image: np.ndarray, device: Device, subset: RandomSubset | None = None
    ) -> Iterator[tuple[Patches, np.ndarray]]:
        """Yield each block of `extract_blocks` with the (T, 3) frames of its patches in `image`, before mirroring."""
        blocks = super().extract_blocks(image, device, subset)
        if not self.mirror:
            yield from ((patches, patches.frames) for patches in blocks)
            return
        bins = np.arange(self.orientations)
        bin_cosines = np.cos(math.tau * bins / len(bins))
        rightward_direction = device.to_device(np.tile(bin_cosines, CELLS_PER_SIDE**2), np.float32)
        # A horizontal flip reverses the cells of each row, and maps an angle θ to π − θ.
        flipped_bins = (len(bins) // 2 - bins) % len(bins)
        entry_indices = np.arange(self.dim).reshape(CELLS_PER_SIDE, CELLS_PER_SIDE, -1)
        flip_permutation = device.to_device(entry_indices[:, ::-1, flipped_bins].ravel())

        def flip_leftward_patches(patches: Patches) -> tuple[Patches, Array]:
            vectors, is_flipped = device.kernels.permute_rows_where_negative(
                patches.vectors, rightward_direction, flip_permutation
            )
            return Patches(vectors, patches.frames), is_flipped

        for (vectors, source_frames), is_flipped in device.copy_masks_to_host(
            map(flip_leftward_patches, blocks), self.dim
        ):
            frames = source_frames.copy()
            frames[:, 0] = np.where(is_flipped, image.shape[1] - source_frames[:, 0], source_frames[:, 0])
            yield Patches(vectors, frames), source_frames

    def create_projecting_extractor(self, projection: Projection, device: Device) -> ExtractFunction | None:
        """Return a variant of `extract_blocks` that also applies `projection` on `device`, or None with `mirror`."""
        if self.mirror:
            return None
        histogram_kernel = partial(device.kernels.compute_projected_histograms, projection=projection)
        create_gatherer = partial(self._create_gatherer, histogram_kernel=histogram_kernel)
        return lambda image: self._extract_all_scales(image, device, None, create_gatherer)

    def _compute_orientation_map(
        self, gradient_y: Array, gradient_x: Array, device: Device, signed: bool = True, interpolate: bool = True
    ) -> Array:
        """Return the (H, W, orientations) magnitudes of the (H, W) gradient, distributed over the orientation bins.

        Unless `signed`, opposite directions share a bin. With `interpolate`, a magnitude is split linearly between two
        adjacent bins; without it, one bin gets all of it.
        """
        xp = device.xp
        magnitude, turns = device.kernels.convert_to_polar(gradient_y, gradient_x)
        periods = turns if signed else 2 * turns
        bin_position = (periods - xp.floor(periods)) * self.orientations
        if not interpolate:
            bin_position = xp.floor(bin_position)
        return device.kernels.compute_orientation_planes(magnitude, bin_position, self.orientations)


def compute_gradient(gray: Array, device: Device) -> tuple[Array, Array]:
    """Return the central differences (d/dy, d/dx) of the (H, W) image `gray`, each 0 on the borders of its axis."""
    gradient_y = device.xp.zeros_like(gray)
    gradient_x = device.xp.zeros_like(gray)
    gradient_y[1:-1, :] = (gray[2:, :] - gray[:-2, :]) / 2
    gradient_x[:, 1:-1] = (gray[:, 2:] - gray[:, :-2]) / 2
    return gradient_y, gradient_x


def convert_to_grayscale(image: np.ndarray, device: Device) -> Array:
    """Return the (H, W) luma (ITU-R BT.601) of a grayscale or RGB `image`, as float32 in [0, 1] on `device`."""
    if image.ndim == 3:
        import cv2

        image = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    return convert_to_float32(image, device)
