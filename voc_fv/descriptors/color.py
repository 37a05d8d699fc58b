"""Local color statistics (Perronnin, Sánchez and Mensink 2010), in opponent colors and square-rooted."""

from collections.abc import Iterator
from itertools import repeat
from typing import Literal

import numpy as np

from voc_fv.backend import Array, Device
from voc_fv.descriptors.base import convert_to_float32, convert_to_rgb
from voc_fv.descriptors.grid import CELLS_PER_SIDE, CellGrid, PatchGatherer
from voc_fv.support.settings import NonEmptyTuple, PositiveInt

# An orthonormal basis of RGB, with one axis per row: intensity, red-green and yellow-blue.
OPPONENT_AXES = np.array([[1, 1, 1], [1, -1, 0], [1, 1, -2]]) / np.sqrt([[3], [2], [6]])
# Exceeds the rounding error of a float32 mean square, which two square roots would amplify in a uniform cell.
VARIANCE_OFFSET = 1e-5
VALUES_PER_CELL = 6


class Color(CellGrid):
    """Per cell, the signed square roots of the 3 opponent colors' means, then of their standard deviations."""

    kind: Literal["colour"] = "colour"
    cell_sizes: NonEmptyTuple[PositiveInt] = (4, 8)

    @property
    def dim(self) -> int:
        return CELLS_PER_SIDE**2 * VALUES_PER_CELL

    def _compute_feature_maps(self, image: np.ndarray, device: Device) -> Iterator[Array]:
        """Yield the (H, W, 6) opponent colors of `image` and their squares, the same for every cell size."""
        xp = device.xp
        rgb = xp.reshape(convert_to_float32(convert_to_rgb(image), device), (-1, 3))
        opponent_colors = rgb @ device.to_device(OPPONENT_AXES.T, np.float32)
        moments = device.kernels.center_and_append_squares(opponent_colors, device.to_device(np.zeros(3, np.float32)))
        return repeat(xp.reshape(moments, (*image.shape[:2], VALUES_PER_CELL)))

    def _create_gatherer(self, cells: Array, cell_offsets: Array, cell_size: int, device: Device) -> PatchGatherer:
        """Return a function that concatenates the statistics of each patch's `cells`, and drops no patch."""
        xp = device.xp
        cell_statistics = device.kernels.compute_root_moments(cells, VARIANCE_OFFSET)

        def gather_patches(first_cell_indices: Array) -> tuple[Array, None]:
            cell_indices = xp.reshape(first_cell_indices[:, None] + cell_offsets, (-1,))
            return xp.reshape(xp.take(cell_statistics, cell_indices, axis=0), (-1, self.dim)), None

        return gather_patches
