"""The representation of a mixture or codebook that the posterior kernels take as input."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

# The float32 rounding error of a score is about 1e-6 times its component's sensitivity.
MAX_FLOAT32_SENSITIVITY = 1e4
MAX_FLOAT32_SLOPE = 1e30  # larger slopes overflow float32, or the squares that they multiply underflow


@dataclass(frozen=True)
class LinearScores:
    """A model whose scores are linear in a feature map φ: score(x, k) = φ(x)·slopes[k] + offsets[k], in nats.

    The posteriors are the softmax of the scores over the K components.
    """

    feature_map: Callable[[Any, Any], Any]  # φ: (device array (T, D), np.float32 or np.float64) -> (T, L) of that dtype
    slopes: np.ndarray  # (K, L) float64
    offsets: np.ndarray  # (K,) float64
    feature_magnitudes: np.ndarray  # (L,) the typical magnitude of each feature
    hard_assignment: bool = False  # assign each row to its highest-scoring component; ties are split equally
    use_float64: bool = False  # compute everything in float64
    keep_small_posteriors: bool = (
        False  # keep the relative error small even for components with almost no posterior mass
    )

    @cached_property
    def requires_float64(self) -> bool:
        """Whether every row must be scored in float64."""
        return self.use_float64 or bool(np.abs(self.slopes).max() > MAX_FLOAT32_SLOPE)

    @property
    def supports_float32(self) -> bool:
        """Whether float32 is accurate enough for every row."""
        return not self.requires_float64 and bool(self.sensitivity.max() <= MAX_FLOAT32_SENSITIVITY)

    @cached_property
    def sensitivity(self) -> np.ndarray:
        """(K,) the change in each score when the features change by their typical magnitudes.

        The rounding error of a score is proportional to it.
        """
        return np.sqrt(np.einsum("kl,kl,l->k", self.slopes, self.slopes, self.feature_magnitudes**2))
