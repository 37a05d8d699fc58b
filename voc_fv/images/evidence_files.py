"""The PNG files that `vocfv explain` writes. A text chunk marks them, so that data set readers can skip them."""

import io
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

MARKER_TEXT_CHUNK = ("Software", "vocfv explain")
EVIDENCE_SUFFIX_PATTERN = re.compile(r"\.evidence(-\d+)?\.png$")


def format_evidence_filename(stem: str, occurrence: int) -> str:
    """Return the evidence filename for the `occurrence`-th input image (from 1) whose filename has this `stem`."""
    counter = f"-{occurrence}" if occurrence > 1 else ""
    return f"{stem}.evidence{counter}.png"


def is_evidence_file(directory: Path, filename: str) -> bool:
    """Return whether `filename` in `directory` has both the suffix and the marker of an evidence file."""
    if EVIDENCE_SUFFIX_PATTERN.search(filename):
        with suppress(OSError, ValueError), Image.open(directory / filename, formats=["PNG"]) as image:
            return MARKER_TEXT_CHUNK in image.info.items()
    return False


def encode_evidence_png(pixels: np.ndarray) -> memoryview:
    """Encode the uint8 image `pixels` as a PNG file that has the marker text chunk."""
    png_info = PngInfo()
    png_info.add_text(*MARKER_TEXT_CHUNK)
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG", pnginfo=png_info, compress_level=1)
    return buffer.getbuffer()
