"""Decoding of image files to the pixels that a viewer displays. The metadata scan and loading share one decoder."""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from voc_fv.errors import DataError
from voc_fv.images.high_bit_depth import get_tiff_tag, needs_inversion, needs_raw_decoding, read_raw_values
from voc_fv.images.packed_hashes import compute_fingerprint
from voc_fv.images.perceptual_hash import MIN_DECODE_SIDE, compute_perceptual_hash
from voc_fv.images.pixels import (
    TRANSPOSED_ORIENTATIONS,
    apply_exif_orientation,
    as_pixels,
    convert_pixels,
    measure_visible_bounds,
)
from voc_fv.images.sizes import ImageSize
from voc_fv.images.value_range import Bounds, ValueRange
from voc_fv.support.files import compute_content_digest, read_input_file

MAX_PIXELS = 120_000_000
MAX_SIDE = 1_000_000
MAX_FILE_BYTES = 2**30
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF", "HEIF")
# JPEG XL is unsupported. Its suffix is listed so that such a file raises an error instead of being skipped.
SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .png .bmp .gif .tif .tiff .webp .ppm .pgm .jp2 .avif .heic .heif .jxl".split()  # noqa: SIM905
)
MULTIPAGE_TITLE = "Files with several pages or frames"
_PIL_LOAD_LOCK = threading.Lock()  # two threads may load one PIL image, and would share its file handle


class ImageMetadata(NamedTuple):
    """The metadata of one image file. Implements the `ItemMetadata` protocol."""

    digest: str  # of the file's content
    height: int  # after applying the EXIF orientation, as is the width
    width: int
    page_count: int
    perceptual_hash: str  # see `compute_perceptual_hash`
    value_bounds: Bounds | None  # of a 16-bit image: see `measure_bounds`
    fingerprint: str  # see `packed_hashes`

    @property
    def size(self) -> int:
        """The number of pixels."""
        return self.height * self.width

    @property
    def diagnostic(self) -> tuple[str, str] | None:
        """The (title, detail) of a warning if the file has several pages, otherwise None."""
        return (MULTIPAGE_TITLE, f"only page 1 of {self.page_count} is read") if self.page_count > 1 else None


def has_image_suffix(filename: str) -> bool:
    """Return whether `filename` ends in an image suffix, in any letter case."""
    return filename[filename.rfind(".") :].lower() in SUFFIXES


def load_image(path: Path, size: ImageSize, digest: str | None = None) -> np.ndarray:
    """Load the image at `path` as (H, W) gray or (H, W, 3) RGB uint8, scaled according to `size`.

    Raises `DataError` if the file cannot be decoded, or if `digest` is set and differs from its content digest.
    """
    return decode_image(read_image_file(path, digest), size, path)


def load_preview(path: Path, size: ImageSize) -> np.ndarray:
    """Load an approximation of `load_image(path, size)`. A large JPEG is decoded at reduced scale, which is faster."""
    content = read_image_file(path)
    with _open_image(content, path) as image:
        image.draft(None, size.compute_scaled_shape(image.height, image.width)[::-1])
        return size.resize(_render_pixels(image, _read_values(image, content), size.value_range))


def decode_image(content: bytes, size: ImageSize, name: Path | str) -> np.ndarray:
    """Decode the file `content`, called `name` in errors, to uint8 pixels scaled according to `size`."""
    with _open_image(content, name) as image:
        return size.resize(_render_pixels(image, _read_values(image, content), size.value_range))


def convert_pil_image(image: Image.Image, value_range: ValueRange = "auto") -> np.ndarray:
    """Convert the PIL `image` to the pixels that its file would give. 16-bit values are scaled by `value_range`."""
    _load_pil_image(image)
    if image.mode == "F":
        return as_pixels(np.asarray(image))
    return _render_pixels(image, _read_values(image, b""), value_range)


def measure_file_bounds(content: bytes, name: Path | str) -> Bounds | None:
    """Return the value bounds of the file `content`, called `name` in errors. An 8-bit image is not decoded."""
    with _open_image(content, name) as image:
        if not needs_raw_decoding(image, content):
            return None
        return measure_visible_bounds(read_raw_values(image, content))


def measure_pil_bounds(image: Image.Image) -> Bounds | None:
    """Return the value bounds of the open `image`. An 8-bit image is not decoded."""
    if not needs_raw_decoding(image, b""):
        return None
    _load_pil_image(image)
    return measure_visible_bounds(read_raw_values(image, b""))


def _load_pil_image(image: Image.Image) -> None:
    """Load the pixel data of `image` under a lock. Raises `DataError` if its file is unreadable."""
    try:
        with _PIL_LOAD_LOCK:
            image.load()
    except OSError as error:
        name = getattr(image, "filename", "") or "A PIL image"
        raise DataError(f"{name}: cannot read the image: {error}.") from None


