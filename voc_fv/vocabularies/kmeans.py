"""k-means: greedy k-means++ initialization (Arthur and Vassilvitskii 2007), then Lloyd's iterations, as hard EM."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from voc_fv.backend import Array, Device
from voc_fv.backend.centered_feature_map import CenteredFeatureMap
from voc_fv.backend.linear_scores import LinearScores
from voc_fv.backend.threads import limit_blas_to_one_thread
from voc_fv.errors import DataError
from voc_fv.support.stored_fields import stored_as
from voc_fv.vocabularies import em
from voc_fv.vocabularies.sample import DescriptorSample
from voc_fv.vocabularies.statistics import round_to_float32

SEEDING_ROWS_PER_CENTER = 16
MIN_SEEDING_ROWS = 4096
MAX_KMEANS_PLUSPLUS_CENTERS = 2048  # k-means++ is sequential and quadratic, so larger codebooks start from random rows
MAX_SEED_BATCH_SIZE = 8
# Parameters of the k-means run that initializes a mixture:
INIT_ROWS_PER_COMPONENT = 256
MIN_INIT_ROWS = 20_000
INIT_MAX_ITER = 20
INIT_TOL = 1e-3


@dataclass(frozen=True)
class Codebook:
    """K cluster centers (visual words) in D dimensions."""

    centers: np.ndarray = stored_as("centres")  # (K, D)

    file_stem: ClassVar[str] = "codebook"

    @classmethod
    def create_trainer(cls, sample: DescriptorSample, variance_floor: float) -> "KmeansTrainer":
        """Create a k-means trainer for `sample`. `variance_floor` is ignored, because a codebook has no variances."""
        return KmeansTrainer(sample)

    def __len__(self) -> int:
        return len(self.centers)

    @cached_property
    def origin(self) -> np.ndarray:
        """(D,) mean of the centers, rounded to float32 precision."""
        return round_to_float32(self.centers.mean(axis=0))

    def to_linear_scores(self, device: Device, use_float64: bool = False) -> LinearScores:
        """Return linear scores for `device` that assign each row to its nearest center, in float64 if `use_float64`.

        argmin_k |x − c_k|² = argmax_k (x·c_k − |c_k|²/2), with the origin subtracted from x and c.
        """
        centers = self.centers - self.origin
        variance = np.mean(centers * centers) or 1.0  # dividing by the variance scales the scores to nats
        return LinearScores(
            feature_map=CenteredFeatureMap(self.origin, False, device),
            slopes=centers / variance,
            offsets=-0.5 * (centers * centers).sum(axis=1) / variance,
            feature_magnitudes=np.full(centers.shape[1], np.sqrt(variance)),
            hard_assignment=True,
            use_float64=use_float64,
        )


class KmeansTrainer:
    """Fits a codebook to `sample` by Lloyd's algorithm."""

    def __init__(self, sample: DescriptorSample) -> None:
        self.sample = sample
        self.device = sample.device

    def initialize_model(self, component_count: int, rng: np.random.Generator) -> Codebook:
        """Return an initial codebook of `component_count` rows of the sample, selected with `rng`.

        Raises `DataError` if the sample has fewer than `component_count` rows.
        """
        if self.sample.row_count < component_count:
            raise DataError(
                f"Cannot fit {component_count} components to {self.sample.row_count} descriptors: "
                "the number of components must not exceed the number of descriptors."
            )
        if component_count > MAX_KMEANS_PLUSPLUS_CENTERS:
            return Codebook(self.sample.draw_rows(component_count, rng).astype(np.float64))
        row_count = max(SEEDING_ROWS_PER_CENTER * component_count, MIN_SEEDING_ROWS)
        rows = rng.permutation(self.sample.draw_rows(row_count, rng))
        with limit_blas_to_one_thread():
            centered_rows = self.device.to_device(rows - self.sample.mean, rows.dtype)
            seed_indices = _select_seed_indices(centered_rows, component_count, self.device, rng)
        return Codebook(rows[seed_indices].astype(np.float64))

    def run_iteration(self, codebook: Codebook) -> tuple[Codebook, float]:
        """Run one Lloyd iteration: move each center of `codebook` to the mean of its rows, unless it has none.

        Returns the updated codebook and the mean log-density of the rows under spherical Gaussians at their centers in
        `codebook`, whose variance is the mean squared error. On this scale, `tol` means the same as for a mixture.
        """
        sample = self.sample
        centers = codebook.centers - codebook.origin
        statistics = sample.compute_statistics(codebook)
        counts = statistics.mass[:, None]
        explained_variance = (centers * (2 * statistics.sums - counts * centers)).sum(axis=0) / sample.row_count
        mean_squared_error = np.mean(sample.variance + (sample.mean - codebook.origin) ** 2 - explained_variance)
        log_density = -0.5 * centers.shape[1] * math.log(2 * math.pi * math.e * max(mean_squared_error, 1e-300))
        updated_centers = np.divide(statistics.sums, counts, out=centers, where=counts > 0)
        return Codebook(updated_centers + codebook.origin), log_density


