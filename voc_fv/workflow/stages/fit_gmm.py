"""The `fit-gmm` stage: the encoder's vocabulary (a mixture or a k-means codebook), fitted to the projected sample."""

import logging
from functools import partial
from typing import Any

import numpy as np

from voc_fv import store
from voc_fv.backend import Array
from voc_fv.model.fitting import iter_vocabulary_fits
from voc_fv.support.progress import create_progress_bar
from voc_fv.vocabularies import em
from voc_fv.workflow.build import Build
from voc_fv.workflow.experiment import Experiment
from voc_fv.workflow.graph import ChannelTargets
from voc_fv.workflow.stages.extract import count_sample_rows, iterate_sample_blocks
from voc_fv.workflow.targets import Target

log = logging.getLogger(__name__)


def estimate_file_bytes(experiment: Experiment, target: Target) -> int:
    """Return the size of the float64 means and variances of `target`."""
    settings = experiment.graph.channels[target.channel_name].settings
    return 16 * settings.vocabulary.size * settings.projected_dim


def build_target(experiment: Experiment, build: Build) -> None:
    """Fit the vocabulary of one channel, resuming from a checkpoint if there is one, and write it to `build.target`."""
    channel = experiment.graph.channels[build.target.channel_name]
    settings = channel.settings.vocabulary
    fit = build.load_checkpoint(
        partial(_read_fit, channel.settings.encoder.vocabulary_type),
        lambda saved_fit: f"{len(saved_fit.log_likelihoods)} iterations",
    )
    completed_iterations = len(fit.log_likelihoods) if fit else 0
    with experiment.executor.distribute_sample(_project_sample(experiment, channel)) as sample:
        fits = iter_vocabulary_fits(channel.settings, sample, experiment.config.seed, fit)
        for fit in create_progress_bar(fits, build.label, "iterations", settings.max_iter, completed_iterations):
            if build.should_checkpoint():
                build.save_checkpoint(_serialize_fit(fit))
    assert fit  # it was resumed, or max_iter is at least 1
    if dropped_count := settings.size - len(fit.model):
        log.info("%s: dropped %d of %d components, which had no descriptors", build.label, dropped_count, settings.size)
    build.save_fitted_arrays(_serialize_fit(fit))


def _project_sample(experiment: Experiment, channel: ChannelTargets) -> list[Array]:
    """Return the sample of `channel` after its PCA, in blocks that stay on the device if they fit."""
    device = experiment.device
    project = channel.settings.create_projector(channel.read_pca(), device)
    byte_count = 4 * count_sample_rows(experiment, channel) * channel.settings.projected_dim
    return device.cache_blocks(device.map(project, iterate_sample_blocks(experiment, channel, "project")), byte_count)


def _serialize_fit(fit: em.FitState) -> dict[str, Any]:
    """Return the vocabulary and the log-likelihood history of `fit`, by stored key."""
    return {**store.get_stored_values(fit.model), "log_likelihood": np.array(fit.log_likelihoods)}


def _read_fit(vocabulary_class: type, file: store.StageFile) -> em.FitState:
    """Read a vocabulary of `vocabulary_class` and its log-likelihood history from `file`."""
    return em.FitState(file.read_record(vocabulary_class), tuple(file.read("log_likelihood")))
