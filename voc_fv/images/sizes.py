"""The `image` settings, and resizing."""

from collections.abc import Iterable
from numbers import Integral
from typing import Annotated, Self, get_args

import numpy as np
from pydantic import Field, field_validator

from voc_fv.errors import DataError
from voc_fv.images.value_range import Bounds, ScalingMode, ValueRange, select_value_range
from voc_fv.support.settings import Settings

MAX_SIDE_SETTING = 100_000
MAX_ABSOLUTE_BOUND = 2**17


class ImageSize(Settings):
    """An image's longer side is scaled to between `min_side` and `max_side`, and its 16-bit values by `value_range`."""

    max_side: Annotated[int, Field(gt=0, le=MAX_SIDE_SETTING)] = 512
    min_side: Annotated[int, Field(ge=0, le=4096)] = 0
    value_range: ValueRange = "auto"

    @field_validator("value_range", mode="before")
    @classmethod
    def _parse_value_range(cls, value: object) -> object:
        """Return `value` as a scaling mode or a (low, high) tuple. Raises `ValueError` if it is neither."""
        match value:
            case str() if value in get_args(ScalingMode):
                return value
            case [Integral() as low, Integral() as high] if (
                -MAX_ABSOLUTE_BOUND < int(low) < int(high) < MAX_ABSOLUTE_BOUND
            ):
                return int(low), int(high)
        raise ValueError(
            f"image.value_range: must be {', '.join(get_args(ScalingMode))}, or 16-bit integers [low, high] "
            f"with low < high, such as [0, 4095]; got {value!r}"
        )

    def with_value_range(self, value_range: ValueRange) -> Self:
        """Return a copy of these settings with `value_range` replaced."""
        return self.model_copy(update={"value_range": value_range})

    def resolve_value_range(self, training_bounds: Iterable[Bounds | None]) -> Self:
        """Replace "auto" by the range selected from `training_bounds`, which is not iterated for any other value."""
        if self.value_range != "auto":
            return self
        return self.with_value_range(select_value_range(training_bounds) or "auto")

    def compute_scaled_shape(self, height: int, width: int) -> tuple[int, int]:
        """Return the (height, width) to which an image of `height` x `width` pixels is scaled."""
        longer_side = max(height, width)
        scale = min(max(longer_side, self.min_side), self.max_side) / longer_side
        return max(round(height * scale), 1), max(round(width * scale), 1)

    def resize(self, pixels: np.ndarray) -> np.ndarray:
        """Scale `pixels` so that the longer side is between `min_side` and `max_side`, keeping the aspect ratio."""
        if not pixels.size:
            raise DataError(f"An image of shape {pixels.shape} has no pixels.")
        return resize_image(pixels, *self.compute_scaled_shape(*pixels.shape[:2]))


def resize_image(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize `pixels` to `height` x `width`, by area averaging if downscaling and otherwise bicubically."""
    if (height, width) == pixels.shape[:2]:
        return pixels
    import cv2

    is_downscaling = height * width < pixels.shape[0] * pixels.shape[1]
    return cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA if is_downscaling else cv2.INTER_CUBIC)
