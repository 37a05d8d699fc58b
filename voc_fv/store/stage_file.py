"""Stage files: HDF5 files with a `Header` in their attributes, and arrays as their datasets."""

import hashlib
import io
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from voc_fv.errors import StageError
from voc_fv.store import checksum
from voc_fv.support.files import write_atomically
from voc_fv.support.stored_fields import get_stored_keys, stored_as

FORMAT_VERSION = 3
FIRST_FORMAT_WITH_CHECKSUM = 3
# Since HDF5 1.8, attributes have checksums, so a corrupt format version cannot be mistaken for a newer one.
NEW_FILE_OPTIONS: dict[str, Any] = {"userblock_size": checksum.USER_BLOCK_BYTES, "libver": "v108"}


@dataclass(frozen=True)
class Header:
    """The provenance of a stage file. Each field is stored as a JSON attribute of the file."""

    stage: str = stored_as("stage")
    algorithm_version: int = stored_as("algorithm_version", default=1)
    # The cache key: a digest of the algorithm version, the settings, the data digests and the input files' cache keys.
    cache_key: str = stored_as("recipe", default="")
    settings: dict[str, Any] = stored_as("settings", default_factory=dict)
    # Digests of the images and labels that the stage read.
    data_digests: dict[str, str] = stored_as("data", default_factory=dict)
    # The cache keys of this file and of all upstream files, by file name.
    source_cache_keys: dict[str, str] = stored_as("sources", default_factory=dict)
    # Digests of the fitted parameters in this file and in all upstream files, by file name.
    lineage: dict[str, str] = stored_as("lineage", default_factory=dict)
    # The duration in seconds, and the device, of this stage and of all upstream stages.
    timings: dict[str, float] = stored_as("timings", default_factory=dict)
    devices: dict[str, str] = stored_as("devices", default_factory=dict)
    # The warnings of this stage and of all upstream stages, so that the results include them.
    warnings: list[str] = stored_as("warnings", default_factory=list)

    def has_same_origin(self, other: "Header") -> bool:
        """Return whether `other` has the same cache key, and derives from the same fitted parameters."""
        return self.cache_key == other.cache_key and self.lineage == other.lineage


def compute_digest(*values: object) -> str:
    """Return 24 hexadecimal digits of the SHA-256 of `values`, each an array or a JSON-serializable value."""
    hasher = hashlib.sha256()
    for value in values:
        if isinstance(value, np.ndarray):
            hasher.update(json.dumps(value.shape).encode())
            hasher.update(np.ascontiguousarray(value).data)
        else:
            hasher.update(json.dumps(value, sort_keys=True).encode())
    return hasher.hexdigest()[:24]


def save_stage_file(path: Path, header: Header, arrays: Mapping[str, Any]) -> None:
    """Atomically write a stage file with `header` and `arrays` to `path`."""
    write_atomically(path, serialize_stage_file(header, arrays))


def serialize_stage_file(header: Header, arrays: Mapping[str, Any]) -> memoryview:
    """Return the bytes of a stage file with `header` and `arrays`.

    The file is built in memory, because HDF5 does not recover from a failed write.
    """
    buffer = io.BytesIO()
    with h5py.File(buffer, "w", **NEW_FILE_OPTIONS) as file:
        write_header_and_arrays(file, header, arrays)
    checksum.write_checksum(buffer)
    return buffer.getbuffer()


def write_header_and_arrays(file: h5py.File, header: Header, arrays: Mapping[str, Any]) -> None:
    """Write the format version and `header` as attributes of `file`, and each of `arrays` as a dataset."""
    file.attrs["format_version"] = FORMAT_VERSION
    file.attrs.update({key: json.dumps(value) for key, value in get_stored_values(header).items()})
    for name, values in arrays.items():
        is_text = isinstance(values, list) and all(isinstance(value, str) for value in values)
        file.create_dataset(name, data=np.array(values, h5py.string_dtype()) if is_text else values)


