"""File utilities: digests, disk space, locks, and atomic writes, which never leave a truncated destination file."""

import hashlib
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from voc_fv.errors import DataError, StageError

DISK_RESERVE_BYTES = 2**20  # the disk space that must remain free after a write
INTERNAL_FILE_PREFIX = ".vocfv-"  # starts the names of temporary files and lock files
FileContent = bytes | memoryview | str | Callable[[], str]  # a callable is evaluated just before its file is written


def compute_content_digest(content: bytes | memoryview) -> str:
    """Return the first 24 hexadecimal digits of the SHA-256 of `content`."""
    return hashlib.sha256(content).hexdigest()[:24]


def compute_file_digest(path: Path) -> str:
    """Return the `compute_content_digest` of the file at `path`."""
    return compute_content_digest(path.read_bytes())


def read_input_file(path: Path, description: str, expected_digest: str | None = None) -> bytes:
    """Return the bytes of the input file at `path`, which error messages call `description`, such as "image".

    Raises `DataError` if it is unreadable or not a regular file, or if `expected_digest` is set and does not match.
    """
    try:
        content = path.read_bytes() if stat.S_ISREG(path.stat().st_mode) else None
    except FileNotFoundError:
        raise DataError(f"{path}: the {description} is missing.") from None
    except (OSError, ValueError) as error:
        raise DataError(f"{path}: cannot read the {description}: {getattr(error, 'strerror', error)}.") from None
    if content is None:
        raise DataError(f"{path}: not a file.")
    if expected_digest and compute_content_digest(content) != expected_digest:
        raise DataError(f"{path}: the {description} changed during the run. Run the same command again.")
    return content


def get_partial_path(path: Path) -> Path:
    """Return the path of the resumable, incomplete version of `path`."""
    return path.with_name(path.name + ".partial")


def get_temporary_path(path: Path) -> Path:
    """Return a sibling of `path` whose name has a fixed length, and does not collide with a user's file."""
    return path.with_name(f"{INTERNAL_FILE_PREFIX}{compute_content_digest(os.fsencode(path.name))}.tmp")


def _sync_file(path: Path) -> None:
    """Flush the file at `path` to the disk."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def sync_and_rename(source: Path, destination: Path) -> None:
    """Flush the file `source` to the disk, then atomically replace `destination` with it."""
    _sync_file(source)
    source.replace(destination)


def write_atomically(path: Path, content: FileContent) -> None:
    """Write `content` to `path` atomically. Raises `StageError` on failure."""
    write_files_atomically({path: content})


def write_files_atomically(content_by_path: dict[Path, FileContent]) -> dict[Path, str]:
    """Write each file of `content_by_path` atomically, and return their digests. Raises `StageError` on failure.

    No existing file is replaced until all new contents are on the disk.
    """
    temporary_paths = {path: get_temporary_path(path) for path in content_by_path}
    digests = {}
    try:
        for path, content in content_by_path.items():
            data = _convert_to_bytes(content)
            temporary_paths[path].write_bytes(data)
            _sync_file(temporary_paths[path])
            digests[path] = compute_content_digest(data)
        for path, temporary_path in temporary_paths.items():
            temporary_path.replace(path)
    except OSError as error:
        raise create_write_error(path, error) from None
    finally:
        for temporary_path in temporary_paths.values():
            with suppress(OSError):
                temporary_path.unlink()
    return digests


def _convert_to_bytes(content: FileContent) -> bytes | memoryview:
    """Call `content` if it is callable, and encode text as UTF-8."""
    value = content() if callable(content) else content
    return value.encode(errors="backslashreplace") if isinstance(value, str) else value


def create_write_error(path: Path, error: Exception) -> StageError:
    """Return the error to raise when writing `path` failed with `error`."""
    cause = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else error
    return StageError(f"{path}: cannot write it: {cause}. Files that were written earlier are intact.")


def get_free_bytes(path: Path) -> int:
    """Return the free space on the filesystem of `path`, which need not exist."""
    return shutil.disk_usage(_find_existing_directory(path)).free


def is_same_filesystem(first_path: Path, second_path: Path) -> bool:
    """Return whether `first_path` and `second_path`, which need not exist, are on the same filesystem."""
    return _find_existing_directory(first_path).stat().st_dev == _find_existing_directory(second_path).stat().st_dev


def _find_existing_directory(path: Path) -> Path:
    """Return `path` if it is a directory, and otherwise its nearest ancestor that exists."""
    return next(directory for directory in (path, *path.absolute().parents) if directory.is_dir())


def require_disk_space(path: Path, byte_count: int) -> None:
    """Raise `StageError` unless the filesystem of `path` has `byte_count` bytes free, plus `DISK_RESERVE_BYTES`."""
    required_bytes = byte_count + DISK_RESERVE_BYTES
    available_bytes = get_free_bytes(path)
    if available_bytes < required_bytes:
        raise StageError(
            f"{path}: needs {format_bytes(required_bytes)}, but its disk has {format_bytes(available_bytes)} free. "
            "Free some space, or use a directory on another disk."
        )


def format_bytes(byte_count: float) -> str:
    """Format `byte_count` in GB or MB, with one decimal."""
    return f"{byte_count / 1e9:.1f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:.1f} MB"


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and hold an exclusive lock on it. Raises `StageError` if another process has the lock.

    The operating system releases the lock when the process exits, even if it is killed.
    """
    from filelock import FileLock, Timeout

    if directory.is_file():
        raise StageError(f"{directory}: is a file. Use another directory.")
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / f"{INTERNAL_FILE_PREFIX}lock").acquire(timeout=0)
    except Timeout:
        raise StageError(
            f"{directory}: another vocfv is running in this directory. Wait for it, or use another directory."
        ) from None
    with lock:
        yield
