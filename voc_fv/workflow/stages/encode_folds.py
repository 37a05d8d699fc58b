"""The part of `encode` for a small training set: its vectors under each fold's own PCA and vocabulary.

`FoldPlan.refitted_folds` gives the reason. For each fold F, the file holds the fitted channel under `foldF/`, and
`foldF/vectors` for all training images.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from voc_fv import store
from voc_fv.model.channel import FittedChannel
from voc_fv.model.embedder import Encodings, create_training_encodings
from voc_fv.model.fitting import refit_channel
from voc_fv.support.progress import create_progress_bar
from voc_fv.workflow.build import Build
from voc_fv.workflow.experiment import Experiment
from voc_fv.workflow.graph import ChannelTargets


def estimate_fold_file_bytes(experiment: Experiment, channel: ChannelTargets) -> int:
    """Return the size of the fold encodings of `channel`."""
    rows_per_fold = len(experiment.dataset.train) + 1  # the vocabulary is about as large as one vector
    return 4 * len(experiment.data.refitted_folds) * rows_per_fold * channel.settings.vector_dim


def encode_folds(experiment: Experiment, build: Build) -> None:
    """Write `build.target`, the fold encodings of one channel."""
    channel = experiment.graph.channels[build.target.channel_name]
    batch = experiment.create_batch(experiment.dataset.train.paths)
    shared_fit = channel.read_fitted_channel()
    fitted_arrays: dict[str, Any] = {}
    with store.AppendableFile(build.target.path, estimate_fold_file_bytes(experiment, channel)) as file:
        for fold in create_progress_bar(experiment.data.refitted_folds, build.label, "folds"):
            training_batch = batch.select(np.flatnonzero(experiment.data.fold_plan.folds != fold).tolist())
            fitted = refit_channel(shared_fit, training_batch, channel.extractor, experiment.config.seed)
            fitted_arrays |= {f"fold{fold}/{key}": values for key, values in fitted.get_stored_values().items()}
            for vector in fitted.encode_batch(batch, channel.extractor, channel.settings.augment.train):
                file.append(f"fold{fold}/vectors", vector[None])
        file.finish(build.create_header(), fitted_arrays)


@contextmanager
def open_fold_encodings(experiment: Experiment) -> Iterator[dict[int, Encodings]]:
    """Yield the stored encodings of each refitted fold of `experiment`, by fold index."""
    channels = experiment.graph.channels
    with ExitStack() as stack:
        files = {
            name: stack.enter_context(store.open_stage_file(channel.fold_encodings.path))
            for name, channel in channels.items()
            if channel.fold_encodings
        }
        encodings = {}
        for fold in experiment.data.refitted_folds:
            fitted_channels = {
                name: FittedChannel.read_vocabulary(channels[name].settings, file, f"fold{fold}/")
                for name, file in files.items()
            }
            raw_vectors = [file[f"fold{fold}/vectors"] for file in files.values()]
            encodings[fold] = create_training_encodings(fitted_channels, raw_vectors, experiment.device)
        yield encodings
