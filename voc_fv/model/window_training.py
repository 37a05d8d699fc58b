"""The training loop of the window classifiers: several epochs of updates, and a last pass for held-out scores."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import ceil
from typing import Any, NamedTuple

import numpy as np

from voc_fv.backend import Device
from voc_fv.backend.threads import limit_blas_to_one_thread
from voc_fv.classifiers.folds import DEFAULT_FOLD_COUNT
from voc_fv.classifiers.window_classifier import FoldClassifiers, WindowExamples, compute_fold_offsets, mine_examples
from voc_fv.encoders.windows import Windows
from voc_fv.model.executor import Task
from voc_fv.model.window_encoder import WindowEncoder, create_best_window_scorer

# The images of a batch are mined in parallel, with the classifiers from before the batch. The batch size must not
# depend on the number of workers, or the result would.
MAX_BATCH_SIZE = 48
MIN_BATCHES_PER_EPOCH = 16
BIAS_SAMPLE_SIZE = 100  # the number of images on which the mean classifier's bias is corrected
# The checkpoint keys of the arrays of `WindowExamples`, in the order of its fields.
EXAMPLE_KEYS = ("windows", "classes", "signs", "coefficients")

# (task, calls) -> results, in order. Each call is a training image's index, followed by further arguments for the task.
MapImages = Callable[[Task, list[tuple]], Iterator[Any]]
EncoderFactory = Callable[[], WindowEncoder]


class WindowTargets(NamedTuple):
    """The supervision for N training images."""

    labels: np.ndarray  # (N, C)
    positive_windows: Sequence[dict[int, list[int]]]  # for each image, the windows that match its boxes, by class
    folds: np.ndarray  # (N,)


class WindowBatch(NamedTuple):
    rows: list[int]  # indices of training images
    is_training: bool  # false in the last pass, which only computes held-out scores


class _MiningInputs(NamedTuple):
    """One image's arguments for `mine_examples`."""

    previous: WindowExamples
    labels: np.ndarray
    positive_windows: dict[int, list[int]]


class _ImageResult(NamedTuple):
    held_out_scores: np.ndarray  # (C,) the best window's score, without the bias
    examples: WindowExamples
    vectors: np.ndarray  # of the distinct windows among the examples
    vector_rows: np.ndarray  # each example's row in `vectors`


def plan_batches(image_count: int, settings: Windows, rng: np.random.Generator) -> list[WindowBatch]:
    """Return the batches of `settings.passes` epochs and one scoring pass over `image_count` shuffled images."""
    batch_count = min(max(ceil(image_count / MAX_BATCH_SIZE), MIN_BATCHES_PER_EPOCH), image_count)
    schedule = []
    for epoch in range(settings.passes + 1):
        for rows in np.array_split(rng.permutation(image_count), batch_count):
            schedule.append(WindowBatch(rows.tolist(), is_training=epoch < settings.passes))
    return schedule


