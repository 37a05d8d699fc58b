"""Reads every file once before a run, to detect unreadable files and to collect metadata such as content digests."""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from voc_fv.backend.threads import count_available_cores, map_in_order
from voc_fv.datasets.types import Dataset
from voc_fv.errors import DataError
from voc_fv.sources import ItemMetadata, Source, select_source
from voc_fv.support.files import compute_content_digest, write_atomically
from voc_fv.support.progress import create_progress_bar

CACHE_FILE = ".vocfv-images.json"
# The coarsest file system timestamp resolution. A newer file could change again without changing its timestamps.
CLOCK_TICK_SECONDS = 2


@dataclass
class ScanResult:
    """The metadata of each usable file, and an error message for each unusable one."""

    images: dict[Path, ItemMetadata] = field(default_factory=dict)
    errors: dict[Path, str] = field(default_factory=dict)

    def iter_shapes(self, source: Source) -> Iterator[tuple[int, int]]:
        """Yield the shape of each item of the type that `source` reads."""
        return (
            source.get_item_shape(metadata)
            for metadata in self.images.values()
            if isinstance(metadata, source.metadata_type)
        )

    def filter_for_source(self, source: Source) -> "ScanResult":
        """Return a copy in which the files that `source` cannot use are errors.

        Raises `DataError` if that leaves no non-empty file, which means that the settings do not match the data.
        """
        usable: dict[Path, ItemMetadata] = {}
        errors: dict[Path, str] = {}
        for path, metadata in self.images.items():
            if reason := source.get_incompatibility_reason(metadata):
                errors[path] = f"{path}: {reason}"
            else:
                usable[path] = metadata
        if errors and not any(metadata.size for metadata in usable.values()):
            message = next(iter(errors.values()))
            if len(errors) > 1:
                message += f"\nNone of the {len(self.images)} files can be used."
            raise DataError(message)
        return ScanResult(usable, self.errors | errors)


class FileScanner:
    """Reads the metadata of files on `workers` threads, each file at most once.

    Metadata is cached in `work_directory`, if given, until a file's inode, size or timestamps change.
    """

    def __init__(self, workers: int | None = None, work_directory: Path | None = None) -> None:
        self.workers = workers or count_available_cores()
        self._cache_path = work_directory / CACHE_FILE if work_directory else None
        self._cached_metadata = _read_cache(self._cache_path) if self._cache_path else {}
        self._results: dict[Path, ItemMetadata | str] = {}  # metadata, or an error message
        self._cache_keys: dict[Path, str] = {}

    def scan_files(self, paths: list[Path]) -> ScanResult:
        """Return the metadata or the error of each of `paths`, reading only the files that are not cached."""
        cache_keys = {path: _compute_cache_key(path) for path in paths if path not in self._results}
        self._cache_keys |= cache_keys
        uncached_paths = []
        for path, cache_key in cache_keys.items():
            if cache_key in self._cached_metadata:
                self._results[path] = self._cached_metadata[cache_key]
            else:
                uncached_paths.append(path)
        results = map_in_order(_read_metadata, uncached_paths, self.workers)
        results_with_progress = create_progress_bar(results, "reading", "images", len(uncached_paths))
        self._results.update(zip(uncached_paths, results_with_progress, strict=True))
        scan = ScanResult()
        for path in paths:
            result = self._results[path]
            if isinstance(result, str):
                scan.errors[path] = result
            else:
                scan.images[path] = result
        return scan

    def scan_dataset(self, dataset: Dataset) -> ScanResult:
        """Scan both splits of `dataset`. Its `bad_images` are not read, and are included in the result's errors."""
        paths = [path for path in dataset.train.paths + dataset.test.paths if path not in dataset.bad_images]
        scan = self.scan_files(paths)
        return ScanResult(scan.images, dataset.bad_images | scan.errors)

    def save_cache(self) -> None:
        """Write the metadata of the scanned files to the cache file, unless it already has all of them."""
        results = {cache_key: self._results[path] for path, cache_key in self._cache_keys.items() if cache_key}
        entries = {cache_key: result for cache_key, result in results.items() if not isinstance(result, str)}
        if self._cache_path and not entries.keys() <= self._cached_metadata.keys():
            write_atomically(self._cache_path, json.dumps([_compute_checksum(entries), entries]))


def _read_cache(path: Path) -> dict[str, ItemMetadata]:
    """Return the metadata in the cache file at `path`, by cache key, or {} if the file is missing or corrupt.

    The checksum is verified because a corrupt digest would make its image appear modified in every run.
    """
    with suppress(OSError, TypeError, ValueError):
        checksum, entries = json.loads(path.read_bytes())
        if checksum == _compute_checksum(entries):
            return {cache_key: select_source(cache_key).metadata_type(*values) for cache_key, values in entries.items()}
    return {}


def _compute_checksum(entries: object) -> str:
    return compute_content_digest(json.dumps(entries).encode())


def _compute_cache_key(path: Path) -> str:
    """Return a key from the `stat` fields of `path`, or "" if they are unavailable or too recent to be reliable.

    The key ends with the file name, so its suffix identifies the file type.
    """
    try:
        status = path.stat()
    except (OSError, ValueError):
        return ""
    if abs(time.time() - status.st_ctime) < CLOCK_TICK_SECONDS:
        return ""
    # st_ctime detects an overwrite that preserved st_mtime.
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {path.name}"


def _read_metadata(path: Path) -> ItemMetadata | str:
    """Return the metadata of the file at `path`, or an error message if it is invalid."""
    try:
        return select_source(path.name).read_metadata(path)
    except DataError as error:
        return str(error)
