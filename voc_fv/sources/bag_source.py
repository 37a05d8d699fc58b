"""The source of bags of local features, in files or in memory."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from voc_fv.errors import DataError
from voc_fv.images import has_image_suffix
from voc_fv.images.bag_detection import is_smooth
from voc_fv.images.input_conversion import BytesLike
from voc_fv.sources.bag_files import SUFFIXES, read_arrays
from voc_fv.sources.bags import NOT_PROBABILITIES_MESSAGE, Bag, as_bag, as_probabilities, is_probability_matrix
from voc_fv.sources.base import ItemMetadata, Source
from voc_fv.support.files import compute_content_digest, read_input_file

MIN_IMAGE_SIDE = 16  # a smaller array may be smooth by chance
MAX_INSPECTED_ROWS = 128  # enough to distinguish an image from descriptors
IMAGE_LIKE_TITLE = "Arrays that look like gray images, but whose rows are read as descriptors. Save images as PNG"
IMAGE_FILE_MESSAGE = (
    "it is an image, and this config or model requires files of local features (.npy, .npz or HDF5). "
    "For images, train with a config such as quick."
)
FRAME_REQUIREMENT_MESSAGES = {
    "position": "`append: [position]` and `pooling.grids` need positions",
    "scale": "`append: [scale]` needs scales",
}


class BagMetadata(NamedTuple):
    """The metadata of one bag file. Implements the `ItemMetadata` protocol."""

    digest: str
    row_count: int
    width: int  # the descriptor dimension
    frame_errors: dict[str, str]  # as in `Bag`
    has_probabilities: bool
    is_image_like: bool
    perceptual_hash: str = ""  # always empty: only identical files are duplicates
    fingerprint: str = ""

    @property
    def size(self) -> int:
        """The number of descriptor values."""
        return self.row_count * self.width

    @property
    def diagnostic(self) -> tuple[str, str] | None:
        """The (title, detail) of a warning if the array resembles a gray image, otherwise None."""
        return (IMAGE_LIKE_TITLE, f"{self.row_count} x {self.width} smooth values") if self.is_image_like else None


@dataclass(frozen=True)
class BagSource(Source):
    """Loads bags, and checks them against the requirements of a config."""

    width: int | None = None  # the required descriptor dimension, or None until it is inferred from the items
    required_frame_fields: tuple[str, ...] = ()  # a subset of "position" and "scale"
    requires_probabilities: bool = False

    metadata_type = BagMetadata
    empty_item_reason = "an empty bag"
    small_sample_advice = "Lower vocabulary.size or pca.dim, or provide more descriptors."
    empty_file_warning = "an empty bag, so it will be encoded as zeros."

    @staticmethod
    def supports_filename(filename: str) -> bool:
        """Return whether `filename` has the suffix of an .npy, .npz or HDF5 file."""
        return filename.lower().endswith(SUFFIXES)

    def read_metadata(self, path: Path) -> BagMetadata:
        """Read and validate the bag file at `path`, and return its metadata."""
        content = read_input_file(path, "file")
        with _prefix_errors(path):
            bag = as_bag(read_arrays(content))
        row_count, width = bag.shape
        first_rows = bag.vectors[:MAX_INSPECTED_ROWS]
        is_image_like = min(row_count, width) >= MIN_IMAGE_SIDE and bool(first_rows.var()) and is_smooth(first_rows)
        has_probabilities = is_probability_matrix(bag.vectors)
        return BagMetadata(
            compute_content_digest(content), row_count, width, bag.frame_errors, has_probabilities, is_image_like
        )

    def get_incompatibility_reason(self, metadata: ItemMetadata) -> str:
        """Return which requirement of this source the file with `metadata` violates, or "" if none."""
        if not isinstance(metadata, BagMetadata):
            return IMAGE_FILE_MESSAGE
        if metadata.row_count and self.width not in (None, metadata.width):
            problem = f"its descriptors have {metadata.width} values, where {self.width} are expected."
            if metadata.is_image_like:
                return f"{problem} It looks like a gray image: save images as PNG, and use a config such as quick."
            if metadata.row_count == self.width:
                return f"{problem} Each descriptor must be a row: transpose it."
            return problem
        if metadata.row_count and self.requires_probabilities and not metadata.has_probabilities:
            return NOT_PROBABILITIES_MESSAGE
        return self._format_frame_error(metadata.frame_errors)

    def _format_frame_error(self, frame_errors: dict[str, str]) -> str:
        """Return a message for the first required field that has an entry in `frame_errors`, or "" if none has."""
        for field_name in self.required_frame_fields:
            if field_name in frame_errors:
                return f"{FRAME_REQUIREMENT_MESSAGES[field_name]}, but {frame_errors[field_name]}."
        return ""

    def get_item_shape(self, metadata: BagMetadata) -> tuple[int, int]:
        """Return the shape (T, D) of the bag with `metadata`."""
        return metadata.row_count, metadata.width

    def load_file(self, path: Path, digest: str | None = None) -> Bag:
        """Load the bag at `path`. Raises `DataError` if `digest` is set and differs from its content digest."""
        content = read_input_file(path, "file", digest)
        with _prefix_errors(path):
            if has_image_suffix(path.name):
                raise DataError(IMAGE_FILE_MESSAGE)
            return self._create_bag(read_arrays(content))

    def load_input(self, item_input: Any, index: int) -> Bag:
        """Load `item_input`: a path, a file's bytes, named arrays or descriptors. `index` identifies it in errors."""
        if isinstance(item_input, str | PathLike):
            return self.load_file(Path(item_input))
        with _prefix_errors(f"Bag {index}"):
            if isinstance(item_input, BytesLike):
                return self._create_bag(read_arrays(bytes(item_input)))
            if hasattr(item_input, "_asdict"):  # a named tuple, as `dense_hog` returns
                return self._create_bag(item_input._asdict())
            if isinstance(item_input, Mapping):
                return self._create_bag(item_input)
            return self._create_bag({"vectors": item_input})

    def _create_bag(self, arrays: Mapping[str, ArrayLike]) -> Bag:
        """Return the bag of the named `arrays`. Raises `DataError` if it violates a requirement of this source."""
        bag = as_bag(arrays, self.width)
        if message := self._format_frame_error(bag.frame_errors):
            raise DataError(message)
        return replace(bag, vectors=as_probabilities(bag.vectors)) if self.requires_probabilities else bag

    def is_single_item(self, inputs: Any) -> bool:
        """Return whether `inputs` is a single bag, rather than a list or a stack of bags."""
        is_matrix = len(getattr(inputs, "shape", ())) == 2
        return (
            is_matrix
            or inputs is None
            or hasattr(inputs, "_asdict")
            or isinstance(inputs, str | PathLike | BytesLike | Mapping)
        )

    def is_blank(self, item: Bag) -> bool:
        """Return whether `item` has no descriptors."""
        return not len(item.vectors)

    def is_blank_file(self, path: Path, metadata: BagMetadata) -> bool:
        """Return whether the bag with `metadata` has no descriptors. `path` is not read."""
        return not metadata.row_count

    def infer_descriptor_dim(self, shapes: Iterable[tuple[int, ...]]) -> int | None:
        """Return `width` if set, or else the most common D of the (T, D) `shapes`, so that errors name the outliers.

        If all bags have the same row count and fewer than half have the same column count, they were saved as (D, T),
        and the row count is returned. Returns None if all bags are empty.
        """
        if self.width:
            return self.width
        nonempty_shapes = [shape for shape in shapes if shape[0]]
        if not nonempty_shapes:
            return None
        row_counts, column_counts = zip(*nonempty_shapes, strict=True)
        column_count, frequency = Counter(column_counts).most_common(1)[0]
        is_transposed = len(set(row_counts)) == 1 and 2 * frequency < len(nonempty_shapes)
        return row_counts[0] if is_transposed else column_count


@contextmanager
def _prefix_errors(name: Path | str) -> Iterator[None]:
    """Re-raise any `ValueError` in the block as a `DataError` whose message starts with `name`."""
    try:
        yield
    except ValueError as error:  # includes NumPy's error for a ragged list
        message = str(error)
        raise DataError(f"{name}: {message[:1].lower()}{message[1:]}") from None