class StageFile:
    """A reader for the open HDF5 `file`. `path` identifies it in error messages."""

    def __init__(self, file: h5py.File, path: Path | str) -> None:
        self._file = file
        self.path = path
        self.format_version = int(file.attrs["format_version"])
        keys = get_stored_keys(Header)
        self.header = Header(**{name: json.loads(file.attrs[key]) for name, key in keys.items() if key in file.attrs})

    def __contains__(self, name: str) -> bool:
        return name in self._file

    def __getitem__(self, name: str) -> h5py.Dataset:
        """Return the dataset `name`, which is read lazily when it is sliced. Raises `StageError` if it is missing."""
        try:
            return self._file[name]
        except KeyError:
            raise StageError(f"{self.path}: damaged: it has no '{name.lstrip('/')}'. Delete it.") from None

    def read(self, name: str) -> Any:
        """Read the entire dataset `name`: text as a `str` or a list of them, and numbers as NumPy values."""
        dataset = self[name]
        if dataset.dtype == object:
            return np.array(dataset.asstr()[()], object).tolist()
        return dataset[()]

    def read_record(self, record_class: type, group: str = "") -> Any:
        """Read the dataclass `record_class` from the datasets under `group`. A field with a default may be absent."""
        stored_keys = get_stored_keys(record_class)
        values = {}
        for record_field in fields(record_class):
            key = f"{group}/{stored_keys[record_field.name]}"
            is_required = record_field.default is MISSING and record_field.default_factory is MISSING
            if is_required or key in self:
                values[record_field.name] = self.read(key)
        return record_class(**values)

    def describe_arrays(self) -> dict[str, tuple[tuple[int, ...], str]]:
        """Return the shape and the dtype name ("text" for strings) of each dataset, by name."""
        names: list[str] = []
        self._file.visit(names.append)
        descriptions = {}
        for name in names:
            node = self._file[name]
            if isinstance(node, h5py.Dataset):
                descriptions[name] = (node.shape, "text" if node.dtype == object else node.dtype.name)
        return descriptions


class NewerFormatError(StageError):
    """The file has a newer format version. Unlike a corrupt file, it must not be overwritten."""


def get_stored_values(record: Any, group: str = "") -> dict[str, Any]:
    """Return the fields of the dataclass `record` that are not None, by their stored keys under `group`."""
    values = {key: getattr(record, name) for name, key in get_stored_keys(record).items()}
    return {f"{group}/{key}".lstrip("/"): value for key, value in values.items() if value is not None}


@contextmanager
def open_stage_file(path: Path, verify_checksum: bool = True) -> Iterator[StageFile]:
    """Open the stage file at `path` for reading. Raises `StageError` if it is missing, corrupt or of a newer format.

    The checksum is verified if `verify_checksum` is true. It must be false for an incomplete file, which has no
    checksum yet.
    """
    if not path.is_file():
        raise StageError(f"{path}: no such file.")
    try:
        has_signature = checksum.has_signature(path)
        file = h5py.File(path, "r", locking=False)  # stage files are replaced, never modified in place
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else "damaged, or not an HDF5 file"
        raise StageError(f"{path}: {cause}.") from None
    with file:
        try:
            version = int(file.attrs["format_version"])
            if version > FORMAT_VERSION:
                raise NewerFormatError(f"{path}: written by a newer vocfv. Upgrade to open it.")
            expects_checksum = has_signature or version >= FIRST_FORMAT_WITH_CHECKSUM
            if verify_checksum and expects_checksum and not checksum.has_valid_checksum(path):
                raise StageError(f"{path}: damaged: its checksum does not match. Restore a backup, or regenerate it.")
            stage_file = StageFile(file, path)
        except (KeyError, OSError, RuntimeError, TypeError, ValueError):
            raise StageError(f"{path}: damaged, or not a file that vocfv wrote.") from None
        yield stage_file


@contextmanager
def open_serialized(content: bytes) -> Iterator[StageFile]:
    """Open a stage file from `content`, the bytes that `serialize_stage_file` returned."""
    with h5py.File(io.BytesIO(content), "r") as file:
        if file.attrs["format_version"] > FORMAT_VERSION:
            raise NewerFormatError("The pickle was written by a newer vocfv. Upgrade to open it.")
        yield StageFile(file, "The pickle")


def is_stage_file(path: Path) -> bool:
    """Return whether vocfv wrote the file at `path`, even if it has since been corrupted."""
    with suppress(OSError):
        if checksum.has_signature(path):
            return True
        with h5py.File(path, "r", locking=False) as file:
            return all(name in file.attrs for name in ("format_version", "stage", "recipe"))
    return False


def is_hdf5(path: Path) -> bool:
    """Return whether `path` can be opened as an HDF5 file."""
    with suppress(OSError), h5py.File(path, "r", locking=False):
        return True
    return False
