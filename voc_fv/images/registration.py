"""Pixel-level comparison of two images after registration: as duplicates, and as consecutive video frames."""

from pathlib import Path

import numpy as np

from voc_fv.images.decoding import load_preview
from voc_fv.images.sizes import ImageSize, resize_image

FRAME_SIDE = 64  # frames are compared at this resolution
MAX_FRAME_SHIFT = 24  # in pixels of FRAME_SIDE
PEAK_RADIUS = 4  # in pixels of FRAME_SIDE: correlations further from the peak belong to the sidelobe
MAX_SIDELOBE = 0.6
ALIGNMENT_SIDE = 64
DETAIL_SIDE, TILE_SIDE = 128, 8  # the detail correlation is computed per tile, at up to this resolution
MIN_TILE_DEVIATION = 0.12  # in gray levels: a flatter tile has no detail to correlate
MIN_DETAIL_CORRELATION = 0.45  # identical parts with independent sensor noise are near 0.25
# In gray levels. JPEG quality 25 stays below the first; the second allows for aliasing in a resized or rotated copy.
MAX_LOCAL_DIFFERENCE, MAX_RESAMPLED_LOCAL_DIFFERENCE = 8.0, 25.0
MIN_ROTATION_DEGREES = 1.0
MAX_CORNER_DISPLACEMENT = 0.01  # as a fraction of the side: a warp that moves no corner further is ignored
ROTATION_MARGIN = 0.08  # as a fraction of the side: the border that a rotation may have filled


def load_grayscale(path: Path, max_side: int) -> np.ndarray:
    """Return the image at `path` as (H, W) float32, scaled down to `max_side`."""
    import cv2

    pixels = load_preview(path, ImageSize(max_side=max_side))
    return (pixels if pixels.ndim == 2 else cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)).astype(np.float32)


def load_frame_detail(path: Path) -> np.ndarray:
    """Return the band-passed, contrast-normalized thumbnail of `path` that `correlate_frames` takes."""
    detail = _filter_band(resize_image(load_grayscale(path, 2 * FRAME_SIDE), FRAME_SIDE, FRAME_SIDE))
    # Without the normalization, one strong edge such as a horizon would dominate the correlation.
    return detail / np.sqrt(_blur(detail * detail, 4) + 4)


def correlate_frames(first: np.ndarray, second: np.ndarray) -> float:
    """Return the peak normalized cross-correlation of `first` and `second` over translations, above its sidelobe.

    The result is 1 for a translated copy and near 0 for unrelated images. Stripes and other repetitive patterns match
    at many translations, so their sidelobe is as high as their peak, and the result is near 0 too.
    """
    import cv2

    def correlate(image: np.ndarray, template: np.ndarray) -> np.ndarray:
        return cv2.matchTemplate(np.pad(image, MAX_FRAME_SHIFT), template, cv2.TM_CCORR)

    ones = np.ones_like(first)
    energies = correlate(first * first, ones) * correlate(ones, second * second)
    correlations = correlate(first, second) / np.sqrt(np.maximum(energies, 1))
    _, peak, _, peak_position = cv2.minMaxLoc(correlations)
    sidelobe = float(cv2.circle(correlations, peak_position, PEAK_RADIUS, 0, cv2.FILLED).max())
    return (peak - sidelobe) / (1 - min(sidelobe, MAX_SIDELOBE))


