"""The `extract` stage: a seeded sample of the training images' descriptors and, optionally, all descriptors."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from voc_fv import store
from voc_fv.descriptors import Patches, allocate_sample_counts
from voc_fv.model.fitting import iterate_sample
from voc_fv.support.progress import create_progress_bar
from voc_fv.workflow.build import Build
from voc_fv.workflow.experiment import Experiment
from voc_fv.workflow.graph import ChannelTargets
from voc_fv.workflow.targets import Target


def estimate_file_bytes(experiment: Experiment, target: Target) -> int:
    """Return the size of the descriptor sample of `target`."""
    channel = experiment.graph.channels[target.channel_name]
    return _estimate_descriptor_bytes(channel, count_sample_rows(experiment, channel))


def build_target(experiment: Experiment, build: Build, store_all_descriptors: bool = False) -> None:
    """Write one channel's descriptor sample and, if `store_all_descriptors`, every descriptor of every image."""
    channel = experiment.graph.channels[build.target.channel_name]
    row_count = count_sample_rows(experiment, channel)
    if store_all_descriptors:
        paths = list(_get_path_by_digest(experiment).values())
        row_count += int(experiment.data.count_patches(channel.settings, paths).sum())
    with store.AppendableFile(build.target.path, _estimate_descriptor_bytes(channel, row_count)) as file:
        _write_sample(experiment, channel, build.label, file)
        index_arrays = _write_all_descriptors(experiment, channel, file) if store_all_descriptors else {}
        file.finish(build.create_header(), index_arrays)


def count_sample_rows(experiment: Experiment, channel: ChannelTargets) -> int:
    """Return the maximum size of the sample of `channel`: an equal quota per training image, limited by its patches."""
    paths = experiment.dataset.train.paths
    quotas = allocate_sample_counts(channel.settings.vocabulary.samples, len(paths))
    return int(np.minimum(quotas, experiment.data.count_patches(channel.settings, paths)).sum())


def iterate_sample_blocks(experiment: Experiment, channel: ChannelTargets, label: str) -> Iterator[Patches]:
    """Yield the stored sample of `channel` in blocks that fit the device, with a progress bar titled `label`."""
    with store.open_stage_file(channel.sample.path) as file:
        vectors = file["sample"]
        frames = file.read("frames")
        block_size = experiment.device.get_block_row_count(max(vectors.shape[1], channel.settings.vocabulary.size))
        for start in create_progress_bar(range(0, len(vectors), block_size), label, "blocks"):
            yield Patches(vectors[start : start + block_size], frames[start : start + block_size])


def has_all_descriptors(experiment: Experiment, path: Path) -> bool:
    """Return whether the stage file at `path` stores the descriptors of every image of `experiment`."""
    with store.open_stage_file(path) as file:
        return StoredDescriptors(file).rows_by_digest.keys() >= _get_path_by_digest(experiment).keys()


class StoredDescriptors:
    """Reads the descriptors that `extract --all` stored in `file`. `rows_by_digest` is empty if there are none."""

    def __init__(self, file: store.StageFile) -> None:
        self._file = file
        self.rows_by_digest: dict[str, slice] = {}
        if "all" in file:
            starts = file.read("all/starts")
            for digest, start, stop in zip(file.read("all/digests"), starts[:-1], starts[1:], strict=True):
                self.rows_by_digest[digest] = slice(start, stop)

    def read_patches(self, digest: str) -> Patches:
        """Return the descriptors of the image whose content digest is `digest`."""
        rows = self.rows_by_digest[digest]
        frames = np.hstack([self._file["all/positions"][rows], self._file["all/scales"][rows]])
        return Patches(self._file["all/vectors"][rows], frames)


def _estimate_descriptor_bytes(channel: ChannelTargets, row_count: int) -> int:
    """Return the size of `row_count` float32 descriptors of `channel`, each with its x, y and scale."""
    return 4 * row_count * (channel.settings.descriptor.dim + 3)


def _write_sample(experiment: Experiment, channel: ChannelTargets, label: str, file: store.AppendableFile) -> None:
    """Append the descriptor sample of `channel` to `file`, with a progress bar titled `label`."""
    train = experiment.dataset.train
    batch = experiment.create_batch(train.paths)
    sample_size = channel.settings.vocabulary.samples
    image_samples = iterate_sample(batch, channel.extractor, sample_size, experiment.config.seed)
    row_count = 0
    for patches in create_progress_bar(image_samples, label, "images", min(len(batch), sample_size)):
        file.append("sample", patches.vectors)
        file.append("frames", patches.frames)
        row_count += len(patches.vectors)
    channel.settings.check_sample_count(
        row_count, f"{experiment.dataset.root}: the {train.name} images", experiment.source
    )


def _write_all_descriptors(
    experiment: Experiment, channel: ChannelTargets, file: store.AppendableFile
) -> dict[str, object]:
    """Append the descriptors of every distinct image to `file`, and return the arrays that index them.

    The descriptors of image i are the rows from `all/starts[i]` to `all/starts[i + 1]`.
    """
    extractor = channel.extractor
    path_by_digest = _get_path_by_digest(experiment)
    paths = list(path_by_digest.values())
    image_patches = experiment.create_batch(paths).map(lambda device: partial(extractor.extract_patches, device=device))
    starts = [0]
    for patches in create_progress_bar(image_patches, "extract --all", "images", len(paths)):
        file.append("all/vectors", patches.vectors)
        file.append("all/positions", patches.frames[:, :2])
        file.append("all/scales", patches.frames[:, 2:])
        starts.append(starts[-1] + len(patches.vectors))
    id_by_path: dict[Path, str] = {}
    for split in (experiment.dataset.train, experiment.dataset.test):
        id_by_path.update(zip(split.paths, split.ids, strict=True))
    return {"all/ids": [id_by_path[path] for path in paths], "all/digests": list(path_by_digest), "all/starts": starts}


def _get_path_by_digest(experiment: Experiment) -> dict[str, Path]:
    """Return one path for each distinct training or test image, by content digest."""
    return {experiment.data.get_digest(path): path for path in experiment.data.all_paths}
