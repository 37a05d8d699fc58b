"""Locality-constrained linear coding (LLC), in its fast approximate form (Wang et al. 2010, section 3).

A descriptor x is coded as the least-squares combination of its nearest words c_1 … c_n, with weights that sum to 1:

    C_ij = (c_i − x)·(c_j − x)        w ∝ (C + beta·trace(C)·I)⁻¹·1

The codes are max-pooled over each region. The neighbor search and the least-squares solver always run on the CPU.
"""

import operator
from dataclasses import dataclass
from functools import reduce
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from voc_fv.backend import Array, Device
from voc_fv.backend.threads import map_in_order
from voc_fv.encoders.base import BoundEncoder, Encoder, make_indexed_names
from voc_fv.encoders.normalize import VectorShape
from voc_fv.vocabularies.kmeans import Codebook
from voc_fv.vocabularies.neighbors import NeighborIndex, SearchMethod


class Llc(Encoder):
    """Settings of locality-constrained linear coding."""

    kind: Literal["llc"] = "llc"
    neighbours: Annotated[int, Field(ge=1, le=64)] = 5  # the number of words that code each descriptor
    beta: Annotated[float, Field(gt=0)] = 1e-4  # the regularization strength, relative to trace(C)
    search: SearchMethod = "lists"  # the approximate neighbor search for a large codebook

    vocabulary_type = Codebook

    def get_vector_shape(self, word_count: int, descriptor_dim: int) -> VectorShape:
        return VectorShape(word_count, 1)

    def get_feature_names(self, word_count: int, descriptor_dim: int) -> list[str]:
        return make_indexed_names("code", word_count)

    def bind_vocabulary(self, vocabulary: Codebook, device: Device) -> BoundEncoder:
        return _BoundLlc(self, vocabulary, device)


@dataclass(frozen=True)
class MaxPooledCodes:
    """The maximum LLC weight of each word over a set of descriptors. `+` merges two sets by elementwise maximum."""

    weights: np.ndarray  # (K,)

    def __add__(self, other: "MaxPooledCodes") -> "MaxPooledCodes":
        return MaxPooledCodes(np.maximum(self.weights, other.weights))


class _BoundLlc(BoundEncoder):
    """Computes LLC vectors over `codebook` for descriptors on `device`."""

    def __init__(self, settings: Llc, codebook: Codebook, device: Device) -> None:
        self.settings = settings
        self.device = device
        self.shape = settings.get_vector_shape(*codebook.centers.shape)
        self.centers = codebook.centers.astype(np.float32)
        self.neighbor_index = NeighborIndex(self.centers, settings.search)

    def compute_statistics(self, vectors: Array) -> MaxPooledCodes:
        """Return the max-pooled codes of the (T, D) descriptors `vectors`, computed on the idle CPU workers."""
        from voc_fv.backend.cpu_kernels.llc_codes import compute_max_pooled_codes

        neighbor_count = min(self.settings.neighbours, len(self.centers))

        def encode_chunk(chunk: np.ndarray) -> MaxPooledCodes:
            neighbor_indices = self.neighbor_index.find_nearest(chunk, neighbor_count)
            return MaxPooledCodes(compute_max_pooled_codes(chunk, self.centers, neighbor_indices, self.settings.beta))

        host_vectors = np.ascontiguousarray(self.device.to_numpy(vectors))
        worker_count = self.device.threads_per_task
        chunks = np.array_split(host_vectors, min(worker_count, len(host_vectors)))
        return reduce(operator.add, map_in_order(encode_chunk, chunks, worker_count))

    def compute_vector(self, statistics: MaxPooledCodes) -> Array:
        """Return the (K,) max-pooled weights in `statistics`, on the device."""
        return self.device.to_device(statistics.weights)
