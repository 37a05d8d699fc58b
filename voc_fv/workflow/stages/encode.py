"""The `encode` stage: one unnormalized vector for each image of a split."""

import logging
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path

import numpy as np

from voc_fv import store
from voc_fv.descriptors import Patches
from voc_fv.errors import summarize_cases
from voc_fv.images.views import Views
from voc_fv.model.channel import FittedChannel
from voc_fv.model.encoding import prepare_blocks
from voc_fv.model.trained_model import resolve_model_path
from voc_fv.workflow.build import Build
from voc_fv.workflow.encoding_cache import open_cached_vectors
from voc_fv.workflow.experiment import Experiment
from voc_fv.workflow.graph import ChannelTargets
from voc_fv.workflow.stages.encode_folds import encode_folds, estimate_fold_file_bytes
from voc_fv.workflow.stages.extract import StoredDescriptors
from voc_fv.workflow.targets import Target
from voc_fv.workflow.vocabulary_reuse import compute_channel_digest

log = logging.getLogger(__name__)


def estimate_file_bytes(experiment: Experiment, target: Target) -> int:
    """Return the size of the float32 vectors of `target`."""
    channel = experiment.graph.channels[target.channel_name]
    if target is channel.fold_encodings:
        return estimate_fold_file_bytes(experiment, channel)
    split = experiment.dataset.train if target is channel.train_encodings else experiment.dataset.test
    return 4 * len(split) * channel.settings.vector_dim


def build_target(experiment: Experiment, build: Build) -> None:
    """Encode one split with one channel, and write the (N, D) vectors to `build.target`."""
    target = build.target
    channel = experiment.graph.channels[target.channel_name]
    if target is channel.fold_encodings:
        encode_folds(experiment, build)
        return
    is_training_split = target is channel.train_encodings
    split = experiment.dataset.train if is_training_split else experiment.dataset.test
    views = channel.settings.augment.train if is_training_split else channel.settings.augment.test
    fitted = channel.read_fitted_channel()
    channel_digest = compute_channel_digest(experiment.config, fitted)
    method_digest = store.compute_digest(target.stage_properties.version, target.settings, channel_digest)

    def compute_vectors(start_row: int) -> Iterator[np.ndarray]:
        return _load_or_encode_vectors(experiment, channel, fitted, views, split.paths[start_row:], method_digest)

    def format_zero_rows_warning(rows: list[int]) -> str:
        scope = f"{split.name} images"
        if channel.name:
            scope += f" in channel {channel.name}"
        cause = experiment.source.empty_item_reason.capitalize()
        return summarize_cases(f"{cause}, so encoded as zeros ({scope})", [split.ids[row] for row in rows])

    digests = np.array(experiment.data.get_digests(split), "S")
    extra_arrays = {"ids": split.ids, "digests": digests, "method": np.bytes_(method_digest)}
    build.save_rows((len(split), fitted.dim), compute_vectors, extra_arrays, format_zero_rows_warning)


def _load_or_encode_vectors(
    experiment: Experiment,
    channel: ChannelTargets,
    fitted: FittedChannel,
    views: Views,
    paths: list[Path],
    method_digest: str,
) -> Iterator[np.ndarray]:
    """Yield the vector of each of `paths`, encoding only the images that have no stored vector for `method_digest`.

    Stored vectors are looked up in the work directory, and in the directory of the model that `--vocabulary` names.
    """
    directories = {experiment.work_directory.resolve()}
    if vocabulary_path := experiment.context.vocabulary_path:
        directories.add(resolve_model_path(vocabulary_path).parent.resolve())
    with open_cached_vectors(directories, method_digest) as cached_vectors:
        new_paths = [path for path in paths if experiment.data.get_digest(path) not in cached_vectors]
        if len(new_paths) < len(paths):
            log.info("encode: vectors reused: %d, new: %d", len(paths) - len(new_paths), len(new_paths))
        with closing(_encode_images(experiment, channel, fitted, views, new_paths)) as new_vectors:
            for path in paths:
                cached_vector = cached_vectors.get(experiment.data.get_digest(path))
                yield next(new_vectors) if cached_vector is None else cached_vector.read()


def _encode_images(
    experiment: Experiment, channel: ChannelTargets, fitted: FittedChannel, views: Views, paths: list[Path]
) -> Generator[np.ndarray, None, None]:
    """Yield the vector of each of `paths` over `views`, from the descriptors of `extract --all` if they are usable."""
    if experiment.executor.is_local and views.is_identity and not channel.sample.get_stale_reason():
        with store.open_stage_file(channel.sample.path) as file:
            descriptors = StoredDescriptors(file)
            if all(experiment.data.get_digest(path) in descriptors.rows_by_digest for path in paths):
                yield from _encode_stored_descriptors(experiment, channel, fitted, descriptors, paths)
                return
    yield from fitted.encode_batch(experiment.create_batch(paths), channel.extractor, views)


def _encode_stored_descriptors(
    experiment: Experiment,
    channel: ChannelTargets,
    fitted: FittedChannel,
    descriptors: StoredDescriptors,
    paths: list[Path],
) -> Iterator[np.ndarray]:
    """Yield the vector of each of `paths` from its stored `descriptors`, without loading the image."""
    device = experiment.device
    extractor = channel.extractor
    encoder = fitted.create_encoder(device)

    def read_patches(path: Path) -> tuple[Patches, tuple[int, int]]:
        return descriptors.read_patches(experiment.data.get_digest(path)), experiment.data.get_shape(path)

    def encode_patches(patches_and_shape: tuple[Patches, tuple[int, int]]) -> np.ndarray:
        patches, image_shape = patches_and_shape
        return encoder.encode(
            prepare_blocks(extractor, extractor.split_into_blocks(patches, device), image_shape, device)
        )

    return device.load_and_map(read_patches, encode_patches, paths)
