"""Conversion of arrays of any bit depth, with or without alpha, to gray or RGB pixels."""

import numpy as np
from numpy.typing import ArrayLike

from voc_fv.errors import DataError
from voc_fv.images.value_range import Bounds, ValueRange, convert_to_uint8, measure_bounds

MAX_CHANNELS = 4
CHANNEL_REMEDY = (
    "For a (C, H, W) image, pass np.moveaxis(image, 0, -1). Of more than 3 bands, select 1 or 3, as in image[..., :3]."
)
LIGHT_FOREGROUND_THRESHOLD = 7 / 8  # as a fraction of white
TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)  # the EXIF orientations that swap the axes
# The (row, column) slice steps for each EXIF orientation, applied after any transposition.
ORIENTATION_STEPS = {2: (1, -1), 3: (-1, -1), 4: (-1, 1), 6: (1, -1), 7: (-1, -1), 8: (-1, 1)}


def as_pixels(image: ArrayLike, value_range: ValueRange = "auto") -> np.ndarray:
    """Validate the caller's array `image`, and convert it with `convert_pixels` and `value_range`."""
    values = np.asarray(image)
    if values.ndim != 2 and not (values.ndim == 3 and 1 <= values.shape[2] <= MAX_CHANNELS):
        remedy = f" {CHANNEL_REMEDY}" if values.ndim == 3 else ""
        raise DataError(f"image must have shape (H, W) or (H, W, 3); got shape {values.shape}.{remedy}")
    if values.dtype != np.uint8 and not is_uint16(values):
        rule = "image must have dtype uint8, uint16, or float in [0, 1]"
        if values.dtype.kind not in "bf":
            raise DataError(f"{rule}; got dtype={values.dtype}.")
        if not (np.abs(values - 0.5) < 1).all():  # allow for the overshoot of resampling
            raise DataError(f"{rule}; got dtype={values.dtype}, min={values.min():g}, max={values.max():g}.")
        values = values.astype(np.float32)
    _check_alpha_channel(values)
    return convert_pixels(values, value_range)


def is_uint16(values: np.ndarray) -> bool:
    """Return whether `values` has dtype uint16, in either byte order."""
    return values.dtype.kind == "u" and values.itemsize == 2


def convert_pixels(values: np.ndarray, value_range: ValueRange) -> np.ndarray:
    """Convert `values`, with 1 to 4 channels, to (H, W) gray or (H, W, 3) RGB: uint8, or float32 from 0 to 1.

    16-bit values are scaled by `value_range`. The last of 2 or 4 channels is alpha.
    """
    pixels, alpha = _split_alpha(values)
    if _has_high_bit_depth(values):
        if alpha is not None:
            pixels = pixels * _expand_to_channels(alpha > 0, pixels)  # transparent pixels must not affect the range
            alpha = convert_to_uint8(alpha, "per-image-maximum")
        pixels = convert_to_uint8(pixels, value_range)
    return pixels if alpha is None else _composite_alpha(pixels, alpha)


def measure_visible_bounds(values: np.ndarray) -> Bounds | None:
    """Apply `measure_bounds` to the pixels of `values` that are not transparent. None if they are not 16-bit."""
    if not _has_high_bit_depth(values):
        return None
    pixels, alpha = _split_alpha(values)
    return measure_bounds(pixels if alpha is None else pixels[alpha > 0])


def _has_high_bit_depth(values: np.ndarray) -> bool:
    """Return whether `values` has an integer dtype of more than 8 bits."""
    return values.dtype.kind in "ui" and values.itemsize > 1


def _split_alpha(values: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Split `values` into (H, W) or (H, W, 3) pixels and an (H, W) alpha channel, which is None if absent."""
    if values.ndim != 3:
        return values, None
    pixels = values
    alpha = None
    if values.shape[2] in (2, 4):
        pixels, alpha = values[..., :-1], values[..., -1]
    if pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    return pixels, alpha


def _check_alpha_channel(values: np.ndarray) -> None:
    """Reject `values` if its second or fourth channel may be a spectral band, since an array has no metadata.

    The channel is accepted as alpha if it is constant, if the color is constant, or if it reaches full opacity and
    most pixels are fully opaque or fully transparent.
    """
    pixels, alpha = _split_alpha(values)
    if alpha is None or not alpha.size or not np.ptp(alpha) or not np.ptp(pixels, axis=(0, 1)).any():
        return
    is_opaque = alpha >= (1 if alpha.dtype.kind == "f" else np.iinfo(alpha.dtype).max)
    if not is_opaque.any() or np.mean(is_opaque | (alpha <= 0)) < 0.5:
        raise DataError(
            f"The last channel of an image of shape {values.shape} may be a spectral band or alpha. "
            "For a band, pass image[..., :-1]. For alpha, pass PIL.Image.fromarray(image) with dtype uint8."
        )


def apply_exif_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Return `pixels` transposed and flipped as the EXIF `orientation` (1 to 8) specifies, as a contiguous array."""
    if orientation in TRANSPOSED_ORIENTATIONS:
        pixels = pixels.swapaxes(0, 1)
    row_step, column_step = ORIENTATION_STEPS.get(orientation, (1, 1))
    return np.ascontiguousarray(pixels[::row_step, ::column_step])


def _expand_to_channels(plane: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """Return a view of the (H, W) `plane` that broadcasts against `pixels`."""
    return plane if pixels.ndim == 2 else plane[..., None]


def _composite_alpha(pixels: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Composite `pixels` with (H, W) opacity `alpha` over white, or over black if all visible pixels are near white."""
    white = 255 if pixels.dtype == np.uint8 else 1
    if alpha.min(initial=white) >= white:
        return pixels
    has_light_foreground = pixels[alpha > 0].min(initial=white) >= LIGHT_FOREGROUND_THRESHOLD * white
    background = 0 if has_light_foreground else white
    opacity = _expand_to_channels((alpha / np.float32(white)).astype(np.float32), pixels)
    blended = pixels * opacity + np.float32(background) * (1 - opacity)
    return np.rint(blended).astype(np.uint8) if white == 255 else blended
