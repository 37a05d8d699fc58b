"""Parses CSV, whitespace-delimited text, JSON Lines and JSON lists of objects into headings and rows of strings."""

import csv
import io
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from voc_fv.datasets.filesystem import normalize_unicode, read_numbered_lines, read_text, read_text_prefix
from voc_fv.errors import DataError

DELIMITERS = ",;\t|"
MAX_HEADER_LINE = 20  # spreadsheets often have a title above the header
CellPredicate = Callable[[str], bool]


@dataclass
class Records:
    """The cells of a table. Every row has one cell for each heading."""

    headings: list[str]
    rows: dict[str, list[str]] = field(default_factory=dict)  # by location, such as "labels.csv, line 3"
    problems: list[str] = field(default_factory=list)
    is_whitespace_delimited: bool = False

    def get_column(self, index: int) -> list[str]:
        """Return the cell of each row in column `index`."""
        return [cells[index] for cells in self.rows.values()]


class CsvLine(NamedTuple):
    """A line of a CSV file, parsed with one candidate delimiter."""

    delimiter: str
    line_number: int  # 1-based
    cells: list[str]

    def count_nonempty_cells(self) -> int:
        return sum(map(bool, self.cells))


def normalize_heading(heading: str) -> str:
    """Return the letters and digits of `heading` in lowercase: "File_Name" gives "filename"."""
    return re.sub(r"[\W_]", "", normalize_unicode(heading)).lower()


def read_csv_records(path: Path, is_path_heading: CellPredicate, is_image_reference: CellPredicate) -> Records | None:
    """Read the CSV file `path`, detecting its delimiter and header.

    Returns None unless a cell in its first lines satisfies `is_path_heading` or `is_image_reference`.
    """
    header = _find_header(read_text_prefix(path), is_path_heading, is_image_reference)
    if header is None:
        return None
    records = Records(header.cells)
    column_count = len(header.cells)
    normalized_headings = list(map(normalize_heading, header.cells))
    lines = io.StringIO(read_text(path)).readlines()[header.line_number :]
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    try:
        for raw_cells in reader:
            cells = [cell.strip() for cell in raw_cells]
            location = f"{path}, line {header.line_number + reader.line_num}"
            if any(cells[column_count:]):
                records.problems.append(
                    f"{location}: more than {column_count} cells. Write multiple labels in one cell, as cat|dog."
                )
                continue
            cells = _resize_row(cells, column_count)
            if any(cells) and not _is_repeated_header(cells, normalized_headings):
                records.rows[location] = cells
    except csv.Error as error:
        raise DataError(f"{path}, line {header.line_number + reader.line_num}: {error}.") from None
    return records


def read_whitespace_records(
    path: Path, is_path_heading: CellPredicate, is_image_reference: CellPredicate, requires_header: bool
) -> Records | None:
    """Read `path` as whitespace-delimited columns. Returns None unless an early cell satisfies `is_image_reference`.

    With `requires_header`, also returns None unless there are three or more headings, and one `is_path_heading`.
    """
    first_rows = [_split_at_whitespace(line) for line in read_text_prefix(path).split("\n") if line.strip()][
        :MAX_HEADER_LINE
    ]
    start = next((index for index, cells in enumerate(first_rows) if any(map(is_image_reference, cells))), None)
    if start is None or (column_count := len(first_rows[start])) < 2:
        return None
    header = first_rows[start - 1] if start else []
    if header[:1] == ["#"] and len(header) > column_count and any(map(is_path_heading, header)):  # numpy.savetxt
        header = header[1:]
    headings = header if len(header) == column_count else []
    if requires_header and (column_count < 3 or not any(map(is_path_heading, headings))):
        return None
    if not headings:
        headings = _create_default_headings(first_rows[start], is_image_reference)
    records = Records(headings, is_whitespace_delimited=True)
    for line_number, line in read_numbered_lines(path)[start:]:
        cells = _split_at_whitespace(line)
        location = f"{path}, line {line_number}"
        records.rows[location] = _resize_row(cells, column_count)
        if len(cells) != column_count:
            records.problems.append(
                f"{location}: expected {column_count} whitespace-delimited cells, got {len(cells)}. "
                "Put double quotes around a cell that is empty or contains a space."
            )
    return records


