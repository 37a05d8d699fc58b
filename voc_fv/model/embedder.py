"""The embedder: the fitted channels, which together map an image to its normalized vector."""

from collections.abc import Callable, Iterable, Mapping
from tempfile import TemporaryFile
from typing import Any, NamedTuple

import numpy as np

from voc_fv import store
from voc_fv.backend import Device
from voc_fv.classifiers.image_vectors import ChannelColumns, ImageVectors, RawVectors, split_rows
from voc_fv.classifiers.novelty import NoveltyFeatures, compute_statistics
from voc_fv.config import Channel, Config
from voc_fv.descriptors import OutputCache
from voc_fv.model.channel import FittedChannel
from voc_fv.model.executor import ItemBatch
from voc_fv.model.fitting import draw_sample, fit_channel, refit_channel
from voc_fv.vocabularies import em


class Embedder:
    """Maps items to vectors of `dim` entries on `device`, by concatenating the vectors of `channels`.

    Each channel is scaled so that the linear kernel is the weighted mean of the channels' kernels.
    """

    def __init__(self, channels: Mapping[str, FittedChannel], device: Device) -> None:
        self.channels = channels
        self.device = device
        total_weight = sum(channel.settings.weight for channel in channels.values())
        self._normalizers = [
            channel.create_normalizer(device, channel.settings.weight / total_weight) for channel in channels.values()
        ]
        self.dim = sum(channel.dim for channel in channels.values())

    @classmethod
    def fit(cls, config: Config, batch: ItemBatch, output_cache: OutputCache) -> tuple["Embedder", list[em.FitState]]:
        """Fit every channel of `config` to `batch`. Also returns each channel's EM history.

        `output_cache` keeps a network's outputs between passes. Call `encode_training_set` next if a channel's
        Fisher information is to be estimated.
        """
        channels = {}
        fits = []
        for name, settings in config.all_channels.items():
            extractor = settings.descriptor.with_output_cache(output_cache)
            sample = draw_sample(batch, extractor, settings.vocabulary.samples, config.seed)
            settings.check_sample_count(len(sample.vectors), "The images", batch.source)
            channels[name], fit = fit_channel(settings, sample, config.seed, batch.device)
            fits.append(fit)
        return cls(channels, batch.device), fits

    def refit(self, batch: ItemBatch, output_cache: OutputCache, seed: int) -> "Embedder":
        """Return an embedder with the same settings, fitted to `batch`, the training items of a fold."""
        channels = {
            name: refit_channel(channel, batch, channel.settings.descriptor.with_output_cache(output_cache), seed)
            for name, channel in self.channels.items()
        }
        return Embedder(channels, self.device)

    def encode_training_set(self, batch: ItemBatch, output_cache: OutputCache) -> "Encodings":
        """Encode `batch` with the views of `augment.train`, into temporary files that are mapped to memory."""
        raw_vectors = []
        for channel in self.channels.values():
            extractor = channel.settings.descriptor.with_output_cache(output_cache)
            with TemporaryFile() as file:
                for vector in channel.encode_batch(batch, extractor, channel.settings.augment.train):
                    file.write(vector.data)
                file.flush()
                raw_vectors.append(np.asarray(np.memmap(file, np.float32, "c", shape=(len(batch), channel.dim))))
        return create_training_encodings(self.channels, raw_vectors, self.device)

    def transform(self, batch: ItemBatch, output_cache: OutputCache | None = None) -> np.ndarray:
        """Return the (N, dim) normalized vectors of `batch`, with the views of `augment.test`."""
        encode = self.create_raw_encoder()

        def embed_item(item: np.ndarray) -> np.ndarray:
            return self.fuse_channels(encode(item, output_cache or store.InMemoryOutputCache()))

        return stack_vectors(batch.map(lambda device: embed_item), self.dim, len(batch))

    def create_image_vectors(self, raw_vectors: list[RawVectors]) -> ImageVectors:
        """Return a lazy, normalized (N, dim) view of `raw_vectors`, which holds each channel's (N, D) matrix."""
        pairs = zip(raw_vectors, self._normalizers, strict=True)
        return ImageVectors([ChannelColumns(raw, normalizer) for raw, normalizer in pairs], self.device)

    def create_raw_encoder(self) -> Callable[[np.ndarray, OutputCache], list[np.ndarray]]:
        """Return a function from an image, and a cache of network outputs, to its raw vector in each channel."""
        encode_functions = [
            (channel.settings, channel.create_encode_function(channel.settings.descriptor, self.device))
            for channel in self.channels.values()
        ]

        def encode_image(image: np.ndarray, output_cache: OutputCache) -> list[np.ndarray]:
            return [
                encode(settings.descriptor.with_output_cache(output_cache), settings.augment.test, image)
                for settings, encode in encode_functions
            ]

        return encode_image

    def compute_novelty_features(
        self, raw_vectors: list[RawVectors], item_shapes: list[tuple[int, int]], for_training: bool = False
    ) -> NoveltyFeatures:
        """Return the novelty features of N items with `item_shapes`, from each channel's (N, D) `raw_vectors`.

        `for_training` means that they were encoded with the views of `augment.train`, and not of `augment.test`.
        """
        statistics = []
        patch_counts = np.zeros(len(item_shapes))
        for channel, vectors in zip(self.channels.values(), raw_vectors, strict=True):
            blocks = [compute_statistics(vectors[rows], channel.shape) for rows in split_rows(*vectors.shape)]
            statistics.append(np.concatenate(blocks))
            settings = channel.settings
            views = settings.augment.train if for_training else settings.augment.test
            count_by_shape = {
                shape: views.count * settings.descriptor.count_patches(*shape) for shape in set(item_shapes)
            }
            patch_counts += [count_by_shape[shape] for shape in item_shapes]
        return NoveltyFeatures(np.stack(statistics, axis=1), patch_counts)

    def fuse_channels(self, raw_vectors: list[np.ndarray]) -> np.ndarray:
        """Return the (dim,) normalized vector of one image, from its `raw_vectors`, one for each channel."""
        vectors = self.create_image_vectors([vector[None] for vector in raw_vectors])
        return self.device.to_numpy(vectors.read_rows(slice(1)))[0]

    def get_stored_values(self) -> dict[str, Any]:
        """Return the fitted parameters of all channels, by their keys in a model file."""
        return {
            _get_key_prefix(name) + key: value
            for name, channel in self.channels.items()
            for key, value in channel.get_stored_values().items()
        }

    @classmethod
    def read(cls, settings_by_name: Mapping[str, Channel], file: store.StageFile, device: Device) -> "Embedder":
        """Read the channels of `settings_by_name` from the model `file`, into an embedder for `device`."""
        channels = {
            name: FittedChannel.read(settings, file, _get_key_prefix(name))
            for name, settings in settings_by_name.items()
        }
        return cls(channels, device)


