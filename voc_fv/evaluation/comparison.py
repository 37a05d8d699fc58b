"""Comparison of runs on the same test images: metric differences with paired confidence intervals."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from voc_fv.evaluation.formatting import (
    AP_TITLES,
    INTERVAL_TITLE,
    SUMMARY_METRIC_TITLES,
    format_interval,
    format_metric,
)
from voc_fv.evaluation.intervals import compute_class_intervals, compute_confidence_interval
from voc_fv.evaluation.scored_split import ScoredSplit
from voc_fv.evaluation.table_styles import TABLE_FORMATTERS

# The key under which a comparison record holds the difference of each summary metric.
DIFFERENCE_KEYS = {key: f"{key}_difference" for key in SUMMARY_METRIC_TITLES} | {"map": "difference"}
CLASS_KEYS = ("ap", "ap_interval", "ap_difference", "ap_difference_interval")


def compute_run_differences(names: Sequence[str], runs: Sequence[ScoredSplit]) -> list[dict[str, Any]]:
    """Return a record for each of `runs`: its name, its metrics, and their differences from those of the first run.

    `names` has one name per run. All runs must have the same classes and labels, and must assign each image the same
    group index, so that their bootstrap draws are paired.
    """
    records: list[dict[str, Any]] = []
    baseline_distributions = runs[0].bootstrap_metrics()
    for name, run in zip(names, runs, strict=True):
        distributions = run.bootstrap_metrics() if records else baseline_distributions
        record = {"run": name, **run.compute_metrics(), **run.compute_intervals(distributions)}
        baseline = records[0] if records else record
        is_same_model = record["ap"] == baseline["ap"] and _have_equal_scores(run, runs[0])

        for key, distribution in distributions.items():
            if key not in baseline_distributions:
                continue
            difference = record[key] - baseline[key]
            if is_same_model and difference == 0:
                paired_interval = [0.0, 0.0]
            else:
                paired_interval = compute_confidence_interval(distribution - baseline_distributions[key])
            record[DIFFERENCE_KEYS[key]] = difference
            record[f"{DIFFERENCE_KEYS[key]}_interval"] = paired_interval

        class_names = run.classes_with_ap
        if is_same_model:
            class_intervals = [[0.0, 0.0] for _ in class_names]
        else:
            class_intervals = compute_class_intervals(distributions["map"] - baseline_distributions["map"])
        record["ap_difference"] = dict.fromkeys(run.classes)
        record["ap_difference_interval"] = dict.fromkeys(run.classes)
        for class_name, class_interval in zip(class_names, class_intervals, strict=True):
            record["ap_difference"][class_name] = record["ap"][class_name] - baseline["ap"][class_name]
            record["ap_difference_interval"][class_name] = class_interval
        records.append(record)
    return records


def _have_equal_scores(first_run: ScoredSplit, second_run: ScoredSplit) -> bool:
    """Return whether both runs have the same scores for each class, in any image order.

    Runs with equal metrics on this test set may still differ on other images. Equal scores indicate the same model.
    """
    return np.array_equal(np.sort(first_run.scores, axis=0), np.sort(second_run.scores, axis=0))


def format_comparison_table(records: list[dict[str, Any]], style: str) -> str:
    """Format the `records` from `compute_run_differences` as a table in `style`, a key of `TABLE_FORMATTERS`.

    There is one row per class and per summary metric. Each run has a value and an interval column, and each run after
    the first also has a difference and a paired interval column.
    """
    baseline = records[0]
    class_names = list(baseline["ap"])
    metric_keys = [key for key in SUMMARY_METRIC_TITLES if all(key in record for record in records)]
    row_titles = [AP_TITLES[baseline["metric"]], *class_names, *(SUMMARY_METRIC_TITLES[key] for key in metric_keys)]
    rows = [[title] for title in row_titles]
    for record in records:
        run_rows = [[record["run"], INTERVAL_TITLE, "difference", INTERVAL_TITLE]]
        for class_name in class_names:
            run_rows.append(_format_cells(*(record[key][class_name] for key in CLASS_KEYS)))
        for metric_key in metric_keys:
            difference_key = DIFFERENCE_KEYS[metric_key]
            keys = (metric_key, f"{metric_key}_interval", difference_key, f"{difference_key}_interval")
            run_rows.append(_format_cells(*(record[key] for key in keys)))
        for row, cells in zip(rows, run_rows, strict=True):
            row.extend(cells[:2] if record is baseline else cells)

    has_significant_difference = any(cell.endswith("*") for row in rows[1:] for cell in row[1:])
    conclusion = "* The interval excludes zero." if has_significant_difference else "No difference is significant."
    note = f"Each difference is a run minus {baseline['run']}, paired on the same {baseline['images']} images."
    return TABLE_FORMATTERS[style](rows, [f"{conclusion} {note}"])


def _format_cells(
    value: float | None, value_interval: Sequence[float], difference: float | None, paired_interval: Sequence[float]
) -> list[str]:
    """Return the four table cells of one metric of one run. `difference` is starred if its interval excludes zero."""
    if difference is None:
        return ["-", "-", "-", "-"]
    marker = " " if contains_zero(paired_interval) else "*"
    return [
        format_metric(value),
        format_interval(value_interval),
        f"{difference:+.3f}{marker}",
        format_interval(paired_interval, "+"),
    ]


def contains_zero(confidence_interval: Sequence[float]) -> bool:
    """Return whether the closed `confidence_interval` [low, high] contains zero."""
    low, high = confidence_interval
    return low <= 0 <= high
