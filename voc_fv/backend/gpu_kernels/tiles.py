"""Tile sizes of the posterior kernels. `make gpu-check` benchmarks them against alternatives."""

from typing import NamedTuple


class Tile(NamedTuple):
    """The tile size and the compiler options of one kernel. Both counts must divide `ROW_ALIGNMENT`."""

    row_count: int
    component_count: int
    num_warps: int
    num_stages: int  # the depth of the software pipeline for loads


class TileConfig(NamedTuple):
    """The tiles for one GPU type."""

    normalizer_tile: Tile  # for `compute_row_normalizers`
    sum_tile: Tile  # for `sum_row_chunks`
    max_resident_width: int  # the maximum number of columns that stay in shared memory


# Keyed by the shared memory per program, in bytes, of an H100, an A100 and a consumer GPU.
TILE_CONFIG_BY_SHARED_MEMORY = {
    227 * 1024: TileConfig(Tile(128, 64, 8, 2), Tile(64, 128, 8, 2), 208),
    163 * 1024: TileConfig(Tile(128, 32, 8, 2), Tile(32, 128, 8, 2), 208),
    99 * 1024: TileConfig(Tile(64, 32, 4, 2), Tile(32, 64, 4, 2), 208),
}


def select_tile_config(shared_memory_bytes: int) -> TileConfig:
    """Return the largest tiles that fit in `shared_memory_bytes` of shared memory per program."""
    largest_size = max(size for size in TILE_CONFIG_BY_SHARED_MEMORY if size <= shared_memory_bytes)
    return TILE_CONFIG_BY_SHARED_MEMORY[largest_size]
