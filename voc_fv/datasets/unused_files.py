"""Reports every file under `--data` that is neither used nor matched by `IGNORED_FILE_PATTERN`."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import islice
from pathlib import Path, PurePosixPath

from voc_fv.datasets.file_index import FileIndex
from voc_fv.datasets.filesystem import read_text_prefix
from voc_fv.datasets.formats.directories import DIRECTORY_LAYOUT_HINT, get_directory_classes
from voc_fv.datasets.formats.text_lists import LIST_SUFFIXES, PATHS_ONLY_REASON
from voc_fv.datasets.path_names import (
    ARCHIVE_SUFFIXES,
    IMAGE_DIRECTORIES,
    get_directory,
    get_file_name,
    parse_split_name,
    strip_extension,
    strip_label_words,
)
from voc_fv.datasets.rows import RowSet
from voc_fv.datasets.types import DataSettings
from voc_fv.errors import DataError, format_name_list

SPREADSHEET_SUFFIXES = (".xlsx", ".xls", ".ods", ".parquet")
STRUCTURED_TEXT_SUFFIXES = (".json", ".jsonl", ".xml", ".csv", ".tsv", ".yaml", ".yml")
SPLIT_FILE_SUFFIXES = (*LIST_SUFFIXES, ".csv", ".tsv", ".json", ".jsonl")
ARRAY_SUFFIXES = (".mat", ".npy", ".npz", ".pkl", ".pickle")
SAVE_AS_CSV_HINT = "Save the labels as a CSV file with the columns path and label."
SAMPLE_FILE_COUNT = 20
MAX_GROUP_COUNT = 10  # of files or file groups that get a message each
MAX_MESSAGE_COUNT = 20  # of one kind


def report_unused_files(
    file_index: FileIndex, row_set: RowSet, data: DataSettings, uses_directory_labels: bool
) -> None:
    """Add warnings to `row_set` for the files of `file_index` that it does not use.

    An unused file is a problem instead if it is named after a missing split, or if `uses_directory_labels`
    (the classes are directory names), `data.layout` is "auto", and the file may contain the actual labels.
    """
    root = file_index.root
    listed_images = {row.image for row in row_set.rows}
    unlisted_images = [image for image in file_index.images if image not in listed_images]
    row_set.warnings += _truncate_messages(
        [
            f"{root / directory}: not used, "
            f"since no label file or list contains {format_name_list(map(get_file_name, images))}."
            for directory, images in _group_files(unlisted_images, by_suffix=False)
        ]
    )
    unread_files = [file for file in file_index.metadata_files if file not in row_set.used_files]
    if data.layout != "folders":
        row_set.problems += _check_split_files(file_index, row_set, unread_files, bool(unlisted_images))
    if uses_directory_labels and data.layout == "auto":
        row_set.problems[:0] = [
            f"{file_index.metadata_files[file]}: it may contain labels, but is not read, since "
            f"{_get_skip_reason(file_index, file)}. {SAVE_AS_CSV_HINT} {DIRECTORY_LAYOUT_HINT}"
            for file in _find_probable_label_files(file_index, unread_files)[:MAX_GROUP_COUNT]
        ]
        if external_file := _find_external_label_file(file_index):
            row_set.problems.append(
                f"{external_file}: the labels appear to be outside {root}. "
                f"Set --data to the directory that contains both. {DIRECTORY_LAYOUT_HINT}"
            )
    labeled_count = sum(row.labels is not None for row in row_set.rows)
    image_count = len(file_index.images)
    if not uses_directory_labels and 2 * labeled_count < image_count and get_directory_classes(file_index):
        row_set.warnings.append(
            f"{root}: the labels are read from {format_name_list(sorted(row_set.used_files))}, for {labeled_count} of "
            f"{image_count} images. {DIRECTORY_LAYOUT_HINT}"
        )
    row_set.warnings[:0] = _format_unread_warnings(file_index, unread_files)
    row_set.warnings += _truncate_messages(
        [f"{root / name}: the directory is empty or cannot be opened." for name in file_index.empty_directories]
    )
    if user_files := file_index.user_files_in_work_directories:
        row_set.warnings.append(
            f"{root}: not read, since they are in a work directory of vocfv: {format_name_list(user_files)}. "
            "If they belong to the data set, move them out of it."
        )


def create_no_labels_error(file_index: FileIndex, data: DataSettings) -> DataError:
    """Return the error for a `file_index` with no labels in the format `data.layout`, with the probable causes."""
    if data.layout == "auto":
        expected = "a directory for each class, a table of paths and labels, or VOC, COCO, YOLO or CVAT annotations"
    else:
        expected = data.layout
    lines = [f"{file_index.input_path}: found no labelled images. Expected {expected}."]
    if not file_index.is_single_file and file_index.images:
        lines += [
            f"{file_index.metadata_files[file]} may contain labels. {SAVE_AS_CSV_HINT}"
            for file in _find_probable_label_files(file_index, list(file_index.metadata_files))[:3]
            if file not in file_index.skip_reasons
        ]
        directories = dict.fromkeys(get_directory(image) or "." for image in file_index.images)
        lines.append(
            f"The images are in {format_name_list(directories)}. If their labels are in a parent directory, "
            "set --data to it."
        )
    if not file_index.is_single_file and file_index.masks:
        lines.append(
            f"{len(file_index.masks)} files are segmentation masks, which define no classes. {SAVE_AS_CSV_HINT}"
        )
    return DataError("\n".join(lines + _format_unread_warnings(file_index, file_index.metadata_files)))


def _check_split_files(
    file_index: FileIndex, row_set: RowSet, unread_files: list[str], has_unlisted_images: bool
) -> list[str]:
    """Return a problem for each of `unread_files`, such as test.txt, that is named after a split that `row_set` lacks.

    Otherwise another split would silently replace it. A single missing split is accepted unless `has_unlisted_images`.
    """
    splits_by_file = {
        file: parse_split_name(strip_label_words(file))
        for file in unread_files
        if file.lower().endswith(SPLIT_FILE_SUFFIXES)
    }
    missing_splits = set(splits_by_file.values()) - {"", "trainval"} - {row.split for row in row_set.rows}
    return [
        f"{file_index.metadata_files[file]}: it is named after a split, but is not read, since "
        f"{_get_skip_reason(file_index, file)}. Correct it, or remove it to omit that split."
        for file, split in splits_by_file.items()
        if split in missing_splits and (has_unlisted_images or len(missing_splits) > 1)
    ]


def _find_probable_label_files(file_index: FileIndex, unread_files: list[str]) -> list[str]:
    """Return those of `unread_files` whose names or contents suggest labels, and a sidecar that does."""
    stems = {strip_extension(get_file_name(image)) for image in file_index.images} if unread_files else set()
    image_names = set(map(get_file_name, file_index.images)) | {stem for stem in stems if not stem.isdecimal()}
    label_files = []
    for file in unread_files:
        lowercase_file = file.lower()
        skip_reason = file_index.skip_reasons.get(file, "")
        if skip_reason.startswith(("it has no column of labels", "it contains vocfv's")):
            continue
        is_unsupported = bool(skip_reason) or lowercase_file.endswith(SPREADSHEET_SUFFIXES + ARRAY_SUFFIXES)
        if is_unsupported and re.search("label|annot", get_file_name(lowercase_file)):
            label_files.append(file)
        elif lowercase_file.endswith(STRUCTURED_TEXT_SUFFIXES) and strip_extension(get_file_name(file)) not in stems:
            tokens = re.split(r"[\"'<>/\\,;:\t\n]", read_text_prefix(file_index.metadata_files[file]))
            if len(image_names.intersection(tokens)) > 1:
                label_files.append(file)
    path_lists = [file for file in unread_files if file_index.skip_reasons.get(file) == PATHS_ONLY_REASON]
    if len(set(map(get_directory, path_lists))) < len(path_lists):  # a directory may have one list for each class
        label_files += path_lists
    return list(dict.fromkeys(label_files + _find_conflicting_sidecar(file_index)))


def _find_conflicting_sidecar(file_index: FileIndex) -> list[str]:
    """Return one sidecar as an example if most sampled sidecars, and at least 3, omit their directory's class name."""
    directory_classes = get_directory_classes(file_index)
    sidecars = list(file_index.find_sidecars(".txt", ".json", ".xml").items())
    sample = sidecars[:: max(len(sidecars) // SAMPLE_FILE_COUNT, 1)]
    conflicting = []
    for image, sidecar in sample:
        class_name = directory_classes.get(get_directory(image), "")
        if class_name.lower() not in read_text_prefix(file_index.metadata_files[sidecar]).lower():
            conflicting.append(sidecar)
    return conflicting[:1] if len(conflicting) > max(len(sample) / 2, 2) else []


def _find_external_label_file(file_index: FileIndex) -> Path | None:
    """If the root is a directory such as images/, return a sidecar of one of its first images in ../labels/."""
    root = file_index.root.absolute()
    if root.name.lower() not in IMAGE_DIRECTORIES:
        return None
    candidates = (
        root.parent / directory / f"{strip_extension(image)}{suffix}"
        for image in islice(file_index.images, SAMPLE_FILE_COUNT)
        for directory in ("labels", "annotations", "Annotations")
        for suffix in (".txt", ".xml", ".json")
    )
    return next(filter(os.path.isfile, candidates), None)


def _get_skip_reason(file_index: FileIndex, file: str) -> str:
    """Return a clause that explains why no reader used the relative path `file`."""
    lowercase_file = file.lower()
    is_blank = not read_text_prefix(file_index.metadata_files[file], 100).strip()
    if is_blank and lowercase_file.endswith((*STRUCTURED_TEXT_SUFFIXES, ".txt")):
        return "it is empty"
    if file in file_index.skip_reasons:
        return file_index.skip_reasons[file]
    if lowercase_file.endswith(SPREADSHEET_SUFFIXES):
        return "CSV is the only supported spreadsheet format"
    if lowercase_file.endswith(ARCHIVE_SUFFIXES):
        return "archives must be unpacked first"
    if lowercase_file.endswith(LIST_SUFFIXES) and parse_split_name(strip_label_words(file)):
        return "its lines do not name the images of this data set"
    return "it is not part of this layout"


def _format_unread_warnings(file_index: FileIndex, unread_files: Iterable[str]) -> list[str]:
    """Return a warning for each of `unread_files`, or one for each group of more than two."""
    warnings = []
    for directory, files in _group_files(list(unread_files), by_suffix=True):
        if len(files) <= 2:
            warnings += [
                f"{file_index.metadata_files[file]}: not read, since {_get_skip_reason(file_index, file)}."
                for file in files
            ]
        else:
            file_names = format_name_list(map(get_file_name, files))
            warnings.append(f"{file_index.root / directory}: {len(files)} files are not read: {file_names}.")
    return _truncate_messages(warnings)


def _group_files(files: list[str], by_suffix: bool) -> list[tuple[str, list[str]]]:
    """Group the relative paths `files` by directory and, with `by_suffix`, by extension, as (directory, files) pairs.

    While there are more than `MAX_GROUP_COUNT` groups, falls back to the top-level directory, and then to the root.
    """
    for get_group_directory in (get_directory, lambda file: get_directory(file).partition("/")[0], lambda file: ""):
        groups = defaultdict(list)
        for file in files:
            suffix = PurePosixPath(file).suffix.lower() if by_suffix else ""
            groups[get_group_directory(file), suffix].append(file)
        if len(groups) <= MAX_GROUP_COUNT:
            break
    return [(directory, group) for (directory, _), group in groups.items()]


def _truncate_messages(messages: list[str]) -> list[str]:
    """Return the first `MAX_MESSAGE_COUNT` of `messages`, followed by the count of any others."""
    omitted_count = len(messages) - MAX_MESSAGE_COUNT
    if omitted_count <= 0:
        return messages
    return [*messages[:MAX_MESSAGE_COUNT], f"… and {omitted_count} similar messages."]
