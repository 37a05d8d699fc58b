"""The config schema: all settings, their defaults and their constraints. docs/configuration.md describes each key."""

import re
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from voc_fv.backend import Device
from voc_fv.classifiers.ranking import Metric
from voc_fv.classifiers.training import Svm
from voc_fv.datasets import DataSettings
from voc_fv.descriptors import AnyDescriptor, Hog, Network, Precomputed
from voc_fv.encoders import AnyEncoder, BagOfWords, DirichletFisher, Fisher, Llc
from voc_fv.encoders.normalize import Normalize
from voc_fv.encoders.pooling import Pooling
from voc_fv.encoders.windows import Windows
from voc_fv.errors import ConfigError, DataError
from voc_fv.images import ImageSize
from voc_fv.images.value_range import Bounds
from voc_fv.images.views import Augment
from voc_fv.sources import BagSource, ImageSource, Source
from voc_fv.support.settings import Settings
from voc_fv.vocabularies.base import VocabularySettings
from voc_fv.vocabularies.pca import Pca, PcaSettings
from voc_fv.vocabularies.projection import AppendedFeature, Projector, create_patch_projector, get_appended_columns

DEFAULT_KINDS = (Hog().kind, Fisher().kind)

# The largest network input size that the default `image.max_side` covers: a 4:3 image then has about 448² pixels.
MAX_DEFAULT_NETWORK_SIZE = 448


class EvalSettings(Settings):
    """The `eval` section of a config."""

    metric: Metric | Literal["auto"] = "auto"


class EmbeddingSettings(Settings):
    """The sections that define how an item is converted to a normalized vector."""

    augment: Augment = Augment()
    descriptor: AnyDescriptor = Hog()
    pca: PcaSettings | None = PcaSettings()
    append: Annotated[tuple[AppendedFeature, ...], Field(strict=False)] = ()
    vocabulary: VocabularySettings = VocabularySettings()
    encoder: AnyEncoder = Fisher()
    pooling: Pooling = Pooling()
    normalize: Normalize = Normalize()


class Channel(EmbeddingSettings):
    """The settings of one channel, and its `weight` when the channels' vectors are concatenated."""

    weight: Annotated[float, Field(gt=0)] = 1.0

    @property
    def projected_dim(self) -> int:
        """The length of a descriptor after PCA and after appending frame columns."""
        descriptor_dim = self.pca.dim if self.pca else self.descriptor.dim
        return descriptor_dim + len(get_appended_columns(self.append))

    @property
    def vector_dim(self) -> int:
        """The length of an image's vector, unless training drops vocabulary components."""
        return self.pooling.region_count * self.encoder.get_vector_shape(self.vocabulary.size, self.projected_dim).dim

    @property
    def min_sample_count(self) -> int:
        """The minimum number of descriptors that is needed to fit the PCA and the vocabulary."""
        return max(self.vocabulary.size, self.pca.dim + 1 if self.pca else 1)

    @property
    def required_frame_fields(self) -> set[str]:
        """The fields of a descriptor's frame, such as "position", that `append` and `pooling` use."""
        fields: set[str] = set(self.append)
        if any(grid != (1, 1) for grid in self.pooling.grids):
            fields.add("position")
        return fields

    def check_sample_count(self, descriptor_count: int, origin: str, source: Source) -> None:
        """Raise `DataError` if `descriptor_count` is too small to fit the PCA and the vocabulary.

        The message starts with `origin`, a phrase for the images, and ends with the advice of `source`.
        """
        if descriptor_count < self.min_sample_count:
            raise DataError(
                f"{origin} give {descriptor_count} descriptors, and this config needs {self.min_sample_count}. "
                f"{source.small_sample_advice}"
            )

    def create_projector(self, pca: Pca | None, device: Device) -> Projector:
        """Return the projector that applies the fitted `pca`, whitening and `append` on `device`."""
        return create_patch_projector(pca, device, self.pca.whiten if self.pca else 0, self.append)

    def find_size_conflict(self, image: ImageSize) -> str:
        """Return an error message if `pca.dim` or `image.max_side` does not suit the descriptor, or else "".

        For a network descriptor, this loads the model.
        """
        if self.pca and 0 < self.descriptor.dim < self.pca.dim:
            return (
                f"pca.dim: {self.pca.dim} is more than the descriptor's {self.descriptor.dim} values. "
                "Lower it, or use pca: null"
            )
        if not self.descriptor.count_patches(image.max_side, image.max_side):
            return f"image.max_side: no patch of the descriptor fits in {image.max_side} pixels"
        return ""

    def find_section_conflict(self) -> str:
        """Return an error message for the first incompatibility between this channel's sections, or else ""."""
        if isinstance(self.encoder, DirichletFisher):
            if not self.descriptor.gives_probabilities:
                return (
                    "encoder.kind: dirichlet needs descriptors that are probability vectors. "
                    "Use pca: null with descriptor: {kind: network, output: probabilities}, "
                    "or with descriptor: {kind: precomputed, probabilities: true}"
                )
            if self.pca or self.append:
                return "encoder.kind: dirichlet needs untransformed probabilities. Use pca: null and append: []"
        if isinstance(self.descriptor, Precomputed) and self.augment.train.count + self.augment.test.count > 2:
            return "augment: flips and crops need images, and descriptor.kind is precomputed"
        if self.normalize.per_component and isinstance(self.encoder, BagOfWords | Llc):
            return (
                f"normalize.per_component: must be false for encoder.kind {self.encoder.kind}, "
                "which has only one value per word"
            )
        if self.vocabulary.samples < self.min_sample_count:
            return (
                f"vocabulary.samples: must be at least {self.min_sample_count} for this pca.dim and vocabulary.size; "
                f"got {self.vocabulary.samples}"
            )
        return ""


