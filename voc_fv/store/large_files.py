"""Writers for stage files that do not fit in memory. Each writes a temporary file, and renames it when complete."""

import os
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import h5py
import numpy as np

from voc_fv.errors import StageError
from voc_fv.store import checksum
from voc_fv.store.stage_file import NEW_FILE_OPTIONS, Header, open_stage_file, write_header_and_arrays
from voc_fv.support.files import (
    create_write_error,
    get_partial_path,
    get_temporary_path,
    require_disk_space,
    sync_and_rename,
)

VALUES_PER_CHUNK = 2**17
# HDF5 keeps calling the Python file object after a write has failed, which turns the OSError into a SystemError.
WRITE_ERRORS = OSError, RuntimeError, SystemError


class _IncrementalWriter:
    """A context manager that writes a stage file to `temporary_path`. `finish` renames it to `path`."""

    def __init__(self, path: Path, temporary_path: Path) -> None:
        self.path = path
        self._temporary_path = temporary_path
        self._exit_stack = ExitStack()

    def _open_file(self, mode: str) -> None:
        """Open the temporary file in the h5py `mode`: "w" to create it, or "r+" to resume it."""
        # With a Python file object, a full disk raises an exception. HDF5's own file driver would crash the process,
        # and so would a chunk cache that cannot be flushed.
        self._stream = self._exit_stack.enter_context(self._temporary_path.open("w+b" if mode == "w" else "r+b"))
        options = NEW_FILE_OPTIONS if mode == "w" else {"libver": NEW_FILE_OPTIONS["libver"]}
        self._file = self._exit_stack.enter_context(h5py.File(self._stream, mode, rdcc_nbytes=0, **options))
        checksum.write_signature(self._stream)

    @contextmanager
    def _handle_write_errors(self) -> Iterator[None]:
        """If a write in this context fails, close the file and raise a `StageError` with the root cause."""
        try:
            yield
        except WRITE_ERRORS as error:
            self._close_ignoring_errors()
            cause: Exception = error
            while isinstance(cause, SystemError) and isinstance(cause.__cause__, Exception):
                cause = cause.__cause__
            raise create_write_error(self.path, cause) from None

    def _close_ignoring_errors(self) -> None:
        with suppress(*WRITE_ERRORS):
            self._exit_stack.close()

    def finish(self, header: Header, arrays: Mapping[str, Any]) -> None:
        """Write `header`, the additional `arrays` and the checksum, then rename the file to `path`."""
        with self._handle_write_errors():
            write_header_and_arrays(self._file, header, arrays)
            self._file.close()
            checksum.write_checksum(self._stream)
            self._exit_stack.close()
            sync_and_rename(self._temporary_path, self.path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close_ignoring_errors()


class AppendableFile(_IncrementalWriter):
    """Writes matrices with unknown row counts to `path`, whose disk must have `expected_bytes` free.

    The file is discarded unless `finish` is called.
    """

    def __init__(self, path: Path, expected_bytes: int) -> None:
        super().__init__(path, get_temporary_path(path))
        self._buffers: defaultdict[str, list[np.ndarray]] = defaultdict(list)
        self._buffered_value_counts: Counter[str] = Counter()
        self._temporary_path.unlink(missing_ok=True)
        require_disk_space(path, expected_bytes)
        with self._handle_write_errors():
            self._open_file("w")

    def append(self, name: str, rows: np.ndarray) -> None:
        """Append (N, D) `rows` to the dataset `name`.

        Rows are buffered until they fill a chunk, because one write takes as long as extracting a small image's rows.
        """
        self._buffers[name].append(rows)
        self._buffered_value_counts[name] += rows.size
        if self._buffered_value_counts[name] >= VALUES_PER_CHUNK:
            self._flush_buffer(name)

    def _flush_buffer(self, name: str) -> None:
        """Write the buffered rows of the dataset `name`, creating it if needed."""
        blocks = self._buffers.pop(name)
        rows = np.concatenate(blocks) if len(blocks) > 1 else blocks[0]
        del self._buffered_value_counts[name]
        with self._handle_write_errors():
            if name not in self._file:
                width = rows.shape[1]
                chunk_shape = (max(VALUES_PER_CHUNK // width, 1), width)
                self._file.create_dataset(name, (0, width), rows.dtype, maxshape=(None, width), chunks=chunk_shape)
            dataset = self._file[name]
            start = len(dataset)
            dataset.resize(start + len(rows), axis=0)
            dataset[start:] = rows

    def finish(self, header: Header, arrays: Mapping[str, Any]) -> None:
        """Flush all buffers, write `header` and the additional `arrays`, then rename the file to `path`."""
        for name in list(self._buffers):
            self._flush_buffer(name)
        super().finish(header, arrays)

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        self._temporary_path.unlink(missing_ok=True)


class ResumableMatrixFile(_IncrementalWriter):
    """Writes a float32 matrix of `shape` row by row to the dataset "vectors" of `path`.

    It resumes an incomplete file whose header has the same origin as `header`. `row_count` is then the number of rows
    already written, and `elapsed_seconds` the time that they took.

    The matrix is preallocated, so writing rows changes no HDF5 metadata that a killed process could corrupt. Unwritten
    rows read as zeros, so the dataset "progress" stores the count of valid rows, the elapsed time and the rows' CRC-32.
    """

    def __init__(self, path: Path, header: Header, shape: tuple[int, int]) -> None:
        super().__init__(path, get_partial_path(path))
        self.row_count, self.elapsed_seconds, self._crc = self._read_checkpoint(header)
        is_resuming = self.row_count > 0
        if not is_resuming:
            self._temporary_path.unlink(missing_ok=True)
        require_disk_space(path, np.dtype(np.float32).itemsize * (shape[0] - self.row_count) * shape[1])
        with self._handle_write_errors():
            if is_resuming:
                self._open_file("r+")
            else:
                self._open_file("w")
                write_header_and_arrays(self._file, header, {"progress": np.zeros(3)})
                self._file.create_dataset("vectors", shape, np.float32, fill_time="never")
            self._vectors = self._file["vectors"]

    def _read_checkpoint(self, header: Header) -> tuple[int, float, int]:
        """Return the row count, elapsed seconds and CRC-32 of the incomplete file.

        All are 0 if it is missing or corrupt, or if its origin differs from that of `header`.
        """
        with (
            suppress(StageError, KeyError, OSError, ValueError),
            open_stage_file(self._temporary_path, verify_checksum=False) as file,
        ):
            if file.header.has_same_origin(header):
                saved_row_count, saved_seconds, expected_crc = file.read("progress")
                vectors = file["vectors"]
                crc = 0
                for index in range(min(int(saved_row_count), len(vectors))):
                    crc = zlib.crc32(vectors[index], crc)
                if crc == expected_crc:
                    return int(saved_row_count), float(saved_seconds), crc
        return 0, 0.0, 0

    def append(self, row: np.ndarray) -> None:
        """Write `row` as the next row of the matrix."""
        with self._handle_write_errors():
            self._vectors[self.row_count] = row
        self._crc = zlib.crc32(np.ascontiguousarray(row, np.float32).data, self._crc)
        self.row_count += 1

    def iter_written_rows(self) -> Iterator[np.ndarray]:
        """Iterate over the rows written so far, including those of a resumed file."""
        return (self._vectors[index] for index in range(self.row_count))

    def save_checkpoint(self, elapsed_seconds: float) -> None:
        """Flush the rows to the disk, then record their count and `elapsed_seconds`, so that a later run can resume."""
        with self._handle_write_errors():
            self._file.flush()
            os.fsync(self._stream.fileno())
            self._file["progress"][:] = self.row_count, elapsed_seconds, self._crc
            self._file.flush()

    def finish(self, header: Header, arrays: Mapping[str, Any]) -> None:
        """Delete the checkpoint, write `header` and the additional `arrays`, then rename the file to `path`."""
        with self._handle_write_errors():
            del self._file["progress"]
        super().finish(header, arrays)
