"""An NVIDIA GPU through CuPy. No other module imports CuPy."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from voc_fv.backend.accelerator import Accelerator
from voc_fv.backend.device import Kernels
from voc_fv.errors import DeviceError

MIN_COMPUTE_CAPABILITY = 8  # Ampere, the oldest architecture that Triton supports
_ENVIRONMENT_LOCK = threading.Lock()


@contextmanager
def _override_environment_variable(name: str, value: str) -> Iterator[None]:
    """Set the variable `name` to `value` for the block, without modifying any other variable."""
    with _ENVIRONMENT_LOCK:
        previous_value = os.environ.get(name)
        os.environ[name] = value
        try:
            yield
        finally:
            if previous_value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = previous_value


def open_gpu() -> Accelerator:
    """Return CuPy's current GPU, without fused kernels. CuPy's exception propagates if there is no GPU."""
    import cupy
    from array_api_compat import cupy as xp

    # TF32 has 10 mantissa bits, too few for posteriors. CuPy reads CUPY_TF32 once, at its first matrix product.
    with _override_environment_variable("CUPY_TF32", "0"):
        cupy.ones((2, 2), "float32") @ cupy.ones((2, 2), "float32")
    cupy_device = cupy.cuda.Device()
    gpu_name = cupy.cuda.runtime.getDeviceProperties(cupy_device.id)["name"].decode()

    def query_free_bytes() -> int:
        """Return the bytes that CuPy can still allocate, within the limit of its memory pool."""
        pool = cupy.get_default_memory_pool()
        # The driver counts the pool's cached blocks as used, but CuPy can reuse them.
        available_bytes = cupy_device.mem_info[0] + pool.free_bytes()
        if pool.get_limit():
            return min(available_bytes, pool.get_limit() - pool.used_bytes())
        return available_bytes

    return Accelerator("cuda", gpu_name, 1, xp, cupy_device, get_free_bytes=query_free_bytes, to_host=cupy.asnumpy)


def get_fused_kernels_unsupported_reason() -> str | None:
    """Return why CuPy's current GPU cannot run the fused kernels, or None if it meets their requirements."""
    import cupy

    properties = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)
    if properties["major"] < MIN_COMPUTE_CAPABILITY:
        capability = f"{properties['major']}.{properties['minor']}"
        return f"the GPU's compute capability must be at least {MIN_COMPUTE_CAPABILITY}.0; got {capability}"
    if not find_spec("triton"):
        return "Triton, which is for Linux only, is not installed"
    return None


def create_fused_kernels() -> Kernels:
    """Return the Triton kernels for CuPy's current GPU. Raises `DeviceError` if the GPU cannot run them."""
    import cupy

    if reason := get_fused_kernels_unsupported_reason():
        raise DeviceError(reason)
    from voc_fv.backend.gpu_kernels import FusedKernels
    from voc_fv.backend.gpu_kernels.launching import CupyLauncher

    return FusedKernels(CupyLauncher(cupy, cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)))
