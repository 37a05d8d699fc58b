"""A scikit-learn transformer that runs a config's pipeline up to, but excluding, its classifier."""

from pathlib import Path
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from voc_fv.api.estimators.config_estimator import ConfigEstimator
from voc_fv.api.estimators.descriptor_sets import ListTransformer, validate_images
from voc_fv.model.embedder import Embedder, Encodings
from voc_fv.store import DiskOutputCache


class ImageEncoder(ListTransformer, ConfigEstimator):
    """Transforms images (paths or arrays) to the normalized vectors that are the input of a config's classifier.

    A config with precomputed descriptors takes bags instead of images, with their positions if it needs them.
    `fit_transform` uses the views of `augment.train`, and `transform` those of `augment.test`. Both return (N, D)
    float32 for N images.

    Parameters
    ----------
    config : a YAML file, or the name of a shipped config
    settings : overrides of its keys, as in {"vocabulary.size": 64}
    cache : a directory for a network's outputs. Without it they are cached only while fitting.
    device : "auto", "cpu" or "cuda"
    workers : the number of CPU threads, or None for every core
    """

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit the PCA and the vocabulary of each channel to the images `X`. `y` is ignored."""
        self._fit_channels(X, always_encode=False)
        return self

    def fit_transform(self, X: Any, y: Any = None) -> np.ndarray:
        """Fit to the images `X`, and return their vectors. `y` is ignored."""
        encodings = self._fit_channels(X, always_encode=True)
        assert encodings
        return encodings.embedder.device.to_numpy(encodings.normalize().read_rows(slice(None)))

    def transform(self, X: Any) -> np.ndarray:
        """Return the vectors of the images `X`."""
        check_is_fitted(self)
        batch = self._create_batch(validate_images(X, self.config_.source), self.config_)
        output_cache = DiskOutputCache(Path(self.cache)) if self.cache else None
        return Embedder(self.channels_, batch.device).transform(batch, output_cache)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return a name for each output column, such as hog_region1_mean_3_12. `input_features` is ignored.

        The channel or the region is omitted if there is only one.
        """
        check_is_fitted(self)
        feature_names = []
        for channel_name, channel in self.channels_.items():
            prefix = f"{channel_name}_" if channel_name else ""
            feature_names += [prefix + name for name in channel.get_feature_names()]
        return np.array(feature_names, object)

    def _fit_channels(self, X: Any, always_encode: bool) -> Encodings | None:
        """Fit to `X`. Returns its encodings if `always_encode` is set, or if estimating the information needs them."""
        config, batch = self._prepare_fit(X)
        estimates_information = any(
            channel.normalize.information == "estimated" for channel in config.all_channels.values()
        )
        with self._open_output_cache() as output_cache:
            embedder, _ = self._fit_embedder(config, batch, output_cache)
            encodings = None
            if always_encode or estimates_information:
                encodings = embedder.encode_training_set(batch, output_cache)
                embedder = encodings.embedder
        self.config_ = config
        self.channels_ = embedder.channels
        return encodings
