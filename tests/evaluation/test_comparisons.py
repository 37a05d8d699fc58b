"""Paired comparisons between runs, and between the rows of a sweep."""

import numpy as np
import pytest
from scipy import stats

from voc_fv.evaluation.bootstrap import DRAW_COUNT, BootstrapDistribution
from voc_fv.evaluation.comparison import compute_run_differences, format_comparison_table
from voc_fv.evaluation.scored_split import ScoredSplit
from voc_fv.evaluation.sweep_summary import add_row_summaries, compute_difference_interval, format_sweep_table


def create_scored_split(labels, scores, classes="abc"):
    """Return a split in which each image is its own group, evaluated by area AP."""
    return ScoredSplit(list(classes), labels, scores, np.arange(len(labels)), "area")


def create_constant_distribution(value):
    """Return the bootstrap distribution of an mAP of `value` on so many images that it has no sampling error."""
    return BootstrapDistribution(np.array([value]), np.full((1, DRAW_COUNT), value), np.zeros(1), np.array([1e9]))


def test_paired_interval_detects_a_gain_although_the_unpaired_intervals_overlap(rng):
    labels = np.where(rng.random((400, 3)) < 0.3, 1, -1)
    noise = rng.normal(size=(400, 3))
    runs = [create_scored_split(labels, noise + margin * labels) for margin in (0.5, 0.55, 0.5)]
    baseline, better, identical = compute_run_differences("xyz", runs)
    assert better["map_interval"][0] < baseline["map"]
    assert better["difference_interval"][0] > 0
    assert identical["difference_interval"] == [0, 0]
    assert identical["ap_difference_interval"]["a"] == [0, 0]
    assert f"{better['difference']:+.3f}*" in format_comparison_table([baseline, better], "text").splitlines()[4]
    assert "\n\\* The interval excludes zero" in format_comparison_table([baseline, better], "markdown")


def test_difference_interval_of_two_perfect_runs_has_nonzero_width():
    labels = 2 * np.eye(3, dtype=int)[np.arange(30) % 3] - 1
    runs = [create_scored_split(labels, labels * 1.0), create_scored_split(labels, labels * 2.0)]
    record = compute_run_differences("xy", runs)[1]
    assert record["accuracy_difference_interval"] == pytest.approx([-0.095, 0.095], abs=0.005)


def test_run_and_class_names_are_escaped_in_markdown_and_latex():
    labels = np.array([[1, -1, -1], [-1, 1, -1]])
    run = create_scored_split(labels, labels * 1.0, ["<b>", r"[x]\y~", "*c*"])
    records = compute_run_differences(["my_run", "a|b"], [run, run])
    markdown = format_comparison_table(records, "markdown")
    for expected in (r"| a\|b |", r"| \<b> |", r"| \*c* | - | - |", "\nNo difference is significant"):
        assert expected in markdown
    latex = format_comparison_table(records, "latex")
    for expected in (r"my\_run", r"{[}x]\textbackslash{}y\textasciitilde{}", r"95\% interval"):
        assert expected in latex


def test_difference_interval_without_sampling_error_is_the_paired_t_interval():
    row_maps = [0.50, 0.52, 0.47]
    best_maps = [0.53, 0.53, 0.52]
    row = {seed: create_constant_distribution(value) for seed, value in enumerate(row_maps)}
    best = {seed: create_constant_distribution(value) for seed, value in enumerate(best_maps)}
    expected = stats.ttest_rel(row_maps, best_maps).confidence_interval()
    assert compute_difference_interval(row, best) == pytest.approx(expected, abs=1e-3)


def test_sweep_rows_are_ranked_by_mean_map_over_seeds():
    maps_by_c = {"1": [0.70, 0.50, 0.54], "2": [0.60, 0.61, 0.62], "3": [0.40, 0.42, 0.41]}
    common_fields = {"metric": "area", "images": 9, "split": "val", "training_images": 9}
    trials = [
        ({"settings": {"c": c, "seed": str(seed)}, "map": value} | common_fields, create_constant_distribution(value))
        for c, values in maps_by_c.items()
        for seed, value in enumerate(values)
    ]
    failed_record = {"settings": {"c": "4", "seed": "0"}, "map": None, "error": "No."}
    lines = [line.split() for line in format_sweep_table([*add_row_summaries(trials), failed_record]).splitlines()]
    assert lines[1] == ["2", "3", "0.6100", "0.0100", "best"]
    assert [(line[0], line[-1]) for line in lines[2:5]] == [("1", "tied"), ("3", "worse"), ("4", "failed")]
