"""The parameters and the fitting steps that `ImageEncoder` and `ImageClassifier` share."""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike, fspath
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from voc_fv.api.estimators.descriptor_sets import iter_first_nonempty_shape, validate_images
from voc_fv.api.estimators.mixture import MIN_WARNING_TOL, warn_if_not_converged
from voc_fv.config import Config, format_overrides, load_config
from voc_fv.descriptors import OutputCache
from voc_fv.errors import DataError
from voc_fv.model.devices import select_device_for_configs
from voc_fv.model.embedder import Embedder
from voc_fv.model.executor import Executor, ItemBatch
from voc_fv.store import DiskOutputCache


class ConfigEstimator(BaseEstimator):
    """An estimator that is defined by a config, and whose X is a list of images."""

    def __init__(
        self,
        config: str | PathLike = "quick",
        settings: dict[str, Any] | None = None,
        *,
        cache: str | PathLike | None = None,
        device: str = "auto",
        workers: int | None = None,
    ) -> None:
        self.config = config
        self.settings = settings
        self.cache = cache
        self.device = device
        self.workers = workers

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = False
        tags.input_tags.three_d_array = True
        return tags

    def _prepare_fit(self, X: Any) -> tuple[Config, ItemBatch]:
        """Return the config, with the settings that depend on the training images `X` resolved, and their batch."""
        config = load_config(fspath(self.config), format_overrides(self.settings or {}))
        images = validate_images(X, config.source)
        images = [image.read() if hasattr(image, "read") else image for image in images]  # fitting makes several passes
        config = config.resolve_value_range(map(config.source.measure_value_bounds, images))
        config = config.resolve_descriptor_width(
            iter_first_nonempty_shape(images, config.source)
        ).pin_network_revisions()
        config.check_networks()
        if not images or not all(channel.descriptor.dim for channel in config.all_channels.values()):
            raise DataError("X has no descriptors to fit to.")
        return config, self._create_batch(images, config)

    def _create_batch(self, images: list[Any], config: Config) -> ItemBatch:
        """Return `images` as a batch with the source of `config`, on this estimator's device."""
        return ItemBatch(
            images, config.source, Executor(select_device_for_configs([config], self.device, self.workers))
        )

    @contextmanager
    def _open_output_cache(self) -> Iterator[OutputCache]:
        """Yield the cache of network outputs for one fit: in `self.cache`, or else in a temporary directory."""
        with TemporaryDirectory() as temporary_directory:
            yield DiskOutputCache(Path(self.cache or temporary_directory))

    def _fit_embedder(self, config: Config, batch: ItemBatch, output_cache: OutputCache) -> tuple[Embedder, np.ndarray]:
        """Return the embedder of `config` fitted to `batch`, and the EM log-likelihoods of its first channel."""
        embedder, fit_states = Embedder.fit(config, batch, output_cache)
        for channel, fit_state in zip(config.all_channels.values(), fit_states, strict=True):
            warn_if_not_converged(fit_state, max(channel.vocabulary.tol, MIN_WARNING_TOL))
        return embedder, np.array(fit_states[0].log_likelihoods)
