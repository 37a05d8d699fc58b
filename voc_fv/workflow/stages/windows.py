"""The `windows` stage: trains the window classifier, then stores each test image's maximum window score per class."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from voc_fv import store
from voc_fv.classifiers.folds import assign_folds
from voc_fv.classifiers.window_classifier import DEFAULT_FOLD_COUNT, select_positive_windows
from voc_fv.datasets.boxes import Box
from voc_fv.encoders.windows import GRID_SIZE, Windows, compute_iou
from voc_fv.model.executor import Task
from voc_fv.model.window_encoder import WindowEncoder, create_best_window_scorer
from voc_fv.model.window_training import WindowTargets, WindowTrainingState, plan_batches
from voc_fv.support.progress import create_progress_bar
from voc_fv.workflow.build import Build
from voc_fv.workflow.experiment import Experiment
from voc_fv.workflow.targets import Target

CHECKPOINT_INTERVAL_SECONDS = 10  # longer than the default, because each checkpoint rewrites all classifiers


def estimate_file_bytes(experiment: Experiment, target: Target) -> int:
    """Return the size of `target`: the test scores, or the classifier's weights and held-out scores."""
    dataset = experiment.dataset
    if target is experiment.graph.window_scores:
        values_per_class = len(dataset.test)
    else:
        values_per_class = len(dataset.train) + experiment.config.window_dim
    return 4 * len(dataset.classes) * values_per_class


def build_target(experiment: Experiment, build: Build) -> None:
    """Write `build.target`, which is either the window classifier or its scores of the test split."""
    settings = experiment.config.windows
    assert settings  # otherwise the graph has no target of this stage
    channels = {name: experiment.graph.channels[name].read_fitted_channel() for name in settings.channels}
    create_encoder = partial(WindowEncoder, settings, channels, experiment.network_outputs)
    if build.target is experiment.graph.window_scores:
        _score_test_windows(experiment, build, create_encoder)
    else:
        _train_classifier(experiment, build, settings, create_encoder)


def _train_classifier(
    experiment: Experiment, build: Build, settings: Windows, create_encoder: Callable[[], WindowEncoder]
) -> None:
    """Train the window classifier, resuming from a checkpoint if there is one, and write it to `build.target`."""
    split = experiment.dataset.train
    assert split.labels is not None  # checked before any stage runs
    class_indices = {name: index for index, name in enumerate(experiment.dataset.classes)}
    rng = np.random.default_rng(experiment.config.seed)
    folds = assign_folds(split.labels, experiment.data.training_groups, rng, DEFAULT_FOLD_COUNT)
    matched_windows = [_match_windows(boxes, class_indices, settings) for boxes in experiment.data.training_boxes]
    ground_truth = WindowTargets(split.labels, matched_windows, folds)

    def map_training_images(task: Task, row_calls: list[tuple]) -> Iterator[Any]:
        path_calls = [(split.paths[row], *arguments) for row, *arguments in row_calls]
        return experiment.executor.map_items(task, experiment.source, path_calls)

    training = build.load_checkpoint(_read_training_state, _describe_training_progress)
    if training is None:
        training = WindowTrainingState.create_initial(len(split), len(class_indices), create_encoder().dim)
    schedule = plan_batches(len(split), settings, rng)
    completed_count = training.completed_batch_count
    for batch in create_progress_bar(
        schedule[completed_count:], build.label, "batches", len(schedule), completed_count
    ):
        training.process_batch(batch, ground_truth, settings.c, create_encoder, map_training_images)
        if build.should_checkpoint(CHECKPOINT_INTERVAL_SECONDS):
            build.save_checkpoint(training.get_stored_values())
    build.save_fitted_arrays(training.compute_result(ground_truth, create_encoder, map_training_images))


def _read_training_state(file: store.StageFile) -> WindowTrainingState:
    """Read the training state from the checkpoint `file`."""
    return WindowTrainingState.read(file.read)


def _describe_training_progress(training: WindowTrainingState) -> str:
    """Return the number of batches that `training` has completed, for the log."""
    return f"{training.completed_batch_count} batches"


def _match_windows(boxes: list[Box], class_indices: dict[str, int], settings: Windows) -> dict[int, list[int]]:
    """Return the indices of the windows of `settings` that match one image's `boxes`, by class index."""
    grid_coordinates = GRID_SIZE * np.reshape([box[1:] for box in boxes], (-1, 4))
    box_classes = np.array([class_indices[box.name] for box in boxes], int)
    return select_positive_windows(compute_iou(grid_coordinates, settings.rectangles), box_classes)


def _score_test_windows(experiment: Experiment, build: Build, create_encoder: Callable[[], WindowEncoder]) -> None:
    """Write the (N, C) maximum window scores of the test split to `build.target`."""
    split = experiment.dataset.test
    assert experiment.graph.window_classifier  # it is an input of this target
    with store.open_stage_file(experiment.graph.window_classifier.path) as file:
        weights = file.read("weights")

    def compute_scores(start_row: int) -> Iterator[np.ndarray]:
        batch = experiment.create_batch(split.paths[start_row:])
        return batch.map(partial(create_best_window_scorer, create_encoder, weights))

    build.save_rows((len(split), len(weights)), compute_scores, extra_arrays={})
