"""Additive posterior statistics, the computation that k-means, EM and encoding have in common.

Each model's log joint density is linear in a feature map φ of the data: log p(x, k) = φ(x)·slopes_k + offset_k.
"""

import math
from dataclasses import dataclass
from typing import cast

import numpy as np

from voc_fv.backend import Array, Device
from voc_fv.backend.assignments import Assignments
from voc_fv.backend.lattice import Lattice, LatticePosteriorKernel
from voc_fv.backend.linear_scores import LinearScores
from voc_fv.errors import DataError

MIN_COMPONENT_MASS = 0.5  # the M step drops a component whose posteriors sum to less than this
NON_FINITE_MESSAGE = "The descriptors contain NaN, infinity, or values too large to square."


@dataclass(frozen=True)
class PosteriorStatistics:
    """Sufficient statistics: float64 sums over T rows x_t with posteriors γ_tk. `+` merges two sets of rows."""

    row_count: int  # T
    mass: Array  # (K,) Σ_t γ_tk
    sums: Array  # (K, L) Σ_t γ_tk·φ(x_t)
    log_likelihood: Array  # Σ_t log p(x_t), as a float or as a scalar array on a GPU

    def __add__(self, other: "PosteriorStatistics") -> "PosteriorStatistics":
        return PosteriorStatistics(
            self.row_count + other.row_count,
            self.mass + other.mass,
            self.sums + other.sums,
            self.log_likelihood + other.log_likelihood,
        )

    def estimate_weights_and_means(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the weights Σγ / T and the means Σγ·φ(x) / Σγ of the components with at least MIN_COMPONENT_MASS."""
        is_retained = self.mass >= MIN_COMPONENT_MASS
        mass = self.mass[is_retained]
        return mass / mass.sum(), self.sums[is_retained] / mass[:, None]

    def check_finite(self) -> None:
        """Raise `DataError` if any row was not finite. This synchronizes a GPU, so call it after the last block."""
        if not math.isfinite(self.log_likelihood):
            raise DataError(NON_FINITE_MESSAGE)

    def to_host(self, device: Device) -> "PosteriorStatistics":
        """Return these statistics transferred from `device` to the host. Raises `DataError` if they are not finite."""
        self.check_finite()
        return PosteriorStatistics(
            self.row_count, device.to_numpy(self.mass), device.to_numpy(self.sums), float(self.log_likelihood)
        )


class Scorer:
    """Computes the posterior statistics of descriptors under `model`, with the kernels of `device`."""

    def __init__(self, model: LinearScores, device: Device) -> None:
        self.device = device
        self.feature_map = model.feature_map
        self._sums_shape = model.slopes.shape
        self._posteriors = device.kernels.PosteriorKernel(model, device)

    def compute_statistics(self, vectors: Array) -> PosteriorStatistics:
        """Return the statistics of one (T, D) block of descriptors, `vectors`, on the device."""
        return PosteriorStatistics(vectors.shape[0], *self._posteriors.compute_sums(vectors))

    def accumulate_statistics(
        self,
        total: PosteriorStatistics | None,
        vectors: Array,
        lattice: Lattice | None,
        assignments: list[Assignments] | None = None,
    ) -> PosteriorStatistics:
        """Add the (T, D) descriptors `vectors` to an image's running statistics, and return the result.

        Requires a device that `uses_lattices`. `total` is None for the image's first block; otherwise its arrays are
        updated in place. `lattice`, if any, gives the patch positions for anchor pruning. If `assignments` is a list,
        the block's posteriors are appended to it.
        """
        if total is None:
            total = PosteriorStatistics(0, np.zeros(self._sums_shape[0]), np.zeros(self._sums_shape), 0.0)
        log_likelihood = cast(LatticePosteriorKernel, self._posteriors).accumulate_sums(
            vectors, total.mass, total.sums, lattice, assignments
        )
        return PosteriorStatistics(
            total.row_count + len(vectors), total.mass, total.sums, total.log_likelihood + log_likelihood
        )

    def sum_statistics(self, blocks: list[Array]) -> PosteriorStatistics:
        """Return the summed statistics of all (T, D) descriptor `blocks`, on the host."""
        return self.device.map_and_sum(self.compute_statistics, blocks).to_host(self.device)


def round_to_float32(values: np.ndarray) -> np.ndarray:
    """Return `values` as float64, rounded so that float32 represents them exactly."""
    return values.astype(np.float32).astype(np.float64)
