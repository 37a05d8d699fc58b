"""Readers for text files with an image on each line: split lists ("path"), Caffe lists ("path label"), and CUB."""

import re
from pathlib import Path

from voc_fv.datasets.file_index import FileIndex
from voc_fv.datasets.filesystem import normalize_unicode, read_numbered_lines, read_text_prefix
from voc_fv.datasets.formats.cells import normalize_number, split_labels
from voc_fv.datasets.formats.directories import get_directory_classes, matches_directory_classes
from voc_fv.datasets.path_names import get_directory, get_file_name, map_files_to_splits
from voc_fv.datasets.reserved_labels import SENTINEL
from voc_fv.datasets.rows import RowSet, create_positive_labels
from voc_fv.datasets.setting_hints import format_setting
from voc_fv.datasets.types import DataSettings
from voc_fv.errors import DataError
from voc_fv.sources import has_item_suffix

PATHS_ONLY_REASON = "it lists images without their class or split"
LIST_SUFFIXES = (".txt", ".lst", ".list")
CLASS_NAME_FILES = ("classes.txt", "labels.txt", "synsets.txt", "synset_words.txt", "classnames.txt", "class_names.txt")
BOX_PATTERN = r"(?:[\s,]+-?[\d.]+){4}"
KERAS_BOX_PATTERN = re.compile(r"(?:-?[\d.]+,){4}(\d+)")  # four coordinates, then the class index
LABEL_FIRST_PATTERN = re.compile(r"(?:\d+\t)?([^\s/\\\"]+)\s+(.+)")  # "label path"; MXNet prepends a line index
SAMPLE_LINE_COUNT = 20


def read_lists(file_index: FileIndex, data: DataSettings) -> RowSet:
    """Read the image lists in `file_index`. Unless `data.layout` is "auto" or "lists", only splits are read."""
    row_set = RowSet("lists of images")
    sidecars = set(file_index.find_sidecars(".txt").values())
    list_files = [
        file
        for file in file_index.select_metadata_files(*LIST_SUFFIXES)
        if file not in sidecars and _is_image_list(file_index, file)
    ]
    for file, split in map_files_to_splits(list_files).items():
        _add_list_rows(row_set, file_index, file, "" if file_index.is_single_file else split, data)
    _replace_class_indices(file_index, row_set)
    row_set.report_overlapping_splits()
    row_set.join_splits()
    return row_set


def _add_list_rows(row_set: RowSet, file_index: FileIndex, list_file: str, split: str, data: DataSettings) -> None:
    """Add a row of `split` to `row_set` for each line of `list_file`, unless it supplies neither labels nor a split."""
    path = file_index.metadata_files[list_file]
    entries = {
        line_number: _parse_line(file_index, list_file, line)
        for line_number, line in read_numbered_lines(path)
        if not line.startswith("#")
    }
    first_line_number = min(entries)
    first_reference = entries[first_line_number][0]
    if not file_index.find_images(first_reference, list_file) and not has_item_suffix(first_reference):
        row_set.warnings.append(f"{path}, line {first_line_number}: treated as a header, since it names no image.")
        del entries[first_line_number]
    label_texts = [text for _, text in entries.values()]
    is_labeled = any(label_texts) and data.layout in ("auto", "lists")
    has_boxes = is_labeled and all(KERAS_BOX_PATTERN.fullmatch(box) for text in label_texts for box in text.split())
    if not has_boxes and all(re.fullmatch(f"(?:{BOX_PATTERN})+", f" {text}") for text in label_texts):
        return  # the file has boxes without classes
    if not split and not is_labeled:
        reason = "the labels are read from another source" if any(label_texts) else PATHS_ONLY_REASON
        file_index.skip_reasons[list_file] = reason
        return
    if not split and get_directory_classes(file_index) and not _is_explicit_label_list(file_index, list_file, data):
        raise DataError(
            f"{path}: it lists images with additional fields, and there are also class directories. "
            "Choose with --set data.layout=lists or --set data.layout=folders"
        )
    if is_labeled and not has_boxes:
        _reject_indicator_columns(path, label_texts)
    for line_number, (reference, text) in entries.items():
        location = f"{path}, line {line_number}"
        labels = None
        if has_boxes:
            labels = KERAS_BOX_PATTERN.findall(text)
        elif is_labeled:
            labels = _parse_labels(text, location, data.label_separator)
        row_set.add_row(file_index, list_file, reference, labels, split, location)


def _is_image_list(file_index: FileIndex, file: str) -> bool:
    """Return whether at least half of the first lines of the relative path `file` name images in `file_index`."""
    lines = [line.strip() for line in normalize_unicode(read_text_prefix(file_index.metadata_files[file])).split("\n")]
    lines = [line for line in lines if line and not line.startswith("#")][:SAMPLE_LINE_COUNT]
    references = [_parse_line(file_index, file, line)[0] for line in lines]
    match_count = sum(bool(file_index.find_images(reference, file)) for reference in references)
    return get_file_name(file) != "classes.txt" and match_count > 0 and 2 * match_count >= len(lines)


def _is_explicit_label_list(file_index: FileIndex, list_file: str, data: DataSettings) -> bool:
    """Return whether `data.layout`, `--data` or the name of `list_file` identifies it as a label file."""
    if data.layout == "lists" or file_index.is_single_file:
        return True
    return bool(re.search("label|annot|class|truth", list_file.lower()))


