"""The `compare` command: reads the scores of finished runs, and verifies that they share their test images."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from voc_fv import store
from voc_fv.classifiers.ranking import Metric
from voc_fv.datasets.path_names import strip_extension
from voc_fv.errors import DataError, StageError
from voc_fv.evaluation.comparison import compute_run_differences
from voc_fv.evaluation.scored_split import ScoredSplit
from voc_fv.sources import has_item_suffix


@dataclass(frozen=True)
class FinishedRun:
    """The contents of the scores.h5 in `work_directory`."""

    work_directory: Path
    image_ids: list[str]
    image_keys: list[bytes]  # what pairs the test images of two runs: their content digests, or their names
    score_set: ScoredSplit


def compare_runs(work_directories: Sequence[Path], metric: Metric | None, by_name: bool) -> list[dict[str, Any]]:
    """Return a record for each of `work_directories`, with its metrics and its paired differences from the first.

    If `metric` is None, all runs must have the same metric. If `by_name`, the test images are paired by their names
    instead of their contents.
    """
    runs = [_read_run(directory, by_name) for directory in work_directories]
    baseline = runs[0]
    if not metric:
        metric = baseline.score_set.metric
        for run in runs:
            if run.score_set.metric != metric:
                raise StageError(
                    f"{baseline.work_directory} was scored by the metric {metric}, and {run.work_directory} by "
                    f"{run.score_set.metric}. Choose one with --metric."
                )
    score_sets = [replace(_align_scores(run, baseline), metric=metric) for run in runs]
    return compute_run_differences([str(directory) for directory in work_directories], score_sets)


def _read_run(directory: Path, by_name: bool) -> FinishedRun:
    """Read the scores.h5 in `directory`. If `by_name`, an image's key is its name without the file suffix."""
    path = directory / "scores.h5"
    if not path.is_file():
        raise StageError(f"{directory}: has no scores.h5. Pass the work directory of a finished `run` or `eval MODEL`.")
    with store.open_stage_file(path) as file:
        if "digests" not in file:
            raise StageError(
                f"{path}: written by vocfv 0.3.0 or earlier, which stored no labels or image digests. "
                f"Repeat the run with --work {directory}, then compare again."
            )
        score_set: ScoredSplit | None = file.read_record(ScoredSplit) if "labels" in file else None
        image_ids = file.read("ids")
        image_keys = file.read("digests").tolist()
    if score_set is None or not score_set.classes_with_ap:
        raise DataError(f"{directory}: its test images have no labels, so there is nothing to compare.")
    if by_name:
        names = [strip_extension(image_id) if has_item_suffix(image_id) else image_id for image_id in image_ids]
        image_keys = [name.encode() for name in names]
    return FinishedRun(directory, image_ids, image_keys, score_set)


def _align_scores(run: FinishedRun, baseline: FinishedRun) -> ScoredSplit:
    """Return the scores of `run` with the class order and the group indices of `baseline`.

    Raises `DataError` if the two differ in their classes, test images or labels.
    """
    score_set = run.score_set
    classes = baseline.score_set.classes
    run_names = f"{baseline.work_directory} and {run.work_directory}"
    if unshared_classes := sorted(set(classes) ^ set(score_set.classes)):
        owner = baseline if unshared_classes[0] in classes else run
        raise DataError(f"{run_names} have different classes: only {owner.work_directory} has '{unshared_classes[0]}'.")
    _check_images_included(baseline, run, run_names)
    _check_images_included(run, baseline, run_names)

    assert score_set.labels is not None and baseline.score_set.labels is not None  # `_read_run` requires labels
    columns = [score_set.classes.index(name) for name in classes]
    labels = score_set.labels[:, columns]
    baseline_label_counts = _count_image_labels(baseline.image_keys, baseline.score_set.labels)
    if mismatches := _count_image_labels(run.image_keys, labels) - baseline_label_counts:
        example_key, _ = next(iter(mismatches))
        example_id = run.image_ids[run.image_keys.index(example_key)]
        raise DataError(
            f"{run_names} have different labels for {mismatches.total()} of their images, such as '{example_id}'."
        )
    group_by_key = dict(zip(baseline.image_keys, baseline.score_set.groups, strict=True))
    return replace(
        score_set,
        classes=classes,
        labels=labels,
        scores=score_set.scores[:, columns],
        groups=np.array([group_by_key[key] for key in run.image_keys]),
        predicted_labels=None if score_set.predicted_labels is None else score_set.predicted_labels[:, columns],
    )


def _check_images_included(run: FinishedRun, other_run: FinishedRun, run_names: str) -> None:
    """Raise a `DataError` that begins with `run_names` if `run` has a test image that `other_run` lacks."""
    if extra_keys := Counter(run.image_keys) - Counter(other_run.image_keys):
        example_id = run.image_ids[run.image_keys.index(next(iter(extra_keys)))]
        raise DataError(
            f"{run_names} were tested on different images: {extra_keys.total()} of the {len(run.image_ids)} in "
            f"{run.work_directory}, such as '{example_id}', are not in the other. To score a model on other images: "
            "vocfv eval MODEL --data DIR --work DIR. If the files differ only in type, such as an image and its "
            "features, add --by-name."
        )


def _count_image_labels(image_keys: list[bytes], labels: np.ndarray) -> Counter[tuple[bytes, bytes]]:
    """Count the pairs of an entry of `image_keys` and the bytes of its row of the (N, C) `labels`."""
    label_rows = [bytes(row) for row in labels.astype(np.int8, order="C")]
    return Counter(zip(image_keys, label_rows, strict=True))
