"""Decoding of images with 16-bit or signed samples, which Pillow would truncate or misinterpret."""

import io

import numpy as np
from PIL import ExifTags, Image

from voc_fv.images.pixels import apply_exif_orientation

TIFF_SIGNED = 2  # a value of the tag SampleFormat
TIFF_WHITE_IS_ZERO = 0  # a value of PhotometricInterpretation
TIFF_SEPARATE_PLANES = 2  # a value of PlanarConfiguration
CODESTREAM_START = b"\xff\x4f\xff\x51"  # the first two markers of a JPEG 2000 codestream
CODESTREAM_DEPTH_OFFSET = 42  # from those markers to the byte that stores the first channel's bit depth minus 1
PNG_DEPTH_OFFSET = 24  # from the start of the file to the byte that stores the bit depth


def get_tiff_tag(image: Image.Image, name: str) -> int | None:
    """Return the TIFF tag `name` of `image` for the first channel, or None if there is no such tag."""
    value = getattr(image, "tag_v2", {}).get(ExifTags.Base[name])
    return value[0] if isinstance(value, tuple) else value


def needs_raw_decoding(image: Image.Image, content: bytes) -> bool:
    """Return whether `image` has 16-bit or signed samples. `content` is its file, or empty if that is unavailable."""
    if image.mode not in ("RGB", "RGBA"):
        return image.mode.startswith("I") or get_tiff_tag(image, "SampleFormat") == TIFF_SIGNED
    if not content:  # only the 8 bits that Pillow decodes are available
        return False
    match image.format:
        case "TIFF":
            return get_tiff_tag(image, "BitsPerSample") == 16
        case "PNG":
            return content[PNG_DEPTH_OFFSET] == 16
        case "PPM":  # Pillow scales correctly for any other declared maximum
            return any(tile.args == ("RGB", 2**16 - 1) for tile in getattr(image, "tile", ()))
        case "JPEG2000":
            return content[content.index(CODESTREAM_START) + CODESTREAM_DEPTH_OFFSET] == 15
    return False


def read_raw_values(image: Image.Image, content: bytes) -> np.ndarray:
    """Return the unscaled values of `image`, whose file is `content`, with alpha as the last channel if it has any."""
    if image.mode in ("RGB", "RGBA"):
        return _decode_16_bit_color(image, content)
    values = np.asarray(image)
    if image.mode == "L":  # Pillow reads int8 as uint8
        signed_values = values.view(np.int8).astype(np.int16)
        return (signed_values - signed_values.min(initial=0)).astype(np.uint8)
    if "transparency" in image.info:  # the one value that is transparent
        alpha = np.where(values == image.info["transparency"], np.uint16(0), np.uint16(2**16 - 1))
        return np.dstack([values, alpha])
    return values


def needs_inversion(image: Image.Image) -> bool:
    """Return whether `image` is a 16-bit white-is-zero TIFF, which Pillow does not invert."""
    return image.mode.startswith("I") and get_tiff_tag(image, "PhotometricInterpretation") == TIFF_WHITE_IS_ZERO


def _decode_16_bit_color(image: Image.Image, content: bytes) -> np.ndarray:
    """Decode `content`, the file of `image`, to (H, W, 3 or 4) uint16. Pillow would keep only the high bytes."""
    channel_count = 4 if image.has_transparency_data else 3  # a TIFF's fourth channel may be infrared, not alpha
    if get_tiff_tag(image, "PlanarConfiguration") == TIFF_SEPARATE_PLANES:  # OpenCV misreads these
        import tifffile

        planes = tifffile.imread(io.BytesIO(content), key=0)[:channel_count]
        return apply_exif_orientation(np.moveaxis(planes, 0, -1), get_tiff_tag(image, "Orientation") or 1)
    import cv2

    values = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None:
        raise OSError("its 16-bit color data is corrupt")
    bgra_to_rgba = [2, 1, 0, 3]
    return values[..., bgra_to_rgba[: min(channel_count, values.shape[2])]]
