"""Benchmarks the confidence intervals on synthetic scores, at the sizes of VOC 2007 and ImageNet's validation set."""

from functools import partial

import numpy as np
from harness import measure_time

from benchmarks.inputs import BenchmarkContext
from voc_fv.evaluation.scored_split import ScoredSplit


def run_interval_benchmarks(context: BenchmarkContext):
    """Time the bootstrap and the confidence intervals of all metrics."""
    rng = np.random.default_rng(0)
    voc_labels = np.where(rng.random((4952, 20)) < 0.07, 1, -1)
    imagenet_labels = 2 * np.eye(1000, dtype=np.int8)[np.arange(50_000) % 1000] - 1
    for labels, separation, max_seconds in ((voc_labels, 2, 2), (imagenet_labels, 4, 30)):
        scores = rng.standard_normal(labels.shape, np.float32) + np.float32(separation) * (labels > 0)
        image_count, class_count = labels.shape
        class_names = list(map(str, range(class_count)))
        run = ScoredSplit(
            class_names, labels, scores, np.arange(image_count), "voc07", predicted_labels=scores > separation - 0.5
        )
        seconds = measure_time(partial(_bootstrap_all_intervals, run))
        label = f"Intervals, {image_count:,} images x {class_count:,} classes"
        context.table.check_at_most(label, seconds, max_seconds, "s")


def _bootstrap_all_intervals(run: ScoredSplit):
    """Return the bootstrap confidence interval of every metric of `run`."""
    return run.compute_intervals(run.bootstrap_metrics())
