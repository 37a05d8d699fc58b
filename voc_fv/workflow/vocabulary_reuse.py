"""The `--vocabulary` option: reuses the PCA and the vocabulary of each channel of a trained model."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from voc_fv import store
from voc_fv.backend import Device
from voc_fv.config import Channel, Config
from voc_fv.errors import ConfigError
from voc_fv.model.channel import FittedChannel
from voc_fv.model.trained_model import read_model, resolve_model_path
from voc_fv.model.training_record import TrainingRecord
from voc_fv.support.settings import flatten_settings
from voc_fv.vocabularies.base import Vocabulary
from voc_fv.vocabularies.pca import Pca

MIN_SHARED_FRACTION = 0.25


class ReusedChannel(NamedTuple):
    """The fitted parts of one channel of a trained model."""

    pca: Pca | None
    vocabulary: Vocabulary
    log_likelihoods: np.ndarray  # of the model's first channel, by iteration
    digest: str  # from `compute_channel_digest`


def load_reused_channels(model_path: Path, config: Config, device: Device) -> dict[str, ReusedChannel]:
    """Return the fitted parts of the model at `model_path` for each channel of `config`, by channel name.

    Raises `ConfigError` if the model lacks a channel, or if it was fitted with other settings than those of `config`.
    """
    model = read_model(resolve_model_path(model_path), device)
    log_likelihoods = model.training_record.log_likelihood
    reused_channels = {}
    for name, channel in config.all_channels.items():
        fitted = model.embedder.channels.get(name)
        if not fitted:
            model_channels = ", ".join(model.config.channels) or "none"
            config_channels = ", ".join(config.channels) or "none"
            raise ConfigError(
                f"{model_path}: its channels ({model_channels}) are not this config's ({config_channels}). "
                "Use the config that it was trained with."
            )
        model_settings = _get_fitting_settings(model.config, fitted.settings)
        _check_same_settings(model_path, name, model_settings, _get_fitting_settings(config, channel))
        digest = compute_channel_digest(config, fitted)
        reused_channels[name] = ReusedChannel(fitted.pca, fitted.vocabulary, log_likelihoods, digest)
    return reused_channels


def is_trained_on(model_path: Path, image_digests: list[str]) -> bool:
    """Return whether `image_digests` include `MIN_SHARED_FRACTION` of the training images of a saved model."""
    training_digests = TrainingRecord.read(resolve_model_path(model_path)).digests.astype("S")
    if not len(training_digests):
        return True  # formats 1 and 2 store no digests
    return bool(np.isin(training_digests, np.array(image_digests, "S")).mean() >= MIN_SHARED_FRACTION)


def compute_channel_digest(config: Config, fitted: FittedChannel) -> str:
    """Return a digest of the PCA and the vocabulary of `fitted`, and of the settings that they were fitted with."""
    arrays = FittedChannel(fitted.settings, fitted.pca, fitted.vocabulary).get_stored_values()
    return store.compute_digest(_get_fitting_settings(config, fitted.settings), *arrays.values())


def _check_same_settings(
    model_path: Path, channel_name: str, model_settings: dict[str, Any], config_settings: dict[str, Any]
) -> None:
    """Raise `ConfigError` for the first key whose value differs between `model_settings` and `config_settings`."""
    if model_settings["image.value_range"] in ("auto", "per-image-maximum"):  # the model has no fitted range
        model_settings = model_settings | {"image.value_range": config_settings["image.value_range"]}
    for key in model_settings | config_settings:  # a disabled section has no keys
        model_value = model_settings.get(key)
        config_value = config_settings.get(key)
        if model_value != config_value:
            subject = f"the vocabulary of its channel {channel_name}" if channel_name else "its vocabulary"
            raise ConfigError(
                f"{model_path}: {subject} was fitted with {key} = {json.dumps(model_value)}, "
                f"and this config has {json.dumps(config_value)}. Use the same setting, or omit --vocabulary."
            )


def _get_fitting_settings(config: Config, channel: Channel) -> dict[str, Any]:
    """Return the settings that determine the vocabulary of `channel` and its input descriptors, by dotted key."""
    settings = channel.model_dump(mode="json", include={"descriptor", "pca", "append", "vocabulary"})
    settings |= config.model_dump(mode="json", include={"image"})
    # A model stores the network's revision even if its config had none, so the weights' digest is compared instead.
    settings["descriptor"].pop("revision", None)
    return dict(flatten_settings(settings)) | {
        "the kind": channel.encoder.vocabulary_type.file_stem,
        "network weights": channel.descriptor.compute_fingerprint(),
    }
