"""Assigns each image the patient, specimen or video that a table's group column gives it."""

import re
from collections import defaultdict

from voc_fv.datasets.file_index import FileIndex, GroupColumn
from voc_fv.datasets.formats.cells import MISSING_VALUE, normalize_number
from voc_fv.datasets.formats.records import normalize_heading
from voc_fv.datasets.rows import RowSet
from voc_fv.datasets.types import DataSettings
from voc_fv.errors import DataError

NO_GROUP_COLUMN = "none"
_PREFIX = "(?:source|src|parent|original|anon|anonymi[sz]ed|unique)?"
_ENTITY = "patient|subject|participant|donor|specimen|video|clip|recording"
_AMBIGUOUS_ENTITY = "case|lesion|group|study|slide|exam|person|animal|sequence|session"  # may be a label column
_IDENTIFIER = "id|uid|uuid|instanceuid|identifier|no|nr|num|number|idx|index|key|code"
ID_HEADING = re.compile(
    rf"{_PREFIX}(?:{_ENTITY}|{_AMBIGUOUS_ENTITY}|subj|pat|vid)(?:{_IDENTIFIER})|id(?:{_ENTITY}|{_AMBIGUOUS_ENTITY})"
)
NAME_HEADING = re.compile(rf"{_PREFIX}(?:{_ENTITY})(?:name|file|filename|path|url)?")
# A column with one of these words in its heading is never an alias of the label column.
SOURCE_HEADING = re.compile("patient|participant|donor|specimen|video|clip|recording")
AMBIGUOUS_HEADING = re.compile("(?:case|lesion|group|study|slide)(?:name)?")


def assign_groups(file_index: FileIndex, row_set: RowSet, data: DataSettings) -> None:
    """Set `row_set.group_column` and the `group` of each row of `row_set`, from `file_index.group_columns`.

    Without `data.group_column`, the column that gives the fewest groups is used. One with a heading such as
    `subject` or `case` is skipped if the labels determine it.
    """
    candidates: dict[str, list[GroupColumn]] = defaultdict(list)
    for column in file_index.group_columns:
        candidates[normalize_heading(column.heading)].append(column)
    if not candidates:
        reject_unread_group_column(str(file_index.input_path), data)
        return
    results = {heading: _read_groups(file_index, columns) for heading, columns in candidates.items()}
    headings = [
        key
        for key in candidates
        if data.group_column or SOURCE_HEADING.search(key) or not _is_label_alias(results[key][0], row_set)
    ]
    if not headings:
        return
    heading = min(headings, key=lambda key: _count_groups(results[key][0], row_set))
    groups, conflicts = results[heading]
    for row in row_set.rows:
        row.group = groups.get(row.image, "")
    row_set.group_column = candidates[heading][0].heading
    row_set.used_files |= {column.label_file for column in candidates[heading]}
    row_set.problems += conflicts


def reject_unread_group_column(location: str, data: DataSettings) -> None:
    """Raise `DataError` if `data.group_column` names a column, given that no table read at `location` has it."""
    if data.group_column and data.group_column != NO_GROUP_COLUMN:
        raise DataError(
            f"data.group_column: no table of images that is read at {location} has a column '{data.group_column}'. "
            "Correct the heading, or use no groups: --set data.group_column=none"
        )


def _read_groups(file_index: FileIndex, columns: list[GroupColumn]) -> tuple[dict[str, str], list[str]]:
    """Return the group of each image according to `columns`, and a message for each conflicting cell."""
    groups: dict[str, str] = {}
    conflicts = []
    for column in columns:
        for location, reference, split, cell in column.cells:
            if not cell or not reference or MISSING_VALUE.fullmatch(cell):
                continue
            group = normalize_number(cell)
            for image in file_index.find_images(reference, column.label_file, split):
                if groups.setdefault(image, group) != group:
                    conflicts.append(
                        f"{location}: '{column.heading}' is '{group}', but another row of {image} has "
                        f"'{groups[image]}'. Correct it, or use no groups: --set data.group_column=none"
                    )
    return groups, conflicts


def _is_label_alias(groups: dict[str, str], row_set: RowSet) -> bool:
    """Return whether the labels in `row_set` determine each image's value in `groups`."""
    pairs = {
        (frozenset(row.labels), groups[row.image])
        for row in row_set.rows
        if row.labels is not None and row.image in groups
    }
    return len(pairs) == len({labels for labels, _ in pairs})


def _count_groups(groups: dict[str, str], row_set: RowSet) -> int:
    """Count the distinct values of `groups`, plus one for each image of `row_set` that has none."""
    return len(set(groups.values())) + len({row.image for row in row_set.rows} - groups.keys())
