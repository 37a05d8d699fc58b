"""A device with its own memory. One host thread queues its work asynchronously and rarely synchronizes."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from voc_fv.backend import array_kernels
from voc_fv.backend.device import Array, Device, Kernels
from voc_fv.backend.threads import map_in_order

TEMPORARY_ARRAY_COUNT = 8  # copies of a block's widest array that array code holds at the same time
MAX_BLOCK_ROWS = 2**17  # sums within a block are float32, so their error grows with the block size


@dataclass(frozen=True)
class Accelerator(Device):
    """A GPU. The `workers` host threads only prefetch data.

    Attributes
    ----------
    get_free_bytes : Returns the free device memory, in bytes.
    to_host : Copies a device array to a NumPy array.
    fused_kernels : The Triton kernels, or None to use `array_kernels`.
    """

    get_free_bytes: Callable[[], int] = field(kw_only=True)
    to_host: Callable[[Array], np.ndarray] = field(kw_only=True)
    fused_kernels: Kernels | None = field(default=None, kw_only=True)
    uses_lattices: bool = False

    @property
    def kernels(self) -> Kernels:
        """`fused_kernels` if they are available, otherwise `array_kernels`."""
        return array_kernels if self.fused_kernels is None else self.fused_kernels

    @property
    def threads_per_task(self) -> int:
        """The number of threads that one task may use: all of them, because the tasks run sequentially."""
        return self.workers

    def to_device(self, array: Any, dtype: DTypeLike | None = None) -> Array:
        """Return `array` in device memory with the NumPy `dtype`, copying it only if necessary."""
        device_dtype = None if dtype is None else getattr(self.xp, np.dtype(dtype).name)
        return self.xp.asarray(array, dtype=device_dtype, device=self.array_device)

    def to_numpy(self, array: Array) -> np.ndarray:
        """Copy `array` to the host. This waits for all queued work."""
        return self.to_host(array)

    def get_block_row_count(self, floats_per_row: int) -> int:
        """Return the number of rows, of `floats_per_row` floats each, that fit in a quarter of the free memory."""
        # Only a quarter, because `Device.cache_blocks` may use half. Round down to a power of two, so that small
        # changes in free memory do not change the summation order.
        bytes_per_row = 4 * floats_per_row * TEMPORARY_ARRAY_COUNT
        row_count = self.get_free_bytes() // 4 // bytes_per_row
        return min(2 ** max(row_count.bit_length() - 1, 0), MAX_BLOCK_ROWS)

    def get_min_block_row_count(self, floats_per_row: int) -> int:
        """Return the full block size for `floats_per_row`, because the fixed cost of a block is high on a GPU."""
        return self.get_block_row_count(floats_per_row)

    def copy_masks_to_host[Item](
        self, blocks_and_masks: Iterable[tuple[Item, Array]], floats_per_row: int
    ) -> Iterator[tuple[Item, np.ndarray]]:
        """Yield each (block, row mask) pair of `blocks_and_masks`, with the mask copied to the host.

        A copy to the host waits for all queued work, so the masks are copied in batches. `floats_per_row`, the width
        of a block, determines the batch size.
        """
        remaining_pairs = iter(blocks_and_masks)
        batch_row_count = TEMPORARY_ARRAY_COUNT // 2 * self.get_block_row_count(floats_per_row)
        while True:
            blocks = []
            masks = []
            boundaries = [0]
            for block, mask in remaining_pairs:
                blocks.append(block)
                masks.append(mask)
                boundaries.append(boundaries[-1] + mask.shape[0])
                if boundaries[-1] >= batch_row_count:
                    break
            if not blocks:
                return
            host_masks = np.split(self.to_numpy(self.xp.concat(masks)), boundaries[1:-1])
            yield from zip(blocks, host_masks, strict=True)

    def cache_blocks(self, blocks: Iterable[Array], total_bytes: int) -> list[Array]:
        """Store `blocks` on the device if `total_bytes` is under half of its free memory, otherwise on the host."""
        if total_bytes < self.get_free_bytes() // 2:
            return [self.to_device(block) for block in blocks]
        return [block if isinstance(block, np.ndarray) else self.to_numpy(block) for block in blocks]

    def map[Item, Result](self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Yield `function(item)` for each of `items`, computed sequentially on the calling thread."""
        return map(function, items)

    def load_and_map[Item, Loaded, Result](
        self, load: Callable[[Item], Loaded], compute: Callable[[Loaded], Result], items: Iterable[Item]
    ) -> Iterator[Result]:
        """Yield `compute(load(item))` for each of `items`. `load` prefetches on host threads."""
        loader_thread_count = max(self.workers, 2)  # `map_in_order` does not prefetch with one thread
        return map(compute, map_in_order(load, items, loader_thread_count))
