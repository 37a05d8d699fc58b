"""A CRC-32 of an entire HDF5 file, including its attributes, stored in the HDF5 user block at the start of the file.

HDF5's own checksums cover neither strings nor small arrays, and a corrupt string can hang the library. This checksum
is therefore verified before anything but the format version is read.
"""

import zlib
from functools import lru_cache
from pathlib import Path
from typing import IO

USER_BLOCK_BYTES = 512
SIGNATURE = b"vocfv crc32 "
CHUNK_BYTES = 2**20
MIN_CACHED_FILE_BYTES = 2**25  # a file of this size or more is verified once per process, unless its metadata changes


def write_signature(stream: IO[bytes]) -> None:
    """Write a user block without a checksum to `stream`, which identifies an incomplete file as vocfv's."""
    stream.seek(0)
    stream.write(SIGNATURE.ljust(USER_BLOCK_BYTES, b"\0"))
    stream.flush()


def write_checksum(stream: IO[bytes]) -> None:
    """Write the signature and the checksum of the complete file `stream` to its user block."""
    user_block = _compute_user_block(stream)
    stream.seek(0)
    stream.write(user_block)


def has_signature(path: Path) -> bool:
    """Return whether the file at `path` starts with vocfv's signature."""
    with path.open("rb") as stream:
        return stream.read(len(SIGNATURE)) == SIGNATURE


def has_valid_checksum(path: Path) -> bool:
    """Return whether the stored checksum of the file at `path` matches its contents."""
    status = path.stat()
    if status.st_size < MIN_CACHED_FILE_BYTES:
        return _verify_file(path)
    return _verify_file_cached(path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@lru_cache(256)
def _verify_file_cached(path: Path, _file_version: tuple[int, ...]) -> bool:
    """Return `_verify_file(path)`. `_file_version` is only part of the cache key."""
    return _verify_file(path)


def _verify_file(path: Path) -> bool:
    """Read the entire file at `path`, and return whether its user block has the correct checksum."""
    with path.open("rb") as stream:
        return stream.read(USER_BLOCK_BYTES) == _compute_user_block(stream)


def _compute_user_block(stream: IO[bytes]) -> bytes:
    """Return the user block for `stream`: the signature and the CRC-32 of all bytes after the block, zero-padded."""
    stream.seek(USER_BLOCK_BYTES)
    crc = 0
    while chunk := stream.read(CHUNK_BYTES):
        crc = zlib.crc32(chunk, crc)
    return (SIGNATURE + b"%08x\n" % crc).ljust(USER_BLOCK_BYTES, b"\0")
