"""Dense multi-scale histograms of oriented gradients (Dalal and Triggs 2005)."""

from collections.abc import Iterator
from itertools import repeat
from typing import Literal, Self

import numpy as np
from pydantic import model_validator

from voc_fv.backend import Array, Device
from voc_fv.descriptors.gradients import GradientHistograms, compute_gradient, convert_to_grayscale
from voc_fv.descriptors.grid import CellFilter


class Hog(GradientHistograms):
    """Dense HOG. `signed` bins span 360° rather than 180°, and `interpolate` applies across both bins and cells.

    With `signed`, `interpolate` and `root` all false, this is the textbook descriptor, as in scikit-image.
    """

    kind: Literal["hog"] = "hog"
    signed: bool = True
    interpolate: bool = True

    @model_validator(mode="after")
    def _validate_mirror_binning(self) -> Self:
        """With `mirror`, the bins must distinguish left from right, and be symmetric under a flip."""
        if self.mirror and not (self.signed and self.interpolate):
            raise ValueError("descriptor.mirror: needs descriptor.signed and descriptor.interpolate to be true")
        return self

    def _compute_feature_maps(self, image: np.ndarray, device: Device) -> Iterator[Array]:
        """Yield the (H, W, orientations) binned gradients of `image`, the same for every cell size."""
        gradient_y, gradient_x = compute_gradient(convert_to_grayscale(image, device), device)
        return repeat(self._compute_orientation_map(gradient_y, gradient_x, device, self.signed, self.interpolate))

    def _create_cell_filter(self, cell_size: int) -> CellFilter:
        """Return a triangular filter for cells of `cell_size` pixels, or a box filter without `interpolate`."""
        if not self.interpolate:
            return super()._create_cell_filter(cell_size)
        # A pixel's weight falls linearly from the center of this cell to 0 at the center of the next one.
        margin = cell_size // 2
        distance = np.abs(np.arange(-margin, cell_size + margin) - (cell_size - 1) / 2)
        taps = ((1 - distance / cell_size) / cell_size).astype(np.float32)
        return CellFilter(taps, margin, cell_size / 2)
