"""Detects the path, label, split and group columns of a table of images, and converts the table to rows."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

from voc_fv.datasets.file_index import FileIndex, GroupColumn
from voc_fv.datasets.formats.cells import MISSING_VALUE, normalize_number
from voc_fv.datasets.formats.directories import get_directory_classes, matches_directory_classes
from voc_fv.datasets.formats.records import Records, normalize_heading
from voc_fv.datasets.group_column import AMBIGUOUS_HEADING, ID_HEADING, NAME_HEADING
from voc_fv.datasets.masks import MASK_WORD
from voc_fv.datasets.path_names import find_split_in_name, get_file_name, map_names_to_splits, parse_split_name
from voc_fv.datasets.rows import RowSet, create_positive_labels, normalize_class_name
from voc_fv.datasets.setting_hints import format_setting
from voc_fv.datasets.types import DIFFICULT, PRESENT, DataSettings
from voc_fv.errors import DataError, format_name_list, format_suggestion

BOOLEAN_SPLIT_COLUMNS = {  # normalized heading -> (split if false, split if true)
    **dict.fromkeys(("isvalid", "isval", "isvalidation"), ("train", "val")),
    **dict.fromkeys(("istrain", "istraining", "istrainingimage"), ("test", "train")),
    "istest": ("train", "test"),
}
HEADINGS_BY_ROLE = {  # space-separated normalized headings, in order of precedence
    "path": "path filepath imagepath file filename imagename image filepaths filenames imagefile imgpath fname",
    "label": "label labels class classes classname category tags tag categories labelname choice classid annotations "
    "objects target",
    "split": f"split set subset dataset partition {' '.join(BOOLEAN_SPLIT_COLUMNS)}",
    "presence": "confidence present ispresent",  # 0 negates the row's label, as in Open Images
}
POSSIBLE_SPLIT_HEADING = re.compile(r".*split.*|k?fold|partition|usage|train(ing)?|test|val")
TRUE_VALUES = ("1", "true", "yes")
FALSE_VALUES = ("0", "false", "no", "")
CLASS_COLUMNS_EXAMPLE = "--set 'data.class_columns=[A, B]'"
SAMPLE_ROW_COUNT = 20


class Table:
    """A parsed table, with the role of each column.

    Args:
        file_index: The data set's files.
        label_file: The table's relative path.
        records: The table's headings and rows.
        data: The `data` settings, whose column settings override detection.
        all_headings: The normalized headings of all tables in `file_index`. A column setting must match one of them.

    Attributes:
        path_index: The index of the column of image paths, or None if the table does not list images.
        split_index: The index of the column of splits, or None.
        label_indices: The index of the label column, or one index for each class if `is_one_hot`. May be empty.
        group_indices: The indices of the columns that may identify groups.
        implied_split: The split that the table's file name or directory denotes, or "".
        ambiguity_message: Set if several columns could be the label column.
    """

    def __init__(
        self, file_index: FileIndex, label_file: str, records: Records, data: DataSettings, all_headings: set[str]
    ) -> None:
        self.file_index = file_index
        self.label_file = label_file
        self.records = records
        self.data = data
        self.all_headings = all_headings
        self.path = file_index.metadata_files[label_file]
        self.normalized_headings = list(map(normalize_heading, records.headings))
        self.label_indices: list[int] = []
        self.is_one_hot = False
        self.ambiguity_message = ""
        self.implied_split = find_split_in_name(get_file_name(label_file))
        if not self.implied_split and not file_index.is_single_file:
            self.implied_split = file_index.get_directory_split(label_file)
        self.path_index = self._find_path_column()
        self.split_index = self._find_split_column() if self.path_index is not None else None
        self.group_indices = self._find_group_indices()
        if self.path_index is not None:
            self._select_label_columns(self.path_index)

    def _find_columns_by_role(self, role: str) -> list[int]:
        """Return the indices of the columns with a heading in `HEADINGS_BY_ROLE[role]`, in order of precedence."""
        return [
            index
            for known_heading in HEADINGS_BY_ROLE[role].split()
            for index, heading in enumerate(self.normalized_headings)
            if heading == known_heading
        ]

    def _get_configured_column(self, setting: str, heading: str) -> int:
        """Return the index of the column `heading`, the value of `data.<setting>`. Raises `DataError` if absent."""
        if heading in self.records.headings:
            return self.records.headings.index(heading)
        if normalize_heading(heading) in self.normalized_headings:
            return self.normalized_headings.index(normalize_heading(heading))
        hint = format_suggestion(heading, self.records.headings)
        raise DataError(f"data.{setting}: {self.path} has no column '{heading}'.{hint} {self._describe_headings()}.")

    def _is_only_in_other_tables(self, heading: str) -> bool:
        """Return whether another table of the data set has the column `heading`, and this one does not."""
        normalized_heading = normalize_heading(heading)
        return normalized_heading in self.all_headings and normalized_heading not in self.normalized_headings

    def _describe_headings(self) -> str:
        """Return a sentence that lists the headings, without a final period."""
        headings = format_name_list(self.records.headings, 12)
        if self.records.is_whitespace_delimited:
            return f"It has {len(self.records.headings)} whitespace-delimited columns: {headings}"
        return f"Its headings are {headings}"

    def _find_path_column(self) -> int | None:
        """Return the index of `data.path_column`, or else of the column that names the most images, or None.

        Columns with a known path heading take precedence.
        """
        if self.data.path_column and not self._is_only_in_other_tables(self.data.path_column):
            return self._get_configured_column("path_column", self.data.path_column)
        rows = list(self.records.rows.values())
        sample = rows[:: max(len(rows) // SAMPLE_ROW_COUNT, 1)]

        def count_images(index: int) -> int:
            matches = (self.file_index.find_images(cells[index], self.label_file) for cells in sample if cells[index])
            return len({next(iter(images)) for images in matches if images})

        if path_indices := self._find_columns_by_role("path"):
            return max(path_indices, key=count_images) if len(path_indices) > 1 else path_indices[0]
        label_indices = self._find_columns_by_role("label")
        image_counts = {
            index: count_images(index)
            for index, heading in enumerate(self.records.headings)
            if index not in label_indices and not MASK_WORD.search(heading.lower())
        }
        priorities = {}
        for index, image_count in image_counts.items():
            if 2 * image_count > len({cells[index] for cells in sample}):
                has_extension = self.file_index.source.supports_filename(sample[0][index])
                # The row index, which pandas writes without a heading, may match the images 0.jpg, 1.jpg.
                has_heading = bool(self.normalized_headings[index])
                priorities[index] = has_extension, has_heading, image_count
        return max(priorities, key=lambda index: priorities[index], default=None)

    def _find_split_column(self) -> int | None:
        """Return the index of `data.split_column`, or else of a column whose heading or values denote splits."""
        if self.data.split_column:
            if self._is_only_in_other_tables(self.data.split_column):
                return None
            return self._get_configured_column("split_column", self.data.split_column)
        column_count = len(self.normalized_headings)
        for index in [*self._find_columns_by_role("split"), *range(column_count)]:
            heading = self.normalized_headings[index]
            if heading in BOOLEAN_SPLIT_COLUMNS:
                return index
            if heading in ("split", "set", "subset") and (not self._is_boolean_column(index) or column_count == 3):
                return index
            values = set(self.records.get_column(index)) - {""}
            is_unassigned = index != self.path_index and index not in self._find_columns_by_role("label")
            if is_unassigned and 1 < len(values) < 5 and all(map(find_split_in_name, values)):
                return index
        return None

    def _find_group_indices(self) -> list[int]:
        """Return the index of the column `data.group_column`, or else of those whose headings name a group."""
        label_headings = set(map(normalize_heading, (self.data.label_column, *self.data.class_columns)))
        group_heading = normalize_heading(self.data.group_column)
        if group_heading and group_heading in self.normalized_headings:
            return [self._get_configured_column("group_column", self.data.group_column)]
        return [
            index
            for index, heading in enumerate(self.normalized_headings)
            if index not in (self.path_index, self.split_index) and heading not in label_headings
            if ID_HEADING.fullmatch(heading) or (NAME_HEADING.fullmatch(heading) and not self._is_boolean_column(index))
        ]

    def get_group_columns(self) -> list[GroupColumn]:
        """Return the candidates for the data set's group column."""
        assert self.path_index is not None
        if self.data.group_column:
            group_heading = normalize_heading(self.data.group_column)
            indices = [index for index in self.group_indices if self.normalized_headings[index] == group_heading]
        else:
            indices = self.group_indices + [
                index
                for index, heading in enumerate(self.normalized_headings)
                if AMBIGUOUS_HEADING.fullmatch(heading)
                and index not in (self.path_index, self.split_index, *self.label_indices)
                and not self._is_boolean_column(index)
            ]
        if not indices:
            return []
        splits = self._read_splits(default_split=self.implied_split)
        references = self.records.get_column(self.path_index)
        return [
            GroupColumn(
                self.label_file,
                self.records.headings[index],
                list(zip(self.records.rows, references, splits, self.records.get_column(index), strict=True)),
            )
            for index in indices
        ]

    def _is_boolean_column(self, index: int) -> bool:
        """Return whether column `index` has only true and false values. Without any 0, -1 counts as false."""
        if self._find_non_flag_cells(index):
            return False
        return not {"0", "-1"} <= set(map(_normalize_flag, set(self.records.get_column(index))))

    def _find_non_flag_cells(self, index: int) -> list[str]:
        """Return the cells of column `index` that are not true, false or -1."""
        cells = self.records.get_column(index)
        flags = {cell: _normalize_flag(cell) for cell in set(cells)}
        return [cell for cell in cells if flags[cell] not in (*TRUE_VALUES, *FALSE_VALUES, "-1")]

    def _select_label_columns(self, path_index: int) -> None:
        """Set `label_indices` and `is_one_hot` from the settings, or else detect them.

        `path_index` is the index of the column of image paths.
        """
        if self.data.class_columns:
            setting, headings = "class_columns", self.data.class_columns
        elif self.data.label_column:
            setting, headings = "label_column", (self.data.label_column,)
        else:
            self._detect_label_columns(path_index)
            return
        if self.implied_split == "test" and set(map(normalize_heading, headings)).isdisjoint(self.normalized_headings):
            return
        if all(map(self._is_only_in_other_tables, headings)):
            self.file_index.skip_reasons[self.label_file] = f"it has no column of labels. {self._describe_headings()}"
            return
        self.is_one_hot = bool(self.data.class_columns)
        self.label_indices = [self._get_configured_column(setting, heading) for heading in headings]

    def _detect_label_columns(self, path_index: int) -> None:
        """Set `label_indices` and `is_one_hot` from the headings and values, or record why that is impossible.

        `path_index` is the index of the column of image paths.
        """
        row_count = len(self.records.rows)
        assigned_indices = (path_index, self.split_index, *self.group_indices)
        candidates = [
            index for index, heading in enumerate(self.records.headings) if heading and index not in assigned_indices
        ]
        distinct_counts = {index: len(set(self.records.get_column(index))) for index in candidates}
        non_flag_counts = {index: len(self._find_non_flag_cells(index)) for index in candidates}
        categorical_indices = [index for index in candidates if 1 < distinct_counts[index] < row_count]
        flag_indices = [index for index in candidates if non_flag_counts[index] == 0]
        known_label_indices = [index for index in self._find_columns_by_role("label") if index in candidates]

        if known_label_indices and not (len(flag_indices) > 2 and flag_indices == candidates):
            self.label_indices = known_label_indices[:1]
        elif len(flag_indices) > 1 and set(categorical_indices) <= set(flag_indices):
            self.label_indices = flag_indices
            self.is_one_hot = True
        elif len(candidates) > 1 and all(4 * count <= row_count for count in non_flag_counts.values()):
            self.label_indices = candidates  # reading then reports the line of an invalid cell
            self.is_one_hot = True
        elif all(self._matches_directory_classes(path_index, index) for index in categorical_indices):
            reason = f"it has no column of labels. {self._describe_headings()}"
            if self.group_indices:
                heading = self.records.headings[self.group_indices[0]]
                reason += (
                    f". The column '{heading}' identifies groups. If the classes are directories, set --data to their "
                    f"parent. If that column contains the labels: {format_setting('label_column', heading)}"
                )
            self.file_index.skip_reasons[self.label_file] = reason
        elif (
            len(candidates) == 1
            and not get_directory_classes(self.file_index)
            and 2 * distinct_counts[candidates[0]] <= row_count
        ):
            self.label_indices = categorical_indices
        else:
            flag_headings = [self.records.headings[index] for index in flag_indices]
            is_listable = 0 < len(flag_indices) <= 20
            setting = format_setting("class_columns", flag_headings) if is_listable else CLASS_COLUMNS_EXAMPLE
            self.ambiguity_message = (
                f"cannot determine which column contains the labels. {self._describe_headings()}. Specify it with "
                f"--set data.label_column=NAME, or specify columns of 0 and 1 with {setting}"
            )

    def copy_label_columns(self, other: "Table") -> bool:
        """Use the label columns of `other`, if this table has the same headings. Returns whether it now has labels."""
        headings = [other.normalized_headings[index] for index in other.label_indices]
        if set(headings) <= set(self.normalized_headings):
            self.label_indices = list(map(self.normalized_headings.index, headings))
            self.is_one_hot = other.is_one_hot
        return bool(self.label_indices)

    def get_image_references(self) -> set[str]:
        """Return the distinct cells of the path column."""
        assert self.path_index is not None
        return set(self.records.get_column(self.path_index))

    def _matches_directory_classes(self, path_index: int, index: int) -> bool:
        """Return whether column `index` maps one-to-one onto the class directories of column `path_index`."""
        image_labels = []
        for cells in self.records.rows.values():
            if images := self.file_index.find_images(cells[path_index], self.label_file):
                image_labels.append((next(iter(images)), cells[index]))
        return matches_directory_classes(self.file_index, image_labels)

    def append_rows(self, row_set: RowSet, default_split: str, labels_by_cell: dict[str, list[str]]) -> None:
        """Add the table's rows and diagnostics to `row_set`.

        Args:
            row_set: Modified in place.
            default_split: The split of every row, if the table has no split column.
            labels_by_cell: The class names of each cell of the label column: see `parse_label_cells`.
        """
        assert self.path_index is not None
        row_set.problems += self.records.problems
        row_set.has_split_column |= self.split_index is not None
        splits = self._read_splits(default_split)
        labels: Sequence[dict[str, int] | None]
        if self.is_one_hot:
            labels = self._read_one_hot_labels(row_set)
        elif self.label_indices:
            labels = self._read_label_column(row_set, labels_by_cell)
        else:
            labels = [None] * len(self.records.rows)
        if self.split_index is None and not self.implied_split:
            self._report_possible_split_columns(row_set)
        if self.label_indices and not any(labels):
            heading = self.records.headings[self.label_indices[0]]
            self.file_index.skip_reasons[self.label_file] = f"its column '{heading}' contains no label"
        for (location, cells), row_labels, split in zip(self.records.rows.items(), labels, splits, strict=True):
            if reference := cells[self.path_index]:
                row = row_set.add_row(self.file_index, self.label_file, reference, None, split, location)
                row.labels = row_labels
            else:
                row_set.problems.append(f"{location}: the row has no image path.")

    def _report_possible_split_columns(self, row_set: RowSet) -> None:
        """Warn in `row_set` of each unused, non-constant column whose heading suggests splits."""
        row_set.warnings += [
            f"{self.path}: the column '{heading}' is not used as the split column. If it is one, write train and test "
            f"in it, or {format_setting('split_column', heading)} and name its values in data.train and data.test."
            for index, heading in enumerate(self.records.headings)
            if POSSIBLE_SPLIT_HEADING.fullmatch(self.normalized_headings[index])
            and index not in self.label_indices
            and len(set(self.records.get_column(index))) > 1
        ]

    def _read_splits(self, default_split: str) -> list[str]:
        """Return the split of each row, which is `default_split` if the table has no split column."""
        if self.split_index is None:
            return [default_split] * len(self.records.rows)
        cells = self.records.get_column(self.split_index)
        heading = self.normalized_headings[self.split_index]
        if heading in BOOLEAN_SPLIT_COLUMNS and self._is_boolean_column(self.split_index):
            split_if_false, split_if_true = BOOLEAN_SPLIT_COLUMNS[heading]
            return [split_if_true if _normalize_flag(cell) in TRUE_VALUES else split_if_false for cell in cells]
        splits = {cell: parse_split_name(cell) or split for cell, split in map_names_to_splits(set(cells)).items()}
        return [splits[cell] for cell in cells]

    def _read_one_hot_labels(self, row_set: RowSet) -> list[dict[str, int]]:
        """Return the labels of each row from the class columns, and declare those classes in `row_set`."""
        class_names = {index: normalize_class_name(self.records.headings[index]) for index in self.label_indices}
        for index, name in class_names.items():
            locations = self.get_cell_locations(index)
            if invalid_cells := self._find_non_flag_cells(index):
                remedy = (
                    "remove that column from the list of class columns"
                    if self.data.class_columns
                    else f"specify the class columns with {CLASS_COLUMNS_EXAMPLE}"
                )
                raise DataError(
                    f"{locations[invalid_cells[0]]}: '{invalid_cells[0]}' in the column '{name}' is neither 0 nor 1. "
                    f"Correct it, or {remedy}."
                )
            if "" in locations and "0" in map(_normalize_flag, locations):
                row_set.warnings.append(f"{locations['']}: an empty cell in the column '{name}' counts as 0.")
        if get_file_name(self.label_file) == "_classes.csv":  # Roboflow adds a column for images without a class
            class_names = {index: name for index, name in class_names.items() if name != "Unlabeled"}
        row_set.declared_classes |= dict.fromkeys(class_names.values(), str(self.path))
        labels_by_flag = dict.fromkeys(TRUE_VALUES, PRESENT)
        if self._has_uncertain_cells(row_set):
            labels_by_flag["-1"] = DIFFICULT
        labels = []
        for cells in self.records.rows.values():
            row_labels = {}
            for index, name in class_names.items():
                if (flag := _normalize_flag(cells[index])) in labels_by_flag:
                    row_labels[name] = labels_by_flag[flag]
            labels.append(row_labels)
        return labels

    def _has_uncertain_cells(self, row_set: RowSet) -> bool:
        """Return whether -1 occurs in the class columns and means uncertain, not absent. If so, warns in `row_set`."""
        counts = Counter(
            _normalize_flag(cell) for index in self.label_indices for cell in self.records.get_column(index)
        )
        if counts["-1"] > sum(counts[flag] for flag in FALSE_VALUES):
            if counts["0"]:
                raise DataError(
                    f"{self.path}: the class columns have {counts['-1']} cells of -1 and {counts['0']} of 0, so "
                    "either may mean absent. Write 0 for absent, and -1 only for uncertain."
                )
            return False
        if counts["-1"]:
            row_set.warnings.append(
                f"{self.path}: {counts['-1']} cells of -1 are treated as uncertain: each excludes its image from that "
                "class's training and AP."
            )
        return counts["-1"] > 0

    def get_cell_locations(self, index: int) -> dict[str, str]:
        """Map each distinct cell of column `index` to the file and line of its first occurrence."""
        return dict(zip(reversed(self.records.get_column(index)), reversed(self.records.rows), strict=True))

    def _read_label_column(self, row_set: RowSet, labels_by_cell: dict[str, list[str]]) -> list[dict[str, int]]:
        """Return the labels of each row, by looking up its cell in `labels_by_cell`. Adds diagnostics to `row_set`."""
        index = self.label_indices[0]
        heading = self.records.headings[index]
        cells = self.records.get_column(index)
        if not self.data.label_column:
            unnumbered_headings = [name.rstrip("0123456789") for name in self.normalized_headings]
            if unnumbered_headings.count(self.normalized_headings[index]) > 1:
                raise DataError(
                    f"{self.path}: two columns have the heading '{heading}'. Write all labels in one, as cat|dog, "
                    "or choose one with --set data.label_column=NAME"
                )
            known_indices = self._find_columns_by_role("label")
            has_alternative = not all(_is_one_to_one(self.records.get_column(other), cells) for other in known_indices)
            if has_alternative or index not in known_indices:
                row_set.warnings.append(
                    f"{self.path}: the labels are read from the column '{heading}'. {self._describe_headings()}. "
                    "For another: --set data.label_column=NAME"
                )
        self._report_missing_labels(row_set, Counter(cells), labels_by_cell)
        negated_rows = self._find_negated_rows()
        return [
            {} if row_index in negated_rows else create_positive_labels(labels_by_cell[cell])
            for row_index, cell in enumerate(cells)
        ]

    def _find_negated_rows(self) -> set[int]:
        """Return the indices of the rows whose label a boolean column such as Confidence marks as absent."""
        negated_rows = set()
        for index in self._find_columns_by_role("presence"):
            if index not in self.label_indices and self._is_boolean_column(index):
                for row_index, cell in enumerate(self.records.get_column(index)):
                    if cell and _normalize_flag(cell) not in TRUE_VALUES:
                        negated_rows.add(row_index)
        return negated_rows

    def _report_missing_labels(
        self, row_set: RowSet, counts: Counter[str], labels_by_cell: dict[str, list[str]]
    ) -> None:
        """Report in `row_set` the label cells that may denote a missing value.

        `counts` has the number of occurrences of each cell, and `labels_by_cell` its class names.
        """
        locations = self.get_cell_locations(self.label_indices[0])
        text_cells = [cell for cell in counts if cell and not re.fullmatch(r"[-\d\s.,;|\[\]]+", cell)]
        has_numeric_classes = len(text_cells) == 1 and len(counts) > 2 and counts.total() > 2 * len(counts)
        for cell in text_cells:
            is_outlier = has_numeric_classes and counts[cell] == 1
            if (MISSING_VALUE.fullmatch(cell) or is_outlier) and not self.data.classes and cell not in self.data.ignore:
                row_set.problems.append(
                    f"{locations[cell]}: '{cell}' looks like a missing label. Correct it, remove the row, or leave the "
                    "cell empty for an image with no class. "
                    "If it is a class, name the classes to learn in data.classes."
                )
        if "" in counts and {len(labels_by_cell[cell]) for cell in counts} == {0, 1}:
            row_set.warnings.append(
                f"{locations['']}: the label is empty ({counts['']} in all), so the image is treated as negative for "
                "all classes."
            )


def _is_one_to_one(first_column: list[str], second_column: list[str]) -> bool:
    """Return whether the values of `first_column` and `second_column` determine each other."""
    pair_count = len(set(zip(first_column, second_column, strict=True)))
    return pair_count == len(set(first_column)) == len(set(second_column))


@lru_cache(maxsize=64)
def _normalize_flag(cell: str) -> str:
    """Return `cell` in lowercase, with 1.0 written as 1."""
    return normalize_number(cell.lower())
