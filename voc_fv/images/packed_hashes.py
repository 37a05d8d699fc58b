"""Fingerprints, by which a model recognizes its training images after re-encoding or resizing.

A fingerprint is two random projections of a thumbnail (Charikar 2002), each with far fewer values than pixels:

    layout   projections of its block means, in gray levels. Similar objects differ here by more than a copy does.
    detail   the signs of projections of its fine detail. Identical parts differ here, by their sensor noise.
"""

import hashlib
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from PIL import Image

THUMBNAIL_SIDE, LAYOUT_SIDE = 64, 8
LAYOUT_DIM, DETAIL_BIT_COUNT = 32, 1024
LAYOUT_DTYPE = np.dtype("<f2")
LAYOUT_BYTES = LAYOUT_DIM * LAYOUT_DTYPE.itemsize
FINGERPRINT_BYTES = LAYOUT_BYTES + DETAIL_BIT_COUNT // 8
FINE_SIGMA, COARSE_SIGMA, NORMALIZATION_SIGMA = 0.6, 1.2, 1.5
MIN_DETAIL_VARIANCE = 0.01  # in squared gray levels
# The RMS difference of a copy's layout: in gray levels, plus a fraction of the RMS of the layout.
LAYOUT_TOLERANCE, RELATIVE_LAYOUT_TOLERANCE = 0.3, 0.07
MAX_DETAIL_DISTANCE = 0.33  # the fraction of bits that differ, which is 0.5 by chance
# A match must be this many binomial standard deviations closer in detail than any image of another group.
MIN_DETAIL_MARGIN = 3.0
MAX_BATCH_DISTANCES = 2**22


class _Operators(NamedTuple):
    fine_blur: np.ndarray  # (THUMBNAIL_SIDE, THUMBNAIL_SIDE), as are the next two
    coarse_blur: np.ndarray
    normalization_blur: np.ndarray
    layout_projection: np.ndarray  # (LAYOUT_DIM, LAYOUT_SIDE²)
    detail_signs: np.ndarray  # (THUMBNAIL_SIDE²,)


def compute_fingerprint(pixels: np.ndarray) -> str:
    """Return the fingerprint of the uint8 image `pixels`, as hexadecimal text."""
    operators = _create_operators()
    image = Image.fromarray(pixels).convert("L").resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BILINEAR)
    thumbnail = np.asarray(image, np.float32)
    thumbnail = thumbnail - thumbnail.mean()
    block_side = THUMBNAIL_SIDE // LAYOUT_SIDE
    block_means = thumbnail.reshape(LAYOUT_SIDE, block_side, LAYOUT_SIDE, block_side).mean(axis=(1, 3))
    layout = operators.layout_projection @ block_means.ravel()
    detail = _blur(thumbnail, operators.fine_blur) - _blur(thumbnail, operators.coarse_blur)
    detail /= np.sqrt(_blur(detail * detail, operators.normalization_blur) + MIN_DETAIL_VARIANCE)
    sums = (detail.ravel() * operators.detail_signs).reshape(-1, DETAIL_BIT_COUNT).sum(axis=0)
    return (layout.astype(LAYOUT_DTYPE).tobytes() + np.packbits(sums > 0).tobytes()).hex()


def pack_hashes(fingerprints: Sequence[str]) -> np.ndarray:
    """Return `fingerprints` as (N, FINGERPRINT_BYTES) uint8. An empty one gives zeros, which match nothing."""
    text = "".join(fingerprint or "00" * FINGERPRINT_BYTES for fingerprint in fingerprints)
    return np.frombuffer(bytes.fromhex(text), np.uint8).reshape(-1, FINGERPRINT_BYTES)


def match_packed_hashes(fingerprints: Sequence[str], hashes: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return whether each of `fingerprints` matches a row of `hashes`, whose images have the (N,) `groups`."""
    stored_layouts, stored_signs = _unpack_hashes(hashes)
    matches = []
    batch_count = len(fingerprints) * len(hashes) // MAX_BATCH_DISTANCES + 1
    for batch in np.array_split(pack_hashes(fingerprints), batch_count):
        layouts, signs = _unpack_hashes(batch)
        distances = (1 - signs @ stored_signs.T / DETAIL_BIT_COUNT) / 2
        nearest, nearest_distances = distances.argmin(axis=1), distances.min(axis=1)
        distances[groups == groups[nearest, None]] = 0.5
        other_distances = distances.min(axis=1)
        margins = MIN_DETAIL_MARGIN * np.sqrt(other_distances * (1 - other_distances) / DETAIL_BIT_COUNT)
        has_same_detail = nearest_distances < np.minimum(other_distances - margins, MAX_DETAIL_DISTANCE)
        tolerances = LAYOUT_TOLERANCE + RELATIVE_LAYOUT_TOLERANCE * _compute_rms(layouts)
        has_same_layout = _compute_rms(layouts - stored_layouts[nearest]) <= tolerances
        matches.append(has_same_detail & has_same_layout & layouts.any(axis=1))
    return np.concatenate(matches)


def _unpack_hashes(hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (N, LAYOUT_DIM) layouts of `hashes`, and their (N, DETAIL_BIT_COUNT) details as ±1."""
    layouts = np.ascontiguousarray(hashes[:, :LAYOUT_BYTES]).view(LAYOUT_DTYPE).astype(np.float32)
    return layouts, _unpack_signs(hashes[:, LAYOUT_BYTES:])


def _unpack_signs(packed: np.ndarray) -> np.ndarray:
    """Unpack the bits of the uint8 array `packed` along its last axis, as float32 ±1."""
    return np.unpackbits(packed, axis=-1).astype(np.float32) * 2 - 1


@cache
def _create_operators() -> _Operators:
    """Create the blur matrices and random projections of the fingerprint.

    The signs come from SHAKE, since saved models depend on them and NumPy's random streams may change.
    """
    layout_sign_count = LAYOUT_DIM * LAYOUT_SIDE**2
    random_bytes = hashlib.shake_128(b"fingerprint").digest((layout_sign_count + THUMBNAIL_SIDE**2) // 8)
    signs = _unpack_signs(np.frombuffer(random_bytes, np.uint8))
    return _Operators(
        _create_blur_matrix(FINE_SIGMA),
        _create_blur_matrix(COARSE_SIGMA),
        _create_blur_matrix(NORMALIZATION_SIGMA),
        signs[:layout_sign_count].reshape(LAYOUT_DIM, -1) / LAYOUT_SIDE,
        signs[layout_sign_count:],
    )


def _create_blur_matrix(sigma: float) -> np.ndarray:
    """Return the square matrix that blurs one axis of a thumbnail with a Gaussian of `sigma` pixels."""
    offsets = np.subtract.outer(np.arange(THUMBNAIL_SIDE), np.arange(THUMBNAIL_SIDE)) / sigma
    weights = np.where(np.abs(offsets) <= 4, np.exp(-(offsets**2) / 2), 0)  # the tails would be slow subnormals
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


def _blur(image: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Apply the blur `matrix` to both axes of the square `image`."""
    return matrix @ image @ matrix.T


def _compute_rms(rows: np.ndarray) -> np.ndarray:
    """Return the (N,) root mean squares of the (N, D) `rows`."""
    return np.sqrt(np.mean(rows * rows, axis=1))