@dataclass
class WindowTrainingState:
    """The state of training between two batches, from which it can resume."""

    classifiers: FoldClassifiers
    held_out_scores: np.ndarray  # (N, C) from each image's latest batch
    examples: list[WindowExamples]  # for each image
    completed_batch_count: int = 0

    @classmethod
    def create_initial(cls, image_count: int, class_count: int, dim: int) -> "WindowTrainingState":
        """Return the initial state, with zero classifiers for window vectors of `dim` entries."""
        classifiers = FoldClassifiers(
            np.zeros((DEFAULT_FOLD_COUNT, class_count, dim), np.float32), np.zeros((DEFAULT_FOLD_COUNT, class_count))
        )
        held_out_scores = np.zeros((image_count, class_count), np.float32)
        return cls(classifiers, held_out_scores, [WindowExamples.create_empty()] * image_count)

    def get_stored_values(self) -> dict[str, Any]:
        """Return the contents of a checkpoint, by stored key."""
        example_arrays = [np.concatenate(arrays) for arrays in zip(*self.examples, strict=True)]
        return {
            "weights": self.classifiers.weights,
            "biases": self.classifiers.biases,
            **dict(zip(EXAMPLE_KEYS, example_arrays, strict=True)),
            "held_out": self.held_out_scores,
            "ends": np.cumsum([len(examples.windows) for examples in self.examples]),
            "done": self.completed_batch_count,
        }

    @classmethod
    def read(cls, read_value: Callable[[str], Any]) -> "WindowTrainingState":
        """Restore the state from a checkpoint. `read_value` returns the value of a stored key."""
        image_boundaries = read_value("ends")[:-1]
        split_arrays = [np.split(read_value(key), image_boundaries) for key in EXAMPLE_KEYS]
        examples = [WindowExamples(*arrays) for arrays in zip(*split_arrays, strict=True)]
        classifiers = FoldClassifiers(read_value("weights"), read_value("biases"))
        return cls(classifiers, read_value("held_out"), examples, int(read_value("done")))

    def process_batch(
        self,
        batch: WindowBatch,
        targets: WindowTargets,
        c: float,
        create_encoder: EncoderFactory,
        map_images: MapImages,
    ) -> None:
        """Score the images of `batch`, and update the classifiers on their mined examples if it is a training batch.

        Parameters
        ----------
        batch : the next of `plan_batches`
        targets : of the whole training set
        c : the inverse regularization strength
        create_encoder : called where the images are encoded, which may be another process
        map_images : runs a task over training images
        """
        snapshot = FoldClassifiers(self.classifiers.weights.copy(), self.classifiers.biases.copy())
        calls = []
        for row in batch.rows:
            mining_inputs = None
            if batch.is_training:
                mining_inputs = _MiningInputs(self.examples[row], targets.labels[row], targets.positive_windows[row])
            calls.append((row, int(targets.folds[row]), mining_inputs))
        task = partial(_create_image_processor, create_encoder, snapshot)
        with limit_blas_to_one_thread():
            for row, result in zip(batch.rows, map_images(task, calls), strict=True):
                self.held_out_scores[row] = result.held_out_scores
                self.examples[row] = self.classifiers.fit_image(
                    result.examples, result.vectors, result.vector_rows, targets.folds[row], c
                )
        self.completed_batch_count += 1

    def compute_result(
        self, targets: WindowTargets, create_encoder: EncoderFactory, map_images: MapImages
    ) -> dict[str, np.ndarray]:
        """Return the mean classifier and the held-out scores, by stored key. The arguments are as for `process_batch`.

        Both are shifted so that an image without the class scores about zero.
        """
        offsets = compute_fold_offsets(self.held_out_scores, targets.labels, targets.folds)
        weights = self.classifiers.weights.mean(axis=0)
        biases = self._estimate_averaging_gap(weights, targets, create_encoder, map_images) - offsets.mean(axis=0)
        held_out_scores = self.held_out_scores - offsets[targets.folds]
        return {"weights": weights, "biases": biases, "held_out": held_out_scores.astype(np.float32)}

    def _estimate_averaging_gap(
        self, mean_weights: np.ndarray, targets: WindowTargets, create_encoder: EncoderFactory, map_images: MapImages
    ) -> np.ndarray:
        """Return how much lower (C,) negative images score under `mean_weights` than under the folds' classifiers.

        Each fold's classifier has its own best window, and the mean of maxima exceeds the maximum of the mean.
        """
        rows = np.unique(np.linspace(0, len(targets.labels) - 1, BIAS_SAMPLE_SIZE).astype(int)).tolist()
        task = partial(create_best_window_scorer, create_encoder, np.vstack([*self.classifiers.weights, mean_weights]))
        scores = np.reshape(list(map_images(task, [(row,) for row in rows])), (len(rows), DEFAULT_FOLD_COUNT + 1, -1))
        gaps = scores[:, :-1].mean(axis=1) - scores[:, -1]
        is_negative = targets.labels[rows] < 0
        return (is_negative * gaps).sum(axis=0) / is_negative.sum(axis=0).clip(1)


def _create_image_processor(
    create_encoder: EncoderFactory, classifiers: FoldClassifiers, _device: Device
) -> Callable[..., _ImageResult]:
    """Return `_process_image` with its first two arguments bound. With these two bound, this is a `Task`."""
    return partial(_process_image, create_encoder(), classifiers)


def _process_image(
    encoder: WindowEncoder,
    classifiers: FoldClassifiers,
    image: np.ndarray,
    fold: int,
    mining_inputs: _MiningInputs | None,
) -> _ImageResult:
    """Score `image` with the `classifiers` that hold out its `fold`, and mine its examples if given `mining_inputs`."""
    grids = encoder.encode_cells(image)
    if mining_inputs:
        flat_scores = encoder.score_windows(grids, classifiers.weights.reshape(-1, encoder.dim))
        scores = flat_scores.reshape(-1, *classifiers.biases.shape)  # (windows, folds, C)
        held_out_scores = scores[:, fold]
        examples = mine_examples(scores + classifiers.biases, fold, *mining_inputs)
    else:
        held_out_scores = encoder.score_windows(grids, classifiers.weights[fold])
        examples = WindowExamples.create_empty()
    window_indices, vector_rows = np.unique(examples.windows, return_inverse=True)
    vectors = encoder.compute_vectors(grids, window_indices)
    return _ImageResult(held_out_scores.max(axis=0), examples, vectors, vector_rows)
