"""Base classes of the encoders."""

from abc import ABC, abstractmethod
from itertools import product
from typing import Any, ClassVar

import numpy as np

from voc_fv.backend import Array, Device
from voc_fv.backend.lattice import Lattice
from voc_fv.encoders.normalize import VectorShape
from voc_fv.support.settings import Settings
from voc_fv.vocabularies.base import Vocabulary
from voc_fv.vocabularies.statistics import PosteriorStatistics, Scorer


class BoundEncoder(ABC):
    """An encoder bound to a fitted vocabulary and a device. Each subclass chooses the type of its statistics."""

    shape: VectorShape

    @abstractmethod
    def compute_statistics(self, vectors: Array) -> Any:
        """Return the statistics of one (T, D) block of descriptors, `vectors`. `+` merges those of two blocks."""

    def accumulate_statistics(self, total: Any | None, vectors: Array, lattice: Lattice | None) -> Any:
        """Add the (T, D) descriptors `vectors` to an image's running statistics, and return the result.

        `total` is None for the image's first block, and may be modified in place. `lattice`, if any, gives the patch
        positions, which a subclass may use for anchor pruning.
        """
        block_statistics = self.compute_statistics(vectors)
        return block_statistics if total is None else total + block_statistics

    @abstractmethod
    def compute_vector(self, statistics: Any) -> Array:
        """Return the unnormalized (shape.dim,) vector for the accumulated `statistics`, on the device."""


class PosteriorEncoder(BoundEncoder):
    """A bound encoder whose vector is a function of the descriptors' posterior statistics."""

    scorer: Scorer

    def compute_statistics(self, vectors: Array) -> PosteriorStatistics:
        """Return the posterior statistics of one (T, D) block of descriptors, `vectors`."""
        return self.scorer.compute_statistics(vectors)

    def accumulate_statistics(
        self, total: PosteriorStatistics | None, vectors: Array, lattice: Lattice | None
    ) -> PosteriorStatistics:
        """Add the descriptors `vectors` to `total`, with anchor pruning on `lattice` if the device supports it."""
        if self.scorer.device.uses_lattices:
            return self.scorer.accumulate_statistics(total, vectors, lattice)
        return super().accumulate_statistics(total, vectors, lattice)

    @abstractmethod
    def apply_adjoint(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Apply the adjoint (transpose) of `compute_vector` to `weights`. Requires a `is_linear` encoder on the CPU.

        `weights` has one value for each entry of the vector, grouped by component as by `VectorShape.group_by_word`.
        Returns (K, L) slopes and (K,) offsets such that
        Σ weights·entries = Σ_t Σ_k γ_tk·(slopes_k·φ(x_t) + offset_k) / T.
        """


class Encoder(Settings):
    """The settings of an encoding method. The fields are the keys of the `encoder` section of a config."""

    vocabulary_type: ClassVar[type[Vocabulary]]  # the type of vocabulary that this encoder requires
    # Whether the vector is a mean over the descriptors, and so decomposes into one contribution for each descriptor.
    is_linear: ClassVar[bool] = False

    @abstractmethod
    def get_vector_shape(self, word_count: int, descriptor_dim: int) -> VectorShape:
        """Return the layout of one region's vector, for `word_count` words of dimension `descriptor_dim`."""

    @abstractmethod
    def get_feature_names(self, word_count: int, descriptor_dim: int) -> list[str]:
        """Return a name for each entry of one region's vector, for `word_count` words of dimension `descriptor_dim`.

        A name consists of the term, the word index and any dimension index, as in mean_3_12.
        """

    @abstractmethod
    def bind_vocabulary(self, vocabulary: Any, device: Device) -> BoundEncoder:
        """Return an encoder that uses the fitted `vocabulary` and computes on `device`."""


def make_indexed_names(prefix: str, *shape: int) -> list[str]:
    """Return the name prefix_i_j… for each index (i, j, …) of an array of `shape`, in row-major order."""
    return ["_".join([prefix, *map(str, index)]) for index in product(*map(range, shape))]
