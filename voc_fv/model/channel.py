"""One fitted channel: its settings, PCA and vocabulary, and the encoders that are built from them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np

from voc_fv import store
from voc_fv.backend import Device
from voc_fv.backend.lattice import MIN_LATTICE_COMPONENTS
from voc_fv.classifiers.image_vectors import RawVectors, compute_mean_squares
from voc_fv.config import Channel
from voc_fv.descriptors import DescriptorExtractor
from voc_fv.descriptors.base import ExtractFunction
from voc_fv.encoders import Encoder
from voc_fv.encoders.normalize import Normalizer, VectorShape
from voc_fv.errors import StageError
from voc_fv.images.views import Views
from voc_fv.model.encoding import ChannelEncoder, extract_descriptors
from voc_fv.model.executor import ItemBatch
from voc_fv.vocabularies.base import Vocabulary
from voc_fv.vocabularies.pca import Pca

FIRST_FORMAT_WITH_ANCHORS = 3


@dataclass(frozen=True)
class FittedChannel:
    """A channel's `settings`, with the parameters that were fitted to the training set."""

    settings: Channel
    pca: Pca | None
    vocabulary: Vocabulary
    information: np.ndarray | None = None  # (dim,) the diagonal of the Fisher information, if it is estimated
    without_anchors: bool = False  # disables anchor pruning, for a model file older than FIRST_FORMAT_WITH_ANCHORS

    @property
    def shape(self) -> VectorShape:
        """The layout of one pooling region's vector."""
        return self.settings.encoder.get_vector_shape(len(self.vocabulary), len(self.vocabulary.origin))

    @property
    def dim(self) -> int:
        """The length of the channel's vector, over all pooling regions."""
        return self.settings.pooling.region_count * self.shape.dim

    def get_feature_names(self) -> list[str]:
        """Return the name of each of the `dim` entries of the vector."""
        names = self.settings.encoder.get_feature_names(len(self.vocabulary), len(self.vocabulary.origin))
        region_count = self.settings.pooling.region_count
        if region_count == 1:
            return names
        return [f"region{region}_{name}" for region in range(region_count) for name in names]

    def estimate_fisher_information(self, training_vectors: RawVectors, device: Device) -> "FittedChannel":
        """Return the channel with `information` from the raw (N, dim) `training_vectors`, if its settings need it."""
        if self.settings.normalize.information != "estimated":
            return self
        return replace(self, information=compute_mean_squares(training_vectors, device))

    def create_encoder(self, device: Device) -> ChannelEncoder:
        """Return an encoder that projects, encodes and pools this channel's descriptors on `device`."""
        settings = self.settings
        bound_encoder = cast(Encoder, settings.encoder).bind_vocabulary(self.vocabulary, device)
        return ChannelEncoder(settings.create_projector(self.pca, device), bound_encoder, settings.pooling, device)

    def encode_batch(self, batch: ItemBatch, extractor: DescriptorExtractor, views: Views) -> Iterator[np.ndarray]:
        """Yield the raw vector of each item of `batch`, from the descriptors that `extractor` gives for its `views`."""
        return batch.map(partial(self.create_image_encoder, extractor, views))

    def create_image_encoder(
        self, extractor: DescriptorExtractor, views: Views, device: Device
    ) -> Callable[[np.ndarray], np.ndarray]:
        """Return a function from an image to its raw vector, which runs `extractor` on its `views`, on `device`."""
        return partial(self.create_encode_function(extractor, device), extractor, views)

    def create_encode_function(
        self, prototype: DescriptorExtractor, device: Device
    ) -> Callable[[DescriptorExtractor, Views, np.ndarray], np.ndarray]:
        """Return a function from (extractor, views, image) to the image's raw vector, which runs on `device`.

        Each extractor must give the same descriptors as `prototype`, but may have its own output cache.
        """
        encoder, extract_projected = self.create_encoder_with_fused_pca(prototype, device)

        def encode_image(extractor: DescriptorExtractor, views: Views, image: np.ndarray) -> np.ndarray:
            return encoder.encode(extract_descriptors(extractor, views, image, encoder.device, extract_projected))

        return encode_image

    def create_encoder_with_fused_pca(
        self, extractor: DescriptorExtractor, device: Device
    ) -> tuple[ChannelEncoder, ExtractFunction | None]:
        """Return an encoder for `device`, and a function that extracts projected descriptors in one pass.

        If `extractor` cannot fuse the PCA with extraction, the function is None and the encoder applies the PCA.
        """
        if self.without_anchors:
            device = replace(device, uses_lattices=False)
        extract_projected = None
        if self.pca and self.settings.pca:
            # Allow the int16 projection when anchor pruning already makes the scores approximate.
            allow_int16 = device.uses_lattices and len(self.vocabulary) >= MIN_LATTICE_COMPONENTS
            projection = self.pca.create_projection(device, self.settings.pca.whiten, allow_int16)
            extract_projected = extractor.create_projecting_extractor(projection, device)
        channel = replace(self, pca=None) if extract_projected else self
        return channel.create_encoder(device), extract_projected

    def create_normalizer(self, device: Device, fusion_weight: float = 1.0) -> Normalizer:
        """Return the normalizer of raw vectors on `device`. `fusion_weight` is the channel's fraction of the kernel."""
        region_count = self.settings.pooling.region_count
        return Normalizer(self.settings.normalize, self.shape, region_count, device, self.information, fusion_weight)

    def get_stored_values(self) -> dict[str, Any]:
        """Return the values that `read` needs, by their stored keys."""
        values = store.get_stored_values(self.pca, "pca") if self.pca else {}
        values |= store.get_stored_values(self.vocabulary, "vocabulary")
        if self.information is not None:
            values["information"] = self.information
        if self.without_anchors:
            values["without_anchors"] = True
        if fingerprint := self.settings.descriptor.compute_fingerprint():
            values["network"] = fingerprint
        return values

    @classmethod
    def read(cls, settings: Channel, file: store.StageFile, prefix: str) -> "FittedChannel":
        """Read a channel with `settings` from the keys of `file` that start with `prefix`.

        Raises `StageError` if a pretrained network's weights have changed since training.
        """
        if (
            settings.descriptor.is_pretrained
            and file.read(f"{prefix}network") != settings.descriptor.compute_fingerprint()
        ):
            raise StageError(f"{file.path}: trained with other weights than descriptor.model now has. Retrain it.")
        is_estimated = settings.normalize.information == "estimated"
        return replace(
            cls.read_vocabulary(settings, file, prefix),
            information=file.read(f"{prefix}information") if is_estimated else None,
            without_anchors=file.format_version < FIRST_FORMAT_WITH_ANCHORS or f"{prefix}without_anchors" in file,
        )

    @classmethod
    def read_vocabulary(cls, settings: Channel, file: store.StageFile, prefix: str) -> "FittedChannel":
        """Read only the PCA and the vocabulary, from the keys of `file` that start with `prefix`."""
        pca = file.read_record(Pca, f"{prefix}pca") if settings.pca else None
        return cls(settings, pca, file.read_record(settings.encoder.vocabulary_type, f"{prefix}vocabulary"))