def read_image_metadata(path: Path) -> ImageMetadata:
    """Return the metadata of the image at `path`. The whole file is decoded to validate it, a JPEG at reduced scale."""
    content = read_image_file(path)
    with _open_image(content, path) as image:
        width, height = image.size
        page_count = _count_pages(image)
        image.draft("L", (MIN_DECODE_SIDE, MIN_DECODE_SIDE))
        values = _read_values(image, content)
        pixels = _render_pixels(image, values, "per-image")
        bounds = measure_visible_bounds(values)
        if _get_exif_orientation(image) in TRANSPOSED_ORIENTATIONS:
            width, height = height, width
        return ImageMetadata(
            compute_content_digest(content),
            height,
            width,
            page_count,
            compute_perceptual_hash(pixels),
            bounds,
            compute_fingerprint(pixels),
        )


def _read_values(image: Image.Image, content: bytes) -> np.ndarray:
    """Decode `image`, whose file is `content`, to the input of `convert_pixels`."""
    if needs_raw_decoding(image, content):
        return read_raw_values(image, content)
    if image.has_transparency_data:
        return np.asarray(image.convert("RGBA"))
    return np.asarray(image if image.mode in ("L", "RGB") else image.convert("RGB"))


def _render_pixels(image: Image.Image, values: np.ndarray, value_range: ValueRange) -> np.ndarray:
    """Convert the decoded `values` of `image` to oriented uint8 pixels, scaling 16-bit values by `value_range`."""
    pixels = convert_pixels(values, value_range)
    if needs_inversion(image):
        pixels = 255 - pixels
    return apply_exif_orientation(pixels, _get_exif_orientation(image))


def _get_exif_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation (1 to 8) that must still be applied to the decoded `image`.

    Returns 1 for a TIFF, which its decoder already orients, and for unreadable EXIF data, which viewers ignore.
    """
    with suppress(Exception):
        if image.format != "TIFF":
            return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def _count_pages(image: Image.Image) -> int:
    """Return the number of pages or frames of `image`. The depth and gain maps in MPO and HEIF are not counted."""
    with suppress(Exception):  # a later page may be corrupt
        return 1 if image.format in ("MPO", "HEIF") else getattr(image, "n_frames", 1)
    return 1


def read_image_file(path: Path, digest: str | None = None) -> bytes:
    """Return the content of `path`, after checking its size, and its content digest if `digest` is set."""
    file_bytes = 0
    with suppress(OSError, ValueError):  # `read_input_file` reports the error
        file_bytes = path.stat().st_size
    if file_bytes > MAX_FILE_BYTES:
        raise DataError(f"{path}: the file is over the limit of 1 GB for an image. Scale it down.")
    return read_input_file(path, "image", digest)


@contextmanager
def _open_image(content: bytes, name: Path | str) -> Iterator[Image.Image]:
    """Open the file `content` with Pillow, and check its size and pixel type.

    Any exception, including one in the `with` block, is raised as a `DataError` that starts with `name`.
    """
    limits = f"{MAX_PIXELS // 10**6} megapixels, or {MAX_SIDE:,} pixels a side"
    size_error_message = f"{name}: the image is over the limit of {limits}. Scale it down."
    is_heif = content[4:8] == b"ftyp"
    if is_heif:
        _register_heif()
    try:
        with Image.open(io.BytesIO(content), formats=FORMATS if is_heif else FORMATS[:-1]) as image:
            if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
                raise DataError(size_error_message)
            if image.mode == "F" or (get_tiff_tag(image, "BitsPerSample") or 0) > 16:
                raise DataError(f"{name}: float and 32-bit pixels have no fixed range. Save it with 8 or 16 bits.")
            yield image
    except DataError:
        raise
    except Image.DecompressionBombError:
        raise DataError(size_error_message) from None
    except UnidentifiedImageError:
        raise DataError(f"{name}: {_describe_unidentified_file(content)}.") from None
    except Exception as error:  # the decoders raise many types
        raise DataError(f"{name}: cannot read the image: {str(error).strip()}.") from None


@cache
def _register_heif() -> None:
    """Register the HEIF decoder with Pillow, once per process."""
    from pillow_heif import register_heif_opener

    register_heif_opener(decode_threads=1, thumbnails=False)


def _describe_unidentified_file(content: bytes) -> str:
    """Return the reason why Pillow could not identify the file `content`, for an error message."""
    if content[:2] in (b"II", b"MM"):
        import tifffile

        with suppress(Exception), tifffile.TiffFile(io.BytesIO(content)) as tiff:
            page = tiff.pages.first
            return (
                f"a {page.samplesperpixel}-channel TIFF of {page.dtype} pixels, which is unsupported. "
                "Save it as gray or RGB, with 8 or 16 unsigned bits"
            )
    if content.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer, not the image. Fetch the images with: git lfs pull"
    if not content:
        return "the file is empty"
    return f"not a readable image ({', '.join(FORMATS)})"