class Config(EmbeddingSettings):
    """All settings of a run. If it has `channels`, its `EmbeddingSettings` sections are only their defaults."""

    data: DataSettings = DataSettings()
    image: ImageSize = ImageSize()
    channels: dict[str, Channel] = Field(default_factory=dict)
    windows: Windows | None = None
    svm: Svm = Svm()
    eval: EvalSettings = EvalSettings()
    seed: Annotated[int, Field(ge=0)] = 0

    @property
    def all_channels(self) -> dict[str, Channel]:
        """The channels, by name. A config without `channels` has a single one, named ""."""
        if self.channels:
            return self.channels
        sections = {section: getattr(self, section) for section in EmbeddingSettings.model_fields}
        return {"": Channel(**sections)}

    @property
    def vector_dim(self) -> int:
        """The length of an image's vector, unless training drops vocabulary components."""
        return sum(channel.vector_dim for channel in self.all_channels.values())

    @property
    def window_dim(self) -> int:
        """The length of a window's vector, excluding padding, or 0 without `windows`."""
        if not self.windows:
            return 0
        channels = [self.channels[name] for name in self.windows.channels]
        region_dim = sum(2 * channel.vocabulary.size * channel.projected_dim for channel in channels)
        return self.windows.pooling.region_count * region_dim

    @property
    def uses_outside_data(self) -> bool:
        """Whether any channel uses a pretrained network."""
        return any(channel.descriptor.is_pretrained for channel in self.all_channels.values())

    @property
    def source(self) -> Source:
        """The reader of the input files, which all channels share."""
        channels = self.all_channels.values()
        descriptor = next(iter(channels)).descriptor
        if not isinstance(descriptor, Precomputed):
            return ImageSource(self.image)
        required_fields = sorted({field for channel in channels for field in channel.required_frame_fields})
        return BagSource(descriptor.width, tuple(required_fields), descriptor.probabilities)

    def resolve_descriptor_width(self, shapes: Iterable[tuple[int, ...]]) -> Self:
        """Return a copy with a precomputed descriptor's width inferred from the items' `shapes`.

        `pca.dim` is capped at that width. A config for images is returned unchanged.
        """
        width = self.source.infer_descriptor_dim(shapes)
        if not width:
            return self

        def get_updates(settings: EmbeddingSettings) -> dict[str, Any]:
            pca = settings.pca.model_copy(update={"dim": min(settings.pca.dim, width)}) if settings.pca else None
            return {"descriptor": settings.descriptor.model_copy(update={"width": width}), "pca": pca}

        return self._update_channels(get_updates)

    def resolve_value_range(self, training_bounds: Iterable[Bounds | None]) -> Self:
        """Replace `image.value_range: auto` by the range selected from each training image's `training_bounds`."""
        return self.model_copy(update={"image": self.image.resolve_value_range(training_bounds)})

    def pin_network_revisions(self) -> Self:
        """Return a copy in which each network is pinned to its current revision, for storing in a trained model."""
        return self._update_channels(lambda settings: {"descriptor": settings.descriptor.pin_revision()})

    def _update_channels(self, get_updates: Callable[[EmbeddingSettings], dict[str, Any]]) -> Self:
        """Return a copy with the sections from `get_updates(channel)` in each channel, or at the top level if none."""
        if not self.channels:
            return self.model_copy(update=get_updates(self))
        channels = {name: channel.model_copy(update=get_updates(channel)) for name, channel in self.channels.items()}
        return self.model_copy(update={"channels": channels})

    def dump_effective_settings(self, *excluded_sections: str) -> dict[str, Any]:
        """Return the settings as JSON values, without `excluded_sections` and the sections that `channels` replaces."""
        excluded = set(excluded_sections)
        if self.channels:
            excluded.update(EmbeddingSettings.model_fields)
        return self.model_dump(mode="json", exclude=excluded)

    def check_networks(self) -> None:
        """Raise `ConfigError` for a size conflict with a network. Validation skips this, because it loads the model."""
        for name, channel in self.all_channels.items():
            if channel.descriptor.is_pretrained and (conflict := channel.find_size_conflict(self.image)):
                raise ConfigError(f"{_prefix_channel_name(name, conflict)}.")

    @model_validator(mode="before")
    @classmethod
    def _inherit_shared_sections(cls, values: Any) -> Any:
        """Merge the top-level `EmbeddingSettings` sections of the unvalidated `values` into each channel."""
        if not (isinstance(values, dict) and isinstance(channels := values.get("channels"), dict)):
            return values
        shared = {section: values[section] for section in EmbeddingSettings.model_fields if section in values}
        merged_channels = {}
        for name, channel_values in channels.items():
            merged_channels[name] = _merge_sections(shared, {} if channel_values is None else channel_values)
        return values | {"channels": merged_channels}

    @model_validator(mode="after")
    def _increase_max_side_for_networks(self) -> Self:
        """Increase a default `image.max_side`, so that images are not downscaled below a network's input size."""
        max_input_size = 0
        for channel in self.all_channels.values():
            if isinstance(channel.descriptor, Network):
                max_input_size = max(max_input_size, *channel.descriptor.sizes)
        if max_input_size > MAX_DEFAULT_NETWORK_SIZE and "max_side" not in self.image.model_fields_set:
            image = self.image.model_copy(update={"max_side": max_input_size * 3 // 2})
            object.__setattr__(self, "image", image)  # the model is frozen, but is still being constructed
        return self

    @model_validator(mode="after")
    def _validate_sections(self) -> Self:
        """Check the constraints that span several sections, and the channel names."""
        if self.image.min_side > self.image.max_side:
            raise ValueError(
                f"image.min_side: must be at most image.max_side, {self.image.max_side}; got {self.image.min_side}"
            )
        descriptors = {channel.descriptor for channel in self.all_channels.values()}
        if len(descriptors) > 1 and any(isinstance(descriptor, Precomputed) for descriptor in descriptors):
            raise ValueError("channels: all read the same files, so all must share a precomputed descriptor")
        for name in self.channels:
            if not re.fullmatch("[a-z0-9_-]{1,40}", name):
                raise ValueError(
                    f"channels: a name is used in file names, so it must be 1 to 40 of a-z, 0-9, - and _; got {name!r}"
                )
        for name, channel in self.all_channels.items():
            conflict = channel.find_section_conflict()
            if not conflict and not channel.descriptor.is_pretrained:
                conflict = channel.find_size_conflict(self.image)
            if conflict:
                raise ValueError(_prefix_channel_name(name, conflict))
        return self

    @model_validator(mode="after")
    def _validate_window_channels(self) -> Self:
        """Check that `windows.channels` names distinct channels that compute Fisher vectors of images."""
        names = self.windows.channels if self.windows else ()
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"windows.channels: {name!r} is named twice")
            channel = self.channels.get(name)
            if channel is None:
                raise ValueError(f"windows.channels: {name!r} is not among the config's `channels`")
            if not isinstance(channel.encoder, Fisher) or isinstance(channel.descriptor, Precomputed):
                raise ValueError(f"windows.channels: {name!r} must have Fisher vectors of an image's patches")
        return self


def _prefix_channel_name(name: str, message: str) -> str:
    """Return `message`, prefixed with the channel `name` unless that is empty."""
    return f"channel {name}: {message}" if name else message


def _merge_sections(shared: object, specific: object) -> object:
    """Merge a channel's `specific` values recursively over the `shared` ones.

    A section with a different `kind` has different keys, so it replaces the shared section.
    """
    if not (isinstance(shared, dict) and isinstance(specific, dict)):
        return specific
    shared_kinds = (shared["kind"],) if "kind" in shared else DEFAULT_KINDS
    if "kind" in specific and specific["kind"] not in shared_kinds:
        return specific
    return shared | {key: _merge_sections(shared.get(key), value) for key, value in specific.items()}
