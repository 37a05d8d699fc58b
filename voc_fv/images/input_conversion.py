"""Conversion of the image inputs of the Python API: paths, binary files, bytes, PIL images and arrays."""

from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from voc_fv.errors import DataError
from voc_fv.images.decoding import (
    convert_pil_image,
    decode_image,
    load_image,
    measure_file_bounds,
    measure_pil_bounds,
    read_image_file,
)
from voc_fv.images.pixels import CHANNEL_REMEDY, MAX_CHANNELS, as_pixels, is_uint16, measure_visible_bounds
from voc_fv.images.sizes import MAX_SIDE_SETTING, ImageSize
from voc_fv.images.value_range import Bounds, ValueRange

BytesLike = bytes | bytearray | memoryview
FULL_SIZE = ImageSize(max_side=MAX_SIDE_SETTING)
MAX_BLANK_RANGE = 3  # in 8-bit levels: the compression noise in an image of one color
MAX_BAND_COUNT = 16  # of a multispectral image


def is_single_image(inputs: Any) -> bool:
    """Return whether `inputs` is one image rather than a batch. Raises `DataError` if its shape allows both."""
    shape = tuple(getattr(inputs, "shape", ()))
    if len(shape) == 3 and shape[0] > 1 and shape[2] > MAX_CHANNELS:
        raise DataError(
            f"An array of shape {shape} may be one image or a batch. "
            f"For a batch of {shape[0]} gray images, pass list(images). {CHANNEL_REMEDY}"
        )
    is_array = len(shape) == 2 or (len(shape) == 3 and shape[2] <= MAX_CHANNELS)
    return is_array or hasattr(inputs, "read") or isinstance(inputs, str | PathLike | BytesLike | Image.Image)


def is_image_batch(inputs: Any) -> bool:
    """Return whether `inputs` is valid where only a batch is accepted, so that axis 0 of an array indexes images."""
    shape = tuple(getattr(inputs, "shape", ()))
    if len(shape) == 3 and (shape[2] > MAX_BAND_COUNT or shape[2] >= shape[1] > MAX_CHANNELS):
        return True
    return not is_single_image(inputs)


def load_input_image(image: Any, size: ImageSize) -> np.ndarray:
    """Return the pixels of `image` (a path, binary file, bytes, PIL image or array), scaled according to `size`."""
    if isinstance(image, str | PathLike):
        return load_image(Path(image), size)
    if hasattr(image, "read") or isinstance(image, BytesLike):
        return decode_image(_read_bytes(image), size, "The input bytes")
    return size.resize(convert_image(image, size.value_range))


def convert_image(image: Any, value_range: ValueRange = "auto") -> np.ndarray:
    """Convert `image`, a PIL image or an array, to gray or RGB pixels. 16-bit values are scaled by `value_range`."""
    return convert_pil_image(image, value_range) if isinstance(image, Image.Image) else as_pixels(image, value_range)


def measure_image_bounds(image: Any) -> Bounds | None:
    """Return the value bounds of `image`, or None unless it is 16-bit. An open file is not consumed."""
    if isinstance(image, str | PathLike):
        return measure_file_bounds(read_image_file(Path(image)), Path(image))
    if isinstance(image, BytesLike):
        return measure_file_bounds(bytes(image), "The input bytes")
    if isinstance(image, Image.Image):
        return measure_pil_bounds(image)
    if hasattr(image, "read"):
        if not (hasattr(image, "seekable") and image.seekable()):
            return None
        position = image.tell()
        content = _read_bytes(image)
        image.seek(position)
        return measure_image_bounds(content)
    values = np.asarray(image)
    return measure_visible_bounds(values) if is_uint16(values) else None


def _read_bytes(image: Any) -> bytes:
    """Return the content of `image`, which is an open file or a bytes-like object."""
    content = image.read() if hasattr(image, "read") else image
    if not isinstance(content, BytesLike):
        raise DataError(f"An image file must be binary (mode 'rb'); read() returned {type(content).__name__}.")
    return bytes(content)


def is_blank(pixels: np.ndarray) -> bool:
    """Return whether each channel of `pixels` is constant to within MAX_BLANK_RANGE."""
    max_range = MAX_BLANK_RANGE if pixels.dtype == np.uint8 else MAX_BLANK_RANGE / 255
    # Test every 16th pixel first, which rejects nearly all images cheaply.
    return all(np.ptp(pixels[::step, ::step], axis=(0, 1)).max() <= max_range for step in (16, 1))
