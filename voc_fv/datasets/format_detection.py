"""Detects the format of a data set, and combines its labels and splits into a `Layout`.

Files that the detected format does not use are reported by `report_unused_files`.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from voc_fv.datasets.file_index import FileIndex
from voc_fv.datasets.formats.coco import read_coco
from voc_fv.datasets.formats.devkit import DevkitLayout, find_devkit
from voc_fv.datasets.formats.directories import DIRECTORY_LAYOUT_HINT, get_directory_classes, read_class_directories
from voc_fv.datasets.formats.label_studio import read_label_studio
from voc_fv.datasets.formats.labelme import read_labelme
from voc_fv.datasets.formats.table_files import read_tables
from voc_fv.datasets.formats.text_lists import read_cub, read_lists
from voc_fv.datasets.formats.xml_annotations import read_cvat, read_voc
from voc_fv.datasets.formats.yolo import find_external_root, read_yolo
from voc_fv.datasets.group_column import assign_groups, reject_unread_group_column
from voc_fv.datasets.path_names import (
    ARCHIVE_SUFFIXES,
    IMAGE_DIRECTORIES,
    find_split_depth,
    find_split_in_name,
    get_directory,
    map_directories_to_splits,
)
from voc_fv.datasets.row_filters import attach_masks, filter_reserved_labels
from voc_fv.datasets.rows import Row, RowLayout, RowSet
from voc_fv.datasets.types import SPLIT_ALIASES, DataSettings, Layout
from voc_fv.datasets.unused_files import create_no_labels_error, report_unused_files
from voc_fv.errors import DataError, format_name_list
from voc_fv.sources import Source

# The keys are values of `data.layout`. If two readers label equally many images, the earlier one is used.
READERS: dict[str, Callable[[FileIndex, DataSettings], RowSet]] = {
    "voc": read_voc,
    "cvat": read_cvat,
    "coco": read_coco,
    "label-studio": read_label_studio,
    "labelme": read_labelme,
    "yolo": read_yolo,
    "cub": read_cub,
    "table": read_tables,
    "lists": read_lists,
}


def detect_layout(root: Path, data: DataSettings, source: Source) -> Layout:
    """Detect the format of the data set at `root`, and read its labels and splits.

    Args:
        root: A directory, a label file or a YOLO config file.
        data: The `data` settings. A `data.layout` other than "auto" selects the format.
        source: Determines which files are input items.

    Raises:
        DataError: If `root` does not exist, has no labels, or has invalid or ambiguous label files.
    """
    if not root.exists():
        raise DataError(
            f"{root}: no such file or directory. Specify the data set with --data, "
            "or download Pascal VOC with: vocfv download voc2007 data"
        )
    if _is_yolo_config(root):
        data = data.model_copy(update={"layout": "yolo"})
        if external_root := find_external_root(root):
            file_index = FileIndex(external_root, source)
            file_index.files["data.yaml"] = root
            return _read_layout(file_index, data)
        return detect_layout(root.parent, data, source)
    if root.is_dir() and data.layout in ("auto", "voc") and (devkit_root := find_devkit(root)):
        devkit = DevkitLayout(devkit_root, source, data)
        if devkit.has_labels():
            reject_unread_group_column(str(root), data)
            devkit.report_unused_files(root)
            return devkit
    file_index = FileIndex(root, source)
    if wrapper_directory := _find_wrapper_directory(file_index):
        return detect_layout(wrapper_directory, data, source)
    return _read_layout(file_index, data)


def _read_layout(file_index: FileIndex, data: DataSettings) -> Layout:
    """Build the layout of `file_index` from its label files, or else from its class directories."""
    file_labels, split_lists = _run_readers(file_index, data)
    if file_labels:
        row_set = file_labels
        has_labels = bool(row_set.get_class_names()) or any(row.error for row in row_set.rows)
    else:
        row_set = read_class_directories(file_index, data, _select_listed_images(file_index, split_lists))
        has_labels = any(name.lower() not in IMAGE_DIRECTORIES for name in row_set.get_class_names())
    if not has_labels:
        raise create_no_labels_error(file_index, data)
    if split_lists:
        _apply_split_lists(row_set, split_lists)
    if file_labels:
        _apply_directory_splits(file_index, row_set, data)
    attach_masks(file_index, row_set)
    assign_groups(file_index, row_set, data)
    if not file_index.is_single_file:
        report_unused_files(file_index, row_set, data, uses_directory_labels=file_labels is None)
    filter_reserved_labels(file_index.input_path, row_set, data)
    return RowLayout(file_index.input_path, row_set, data)


def _is_yolo_config(path: Path) -> bool:
    """Return whether `path` is data.yaml or its directory's only YAML file. YOLO's tools take it as the data set."""
    is_yaml = path.suffix in (".yaml", ".yml") and path.is_file()
    return is_yaml and (path.name == "data.yaml" or list(path.parent.glob("*.y*ml")) == [path])


def _find_wrapper_directory(file_index: FileIndex) -> Path | None:
    """Return the single top-level directory that contains the whole data set, as in an unpacked archive, or None."""
    if file_index.is_single_file or not file_index.images or any(image.count("/") < 2 for image in file_index.images):
        return None
    archives = file_index.select_metadata_files(*ARCHIVE_SUFFIXES)
    files = (*file_index.images, *file_index.masks, *file_index.metadata_files)
    top_level_names = {file.partition("/")[0] for file in files if file not in archives}
    if len(top_level_names) > 1:
        return None
    if find_split_in_name(top_level_names.pop()) and not _has_second_level_splits(file_index):
        return None
    first_image_path = next(iter(file_index.images.values()))
    return file_index.root / first_image_path.relative_to(file_index.root).parts[0]


def _has_second_level_splits(file_index: FileIndex) -> bool:
    """Return whether the second components of the image directories name at least two splits."""
    directories = set(map(get_directory, file_index.images))
    return len({find_split_in_name(directory.split("/")[1]) for directory in directories} - {""}) > 1


def _run_readers(file_index: FileIndex, data: DataSettings) -> tuple[RowSet | None, RowSet | None]:
    """Run the `READERS` that `data.layout` allows on `file_index`.

    Returns:
        The result that labels the most images, and a result that supplies only splits. Either may be None.

    Raises:
        DataError: The first error of a reader, unless another reader labels every image.
    """
    is_single_file = file_index.is_single_file
    best_result = None
    best_count = 0
    split_lists = None
    errors = []
    results_with_splits = []  # those with both labels and splits
    for layout_name, reader in READERS.items():
        is_complete = best_result is not None and (is_single_file or best_count == len(file_index.images))
        can_supply_labels = data.layout in ("auto", layout_name) and not is_complete
        can_supply_splits = layout_name in ("table", "lists") and not is_single_file
        if not can_supply_labels and not can_supply_splits:
            continue
        try:
            result = reader(file_index, data)
        except DataError as error:
            if can_supply_labels:
                errors.append(error)
            continue
        labeled_images = {
            row.image for row in result.rows if row.labels is not None or (row.error and layout_name == "voc")
        }
        if split_lists is None and not labeled_images and any(row.split for row in result.rows):
            split_lists = result
        if labeled_images and len({row.split for row in result.rows} - {""}) > 1:
            results_with_splits.append(result)
        if can_supply_labels and labeled_images and not _has_only_incidental_labels(file_index, result, data):
            labeled_count = len(labeled_images if is_single_file else labeled_images & file_index.images.keys())
            if best_result is None or labeled_count > best_count:
                best_result = result
                best_count = labeled_count

    if errors and (best_result is None or (not is_single_file and best_count < len(file_index.images))):
        if not is_single_file and get_directory_classes(file_index) and "=folders" not in str(errors[0]):
            raise DataError(f"{errors[0]}\n{DIRECTORY_LAYOUT_HINT}")
        raise errors[0]
    if best_result is None and (data.layout not in ("auto", "folders") or is_single_file):
        raise create_no_labels_error(file_index, data)
    if results_with_splits and not split_lists and not (best_result and any(row.split for row in best_result.rows)):
        split_lists = results_with_splits[0]
        split_lists.warnings = [
            f"{file_index.root}: only the splits are read from {format_name_list(sorted(split_lists.used_files))}, "
            "not the labels."
        ]
    if split_lists and not {"train", "trainval"} & {row.split for row in split_lists.rows}:
        _add_unlisted_training_images(file_index, split_lists, best_result)
    return best_result, split_lists


def _add_unlisted_training_images(file_index: FileIndex, split_lists: RowSet, file_labels: RowSet | None) -> None:
    """If `split_lists` has only val and test rows, add the other images (of `file_labels`, if given) as train."""
    listed_images = {row.image for row in split_lists.rows}
    images = dict.fromkeys(row.image for row in file_labels.rows) if file_labels else file_index.images
    unlisted_images = [image for image in images if image in file_index.images and image not in listed_images]
    if unlisted_images and {row.split for row in split_lists.rows} <= {"val", "test"}:
        split_lists.rows += [
            Row(image, file_index.images[image], None, image=image, split="train") for image in unlisted_images
        ]
        split_lists.warnings.append(
            f"{file_index.root}: no file lists the training images, so all unlisted images are used for training."
        )


def _has_only_incidental_labels(file_index: FileIndex, row_set: RowSet, data: DataSettings) -> bool:
    """Return whether format detection should prefer the class directories to `row_set`.

    It should if `row_set` labels one image of many, or has sidecars for some images that repeat their directory names.
    """
    if file_index.is_single_file or data.layout != "auto":
        return False
    labeled_rows = [row for row in row_set.rows if row.labels is not None]
    unlabeled_count = len(file_index.images) - len(labeled_rows)
    directory_classes = get_directory_classes(file_index)
    if len(row_set.used_files) == 1 and len(labeled_rows) <= 1 and unlabeled_count > 1 and directory_classes:
        return True
    has_partial_sidecars = 0 < len(labeled_rows) < len(row_set.rows) and not any(row.label_file for row in labeled_rows)
    return has_partial_sidecars and all(
        list(row.labels or ()) == [directory_classes.get(get_directory(row.image))] for row in labeled_rows
    )


def _select_listed_images(file_index: FileIndex, split_lists: RowSet | None) -> list[str]:
    """Return the images of `file_index` that are in `split_lists`, or all of them for None."""
    listed_images = {row.image for row in split_lists.rows} if split_lists else file_index.images
    return [image for image in file_index.images if image in listed_images]


def _apply_split_lists(row_set: RowSet, split_lists: RowSet) -> None:
    """Restrict `row_set` to the images of `split_lists` and assign their splits, unless its label files have splits."""
    if any(row.split for row in row_set.rows) and row_set.used_files:
        if {(row.image, row.split) for row in split_lists.rows} <= {(row.image, row.split) for row in row_set.rows}:
            row_set.used_files |= split_lists.used_files
        return
    rows_by_image = defaultdict(list)
    for row in row_set.rows:
        rows_by_image[row.image].append(row)
    row_set.rows = []
    for entry in split_lists.rows:
        for row in rows_by_image.get(entry.image, [entry]):
            row_set.rows.append(replace(row, split=entry.split, error=entry.error or row.error))
    row_set.used_files |= split_lists.used_files
    row_set.problems += split_lists.problems
    row_set.warnings += split_lists.warnings
    row_set.has_split_column = True
    row_set.description += ", with lists of the splits"


def _apply_directory_splits(file_index: FileIndex, row_set: RowSet, data: DataSettings) -> None:
    """Give each row of `row_set` that has no split the split of its directory.

    A split directory that no label file covers is added to `row_set`, labeled by its class directories, if any.
    """
    if row_set.has_split_column:
        return
    listed_images = {row.image for row in row_set.rows}
    images = listed_images if file_index.is_single_file else file_index.images
    splits = map_directories_to_splits(images, row_set.get_class_names())
    if file_index.is_single_file and "train" not in splits.values():
        return
    for row in row_set.rows:
        if splits and not row.split:
            row.split = splits.get(get_directory(row.image), file_index.get_directory_split(row.label_file))
    if not file_index.is_single_file:
        covered_splits = {row.split for row in row_set.rows} | {splits.get(get_directory(i)) for i in listed_images}
        missing_splits = (set(splits.values()) - covered_splits) & SPLIT_ALIASES.keys()
        missing_images = [image for image in file_index.images if splits.get(get_directory(image)) in missing_splits]
        split_depth = find_split_depth(splits, row_set.get_class_names())
        directory_labels = read_class_directories(file_index, data, missing_images, split_depth)
        for row in directory_labels.rows:
            row_set.rows.append(replace(row, split=splits[get_directory(row.image)]))
        if directory_labels.get_class_names():
            row_set.problems += directory_labels.problems
            row_set.warnings += directory_labels.warnings
    if {row.split for row in row_set.rows} in ({"val"}, {"test"}):  # a single held-out split is the whole data set
        for row in row_set.rows:
            row.split = ""
