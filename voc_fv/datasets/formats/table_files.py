"""Finds the files of a data set that are tables of images, and combines their rows."""

from collections import defaultdict
from pathlib import Path

from voc_fv.datasets.file_index import FileIndex
from voc_fv.datasets.filesystem import read_text_prefix
from voc_fv.datasets.formats.cells import parse_label_cells
from voc_fv.datasets.formats.records import (
    Records,
    convert_json_to_records,
    normalize_heading,
    read_csv_records,
    read_json_lines_records,
    read_whitespace_records,
)
from voc_fv.datasets.formats.table import HEADINGS_BY_ROLE, Table
from voc_fv.datasets.path_names import (
    NON_SPLIT_WORDS,
    find_split_in_name,
    get_directory,
    get_file_name,
    map_names_to_splits,
    strip_label_words,
    tokenize_name,
)
from voc_fv.datasets.rows import RowSet
from voc_fv.datasets.types import SPLIT_ALIASES, DataSettings
from voc_fv.errors import DataError
from voc_fv.sources import has_item_suffix

NO_PATH_COLUMN_REASON = "it has no header with a column 'path', and no column that names the images of this data set"


def read_tables(file_index: FileIndex, data: DataSettings) -> RowSet:
    """Read labels and splits from the tables in `file_index`, using the column settings in `data`."""
    row_set = RowSet("a table of paths and labels")
    tables = _open_tables(file_index, data)
    labeled_tables = _remove_redundant_tables(file_index, [table for table in tables if table.label_indices])
    unlabeled_tables = [table for table in tables if not table.label_indices]
    labeled_tables += [
        table
        for table in unlabeled_tables
        if table.implied_split and any(map(table.copy_label_columns, labeled_tables))
    ]
    labeled_count = sum(len(table.get_image_references()) for table in labeled_tables)
    for table in unlabeled_tables:
        if not table.ambiguity_message or table.label_indices:
            continue
        # A table with many more images than the labeled tables may contain the actual labels.
        is_metadata = not table.implied_split and len(table.get_image_references()) <= 2 * labeled_count
        is_unlabeled_test_split = bool(labeled_tables) and table.implied_split == "test"
        if table.split_index is None and not is_metadata and not is_unlabeled_test_split:
            raise DataError(f"{table.path}: {table.ambiguity_message}")
        file_index.skip_reasons[table.label_file] = f"vocfv {table.ambiguity_message}"
    labels_by_cell = _parse_label_columns([table for table in labeled_tables if not table.is_one_hot], data)
    for table in tables:
        # A test.csv that is passed as --data is the whole data set, not a split.
        split = "" if file_index.is_single_file else find_split_in_name(get_file_name(table.label_file))
        is_split_table = not table.label_indices and (bool(split) or table.split_index is not None)
        if table in labeled_tables or is_split_table:
            table.append_rows(row_set, split, labels_by_cell)
    row_set.separate_folds()
    row_set.join_splits()
    return row_set


def _parse_label_columns(tables: list[Table], data: DataSettings) -> dict[str, list[str]]:
    """Map each cell of the label columns of `tables` to its class names, detecting one separator for all of them."""
    if not tables:
        return {}
    cell_locations: dict[str, str] = {}
    for table in reversed(tables):  # the location in the earliest table takes precedence
        cell_locations |= table.get_cell_locations(table.label_indices[0])
    heading = tables[0].normalized_headings[tables[0].label_indices[0]]
    return parse_label_cells(cell_locations, heading, data.label_separator)


def _remove_redundant_tables(file_index: FileIndex, tables: list[Table]) -> list[Table]:
    """Return `tables` without those whose images are covered by split tables, such as train.csv, in their directory.

    Raises `DataError` if a directory has several tables, and the split tables do not cover them.
    """
    tables_by_directory = defaultdict(list)
    for table in tables:
        tables_by_directory[get_directory(table.label_file)].append(table)
    selected_tables = []
    for siblings in tables_by_directory.values():
        split_tables = [table for table in siblings if find_split_in_name(get_file_name(table.label_file))]
        covered_images = set().union(*(table.get_image_references() for table in split_tables))
        if len(siblings) > 1 and not all(table.get_image_references() <= covered_images for table in siblings):
            paths = ", ".join(str(table.path) for table in siblings)
            raise DataError(f"{file_index.root} contains several tables. Pass --data one of: {paths}")
        splits = map_names_to_splits(strip_label_words(table.label_file) for table in split_tables)
        preferred_tables = []
        for table in split_tables:
            stem = strip_label_words(table.label_file)
            # train.csv supersedes train_2.csv. Without it, train_1.csv and train_2.csv are shards or folds.
            is_superseded = find_split_in_name(stem) in splits.values()
            if splits[stem] in SPLIT_ALIASES or (not is_superseded and NON_SPLIT_WORDS.isdisjoint(tokenize_name(stem))):
                preferred_tables.append(table)
        selected_tables += preferred_tables or siblings
    return selected_tables


def _open_tables(file_index: FileIndex, data: DataSettings) -> list[Table]:
    """Return a `Table` for each file of `file_index` with a column of image paths, and register its group columns."""
    records_by_file = {
        file: records for file in file_index.metadata_files if (records := _read_records(file_index, file, data))
    }
    all_headings = {normalize_heading(heading) for records in records_by_file.values() for heading in records.headings}
    tables = []
    for file, records in records_by_file.items():
        if "top_class" in records.headings and not data.label_column:
            file_index.skip_reasons[file] = "it contains vocfv's predictions"
        elif not records.rows:
            file_index.skip_reasons[file] = "it has no rows"
        elif (table := Table(file_index, file, records, data, all_headings)).path_index is not None:
            file_index.group_columns += table.get_group_columns()
            tables.append(table)
        elif not file.lower().endswith((".json", ".txt")):
            file_index.skip_reasons[file] = NO_PATH_COLUMN_REASON
    return tables


def _read_records(file_index: FileIndex, file: str, data: DataSettings) -> Records | None:
    """Parse the relative path `file` according to its extension. Returns None if it is not a table."""
    path = file_index.metadata_files[file]
    suffix = Path(file).suffix.lower()
    is_csv = suffix in (".csv", ".tsv")
    path_headings = {normalize_heading(data.path_column), *HEADINGS_BY_ROLE["path"].split()} - {""}

    def is_path_heading(cell: str) -> bool:
        return normalize_heading(cell) in path_headings

    def is_image_reference(cell: str) -> bool:
        return has_item_suffix(cell) or bool(file_index.find_images(cell, file))

    records = None
    if suffix in (".jsonl", ".ndjson"):
        records = read_json_lines_records(path)
    elif suffix == ".json":
        records = convert_json_to_records(path, file_index.read_json(file))
    elif is_csv or file_index.is_single_file:
        records = read_csv_records(path, is_path_heading, is_image_reference)
        if records is None:
            records = read_whitespace_records(path, is_path_heading, has_item_suffix, requires_header=not is_csv)
    elif suffix == ".txt":
        prefix = read_text_prefix(path, 200)
        if set(prefix) & set(",;\t"):
            records = read_csv_records(path, is_path_heading, lambda cell: False)  # a header is required
        elif any(map(is_path_heading, prefix.partition("\n")[0].split())):
            records = read_whitespace_records(path, is_path_heading, has_item_suffix, requires_header=True)
    if records is None and (is_csv or suffix == ".jsonl"):
        file_index.skip_reasons[file] = NO_PATH_COLUMN_REASON
    return records
