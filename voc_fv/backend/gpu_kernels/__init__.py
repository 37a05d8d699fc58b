"""Fused GPU kernels in Triton. They compute what `array_kernels` defines, and delegate all other kernels to it.

The posterior sums (`posteriors.py`) take four launches per block, and store no N x K matrix:

    split_rows               computes each row's features, as two float16 parts       22 bits of its largest value
    compute_row_normalizers  scores a tile of rows against every component            float32, on tensor cores
    sum_row_chunks           scores again, and sums γ·row for a tile of components    float32, on tensor cores
    merge_chunk_sums         adds the sums of the chunks                              float64

Terms
    program   One thread block of a launch.
    tile      The rows and components that a program scores at once.
    chunk     The rows that a program sums.
    panel     The columns that a program sums.
    segment   The columns of one tensor core product.

Descriptors (`patches.py`) take two launches to filter the planes, and one to gather, normalize and project.

To test a change without a GPU, run `pytest tests/backend/test_fused*.py`: it runs these kernels in Triton's
interpreter, and compiles them for three GPU architectures. On a GPU, run `make gpu-check`.
"""

import logging
from functools import cached_property
from typing import Any

import numpy as np
from triton.runtime.errors import OutOfResources

from voc_fv.backend import array_kernels
from voc_fv.backend.device import Array, Device
from voc_fv.backend.gpu_kernels import patches
from voc_fv.backend.gpu_kernels.launching import Launcher
from voc_fv.backend.gpu_kernels.posteriors import FusedPosteriorKernel
from voc_fv.backend.gpu_kernels.tiles import TileConfig, select_tile_config
from voc_fv.backend.linear_scores import LinearScores
from voc_fv.backend.projection import Projection

log = logging.getLogger(__name__)

MAX_FEATURE_COUNT = 2048  # each panel scores whole rows, so the cost is quadratic in the feature count


class FusedKernels:
    """The `Kernels` that run on `launcher`. `tile_config` defaults to the one for the launcher's shared memory."""

    def __init__(self, launcher: Launcher, tile_config: TileConfig | None = None) -> None:
        self.launcher = launcher
        self.tile_config = select_tile_config(launcher.shared_memory_bytes) if tile_config is None else tile_config
        self.unsupported_feature_counts: set[int] = set()  # their kernels raised `OutOfResources` on this GPU

    def __getattr__(self, name: str) -> Any:
        """Return the kernel `name` of `array_kernels`, if it has no fused version."""
        return getattr(array_kernels, name)

    def PosteriorKernel(self, model: LinearScores, device: Device) -> "_PosteriorKernelWithFallback":
        """Return the posterior kernel for `model` on `device`. It is named like the class in `array_kernels`."""
        return _PosteriorKernelWithFallback(model, device, self)

    def apply_separable_filter(self, planes: Array, taps: np.ndarray, anchor: int, row_indices: np.ndarray) -> Array:
        """The fused version of `array_kernels.apply_separable_filter`, which documents the parameters."""
        return patches.launch_separable_filter(self.launcher, planes, taps, anchor, row_indices)

    def compute_patch_histograms(
        self, cells: Array, corners: Array, offsets: Array, weights: Array, clip: float, root: bool
    ) -> tuple[Array, Array]:
        """The fused version of `array_kernels.compute_patch_histograms`, which documents the parameters."""
        return patches.launch_patch_histograms(self.launcher, cells, corners, offsets, weights, clip, root)

    def compute_projected_histograms(
        self,
        cells: Array,
        corners: Array,
        offsets: Array,
        weights: Array,
        clip: float,
        root: bool,
        projection: Projection,
    ) -> tuple[Array, Array]:
        """The fused version of `array_kernels.compute_projected_histograms`, which documents the parameters."""
        return patches.launch_patch_histograms(self.launcher, cells, corners, offsets, weights, clip, root, projection)


class _PosteriorKernelWithFallback:
    """Computes the posterior sums of `model` on `device` with the fused `kernels`, or else with `array_kernels`."""

    def __init__(self, model: LinearScores, device: Device, kernels: FusedKernels) -> None:
        self.model = model
        self.device = device
        self.kernels = kernels
        self.feature_count = model.slopes.shape[1]
        self._fused_kernel: FusedPosteriorKernel | None = None
        if model.supports_float32 and self.feature_count <= MAX_FEATURE_COUNT:
            self._fused_kernel = FusedPosteriorKernel(model, device, kernels.launcher, kernels.tile_config)

    @cached_property
    def _fallback_kernel(self) -> array_kernels.PosteriorKernel:
        return array_kernels.PosteriorKernel(self.model, self.device)

    def compute_sums(self, vectors: Array) -> array_kernels.SufficientStatistics:
        """Return the posterior mass (K,), the weighted feature sums (K, L) and the log-likelihood of `vectors`."""
        is_supported = self.feature_count not in self.kernels.unsupported_feature_counts
        if self._fused_kernel and vectors.dtype == np.float32 and is_supported:
            try:
                return self._fused_kernel.compute_sums(vectors)
            except OutOfResources as error:  # resource usage depends on the GPU and on the Triton version
                log.warning("Falling back to the array kernels for rows of %d features: %s", self.feature_count, error)
                self.kernels.unsupported_feature_counts.add(self.feature_count)
        return self._fallback_kernel.compute_sums(vectors)