def _split_at_whitespace(line: str) -> list[str]:
    """Split `line` into cells at whitespace outside double quotes."""
    return [cell.strip('"') for cell in re.findall(r'"[^"]*"|\S+', line)]


def _resize_row(cells: list[str], column_count: int) -> list[str]:
    """Truncate `cells`, or pad it with empty strings, to `column_count` items."""
    return (cells + [""] * column_count)[:column_count]


def _create_default_headings(cells: list[str], is_image_reference: CellPredicate) -> list[str]:
    """Return headings for a table without a header, whose first row is `cells`."""
    if not any(cells[2:]) and is_image_reference(cells[0]):
        return ["path", "label"]
    return [f"column {number}" for number in range(1, len(cells) + 1)]


def _is_repeated_header(cells: list[str], normalized_headings: list[str]) -> bool:
    """Return whether the row `cells` repeats `normalized_headings`, as in concatenated files."""
    return all(normalize_heading(cell) == heading for cell, heading in zip(cells, normalized_headings, strict=True))


def _find_header(text: str, is_path_heading: CellPredicate, is_image_reference: CellPredicate) -> CsvLine | None:
    """Return the header of the CSV `text`, or None if it is not a table of images.

    The header is the line with the most cells above the first one that satisfies `is_image_reference`; lines that
    satisfy `is_path_heading` take precedence. A table without a header gets default headings.
    """
    preceding_lines: list[CsvLine] = []
    explicit_headers: list[CsvLine] = []  # the preceding lines with a path heading
    fallback_headers: list[CsvLine] = []
    for line_number, line in enumerate(text.split("\n")[:MAX_HEADER_LINE], 1):
        parses = [CsvLine(delimiter, line_number, _split_csv_line(line, delimiter)) for delimiter in DELIMITERS]
        if header_parses := [parse for parse in parses if any(map(is_path_heading, parse.cells))]:
            explicit_headers += header_parses
        elif data_parses := [parse for parse in parses if any(map(is_image_reference, filter(None, parse.cells)))]:
            delimiter, _, cells = data_parses[0]
            fallback_headers = [
                parse for parse in preceding_lines if parse.delimiter == delimiter and parse.count_nonempty_cells() > 1
            ]
            if fallback_headers or explicit_headers:
                break
            return CsvLine(delimiter, line_number - 1, _create_default_headings(cells, is_image_reference))
        preceding_lines += parses
    if explicit_headers:
        return max(explicit_headers, key=CsvLine.count_nonempty_cells)
    return max(reversed(fallback_headers), key=CsvLine.count_nonempty_cells, default=None)


def _split_csv_line(line: str, delimiter: str) -> list[str]:
    """Split `line` at `delimiter` into stripped cells, with CSV quoting."""
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def read_json_lines_records(path: Path) -> Records | None:
    """Read the JSON Lines file `path`. Returns None unless every line is an object."""
    objects = {}
    for line_number, line in read_numbered_lines(path):
        try:
            objects[f"{path}, line {line_number}"] = json.loads(line)
        except (ValueError, RecursionError):
            raise DataError(f"{path}, line {line_number}: not valid JSON.") from None
    return _convert_objects(objects)


def convert_json_to_records(path: Path, document: object) -> Records | None:
    """Convert `document`, the parsed JSON file `path`. Returns None unless it is a non-empty list of objects."""
    if not isinstance(document, list):
        return None
    return _convert_objects({f"{path}, entry {number}": entry for number, entry in enumerate(document, 1)})


def _convert_objects(objects_by_location: dict[str, Any]) -> Records | None:
    """Return a row for each JSON object and a column for each key; None if there are no values, or any is no object."""
    if not objects_by_location or not all(isinstance(entry, dict) for entry in objects_by_location.values()):
        return None
    records = Records(list(dict.fromkeys(key for entry in objects_by_location.values() for key in entry)))
    for location, entry in objects_by_location.items():
        records.rows[location] = [_format_cell(entry.get(key)) for key in records.headings]
    return records


def _format_cell(value: object) -> str:
    """Return the JSON `value` as a cell: "" for null, a string stripped, and any other value serialized."""
    if value is None:
        return ""
    return value.strip() if isinstance(value, str) else json.dumps(value)
