"""Rendering of an evidence map on top of its image: red for positive evidence, and blue for negative."""

import numpy as np

POSITIVE_COLOR = (230, 30, 20)
NEGATIVE_COLOR = (20, 90, 240)
MAX_OPACITY = 0.85  # at the largest absolute value of the map
# The image is shown in low-contrast grayscale, so that its own colors and shades are not mistaken for evidence.
BACKGROUND_CONTRAST = 0.55
BACKGROUND_BRIGHTNESS = 0.95


def overlay_evidence(pixels: np.ndarray, evidence: np.ndarray) -> np.ndarray:
    """Blend the (H, W) map `evidence` over the uint8 `pixels`, (H, W) or (H, W, 3), into (H, W, 3) uint8 RGB.

    The opacity is relative to the largest absolute value of `evidence`, so it is not comparable between maps.
    """
    gray = pixels.mean(axis=2, dtype=np.float32) if pixels.ndim == 3 else pixels.astype(np.float32)
    background = (255 - BACKGROUND_CONTRAST * (255 - gray))[..., None] * np.float32(BACKGROUND_BRIGHTNESS)
    max_magnitude = np.abs(evidence).max() or 1
    opacity = (MAX_OPACITY * np.abs(evidence) / max_magnitude)[..., None]
    positive_color, negative_color = np.array([POSITIVE_COLOR, NEGATIVE_COLOR], np.float32)
    colors = np.where(evidence[..., None] > 0, positive_color, negative_color)
    return (background + opacity * (colors - background)).astype(np.uint8)
