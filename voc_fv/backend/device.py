"""The `Device` interface: an array namespace, its kernels, and parallel execution of blocks.

Code above this layer is written once, against the Python array API standard.
"""

import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, reduce
from types import ModuleType
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

from voc_fv.backend.linear_scores import LinearScores
from voc_fv.backend.projection import Projection
from voc_fv.backend.threads import count_available_cores, map_in_order

Array = Any  # an array of the device's namespace


class PosteriorKernelProtocol(Protocol):
    """A kernel that computes posterior-weighted sums for one `LinearScores` model."""

    def compute_sums(self, vectors: Array) -> tuple[Array, Array, Array]:
        """Return the posterior mass (K,), the weighted feature sums (K, L) and the log-likelihood of `vectors`."""


class Kernels(Protocol):
    """The performance-critical operations that each device implements. `array_kernels` documents each of them."""

    @property
    def PosteriorKernel(self) -> Callable[[LinearScores, "Device"], PosteriorKernelProtocol]: ...
    def center_and_append_squares(self, vectors: Array, origin: Array) -> Array: ...
    def compute_centered_logs(self, values: Array, min_value: float, origin: Array) -> Array: ...
    def convert_to_polar(self, gradient_y: Array, gradient_x: Array) -> tuple[Array, Array]: ...
    def compute_orientation_planes(self, magnitude: Array, orientation: Array, bin_count: int) -> Array: ...
    def apply_separable_filter(
        self, planes: Array, taps: np.ndarray, anchor: int, row_indices: np.ndarray
    ) -> Array: ...
    def compute_patch_histograms(
        self, cells: Array, corners: Array, offsets: Array, weights: Array, clip: float, root: bool
    ) -> tuple[Array, Array]: ...
    def compute_projected_histograms(
        self,
        cells: Array,
        corners: Array,
        offsets: Array,
        weights: Array,
        clip: float,
        root: bool,
        projection: Projection,
    ) -> tuple[Array, Array]: ...
    def compute_root_moments(self, cells: Array, variance_offset: float) -> Array: ...
    def permute_rows_where_negative(
        self, vectors: Array, direction: Array, permutation: Array
    ) -> tuple[Array, Array]: ...


@dataclass(frozen=True)
class Device:
    """A compute device. This base class is the CPU: NumPy arrays, Numba kernels, and one block per thread.

    Attributes
    ----------
    name : "cpu" or "cuda".
    description : The name of the hardware, for the log.
    workers : The number of host threads.
    xp : The array API namespace.
    array_device : The array API device, passed as `device=` to the functions of `xp`.
    uses_lattices : Whether the posterior kernel supports anchor pruning (see `lattice.py`).
    """

    name: str
    description: str
    workers: int
    xp: ModuleType = np
    array_device: Any = "cpu"
    uses_lattices: bool = True

    @property
    def kernels(self) -> Kernels:
        """The kernel implementations for this device."""
        from voc_fv.backend import cpu_kernels  # imported lazily, because Numba is slow to import

        return cpu_kernels

    @property
    def threads_per_task(self) -> int:
        """The number of threads that one task of `Device.map` may use: 1, because the tasks run in parallel."""
        return 1

    def to_device(self, array: Any, dtype: DTypeLike | None = None) -> Array:
        """Return `array` on this device with the NumPy `dtype`, copying it only if necessary."""
        return np.ascontiguousarray(array, dtype=dtype)

    def to_numpy(self, array: Array) -> np.ndarray:
        """Return the device array `array` as a NumPy array on the host."""
        return np.asarray(array)

    def get_block_row_count(self, floats_per_row: int) -> int:
        """Return the number of rows per block, if each row needs `floats_per_row` floats of working memory."""
        # Large enough to amortize the call overhead. It must not depend on `workers`, or the rounding of sums would.
        return 4096

    def get_min_block_row_count(self, floats_per_row: int) -> int:
        """Return the number of rows, of `floats_per_row` floats each, that amortizes the fixed cost of a block."""
        return 2048

    def copy_masks_to_host[Item](
        self, blocks_and_masks: Iterable[tuple[Item, Array]], floats_per_row: int
    ) -> Iterator[tuple[Item, np.ndarray]]:
        """Yield each (block, row mask) pair of `blocks_and_masks`, with the mask copied to the host.

        `floats_per_row` is the width of a block. It limits how many blocks an accelerator holds at once.
        """
        return iter(blocks_and_masks)

    def cache_blocks(self, blocks: Iterable[Array], total_bytes: int) -> list[Array]:
        """Return `blocks`, whose total size is `total_bytes`, as a list that is stored for repeated reading."""
        return list(blocks)

    def split_into_blocks(self, rows: np.ndarray, floats_per_row: int) -> list[Array]:
        """Split the host array `rows` into blocks that are stored for repeated reading.

        `floats_per_row` is the working memory per row, which determines the block size.
        """
        block_row_count = self.get_block_row_count(floats_per_row)
        blocks = (rows[start : start + block_row_count] for start in range(0, len(rows), block_row_count))
        return self.cache_blocks(blocks, rows.nbytes)

    def map[Item, Result](self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Yield `function(item)` for each of `items`, in order, computed on `workers` threads."""
        return map_in_order(function, items, self.workers)

    def map_and_sum[Result](self, function: Callable[[Array], Result], blocks: Iterable[Array]) -> Result:
        """Return the sum of `function(block)` over `blocks`, moving each block to this device first."""
        return reduce(operator.add, self.map(lambda block: function(self.to_device(block)), blocks))

    def load_and_map[Item, Loaded, Result](
        self, load: Callable[[Item], Loaded], compute: Callable[[Loaded], Result], items: Iterable[Item]
    ) -> Iterator[Result]:
        """Yield `compute(load(item))` for each of `items`, in order. `load` always runs on the host."""
        return self.map(lambda item: compute(load(item)), items)


@cache
def _raise_malloc_mmap_threshold() -> None:
    """Make glibc reuse freed memory instead of returning it to the operating system.

    glibc raises M_MMAP_THRESHOLD to the size of the largest freed allocation, up to 32 MB (see mallopt(3)), so this
    allocates and frees 31 MiB without accessing it. Otherwise page faults take a quarter of the encoding time.
    """
    np.empty(31 * 2**20, np.uint8)


def create_cpu_device(workers: int | None = None) -> Device:
    """Return a CPU device with `workers` threads. The default is one thread per available core."""
    _raise_malloc_mmap_threshold()
    if not workers:
        workers = count_available_cores()
    unit = "threads" if workers > 1 else "thread"
    return Device("cpu", f"CPU, {workers} {unit}", workers)
