"""Plain-text formatting of metrics, confidence intervals and tables."""

import csv
import io
import math
from collections.abc import Iterable, Sequence
from typing import Any

AP_TITLES = {"voc07": "11-point AP", "area": "area AP"}  # by the `metric` setting
# The titles of metrics, by their keys in results.json.
PREDICTION_METRIC_TITLES = {"precision": "Labels given: mean precision", "recall": "recall", "f1": "F1"}
SUMMARY_METRIC_TITLES = {"map": "mAP", "accuracy": "accuracy", "mean_class_accuracy": "mean class accuracy", "f1": "F1"}
INTERVAL_TITLE = "95% interval"


def format_aligned_table(rows: Sequence[Sequence[str]], left_column_count: int = 1) -> str:
    """Format `rows` in padded columns. The first `left_column_count` are left-aligned, the others right-aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [
            cell.ljust(widths[index]) if index < left_column_count else cell.rjust(widths[index])
            for index, cell in enumerate(row)
        ]
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def format_csv_rows(rows: Iterable[Sequence[object]]) -> str:
    """Format `rows` as CSV lines, separated by line feeds."""
    return "\n".join(map(_format_csv_row, rows))


def _format_csv_row(cells: Sequence[object]) -> str:
    """Format `cells` as one CSV line, without a line terminator."""
    buffer = io.StringIO()
    # Before Python 3.13, a cell with a carriage return is quoted only if `lineterminator` contains one.
    csv.writer(buffer, lineterminator="\r\n").writerow(cells)
    return buffer.getvalue().removesuffix("\r\n")


def format_metric(value: float | None, digits: int = 3) -> str:
    """Format `value` with `digits` decimals, or as "-" if it is None."""
    return "-" if value is None else f"{value:.{digits}f}"


def format_interval(confidence_interval: Sequence[float] | None, sign: str = "", digits: int = 3) -> str:
    """Format `confidence_interval` as "[low, high]" with `digits` decimals, or as "-" if it is None.

    The endpoints are rounded outward, so that the printed interval is never narrower than the actual one. `sign` is
    the sign option of the format specification: "+" for a difference.
    """
    if confidence_interval is None:
        return "-"
    scale = 10**digits
    # Rounding to 6 decimals first removes floating-point error, which floor and ceil would amplify.
    scaled_low, scaled_high = (round(endpoint * scale, 6) for endpoint in confidence_interval)
    low = math.floor(scaled_low) / scale
    high = math.ceil(scaled_high) / scale
    return f"[{low:{sign}.{digits}f}, {high:{sign}.{digits}f}]"


def format_results_table(results: dict[str, Any]) -> str:
    """Format `results`, the contents of results.json, for the terminal: a table of metrics with its notes."""
    lines = []
    if results["ap"]:
        if results.get("f1") is not None:
            means = ", ".join(
                f"{title} {format_metric(results[key])}" for key, title in PREDICTION_METRIC_TITLES.items()
            )
            lines.append(f"{means} {format_interval(results['f1_interval'])}")
        lines.append(format_aligned_table(_build_metric_rows(results)))
        if None in results["ap"].values():
            lines.append(
                "A class marked - has no positive, or no negative, among these images, and is not in the mean."
            )
    else:
        lines.append(
            f"The {results['split']} split has no labels: its {results['images']} images have scores, but no AP."
        )
    if results.get("skipped"):
        lines.append(f"Bad images skipped: {results['skipped']}.")
    return "\n".join(lines)


def _build_metric_rows(results: dict[str, Any]) -> list[list[str]]:
    """Return the table rows for the `results` of a labeled split: a header, the classes, and the summary metrics."""
    # "by_class" is absent if only scores, and no predicted labels, were evaluated.
    class_keys = ["precision", "recall"] if results.get("by_class") else []
    rows = [["class", *class_keys, AP_TITLES[results["metric"]], INTERVAL_TITLE]]
    for class_name, ap in results["ap"].items():
        class_cells = [format_metric(results["by_class"][class_name][key]) for key in class_keys]
        rows.append([class_name, *class_cells, format_metric(ap), format_interval(results["ap_interval"][class_name])])
    empty_cells = [""] * len(class_keys)
    for key, title in SUMMARY_METRIC_TITLES.items():
        if key in results and key not in PREDICTION_METRIC_TITLES:
            rows.append([title, *empty_cells, format_metric(results[key]), format_interval(results[f"{key}_interval"])])
    return rows
