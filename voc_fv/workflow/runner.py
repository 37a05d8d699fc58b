"""Locks a work directory and builds its stale targets."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from voc_fv.config import Config
from voc_fv.datasets import Dataset, load_dataset
from voc_fv.datasets.file_scanner import FileScanner
from voc_fv.datasets.holdout import Holdout
from voc_fv.errors import StageError, raise_if_problems
from voc_fv.evaluation.results import read_results
from voc_fv.support.files import format_bytes, get_partial_path, is_same_filesystem, lock_directory, require_disk_space
from voc_fv.workflow.build import Build
from voc_fv.workflow.dataset_record import find_conflicting_dataset
from voc_fv.workflow.experiment import Experiment
from voc_fv.workflow.manifest import Manifest
from voc_fv.workflow.resource_estimation import estimate_stage_file_bytes, estimate_uncached_output_bytes
from voc_fv.workflow.run_context import RunContext
from voc_fv.workflow.stages import extract
from voc_fv.workflow.stages.registry import STAGE_MODULES
from voc_fv.workflow.targets import Target

log = logging.getLogger(__name__)

SKIP_BAD_IMAGES_HINT = "To skip such images, add: --set data.skip_bad_images=true"


@contextmanager
def open_experiment(
    name: str, config: Config, context: RunContext, protect_model: bool = False, for_tuning: bool = False
) -> Iterator[Experiment]:
    """Lock the work directory and yield an experiment. Any problem with the data is raised before a stage runs.

    Parameters
    ----------
    name : the name of `config`, for the results
    config, context : the settings, and the directories and executor
    protect_model : raise `StageError` if the work directory has a model that was trained on another data set
    for_tuning : evaluate on a validation split instead of the test split
    """
    dataset, holdout = read_dataset(config, context, for_tuning)
    if dataset.problems:
        for warning in dataset.warnings:
            log.warning("%s", warning)  # it may explain a problem
        raise_if_problems(dataset.problems)
    with lock_directory(context.work_directory):
        Manifest(context.work_directory).save()  # this also excludes the directory from data set scans
        scan_result = holdout.scanner.scan_dataset(dataset)
        holdout.scanner.save_cache()
        dataset = holdout.grouper.group_dataset(dataset, scan_result, config.data)
        holdout.grouper.save_cache()
        experiment = Experiment(name, config, context, dataset, scan_result)
        if not config.data.skip_bad_images:
            raise_if_problems(list(experiment.data.scan_result.errors.values()), SKIP_BAD_IMAGES_HINT)
        experiment.log_warnings(experiment.data.warnings)
        raise_if_problems(experiment.dataset.find_training_problems())
        if protect_model:
            _check_same_dataset(experiment)
        holdout.save_assignments()
        log_dataset_summary(experiment.dataset)
        yield experiment


def read_dataset(config: Config, context: RunContext, for_tuning: bool = False) -> tuple[Dataset, Holdout]:
    """Return the data set of `config`, and the splitter that holds its file caches. No file is written.

    If `for_tuning`, the test split is a validation split.
    """
    scanner = FileScanner(context.executor.device.workers, context.work_directory)
    holdout = Holdout(scanner, config.data.split_seed, config.data.test_fraction, context.work_directory)
    return load_dataset(config.data, holdout, for_tuning, config.source), holdout


def log_dataset_summary(dataset: Dataset) -> None:
    """Log the sizes of the splits of `dataset`, and its groups if it has any."""
    log.info("Data: %s", dataset.format_summary())
    if dataset.grouping.has_groups:
        log.info("Groups: %s", dataset.grouping.describe())


def run_pipeline(experiment: Experiment) -> dict[str, Any]:
    """Update the model and the results of `experiment`, and return the contents of results.json."""
    goals = [target for target in experiment.graph.targets if not target.stage_properties.is_intermediate]
    update_targets(experiment, goals)
    return load_results(experiment)


def load_results(experiment: Experiment) -> dict[str, Any]:
    """Return the contents of the results.json of `experiment`, and log its warnings."""
    results = read_results(experiment.work_directory)
    experiment.log_warnings(results["warnings"])
    return results


def update_targets(experiment: Experiment, goals: list[Target]) -> None:
    """Build the stale targets among `goals`, and the stale inputs that they require."""
    stale_targets = experiment.find_stale_targets(goals)
    if not stale_targets:
        log.info("Everything in %s is up to date.", experiment.work_directory)
        return
    experiment.manifest.check_replaceable(path for target in stale_targets for path in _list_written_paths(target))
    experiment.config.check_networks()
    for directory, byte_count in _check_disk_space(experiment, stale_targets).items():
        if byte_count > 0:
            log.info("Disk: this run adds %s to %s", format_bytes(byte_count), directory)
    while stale_targets:
        _build_and_log(experiment, stale_targets[0], experiment.get_stale_reason(stale_targets[0]))
        stale_targets = experiment.find_stale_targets(goals)  # rebuilding a file can change the lineage of later ones


def run_stage(
    experiment: Experiment, stage: str, format_command: Callable[[str], str], store_all_descriptors: bool = False
) -> None:
    """Build the stale targets of `stage`. Raises `StageError` if one of their inputs is stale.

    `format_command` returns the command line that runs a given stage, for that error's message.
    `store_all_descriptors` is the option `--all`, which only the `extract` stage has.
    """
    targets = [target for target in experiment.graph.targets if target.stage == stage]
    if not targets:
        log.info("%s: this config has no such stage", stage)
    for target in targets:
        stale_reason = experiment.get_stale_reason(target)
        if not stale_reason and store_all_descriptors and not extract.has_all_descriptors(experiment, target.path):
            stale_reason = "only a sample"
        if not stale_reason:
            log.info("%s: %s is up to date", stage, target.path)
            continue
        _check_inputs_up_to_date(experiment, target, format_command)
        experiment.config.check_networks()
        _check_disk_space(experiment, targets)
        _build_and_log(experiment, target, stale_reason, store_all_descriptors)


def _check_same_dataset(experiment: Experiment) -> None:
    """Raise `StageError` if the work directory has a model of another data set: all share one default directory."""
    label_digests = experiment.data.compute_label_digests()
    if other_root := find_conflicting_dataset(experiment.manifest, experiment.dataset.root, label_digests):
        directory = experiment.work_directory
        raise StageError(
            f"{directory} holds a model of other images, trained on {other_root}. "
            f"Use another --work directory for this data set, or pass --work {directory} to replace that model."
        )


def _check_inputs_up_to_date(experiment: Experiment, target: Target, format_command: Callable[[str], str]) -> None:
    """If an input of `target` is stale, raise a `StageError` that lists the commands to run, from `format_command`."""
    stale_inputs = experiment.find_stale_targets(target.get_required_inputs())
    if not stale_inputs:
        return
    stale_stages = dict.fromkeys(stale_input.stage for stale_input in stale_inputs)
    commands = "".join(f"\n  {format_command(stage)}" for stage in stale_stages)
    raise StageError(
        f"{stale_inputs[0].path} is {experiment.get_stale_reason(stale_inputs[0])}. Run this first:{commands}\n"
        f"Or run every stage that is out of date: {format_command('run')}"
    )


def _check_disk_space(experiment: Experiment, targets: list[Target]) -> dict[Path, int]:
    """Return the bytes that building `targets` adds to each directory. Raises `StageError` if they do not fit."""
    new_targets = [target for target in targets if not (target.path.exists() or get_partial_path(target.path).exists())]
    bytes_by_directory = Counter({experiment.work_directory: estimate_stage_file_bytes(experiment, new_targets)})
    reads_images = any(target.stage in ("extract", "encode") for target in targets)
    if reads_images and (output_bytes := estimate_uncached_output_bytes(experiment)):
        bytes_by_directory[experiment.context.cache_directory or experiment.work_directory] += output_bytes
    for directory in bytes_by_directory:
        same_disk_bytes = [count for other, count in bytes_by_directory.items() if is_same_filesystem(directory, other)]
        require_disk_space(directory, sum(same_disk_bytes))
    return bytes_by_directory


def _list_written_paths(target: Target) -> list[Path]:
    """Return the paths of the stage file, the checkpoint and the text outputs of `target`."""
    return [target.path, get_partial_path(target.path), *target.outputs]


def _build_and_log(
    experiment: Experiment, target: Target, stale_reason: str, store_all_descriptors: bool = False
) -> None:
    """Run the stage of `target`, and log `stale_reason`, the warnings and the duration."""
    if target.stage_properties.is_distributed:
        experiment.executor.check_workers()
        build = Build(target, experiment.executor.description)
    else:
        build = Build(target, experiment.device.description)
    target.path.parent.mkdir(parents=True, exist_ok=True)
    if stale_reason != "missing":
        log.info("%s: %s is %s", build.label, target.path.name, stale_reason)
    experiment.manifest.prepare_to_write(_list_written_paths(target))
    if store_all_descriptors:
        extract.build_target(experiment, build, store_all_descriptors=True)
    else:
        STAGE_MODULES[target.stage].build_target(experiment, build)
    experiment.log_warnings(build.create_header().warnings)
    log.info("%s: wrote %s in %.1f s", build.label, target.path, build.elapsed_seconds)
