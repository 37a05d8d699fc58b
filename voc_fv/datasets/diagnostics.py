"""Diagnostics: properties of the images and their groups that do not stop a run, but affect its metrics."""

import numpy as np

from voc_fv.datasets.file_scanner import ScanResult
from voc_fv.datasets.grouping import ImageRecord, enumerate_keys, list_members
from voc_fv.datasets.groups import list_records
from voc_fv.datasets.types import Dataset

LEAKAGE_HEADING = "Test images that are copies of training images, which inflates the metrics"
LABEL_CONFLICT_HEADING = "Copies of one photograph under different labels"
CROSSING_GROUP_HEADING = "Groups with images in both splits, which inflates the metrics"
SINGLE_GROUP_HEADING = "Classes whose training images are all one group, so that no fold can validate them"


def collect_image_diagnostics(dataset: Dataset, scan: ScanResult) -> dict[str, list[str]]:
    """Check `dataset` for leakage, label conflicts and the per-file warnings in `scan`. Returns messages by heading."""
    test = dataset.test.select_rows([]) if dataset.cross_validated else dataset.test
    records = list_records(dataset, dataset.train, scan) + list_records(dataset, test, scan)
    labeled_count = len(dataset.train) if test.labels is None else len(records)
    paths = [record.path for record in records]
    duplicate_ids = enumerate_keys(dataset.grouping.duplicate_ids.get(path, path) for path in paths)
    diagnostics = _describe_duplicates(records, duplicate_ids, len(dataset.train), labeled_count)
    diagnostics[CROSSING_GROUP_HEADING] = _describe_crossing_groups(dataset, records, duplicate_ids)
    diagnostics[SINGLE_GROUP_HEADING] = _describe_single_group_classes(dataset)
    for path in dict.fromkeys(paths):
        if warning := scan.images[path].diagnostic:
            heading, detail = warning
            diagnostics.setdefault(heading, []).append(f"{path}: {detail}")
    return {heading: lines for heading, lines in diagnostics.items() if lines}


def _describe_duplicates(
    records: list[ImageRecord], duplicate_ids: np.ndarray, training_count: int, labeled_count: int
) -> dict[str, list[str]]:
    """Report the `records` with equal `duplicate_ids` that differ in split or labels. Returns messages by heading.

    The first `training_count` records are training images, and the first `labeled_count` have labels.
    """
    diagnostics: dict[str, list[str]] = {LEAKAGE_HEADING: [], LABEL_CONFLICT_HEADING: []}
    for first_index, *other_indices in list_members(duplicate_ids):
        original = records[first_index]
        for index in other_indices:
            copy = records[index]
            relation = (
                "is the same image as" if copy.metadata.digest == original.metadata.digest else "looks like a copy of"
            )
            if first_index < training_count <= index:
                diagnostics[LEAKAGE_HEADING].append(f"{copy.path} {relation} the training image {original.path}")
            if index < labeled_count and copy.classes != original.classes:
                labels = f"{_format_classes(copy)}; {_format_classes(original)}"
                diagnostics[LABEL_CONFLICT_HEADING].append(
                    f"{copy.path} {relation} {original.path}, but their labels conflict: {labels}"
                )
    return diagnostics


def _format_classes(record: ImageRecord) -> str:
    return ", ".join(sorted(record.classes)) if record.classes else "no class"


def _describe_crossing_groups(dataset: Dataset, records: list[ImageRecord], duplicate_ids: np.ndarray) -> list[str]:
    """Return a message for each group of `records` with images in both splits of `dataset`.

    A group whose (N,) `duplicate_ids` are all equal is omitted, because it is reported as leakage.
    """
    lines = []
    for members in list_members(dataset.grouping.get_group_indices([record.path for record in records])):
        if members[0] < len(dataset.train) <= members[-1] and len(set(duplicate_ids[members])) > 1:
            first, last = records[members[0]], records[members[-1]]
            training_count = sum(index < len(dataset.train) for index in members)
            has_one_cell = first.group_cell and all(records[index].group_cell == first.group_cell for index in members)
            name = f"{dataset.group_column} '{first.group_cell}'" if has_one_cell else "one group"
            lines.append(
                f"{name} is in both splits, with {training_count} training and {len(members) - training_count} test "
                f"images, such as {first.path} and {last.path}"
            )
    return lines


def _describe_single_group_classes(dataset: Dataset) -> list[str]:
    """Return a message for each class of `dataset` that has several training images, all in one group."""
    if dataset.train.labels is None:
        return []
    groups = dataset.grouping.get_group_indices(dataset.train.paths)
    lines = []
    for name, is_positive in zip(dataset.classes, dataset.train.labels.T > 0, strict=True):
        if is_positive.sum() > 1 and len(set(groups[is_positive])) == 1:
            lines.append(f"the {is_positive.sum()} training images of class '{name}' are all one group")
    return lines
