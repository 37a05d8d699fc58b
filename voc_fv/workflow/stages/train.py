"""The `train` stage: a linear classifier for each class, with its threshold and its probability calibration."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from voc_fv import store
from voc_fv.images.packed_hashes import pack_hashes
from voc_fv.model.embedder import create_training_encodings
from voc_fv.model.training import TrainingItems, WindowClassifier, find_training_warnings, train_model
from voc_fv.workflow.build import Build
from voc_fv.workflow.dataset_record import record_dataset
from voc_fv.workflow.experiment import Experiment
from voc_fv.workflow.stages.encode_folds import open_fold_encodings
from voc_fv.workflow.targets import Target


def estimate_file_bytes(experiment: Experiment, target: Target) -> int:
    """Return the size of model.h5. Its vocabularies are about as large as four float32 weight vectors."""
    config = experiment.config
    class_count = len(experiment.dataset.classes)
    return 4 * (class_count + 4) * config.vector_dim + 4 * class_count * config.window_dim


def build_target(experiment: Experiment, build: Build) -> None:
    """Train the model on the stored training encodings, and write it to `build.target`."""
    data = experiment.data
    dataset = experiment.dataset
    channels = experiment.graph.channels
    items = TrainingItems(
        [data.get_shape(path) for path in dataset.train.paths],
        data.get_blank_mask(dataset.train),
        data.get_digests(dataset.train),
        pack_hashes([data.scan_result.images[path].fingerprint for path in dataset.train.paths]),
    )
    window_classifier = None
    if window_target := experiment.graph.window_classifier:
        with store.open_stage_file(window_target.path) as file:
            window_classifier = WindowClassifier(file.read("weights"), file.read("biases"), file.read("held_out"))
    fitted_channels = {name: channel.read_fitted_channel() for name, channel in channels.items()}
    first_channel = next(iter(channels.values()))
    log_likelihoods = first_channel.read_log_likelihoods()
    with (
        open_vectors([channel.train_encodings for channel in channels.values()]) as raw_vectors,
        open_fold_encodings(experiment) as fold_encodings,
    ):
        encodings = create_training_encodings(fitted_channels, raw_vectors, experiment.device)
        model = train_model(
            experiment.config,
            dataset.classes,
            items,
            data.fold_plan,
            encodings,
            fold_encodings,
            log_likelihoods,
            window_classifier,
        )
    for warning in find_training_warnings(model, items, data.fold_plan.labels):
        build.add_warning(warning)
    build.save_fitted_arrays(model.get_stored_values())
    record_dataset(experiment.manifest, dataset.root, data.compute_label_digests())


@contextmanager
def open_vectors(targets: list[Target]) -> Iterator[list[np.ndarray]]:
    """Yield the (N, D) dataset "vectors" of each of `targets`. Rows are read from the file when they are sliced."""
    with ExitStack() as stack:
        files = [stack.enter_context(store.open_stage_file(target.path)) for target in targets]
        yield [file["vectors"] for file in files]
