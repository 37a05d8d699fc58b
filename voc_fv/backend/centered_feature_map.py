"""The feature map of Gaussian mixtures and k-means."""

import numpy as np

from voc_fv.backend.device import Array, Device


class CenteredFeatureMap:
    """The feature map x -> x − `origin` on `device`, followed by the squares of those values if `append_squares`.

    A kernel may read the two public attributes instead of calling it, and map each row as it loads it.
    """

    def __init__(self, origin: np.ndarray, append_squares: bool, device: Device) -> None:
        self.origin = origin
        self.append_squares = append_squares
        self._device = device
        self._origin_by_dtype = {dtype: device.to_device(origin, dtype) for dtype in (np.float32, np.float64)}

    def __call__(self, vectors: Array, dtype: type[np.floating]) -> Array:
        """Return the features of `vectors` (T, D) in `dtype`, float32 or float64: (T, D), or (T, 2D) with squares."""
        origin = self._origin_by_dtype[dtype]
        if self.append_squares:
            return self._device.kernels.center_and_append_squares(vectors, origin)
        return self._device.to_device(vectors - origin, dtype)
