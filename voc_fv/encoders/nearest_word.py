"""Hard-assignment encoders, which assign each descriptor x_t to its nearest word c_k.

Each is a function of the word frequencies p and the residuals r:

    p_k = (the number of descriptors assigned to word k) / T        r_k = Σ (x_t − c_k) / T, over those descriptors
"""

from abc import abstractmethod
from types import ModuleType
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from voc_fv.backend import Array, Device
from voc_fv.encoders.base import BoundEncoder, Encoder, PosteriorEncoder, make_indexed_names
from voc_fv.encoders.normalize import VectorShape
from voc_fv.vocabularies.kmeans import Codebook
from voc_fv.vocabularies.statistics import PosteriorStatistics, Scorer


class NearestWord(Encoder):
    """Base class of the settings of hard-assignment encoders."""

    vocabulary_type = Codebook

    @abstractmethod
    def compute_word_blocks(self, frequencies: Array, residuals: Array, xp: ModuleType) -> Array:
        """Return the vector with one row for each word, from the (K, 1) `frequencies` and the (K, D) `residuals`.

        `xp` is the array namespace of both.
        """

    def bind_vocabulary(self, vocabulary: Codebook, device: Device) -> BoundEncoder:
        return _BoundNearestWord(self, vocabulary, device)


class BagOfWords(NearestWord):
    """The histogram of word frequencies p_k (Csurka et al. 2004)."""

    kind: Literal["bow"] = "bow"

    is_linear = True

    def get_vector_shape(self, word_count: int, descriptor_dim: int) -> VectorShape:
        return VectorShape(word_count, 1)

    def get_feature_names(self, word_count: int, descriptor_dim: int) -> list[str]:
        return make_indexed_names("count", word_count)

    def compute_word_blocks(self, frequencies: Array, residuals: Array, xp: ModuleType) -> Array:
        return frequencies


class Vlad(NearestWord):
    """The vector of locally aggregated descriptors: the residuals r_k (Jégou et al. 2010)."""

    kind: Literal["vlad"] = "vlad"

    is_linear = True

    def get_vector_shape(self, word_count: int, descriptor_dim: int) -> VectorShape:
        return VectorShape(word_count, descriptor_dim)

    def get_feature_names(self, word_count: int, descriptor_dim: int) -> list[str]:
        return make_indexed_names("residual", word_count, descriptor_dim)

    def compute_word_blocks(self, frequencies: Array, residuals: Array, xp: ModuleType) -> Array:
        return residuals


class SuperVector(NearestWord):
    """Super-vector coding: [s·√p_k, r_k / √p_k] for each word (Zhou et al. 2010)."""

    kind: Literal["super-vector"] = "super-vector"
    s: Annotated[float, Field(ge=0)] = 0.1

    def get_vector_shape(self, word_count: int, descriptor_dim: int) -> VectorShape:
        return VectorShape(word_count, descriptor_dim + 1)

    def get_feature_names(self, word_count: int, descriptor_dim: int) -> list[str]:
        names = []
        for word_index in range(word_count):
            names.append(f"count_{word_index}")
            names.extend(make_indexed_names(f"residual_{word_index}", descriptor_dim))
        return names

    def compute_word_blocks(self, frequencies: Array, residuals: Array, xp: ModuleType) -> Array:
        sqrt_frequencies = xp.sqrt(frequencies)
        divisors = xp.where(sqrt_frequencies > 0, sqrt_frequencies, xp.ones_like(sqrt_frequencies))
        return xp.concat([self.s * sqrt_frequencies, residuals / divisors], axis=1)


class _BoundNearestWord(PosteriorEncoder):
    """Computes the hard-assignment encoding that `settings` defines, over `codebook` on `device`."""

    def __init__(self, settings: NearestWord, codebook: Codebook, device: Device) -> None:
        self.settings = settings
        self.xp = device.xp
        self.shape = settings.get_vector_shape(*codebook.centers.shape)
        self.scorer = Scorer(codebook.to_linear_scores(device), device)
        self.centers = device.to_device(
            codebook.centers - codebook.origin
        )  # relative to the origin, like the statistics

    def compute_vector(self, statistics: PosteriorStatistics) -> Array:
        """Return the unnormalized (shape.dim,) vector for the accumulated `statistics`."""
        statistics.check_finite()
        counts = statistics.mass[:, None]
        frequencies = counts / statistics.row_count
        residuals = (statistics.sums - counts * self.centers) / statistics.row_count
        return self.xp.reshape(self.settings.compute_word_blocks(frequencies, residuals, self.xp), (-1,))

    def apply_adjoint(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Apply the adjoint of `compute_vector` to `weights`, which is (K, 1) for a bag of words and (K, D) for VLAD.

        Returns (K, D) slopes and (K,) offsets.
        """
        if isinstance(self.settings, BagOfWords):
            return np.zeros_like(self.centers), weights[:, 0]
        return weights, -np.vecdot(weights, self.centers)
