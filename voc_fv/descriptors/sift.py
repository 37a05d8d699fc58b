"""Dense multi-scale SIFT (Lowe 2004), as VLFeat computes it for PHOW (Bosch, Zisserman and Muñoz 2007).

The image is blurred for each cell size, and the Gaussian window over a patch is constant within each cell.
"""

import math
from collections.abc import Iterator
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from voc_fv.backend import Array, Device
from voc_fv.descriptors.gradients import GradientHistograms, compute_gradient, convert_to_grayscale
from voc_fv.descriptors.grid import CELLS_PER_SIDE, CellFilter, compute_patch_starts

WINDOW_SIGMA_IN_CELLS = 1.5


class Sift(GradientHistograms):
    """Dense SIFT. `smoothing` is the standard deviation of the Gaussian blur, in cells."""

    kind: Literal["sift"] = "sift"
    orientations: Annotated[int, Field(ge=2, le=64)] = 8
    min_gradient: Annotated[float, Field(ge=0, le=1)] = 0.005
    smoothing: Annotated[float, Field(ge=0, le=2)] = 1 / 6

    def _get_patch_starts(self, image_length: int, cell_size: int) -> np.ndarray:
        """Return the pixel coordinate of each patch's first cell, along an axis of `image_length` pixels."""
        # Smaller patches start further from the border, so that all cell sizes have the same patch centers.
        margin = (CELLS_PER_SIDE - 1) * (max(self.cell_sizes) - cell_size) // 2
        return margin + compute_patch_starts(image_length - margin, _compute_patch_span(cell_size), self.step)

    def _compute_feature_maps(self, image: np.ndarray, device: Device) -> Iterator[Array]:
        """Yield the (H, W, orientations) binned gradients of `image`, blurred for each of `cell_sizes`."""
        gray = convert_to_grayscale(image, device)
        for cell_size in self.cell_sizes:
            blurred = _apply_gaussian_blur(gray, self.smoothing * cell_size, device) if self.smoothing else gray
            gradient_y, gradient_x = compute_gradient(blurred, device)
            # The borders use one-sided differences.
            gradient_y[0, :] = blurred[1, :] - blurred[0, :]
            gradient_y[-1, :] = blurred[-1, :] - blurred[-2, :]
            gradient_x[:, 0] = blurred[:, 1] - blurred[:, 0]
            gradient_x[:, -1] = blurred[:, -1] - blurred[:, -2]
            yield self._compute_orientation_map(gradient_y, gradient_x, device)

    def _create_cell_filter(self, cell_size: int) -> CellFilter:
        """Return a triangular filter of radius `cell_size`, centered on the output pixel."""
        distance = np.abs(np.arange(1 - cell_size, cell_size))
        taps = ((1 - distance / cell_size) / cell_size).astype(np.float32)
        return CellFilter(taps, cell_size - 1, 0.5)

    def _compute_cell_weights(self, cell_size: int) -> np.ndarray:
        """Return the (4, 4) means of the Gaussian window over the cells, for cells of `cell_size` pixels.

        They are scaled so that `min_gradient` equals PHOW's contrast threshold.
        """
        tap_offsets = np.arange(1 - cell_size, cell_size) / cell_size
        center_distances = tap_offsets + np.arange(CELLS_PER_SIDE)[:, None] - (CELLS_PER_SIDE - 1) / 2
        window_means = np.exp(-0.5 * (center_distances / WINDOW_SIGMA_IN_CELLS) ** 2).mean(axis=1)
        axis_weights = window_means * CELLS_PER_SIDE * cell_size / _compute_patch_span(cell_size)
        return np.outer(axis_weights, axis_weights)


def _compute_patch_span(cell_size: int) -> int:
    """Return the number of pixels from the center of a patch's first cell to that of its last, inclusive."""
    return (CELLS_PER_SIDE - 1) * cell_size + 1


def _apply_gaussian_blur(gray: Array, sigma: float, device: Device) -> Array:
    """Return the (H, W) image `gray` blurred with a standard deviation of `sigma` pixels."""
    radius = math.ceil(4 * sigma)
    taps = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    taps = (taps / taps.sum()).astype(np.float32)
    single_channel = device.xp.reshape(gray, (*gray.shape, 1))
    blurred = device.kernels.apply_separable_filter(single_channel, taps, radius, np.arange(gray.shape[0]))
    return device.xp.reshape(blurred, gray.shape)
