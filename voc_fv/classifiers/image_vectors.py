"""Out-of-core matrix products with the normalized image vectors, which may be far larger than memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np

from voc_fv.backend import Array, Device
from voc_fv.encoders.normalize import Normalizer

SLAB_FLOATS = 2**25  # the size of a slab: all rows, in a range of columns
ROW_BLOCK_FLOATS = 2**21  # the size of a row block: all columns, in a range of rows
MIN_BLOCK_ROWS = 16
TILE_ROWS = 1024  # the side of a tile of the kernel matrix

RawVectors = Any  # (N, D) before normalization: an array, an HDF5 dataset, or another object with 2-D slicing


class ChannelColumns(NamedTuple):
    """One channel's columns of the image vectors: the raw values, and the normalizer to apply to them."""

    raw: RawVectors
    normalizer: Normalizer


@dataclass(frozen=True)
class ImageVectors:
    """A lazy (N, D) matrix: the columns of `channels` side by side, normalized on `device` as they are read."""

    channels: Sequence[ChannelColumns]
    device: Device

    def __len__(self) -> int:
        return len(self.channels[0].raw)

    @property
    def dim(self) -> int:
        return sum(channel.raw.shape[1] for channel in self.channels)

    def select_rows(self, rows: np.ndarray) -> "ImageVectors":
        """Return a lazy view of the rows at the indices `rows`, in that order."""
        channels = [ChannelColumns(_RowSelection(raw, rows), normalizer) for raw, normalizer in self.channels]
        return ImageVectors(channels, self.device)

    def read_rows(self, row_slice: slice) -> Array:
        """Read and normalize the rows in `row_slice`, and return them as an array on the device."""
        blocks = [channel.normalizer(self.device.to_device(channel.raw[row_slice])) for channel in self.channels]
        return blocks[0] if len(blocks) == 1 else self.device.xp.concat(blocks, axis=1)

    def load_row_blocks(self) -> list[np.ndarray]:
        """Read all rows into host memory, as a list of consecutive row blocks."""
        return list(self._map_on_device(lambda _, block: self.device.to_numpy(block)))

    def compute_kernel_matrix(self, on_progress: Callable[[int], object] = lambda column_count: None) -> np.ndarray:
        """Return the (N, N) inner products (eq. 2.9). `on_progress` receives the column count of each finished slab.

        A first pass over row blocks computes the L2 factors, and a second over slabs accumulates the products.
        """
        row_count = len(self)
        upper_triangle = self.device.to_device(np.zeros((row_count, row_count)))
        slab_width = max(SLAB_FLOATS // row_count, 1)
        for channel in self.channels:
            l2_factors = self._compute_l2_factors(channel)
            for columns in split_range(channel.raw.shape[1], slab_width):
                self._accumulate_slab_products(channel, columns, l2_factors, upper_triangle)
                on_progress(columns.stop - columns.start)
        kernel = np.triu(self.device.to_numpy(upper_triangle))
        return np.add(kernel, np.triu(kernel, 1).T, out=kernel)

    def _compute_l2_factors(self, channel: ChannelColumns) -> Array:
        """Return the L2 normalization factors of each row of `channel`, after power normalization."""

        def compute_block_factors(row_slice: slice) -> Array:
            return channel.normalizer.compute_l2_factors(
                channel.normalizer.apply_power(self.device.to_device(channel.raw[row_slice]))
            )

        return self.device.xp.concat(list(self.device.map(compute_block_factors, split_rows(*channel.raw.shape))))

    def _accumulate_slab_products(
        self, channel: ChannelColumns, columns: slice, l2_factors: Array, kernel: Array
    ) -> None:
        """Add the inner products over `columns` of `channel` to the tiles of `kernel` on and above its diagonal."""
        device = self.device
        row_slices = split_range(len(self), TILE_ROWS)

        def read_block(row_slice: slice) -> Array:
            powered = channel.normalizer.apply_power(device.to_device(channel.raw[row_slice, columns]), columns)
            return channel.normalizer.apply_l2_factors(powered, l2_factors[row_slice, :], columns)

        blocks = list(device.map(read_block, row_slices))
        index_pairs = list(combinations_with_replacement(range(len(blocks)), 2))
        products = device.map(lambda pair: blocks[pair[0]] @ blocks[pair[1]].T, index_pairs)
        for (first, second), product in zip(index_pairs, products, strict=True):
            kernel[row_slices[first], row_slices[second]] += product

    def map_row_blocks(self, function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Apply `function` to each row block, as a NumPy array, and concatenate the results."""
        return np.concatenate(list(self._map_on_device(lambda _, block: function(self.device.to_numpy(block)))))

    def combine_rows(self, coefficients: np.ndarray) -> np.ndarray:
        """Return the (C, D) linear combinations of the rows with the (C, N) `coefficients`."""

        def multiply_block(row_slice: slice, block: Array) -> Array:
            return self.device.to_device(coefficients[:, row_slice], np.float32) @ block

        total = self.device.to_device(np.zeros((len(coefficients), self.dim), np.float32))
        for product in self._map_on_device(multiply_block):
            total += product
        return self.device.to_numpy(total)

    def _map_on_device[Result](self, function: Callable[[slice, Array], Result]) -> Iterator[Result]:
        """Yield `function(row_slice, block)` for each row block, in order."""
        row_slices = split_rows(len(self), self.dim)
        return self.device.map(lambda row_slice: function(row_slice, self.read_rows(row_slice)), row_slices)


class _RowSelection:
    """A lazy view of `raw[rows]`. It reads row by row, since an HDF5 dataset takes only increasing indices."""

    def __init__(self, raw: RawVectors, rows: np.ndarray) -> None:
        self._raw = raw
        self._rows = rows
        self.shape = (len(rows), raw.shape[1])

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: slice | tuple[slice, slice]) -> np.ndarray:
        row_slice, columns = index if isinstance(index, tuple) else (index, slice(None))
        return np.array([self._raw[row, columns] for row in self._rows[row_slice].tolist()])


def compute_mean_squares(raw: RawVectors, device: Device) -> np.ndarray:
    """Return the (D,) mean square of each column of the (N, D) `raw`, computed on `device`."""

    def sum_squares(row_slice: slice) -> np.ndarray:
        block = device.to_device(raw[row_slice])
        return device.to_numpy(device.xp.sum(block * block, axis=0)).astype(np.float64)

    return np.asarray(sum(device.map(sum_squares, split_rows(*raw.shape)))) / len(raw)


def split_rows(row_count: int, dim: int) -> list[slice]:
    """Return slices that split a (`row_count`, `dim`) matrix into row blocks of about `ROW_BLOCK_FLOATS` entries."""
    return split_range(row_count, max(ROW_BLOCK_FLOATS // dim, MIN_BLOCK_ROWS))


def split_range(length: int, slice_size: int) -> list[slice]:
    """Return consecutive slices of at most `slice_size` indices that cover `range(length)`."""
    return [slice(start, min(start + slice_size, length)) for start in range(0, length, slice_size)]
