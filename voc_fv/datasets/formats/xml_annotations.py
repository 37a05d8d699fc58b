"""Readers for XML annotations: Pascal VOC (a file for each image; also labelImg, Roboflow) and CVAT (one file)."""

import re
from collections import defaultdict
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

from voc_fv.datasets.boxes import Box, create_bounding_box, resolve_reference_size
from voc_fv.datasets.file_index import FileIndex
from voc_fv.datasets.filesystem import create_encoding_error, read_text, read_text_prefix
from voc_fv.datasets.path_names import (
    find_split_in_name,
    get_directory,
    get_file_name,
    map_directories_to_splits,
    map_names_to_splits,
    strip_extension,
)
from voc_fv.datasets.rows import Row, RowSet, normalize_class_name
from voc_fv.datasets.setting_hints import format_setting
from voc_fv.datasets.types import DIFFICULT, PRESENT, DataSettings, Example
from voc_fv.errors import DataError, format_name_list

LABELS_BY_DIFFICULT_FLAG = {
    **dict.fromkeys(("", "0", "false", "no", "unspecified"), PRESENT),
    **dict.fromkeys(("1", "true"), DIFFICULT),
}


def _parse_xml(path: Path) -> ElementTree.Element:
    """Return the root element of the XML file `path`. Raises `DataError` if it cannot be parsed."""
    try:
        return ElementTree.parse(path).getroot()
    except (ValueError, LookupError):  # the parser does not support the encoding that the file declares
        raise DataError(
            f'{create_encoding_error(path)} Its XML declaration must then have encoding="UTF-8", or none.'
        ) from None
    except (ElementTree.ParseError, OSError) as error:
        read_text(path)  # raises a more specific error if the file is unreadable or not UTF-8
        raise DataError(f"{path}: broken XML: {error}.") from None


def read_voc_labels(path: Path) -> dict[str, int]:
    """Map each class in the VOC annotation `path` to `PRESENT`, or to `DIFFICULT` if all its objects are difficult.

    Parts and attributes do not count as objects.
    """
    root = _parse_xml(path)
    if root.tag != "annotation":
        raise DataError(f"{path}: not a VOC annotation: its root is <{root.tag}>, not <annotation>.")
    labels: dict[str, int] = {}
    for element in root.iterfind(".//{*}object"):
        class_name = normalize_class_name(element.findtext("{*}name", ""))
        if not class_name:
            raise DataError(f"{path}: an <object> has no <name>.")
        difficult_flag = element.findtext("{*}difficult", "").strip()
        if difficult_flag.lower() not in LABELS_BY_DIFFICULT_FLAG:
            raise DataError(f"{path}: <difficult> is '{difficult_flag}'. It must be 0 or 1.")
        labels[class_name] = max(labels.get(class_name, DIFFICULT), LABELS_BY_DIFFICULT_FLAG[difficult_flag.lower()])
    return labels


def read_voc_boxes(path: Path, height: int, width: int) -> list[Box]:
    """Return the boxes of the non-difficult objects in the VOC annotation `path`, for a `height` x `width` image.

    VOC's pixel coordinates are 1-based. The offset is ignored, since it is too small to affect a window.
    """
    root = _parse_xml(path)
    declared_size = root.findtext("{*}size/{*}height"), root.findtext("{*}size/{*}width")
    reference_size = resolve_reference_size(declared_size, height, width, str(path))
    boxes = []
    for element in root.iterfind(".//{*}object"):
        box = element.find("{*}bndbox")
        difficult_flag = element.findtext("{*}difficult", "").strip().lower()
        if box is not None and LABELS_BY_DIFFICULT_FLAG.get(difficult_flag) != DIFFICULT:
            xs = [box.findtext("{*}xmin"), box.findtext("{*}xmax")]
            ys = [box.findtext("{*}ymin"), box.findtext("{*}ymax")]
            class_name = normalize_class_name(element.findtext("{*}name", ""))
            boxes += create_bounding_box(class_name, xs, ys, reference_size, str(path))
    return boxes


def apply_voc_annotation(example: Example, annotation_path: Path | None) -> None:
    """Set the labels and box reader of `example` from `annotation_path`, or its error if that is None or invalid."""
    try:
        if not annotation_path:
            raise DataError(
                f"{example.path}: the image has no XML file. If it has no class, add one that contains <annotation/>."
            )
        example.labels = read_voc_labels(annotation_path)
        example.origin = str(annotation_path)
        example.boxes = partial(read_voc_boxes, annotation_path)
    except DataError as error:
        example.error = example.error or str(error)


