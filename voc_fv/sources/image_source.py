"""The source of images, in files or in memory."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from voc_fv.errors import summarize_cases
from voc_fv.images import ImageMetadata, ImageSize, has_image_suffix, load_image, load_preview, read_image_metadata
from voc_fv.images.bag_detection import check_not_descriptors
from voc_fv.images.input_conversion import (
    is_blank,
    is_image_batch,
    is_single_image,
    load_input_image,
    measure_image_bounds,
)
from voc_fv.images.sizes import MAX_SIDE_SETTING
from voc_fv.images.value_range import MIN_LEVEL_COUNT, Bounds, count_levels
from voc_fv.sources.base import ItemMetadata, Source

LOW_CONTRAST_LEVEL_COUNT = 16  # what a 12-bit image spans in a 16-bit range
MAX_CLIPPED_FRACTION = 0.5  # of the interval between an image's bounds


@dataclass(frozen=True)
class ImageSource(Source):
    """Loads images as gray or RGB pixels, scaled according to `size`."""

    size: ImageSize = field(default_factory=ImageSize)

    metadata_type = ImageMetadata
    empty_item_reason = "too small or flat for any descriptor"
    small_sample_advice = "They are too few, small or flat: see image.min_side and vocabulary.size."
    empty_file_warning = "smaller than the descriptor's patches, so it will be encoded as zeros. See image.min_side."

    @staticmethod
    def supports_filename(filename: str) -> bool:
        """Return whether `filename` has an image suffix."""
        return has_image_suffix(filename)

    def read_metadata(self, path: Path) -> ImageMetadata:
        """Decode and validate the image at `path`, and return its metadata."""
        return read_image_metadata(path)

    def get_incompatibility_reason(self, metadata: ItemMetadata) -> str:
        """Return an error message if `metadata` describes a bag file, or "" if it describes an image."""
        if isinstance(metadata, ImageMetadata):
            return ""
        return (
            "it contains an array, and this config or model requires images. For files of local features, train with "
            "the config `precomputed`, as in: vocfv run precomputed --data DIR. For pixels, save it as PNG."
        )

    def get_item_shape(self, metadata: ImageMetadata) -> tuple[int, int]:
        """Return the (height, width) of the image with `metadata` after scaling."""
        return self.size.compute_scaled_shape(metadata.height, metadata.width)

    def load_file(self, path: Path, digest: str | None = None) -> np.ndarray:
        """Load the image at `path`. Raises `DataError` if `digest` is set and differs from its content digest."""
        return load_image(path, self.size, digest)

    def load_input(self, item_input: Any, index: int) -> np.ndarray:
        """Load `item_input`: a path, a binary file, bytes, a PIL image or an array. `index` is unused."""
        return load_input_image(item_input, self.size)

    def is_single_item(self, inputs: Any) -> bool:
        """Return whether `inputs` is a single image, rather than a list or a stack of images."""
        return is_single_image(inputs)

    def is_blank(self, item: np.ndarray) -> bool:
        """Return whether the image `item` has one color, up to compression noise."""
        return is_blank(item)

    def is_blank_file(self, path: Path, metadata: ImageMetadata) -> bool:
        """Return whether the image at `path` is blank, loading it only if `metadata` shows low contrast."""
        bounds = metadata.value_bounds
        value_range = self.size.value_range
        has_few_levels = (
            bounds and not isinstance(value_range, str) and count_levels(bounds, value_range) < MIN_LEVEL_COUNT
        )
        has_flat_thumbnail = not metadata.perceptual_hash
        if has_few_levels or has_flat_thumbnail:
            return is_blank(self.load_file(path))
        return False

    def is_batch(self, inputs: Any) -> bool:
        """Return whether `inputs` is valid as a batch of images."""
        return is_image_batch(inputs)

    def get_value_bounds(self, metadata: ImageMetadata) -> Bounds | None:
        """Return the value bounds in `metadata`, or None unless the image is 16-bit."""
        return metadata.value_bounds

    def measure_value_bounds(self, item: Any) -> Bounds | None:
        """Return the value bounds of the image input `item`, or None unless it is 16-bit."""
        return measure_image_bounds(item)

    def describe_preprocessing(self, metadata: Iterable[ImageMetadata]) -> list[tuple[str, str]]:
        """Return a (title, description) for downscaling and 8-bit conversion, if an image in `metadata` needs it."""
        images = list(metadata)
        descriptions = []
        longer_sides = [max(image.height, image.width) for image in images]
        if downscaled_count := sum(side > self.size.max_side for side in longer_sides):
            description = (
                f"{downscaled_count} of {len(images)} images will be scaled down to {self.size.max_side} pixels. "
                f"To keep all detail, add: --set image.max_side={min(max(longer_sides), MAX_SIDE_SETTING)}"
            )
            descriptions.append(("size", description))
        if high_bit_depth_count := sum(image.value_bounds is not None for image in images):
            description = (
                f"{high_bit_depth_count} of {len(images)} images will be converted to 8 bits "
                f"with image.value_range={json.dumps(self.size.value_range)}"
            )
            descriptions.append(("16-bit", description))
        return descriptions

    def find_value_range_warnings(self, metadata_by_path: Mapping[Path, ImageMetadata]) -> list[str]:
        """Return one warning about the images in `metadata_by_path` that lose contrast in the value range, if any."""
        if isinstance(value_range := self.size.value_range, str):
            return []
        cases = [
            f"{path} has values from {metadata.value_bounds[0]} to {metadata.value_bounds[1]}"
            for path, metadata in metadata_by_path.items()
            if metadata.value_bounds and _loses_contrast(metadata.value_bounds, value_range)
        ]
        problem = (
            f"16-bit images lose most of their contrast with image.value_range={list(value_range)}. "
            "If their bit depths differ, train with --set image.value_range=per-image"
        )
        return [summarize_cases(problem, cases)] if cases else []

    def load_preview(self, path: Path, size: ImageSize) -> np.ndarray:
        """Load the image at `path` for display, scaled according to `size`."""
        return load_preview(path, size)

    def check_input_type(self, inputs: list[Any]) -> None:
        """Raise `DataError`, or warn, if `inputs` appear to be bags of descriptors."""
        check_not_descriptors(inputs)


def _loses_contrast(bounds: Bounds, value_range: Bounds) -> bool:
    """Return whether `value_range` clips most of the interval `bounds`, or quantizes it to very few levels."""
    low, high = bounds
    value_count = high - low + 1
    unclipped_count = min(high, value_range[1]) - max(low, value_range[0]) + 1
    if unclipped_count < (1 - MAX_CLIPPED_FRACTION) * value_count:
        return True
    return value_count >= MIN_LEVEL_COUNT and count_levels(bounds, value_range) <= LOW_CONTRAST_LEVEL_COUNT
