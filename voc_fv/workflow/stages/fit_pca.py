"""The `fit-pca` stage: the principal components of the descriptor sample."""

from voc_fv import store
from voc_fv.model.fitting import fit_projection
from voc_fv.workflow.build import Build
from voc_fv.workflow.experiment import Experiment
from voc_fv.workflow.stages.extract import iterate_sample_blocks
from voc_fv.workflow.targets import Target


def estimate_file_bytes(experiment: Experiment, target: Target) -> int:
    """Return the size of the float64 projection matrix of `target`."""
    settings = experiment.graph.channels[target.channel_name].settings
    return 8 * settings.descriptor.dim * settings.projected_dim


def build_target(experiment: Experiment, build: Build) -> None:
    """Fit the PCA of one channel to its stored sample, and write it to `build.target`."""
    channel = experiment.graph.channels[build.target.channel_name]
    blocks = iterate_sample_blocks(experiment, channel, build.label)
    pca = fit_projection(channel.settings, blocks, experiment.device)
    build.save_fitted_arrays(store.get_stored_values(pca))
