"""The Numba decorators of the CPU kernels, and the allocation of cache-aligned arrays."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
import numpy as np
from filelock import FileLock
from numba.core.caching import FunctionCache
from numba.core.compiler import CompileResult
from numba.core.typing import Signature
from numba.extending import register_jitable
from numpy.typing import DTypeLike

from voc_fv.backend.cpu_kernels import simd

CACHE_LINE_BYTES = 64

_JIT_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",
    # Disable Numba's runtime: callers allocate all arrays with NumPy. Each of Numba's allocating functions takes 0.1 s
    # to compile, and its reference counting slows down both the compiler and the compiled code.
    "_nrt": False,
    "no_cfunc_wrapper": True,
    # Sums may be reordered, but NaN and infinity keep their IEEE semantics, so that invalid input stays detectable.
    "fastmath": {"reassoc", "contract", "arcp", "nsz"},
}


class _LockedCache(FunctionCache):
    """Numba's disk cache, with a file lock around writes.

    Without the lock, two processes that compile concurrently can store code under the wrong signature.
    """

    def save_overload(self, signature: Signature, compile_result: CompileResult) -> None:
        with FileLock(Path(self.cache_path, "kernels.lock")):
            super().save_overload(signature, compile_result)


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorator that compiles `function` with Numba on its first call, and caches the machine code on disk.

    The machine code includes the kernels that `function` calls, but Numba invalidates its cache only when the file of
    `function` changes. Cache files are named after the function, so a digest of all source files in its directory is
    appended to that name: any edit then causes recompilation.

    The name also includes the vector width, because `simd.HAS_AVX512` is compiled into the array layouts. It depends on
    the host CPU, whereas Numba's cache key describes the target CPU, which NUMBA_CPU_NAME can make identical on
    different hosts.
    """
    source_paths = sorted(Path(function.__code__.co_filename).parent.glob("*.py"))
    source_digest = hashlib.sha256(b"".join(path.read_bytes() for path in source_paths)).hexdigest()[:12]
    vector_bits = 512 if simd.HAS_AVX512 else 256
    function.__qualname__ += f"_{source_digest}_{vector_bits}"
    dispatcher = numba.njit(**_JIT_OPTIONS)(function)
    with suppress(RuntimeError):  # raised if there is no writable cache directory
        dispatcher._cache = _LockedCache(function)
    return dispatcher


def kernel_subroutine(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorator that makes `function` callable from kernels only. Omitting the Python wrapper saves compile time."""
    return register_jitable(no_cpython_wrapper=True, **_JIT_OPTIONS)(function)


def allocate_aligned(row_count: int, column_count: int, dtype: DTypeLike) -> np.ndarray:
    """Return an uninitialized (row_count, column_count) array of `dtype` that starts on a cache line.

    Loading a vector that crosses a cache line takes twice as long. `dtype` must have at least 4 bytes.
    """
    size = row_count * column_count
    buffer = np.empty(size + 16, dtype)
    start = -buffer.ctypes.data % CACHE_LINE_BYTES // buffer.itemsize
    return buffer[start : start + size].reshape(row_count, column_count)


def allocate_aligned_zeros(row_count: int, column_count: int, dtype: DTypeLike) -> np.ndarray:
    """Return a zero-filled (row_count, column_count) array of `dtype` that starts on a cache line."""
    array = allocate_aligned(row_count, column_count, dtype)
    array.fill(0)
    return array


def round_up(value: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `value`. For use outside kernels."""
    return value + -value % multiple
