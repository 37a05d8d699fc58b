"""Functions that extract the dense descriptors of one image."""

from collections.abc import Sequence
from os import PathLike, fspath
from typing import Any, NamedTuple

import numpy as np

from voc_fv.backend import select_device
from voc_fv.config import parse_settings
from voc_fv.descriptors import Color, Descriptor, Hog, Network, Sift
from voc_fv.images.input_conversion import convert_image


class Features(NamedTuple):
    """The descriptors of the T patches of an image, and their positions."""

    vectors: np.ndarray  # (T, D) float32
    positions: np.ndarray  # (T, 2) float32: the patch's center (x, y) in pixels, from the image's top left corner


def dense_hog(
    image: Any,
    cell_sizes: Sequence[int] = (4, 6, 8, 10),
    step: float = 3,
    *,
    min_gradient: float = 0,
    device: str = "auto",
    **settings: Any,
) -> Features:
    """Extract a HOG descriptor for every patch on a grid over `image`.

    Parameters
    ----------
    image : (H, W) gray or (H, W, 3) RGB, as uint8, uint16, or floats from 0 to 1
    cell_sizes : the cell side at each scale, in pixels. A patch is 4 x 4 cells.
    step : the grid spacing, in pixels
    min_gradient : patches with a weaker gradient are dropped
    device : "auto", "cpu" or "cuda"
    settings : any other keys of a config's `descriptor`

    Returns
    -------
    `.vectors` (T, 144) and `.positions` (T, 2), ordered by cell size and then by row
    """
    return _extract_features(
        Hog, image, device, cell_sizes=cell_sizes, step=step, min_gradient=min_gradient, **settings
    )


def dense_sift(
    image: Any,
    cell_sizes: Sequence[int] = (4, 6, 8, 10),
    step: float = 3,
    *,
    min_gradient: float = 0,
    device: str = "auto",
    **settings: Any,
) -> Features:
    """Extract (T, 128) RootSIFT descriptors on a grid over `image`. The parameters are those of `dense_hog`.

    With `root=False`, the descriptors are VLFeat's PHOW.
    """
    return _extract_features(
        Sift, image, device, cell_sizes=cell_sizes, step=step, min_gradient=min_gradient, **settings
    )


def dense_colour(image: Any, cell_sizes: Sequence[int] = (4, 8), step: float = 3, *, device: str = "auto") -> Features:
    """Extract (T, 96) color statistics on a grid over `image`. The parameters are those of `dense_hog`."""
    return _extract_features(Color, image, device, cell_sizes=cell_sizes, step=step)


def dense_network(image: Any, model: str | PathLike, *, device: str = "auto", **settings: Any) -> Features:
    """Extract the outputs of the Hugging Face `model` (an id or a directory) as the descriptors of `image`.

    `image`, `device` and `settings` are as in `dense_hog`.
    """
    return _extract_features(Network, image, device, model=fspath(model), **settings)


def _extract_features(descriptor_type: type[Descriptor], image: Any, device: str, /, **settings: Any) -> Features:
    """Validate `settings` as a `descriptor_type`, and extract its descriptors from `image` on `device`."""
    function_name = f"dense_{descriptor_type.model_fields['kind'].default}"
    descriptor = parse_settings(descriptor_type, settings, function_name)
    vectors, frames = descriptor.extract_patches(convert_image(image), select_device(device))
    return Features(vectors, frames[:, :2].copy())
