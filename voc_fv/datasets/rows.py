"""The rows that every label reader returns, and the `Layout` that is built from them."""

import posixpath
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from voc_fv.datasets.file_index import FileIndex
from voc_fv.datasets.filesystem import normalize_unicode
from voc_fv.datasets.path_names import find_split_in_name, get_directory, strip_extension
from voc_fv.datasets.types import PRESENT, DataSettings, Example, Layout
from voc_fv.errors import format_name_list


@dataclass
class Row(Example):
    """One entry of a label file. An image may have several rows."""

    image: str = ""  # the image's relative path
    split: str = ""  # empty if the label file does not specify it
    label_file: str = ""  # the relative path of the file that lists the image


@dataclass
class RowSet:
    """The result of one reader: its rows, the files that it read, and its diagnostics."""

    description: str
    rows: list[Row] = field(default_factory=list)
    used_files: set[str] = field(default_factory=set)  # the relative paths of the label files that were read
    declared_classes: dict[str, str] = field(default_factory=dict)  # class name -> path of the file that declares it
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    has_split_column: bool = False
    group_column: str = ""  # the heading of the column that `Row.group` was read from

    def add_row(
        self,
        file_index: FileIndex,
        label_file: str,
        reference: str,
        labels: Iterable[str] | None,
        split: str,
        location: str,
    ) -> Row:
        """Append and return a row for an image that a label file lists. A missing image is reported by the file scan.

        Args:
            file_index: Resolves `reference`.
            label_file: The relative path of the label file.
            reference: The image path as written in `label_file`.
            labels: The names of the classes that are present, or None if the image is unlabeled.
            split: The image's split, or "" if unknown.
            location: The file and line of the entry, for messages.
        """
        matches = file_index.find_images(reference, label_file, split)
        expected_path = posixpath.join(get_directory(label_file), reference.replace("\\", "/"))
        expected_id = normalize_unicode(expected_path)
        image, path = next(iter(matches.items()), (expected_id, file_index.root / expected_path))
        image_id = expected_id if posixpath.normpath(expected_id) == image else image
        row_labels = None if labels is None else create_positive_labels(labels)
        row = Row(image_id, path, row_labels, location, image=image, split=split, label_file=label_file)
        if len(matches) > 1:
            row.error = f"{location}: '{reference}' may be {' or '.join(list(matches)[:2])}. Specify its full path."
        self.rows.append(row)
        self.used_files.add(label_file)
        return row

    def add_sidecar_row(self, file_index: FileIndex, image: str, sidecar: str | None) -> Row:
        """Append and return an unlabeled row for `image`, and mark its label file `sidecar`, if any, as used."""
        path = file_index.images[image]
        location = str(file_index.metadata_files[sidecar] if sidecar else path)
        row = Row(image, path, None, location, image=image)
        self.rows.append(row)
        if sidecar:
            self.used_files.add(sidecar)
        return row

    def join_splits(self) -> None:
        """Give each labeled row without a split the splits of its image's unlabeled rows (from split files)."""
        splits_by_image: dict[str, dict[str, None]] = defaultdict(dict)  # the values are ordered sets
        for row in self.rows:
            if row.labels is None and row.split:
                splits_by_image[row.image][row.split] = None
        default_split = "train" if set().union(*splits_by_image.values()) == {"test"} else ""
        for row in [row for row in self.rows if row.labels is not None and not row.split]:
            row.split, *other_splits = splits_by_image.get(row.image, [default_split])
            self.rows += [replace(row, split=split) for split in other_splits]

    def separate_folds(self) -> None:
        """Rename splits after their label files, if several files define one split and any of them share images.

        Such files are cross-validation folds or alternative subsets. Files with disjoint images remain one split.
        """
        for is_labeled in (True, False):
            rows = [row for row in self.rows if row.split and (row.labels is not None) == is_labeled]
            files_by_split = defaultdict(set)
            for row in rows:
                files_by_split[row.split].add(row.label_file)
            rows = [row for row in rows if len(files_by_split[row.split]) > 1]
            if len({(row.image, row.label_file) for row in rows}) == len({row.image for row in rows}):
                continue
            directory = posixpath.commonpath({get_directory(row.label_file) for row in rows})
            for row in rows:
                name = strip_extension(row.label_file.removeprefix(f"{directory}/")).replace("/", "_").lower()
                row.split = name if find_split_in_name(name) == row.split else f"{name}_{row.split}"

    def report_overlapping_splits(self) -> None:
        """Add a problem for each image that is in both train and val or test, as when folds have been merged."""
        first_occurrences: dict[str, tuple[str, str]] = {}
        for row in self.rows:
            if row.split in ("train", "val", "test"):
                split, location = first_occurrences.setdefault(row.image, (row.split, row.origin))
                if split != row.split and {split, row.split} != {"val", "test"}:
                    self.problems.append(f"{row.origin}: {row.id} is also in {location}. Keep one list for each split.")

    def get_class_names(self) -> set[str]:
        """Return the class names that occur in the labels of the rows."""
        return {name for row in self.rows for name in row.labels or ()}


