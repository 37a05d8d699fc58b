"""Applies the rules for masks and reserved labels to the rows of any reader."""

from collections import defaultdict
from pathlib import Path

from voc_fv.datasets.file_index import FileIndex
from voc_fv.datasets.masks import find_masks, format_mask_warning, get_relative_name, group_by_image, list_nearby_files
from voc_fv.datasets.path_names import find_split_in_name
from voc_fv.datasets.reserved_labels import (
    clear_placeholder_labels,
    find_reserved_names,
    format_reserved_warning,
    remove_reserved_labels,
)
from voc_fv.datasets.rows import Row, RowSet
from voc_fv.datasets.types import DataSettings, normalize_split_name
from voc_fv.errors import DataError


def attach_masks(file_index: FileIndex, row_set: RowSet) -> None:
    """Give each row of `row_set` its masks in `file_index`, and remove the mask rows unless all rows are masks."""
    if file_index.is_single_file:
        files = list_nearby_files(file_index.root, (row.path for row in row_set.rows))
        masks = find_masks(files)
        names = [get_relative_name(file_index.root, row.path) for row in row_set.rows]
    else:
        files, masks = file_index.files, file_index.masks
        names = [row.image for row in row_set.rows]
    if not masks:
        return
    if all(name in masks for name in names):
        row_set.warnings.append(
            f"{file_index.input_path}: the labels name only segmentation masks, which are used as images."
        )
        return
    mask_paths = group_by_image(masks, files)
    for row, name in zip(row_set.rows, names, strict=True):
        row.masks = mask_paths.get(name, ())
    row_set.rows = [row for row, name in zip(row_set.rows, names, strict=True) if name not in masks]
    row_set.warnings.append(format_mask_warning(file_index.root, masks))


def filter_reserved_labels(root: Path, row_set: RowSet, data: DataSettings) -> None:
    """Remove reserved labels from `row_set`, and placeholders from the split that `data` tests on."""
    by_split: dict[str, list[Row]] = defaultdict(list)
    for row in row_set.rows:
        by_split[row.split].append(row)
    test_names = (data.test.lower(), normalize_split_name(data.test), "val" if data.test == "test" else None)
    test_split = next((name for name in test_names if name in by_split), None) if len(by_split) > 1 else None
    if list(by_split) == [""] and root.is_file() and find_split_in_name(root.name) == "test":
        row_set.warnings += clear_placeholder_labels(root, "test", row_set.rows)
    names = row_set.get_class_names()
    for name in find_reserved_names(row_set.declared_classes, data) - names:
        del row_set.declared_classes[name]
    if reserved := find_reserved_names(names, data):
        image_count = len({row.image for row in row_set.rows})
        for split, rows in by_split.items():
            by_split[split] = remove_reserved_labels(rows, reserved, is_test=split in ("test", test_split))
        row_set.rows = [row for rows in by_split.values() for row in rows]
        row_set.declared_classes = {
            name: origin for name, origin in row_set.declared_classes.items() if name not in reserved
        }
        dropped_count = image_count - len({row.image for row in row_set.rows})
        warning = format_reserved_warning(root, names, reserved, dropped_count)
        if reserved == names:
            raise DataError(f"{root}: no image has a class.\n{warning}")
        row_set.warnings.append(warning)
    if test_split:
        for split in by_split.keys() & {"test", test_split}:
            row_set.warnings += clear_placeholder_labels(root, split, by_split[split])
