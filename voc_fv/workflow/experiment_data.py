"""The data set of an experiment, with the file metadata and the fold assignment derived from it."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from voc_fv import store
from voc_fv.classifiers.training import HoldOut
from voc_fv.config import Channel
from voc_fv.datasets import Dataset, Split
from voc_fv.datasets.boxes import Box
from voc_fv.datasets.diagnostics import collect_image_diagnostics
from voc_fv.datasets.file_scanner import ScanResult
from voc_fv.datasets.groups import list_records
from voc_fv.datasets.training_boxes import read_training_boxes
from voc_fv.model.training import FoldPlan
from voc_fv.sources import Source
from voc_fv.workflow.vocabulary_reuse import is_trained_on


@dataclass(frozen=True, eq=False)
class ExperimentData:
    """What the stages know about the images without loading them."""

    dataset: Dataset  # without the unreadable files
    scan_result: ScanResult
    source: Source
    seed: int  # of the fold assignment
    vocabulary_path: Path | None  # a model whose PCA and vocabularies are reused

    @property
    def all_paths(self) -> list[Path]:
        """The paths of the training images, followed by those of the test images."""
        return self.dataset.train.paths + self.dataset.test.paths

    @property
    def warnings(self) -> list[str]:
        """The warnings of the data set, and one for each skipped file."""
        return self.dataset.warnings + [f"Skipping {problem}" for problem in self.scan_result.errors.values()]

    @cached_property
    def diagnostics(self) -> dict[str, list[str]]:
        """Descriptions of suspicious images, by category."""
        return collect_image_diagnostics(self.dataset, self.scan_result)

    @cached_property
    def training_boxes(self) -> list[list[Box]]:
        """The bounding boxes of each training image."""
        return read_training_boxes(self.dataset, self.scan_result)

    @cached_property
    def training_groups(self) -> np.ndarray:
        """The (N,) group of each training image, numbered from 0."""
        return self.dataset.grouping.get_group_indices(self.dataset.train.paths)

    @cached_property
    def fold_plan(self) -> FoldPlan:
        """The assignment of the training images to cross-validation folds."""
        labels = self.dataset.train.labels
        assert labels is not None  # `Dataset.find_training_problems` reports an unlabeled split
        hold_out: HoldOut = "all" if self.dataset.cross_validated else "enough"
        return FoldPlan(labels, self.training_groups, self.seed, hold_out)

    @cached_property
    def refitted_folds(self) -> list[int]:
        """The folds that get their own vocabulary: none if the reused vocabulary was fitted to other images."""
        train = self.dataset.train
        if train.labels is None or not train or not self.fold_plan.refitted_folds:
            return []
        if self.vocabulary_path and not is_trained_on(self.vocabulary_path, self.get_digests(train)):
            return []
        return self.fold_plan.refitted_folds

    def get_digest(self, path: Path) -> str:
        """Return the content digest of the image at `path`."""
        return self.scan_result.images[path].digest

    def get_digests(self, split: Split) -> list[str]:
        """Return the content digest of each image of `split`."""
        return [self.get_digest(path) for path in split.paths]

    def get_shape(self, path: Path) -> tuple[int, int]:
        """Return the (height, width) that the image at `path` has after loading and resizing."""
        return self.source.get_item_shape(self.scan_result.images[path])

    def get_blank_mask(self, split: Split) -> np.ndarray:
        """Return an (N,) boolean mask of the blank images of `split`."""
        return np.array([self.source.is_blank_file(path, self.scan_result.images[path]) for path in split.paths], bool)

    def count_patches(self, channel: Channel, paths: list[Path]) -> np.ndarray:
        """Return the (N,) number of patches of `channel` in each whole image of `paths`, including uniform patches."""
        shapes = [self.get_shape(path) for path in paths]
        count_by_shape = {shape: channel.descriptor.count_patches(*shape) for shape in set(shapes)}
        return np.array([count_by_shape[shape] for shape in shapes])

    def compute_label_digests(self) -> dict[str, str]:
        """Return a digest of each image's class names, by the image's content digest."""
        label_digests = {}
        for split in (self.dataset.train, self.dataset.test):
            for record in list_records(self.dataset, split, self.scan_result):
                label_digests[record.metadata.digest] = store.compute_digest(sorted(record.classes))
        return label_digests
