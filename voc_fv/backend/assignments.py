"""Sparse posteriors, for callers that need to know which patches contributed to an image's statistics."""

from typing import NamedTuple

import numpy as np


class Assignments(NamedTuple):
    """The non-negligible posteriors in coordinate format: γ[rows[i], components[i]] = posteriors[i]."""

    rows: np.ndarray  # uint32
    components: np.ndarray  # uint32
    posteriors: np.ndarray  # float32

    @classmethod
    def allocate(cls, capacity: int) -> "Assignments":
        """Return uninitialized arrays for `capacity` entries."""
        return cls(np.empty(capacity, np.uint32), np.empty(capacity, np.uint32), np.empty(capacity, np.float32))

    @classmethod
    def concatenate(cls, parts: list["Assignments"]) -> "Assignments":
        """Concatenate the entries of `parts`, without offsetting their row indices. A single part is not copied."""
        if len(parts) > 1:
            return cls(*map(np.concatenate, zip(*parts, strict=True)))
        return parts[0]

    def take(self, selection: np.ndarray | slice) -> "Assignments":
        """Return the entries at `selection`, which is an index array, a boolean mask or a slice."""
        return Assignments(self.rows[selection], self.components[selection], self.posteriors[selection])