def _is_voc_annotation(path: Path) -> bool:
    return bool(re.search(r"<annotation\b", read_text_prefix(path)))


def read_voc(file_index: FileIndex, data: DataSettings) -> RowSet:
    """Read the VOC XML sidecars in `file_index`. The result has no rows if there are none; `data` is unused."""
    row_set = RowSet("images with VOC annotations")
    sidecars = file_index.find_sidecars(".xml")
    if not any(_is_voc_annotation(file_index.metadata_files[file]) for file in sidecars.values()):
        return row_set
    splits = map_directories_to_splits(file_index.images, set())
    annotated_splits = {splits.get(get_directory(image)) for image in sidecars}
    for image in file_index.images:
        if splits.get(get_directory(image)) in annotated_splits:  # a split without any XML file is unlabeled
            sidecar = sidecars.get(image)
            row = row_set.add_sidecar_row(file_index, image, sidecar)
            apply_voc_annotation(row, file_index.metadata_files[sidecar] if sidecar else None)
    for file, path in file_index.select_metadata_files(".xml").items():
        if file not in row_set.used_files and _is_voc_annotation(path):
            error = f"{path}: the image of this annotation is missing."
            split = splits.get(get_directory(file), file_index.get_directory_split(file) or "train") if splits else ""
            row_set.rows.append(Row(strip_extension(file), path, None, "", error, image=file, split=split))
            row_set.used_files.add(file)
    return row_set


def read_cvat(file_index: FileIndex, data: DataSettings) -> RowSet:
    """Read the "CVAT for images" exports in `file_index`. The labels of an <image> are those of its tags and shapes.

    With `data.label_column`, the values of the attribute of that name are the classes instead.
    """
    row_set = RowSet("CVAT annotations")
    attribute_values: dict[str, set[str]] = defaultdict(set)
    for file, path in file_index.select_metadata_files(".xml").items():
        if "<annotations" not in read_text_prefix(path, 1000):
            continue
        root = _parse_xml(path)
        if root.find("track") is not None:
            raise DataError(f"{path}: CVAT tracks are not supported. Export the task as 'CVAT for images'.")
        images = root.findall("image")
        splits = map_names_to_splits({image.get("subset", "") for image in images} - {"default"})
        for image in images:
            reference = image.get("name", "")
            subset = image.get("subset", "")
            if subset and file_index.find_images(f"images/{subset}/{reference}", file):
                reference = f"images/{subset}/{reference}"
            attributes = [(element.get("name", ""), element.text or "") for element in image.iterfind("*/attribute")]
            for name, value in attributes:
                attribute_values[name].add(value)
            if data.label_column:
                labels = [value for name, value in attributes if name == data.label_column]
            else:
                labels = [shape.get("label", "") for shape in image]
            split = splits.get(subset) or find_split_in_name(get_file_name(file))
            row_set.add_row(file_index, file, reference, labels, split, f"{path}, image {reference}")
    if row_set.rows:
        first_path = file_index.metadata_files[row_set.rows[0].label_file]
        _report_attributes(row_set, first_path, attribute_values, data.label_column)
    return row_set


def _report_attributes(row_set: RowSet, path: Path, attribute_values: dict[str, set[str]], label_column: str) -> None:
    """Warn in `row_set` of attributes in the CVAT file `path` that have several values, unless `label_column` is set.

    It is a problem instead if all rows have equal labels. Raises `DataError` if `label_column` names no attribute.
    """
    if label_column and label_column not in attribute_values:
        names = format_name_list(attribute_values, 12) or "none"
        raise DataError(f"data.label_column: {path} has no attribute '{label_column}'. Its attributes: {names}.")
    varying_attributes = [name for name, values in attribute_values.items() if len(values) > 1]
    if label_column or not varying_attributes:
        return
    message = (
        f"{path}: the values of the attribute {format_name_list(varying_attributes, 12)} are not read as classes. "
        f"To read them instead of the labels: {format_setting('label_column', varying_attributes[0])}"
    )
    if len({frozenset(row.labels or ()) for row in row_set.rows}) == 1:
        row_set.problems.append(message)
    else:
        row_set.warnings.append(message)