def fit_initial_clusters(
    sample: DescriptorSample,
    cluster_count: int,
    rng: np.random.Generator,
    transform: Callable[[Array], Array] | None = None,
) -> tuple[Codebook, list[Array]]:
    """Fit `cluster_count` k-means clusters to a subset of `sample` drawn with `rng`, to initialize a mixture.

    `transform`, if any, is applied to each block of the subset before clustering. Returns the codebook and the
    transformed blocks, which are on the sample's device.
    """
    device = sample.device
    rows = sample.draw_rows(max(INIT_ROWS_PER_COMPONENT * cluster_count, MIN_INIT_ROWS), rng)
    blocks = []
    for block in device.split_into_blocks(rows, 2 * max(cluster_count, rows.shape[1])):
        device_block = device.to_device(block)
        blocks.append(transform(device_block) if transform else device_block)
    trainer = KmeansTrainer(DescriptorSample(blocks, device))
    return em.fit_model(trainer, trainer.initialize_model(cluster_count, rng), INIT_MAX_ITER, INIT_TOL).model, blocks


def _select_seed_indices(rows: Array, seed_count: int, device: Device, rng: np.random.Generator) -> list[int]:
    """Return the indices of `seed_count` initial centers among the shuffled (T, D) `rows`, by greedy k-means++.

    For each seed, `rng` draws a few candidates with probability proportional to their squared distance from the nearest
    previous seed. The candidate that minimizes the sum of these distances is selected. `rows` is on `device`.
    """
    xp = device.xp
    squared_norms = xp.vecdot(rows, rows)
    transposed_rows = device.to_device(rows.T)

    def compute_squared_distances(indices: Array) -> Array:
        """Return the (len(indices), T) squared distances from the rows at `indices` to all rows."""
        distances = (-2 * xp.take(rows, indices, axis=0)) @ transposed_rows
        distances += squared_norms
        distances += xp.take(squared_norms, indices)[:, None]
        return xp.abs(distances)  # rounding can make a distance near zero negative

    seed_indices = [0]
    candidates_per_seed = 2 + int(math.log(seed_count))
    min_distances = compute_squared_distances(device.to_device(np.array(seed_indices)))[0, :]
    while len(seed_indices) < seed_count:
        # A batch of seeds shares one matrix product. It is at most 1/8 of both the selected and the remaining seeds.
        remaining_count = seed_count - len(seed_indices)
        batch_size = min(max(min(len(seed_indices), remaining_count) // 8, 1), MAX_SEED_BATCH_SIZE)
        candidate_count = batch_size * candidates_per_seed
        cumulative_distances = xp.cumulative_sum(min_distances, dtype=xp.float64)
        thresholds = device.to_device(rng.random(candidate_count)) * cumulative_distances[-1]
        candidate_indices = xp.searchsorted(cumulative_distances, thresholds)
        candidate_distances = compute_squared_distances(candidate_indices)
        for start in range(0, candidate_count, candidates_per_seed):
            updated_distances = xp.minimum(candidate_distances[start : start + candidates_per_seed, :], min_distances)
            best_offset = int(xp.argmin(xp.sum(updated_distances, axis=1)))
            seed_indices.append(int(candidate_indices[start + best_offset]))
            min_distances = updated_distances[best_offset, :]
    return seed_indices
