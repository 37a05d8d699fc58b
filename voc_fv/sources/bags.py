"""Validation of a bag: the precomputed local descriptors of one image, with optional positions and scales."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from voc_fv.errors import DataError

# The accepted names of each array: the canonical name, then those that other tools write.
ARRAY_ALIASES = {
    "vectors": ("vectors", "descriptors", "features"),
    "positions": ("positions", "keypoints"),
    "scales": ("scales",),
    "image_size": ("image_size",),
}
SUM_TOLERANCE = 0.01  # for the sum of a probability vector; float16 rounding causes an error of 0.001
POSITION_TOLERANCE = 0.02  # as a fraction of the side: subpixel refinement may move a keypoint outside the image
NOT_PROBABILITIES_MESSAGE = "Expected probability vectors: rows of two or more non-negative values that sum to 1."


@dataclass(frozen=True)
class Bag:
    """The T local descriptors of one image."""

    vectors: np.ndarray  # (T, D) float32
    frames: np.ndarray  # (T, 3) float32: (x, y) as fractions of the image's sides, and log₂ of the scale
    frame_errors: dict[str, str]  # for "position" and "scale", if invalid: why those columns of `frames` are zero

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape (T, D) of `vectors`."""
        return self.vectors.shape


def as_bag(arrays: Mapping[str, ArrayLike], dim: int | None = None) -> Bag:
    """Validate the named `arrays`, whose descriptors must have dimension `dim` if it is set, and return their bag.

    Invalid descriptors raise `DataError`. Missing or invalid positions and scales are only recorded in
    `frame_errors`, since most configs do not use them.
    """
    arrays = _resolve_aliases(arrays)
    _check_not_transposed(arrays)
    with np.errstate(over="ignore", invalid="ignore"):
        vectors = as_descriptors(arrays["vectors"], dim).astype(np.float32, copy=False)
        if not np.isfinite(np.einsum("td,td->", vectors, vectors)):
            row_index = np.argmax(np.nan_to_num(np.abs(vectors), nan=np.inf).max(axis=1))
            raise DataError(f"Descriptor {row_index} contains NaN, infinity, or a value too large to square.")
    frames = np.zeros((len(vectors), 3), np.float32)
    frame_errors = {}
    if len(vectors):
        try:
            frames[:, :2] = _read_relative_positions(arrays, len(vectors))
        except DataError as error:
            frame_errors["position"] = str(error)
        try:
            frames[:, 2] = _read_log_scales(arrays, len(vectors))
        except DataError as error:
            frame_errors["scale"] = str(error)
    return Bag(vectors, frames, frame_errors)


def _resolve_aliases(arrays: Mapping[str, ArrayLike]) -> dict[str, ArrayLike]:
    """Return the recognized `arrays` by canonical name. A single array with an unknown name becomes "vectors"."""
    canonical_arrays: dict[str, ArrayLike] = {}
    for name, aliases in ARRAY_ALIASES.items():
        for alias in aliases:
            if alias in arrays:
                canonical_arrays[name] = arrays[alias]
                break
    if "vectors" not in canonical_arrays:
        if len(arrays) != 1 or canonical_arrays:
            names = ", ".join(map(repr, list(arrays)[:5])) or "none"
            raise DataError(f"Expected one image's descriptors in an array named 'vectors'. Its arrays: {names}.")
        (canonical_arrays["vectors"],) = arrays.values()
    return canonical_arrays


def _check_not_transposed(arrays: Mapping[str, ArrayLike]) -> None:
    """Raise `DataError` if the positions in `arrays` show that its descriptors have shape (D, T).

    SuperPoint and hloc write that layout. With a fixed number of keypoints, only the positions reveal it.
    """
    vectors_shape: tuple[int, ...] = np.shape(arrays["vectors"])
    positions_shape: tuple[int, ...] = np.shape(arrays.get("positions", []))
    if len(vectors_shape) != 2:
        return
    row_count, column_count = vectors_shape
    if row_count not in positions_shape and positions_shape in ((column_count, 2), (2, column_count)):
        raise DataError(
            f"Its descriptors are {row_count} x {column_count}, and it has {column_count} positions. "
            "Each descriptor must be a row: transpose it."
        )


