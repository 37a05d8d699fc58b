"""Bounding boxes. They are parsed lazily, so an invalid box fails only a run that trains on boxes."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from voc_fv.errors import DataError


class Box(NamedTuple):
    """A box of the class `name`. Coordinates are fractions of the image's height and width, from its top left."""

    name: str
    top: float
    left: float
    bottom: float
    right: float


BoxReader = Callable[[int, int], list[Box]]  # (image height, image width) -> the image's boxes


def resolve_reference_size(declared_size: Iterable[Any], height: int, width: int, location: str) -> tuple[float, float]:
    """Return the (height, width) to which a label file's pixel coordinates refer.

    This is the file's `declared_size` if valid, because the image may have been resized after labeling, and otherwise
    the image's actual `height` and `width`. Raises `DataError`, prefixed with `location`, if the two are transposed.
    """
    try:
        declared_height, declared_width = map(float, declared_size)
    except (TypeError, ValueError):
        return height, width
    if not (declared_height > 0 and declared_width > 0):
        return height, width
    has_other_orientation = (declared_height - declared_width) * (height - width) < 0
    if has_other_orientation and math.isclose(declared_height / declared_width, width / height, rel_tol=0.02):
        raise DataError(
            f"{location}: its boxes are for {declared_width:g} x {declared_height:g} pixels, but the image is "
            f"displayed as {width} x {height}. It was rotated by 90 degrees when it was labeled, or the width and "
            "height are swapped. Correct the label file, or label the image again."
        )
    return declared_height, declared_width


def create_bounding_box(
    class_name: str, xs: Iterable[Any], ys: Iterable[Any], reference_size: tuple[float, float], location: str
) -> list[Box]:
    """Return a list with the bounding box of the points (`xs`, `ys`), clipped to the image, or [] if its area is 0.

    `reference_size` is the image's (height, width) in the points' units. Raises `DataError`, prefixed with `location`,
    if a coordinate is invalid or the box is entirely outside the image.
    """
    height, width = reference_size
    y_values = parse_coordinates(ys, class_name, location)
    x_values = parse_coordinates(xs, class_name, location)
    top, bottom = min(y_values) / height, max(y_values) / height
    left, right = min(x_values) / width, max(x_values) / width
    if top > 1 or left > 1 or bottom < 0 or right < 0:
        raise DataError(f"{location}: a box of '{class_name}' lies outside the image.")
    box = Box(class_name, *(min(max(coordinate, 0), 1) for coordinate in (top, left, bottom, right)))
    return [box] if box.top < box.bottom and box.left < box.right else []


def parse_coordinates(values: Iterable[Any], class_name: str, location: str) -> list[float]:
    """Convert `values` to at least one finite float, or raise a `DataError` that names `location` and `class_name`."""
    try:
        coordinates = list(map(float, values))
    except (TypeError, ValueError):
        coordinates = []
    if not coordinates or not all(map(math.isfinite, coordinates)):
        raise DataError(f"{location}: a box of '{class_name}' has a coordinate that is missing or not a number.")
    return coordinates
