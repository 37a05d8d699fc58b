"""Detection of bags of descriptors that were passed as gray images. Both are 2-D, and both may have dtype uint8."""

import warnings
from collections.abc import Sequence

import numpy as np

from voc_fv.errors import DataError

COMMON_DESCRIPTOR_DIMS = (32, 61, 64, 128, 144)  # ORB, AKAZE, BRISK and SURF, SIFT, HOG
MAX_INSPECTED_ARRAYS = 8
MIN_NEIGHBOR_CORRELATION = 0.6  # adjacent pixels of a photograph have a correlation above 0.9


def check_not_descriptors(images: Sequence[object]) -> None:
    """Check that `images` are not (T, D) descriptor arrays, which share D and have uncorrelated adjacent values.

    Raises `DataError` if T varies and D is a common descriptor dimension. Warns if only one of the two holds.
    """
    inputs = [image for image in images if image is not None]  # OpenCV returns None for an empty bag
    arrays = [array for array in inputs if isinstance(array, np.ndarray) and array.ndim == 2]
    if not arrays or len(arrays) != len(inputs):
        return
    heights = {array.shape[0] for array in arrays}
    widths = {array.shape[1] for array in arrays}
    if len(widths) > 1 or heights == widths:
        return
    (width,) = widths
    has_descriptor_dim = width in COMMON_DESCRIPTOR_DIMS
    is_ragged = len(heights) > 1
    if not (has_descriptor_dim or is_ragged) or any(map(is_smooth, arrays[:MAX_INSPECTED_ARRAYS])):
        return
    message = f"The input arrays look like bags of {width}-dimensional descriptors. For bags, use FisherEncoder."
    if has_descriptor_dim and is_ragged:
        raise DataError(f"{message} If they are gray images, reshape each to (H, W, 1).")
    warnings.warn(f"{message} They are read as gray images.", stacklevel=5)


def is_smooth(array: np.ndarray) -> bool:
    """Return whether adjacent values of the 2-D `array` are correlated along both axes, as in an image."""
    if min(array.shape) < 2 or array.dtype.kind not in "buif":
        return False
    values = array.astype(np.float32)
    # The mean squared difference of adjacent values is 2 (1 − their correlation) times the variance.
    max_squared_difference = 2 * (1 - MIN_NEIGHBOR_CORRELATION) * values.var()
    return all(np.mean(np.diff(values, axis=axis) ** 2) <= max_squared_difference for axis in (0, 1))
