"""Indexes the files under `--data`, and resolves the image paths that label files contain."""

import json
import posixpath
import re
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from voc_fv.datasets.filesystem import normalize_unicode, read_text, walk_directory
from voc_fv.datasets.masks import find_masks
from voc_fv.datasets.path_names import (
    IGNORED_FILE_PATTERN,
    IMAGE_DIRECTORIES,
    LABEL_DIRECTORIES,
    get_directory,
    get_file_name,
    parse_split_name,
    strip_extension,
)
from voc_fv.errors import DataError
from voc_fv.images import has_image_suffix
from voc_fv.sources import Source, select_item_files

# Label Studio serves an upload as /data/upload/7/1a2b3c4d-cat.jpg, and a local file as /data/local-files/?d=cat.jpg.
IMAGE_URL_PATTERN = re.compile(
    r".*/upload/(?:\d+/)?(?:[0-9a-f]{8}-)?(.+)|.*/local-files/\?d=(.+)|https?://[^/]+/([^?]+).*"
)


class GroupColumn(NamedTuple):
    """A table column that may identify the patient, specimen or video of each image."""

    label_file: str  # the table's relative path
    heading: str
    cells: list[tuple[str, str, str, str]]  # for each row: its location, image path as written, split and cell


class FileIndex:
    """A lazy index of a data set's files, keyed by NFC-normalized POSIX paths relative to `root`.

    Args:
        input_path: The value of `--data`: a directory, or a single label file.
        source: Determines which files are input items (images, or files of local features).
    """

    def __init__(self, input_path: Path, source: Source) -> None:
        self.input_path = input_path
        self.is_single_file = input_path.is_file()
        self.source = source
        self.root = input_path.parent if self.is_single_file else input_path
        if self.is_single_file and self.root.name.lower() in LABEL_DIRECTORIES | {"meta"}:
            self.root = self.root.parent  # the images are outside the label directory
        self.empty_directories: list[str] = []
        self.user_files_in_work_directories: list[str] = []
        self.skip_reasons: dict[str, str] = {}  # by relative path: why a reader skipped the file
        self.group_columns: list[GroupColumn] = []  # of every table, whichever reader supplies the labels
        self._json_cache: dict[str, object] = {}

    @cached_property
    def files(self) -> dict[str, Path]:
        """All visible files, sorted. Lazy, since a table with valid paths may be in an arbitrarily large directory."""
        files: dict[str, Path] = {}
        for directory in walk_directory(self.root):
            if directory.is_in_work_directory:
                self.user_files_in_work_directories += sorted(directory.get_paths_by_name())
            elif directory.is_empty and directory.prefix:
                self.empty_directories.append(directory.prefix[:-1])
            else:
                files |= directory.get_paths_by_name()
        return {file: files[file] for file in sorted(files)}

    @cached_property
    def images(self) -> dict[str, Path]:
        """The input items (images or files of local features), excluding segmentation masks."""
        return {
            file: path for file, path in select_item_files(self.files, self.source).items() if file not in self.masks
        }

    @cached_property
    def masks(self) -> dict[str, str]:
        """Maps the relative path of each segmentation mask to that of its image: see `find_masks`."""
        return find_masks(select_item_files(self.files, self.source))

    @cached_property
    def metadata_files(self) -> dict[str, Path]:
        """The candidate label files: all but images, masks and ignored files; or only the input path, if a file."""
        if self.is_single_file:
            return {self.input_path.relative_to(self.root).as_posix(): self.input_path}
        return {
            file: path
            for file, path in self.files.items()
            if file not in self.images and file not in self.masks and not self._is_ignored(file)
        }

    def _is_ignored(self, file: str) -> bool:
        """Return whether `file` matches `IGNORED_FILE_PATTERN`, unless it is a sidecar such as license_7.txt."""
        file_name = get_file_name(file)
        if not IGNORED_FILE_PATTERN.fullmatch(file_name):
            return False
        return not (file.endswith(".txt") and file_name.removesuffix(".txt").casefold() in self._images_by_path_tail)

    def select_metadata_files(self, *suffixes: str) -> dict[str, Path]:
        """Return the `metadata_files` whose lowercase paths end with one of `suffixes`."""
        return {file: path for file, path in self.metadata_files.items() if file.lower().endswith(suffixes)}

    def read_json(self, file: str) -> object:
        """Return the cached JSON value of the relative path `file`. On failure, record why and return None."""
        if file not in self._json_cache:
            self._json_cache[file] = None
            try:
                self._json_cache[file] = json.loads(read_text(self.metadata_files[file]))
            except DataError:
                self.skip_reasons[file] = "it is not UTF-8 text. Save it as UTF-8"
            except (ValueError, RecursionError) as error:
                self.skip_reasons[file] = f"it is not valid JSON: {error}"
        return self._json_cache[file]

    def find_images(self, reference: str, label_file: str, split: str = "") -> dict[str, Path]:
        """Return the images that `reference` may denote, by relative path. Several results mean that it is ambiguous.

        Args:
            reference: An image path or URL as written in `label_file`. It may lack its extension or its leading
                directories, or start with the directories of another machine.
            label_file: The relative path of the file that contains `reference`.
            split: The split of the image, if known.
        """
        reference = reference.replace("\\", "/")
        base_directory = get_directory(label_file)
        relative_path = normalize_unicode(posixpath.normpath(posixpath.join(base_directory, reference)))
        if not self.is_single_file and relative_path in self.images:
            return {relative_path: self.images[relative_path]}
        if (self.is_single_file or relative_path.startswith(("/", "../")) or relative_path in self.files) and reference:
            path = self.root / base_directory / reference
            if _is_file(path) and (
                self.source.supports_filename(relative_path) or not self._match_items(get_file_name(relative_path))
            ):
                if self.is_single_file:
                    return {relative_path: path}
                return {self._images_by_absolute_path.get(relative_path, relative_path): path}

        matches = self._match_items(normalize_unicode(posixpath.normpath(reference)))
        if not matches and (url_match := IMAGE_URL_PATTERN.fullmatch(reference)):
            matches = self._match_items(normalize_unicode(unquote(url_match[url_match.lastindex or 0])))
        split = split or self.get_directory_split(label_file) or self._default_split
        if split in self._image_splits:  # if train/1.jpg is missing, 1.jpg must not resolve to test/1.jpg
            matches = [image for image in matches if self.get_directory_split(image) in (split, "")]
        for is_preferred in (
            lambda image: image.startswith(f"{base_directory}/"),
            lambda image: self.get_directory_split(image) == split,
            lambda image: get_file_name(reference) in (get_file_name(image), strip_extension(get_file_name(image))),
            lambda image: not IMAGE_DIRECTORIES.isdisjoint(image.lower().split("/")),
        ):
            if len(matches) > 1 and (preferred := list(filter(is_preferred, matches))):
                matches = preferred
        return {image: self.images[image] for image in matches}

    def _match_items(self, reference: str) -> list[str]:
        """Return the items that match the path `reference`. If the source reads features, 1.jpg also matches 1.npy."""
        matches = self._match_path_tail(reference)
        if not matches and has_image_suffix(reference) and not self.source.supports_filename(reference):
            return self._match_path_tail(strip_extension(reference))
        return matches

    def _match_path_tail(self, reference: str) -> list[str]:
        """Return the images with the file name of `reference`, and with those of its directories that exist here."""
        components = reference.casefold().split("/")
        if len(components) == 1 or components[-2] not in self._directory_names:
            return self._images_by_path_tail.get(components[-1], [])
        matches = self._images_by_path_tail.get("/".join(components[-2:]), [])
        required_names = self._directory_names.intersection(components[:-2])
        return [image for image in matches if required_names <= set(image.casefold().split("/"))]

    def get_directory_split(self, file: str) -> str:
        """Return the standard split that an ancestor directory of the relative path `file` names, or ""."""
        return self._splits_by_directory.get(get_directory(file), "")

    @cached_property
    def _splits_by_directory(self) -> dict[str, str]:
        """Maps each directory to the split of its first component that names one, or to ""."""
        splits = {}
        for directory in set(map(get_directory, self.files)):
            component_splits = map(parse_split_name, directory.split("/"))
            splits[directory] = next(filter(None, component_splits), "")
        return splits

    @cached_property
    def _image_splits(self) -> set[str]:
        """The splits that the image directories name. Empty unless there are at least two."""
        splits = set(map(self.get_directory_split, self.images)) - {""}
        return splits if len(splits) > 1 else set()

    @cached_property
    def _default_split(self) -> str:
        """The split assumed for a reference without one: "train" if train/ and test/ share file names, else ""."""
        train_names = {get_file_name(image) for image in self.images if self.get_directory_split(image) == "train"}
        test_names = {get_file_name(image) for image in self.images if self.get_directory_split(image) == "test"}
        return "train" if train_names & test_names else ""

    @cached_property
    def _image_directories(self) -> set[str]:
        """The parent directories of the images."""
        return set(map(get_directory, self.images))

    @cached_property
    def _directory_names(self) -> set[str]:
        """The casefolded components of all image directories."""
        return {name for directory in self._image_directories for name in directory.casefold().split("/")} - {""}

    @cached_property
    def _images_by_path_tail(self) -> dict[str, list[str]]:
        """A casefolded lookup table, in which a/cat/1.jpg has the keys 1, 1.jpg, cat/1 and cat/1.jpg."""
        images_by_tail = defaultdict(list)
        for image in self.images:
            components = image.casefold().split("/")
            for tail in {components[-1], "/".join(components[-2:])}:
                images_by_tail[tail].append(image)
                images_by_tail[strip_extension(tail)].append(image)
        return images_by_tail

    @cached_property
    def _images_by_absolute_path(self) -> dict[str, str]:
        """Maps the normalized absolute path of each image to its relative path."""
        root = normalize_unicode(self.root.absolute().as_posix())
        return {posixpath.normpath(f"{root}/{image}"): image for image in self.images}

    def find_sidecars(self, *suffixes: str) -> dict[str, str]:
        """Map each image to its sidecar: a label file with the same stem, whose path ends with one of `suffixes`.

        A sidecar is in the image's directory, or in a parallel one such as labels/. Images without one are omitted.
        """
        files_by_stem = {strip_extension(file): file for file in self.select_metadata_files(*suffixes)}
        if not files_by_stem or self.is_single_file:
            return {}
        sidecars = {image: file for image in self.images if (file := files_by_stem.get(strip_extension(image)))}
        # Match the remaining images with progressively less specific keys.
        for get_key in (_strip_generic_directories, self._get_split_parent_key, self._get_split_key, get_file_name):
            images_by_key = defaultdict(list)
            for image in self.images:
                if image not in sidecars:
                    images_by_key[get_key(strip_extension(image))].append(image)
            paired_files = set(sidecars.values())
            files_by_key = defaultdict(list)
            for stem, file in files_by_stem.items():
                if file not in paired_files:
                    files_by_key[get_key(stem)].append(file)
            for key, files in files_by_key.items():
                image_stems = set(map(strip_extension, images_by_key.get(key, ())))
                if len(files) == 1 and len(image_stems) == 1 and self._can_be_sidecar(files[0], images_by_key[key][0]):
                    sidecars |= dict.fromkeys(images_by_key[key], files[0])
        return sidecars

    def _can_be_sidecar(self, label_file: str, image: str) -> bool:
        """Return whether `label_file` may label `image`, which is in another directory.

        It may not if their splits differ, or if it is in an image directory: its own image is then missing.
        """
        if get_directory(label_file) in self._image_directories:
            return False
        split = self.get_directory_split(label_file)
        return not split or self.get_directory_split(image) in (split, "")

    def _get_split_parent_key(self, stem_path: str) -> str:
        """Return "<split>/<parent name>/<stem>" for `stem_path`, a relative path without its extension."""
        return "/".join([self.get_directory_split(stem_path), *stem_path.split("/")[-2:]])

    def _get_split_key(self, stem_path: str) -> str:
        """Return "<split>/<stem>" for `stem_path`, a relative path without its extension."""
        return f"{self.get_directory_split(stem_path)}/{get_file_name(stem_path)}"


def _strip_generic_directories(relative_path: str) -> str:
    """Return `relative_path` without directory components such as images/ and labels/."""
    *directories, file_name = relative_path.split("/")
    specific_names = [name for name in directories if name.lower() not in IMAGE_DIRECTORIES | LABEL_DIRECTORIES]
    return "/".join([*specific_names, file_name])


def _is_file(path: Path) -> bool:
    """Return `path.is_file()`, or False if the path is invalid."""
    try:
        return path.is_file()
    except OSError:  # a table cell may exceed the maximum length of a file name
        return False
