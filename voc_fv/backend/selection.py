"""Resolves the device name `auto`, `cpu` or `cuda` to a `Device` that has passed its self-test."""

import logging
import threading
from dataclasses import replace
from functools import cache

from voc_fv.backend import cuda, self_test
from voc_fv.backend.accelerator import Accelerator
from voc_fv.backend.device import Device, create_cpu_device
from voc_fv.errors import ConfigError, DeviceError

log = logging.getLogger(__name__)

INSTALL_HINT = (
    'In the vocfv checkout, run: pip install ".[cuda12]" (or ".[cuda13]" for CUDA 13, never both). Or use --device cpu.'
)
# The relative error of the self-test's matrix product is under 1e-6 in float32, and 3e-4 in TF32 (10 mantissa bits).
MATMUL_TOLERANCE = 2e-5
FUSED_KERNEL_TOLERANCE = 1e-4
ERROR_EXCERPT_LENGTH = 200  # characters kept from each end of a long error message
_GPU_INITIALIZATION_LOCK = threading.Lock()  # `functools.cache` does not serialize concurrent first calls


def select_device(device_name: str = "auto", workers: int | None = None) -> Device:
    """Return the device that `device_name` selects, and log it.

    Parameters
    ----------
    device_name : "cpu", "cuda", or "auto" for the GPU if it passes its self-test and the CPU otherwise.
    workers : The number of host threads. The default is one per available core.

    Raises
    ------
    ConfigError : `device_name` is none of these.
    DeviceError : `device_name` is "cuda" and no GPU is usable.
    """
    if device_name not in ("auto", "cpu", "cuda"):
        raise ConfigError(f"device must be 'auto', 'cpu' or 'cuda'; got {device_name!r}.")
    cpu_device = create_cpu_device(workers)
    if device_name == "cpu":
        log.info("Device: %s", cpu_device.description)
        return cpu_device
    with _GPU_INITIALIZATION_LOCK:
        gpu, status = _initialize_gpu()
    if gpu is not None:
        log.info("Device: %s (the self-test matched the CPU)", gpu.description)
        log.info("Kernels: %s", status)
        return replace(gpu, workers=cpu_device.workers)
    if device_name == "cuda":
        raise DeviceError(f"No usable GPU: {status}. {INSTALL_HINT}")
    log.info("Device: %s (no usable GPU: %s)", cpu_device.description, status)
    return cpu_device


@cache
def _initialize_gpu() -> tuple[Accelerator | None, str]:
    """Open and self-test the GPU. Return it with a description of its kernels, or None with the failure reason."""
    try:
        gpu = cuda.open_gpu()
        relative_error = self_test.measure_matmul_error(gpu)
    except Exception as error:  # CuPy raises many unrelated types, at import and at the first kernel launch
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            return None, "CuPy is not installed"
        return None, _format_exception(error)
    if not relative_error < MATMUL_TOLERANCE:  # also true for NaN
        return None, f"the self-test on {gpu.description} differs from the CPU by {relative_error:.0e}"
    return _select_kernels(gpu)


def _select_kernels(gpu: Accelerator) -> tuple[Accelerator | None, str]:
    """Return `gpu`, with the fused kernels if they pass their self-test, and a description of the selected kernels.

    If the self-test crashes the GPU, return None and the failure reason.
    """
    try:
        fused_gpu = replace(gpu, fused_kernels=cuda.create_fused_kernels())
        relative_error = self_test.measure_fused_kernel_error(fused_gpu)
    except Exception as error:  # Triton raises many unrelated types; it also needs a C compiler and a recent driver
        if not _is_gpu_usable(gpu):
            return None, (
                f"the self-test of the fused kernels crashed on {gpu.description} ({_format_exception(error)}); "
                "uninstall Triton to use the GPU without them"
            )
        return gpu, f"array operations (no fused kernels: {_format_exception(error)})"
    if not relative_error < FUSED_KERNEL_TOLERANCE:  # also true for NaN
        return gpu, f"array operations (the fused kernels' self-test differs from the CPU by {relative_error:.0e})"
    return fused_gpu, f"fused (the self-test matched the CPU to {relative_error:.0e})"


def _is_gpu_usable(gpu: Accelerator) -> bool:
    """Return whether `gpu` still passes the matrix product self-test.

    After a kernel error, such as an illegal memory access, every later CUDA call in the process fails.
    """
    try:
        return self_test.measure_matmul_error(gpu) < MATMUL_TOLERANCE
    except Exception:
        return False


def _format_exception(error: Exception) -> str:
    """Return the message of `error` on one line, with the middle of a long message omitted."""
    message = " ".join(str(error).split())
    if len(message) > 2 * ERROR_EXCERPT_LENGTH:  # Triton quotes the kernel's source first and the cause last
        message = f"{message[:ERROR_EXCERPT_LENGTH]} ... {message[-ERROR_EXCERPT_LENGTH:]}"
    if isinstance(error, DeviceError):
        return message
    return f"{type(error).__name__}: {message}"
