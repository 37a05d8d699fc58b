"""Reading of the arrays in an .npy, .npz or HDF5 file, without unpickling and without following external links."""

import io
import math
from collections.abc import Collection
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any

import numpy as np

from voc_fv.errors import DataError
from voc_fv.sources.bags import ARRAY_ALIASES

if TYPE_CHECKING:
    import h5py

SUFFIXES = (".npy", ".npz", ".h5", ".hdf5")
PICKLE_MESSAGE = (
    "It contains pickled Python objects, which are not read because they can run code. Save a (T, D) array of numbers, "
    "and np.empty((0, D)) for an image with no descriptors."
)
# An array may be decompressed to the larger of these two limits. Real descriptors compress by a factor under 20.
MAX_COMPRESSION_RATIO = 200
UNCHECKED_ARRAY_BYTES = 2**26


def read_arrays(content: bytes) -> dict[str, Any]:
    """Return the arrays in the file `content` by name. The format is detected from its magic bytes.

    An array that a bag cannot use is not read, and maps to None.
    """
    try:
        if content.startswith(b"\x93NUMPY"):
            return {"vectors": np.load(io.BytesIO(content), allow_pickle=False)}
        if content.startswith(b"PK"):
            return _read_npz_arrays(content)
        if b"\x89HDF" in (content[:4], content[512:516]):  # MATLAB puts a header first
            return _read_hdf5_arrays(content)
    except DataError:
        raise
    except Exception as error:  # the readers raise many types
        if "allow_pickle" in str(error):
            raise DataError(PICKLE_MESSAGE) from None
        raise DataError(f"It is corrupt or truncated: {error}.") from None
    if content.startswith(b"\x80"):  # the first opcode of a pickle
        raise DataError(PICKLE_MESSAGE)
    raise DataError("Not an .npy, .npz or HDF5 file of local features." if content else "The file is empty.")


def _is_known_name(name: str) -> bool:
    """Return whether `name` is an accepted name of one of a bag's arrays."""
    return any(name in aliases for aliases in ARRAY_ALIASES.values())


def _select_array_names(names: Collection[str]) -> list[str]:
    """Return which of a file's array `names` to read: its only array, or else those with a known name."""
    return [name for name in names if len(names) == 1 or _is_known_name(name)]


def _check_array_size(name: str, array_bytes: int, file_bytes: int) -> None:
    """Reject the array `name` before it is allocated, if `array_bytes` is out of proportion to `file_bytes`."""
    if array_bytes > max(UNCHECKED_ARRAY_BYTES, MAX_COMPRESSION_RATIO * file_bytes):
        raise DataError(
            f"Array '{name}' declares {array_bytes:,} bytes, over {MAX_COMPRESSION_RATIO} times the file's "
            f"{file_bytes:,} bytes. If its shape is correct, save it without compression."
        )


def _read_npz_arrays(content: bytes) -> dict[str, Any]:
    """Return the result of `read_arrays` for the .npz file `content`."""
    with np.load(io.BytesIO(content), allow_pickle=False) as archive:
        names = _select_array_names(archive.files)
        for member in archive.zip.infolist():
            if (name := member.filename.removesuffix(".npy")) in names:
                _check_array_size(name, member.file_size, len(content))
        return dict.fromkeys(archive.files) | {name: archive[name] for name in names}


def _read_hdf5_arrays(content: bytes) -> dict[str, Any]:
    """Return the result of `read_arrays` for the root group of the HDF5 file `content`."""
    import h5py

    with h5py.File(io.BytesIO(content), "r") as file:
        objects = {name: _resolve_link(file, name) for name in file}
        datasets = {name: value for name, value in objects.items() if isinstance(value, h5py.Dataset)}
        for name in _select_array_names(objects):
            if objects[name] is None:
                raise DataError(
                    f"'{name}' is a link to another file, another link or a missing object. Save the array itself."
                )
        groups = objects.keys() - datasets.keys()
        has_descriptors = not datasets.keys().isdisjoint(ARRAY_ALIASES["vectors"])
        if not has_descriptors and groups and (not datasets or not groups.isdisjoint(ARRAY_ALIASES["vectors"])):
            raise DataError("Its arrays are in groups. Save a file for each image, with 'vectors' in the root group.")
        if len(set(datasets.values())) == 1 and not any(map(_is_known_name, datasets)):  # one array, with aliases
            datasets = dict([datasets.popitem()])
        names = _select_array_names(datasets)
        return dict.fromkeys(datasets) | {name: _read_dataset(name, datasets[name], len(content)) for name in names}


def _resolve_link(file: "h5py.File", name: str) -> "h5py.HLObject | None":
    """Return the object that `name` refers to in `file`, or None if it takes more than one soft link to reach it."""
    import h5py

    link = file.get(name, getlink=True)
    components = PurePosixPath(link.path.lstrip("/")).parts if isinstance(link, h5py.SoftLink) else (name,)
    target = file
    for component in components:
        if not (isinstance(target, h5py.Group) and isinstance(target.get(component, getlink=True), h5py.HardLink)):
            return None
        target = target[component]
    return target


def _read_dataset(name: str, dataset: "h5py.Dataset", file_bytes: int) -> np.ndarray:
    """Read the HDF5 `dataset`, which is called `name` in a file of `file_bytes` bytes."""
    if dataset.is_virtual or dataset.external:
        raise DataError(f"Its array '{name}' is stored in another file. Save it in this one.")
    if dataset.shape is None:  # a null dataspace, as written by h5py.Empty
        return np.empty(0, np.float32)
    if dataset.size and not _is_fully_allocated(dataset):
        raise DataError(f"Array '{name}' declares shape {dataset.shape}, but not all of its values were written.")
    chunk_bytes = math.prod(dataset.chunks or ()) * dataset.dtype.itemsize
    _check_array_size(name, max(dataset.nbytes, chunk_bytes), file_bytes)
    return dataset[()]


def _is_fully_allocated(dataset: "h5py.Dataset") -> bool:
    """Return whether all of `dataset` has storage. HDF5 reads unallocated storage as a fill value."""
    if not dataset.chunks:
        return dataset.id.get_storage_size() > 0
    chunk_counts = (
        math.ceil(size / chunk_size) for size, chunk_size in zip(dataset.shape, dataset.chunks, strict=True)
    )
    return dataset.id.get_num_chunks() >= math.prod(chunk_counts)
