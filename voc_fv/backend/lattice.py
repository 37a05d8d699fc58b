"""The patch geometry that anchor pruning needs in order to skip most scores of densely sampled patches.

Neighboring patches have high posteriors for the same components. So only a subset of the patches, the anchors, is
scored against all components. Each other patch is scored against the components that scored highly at the surrounding
anchors. See `cpu_kernels` for the algorithm.
"""

from typing import NamedTuple, Protocol

import numpy as np

from voc_fv.backend.assignments import Assignments

MIN_LATTICE_COMPONENTS = 64  # with fewer components, pruning removes almost none
MIN_LATTICE_ROWS = 512  # with fewer rows, selecting the anchors costs more than it saves


class Lattice(NamedTuple):
    """The positions of a block's patches, which have one size and lie on a possibly incomplete grid. In pixels."""

    centers: np.ndarray  # (T, 2): x and y
    cell_size: int  # the side of a cell, which is about the shift over which a descriptor stays similar
    # The maximum horizontal and vertical distance between anchors. With 0, every patch is scored against all
    # components, but with the same reduced precision as the image's larger patches, which do have anchors.
    max_anchor_spacing: int

    def take(self, row_indices: np.ndarray) -> "Lattice":
        """Return the lattice of the patches at `row_indices`."""
        return self._replace(centers=self.centers.take(row_indices, axis=0))


class LatticePosteriorKernel(Protocol):
    """The additional method of the posterior kernel on a device whose `uses_lattices` is true."""

    def accumulate_sums(
        self,
        vectors: np.ndarray,
        mass: np.ndarray,
        sums: np.ndarray,
        lattice: Lattice | None,
        recorded_assignments: list[Assignments] | None,
    ) -> float:
        """Add the statistics of `vectors` to an image's running totals, and return the log-likelihood of `vectors`.

        Parameters
        ----------
        vectors : (T, D) descriptors.
        mass : (K,) the running sum of posteriors, updated in place.
        sums : (K, L) the running posterior-weighted sum of features, updated in place.
        lattice : The patch positions, or None to disable anchor pruning.
        recorded_assignments : If not None, the sparse posteriors are appended to this list.
        """
