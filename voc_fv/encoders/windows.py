"""The `windows` section of a config, and the sliding windows: rectangles on a square grid of cells over the image."""

import math
from functools import cache
from itertools import product
from typing import Annotated

import numpy as np
from pydantic import Field

from voc_fv.encoders.pooling import Pooling
from voc_fv.support.settings import NonEmptyTuple, PositiveInt, Settings

GRID_SIZE = 16  # the number of cells along each side of the image
WINDOW_SIDE_LENGTHS = (16, 11, 8, 6, 4, 3)  # in cells
MAX_ASPECT_RATIO = 3
STRIDES_PER_SIDE = 3  # the nominal stride is the window's side length divided by this
MIN_STRIDE = 2  # the minimum nominal stride, in cells


class Windows(Settings):
    """The `windows` section of a config."""

    channels: NonEmptyTuple[str]
    pooling: Pooling = Pooling(grids=((1, 1), (2, 2)))
    c: Annotated[float, Field(gt=0)] = 1.0
    passes: PositiveInt = 2

    @property
    def rectangles(self) -> np.ndarray:
        """(N, 4) top, left, bottom and right of each window, in cells. The first window is the whole image."""
        return _generate_rectangles()

    @property
    def regions(self) -> np.ndarray:
        """(N, R, 4) top, left, bottom and right of the R pooling regions of each window, rounded to whole cells."""
        relative_bounds = [
            (row / row_count, column / column_count, (row + 1) / row_count, (column + 1) / column_count)
            for row_count, column_count in self.pooling.grids
            for row, column in product(range(row_count), range(column_count))
        ]
        starts = np.tile(self.rectangles[:, None, :2], 2)
        ends = np.tile(self.rectangles[:, None, 2:], 2)
        return starts + np.floor((ends - starts) * np.array(relative_bounds) + 0.5).astype(np.intp)


@cache
def _generate_rectangles() -> np.ndarray:
    """Return the (N, 4) top, left, bottom and right of the windows of every size and position, in cells."""
    rectangles = []
    for height, width in product(WINDOW_SIDE_LENGTHS, WINDOW_SIDE_LENGTHS):
        if max(height, width) > MAX_ASPECT_RATIO * min(height, width):
            continue
        for top, left in product(_compute_window_offsets(height), _compute_window_offsets(width)):
            rectangles.append((top, left, top + height, left + width))
    return np.array(rectangles)


def _compute_window_offsets(side_length: int) -> list[int]:
    """Return evenly spaced start cells along one axis of the grid, for a window of `side_length` cells."""
    max_offset = GRID_SIZE - side_length
    stride_count = math.ceil(max_offset / max(side_length / STRIDES_PER_SIDE, MIN_STRIDE))
    return np.unique(np.linspace(0, max_offset, stride_count + 1).round()).astype(int).tolist()


def compute_iou(first_boxes: np.ndarray, second_boxes: np.ndarray) -> np.ndarray:
    """Return the (M, N) intersection over union of the (M, 4) `first_boxes` and the (N, 4) `second_boxes`.

    Each box is given as top, left, bottom and right.
    """
    first = first_boxes[:, None]
    second = second_boxes[None]
    intersection_sides = np.minimum(first[..., 2:], second[..., 2:]) - np.maximum(first[..., :2], second[..., :2])
    intersection_areas = intersection_sides.clip(0).prod(axis=2)
    first_areas = (first[..., 2:] - first[..., :2]).prod(axis=2)
    second_areas = (second[..., 2:] - second[..., :2]).prod(axis=2)
    return intersection_areas / (first_areas + second_areas - intersection_areas)
