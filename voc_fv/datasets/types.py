"""The `data` settings, the `Layout` interface with its `Example` records, and the loaded `Dataset`."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, field_validator

from voc_fv.classifiers.ranking import Metric
from voc_fv.datasets.boxes import BoxReader
from voc_fv.datasets.grouping import Grouping
from voc_fv.datasets.setting_hints import format_setting
from voc_fv.support.settings import Settings

PRESENT, DIFFICULT, ABSENT = 1, 0, -1  # the label values of VOC
SPLIT_ALIASES = {
    "trainval": "trainval",
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


NameTuple = Annotated[tuple[str, ...], Field(strict=False)]
LayoutName = Literal[
    "auto", "folders", "table", "lists", "voc", "cvat", "coco", "yolo", "label-studio", "labelme", "cub"
]


class DataSettings(Settings):
    """The `data` section of a config. docs/configuration.md describes each key."""

    root: str = "data/VOCdevkit/VOC2007"
    train: str = "trainval"
    test: str = "test"
    test_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.25
    split_seed: Annotated[int, Field(ge=0)] = 0
    cross_validate: bool = False
    classes: NameTuple = ()
    ignore: NameTuple = ()
    skip_bad_images: bool = False
    layout: LayoutName = "auto"
    path_column: str = ""
    label_column: str = ""
    class_columns: NameTuple = ()
    split_column: str = ""
    group_column: str = ""
    group_pattern: str = ""
    duplicates: Literal["auto", "exact", "off"] = "auto"
    label_separator: Annotated[str, Field(min_length=1)] = "auto"

    @field_validator("train", "test", "classes", "ignore", "class_columns", mode="before")
    @classmethod
    def _convert_integers_to_names(cls, value: object) -> object:
        """YAML parses a split or class named 1 as an integer: convert `value`, or its items, to strings."""
        if isinstance(value, list | tuple):
            return [str(item) if type(item) is int else item for item in value]
        return str(value) if type(value) is int else value

    @field_validator("group_pattern")
    @classmethod
    def _validate_group_pattern(cls, pattern: str) -> str:
        """Return `pattern`, or raise `ValueError` if it is not a valid regular expression."""
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"{pattern!r} is not a valid regular expression: {error}") from None
        return pattern


def normalize_split_name(name: str) -> str:
    """Return "train", "val", "trainval" or "test" if `name` is an alias such as "seg_test", or else `name.lower()`."""
    standard_names = {SPLIT_ALIASES[word] for word in re.findall("[a-z]+", name.lower()) if word in SPLIT_ALIASES}
    return standard_names.pop() if len(standard_names) == 1 else name.lower()


@dataclass
class Example:
    """One image and its annotations, as a `Layout` reads them."""

    id: str
    path: Path
    labels: dict[str, int] | None  # by class name; a missing class is ABSENT. None if the image is unlabeled
    origin: str = ""  # the file and line that define its labels, for messages
    error: str = ""  # an error message if the image is unusable
    boxes: BoxReader | None = field(default=None, kw_only=True, compare=False)
    group: str = field(default="", kw_only=True)  # its cell in a table's group column; empty if it has none
    masks: tuple[Path, ...] = field(default=(), kw_only=True, compare=False)  # its segmentation masks


def count_labels(examples: list[Example]) -> Counter[str]:
    """Count the `examples` whose labels list each class, whatever the label's value."""
    return Counter(name for example in examples for name in example.labels or ())


class Layout(ABC):
    """The reader of a dataset at `root` in one on-disk format."""

    description: str
    metric: Metric = "voc07"
    ties_keep_order = False  # whether equal scores are ranked in file order, as in the VOC devkit

    def __init__(self, root: Path) -> None:
        self.root = root
        self.problems: list[str] = []  # errors that do not concern a single image
        self.warnings: list[str] = []
        self.splits: dict[str, str] = {}  # normalized split name -> where its first image is listed
        self.declared_classes: dict[str, str] = {}  # class name -> where it is declared, such as a class list
        self.group_column = ""  # the heading of the column that `Example.group` was read from, if any

    def has_split(self, split_name: str) -> bool:
        """Return whether the dataset has the split `split_name`, or an alias of it."""
        return self.get_split_key(split_name) in self.splits

    def get_split_key(self, split_name: str) -> str:
        """Return the key of `split_name` in `splits`. An exact match wins, so "train_2" can exist beside "train"."""
        return split_name.lower() if split_name.lower() in self.splits else normalize_split_name(split_name)

    @abstractmethod
    def list_examples(self, split: str | None) -> list[Example]:
        """Return the examples of the split named `split`, or all examples if it is None."""


