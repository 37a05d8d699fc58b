"""The `sweep` command: evaluates many configs on a validation split, running each stage that they share only once."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from voc_fv.config import Config
from voc_fv.errors import ClusterError, DataError, StageError, VocfvError, raise_if_problems
from voc_fv.evaluation.bootstrap import BootstrapDistribution
from voc_fv.evaluation.scored_split import ScoredSplit
from voc_fv.evaluation.sweep_summary import add_row_summaries
from voc_fv.workflow.experiment import Experiment
from voc_fv.workflow.outputs import get_test_groups
from voc_fv.workflow.run_context import SWEEP_DIRECTORY, RunContext
from voc_fv.workflow.runner import open_experiment, update_targets
from voc_fv.workflow.stages.evaluate import score_test_split

log = logging.getLogger(__name__)

TrialSettings = tuple[tuple[str, str], ...]  # each swept key, and its value as YAML


def run_sweep(name: str, trials: Mapping[TrialSettings, Config], context: RunContext) -> list[dict[str, Any]]:
    """Evaluate each config of `trials`, and return one record per trial, sorted by descending validation mAP.

    Failed trials come last, with an `error` and no metrics. `name` is the name of the base config.
    """
    trial_context = replace(
        context,
        work_directory=context.work_directory / SWEEP_DIRECTORY,
        cache_directory=context.network_output_directory,
        uses_key_directories=True,
    )
    successes = []
    failures = []
    with open_experiment(name, next(iter(trials.values())), context, for_tuning=True) as base_experiment:
        dataset = base_experiment.dataset
        scan_result = base_experiment.data.scan_result
        if dataset.test.labels is None or not (dataset.test.labels > 0).any():
            raise DataError(f"{dataset.root}: there are no labelled images to validate on.")
        trial_context.work_directory.mkdir(exist_ok=True)
        groups = get_test_groups(dataset, scan_result)
        for number, (trial_settings, config) in enumerate(trials.items(), 1):
            description = " ".join(f"{key}={value}" for key, value in trial_settings)
            log.info("Trial %d of %d: %s", number, len(trials), description)
            try:
                trial = Experiment(name, config, trial_context, dataset, scan_result)
                # All trials are compared on the same items, so a trial must not skip an item that the others use.
                trial_problems = trial.data.scan_result.errors
                raise_if_problems(
                    [problem for path, problem in trial_problems.items() if path not in scan_result.errors]
                )
                base_experiment.log_warnings(trial.data.warnings)
                metrics, bootstrap_map = _evaluate_trial(trial, groups)
            except ClusterError:
                raise
            except (VocfvError, MemoryError) as error:
                log.warning("Trial %d failed: %s", number, error)
                failures.append(
                    {"settings": dict(trial_settings), "map": None, "error": str(error) or "Out of memory."}
                )
            else:
                log.info("Trial %d: mAP %.4f", number, metrics["map"])
                successes.append(({"settings": dict(trial_settings), **metrics}, bootstrap_map))
    if not successes:
        raise StageError(f"Every trial failed. The first: {failures[0]['error']}")
    return sorted(add_row_summaries(successes), key=lambda record: -record["map"]) + failures


def _evaluate_trial(experiment: Experiment, groups: np.ndarray) -> tuple[dict[str, Any], BootstrapDistribution]:
    """Train `experiment`, and return its validation metrics and the bootstrap distribution of its mAP.

    `groups` holds the (N,) group of each validation image, which is the unit of resampling.
    """
    update_targets(experiment, list(experiment.graph.scores.inputs))
    dataset = experiment.dataset
    scores, _ = score_test_split(experiment)
    score_set = ScoredSplit(
        dataset.classes, dataset.test.labels, scores, groups, experiment.metric, dataset.ties_keep_order
    )
    bootstrap_metrics = score_set.bootstrap_metrics()
    metrics = score_set.compute_metrics() | score_set.compute_intervals(bootstrap_metrics)
    metrics |= {"split": dataset.test.name, "training_images": len(dataset.train)}
    return metrics, bootstrap_metrics["map"]
