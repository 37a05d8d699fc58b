"""Caches for the outputs of networks, keyed by a digest of everything that the outputs depend on."""

import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from voc_fv.descriptors.base import NamedArrays
from voc_fv.store.stage_file import compute_digest
from voc_fv.support.files import create_write_error

CACHE_VERSION = 2  # increment it when a code change alters the outputs of the same network


@dataclass(frozen=True)
class DiskOutputCache:
    """A cache with one .npz file per entry under `directory`, which concurrent runs may share."""

    directory: Path

    def __call__(self, key: tuple, compute: Callable[[], NamedArrays]) -> NamedArrays:
        """Return the arrays cached under `key`. If they are missing or corrupt, call `compute` and cache its result."""
        key_digest = compute_digest(CACHE_VERSION, *key)
        path = self.directory / key_digest[:2] / f"{key_digest}.npz"
        # The archive's checksum detects a file that a crash left incomplete, so writes need no fsync.
        with suppress(OSError, BadZipFile, EOFError, KeyError, ValueError), np.load(path) as archive:
            return dict(archive)
        arrays = compute()
        temporary_path = path.with_name(f"{uuid.uuid4().hex}.npz")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            np.savez(temporary_path, **arrays)  # type: ignore[arg-type]
            temporary_path.replace(path)
        except OSError as error:
            with suppress(OSError):
                temporary_path.unlink()
            raise create_write_error(path, error) from None
        return arrays

    def list_files(self) -> list[Path]:
        """Return the paths of all cache files, including leftover temporary ones."""
        return list(self.directory.glob(f"??/{'[0-9a-f]' * 24}*.npz"))


@dataclass(frozen=True)
class InMemoryOutputCache:
    """An in-memory cache, with which the channels of one image share a forward pass."""

    entries: dict[str, NamedArrays] = field(default_factory=dict)

    def __call__(self, key: tuple, compute: Callable[[], NamedArrays]) -> NamedArrays:
        """Return the arrays cached under `key`. If they are missing, call `compute` and cache its result."""
        key_digest = compute_digest(*key)
        if key_digest not in self.entries:
            self.entries[key_digest] = compute()
        return self.entries[key_digest]