class Encodings(NamedTuple):
    """The raw vectors of N items, with the embedder that made them."""

    embedder: Embedder
    raw_vectors: list[RawVectors]  # for each channel, an (N, D) array or HDF5 dataset

    def normalize(self) -> ImageVectors:
        """Return a lazy view of the normalized (N, dim) vectors."""
        return self.embedder.create_image_vectors(self.raw_vectors)


def create_training_encodings(
    channels: Mapping[str, FittedChannel], raw_vectors: list[RawVectors], device: Device
) -> Encodings:
    """Pair the training set's `raw_vectors` with `channels`, estimating the Fisher information if required."""
    estimated_channels = {
        name: channel.estimate_fisher_information(vectors, device)
        for (name, channel), vectors in zip(channels.items(), raw_vectors, strict=True)
    }
    return Encodings(Embedder(estimated_channels, device), raw_vectors)


def stack_vectors(vectors: Iterable[np.ndarray], dim: int, count: int = -1) -> np.ndarray:
    """Stack `vectors` of `dim` entries into a float32 matrix. Passing their `count` avoids reallocation."""
    return np.fromiter(vectors, np.dtype((np.float32, dim)), count)


def _get_key_prefix(channel_name: str) -> str:
    """Return the prefix of a channel's keys in a model file. A config without `channels` has one, with no name."""
    return f"channels/{channel_name}/" if channel_name else ""