def _read_relative_positions(arrays: Mapping[str, ArrayLike], descriptor_count: int) -> np.ndarray:
    """Return the (`descriptor_count`, 2) positions (x, y) in `arrays`, as fractions of the image's sides."""
    positions = _read_finite_array(arrays, "positions", (descriptor_count, 2))
    # Pixel coordinates do not all lie within one pixel of the origin, so these are relative, even with an image_size.
    if (np.abs(positions) <= 1 + POSITION_TOLERANCE).all():
        if positions.min() < -POSITION_TOLERANCE:
            raise DataError(
                "its relative positions must be in [0, 1]. If they are in [-1, 1], save (positions + 1) / 2"
            )
        return positions
    if "image_size" not in arrays:
        raise DataError("its positions are not fractions in [0, 1], and it has no 'image_size' (width, height)")
    size = _read_finite_array(arrays, "image_size", (2,))
    if (size > 0).all() and (np.abs(positions / size - 0.5) <= 0.5 + POSITION_TOLERANCE).all():
        return positions / size
    raise DataError(f"its positions (x, y) lie outside its image_size (width, height), {size[0]:g} x {size[1]:g}")


def _read_log_scales(arrays: Mapping[str, ArrayLike], descriptor_count: int) -> np.ndarray:
    """Return log₂ of the (`descriptor_count`,) scales in `arrays`."""
    scales = _read_finite_array(arrays, "scales", (descriptor_count,))
    if not (scales > 0).all():
        raise DataError(f"its scales must be positive; got a minimum of {scales.min():g}")
    return np.log2(scales)


def _read_finite_array(arrays: Mapping[str, ArrayLike], name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Return `arrays[name]` as float32. Raises `DataError` unless it exists, is finite and has `shape`."""
    if name not in arrays:
        raise DataError(f"it has no '{name}', which an .npz or HDF5 file can store with 'vectors'")
    array = np.asarray(arrays[name])
    if array.shape not in (shape, (*shape, 1)) or array.dtype.kind not in "uif" or not np.isfinite(array).all():
        raise DataError(f"its {name} must be {shape} finite numbers; got {array.dtype} of shape {array.shape}")
    return array.reshape(shape).astype(np.float32)


def as_descriptors(values: ArrayLike | None, dim: int | None = None) -> np.ndarray:
    """Return `values` as a (T, D) array: float64 if it is, otherwise float32. D must equal `dim` if that is set.

    None, which OpenCV returns for an image without keypoints, gives T = 0.
    """
    array = np.asarray([] if values is None else values)
    if array.shape[:1] == (0,) and array.ndim <= 2 and array.shape[1:] != (dim,):
        return np.empty((0, dim or 0), np.float32)
    if array.ndim != 2 or array.dtype.kind not in "buif" or not array.shape[1] or dim not in (None, array.shape[1]):
        raise DataError(
            f"Descriptors must be a (T, {dim or 'D'}) array of numbers; got {array.dtype} of shape {array.shape}."
            + _format_shape_advice(array.shape)
        )
    return array if array.dtype == np.float64 else array.astype(np.float32, copy=False)


def _format_shape_advice(shape: tuple[int, ...]) -> str:
    """Return a sentence, with a leading space, on how to fix descriptors of the invalid `shape`, or ""."""
    if len(shape) == 1:
        return " If it is one descriptor, pass array[None]."
    if len(shape) == 3 and (shape[2] <= 4 or shape[0] == 3):
        return " If it is an image, save it as PNG and use a config for images, such as quick."
    if len(shape) > 2:
        return " If its last axis is the descriptor, pass array.reshape(-1, array.shape[-1])."
    return ""


def is_probability_matrix(rows: np.ndarray) -> bool:
    """Return whether the (T, D) `rows` have D > 1, are non-negative, and each sum to 1 within SUM_TOLERANCE."""
    return bool(rows.shape[1] > 1 and rows.min(initial=0) >= 0 and (np.abs(rows.sum(axis=1) - 1) < SUM_TOLERANCE).all())


def as_probabilities(rows: np.ndarray) -> np.ndarray:
    """Validate the (T, D) `rows` as probability vectors, and rescale each to sum to 1.

    The precision of a fitted Dirichlet distribution is very sensitive to errors in the sums.
    """
    if len(rows) and not is_probability_matrix(rows):
        raise DataError(NOT_PROBABILITIES_MESSAGE)
    totals = rows.sum(axis=1, keepdims=True)
    is_normalized = (np.abs(totals - 1) < 10 * np.finfo(rows.dtype).eps).all()
    return rows if is_normalized else rows / totals
