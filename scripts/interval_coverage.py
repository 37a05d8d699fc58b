"""Measures the coverage of the 95% confidence intervals on simulated scores. Prints the table of docs/intervals.md.

A score is standard normal noise, plus `separation` for a positive label. The noise of a second run is correlated with
that of the first. Coverage is measured for two true values: the metric's mean over test sets of the same size, and the
metric on a very large test set.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from voc_fv.evaluation.intervals import compute_confidence_interval
from voc_fv.evaluation.scored_split import ScoredSplit
from voc_fv.evaluation.table_styles import TABLE_FORMATTERS

NOISE_CORRELATION = 0.9  # between the two runs
LARGE_SET_SCORE_COUNT = 2_000_000


class Scenario(NamedTuple):
    """The parameters of a simulated test set."""

    name: str
    image_count: int
    class_count: int
    separation: float  # the mean score of positives minus that of negatives
    positive_rate: float = 0  # the approximate fraction of positive images per class; 0 for single-label data
    metric: str = "voc07"
    copies_per_image: int = 1
    round_scores: bool = False  # rounding to integers creates ties


SCENARIOS = [
    Scenario("30 images, 3 classes", 30, 3, 2),
    Scenario("the same, nearly all right", 30, 3, 3.5),
    Scenario("the same, area AP", 30, 3, 3.5, metric="area"),
    Scenario("40 photographs, 5 copies each", 40, 4, 2, copies_per_image=5),
    Scenario("200 images, 40 classes", 200, 40, 2.5, metric="area"),
    Scenario("300 images, 5 labels", 300, 5, 1.5, 0.15),
    Scenario("the same, tied scores, area AP", 300, 5, 1.5, 0.15, "area", round_scores=True),
    Scenario("250 images, 20 labels", 250, 20, 2, 0.07),
    Scenario("4,952 images, 20 labels", 4952, 20, 2.2, 0.07),
]


def simulate_paired_runs(scenario: Scenario, image_count: int, rng: np.random.Generator) -> Iterator[ScoredSplit]:
    """Yield two correlated runs on one test set of `scenario` with `image_count` images. The second is better."""
    class_count = scenario.class_count
    shape = (image_count, class_count)
    if scenario.positive_rate:
        labels = np.where(rng.random(shape) < scenario.positive_rate * np.geomspace(0.4, 2, class_count), 1, -1)
        labels[rng.random(shape) < 0.01] = 0  # difficult
    else:
        labels = 2 * np.eye(class_count, dtype=int)[rng.integers(class_count, size=image_count)] - 1
    first_noise = rng.standard_normal(shape)
    second_noise = NOISE_CORRELATION * first_noise + np.sqrt(1 - NOISE_CORRELATION**2) * rng.standard_normal(shape)
    groups = np.arange(image_count).repeat(scenario.copies_per_image)
    class_names = list(map(str, range(class_count)))
    threshold = scenario.separation / 2 + 0.5
    for noise, separation in ((first_noise, scenario.separation), (second_noise, scenario.separation + 0.1)):
        scores = noise + separation * (labels > 0)
        if scenario.round_scores:
            scores = scores.round()
        scores = scores[groups]
        yield ScoredSplit(
            class_names, labels[groups], scores, groups, scenario.metric, predicted_labels=scores > threshold
        )


def measure_coverage(scenario: Scenario, trial_count: int) -> dict[str, list[float]]:
    """Return, for each metric, the fraction of `trial_count` intervals on `scenario` that contain each true value."""
    rng = np.random.default_rng(0)
    large_image_count = LARGE_SET_SCORE_COUNT // scenario.class_count
    large_runs = simulate_paired_runs(scenario._replace(copies_per_image=1), large_image_count, rng)
    first_metrics, second_metrics = (run.compute_metrics() for run in large_runs)
    large_set_metrics = first_metrics | {"difference": second_metrics["map"] - first_metrics["map"]}
    estimates_by_metric = defaultdict(list)
    for _ in range(trial_count):
        first_run, second_run = simulate_paired_runs(scenario, scenario.image_count, rng)
        bootstraps = first_run.bootstrap_metrics()
        bootstraps["difference"] = (
            replace(second_run, predicted_labels=None).bootstrap_metrics()["map"] - bootstraps["map"]
        )
        for metric_name, bootstrap in bootstraps.items():
            estimates_by_metric[metric_name].append(
                [bootstrap.observed.mean(), *compute_confidence_interval(bootstrap)]
            )
    coverage_by_metric = {}
    for metric_name, estimates in estimates_by_metric.items():
        values, lower_bounds, upper_bounds = np.transpose(estimates)
        coverage_by_metric[metric_name] = [
            np.mean((lower_bounds <= true_value) & (true_value <= upper_bounds))
            for true_value in (values.mean(), large_set_metrics[metric_name])
        ]
    return coverage_by_metric


def format_coverage(fractions: list[float] | None) -> str:
    """Format `fractions` as percentages separated by slashes, or as "-" if it is None."""
    if fractions is None:
        return "-"
    return " / ".join(f"{100 * fraction:.0f}" for fraction in fractions)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=400, help="the number of simulated test sets per row")
    parser.add_argument("cases", type=int, nargs="*", help="zero-based indices of the table rows [default: all]")
    arguments = parser.parse_args()
    metric_names = ("map", "difference", "accuracy", "mean_class_accuracy", "f1")
    rows = [["test set", "mAP", "difference in mAP", "accuracy", "mean class accuracy", "F1"]]
    for index in arguments.cases or range(len(SCENARIOS)):
        coverage_by_metric = measure_coverage(SCENARIOS[index], arguments.trials)
        cells = [format_coverage(coverage_by_metric.get(name)) for name in metric_names]
        rows.append([SCENARIOS[index].name, *cells])
    print(TABLE_FORMATTERS["markdown"](rows, []))


if __name__ == "__main__":
    main()
