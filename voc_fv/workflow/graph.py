"""The dependency graph of an experiment's stage files.

The keys of each target's `settings` and `data_digests` are part of its cache key. Renaming one invalidates old files.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from voc_fv import store
from voc_fv.config import Channel, Config
from voc_fv.datasets import Split
from voc_fv.datasets.result_files import escape_file_name
from voc_fv.descriptors import DescriptorExtractor
from voc_fv.images.views import Views
from voc_fv.model.channel import FittedChannel
from voc_fv.support.settings import Settings
from voc_fv.vocabularies.pca import Pca
from voc_fv.workflow.experiment_data import ExperimentData
from voc_fv.workflow.outputs import get_output_paths, select_metric
from voc_fv.workflow.run_context import RunContext
from voc_fv.workflow.targets import Target
from voc_fv.workflow.vocabulary_reuse import ReusedChannel, load_reused_channels


@dataclass(frozen=True)
class ChannelTargets:
    """The targets of one channel, from its descriptor sample to its encodings."""

    name: str  # empty if the config has no `channels` section
    settings: Channel
    extractor: DescriptorExtractor  # `settings.descriptor`, with a cache for network outputs
    sample: Target
    pca: Target | None
    vocabulary: Target
    train_encodings: Target
    test_encodings: Target  # `train_encodings`, if both splits and their views are the same
    fold_encodings: Target | None  # for a small training set: see `stages/encode_folds.py`
    reused: ReusedChannel | None  # if set, `sample`, `pca` and `vocabulary` are not built

    @property
    def fitted_targets(self) -> tuple[Target, ...]:
        """The PCA and the vocabulary, if this run fits them."""
        if self.reused:
            return ()
        return (self.pca, self.vocabulary) if self.pca else (self.vocabulary,)

    @property
    def model_inputs(self) -> tuple[Target, ...]:
        """The targets that the `train` stage reads."""
        fold_targets = (self.fold_encodings,) if self.fold_encodings else ()
        return *self.fitted_targets, self.train_encodings, *fold_targets

    @property
    def targets(self) -> tuple[Target, ...]:
        """All targets that this run builds, in dependency order."""
        sample_targets = () if self.reused else (self.sample,)
        return *sample_targets, *self.model_inputs, self.test_encodings

    def read_pca(self) -> Pca | None:
        """Read the PCA from its stage file, or return None if the channel has none."""
        if self.pca is None:
            return None
        with store.open_stage_file(self.pca.path) as file:
            return file.read_record(Pca)

    def read_fitted_channel(self) -> FittedChannel:
        """Return the PCA and the vocabulary, from the reused model or from their stage files."""
        if self.reused:
            return FittedChannel(self.settings, self.reused.pca, self.reused.vocabulary)
        with store.open_stage_file(self.vocabulary.path) as file:
            return FittedChannel(
                self.settings, self.read_pca(), file.read_record(self.settings.encoder.vocabulary_type)
            )

    def read_log_likelihoods(self) -> np.ndarray:
        """Return the log-likelihood after each iteration of fitting the vocabulary."""
        if self.reused:
            return self.reused.log_likelihoods
        with store.open_stage_file(self.vocabulary.path) as file:
            return file.read("log_likelihood")


@dataclass(frozen=True)
class Graph:
    """The targets of an experiment."""

    channels: dict[str, ChannelTargets]
    window_classifier: Target | None  # None if the config has no `windows` section
    window_scores: Target | None  # of the test split; also None under cross-validation
    model: Target
    scores: Target

    @property
    def targets(self) -> list[Target]:
        """All targets, without duplicates, in dependency order."""
        targets: list[Target | None] = []
        for channel in self.channels.values():
            targets += channel.targets
        targets += [self.window_classifier, self.window_scores, self.model, self.scores]
        return [target for target in dict.fromkeys(targets) if target]


def create_graph(
    config: Config, data: ExperimentData, context: RunContext, network_outputs: store.DiskOutputCache
) -> Graph:
    """Return the targets of `config` on `data`, in the work directory of `context`.

    The descriptor extractors of pretrained networks cache their outputs in `network_outputs`.
    """
    reused_channels = {}
    if context.vocabulary_path:
        reused_channels = load_reused_channels(context.vocabulary_path, config, context.executor.device)
    factory = _TargetFactory(config, data, context)
    channels = {
        name: factory.create_channel_targets(name, settings, reused_channels.get(name), network_outputs)
        for name, settings in config.all_channels.items()
    }
    window_classifier = None
    window_scores = None
    if config.windows:
        window_channels = [channels[name] for name in config.windows.channels]
        window_classifier, window_scores = factory.create_window_targets(window_channels)
    model = factory.create_model_target(list(channels.values()), window_classifier)
    scores = factory.create_scores_target(list(channels.values()), window_scores, model)
    return Graph(channels, window_classifier, window_scores, model, scores)


class _TargetFactory:
    """Creates the targets of `config` on `data`, in the work directory of `context`."""

    def __init__(self, config: Config, data: ExperimentData, context: RunContext) -> None:
        self._config = config
        self._data = data
        self._dataset = data.dataset
        self._context = context

    def create_channel_targets(
        self, name: str, settings: Channel, reused: ReusedChannel | None, network_outputs: store.DiskOutputCache
    ) -> ChannelTargets:
        """Return the targets of the channel `name`. If `reused` is set, its PCA and vocabulary are not fitted."""
        train = self._dataset.train
        test = self._dataset.test
        sample, pca, vocabulary = self._create_fitting_targets(name, settings)
        encoding_inputs: tuple[Target, ...] = ()
        if not reused:
            encoding_inputs = (pca, vocabulary) if pca else (vocabulary,)

        def create_encodings_target(split: Split, views: Views, split_name: str) -> Target:
            data_digests = {"images": self._compute_images_digest(split), "image ids": store.compute_digest(split.ids)}
            if reused:
                data_digests["kept vocabulary"] = reused.digest
            return self._create_target(
                "encode",
                escape_file_name(f"encodings-{split_name}.h5"),
                _dump_sections(settings, "encoder", "pooling") | {"views": views.model_dump()},
                encoding_inputs,
                data_digests,
                channel_name=name,
                split_name=split_name,
            )

        augment = settings.augment
        train_encodings = create_encodings_target(train, augment.train, train.name)
        is_same_split = train.name == test.name
        if self._dataset.cross_validated or (is_same_split and augment.train == augment.test):
            test_encodings = train_encodings
        else:
            test_name = f"{test.name}-as-test" if is_same_split else test.name
            test_encodings = create_encodings_target(test, augment.test, test_name)

        fold_encodings = None
        if self._data.refitted_folds:
            fold_encodings = self._create_target(
                "encode",
                escape_file_name(f"folds.encodings-{train.name}.h5"),
                train_encodings.settings | _dump_sections(self._config, "seed"),
                train_encodings.inputs,
                train_encodings.data_digests | {"folds": store.compute_digest(self._data.fold_plan.folds)},
                channel_name=name,
                split_name="folds",
            )
        extractor = settings.descriptor.with_output_cache(network_outputs)
        return ChannelTargets(
            name, settings, extractor, sample, pca, vocabulary, train_encodings, test_encodings, fold_encodings, reused
        )

    def _create_fitting_targets(self, name: str, settings: Channel) -> tuple[Target, Target | None, Target]:
        """Return the targets of the descriptor sample, the PCA (if any) and the vocabulary of the channel `name`."""
        data_digests = {"images": self._compute_images_digest(self._dataset.train)}
        if weights_digest := settings.descriptor.compute_fingerprint():
            data_digests["network's weights"] = weights_digest
        sample_settings = _dump_sections(self._config, "image", "seed")
        sample_settings |= _dump_sections(settings, "descriptor", vocabulary={"samples"})
        sample = self._create_target("extract", "descriptors.h5", sample_settings, (), data_digests, channel_name=name)
        pca = None
        if settings.pca:
            pca_settings = _dump_sections(settings, "pca")
            pca = self._create_target("fit-pca", "pca.h5", pca_settings, (sample,), {}, channel_name=name)
        vocabulary = self._create_target(
            "fit-gmm",
            f"{settings.encoder.vocabulary_type.file_stem}.h5",
            _dump_sections(settings, "vocabulary", "append") | _dump_sections(self._config, "seed"),
            (sample, pca) if pca else (sample,),
            {},
            channel_name=name,
        )
        return sample, pca, vocabulary

    def create_window_targets(self, channels: list[ChannelTargets]) -> tuple[Target, Target | None]:
        """Return the targets of the window classifier on `channels` and, unless cross-validated, its test scores."""
        train = self._dataset.train
        test = self._dataset.test
        fitted_targets = tuple(target for channel in channels for target in channel.fitted_targets)
        settings = _dump_sections(self._config, "windows", "seed")
        settings["channels"] = {channel.name: _dump_sections(channel.settings, "weight") for channel in channels}
        reused_digests = [channel.reused.digest if channel.reused else None for channel in channels]
        data_digests = {
            "images": self._compute_images_digest(train),
            "labels": store.compute_digest(self._dataset.classes, train.labels),
            "groups": store.compute_digest(self._data.training_groups),
            "boxes": store.compute_digest(self._data.training_boxes),
            "kept vocabulary": store.compute_digest(reused_digests),
        }
        classifier = self._create_target("windows", "windows.h5", settings, fitted_targets, data_digests)
        if self._dataset.cross_validated:
            return classifier, None
        scores = self._create_target(
            "windows",
            escape_file_name(f"windows-{test.name}.h5"),
            {},
            (*fitted_targets, classifier),
            {"images": self._compute_images_digest(test)},
            split_name=test.name,
        )
        return classifier, scores

    def create_model_target(self, channels: list[ChannelTargets], window_classifier: Target | None) -> Target:
        """Return the target of model.h5, which is trained on `channels` and includes `window_classifier`."""
        # `augment.test` is included because the model stores the views that `predict` uses.
        channel_settings = {
            channel.name: _dump_sections(channel.settings, "normalize", "weight", augment={"test"})
            for channel in channels
        }
        settings = _dump_sections(self._config, "svm", "seed")
        if self._config.channels:
            settings["channels"] = channel_settings
        else:
            settings |= channel_settings[""]
        inputs = [target for channel in channels for target in channel.model_inputs]
        if window_classifier:
            inputs.append(window_classifier)
        data_digests = {
            "labels": store.compute_digest(self._dataset.classes, self._dataset.train.labels),
            "split": str(self._dataset.cross_validated),
            "groups": store.compute_digest(self._data.training_groups),
        }
        return self._create_target("train", "model.h5", settings, tuple(inputs), data_digests)

    def create_scores_target(
        self, channels: list[ChannelTargets], window_scores: Target | None, model: Target
    ) -> Target:
        """Return the target of scores.h5: `model` applied to the test encodings of `channels`, plus `window_scores`."""
        inputs = [channel.test_encodings for channel in channels]
        if window_scores:
            inputs.append(window_scores)
        data_digests = {
            "labels": store.compute_digest(self._dataset.test.name, self._dataset.test.labels),
            "skipped images": store.compute_digest(sorted(path.name for path in self._data.scan_result.errors)),
        }
        settings = {"eval": {"metric": select_metric(self._config, self._dataset)}}
        target = self._create_target("eval", "scores.h5", settings, (*inputs, model), data_digests)
        return replace(target, outputs=get_output_paths(self._context.work_directory, self._dataset, self._config))

    def _compute_images_digest(self, split: Split) -> str:
        """Return one digest of the contents of all images of `split`, in order."""
        return store.compute_digest(self._data.get_digests(split))

    def _create_target(
        self,
        stage: str,
        file_name: str,
        settings: dict[str, Any],
        inputs: tuple[Target, ...],
        data_digests: dict[str, str],
        channel_name: str = "",
        split_name: str = "",
    ) -> Target:
        """Return a `Target` for `file_name` in the work directory, prefixed with `channel_name` if there is one."""
        if channel_name:
            file_name = f"{channel_name}.{file_name}"
        directory = self._context.work_directory
        path = directory / file_name
        target = Target(stage, path, settings, inputs, data_digests, channel_name=channel_name, split_name=split_name)
        if self._context.uses_key_directories:
            return replace(target, path=directory / target.cache_key / file_name)
        return target


def _dump_sections(settings: Settings, *section_names: str, **keys_by_section: set[str]) -> dict[str, Any]:
    """Return the entire sections `section_names` of `settings`, and only the keys `keys_by_section` of others.

    Default values are included, so that a changed default makes old files stale.
    """
    selection: dict[str, Any] = dict.fromkeys(section_names, True) | keys_by_section
    return settings.model_dump(mode="json", include=selection)