def _parse_line(file_index: FileIndex, list_file: str, line: str) -> tuple[str, str]:
    """Split `line` of `list_file` into the image path, which may contain spaces, and the label text."""
    if has_item_suffix(line) and (match := LABEL_FIRST_PATTERN.fullmatch(line)):
        label, reference = match.groups()
        if file_index.find_images(reference, list_file):
            is_label_part_of_path = any(f"{label} " in image for image in file_index.find_images(line, list_file))
            if not is_label_part_of_path:
                return reference, normalize_number(label)
    field_ends = [delimiter.start() for delimiter in re.finditer(r"[\s,;]+|$", line)]
    path_end = next((end for end in field_ends if has_item_suffix(line[:end].strip('"'))), None)
    if path_end is None:  # the path has no extension: use the longest prefix that names an image
        matching_ends = (end for end in reversed(field_ends[:8]) if file_index.find_images(line[:end], list_file))
        path_end = next(matching_ends, field_ends[0])
    return line[:path_end].strip('"'), line[path_end:].lstrip(" \t,;")


def _reject_indicator_columns(path: Path, label_texts: list[str]) -> None:
    """Raise `DataError` if `label_texts`, the lines of `path` after their image paths, are a 0/1 or -1/1 matrix."""
    rows = [re.split(r"[\s,;]+", text) for text in label_texts if re.fullmatch(r"(?:-?[01](?:[\s,;]+|$))+", text)]
    column_counts = set(map(len, rows))
    header_line_count = len(label_texts) - len(rows)
    if len(column_counts) == 1 and header_line_count <= 1 < len(rows) and (count := column_counts.pop()) > 1:
        raise DataError(
            f"{path}: each image is followed by {count} columns of 1 and 0 or -1, which are indicators, not class "
            "names. Save it as a CSV file whose header is path, then the name of each class, and optionally split."
        )


def _parse_labels(text: str, location: str, separator: str) -> list[str]:
    """Return the class names in `text`, the line at `location` after its image path.

    `separator` is the value of `data.label_separator`.
    """
    if not text:
        raise DataError(f"{location}: the image has no label, though others in the list have.")
    if box_match := re.fullmatch(rf"([^\s,]+){BOX_PATTERN}", text):  # a label and a box, as in Tiny ImageNet
        return [box_match[1]]
    if separator != "auto":
        return [label.strip('"') for label in split_labels(text, separator)]
    if delimiter := re.search(r"[,;|]", text) or re.search(r"\s", text):
        suggested_separator = "space" if delimiter[0].isspace() else delimiter[0]
        raise DataError(
            f"{location}: '{text}' is more than one word. If each is a class: "
            f"{format_setting('label_separator', suggested_separator)}. If they are one name: "
            "--set data.label_separator=none. Otherwise save the list as a table with a header."
        )
    return [text.strip('"')]


def _replace_class_indices(file_index: FileIndex, row_set: RowSet) -> None:
    """If all labels of `row_set` are integers, replace them by the names of class directories or of a classes.txt."""
    indices = {name for name in row_set.get_class_names() if not SENTINEL.fullmatch(name)}
    if not indices or not all(map(str.isdecimal, indices)):
        return
    image_labels = [
        (row.image, label)
        for row in row_set.rows
        for label in row.labels or ()
        if row.image in file_index.images and label in indices
    ]
    class_names = {}
    if matches_directory_classes(file_index, image_labels):
        directory_classes = get_directory_classes(file_index)
        class_names = {label: directory_classes[get_directory(image)] for image, label in image_labels}
    for file in sorted(file_index.select_metadata_files(*CLASS_NAME_FILES).keys() - row_set.used_files):
        lines = [line for _, line in read_numbered_lines(file_index.metadata_files[file])]
        min_index = min(map(int, indices))
        max_index = max(map(int, indices))
        listed_names = {str(index): line for index, line in enumerate(lines, min(min_index, 1))}
        # If neither the first nor the last class occurs, the indices could be 0-based or 1-based.
        is_index_base_known = max_index < len(lines) if min_index == 0 else max_index == len(lines)
        if is_index_base_known and class_names in ({}, listed_names):
            class_names = listed_names
            row_set.used_files.add(file)
    for row in row_set.rows:
        if row.labels:
            row.labels = create_positive_labels(class_names.get(label, label) for label in row.labels)


def read_cub(file_index: FileIndex, data: DataSettings) -> RowSet:
    """Read the Caltech-UCSD Birds lists in `file_index`, each of which maps ids to one field. `data` is unused."""
    row_set = RowSet("numbered lists, as in CUB")
    for image_list, path in file_index.select_metadata_files("images.txt").items():
        prefix = image_list.removesuffix("images.txt")
        files = [prefix + name for name in ("image_class_labels.txt", "classes.txt", "train_test_split.txt")]
        if not file_index.metadata_files.keys() >= set(files):
            continue
        class_ids, class_names, training_flags = (_read_id_mapping(file_index.metadata_files[file]) for file in files)
        row_set.used_files.update(files)
        for image_id, reference in _read_id_mapping(path).items():
            location = f"{path}, image {image_id}"
            if class_ids.get(image_id) not in class_names or training_flags.get(image_id) not in ("0", "1"):
                raise DataError(f"{location}: it has no class in {files[0]}, or no 0 or 1 in {files[2]}.")
            split = "train" if training_flags[image_id] == "1" else "test"
            row_set.add_row(file_index, image_list, reference, [class_names[class_ids[image_id]]], split, location)
    return row_set


def _read_id_mapping(path: Path) -> dict[str, str]:
    """Map the first field of each line of `path` to the remainder of the line."""
    return {line.split()[0]: line.split(maxsplit=1)[-1] for _, line in read_numbered_lines(path)}
