"""The interface of a source, which loads one type of item, and of the metadata that it reads from a file."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Protocol

import numpy as np

from voc_fv.images import ImageSize
from voc_fv.images.value_range import Bounds

Item = Any  # a loaded item: an array of pixels, or a `Bag`. Both have a `get_item_shape`.


class ItemMetadata(Protocol):
    """The metadata of one file. Implementations are named tuples of JSON values, cached in the work directory."""

    @property
    def digest(self) -> str:
        """The digest of the file's content."""

    @property
    def perceptual_hash(self) -> str:
        """The hash by which near-duplicates are found, or "" if there is none."""

    @property
    def fingerprint(self) -> str:
        """The hash by which a model recognizes a re-encoded training image, or "" if there is none."""

    @property
    def size(self) -> int:
        """The number of pixels of an image, or of values in a bag."""

    @property
    def diagnostic(self) -> tuple[str, str] | None:
        """The (title, detail) of a warning about the file, or None."""


class Source(ABC):
    """Validates and loads one type of item, from files or from the inputs of the Python API."""

    metadata_type: ClassVar[type]  # the class that `read_metadata` returns
    # Message fragments:
    empty_item_reason: ClassVar[str]  # why an item has no descriptors; completes "This item is …"
    small_sample_advice: ClassVar[str]  # the fix for a descriptor sample that is too small
    empty_file_warning: ClassVar[str]  # for a file whose shape implies that it has no descriptors

    @staticmethod
    @abstractmethod
    def supports_filename(filename: str) -> bool:
        """Return whether `filename` has a suffix that this source supports."""

    @abstractmethod
    def read_metadata(self, path: Path) -> ItemMetadata:
        """Read and validate the whole file at `path`, and return its metadata, which depends on no setting."""

    @abstractmethod
    def get_incompatibility_reason(self, metadata: ItemMetadata) -> str:
        """Return why this source cannot use the valid file with `metadata` (from any source), or "" if it can."""

    @abstractmethod
    def get_item_shape(self, metadata: Any) -> tuple[int, int]:
        """Return the first two dimensions of the item that `load_file` returns for the file with `metadata`."""

    @abstractmethod
    def load_file(self, path: Path, digest: str | None = None) -> Item:
        """Load the item at `path`. Raises `DataError` if `digest` is set and differs from its content digest."""

    @abstractmethod
    def load_input(self, item_input: Any, index: int) -> Item:
        """Load `item_input`: a path, a file's bytes or an in-memory object. `index` identifies it in errors."""

    @abstractmethod
    def is_single_item(self, inputs: Any) -> bool:
        """Return whether `inputs` is a single item, rather than a list or a stack of items."""

    @abstractmethod
    def is_blank(self, item: Item) -> bool:
        """Return whether `item` is an image of one color or an empty bag."""

    @abstractmethod
    def is_blank_file(self, path: Path, metadata: Any) -> bool:
        """Return whether the item at `path` is blank. The file is loaded only if its `metadata` is inconclusive."""

    def is_batch(self, inputs: Any) -> bool:
        """Return whether `inputs` is valid as an estimator's X, which is never a single item."""
        return not self.is_single_item(inputs)

    def get_value_bounds(self, metadata: Any) -> Bounds | None:
        """Return the value bounds in `metadata`, if it describes a 16-bit image."""
        return None

    def measure_value_bounds(self, item: Any) -> Bounds | None:
        """Return the value bounds of the caller's `item`, if it is a 16-bit image."""
        return None

    def describe_preprocessing(self, metadata: Iterable[Any]) -> list[tuple[str, str]]:
        """Return a (title, description) for each lossy conversion that `load_file` applies to the files with
        `metadata`.
        """
        return []

    def find_value_range_warnings(self, metadata_by_path: Mapping[Path, Any]) -> list[str]:
        """Return warnings about the files in `metadata_by_path` that do not fit `image.value_range`."""
        return []

    def load_preview(self, path: Path, size: ImageSize) -> np.ndarray | None:
        """Return gray or RGB pixels of `path` for display, scaled according to `size`, or None if it has no pixels."""
        return None

    def check_input_type(self, inputs: list[Any]) -> None:
        """Raise `DataError` if `inputs` appear to be items of another source."""
        return

    def infer_descriptor_dim(self, shapes: Iterable[tuple[int, ...]]) -> int | None:
        """Return the descriptor dimension of items with these `shapes`, or None if the items do not determine it."""
        return None
