"""The `score` command: the metrics of result files in the devkit's format, which any program may have written."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from voc_fv.classifiers.ranking import Metric
from voc_fv.datasets import DataSettings, load_split
from voc_fv.datasets.holdout import Holdout
from voc_fv.datasets.result_files import read_scores
from voc_fv.errors import StageError
from voc_fv.evaluation.results import read_group_indices, read_results
from voc_fv.evaluation.scored_split import ScoredSplit

# The keys of the config's `data` section that determine the labels of a split.
TABLE_SETTINGS = ("path_column", "label_column", "class_columns", "split_column", "label_separator")
SPLIT_SETTINGS = ("train", "test", "cross_validate", "group_column", "group_pattern", "duplicates")
LABEL_SETTINGS = ("layout", "classes", "ignore", *TABLE_SETTINGS, *SPLIT_SETTINGS)


def score_files(
    results_directory: Path, data_root: Path, split_name: str | None, metric: Metric | None
) -> dict[str, Any]:
    """Return the metrics of the result files in `results_directory`, against the labels of the data set at `data_root`.

    If the parent directory has a results.json, it supplies the data settings and the default `split_name`. Otherwise
    the default is "test". If `metric` is None, the data set's default is used.
    """
    work_directory = results_directory.absolute().parent
    data_settings = {}
    is_cross_validated = False
    with suppress(OSError, StageError, KeyError, TypeError):
        results = read_results(work_directory)
        data_settings = {key: value for key, value in results["settings"]["data"].items() if key in LABEL_SETTINGS}
        if not split_name:
            has_test_files = any(results_directory.glob("comp?_cls_test_*"))
            if results["split"].startswith("test_") or not has_test_files:
                split_name = results["split"]
        is_cross_validated = results["cross_validated"] and split_name == results["split"]
    layout, classes, split = load_split(
        DataSettings(root=str(data_root), **data_settings),
        split_name or "test",
        Holdout.from_work_directory(work_directory),
    )
    score_set = ScoredSplit(
        classes,
        split.labels,
        read_scores(results_directory, split, classes),
        read_group_indices(work_directory, split.ids),
        metric or layout.metric,
        layout.ties_keep_order,
        cross_validated=is_cross_validated,
    )
    return score_set.compute_results() | {"split": split.name}