def normalize_class_name(name: str) -> str:
    """Return `name` stripped, in Unicode NFC, and with no-break spaces replaced by spaces."""
    return normalize_unicode(name.replace("\N{NO-BREAK SPACE}", " ").strip())


def create_positive_labels(class_names: Iterable[str]) -> dict[str, int]:
    """Map each non-blank name in `class_names`, normalized, to `PRESENT`."""
    return {normalize_class_name(name): PRESENT for name in class_names if name.strip()}


class RowLayout(Layout):
    """The `Layout` of `row_set`, which was read from `root`. Rows with the same split and image are merged."""

    def __init__(self, root: Path, row_set: RowSet, data: DataSettings) -> None:
        super().__init__(root)
        self.description = row_set.description
        self.problems = row_set.problems
        self.warnings = row_set.warnings
        self.group_column = row_set.group_column
        self.rows_by_split: dict[str, dict[str, Row]] = {}  # split -> image -> row
        for row in row_set.rows:
            self._merge_row(row)
        if list(self.splits) == [""]:
            self.splits.clear()

        used_classes = row_set.get_class_names()
        self.declared_classes = {name: path for name, path in row_set.declared_classes.items() if name in used_classes}
        if unused_classes := [name for name in row_set.declared_classes if name not in used_classes]:
            self.warnings.append(
                f"{row_set.declared_classes[unused_classes[0]]}: classes with no positive image are omitted: "
                f"{format_name_list(unused_classes)}."
            )
        val_label_sets = {frozenset(row.labels or ()) for row in row_set.rows if row.split == "val"}
        can_test_on_val = data.test == "test" and {"train", "test"} <= self.splits.keys() and len(val_label_sets) > 1
        if can_test_on_val and not any(row.labels for row in self.list_examples("test")):
            self.warnings.append(
                f"{root}: the test split has no labels, so AP cannot be computed. To test on val: --set data.test=val"
            )

    def _merge_row(self, row: Row) -> None:
        """Add `row` to its split, or add its labels to the existing row of its image."""
        self.splits.setdefault(row.split, row.origin or str(row.path))
        existing = self.rows_by_split.setdefault(row.split, {}).setdefault(row.image, row)
        if existing is row or row.labels is None or existing.labels == row.labels:
            return
        if existing.label_file != row.label_file and existing.labels is not None:
            self.problems.append(f"{row.origin}: {row.id} has different labels in {existing.origin}. Remove one entry.")
        existing.labels = (existing.labels or {}) | row.labels

    def list_examples(self, split: str | None) -> list[Example]:
        """Return one example for each image of `split`, or of all splits for None. All-empty labels become None."""
        selected_splits = [self.rows_by_split[self.get_split_key(split)]] if split else self.rows_by_split.values()
        examples_by_image: dict[str, Example] = {}  # an image may be in several splits, as in cross-validation folds
        for rows_by_image in selected_splits:
            for image, row in rows_by_image.items():
                if image not in examples_by_image or examples_by_image[image].labels is None:
                    examples_by_image[image] = row
        examples = list(examples_by_image.values())
        if not any(example.labels for example in examples):
            for example in examples:
                example.labels = None
        return examples