def is_duplicate(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether `first` and `second` are copies of one photograph.

    Both are results of `load_grayscale`, in the same orientation.
    Copies share their fine detail, sensor noise included, and differ nowhere by more than resampling explains.
    Two photographs of similar objects fail the first test in flat regions, or the second at a defect.
    """
    height, width = np.minimum(first.shape, second.shape).tolist()
    is_resampled = first.shape != second.shape
    first, second = resize_image(first, height, width), resize_image(second, height, width)
    if (warp := _estimate_warp(first, second)) is not None:
        is_resampled |= abs(np.degrees(warp[1, 0] - warp[0, 1]) / 2) >= MIN_ROTATION_DEGREES
        first, second = _crop_border(first), _crop_border(_apply_warp(second, warp))
    if _correlate_detail(first, second) < MIN_DETAIL_CORRELATION:
        return False
    # Clipped highlights can be reproduced from the original, but not the reverse, so try both directions.
    limit = MAX_RESAMPLED_LOCAL_DIFFERENCE if is_resampled else MAX_LOCAL_DIFFERENCE
    return any(
        _measure_local_difference(reference, _match_histogram(image, reference)) <= limit
        for reference, image in ((first, second), (second, first))
    )


def _estimate_warp(first: np.ndarray, second: np.ndarray) -> np.ndarray | None:
    """Return the (2, 3) affine map from `first` to `second` at ALIGNMENT_SIDE (Evangelidis and Psarakis 2008).

    Returns None if it is close to the identity, or if the estimation does not converge.
    """
    import cv2

    first, second = (resize_image(image, ALIGNMENT_SIDE, ALIGNMENT_SIDE) for image in (first, second))
    mask = np.pad(np.ones((ALIGNMENT_SIDE - 8,) * 2, np.uint8), 4)
    criteria = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 15, 1e-3)
    try:
        _, warp = cv2.findTransformECC(
            first, second, np.eye(2, 3, dtype=np.float32), cv2.MOTION_AFFINE, criteria, mask, 3
        )
    except cv2.error:
        return None
    corners = np.array([[0, 0, 1, 1], [0, 1, 0, 1], [1 / ALIGNMENT_SIDE] * 4])
    return warp if np.abs(warp @ corners - corners[:2]).max() > MAX_CORNER_DISPLACEMENT else None


def _apply_warp(image: np.ndarray, warp: np.ndarray) -> np.ndarray:
    """Resample the (H, W) `image` by `warp`, a result of `_estimate_warp`, rescaled to the size of `image`."""
    import cv2

    height, width = image.shape
    scale_x, scale_y = width / ALIGNMENT_SIDE, height / ALIGNMENT_SIDE
    to_pixels = np.array([[scale_x, 0, (scale_x - 1) / 2], [0, scale_y, (scale_y - 1) / 2], [0, 0, 1]])
    full_warp = (to_pixels @ np.vstack([warp, [0, 0, 1]]) @ np.linalg.inv(to_pixels))[:2]
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(image, full_warp, (width, height), flags=flags, borderMode=cv2.BORDER_REPLICATE)


def _crop_border(image: np.ndarray) -> np.ndarray:
    """Remove ROTATION_MARGIN from each edge of the (H, W) `image`."""
    top, left = (round(ROTATION_MARGIN * side) for side in image.shape)
    return image[top : image.shape[0] - top, left : image.shape[1] - left]


def _match_histogram(image: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return `image` under the monotonic tone curve that gives it the histogram of `reference`."""
    levels = np.rint(image).clip(0, 255).astype(np.uint8).ravel()
    counts = np.bincount(levels)
    used_levels = np.flatnonzero(counts)
    counts = counts[used_levels]
    means = np.add.reduceat(np.sort(reference, axis=None), np.cumsum(counts) - counts, dtype=float) / counts
    return np.interp(image, used_levels, means).astype(np.float32)


def _correlate_detail(first: np.ndarray, second: np.ndarray) -> float:
    """Return the mean correlation of the band-passed tiles that have detail in both `first` and `second`."""
    row_count, column_count = (max(min(side, DETAIL_SIDE) // TILE_SIDE, 1) for side in first.shape)

    def average_tiles(values: np.ndarray) -> np.ndarray:
        return values.reshape(row_count, TILE_SIDE, column_count, TILE_SIDE).mean(axis=(1, 3))

    shape = (row_count * TILE_SIDE, column_count * TILE_SIDE)
    first, second = (_filter_band(resize_image(image, *shape), 0.6, 1.2) for image in (first, second))
    deviations = np.sqrt([average_tiles(first * first), average_tiles(second * second)])
    has_detail = deviations.min(axis=0) >= MIN_TILE_DEVIATION
    if not has_detail.any():
        return 1.0
    return float((average_tiles(first * second)[has_detail] / deviations.prod(axis=0)[has_detail]).mean())


def _measure_local_difference(first: np.ndarray, second: np.ndarray) -> float:
    """Return how far a smoothed pixel of `first` or `second` is outside the range of its 3 x 3 neighbors in the other.

    Half of the local contrast is subtracted, since resampling and compression errors grow with it.
    """
    import cv2

    first, second = _blur(first, 1), _blur(second, 1)
    kernel = np.ones((3, 3), np.uint8)
    differences = []
    for image, other in ((first, second), (second, first)):
        upper, lower = cv2.dilate(other, kernel), cv2.erode(other, kernel)
        contrast = cv2.dilate(upper - lower, kernel, iterations=2)
        differences.append(float((np.maximum(image - upper, lower - image) - contrast / 2).max()))
    return max(differences)


def _filter_band(image: np.ndarray, fine_sigma: float = 0.8, coarse_sigma: float = 3) -> np.ndarray:
    """Band-pass filter `image` by a difference of Gaussians with `fine_sigma` and `coarse_sigma` in pixels."""
    return _blur(image, fine_sigma) - _blur(image, coarse_sigma)


def _blur(image: np.ndarray, sigma: float) -> np.ndarray:
    """Return `image` convolved with a Gaussian of `sigma` pixels."""
    import cv2

    return cv2.GaussianBlur(image, (0, 0), sigma)