@dataclass(frozen=True)
class Split:
    """The N images of one split, with their labels for C classes."""

    name: str
    ids: list[str]
    paths: list[Path]
    labels: np.ndarray | None  # (N, C) int8 of PRESENT, DIFFICULT and ABSENT; None if the split is unlabeled
    boxes: dict[Path, BoxReader] = field(default_factory=dict, compare=False)
    masks: dict[Path, tuple[Path, ...]] = field(default_factory=dict, compare=False)  # by image path
    group_cells: dict[Path, str] = field(default_factory=dict, compare=False)  # `Example.group`, by image path

    def __len__(self) -> int:
        return len(self.ids)

    def exclude_paths(self, paths: Collection[Path]) -> "Split":
        """Return a copy without the images at `paths`."""
        return self.select_rows([row for row, path in enumerate(self.paths) if path not in paths])

    def reindex_classes(self, current_classes: list[str], new_classes: list[str]) -> "Split":
        """Return a copy whose label columns, now `current_classes`, are `new_classes`. Added classes are ABSENT."""
        if self.labels is None:
            return self
        columns = {name: column for column, name in enumerate(current_classes)}
        # Classes that are not in `current_classes` read the appended column.
        padded = np.pad(self.labels, ((0, 0), (0, 1)), constant_values=ABSENT)
        return replace(self, labels=padded[:, [columns.get(name, -1) for name in new_classes]])

    def select_rows(self, rows: list[int]) -> "Split":
        """Return a copy with only the images at the indices `rows`."""
        return replace(
            self,
            ids=[self.ids[row] for row in rows],
            paths=[self.paths[row] for row in rows],
            labels=None if self.labels is None else self.labels[rows],
        )


@dataclass(frozen=True)
class Dataset:
    """A training split and a test split, whose label columns are `classes`, with the messages from loading them."""

    root: Path
    description: str
    metric: Metric
    classes: list[str]
    train: Split
    test: Split
    problems: list[str] = field(default_factory=list)  # errors that stop a run
    warnings: list[str] = field(default_factory=list)
    bad_images: dict[Path, str] = field(default_factory=dict)  # errors that `data.skip_bad_images` can skip
    ties_keep_order: bool = False
    cross_validated: bool = False  # if so, `train` and `test` are equal, and images are scored out of fold
    group_column: str = ""  # as in `Layout`
    grouping: Grouping = field(default_factory=Grouping, compare=False)  # set once the images have been read

    def format_summary(self) -> str:
        """Return one line with the root, the layout, the class count and the split sizes."""
        split_sizes = [f"{len(split)} {split.name}".removesuffix(" all") for split in (self.train, self.test) if split]
        if self.cross_validated:
            sizes = f"{len(self.train)} images, cross-validated"
        elif split_sizes:
            sizes = f"{', '.join(split_sizes)} images"
        else:
            sizes = "no images"
        return f"{self.root} ({self.description}): {len(self.classes)} classes; {sizes}"

    def find_training_problems(self) -> list[str]:
        """Return an error message for each reason why a classifier cannot be trained and evaluated."""
        if empty_split_names := [split.name for split in (self.train, self.test) if not split]:
            hint = self._explain_empty_test_split() if self.train else ""
            return [f"{self.root}: the {name} split has no usable images.{hint}" for name in empty_split_names]
        if self.train.labels is None or not self.classes:
            return [f"{self.root}: the {self.train.name} split has no labels."]
        problems = []
        for name, column in zip(self.classes, self.train.labels.T, strict=True):
            if PRESENT not in column:
                problems.append(f"{self.root}: {format_untrainable_class_error(name)}")
            elif ABSENT not in column:
                problems.append(f"{self.root}: class '{name}' has no negative training image. Add some.")
        if self.cross_validated and not problems:
            groups = self.grouping.get_group_indices(self.train.paths)
            if all(len(set(groups[column == PRESENT])) < 2 for column in self.train.labels.T):
                hint = self._explain_missing_groups() if self.grouping.has_groups else ""
                problems.append(f"{self.root}: cross-validation needs a class with two independent images.{hint}")
        return problems

    def _explain_empty_test_split(self) -> str:
        """Return a sentence on why no training image could be held out, or "" if the cause is unknown."""
        if self.train.labels is not None and ((self.train.labels == PRESENT).sum(axis=0) <= 1).all():
            return " No class has two training images: are these the right labels?"
        return self._explain_missing_groups() if self.grouping.has_groups else ""

    def _explain_missing_groups(self) -> str:
        """Return the sentences that report too few groups to hold one out, and the setting to change."""
        remedy = (
            "choose another column with data.group_column; 'none' turns it off"
            if self.group_column
            else "define them with data.group_pattern; '.*' makes each image its own group"
        )
        problem = f"No group can be held out without taking all of a class ({self.grouping.describe()})"
        return f" {problem}. Add groups, or {remedy}."


def format_untrainable_class_error(class_name: str, hint: str = "") -> str:
    """Return the error message for `class_name`, which has no positive training image, with an optional `hint`."""
    setting = format_setting("ignore", [class_name])
    return f"class '{class_name}' has no positive training image.{hint} To exclude it: {setting}"
