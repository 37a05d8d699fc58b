"""Runs the fused kernels on NumPy arrays in Triton's interpreter, for the tests and `gpu_check.py --rehearse`.

It adds checks that expose bugs which would otherwise need a GPU: an out-of-bounds load or store raises an error, new
arrays are filled with invalid values, and float16 products can be truncated as on tensor cores.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from typing import Any
from unittest.mock import patch

import numpy as np
import triton.language as tl
from numpy.typing import DTypeLike
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle
from triton.runtime.jit import JITFunction, mangle_type

from voc_fv.backend.accelerator import Accelerator
from voc_fv.backend.device import Array
from voc_fv.backend.gpu_kernels import FusedKernels
from voc_fv.backend.gpu_kernels.launching import Launcher

PRODUCTS_PER_MMA_INSTRUCTION = 16  # float16 products that one tensor core instruction accumulates
_original_patch_lang_tensor = interpreter._patch_lang_tensor


class InterpreterLauncher(Launcher):
    """Runs kernels in Triton's interpreter, and counts the launches of each.

    Args:
        shared_memory_bytes: Selects the tile sizes. The default is that of an H100.
        multiprocessor_count: Determines the chunk size.
        truncate_products: Whether `tl.dot` rounds toward zero, as tensor cores do.
    """

    array_module = np

    def __init__(
        self, shared_memory_bytes: int = 227 * 1024, multiprocessor_count: int = 2, truncate_products: bool = False
    ) -> None:
        self.shared_memory_bytes = shared_memory_bytes
        self.multiprocessor_count = multiprocessor_count
        self.truncate_products = truncate_products
        self.launch_counts: Counter[str] = Counter()

    def allocate_array(self, shape: int | tuple[int, ...], dtype: DTypeLike = np.float32) -> Array:
        """Return an array with `shape` and `dtype` that is filled with NaN, or with −1 for signed integers."""
        array = np.empty(shape, dtype)
        array.view(np.uint8)[...] = 255
        return array

    def _launch_kernel(
        self, kernel: JITFunction, grid: tuple[int, ...], arguments: tuple, options: dict[str, int]
    ) -> None:
        """Interpret `kernel` on `grid` with `arguments`, checking bounds. The compiler `options` are ignored."""
        self.launch_counts[kernel.__name__] += 1
        builder = interpreter.interpreter_builder
        arrays = [argument for argument in arguments if isinstance(argument, np.ndarray)]
        original_load = builder.create_masked_load
        original_store = builder.create_masked_store

        def load_with_bounds_check(pointers, mask, *args):
            _check_bounds(pointers, mask, arrays)
            return original_load(pointers, mask, *args)

        def store_with_bounds_check(pointers, values, mask, *args):
            _check_bounds(pointers, mask, arrays)
            return original_store(pointers, values, mask, *args)

        def call_in_interpreter(jit_function, *args, **kwargs):
            return _rewrite_for_interpreter(jit_function.fn)(*args, **kwargs)

        replacements = [
            # TRITON_INTERPRET=1 would do this for the whole process, and only if set before Triton is imported.
            (JITFunction, "__call__", call_in_interpreter),
            (builder, "create_masked_load", load_with_bounds_check),
            (builder, "create_masked_store", store_with_bounds_check),
            (interpreter, "_patch_lang_tensor", _patch_tensor_with_index_method),
            (builder, "options", replace(builder.options, sanitize_overflow=False)),  # slow, and never reported
        ]
        if self.truncate_products:
            replacements.append((builder, "create_dot", _compute_truncated_dot))
        with ExitStack() as stack, np.errstate(all="ignore"):
            for target, attribute, replacement in replacements:
                stack.enter_context(patch.object(target, attribute, replacement))
            stack.callback(interpreter._patch_lang(tl.standard.max.fn).restore)  # Triton's own helpers use `tl.core`
            kernel_arguments = [
                _as_pointer_tensor(argument) if isinstance(argument, np.ndarray) else argument for argument in arguments
            ]
            interpreter.GridExecutor(_rewrite_for_interpreter(kernel.fn), kernel.arg_names, grid)(*kernel_arguments)


def _patch_tensor_with_index_method(tensor_class: type, scope: Any) -> None:
    """Apply Triton's patches to `tensor_class` within the patch `scope`, and replace its `__index__`.

    Triton 3.6 converts a loop bound by calling `int` on a one-element array, which NumPy 2.4 rejects.
    """
    _original_patch_lang_tensor(tensor_class, scope)
    scope.set_attr(tensor_class, "__index__", lambda self: self.handle.data.item())


@cache
def _rewrite_for_interpreter(function: Callable) -> Callable:
    """Return the kernel source `function`, transformed for Triton's interpreter."""
    return interpreter.FunctionRewriter(function).rewrite_ast()


def _as_pointer_tensor(array: np.ndarray) -> tl.tensor:
    """Return a Triton pointer to the first element of `array`."""

    class Pointer:
        dtype = array.dtype
        data_ptr = staticmethod(lambda: array.ctypes.data)

    pointer_type = tl.str_to_ty(mangle_type(Pointer()), None)
    return tl.tensor(TensorHandle(np.array([array.ctypes.data], np.uint64), pointer_type), pointer_type)


def _check_bounds(pointers: TensorHandle, mask: TensorHandle, arrays: list[np.ndarray]) -> None:
    """Raise `IndexError` unless the `pointers` that `mask` selects all lie within one of `arrays`."""
    addresses = pointers.data[mask.data]
    if not addresses.size:
        return
    min_address = addresses.min()
    max_address = addresses.max()
    for array in arrays:
        if array.ctypes.data <= min_address and max_address < array.ctypes.data + array.nbytes:
            return
    raise IndexError(f"addresses must lie within one kernel argument; got {min_address:#x} to {max_address:#x}")


def _compute_truncated_dot(left: TensorHandle, right: TensorHandle, accumulator: TensorHandle, *_: Any) -> TensorHandle:
    """Return `left` @ `right` + `accumulator`, rounding each partial sum toward zero.

    Tensor cores round this way (Fasi et al. 2021), which biases long sums.
    """
    total = accumulator.data
    for start in range(0, left.data.shape[1], PRODUCTS_PER_MMA_INSTRUCTION):
        inner_slice = slice(start, start + PRODUCTS_PER_MMA_INSTRUCTION)
        exact = left.data[:, inner_slice].astype(np.float64) @ right.data[inner_slice].astype(np.float64) + total
        # Clear the 29 mantissa bits that float32 lacks.
        total = (exact.view(np.int64) & -(2**29)).view(np.float64).astype(np.float32)
    return TensorHandle(total, accumulator.dtype.scalar)


def create_simulated_gpu(**launcher_options) -> Accelerator:
    """Return an accelerator with NumPy arrays, whose fused kernels run in `InterpreterLauncher(**launcher_options)`."""
    return Accelerator(
        "cpu",
        "NumPy and Triton's interpreter",
        2,
        get_free_bytes=lambda: 2**32,
        to_host=np.asarray,
        fused_kernels=FusedKernels(InterpreterLauncher(**launcher_options)),
    )
