"""A perceptual hash that is stable under recompression, resizing, brightness changes, flips and small rotations.

The hash is the low-frequency block of a thumbnail's cosine transform, as in pHash (Zauner 2010). Flipping the image
changes only the signs of the coefficients, and a 90° rotation also transposes them. F is FREQUENCY_COUNT.
"""

from collections.abc import Sequence

import numpy as np
from PIL import Image

# The minimum side at which to decode a JPEG for hashing. Smaller scales are not aligned with the full image.
MIN_DECODE_SIDE = 96
THUMBNAIL_SIDE = 32
FREQUENCY_COUNT = 12  # along each axis
MIN_THUMBNAIL_STD = 1.0  # in gray levels: a flatter thumbnail has no hash
# Thresholds on the ratio of the median magnitude to the RMS.
MIN_SPECTRAL_DENSITY = 0.8  # of a spectrum; a photograph's is near 0.95
MIN_SPATIAL_DENSITY = 0.33  # of the image reconstructed from the spectrum; a photograph's is near 0.5

_POSITIONS = (np.arange(THUMBNAIL_SIDE) + 0.5) / THUMBNAIL_SIDE
_FREQUENCIES = np.arange(FREQUENCY_COUNT)
_COSINE_BASIS = np.cos(np.pi * _FREQUENCIES[:, None] * _POSITIONS)
# The window attenuates the corners, which a rotation fills with black.
_WINDOW = np.outer(np.sin(np.pi * _POSITIONS), np.sin(np.pi * _POSITIONS))
_WHITENING_WEIGHTS = np.hypot(_FREQUENCIES[:, None], _FREQUENCIES)  # a photograph's amplitudes fall as 1 / frequency
# (4, F, F): the sign of each coefficient after no flip, a horizontal flip, a vertical flip, and both.
_FLIP_SIGNS = np.array(
    [np.outer(y_sign**_FREQUENCIES, x_sign**_FREQUENCIES) for y_sign, x_sign in ((1, 1), (1, -1), (-1, 1), (-1, -1))]
)


def compute_perceptual_hash(pixels: np.ndarray) -> str:
    """Return the hash of the uint8 image `pixels` as hexadecimal text, or "" if the image is flat."""
    image = Image.fromarray(pixels).convert("L").resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BILINEAR)
    thumbnail = np.asarray(image, float)
    if thumbnail.std() < MIN_THUMBNAIL_STD:
        return ""
    centered = (thumbnail - np.vdot(thumbnail, _WINDOW) / _WINDOW.sum()) * _WINDOW
    # Without the cube root, one strong feature such as a horizon would make different images similar.
    spectrum = np.cbrt(_COSINE_BASIS @ centered @ _COSINE_BASIS.T * _WHITENING_WEIGHTS)
    return np.rint(127 * spectrum / (np.abs(spectrum).max() or 1)).astype(np.int8).tobytes().hex()


def decode_spectra(perceptual_hashes: Sequence[str]) -> np.ndarray:
    """Decode N `perceptual_hashes` to (N, F, F) float32 spectra of unit L2 norm. An empty hash gives zeros."""
    text = "".join(perceptual_hash or "00" * FREQUENCY_COUNT**2 for perceptual_hash in perceptual_hashes)
    quantized = np.frombuffer(bytes.fromhex(text), np.int8).reshape(-1, FREQUENCY_COUNT, FREQUENCY_COUNT)
    coefficients = quantized.astype(np.float32)
    return coefficients / np.maximum(np.linalg.norm(coefficients, axis=(1, 2), keepdims=True), 1)


def has_low_complexity(coefficients: np.ndarray) -> np.ndarray:
    """Return an (N,) mask of the (N, F, F) spectra `coefficients` that are sparse in frequency or in space.

    Stripes are sparse in frequency, and a bird in the sky is sparse in space. Such images often match by chance.
    """
    basis = _COSINE_BASIS.astype(np.float32)
    reconstructions = basis.T @ (coefficients * coefficients * coefficients) @ basis
    return _is_sparse(coefficients, MIN_SPECTRAL_DENSITY) | _is_sparse(reconstructions, MIN_SPATIAL_DENSITY)


def _is_sparse(matrices: np.ndarray, min_density: float) -> np.ndarray:
    """Return an (N,) mask of the N square `matrices` whose median magnitude is below `min_density` times their RMS."""
    rows = matrices.reshape(len(matrices), matrices.shape[1] ** 2)
    return np.median(np.abs(rows), axis=1) < min_density * np.sqrt(np.mean(rows * rows, axis=1))


def compute_search_keys(coefficients: np.ndarray) -> np.ndarray:
    """Map the (N, F, F) spectra `coefficients` to (N, F(F + 1)) vectors invariant to flips and 90° rotations."""
    magnitudes = np.abs(coefficients)
    rows, columns = np.triu_indices(FREQUENCY_COUNT)
    minima = np.minimum(magnitudes, magnitudes.mT)[:, rows, columns]
    maxima = np.maximum(magnitudes, magnitudes.mT)[:, rows, columns]
    return np.hstack([minima, maxima])


def correlate_spectra(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the (N,) correlations of the paired (N, F, F) spectra `left` and `right`, at the best orientation."""
    flip_signs = _FLIP_SIGNS.reshape(len(_FLIP_SIGNS), -1).T.astype(np.float32)

    def maximize_over_flips(products: np.ndarray) -> np.ndarray:
        return (products.reshape(len(left), len(flip_signs)) @ flip_signs).max(axis=1)

    return np.maximum(maximize_over_flips(left * right), maximize_over_flips(left * right.mT))


def match_orientation(pixels: np.ndarray, spectrum: np.ndarray, reference_spectrum: np.ndarray) -> np.ndarray:
    """Flip or transpose the (H, W) `pixels` so that their `spectrum` best matches `reference_spectrum`."""
    correlations = [
        (_FLIP_SIGNS * candidate * reference_spectrum).sum(axis=(1, 2)) for candidate in (spectrum, spectrum.T)
    ]
    transpose, flip_rows, flip_columns = np.unravel_index(np.argmax(correlations), (2, 2, 2))
    oriented = pixels.T if transpose else pixels
    return np.ascontiguousarray(oriented[:: -1 if flip_rows else 1, :: -1 if flip_columns else 1])
