"""GPU self-tests: small computations whose relative error is measured against NumPy on the CPU."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from voc_fv.backend.accelerator import Accelerator
from voc_fv.backend.centered_feature_map import CenteredFeatureMap
from voc_fv.backend.device import Array, Device
from voc_fv.backend.linear_scores import LinearScores
from voc_fv.backend.projection import Projection


def measure_matmul_error(device: Device) -> float:
    """Return the relative error of exp(A) @ B in float32 on `device`, against float64 on the CPU.

    This covers the parts that can fail independently: cuBLAS and its precision, the kernel compiler, and copies.
    """
    left, right = np.random.default_rng(0).standard_normal((2, 256, 256), np.float32)
    actual = device.to_numpy(device.xp.exp(device.to_device(left)) @ device.to_device(right))
    expected = np.exp(left.astype(np.float64)) @ right
    return _compute_relative_error(actual, expected)


def measure_fused_kernel_error(gpu: Accelerator) -> float:
    """Return the largest relative error of the fused kernels of `gpu`, against `array_kernels` on the CPU."""
    reference_device = replace(gpu, xp=np, array_device="cpu", to_host=np.asarray, fused_kernels=None)
    actual_outputs = _run_kernels(gpu, float64_posteriors=False)
    expected_outputs = _run_kernels(reference_device, float64_posteriors=True)
    errors = [
        _compute_relative_error(gpu.to_numpy(actual), expected)
        for actual, expected in zip(actual_outputs, expected_outputs, strict=True)
    ]
    return float(np.max(errors))  # unlike the built-in `max`, it propagates NaN


def _run_kernels(device: Accelerator, float64_posteriors: bool) -> Iterator[Array]:
    """Yield the outputs of each kernel that has a fused version, on `device` with fixed random inputs.

    The posterior sums use float64 if `float64_posteriors`. The dimensions are those of the config `exp2`, so that a
    run of it reuses the compiled kernels.
    """
    rng = np.random.default_rng(0)
    kernels = device.kernels
    planes = device.to_device(rng.random((20, 20, 9)) ** 4, np.float32)
    filtered_planes = kernels.apply_separable_filter(planes, np.array([0.25, 0.5, 0.25], np.float32), 1, np.arange(20))
    yield filtered_planes

    cells = device.xp.reshape(filtered_planes, (-1, 9))
    corners = device.to_device(np.arange(150))
    cell_offsets = device.to_device(np.arange(16) * 15)
    weights = device.to_device(np.ones(144, np.float32))
    mean = device.to_device(np.full(144, 0.08), np.float32)
    axes = device.to_device(rng.normal(size=(144, 96)), np.float32)
    yield from kernels.compute_projected_histograms(
        cells, corners, cell_offsets, weights, 0.2, True, Projection(mean, axes)
    )
    yield from kernels.compute_patch_histograms(cells, corners, cell_offsets, weights, 0.2, True)

    slopes = rng.normal(0, 0.5, (150, 192))
    offsets = rng.normal(size=150)
    for is_hard in (False, True):
        feature_count = 96 if is_hard else 192
        feature_map = CenteredFeatureMap(np.full(96, 0.125), not is_hard, device)
        model = LinearScores(
            feature_map, slopes[:, :feature_count], offsets, np.ones(feature_count), is_hard, float64_posteriors
        )
        vectors = device.to_device(rng.normal(size=(150, 96)), np.float32)
        yield from kernels.PosteriorKernel(model, device).compute_sums(vectors)


def _compute_relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return ‖`actual` − `expected`‖ / ‖`expected`‖."""
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
