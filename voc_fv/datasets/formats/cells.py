"""Parses the labels in a table cell: one name, delimited names, or a list in JSON, Python or NumPy notation."""

import ast
import json
import re
from collections.abc import Collection
from contextlib import suppress

from voc_fv.datasets.filesystem import normalize_unicode
from voc_fv.datasets.setting_hints import format_setting
from voc_fv.errors import DataError

LABEL_KEY = re.compile(r"choices|value|categor(y|ies)|class(es)?|tags?|name|\w*labels?")
MISSING_VALUE = re.compile(r"n/?a|<na>|nan|null|-?inf|\?|#n/a|#[a-z/0]+[!?]", re.IGNORECASE)  # as in #REF!
AMBIGUOUS_SEPARATORS = {"space": " ", "/": "/", "+": "+", "&": "&", ",": ","}  # by value of `data.label_separator`


def extract_labels(value: object) -> list[str]:
    """Return the class names in a parsed `value` such as ["cat"], {"choices": ["cat"]} or [{"label": "cat", "x": 3}].

    Raises `ValueError` for a dict in which no key matches `LABEL_KEY`.
    """
    if isinstance(value, list | tuple | set):
        return [label for item in value for label in extract_labels(item)]
    if isinstance(value, dict):
        keys = [key for key in value if LABEL_KEY.fullmatch(str(key))]
        if keys:
            return extract_labels(value[min(keys, key=lambda key: key == "name")])  # "name" has the lowest priority
        if value and "type" not in value and "text" not in value:  # a Label Studio note has no label
            raise ValueError(f"expected a key that names a label, got {list(value)}")
        return []
    return [] if value is None else [str(value)]


def parse_label_cells(cell_locations: dict[str, str], heading: str, separator: str) -> dict[str, list[str]]:
    """Map each distinct cell of a label column to its class names.

    Args:
        cell_locations: Maps each cell to the file and line of its first occurrence, for error messages.
        heading: The normalized heading of the column.
        separator: The value of `data.label_separator`.
    """
    labels_by_cell = {}
    text_cells = []
    for cell, location in cell_locations.items():
        labels = _parse_list_literal(cell, location)
        if labels is None:
            text_cells.append(cell)
        else:
            labels_by_cell[cell] = labels
    if separator == "auto":
        pattern = _detect_separator_pattern(text_cells, cell_locations, heading)
    else:
        pattern = _get_separator_pattern(separator)
    labels_by_cell |= {cell: _split_by_pattern(cell, pattern) for cell in text_cells}
    return {cell: list(map(normalize_number, names)) for cell, names in labels_by_cell.items()}


def split_labels(text: str, separator: str) -> list[str]:
    """Split `text` at `separator`, a value of `data.label_separator` other than auto."""
    return _split_by_pattern(text, _get_separator_pattern(separator))


def _get_separator_pattern(separator: str) -> str:
    """Return the regular expression for `separator`, a value of `data.label_separator` other than auto."""
    return {"space": r"\s+", "none": "$^"}.get(separator, re.escape(separator))


def normalize_number(text: str) -> str:
    """Return `text` in integer notation if it is an integral float, or else unchanged.

    pandas writes 1 as 1.0 in a column with missing values, and NumPy as 1.0e+00, so two tables may differ.
    """
    is_float = re.fullmatch(r"-?\d+(\.0|\.00|\.0{6}|(\.\d+)?[eE]\+\d\d)", text)
    return str(int(float(text))) if is_float and float(text).is_integer() else text


def _parse_list_literal(cell: str, location: str) -> list[str] | None:
    """Return the labels of `cell` if it is a list, tuple or dict literal, or else None. Errors cite `location`."""
    if cell[:1] + cell[-1:] not in ("[]", "{}", "()"):
        return None
    if "' '" in cell:  # NumPy writes ['cat' 'dog']
        return re.findall("'([^']*)'", cell)
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return extract_labels(parse(cell))
    content = cell[1:-1]
    if cell[0] == "[" and not set(content) & set("[]{}'\""):
        return _split_by_pattern(content, " " if re.fullmatch(r"[\d ]*", content) else ",")  # NumPy writes [3 7]
    if cell[0] != "(":
        raise DataError(f"{location}: cannot parse the labels in {cell[:80]}. Write them as cat|dog.")
    return None


def _split_by_pattern(text: str, pattern: str) -> list[str]:
    """Split `text` at the regular expression `pattern` into stripped, non-empty, NFC-normalized labels."""
    return [normalize_unicode(label.strip()) for label in re.split(pattern, text) if label.strip()]


def _detect_separator_pattern(cells: Collection[str], cell_locations: dict[str, str], heading: str) -> str:
    """Return a regular expression for the label separators in `cells`, of the column with the normalized `heading`.

    A comma is part of a name, as in "tench, Tinca tinca", unless a part next to one is also a label by itself.
    Raises `DataError`, citing `cell_locations`, if a name may contain one of `AMBIGUOUS_SEPARATORS`.
    """
    pattern = "[|;\n]" if heading.endswith("s") and heading != "class" else "[|;]"
    labels = {label for cell in cells for label in _split_by_pattern(cell, pattern)}
    if any("," in label and labels.intersection(_split_by_pattern(label, ",")) for label in labels):
        pattern = pattern.replace("]", ",]")
    cells_by_label = {label: cell for cell in cells for label in _split_by_pattern(cell, pattern)}
    for setting, separator in AMBIGUOUS_SEPARATORS.items():
        if label := _find_compound_label(cells_by_label, separator, are_tags=heading in ("tags", "labels")):
            raise DataError(
                f"{cell_locations[cells_by_label[label]]}: '{label}' may be one class or several. If several: "
                f"{format_setting('label_separator', setting)}. "
                "If one: --set data.label_separator=none"
            )
    return pattern


def _find_compound_label(labels: Collection[str], separator: str, are_tags: bool) -> str:
    """Return the first of `labels` that appears to be several labels joined by `separator`, or "".

    A shared word, as in "black bear" and "brown bear", is not sufficient. If `are_tags` (the heading implies multiple
    labels), it is sufficient that a label extends another by one word.
    """
    words_by_label = {label: frozenset(_split_by_pattern(label, re.escape(separator))) for label in labels}
    word_sets = set(words_by_label.values())
    all_words = frozenset().union(*word_sets)
    for label, words in words_by_label.items():
        if len(words) <= 1:
            continue
        extends_another = are_tags and any(words - {word} in word_sets for word in words)
        if all(word in labels for word in words) or extends_another or len(word_sets) > len(all_words):
            return label
    return ""
