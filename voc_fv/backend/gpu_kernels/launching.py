"""Launches Triton kernels on CuPy arrays, with Triton's own launcher and without PyTorch."""

from abc import ABC, abstractmethod
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from triton import JITFunction
from triton.backends.nvidia.driver import CudaDriver, CudaLauncher, CudaUtils
from triton.runtime import driver

from voc_fv.backend.device import Array


class Launcher(ABC):
    """Allocates arrays and launches kernels, on a GPU or in Triton's interpreter."""

    array_module: ModuleType  # CuPy or NumPy
    multiprocessor_count: int  # the number of programs that run concurrently
    shared_memory_bytes: int  # the limit per program

    def allocate_array(self, shape: int | tuple[int, ...], dtype: DTypeLike = np.float32) -> Array:
        """Return an uninitialized device array with `shape` and `dtype`."""
        return self.array_module.empty(shape, dtype)

    def as_contiguous(self, array: Array, dtype: DTypeLike | None = np.float32) -> Array:
        """Return the device array `array` with `dtype` and in C order, which every kernel requires."""
        return self.array_module.ascontiguousarray(array, dtype)

    def launch_kernel(self, kernel: JITFunction, grid: tuple[int, ...], *arguments: Any, **options: int) -> None:
        """Queue `kernel` asynchronously on a `grid` of 1 to 3 dimensions.

        `arguments` are all of the kernel's arguments, including its constants. `options` go to the compiler.
        """
        for index, argument in enumerate(arguments):
            if isinstance(argument, self.array_module.ndarray) and not argument.flags.c_contiguous:
                raise ValueError(
                    f"argument {index} of {kernel.__name__} must be C-contiguous; got strides={argument.strides}"
                )
        self._launch_kernel(kernel, (*grid, 1, 1)[:3], arguments, options)

    @abstractmethod
    def _launch_kernel(
        self, kernel: JITFunction, grid: tuple[int, ...], arguments: tuple, options: dict[str, int]
    ) -> None:
        """Run `kernel` on the 3-dimensional `grid` with validated `arguments` and the compiler `options`."""


class CupyLauncher(Launcher):
    """Launches kernels on the current GPU of the module `cupy`. `properties` comes from `getDeviceProperties`."""

    def __init__(self, cupy: ModuleType, properties: dict[str, Any]) -> None:
        self.array_module = cupy
        self.multiprocessor_count = properties["multiProcessorCount"]
        self.shared_memory_bytes = properties["sharedMemPerBlockOptin"]
        try:
            driver.active.get_current_target()  # keep a working driver, which the application may use too
        except Exception:
            driver.set_active(_CupyDriver(cupy, (properties["major"], properties["minor"])))

    def _launch_kernel(
        self, kernel: JITFunction, grid: tuple[int, ...], arguments: tuple, options: dict[str, int]
    ) -> None:
        """Compile `kernel` for `arguments` and `options` unless it is cached, and queue it on `grid`."""
        cupy = self.array_module
        # A thread has no CUDA context until its first CUDA call, and Triton would then use the context of GPU 0.
        cupy.cuda.runtime.setDevice(cupy.cuda.runtime.getDevice())
        triton_arguments = [
            _DevicePointer(argument) if isinstance(argument, cupy.ndarray) else argument for argument in arguments
        ]
        compiled_kernel = kernel.warmup(*triton_arguments, grid=grid, enable_fp_fusion=True, **options)
        # CuPy's stream orders the kernel with CuPy's operations, so the memory pool can safely reuse freed arguments.
        compiled_kernel[grid](*triton_arguments, stream=cupy.cuda.get_current_stream().ptr)


class _DevicePointer:
    """Adapts the CuPy `array` to Triton's tensor interface, which is `dtype` and `data_ptr`."""

    def __init__(self, array: Array) -> None:
        self.dtype = array.dtype
        self._address = array.data.ptr

    def data_ptr(self) -> int:
        """Return the device address of the first element."""
        return self._address


class _CupyDriver(CudaDriver):
    """A Triton driver that gets the device and stream from `cupy`, and reports `compute_capability` (major, minor).

    The default driver gets them from PyTorch: always in Triton 3.6, and in 3.9 if it is imported, even a CPU build.
    """

    def __init__(self, cupy: ModuleType, compute_capability: tuple[int, int]) -> None:
        self.utils = CudaUtils()
        self.launcher_cls = CudaLauncher
        self.get_current_device = cupy.cuda.runtime.getDevice
        self.set_current_device = cupy.cuda.runtime.setDevice
        self.get_current_stream = lambda _: cupy.cuda.get_current_stream().ptr
        self.get_device_capability = lambda _: compute_capability
