"""The `check` command: lists every problem with the data, and estimates a run's resources. It writes no file."""

import time

import numpy as np

from voc_fv.config import Config
from voc_fv.datasets import Dataset
from voc_fv.errors import DataError
from voc_fv.evaluation.formatting import format_aligned_table
from voc_fv.support.files import format_bytes, get_free_bytes
from voc_fv.workflow.experiment import Experiment
from voc_fv.workflow.resource_estimation import (
    estimate_memory_bytes,
    estimate_network_output_bytes,
    estimate_run_seconds,
    estimate_stage_file_bytes,
)
from voc_fv.workflow.run_context import RunContext
from voc_fv.workflow.runner import read_dataset
from voc_fv.workflow.stages.extract import count_sample_rows


def check_experiment(name: str, config: Config, context: RunContext) -> tuple[str, bool]:
    """Return a text report on running `config` (named `name`) in `context`, and whether the run can start."""
    config.check_networks()
    start_time = time.perf_counter()
    dataset, holdout = read_dataset(config, context)
    scan_result = holdout.scanner.scan_dataset(dataset)
    dataset = holdout.grouper.group_dataset(dataset, scan_result, config.data)
    experiment = Experiment(name, config, context, dataset, scan_result)
    scan_result = experiment.data.scan_result
    scan_seconds = time.perf_counter() - start_time

    problems = dataset.problems + experiment.dataset.find_training_problems()
    warnings = _list_warnings(experiment)
    if config.data.skip_bad_images:
        warnings += scan_result.errors.values()
    else:
        problems += scan_result.errors.values()

    device_description = experiment.device.description
    if not context.executor.is_local:
        device_description += ", without the cluster"
    resource_rows = [("device", device_description)]
    resource_rows += experiment.source.describe_preprocessing(scan_result.images.values())
    if experiment.dataset.train and experiment.dataset.test:
        try:
            resource_rows += _estimate_resources(experiment, scan_seconds)
        except DataError as error:
            problems.append(f"{dataset.root}: {error}")

    sections = [dataset.format_summary()]
    if dataset.grouping.has_groups:
        sections.append(f"Groups: {dataset.grouping.describe()}")
    sections += [_format_class_counts(experiment.dataset), format_aligned_table(resource_rows, left_column_count=2)]
    if warnings:
        sections.append(_format_list("Warnings", warnings))
    sections.append(_format_list("Problems", problems) if problems else "No problems found.")
    return "\n\n".join(sections), not problems


def _list_warnings(experiment: Experiment) -> list[str]:
    """Return the data set's warnings, every image diagnostic, and a warning for each image that has no patch."""
    data = experiment.data
    warnings = list(experiment.dataset.warnings)
    for cases in data.diagnostics.values():
        warnings += cases
    paths = list(data.scan_result.images)
    channel_counts = [data.count_patches(channel.settings, paths) for channel in experiment.graph.channels.values()]
    for path, patch_count in zip(paths, np.sum(channel_counts, axis=0), strict=True):
        if not patch_count:
            warnings.append(f"{path}: {experiment.source.empty_file_warning}")
    return warnings


def _format_list(title: str, lines: list[str]) -> str:
    """Return `title` with the number of `lines`, followed by the indented lines."""
    return "\n  ".join([f"{title} ({len(lines)}):", *lines])


def _format_class_counts(dataset: Dataset) -> str:
    """Return a table of the number of positive images of each class in each split of `dataset`."""
    splits = (dataset.train, dataset.test)
    rows = [("class", dataset.train.name, dataset.test.name)]
    for class_index, class_name in enumerate(dataset.classes):
        counts = ["-" if split.labels is None else str((split.labels[:, class_index] > 0).sum()) for split in splits]
        rows.append((class_name, counts[0], counts[1]))
    classless_counts = [0 if split.labels is None else (split.labels < 0).all(axis=1).sum() for split in splits]
    if any(classless_counts):
        rows.append(("(no class)", str(classless_counts[0]), str(classless_counts[1])))
    return format_aligned_table(rows)


def _estimate_resources(experiment: Experiment, scan_seconds: float) -> list[tuple[str, str]]:
    """Return table rows with the time, memory and disk space of a run, which also spends `scan_seconds` on scanning.

    Raises `DataError` if the training images have too few descriptors to fit a vocabulary.
    """
    train = experiment.dataset.train
    experiment.executor.check_workers()
    for channel in experiment.graph.channels.values():
        if not channel.reused:
            sample_size = count_sample_rows(experiment, channel)
            channel.settings.check_sample_count(sample_size, f"the {train.name} images", experiment.source)
    seconds = scan_seconds + estimate_run_seconds(experiment)
    disk_bytes = estimate_stage_file_bytes(experiment, experiment.graph.targets)
    disk_bytes += estimate_network_output_bytes(experiment)

    rows = []
    if experiment.config.windows:
        annotated_count = sum(1 for boxes in experiment.data.training_boxes if boxes)
        if annotated_count:
            rows.append(("boxes", f"in {annotated_count} of {len(train)} training images"))
    directory = experiment.work_directory
    return [
        *rows,
        ("time", f"about {seconds / 60:.0f} min" if seconds > 100 else f"about {seconds:.0f} s"),
        ("memory", f"about {format_bytes(estimate_memory_bytes(experiment))}"),
        ("disk", f"{format_bytes(disk_bytes)} in {directory} ({format_bytes(get_free_bytes(directory))} free)"),
    ]
