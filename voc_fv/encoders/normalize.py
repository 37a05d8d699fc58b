"""Normalization of an encoder's raw vectors into a classifier's input.

The steps are, in order: optional scaling by the estimated Fisher information; power normalization, sign(z)·|z|^alpha
(Perronnin, Sánchez and Mensink 2010); optional L2 normalization of each component (Arandjelović and Zisserman 2013);
L2 normalization of each pooling region; and L2 normalization of the whole vector.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import Field

from voc_fv.backend import Array, Device
from voc_fv.backend.l2_normalization import compute_inverse_sqrt
from voc_fv.support.settings import Settings

# A floor on a component's norm, relative to the root mean square norm in its region. A component below it received
# almost no descriptors, and must not be amplified to unit norm.
MIN_RELATIVE_COMPONENT_NORM = 0.01
# A floor on an entry's Fisher information, relative to the mean, for entries that are near zero in all training images.
MIN_RELATIVE_INFORMATION = 1e-4
# Exponents that are computed by repeated square roots. Without AVX-512, a general power costs 15 square roots.
EXPONENT_FACTORS = {0.25: [0.5, 0.5], 0.125: [0.5, 0.5, 0.5]}


class Normalize(Settings):
    """The `normalize` section of a config."""

    alpha: Annotated[float, Field(gt=0, le=1)] = 0.125
    per_component: bool = False
    information: Literal["closed-form", "estimated"] = "closed-form"


class VectorShape(NamedTuple):
    """The layout of one pooling region's vector: a flattened (parts, words, block size) array, then a tail."""

    word_count: int  # the number of visual words
    block_size: int  # the number of values for each word in each part
    part_count: int = 1  # 2 for a Fisher vector: the mean gradients and the sigma gradients
    tail_size: int = 0  # the number of trailing values that belong to no single word, such as mixture-weight gradients

    @property
    def dim(self) -> int:
        """The length of the vector."""
        return self.part_count * self.word_count * self.block_size + self.tail_size

    def group_by_word(self, vector: np.ndarray) -> np.ndarray:
        """Rearrange the (dim,) `vector` into one row for each word, concatenating its parts and dropping the tail."""
        blocks = vector[: self.dim - self.tail_size].reshape(self.part_count, self.word_count, self.block_size)
        return np.hstack(list(blocks))


@dataclass(frozen=True)
class Normalizer:
    """Normalizes the raw vectors of one channel.

    The L2 steps combine into one factor for each row and column group. A group is a pooling region or, with
    `per_component`, one word or the tail of a region. A large matrix can therefore be normalized in column slices.
    """

    settings: Normalize
    shape: VectorShape
    region_count: int  # the number of pooling regions
    device: Device
    information: np.ndarray | None = None  # (dim,) mean square of each entry over the training vectors
    fusion_weight: float = 1.0  # the squared L2 norm of each normalized vector

    def __call__(self, raw_vectors: Array) -> Array:
        """Apply all normalization steps to the (N, dim) `raw_vectors`."""
        power_normalized = self.apply_power(raw_vectors)
        return self.apply_l2_factors(power_normalized, self.compute_l2_factors(power_normalized))

    def apply_power(self, raw_vectors: Array, columns: slice = slice(None)) -> Array:
        """Apply the elementwise steps: any scaling by the Fisher information, then power normalization.

        `raw_vectors` contains only the slice `columns` of the (N, dim) matrix.
        """
        if self._information_scales is not None:
            raw_vectors = raw_vectors * self._information_scales[columns]
        return apply_signed_power(raw_vectors, self.settings.alpha, self.device)

    def compute_l2_factors(self, power_normalized: Array) -> Array:
        """Return the (N, groups) L2 normalization factors of the complete (N, dim) vectors `power_normalized`."""
        xp = self.device.xp
        row_count = power_normalized.shape[0]
        squared_norms = self._compute_squared_group_norms(
            xp.reshape(power_normalized, (row_count, self.region_count, -1))
        )
        if squared_norms.shape[1:] == (1, 1):  # with a single group, the three L2 steps reduce to one
            return compute_inverse_sqrt(squared_norms[:, 0, :] / self.fusion_weight, self.device)
        min_squared_norms = MIN_RELATIVE_COMPONENT_NORM**2 * xp.mean(squared_norms, axis=2, keepdims=True)
        factors = compute_inverse_sqrt(xp.maximum(squared_norms, min_squared_norms), self.device)
        for axes in ((2,), (1, 2)):  # each region, then the whole vector
            squared_totals = xp.sum(squared_norms * factors * factors, axis=axes, keepdims=True)
            factors = factors * compute_inverse_sqrt(squared_totals, self.device)
        return xp.reshape(factors, (row_count, -1)) * self.fusion_weight**0.5

    def apply_l2_factors(self, power_normalized: Array, l2_factors: Array, columns: slice = slice(None)) -> Array:
        """Multiply each column of `power_normalized` by its group's column of the (N, groups) `l2_factors`.

        `power_normalized` contains only the slice `columns` of the (N, dim) matrix.
        """
        if l2_factors.shape[1] > 1:
            l2_factors = self.device.xp.take(l2_factors, self._group_indices[columns], axis=1)
        return power_normalized * l2_factors

    def _compute_squared_group_norms(self, region_vectors: Array) -> Array:
        """Return the (N, regions, groups per region) squared L2 norms of `region_vectors`, (N, regions, shape.dim)."""
        xp = self.device.xp
        if not self.settings.per_component:
            return xp.vecdot(region_vectors, region_vectors)[..., None]
        word_count, block_size, part_count, tail_size = self.shape
        tail_start = self.shape.dim - tail_size
        blocks = xp.reshape(
            region_vectors[..., :tail_start], (-1, self.region_count, part_count, word_count, block_size)
        )
        squared_norms = xp.sum(xp.vecdot(blocks, blocks), axis=2)
        if not tail_size:
            return squared_norms
        tails = region_vectors[..., tail_start:]
        return xp.concat([squared_norms, xp.vecdot(tails, tails)[..., None]], axis=2)

    @cached_property
    def _group_indices(self) -> Array:
        """(dim,) group index of each column."""
        word_count, block_size, part_count, tail_size = self.shape
        if self.settings.per_component:
            word_indices = np.tile(np.arange(word_count).repeat(block_size), part_count)
            indices_in_region = np.concatenate([word_indices, np.full(tail_size, word_count)])
        else:
            indices_in_region = np.zeros(self.shape.dim, int)
        groups_per_region = indices_in_region.max() + 1
        return self.device.to_device(
            (np.arange(self.region_count)[:, None] * groups_per_region + indices_in_region).ravel()
        )

    @cached_property
    def _information_scales(self) -> Array | None:
        """(dim,) inverse square root of the diagonal of the Fisher information, or None if it was not estimated.

        The Fisher information is E[U·Uᵀ] (Daróczy, Benczúr and Rónyai 2013, section 2.3).
        """
        if self.information is None:
            return None
        min_information = MIN_RELATIVE_INFORMATION * self.information.mean()
        if min_information == 0:
            min_information = 1.0
        return self.device.to_device(np.maximum(self.information, min_information) ** -0.5, np.float32)


def apply_signed_power(values: Array, alpha: float, device: Device) -> Array:
    """Return sign(z)·|z|^`alpha` for each entry z of `values`, an array on `device`."""
    if alpha == 1:
        return values
    magnitudes = device.xp.abs(values)
    for exponent in EXPONENT_FACTORS.get(alpha, [alpha]):
        magnitudes **= exponent
    return device.xp.copysign(magnitudes, values)
