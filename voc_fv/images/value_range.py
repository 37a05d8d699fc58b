"""Conversion of 16-bit values to uint8, and selection of the value range that it maps to 0..255.

Cameras store 10, 12 or 14 bits in 16, and files rarely record the bit depth, so it is estimated from the values.
"""

import math
from collections.abc import Iterable
from typing import Literal

import numpy as np

Bounds = tuple[int, int]  # (low, high), inclusive
# "auto" is replaced by the training set's bounds. Where no 16-bit image was fitted, it is equivalent to "per-image".
ScalingMode = Literal["auto", "per-image", "per-image-maximum"]
ValueRange = Bounds | ScalingMode

BIT_DEPTHS = (8, 10, 12, 14, 16)
UNSIGNED_NO_DATA, SIGNED_NO_DATA = 2**16 - 1, -(2**15)  # padding values of cameras, scans and maps
MIN_LEVEL_COUNT = 64  # values that would span fewer 8-bit levels are stretched to 0..255
OUTLIER_PIXEL_FRACTION = 1e-3  # at each end of an image's histogram: dead and hot pixels
OUTLIER_IMAGE_FRACTION = 0.01  # at each end of a training set: corrupt frames
MIN_IMAGE_COUNT_WITH_OUTLIER = 10  # from this size on, one image at each end is ignored
STRETCH_OUTLIER_FRACTION = 2e-4  # at each end of an image's histogram: clipped by per-image stretching


def measure_bounds(values: np.ndarray) -> Bounds | None:
    """Return the bounds of the 16-bit `values` without outliers and no-data values, or None if no value remains."""
    valid_values = values[(values > SIGNED_NO_DATA) & (values < UNSIGNED_NO_DATA)]
    if not valid_values.size:
        return None
    outlier_count = min(math.ceil(OUTLIER_PIXEL_FRACTION * valid_values.size), (valid_values.size - 1) // 2)
    indices = [outlier_count, valid_values.size - 1 - outlier_count]
    valid_values.partition(indices)
    low, high = valid_values[indices].tolist()
    return low, high


def select_value_range(image_bounds: Iterable[Bounds | None]) -> Bounds | None:
    """Return one value range for a training set, or None if it has no 16-bit image.

    `image_bounds` has the result of `measure_bounds` for each 16-bit image, and None for every other image.
    """
    measured_bounds = [bounds for bounds in image_bounds if bounds]
    if not measured_bounds:
        return None
    lows, highs = np.sort(measured_bounds, axis=0).T.tolist()
    min_outlier_count = 1 if len(measured_bounds) >= MIN_IMAGE_COUNT_WITH_OUTLIER else 0
    outlier_count = max(round(OUTLIER_IMAGE_FRACTION * len(measured_bounds)), min_outlier_count)
    low, high = lows[outlier_count], highs[-1 - outlier_count]
    offset = min(low, 0)
    full_range = (offset, offset + 2 ** _get_bit_depth(high - offset) - 1)
    if full_range == (0, 255) or count_levels((low, high), full_range) >= MIN_LEVEL_COUNT:
        return full_range
    return low, max(high, low + 255)


def count_levels(bounds: Bounds, value_range: Bounds) -> int:
    """Return the number of 8-bit levels that the values within `bounds` span after scaling by `value_range`."""
    lowest_level, highest_level = convert_to_uint8(np.array(bounds), value_range).tolist()
    return highest_level - lowest_level + 1


def convert_to_uint8(values: np.ndarray, value_range: ValueRange) -> np.ndarray:
    """Map the integer `values` linearly from `value_range` to 0..255, and clip those outside it."""
    if isinstance(value_range, str):
        return _scale_per_image(values, ignore_hot_pixels=value_range != "per-image-maximum")
    low, high = value_range
    levels = values.astype(np.int32).clip(low, high)
    levels -= low
    levels *= 256
    levels //= high - low + 1
    return levels.astype(np.uint8)


def _get_bit_depth(max_value: int) -> int:
    """Return the smallest of BIT_DEPTHS that can represent `max_value`, or the largest if none can."""
    return next((bit_depth for bit_depth in BIT_DEPTHS if max_value < 2**bit_depth), BIT_DEPTHS[-1])


def _scale_per_image(values: np.ndarray, ignore_hot_pixels: bool) -> np.ndarray:
    """Keep the top 8 bits of the bit depth of `values`, or stretch their range if that would leave too few levels.

    The bit depth is that of the maximum, which excludes outliers if `ignore_hot_pixels` is set.
    """
    if values.dtype.kind == "i":
        values = np.maximum(values - values.min(initial=0, where=values != SIGNED_NO_DATA), 0).astype(np.uint16)
    histogram = np.bincount(values.ravel(), minlength=1)
    used_values = np.flatnonzero(histogram)
    all_values = np.arange(len(histogram))
    bounds = measure_bounds(values) if ignore_hot_pixels else None
    bit_depth = _get_bit_depth(bounds[1] if bounds else len(histogram) - 1)
    levels = all_values >> (bit_depth - 8)
    valid_counts = histogram[:UNSIGNED_NO_DATA]
    outlier_count = np.ceil(STRETCH_OUTLIER_FRACTION * valid_counts.sum())
    low, high = bounds or np.searchsorted(np.cumsum(valid_counts), [outlier_count, valid_counts.sum() - outlier_count])
    loses_detail = len(np.unique(levels[used_values])) < len(used_values)
    if loses_detail and levels[high] - levels[low] < MIN_LEVEL_COUNT:
        levels = np.rint((all_values - low) * 255 / max(high - low, 255))
    return levels.clip(0, 255).astype(np.uint8)[values]
