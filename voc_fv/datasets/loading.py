"""Loads a dataset from a path: its splits, its classes, and a label matrix for each split."""

import unicodedata
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from voc_fv.datasets.file_scanner import FileScanner
from voc_fv.datasets.format_detection import detect_layout
from voc_fv.datasets.holdout import Holdout
from voc_fv.datasets.result_files import get_result_file_name
from voc_fv.datasets.spelling import NgramIndex, find_misspellings
from voc_fv.datasets.splits import RawSplit, pool_splits, read_split, select_splits, select_tuning_splits
from voc_fv.datasets.types import (
    ABSENT,
    Dataset,
    DataSettings,
    Example,
    Layout,
    Split,
    count_labels,
    format_untrainable_class_error,
)
from voc_fv.errors import format_suggestion, raise_if_problems
from voc_fv.sources import DEFAULT_IMAGE_SOURCE, Source

MAX_FILE_NAME_BYTES = 255


def load_dataset(
    data: DataSettings, holdout: Holdout | None = None, for_tuning: bool = False, source: Source = DEFAULT_IMAGE_SOURCE
) -> Dataset:
    """Load the training and test splits that the settings `data` select, for the file type of `source`.

    Images are read only if the dataset has no test split, in which case `holdout` creates one. With `for_tuning`,
    the result's `test` holds validation images and the real test split is not read.

    Invalid labels are collected in the result's `problems`, so that all of them can be reported together.
    """
    layout = detect_layout(Path(data.root).expanduser(), data, source)
    if holdout is None:
        holdout = Holdout(FileScanner(), data.split_seed, data.test_fraction)
    if for_tuning:
        train, test = select_tuning_splits(layout, data, holdout)
    elif data.cross_validate:
        pooled = pool_splits(layout, data)
        return replace(_build_dataset(layout, data, pooled, pooled), cross_validated=True)
    else:
        train, test = select_splits(layout, data, holdout)
    return _build_dataset(layout, data, train, test)


def load_for_scoring(data: DataSettings, source: Source) -> Dataset:
    """Load the items of `source` on which to evaluate a trained model. The result's training split is empty.

    The split is `data.test`. Its default, "test", falls back to "val", and then to all images.
    """
    layout = detect_layout(Path(data.root).expanduser(), data, source)
    split_name = next(filter(layout.has_split, ("test", "val")), None) if data.test == "test" else data.test
    test = read_split(layout, split_name) if split_name else RawSplit("all", layout.list_examples(None))
    return _build_dataset(layout, data, RawSplit("train", []), test)


def load_split(data: DataSettings, name: str, holdout: Holdout) -> tuple[Layout, list[str], Split]:
    """Return the layout, the class names and the ground truth of the split `name` under `data.root`.

    If the dataset lacks that split, "all" means all labeled images and "test" means those that `holdout` selects.
    The image files need not exist if the labels are stored separately.
    """
    layout = detect_layout(Path(data.root), data, DEFAULT_IMAGE_SOURCE)
    if layout.has_split(name) or name not in ("test", "all"):
        raw_split = read_split(layout, name)
    elif name == "test":
        _, raw_split = select_splits(layout, data.model_copy(update={"train": "trainval", "test": "test"}), holdout)
    elif data.cross_validate:
        raw_split = pool_splits(layout, data)
    else:
        raw_split = RawSplit("all", [example for example in layout.list_examples(None) if example.labels is not None])
    raise_if_problems(layout.problems + [example.error for example in raw_split.examples if example.error])
    class_names = {*layout.declared_classes, *count_labels(raw_split.examples)} - set(data.ignore)
    if data.classes:
        class_names &= set(data.classes)
    classes = sorted(class_names)
    return layout, classes, _build_split(raw_split, classes)


def _build_dataset(layout: Layout, data: DataSettings, train: RawSplit, test: RawSplit) -> Dataset:
    """Validate the class and image names of `train` and `test`, and combine them into a `Dataset`."""
    classes = _select_classes(layout, data, train.examples, test.examples)
    layout.problems += _check_class_name_lengths(layout.root, classes, test.name)
    examples = train.examples + test.examples
    for example in examples:
        if not _is_storable_name(example.id):
            example.error = f"{str(example.path)!r}: the name has a control character or is not UTF-8. Rename it."
    train_split = _build_split(train, classes)
    test_split = _build_split(test, classes)
    return Dataset(
        root=layout.root,
        description=layout.description,
        metric=layout.metric,
        classes=classes,
        train=train_split,
        test=test_split,
        problems=list(dict.fromkeys(layout.problems)),
        warnings=layout.warnings,
        bad_images={example.path: example.error for example in examples if example.error},
        ties_keep_order=layout.ties_keep_order,
        group_column=layout.group_column,
    )


