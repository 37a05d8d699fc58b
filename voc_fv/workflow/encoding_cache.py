"""Finds the vectors that earlier runs computed, so that `encode` processes only new images."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from voc_fv import store
from voc_fv.errors import StageError


class CachedVector(NamedTuple):
    """The location of an image's vector in an open encodings file."""

    matrix: np.ndarray  # (N, D), read lazily from the file
    row: int

    def read(self) -> np.ndarray:
        """Read the (D,) vector."""
        return self.matrix[self.row]


@contextmanager
def open_cached_vectors(directories: Iterable[Path], method_digest: str) -> Iterator[dict[str, CachedVector]]:
    """Yield the vectors of the encodings files in `directories`, by the content digest of their image.

    Only files with the same `method_digest` (encoder settings and vocabulary) are used. Corrupt files are ignored.
    """
    paths = sorted(path for directory in directories for path in directory.glob("*encodings-*.h5"))
    cached_vectors = {}
    with ExitStack() as stack:
        for path in paths:
            with suppress(StageError, KeyError, OSError):
                # Verifying a large file's checksum is slow, and most files do not match.
                with store.open_stage_file(path, verify_checksum=False) as file:
                    is_same_method = file.read("method") == method_digest.encode()
                if is_same_method:
                    file = stack.enter_context(store.open_stage_file(path))
                    matrix = file["vectors"]
                    for row, digest in enumerate(file.read("digests")):
                        cached_vectors[digest.decode()] = CachedVector(matrix, row)
        yield cached_vectors
