"""The item types of a data set: images, or bags of precomputed local features.

Higher layers access an item only through a `Source`, which loads it, and a `DescriptorExtractor`, which extracts its
descriptors.
"""

from pathlib import Path

from voc_fv.sources.bag_source import BagSource
from voc_fv.sources.base import Item, ItemMetadata, Source
from voc_fv.sources.image_source import ImageSource

DEFAULT_IMAGE_SOURCE = ImageSource()


def select_source(filename: str) -> Source:
    """Return the source for the suffix of `filename`. The default is images, whose format is detected by content."""
    return BagSource() if BagSource.supports_filename(filename) else DEFAULT_IMAGE_SOURCE


def has_item_suffix(filename: str) -> bool:
    """Return whether `filename` has the suffix of an image or of a bag file."""
    return select_source(filename).supports_filename(filename)


def select_item_files(files: dict[str, Path], source: Source) -> dict[str, Path]:
    """Return the entries of `files`, a mapping from filename to path, that `source` supports.

    If there are none, return those of any other source, so that `get_incompatibility_reason` can report the mismatch.
    """
    supported_files = {filename: path for filename, path in files.items() if source.supports_filename(filename)}
    if supported_files:
        return supported_files
    return {filename: path for filename, path in files.items() if has_item_suffix(filename)}