def _select_classes(layout: Layout, data: DataSettings, train: list[Example], test: list[Example]) -> list[str]:
    """Return the sorted classes of `train` and `test` to learn, filtered by `data.classes` and `data.ignore`.

    Appends a message to `layout.problems` for each class that is unknown, invalid, misspelled or absent from `train`.
    """
    origins = dict(layout.declared_classes)
    for example in train + test:
        for name in example.labels or ():
            origins.setdefault(name, example.origin)
    name_index = NgramIndex(origins)
    for key, configured_names in (("classes", data.classes), ("ignore", data.ignore)):
        for name in configured_names:
            if name not in origins:
                hint = format_suggestion(name, name_index.find_similar(name))
                layout.problems.append(f"data.{key}: the data set has no class '{name}'.{hint}")
    names = set(origins) - set(data.ignore)
    layout.problems += [
        f"{origins[name]!r}: class {name!r} has a control character or is not UTF-8. Rename it."
        for name in sorted(names)
        if not _is_storable_name(name)
    ]
    if data.classes:
        return sorted(names & set(data.classes))

    total_counts = count_labels(train + test)
    training_counts = count_labels(train)
    corrections = find_misspellings(
        Counter({name: total_counts[name] for name in sorted(names - set(layout.declared_classes))})
    )
    training_name_index = NgramIndex(training_counts)
    classes = []
    for name in sorted(names):
        if name in corrections:
            layout.problems.append(
                f"{origins[name]}: class '{name}' looks like a misspelling of '{corrections[name]}'. "
                "Correct it, or name the classes to learn in data.classes."
            )
        elif total_counts[name] and training_counts and not training_counts[name]:
            hint = format_suggestion(name, training_name_index.find_similar(name))
            layout.problems.append(f"{origins[name]}: {format_untrainable_class_error(name, hint)}")
        else:
            classes.append(name)
    return classes


def _check_class_name_lengths(root: Path, classes: list[str], split_name: str) -> list[str]:
    """Return an error message for each of `classes` whose result file for `split_name` would have too long a name."""
    byte_counts = {name: len(get_result_file_name(split_name, name).encode(errors="replace")) for name in classes}
    return [
        f"{root}: the name of class '{name[:40]}…' is too long for its result file. "
        f"Shorten it by {byte_count - MAX_FILE_NAME_BYTES} bytes."
        for name, byte_count in byte_counts.items()
        if byte_count > MAX_FILE_NAME_BYTES
    ]


def _build_split(raw_split: RawSplit, classes: list[str]) -> Split:
    """Convert `raw_split` to a `Split` whose label matrix has a column for each of `classes`.

    If only some examples are labeled, sets an error message on each of the others.
    """
    split_name, examples = raw_split
    labels = None
    if any(example.labels is not None for example in examples):
        columns = {name: column for column, name in enumerate(classes)}
        labels = np.full((len(examples), len(classes)), ABSENT, np.int8)
        for row, example in enumerate(examples):
            if example.labels is None and not example.error:
                example.error = f"{example.path}: the image has no label, but other images in '{split_name}' do."
            for class_name, label in (example.labels or {}).items():
                if class_name in columns:
                    labels[row, columns[class_name]] = label
    return Split(
        name=split_name,
        ids=[example.id for example in examples],
        paths=[example.path for example in examples],
        labels=labels,
        boxes={example.path: example.boxes for example in examples if example.boxes},
        masks={example.path: example.masks for example in examples if example.masks},
        group_cells={example.path: example.group for example in examples if example.group},
    )


def _is_storable_name(name: str) -> bool:
    """Return whether `name` has no control character and no surrogate, which stands for an undecodable byte.

    Result files have one name per line, and HDF5 strings can hold neither a NUL nor a surrogate.
    """
    return name.isprintable() or not any(unicodedata.category(character) in ("Cc", "Cs") for character in name)
