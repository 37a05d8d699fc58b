"""The summary of a sweep. Trials that differ only in their seed form one row, which is compared with the best row."""

from collections import defaultdict
from typing import Any

import numpy as np
from scipy.special import stdtrit

from voc_fv.evaluation.bootstrap import DRAW_COUNT, BootstrapDistribution, average_distributions
from voc_fv.evaluation.comparison import contains_zero
from voc_fv.evaluation.formatting import (
    AP_TITLES,
    INTERVAL_TITLE,
    SUMMARY_METRIC_TITLES,
    format_aligned_table,
    format_interval,
    format_metric,
)
from voc_fv.evaluation.intervals import compute_confidence_interval

SEED_KEY = "seed"
SWEEP_METRIC_KEYS = ("map", "mean_class_accuracy")

Record = dict[str, Any]
RowKey = tuple[str, ...]  # the values of the swept settings other than the seed
DistributionsBySeed = dict[
    str | None, BootstrapDistribution
]  # the AP distributions of one row; the key is None if no seed is swept


def add_row_summaries(trials: list[tuple[Record, BootstrapDistribution]]) -> list[Record]:
    """Return the record of each of `trials`, with the summary of its row added under the key "row".

    A trial is its record and the bootstrap distribution of its APs. A summary has the mean and standard deviation of
    each metric over the row's seeds, and the row's mAP difference from the best row with its confidence interval.
    """
    distributions_by_row: dict[RowKey, DistributionsBySeed] = defaultdict(dict)
    records_by_row: dict[RowKey, list[Record]] = defaultdict(list)
    for record, distribution in trials:
        row_key = _get_row_key(record)
        distributions_by_row[row_key][record["settings"].get(SEED_KEY)] = distribution
        records_by_row[row_key].append(record)
    summaries = {row_key: _aggregate_over_seeds(records) for row_key, records in records_by_row.items()}
    best_key = max(summaries, key=lambda row_key: summaries[row_key]["map"])
    for row_key, summary in summaries.items():
        if row_key == best_key:
            paired_interval = [0.0, 0.0]
        else:
            paired_interval = compute_difference_interval(distributions_by_row[row_key], distributions_by_row[best_key])
        summary["difference"] = summary["map"] - summaries[best_key]["map"]
        summary["difference_interval"] = paired_interval
        summary["tied_with_best"] = contains_zero(paired_interval)
    return [record | {"row": summaries[_get_row_key(record)]} for record, _ in trials]


def _get_row_key(record: Record) -> RowKey:
    """Return the values of the swept settings in a trial's `record`, except the seed."""
    return tuple(value for key, value in record["settings"].items() if key != SEED_KEY)


def _aggregate_over_seeds(records: list[Record]) -> Record:
    """Return the number of `records`, and each metric's mean and sample standard deviation (None for one record)."""
    summary: Record = {"seeds": len(records)}
    for key in SWEEP_METRIC_KEYS:
        if key in records[0]:
            values = [record[key] for record in records]
            summary[key] = float(np.mean(values))
            summary[f"{key}_sd"] = float(np.std(values, ddof=1)) if len(values) > 1 else None
    return summary


def compute_difference_interval(row: DistributionsBySeed, baseline: DistributionsBySeed) -> list[float]:
    """Return the 95% confidence interval of the mAP of `row` minus that of `baseline`, both averaged over seeds.

    It covers the sampling error of the test images and, if the rows share two or more seeds, the variation between
    seeds, which is modeled as in a paired Student's t-test.
    """
    differences = [row[seed].observed.mean() - baseline[seed].observed.mean() for seed in row if seed in baseline]
    seed_count = len(differences)
    seed_errors: np.ndarray | float = 0.0
    if seed_count > 1:
        probabilities = (np.random.default_rng(2).permutation(DRAW_COUNT) + 0.5) / DRAW_COUNT
        t_quantiles = stdtrit(seed_count - 1, probabilities)
        seed_errors = t_quantiles * np.std(differences, ddof=1) / np.sqrt(seed_count)
    mean_difference = average_distributions(list(row.values())) - average_distributions(list(baseline.values()))
    return compute_confidence_interval(mean_difference, seed_errors)


def format_sweep_table(records: list[Record]) -> str:
    """Format the trial `records` as a text table: one line per row by descending mAP, then one per failed trial."""
    first_record = records[0]
    setting_keys = [key for key in first_record["settings"] if key != SEED_KEY]
    is_seed_swept = SEED_KEY in first_record["settings"]
    metric_titles = {}
    for key in SWEEP_METRIC_KEYS:
        if key in first_record:
            metric_titles[key] = SUMMARY_METRIC_TITLES[key]
            if is_seed_swept:
                metric_titles[f"{key}_sd"] = "sd"
    seed_titles = ["seeds"] if is_seed_swept else []
    lines = [[*setting_keys, *seed_titles, *metric_titles.values(), "difference", INTERVAL_TITLE, ""]]

    summaries = {_get_row_key(record): record["row"] for record in records if "row" in record}
    for rank, (row_key, summary) in enumerate(sorted(summaries.items(), key=lambda item: -item[1]["map"])):
        seed_cells = [str(summary["seeds"])] if is_seed_swept else []
        metric_cells = [format_metric(summary[key], digits=4) for key in metric_titles]
        comparison_cells = ["", "", "best"] if rank == 0 else _format_comparison_cells(summary)
        lines.append([*row_key, *seed_cells, *metric_cells, *comparison_cells])
    for record in records:
        if "error" in record:
            seed_cells = [f"seed {record['settings'][SEED_KEY]}"] if is_seed_swept else []
            cells = [*_get_row_key(record), *seed_cells, "failed"]
            lines.append(cells + [""] * (len(lines[0]) - len(cells)))

    notes = [
        f"{AP_TITLES[first_record['metric']]} on {first_record['images']} {first_record['split']} images, "
        f"from {first_record['training_images']} training images."
    ]
    if len(summaries) > 1:
        notes.append("A row is tied if the paired interval of its mAP difference from the best row contains zero.")
        if not is_seed_swept:
            notes.append("The interval excludes the variation between seeds. To include it, add seed=0,1,2.")
    return "\n".join([format_aligned_table(lines, left_column_count=len(setting_keys)), *notes])


def _format_comparison_cells(summary: Record) -> list[str]:
    """Return the cells that compare a row's `summary` with the best row: the difference, its interval and a status."""
    status = "tied" if summary["tied_with_best"] else "worse"
    return [f"{summary['difference']:+.4f}", format_interval(summary["difference_interval"], "+", digits=4), status]
