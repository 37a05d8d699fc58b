"""Augmentation by flips and crops. The descriptors of all views of an image are pooled into one vector."""

from collections.abc import Iterator
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import Field

from voc_fv.support.settings import Settings

# The (y, x) offset of each crop, in units of half the margin: the center, then the corners.
CROP_OFFSETS = ((1, 1), (0, 0), (0, 2), (2, 0), (2, 2))


class ViewTransform(NamedTuple):
    """Maps the point (x, y) of a view to (left + direction·x, top + y) in the image."""

    left: int
    top: int
    direction: int  # -1 for a flipped view, otherwise 1


class Views(Settings):
    """The whole image, `crops` crops of `crop_size` times each side, and with `flip` the mirror image of each."""

    flip: bool = False
    crops: Literal[0, 1, 5] = 0
    crop_size: Annotated[float, Field(ge=0.1, lt=1)] = 0.8

    @property
    def count(self) -> int:
        """The number of views per image."""
        return (2 if self.flip else 1) * (1 + self.crops)

    @property
    def is_identity(self) -> bool:
        """Whether the unmodified image is the only view."""
        return self.count == 1

    def iter_views(self, image: np.ndarray) -> Iterator[np.ndarray]:
        """Yield each view of `image` as a contiguous array."""
        return (view for view, _ in self.iter_views_with_transforms(image))

    def iter_views_with_transforms(self, image: np.ndarray) -> Iterator[tuple[np.ndarray, ViewTransform]]:
        """Yield each view of `image`, with the transform from view coordinates to image coordinates."""
        crop_height, crop_width = (max(round(self.crop_size * side), 1) for side in image.shape[:2])
        views = [(image, 0, 0)]
        for y_offset, x_offset in CROP_OFFSETS[: self.crops]:
            top = y_offset * (image.shape[0] - crop_height) // 2
            left = x_offset * (image.shape[1] - crop_width) // 2
            views.append((image[top : top + crop_height, left : left + crop_width], top, left))
        for view, top, left in views:
            yield np.ascontiguousarray(view), ViewTransform(left, top, 1)
            if self.flip:
                yield np.ascontiguousarray(view[:, ::-1]), ViewTransform(left + view.shape[1], top, -1)


class Augment(Settings):
    """The `augment` settings: the views of training images and of test images."""

    train: Views = Views()
    test: Views = Views()
