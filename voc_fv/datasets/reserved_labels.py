"""Labels that are not classes: the tools' names for "unlabeled" and "ignore", -1, and placeholders in a test split."""

import re
from collections.abc import Collection
from pathlib import Path

from voc_fv.datasets.setting_hints import format_setting
from voc_fv.datasets.types import DataSettings, Example
from voc_fv.errors import format_name_list

# Used by CVAT, FiftyOne, Roboflow and LabelMe. An image with no other label has an unknown class.
UNLABELED_NAMES = frozenset(("no_label", "_unlabeled", "unlabeled", "unlabelled", "__ignore__"))
LABELED_NAMES = frozenset(("label", "has_label", "with_label", "labeled", "labelled"))
BACKGROUND_NAMES = frozenset(("_background_", "__background__"))  # an image with no other label shows no class
SENTINEL = re.compile(r"-1(\.0+)?")


def find_reserved_names(names: Collection[str], data: DataSettings) -> set[str]:
    """Return those of the class `names` that are reserved, unless `data.classes` or `data.ignore` lists them.

    -1 is a class where the only other one is 1, or where there are other negative numbers. Beside the class "label"
    or "labeled", "no_label" and "unlabeled" are classes too: they describe a product without its label.
    """
    reserved = {name for name in names if name.lower() in UNLABELED_NAMES | BACKGROUND_NAMES}
    if not LABELED_NAMES.isdisjoint(map(str.lower, names)):
        reserved = {name for name in reserved if name.startswith("_")}
    sentinels = set(filter(SENTINEL.fullmatch, names))
    other_names = set(names) - reserved - sentinels
    is_binary = len(other_names) == 1 and all(re.fullmatch(r"\+?1(\.0+)?", name) for name in other_names)
    if not is_binary and not any(re.match(r"-\d", name) for name in other_names):
        reserved |= sentinels
    return reserved - {*data.classes, *data.ignore}


def remove_reserved_labels[E: Example](examples: list[E], reserved: set[str], is_test: bool) -> list[E]:
    """Remove the `reserved` names from `examples`, which are one split, and return those that keep a known label.

    If `is_test` and no label is known, all are returned as unlabeled.
    """
    labeled_examples = []
    for example in examples:
        removed = reserved.intersection(example.labels or ())
        if removed and example.labels:
            example.labels = {name: value for name, value in example.labels.items() if name not in removed}
            if not example.labels and any(name.lower() not in BACKGROUND_NAMES for name in removed):
                example.labels = None
                continue
        labeled_examples.append(example)
    if is_test and all(example.labels is None for example in labeled_examples):
        return examples
    return labeled_examples


def format_reserved_warning(root: Path, names: Collection[str], reserved: set[str], dropped_count: int) -> str:
    """Return a warning that the `reserved` class `names` under `root` were removed, with `dropped_count` images."""
    remedy = format_setting("classes", sorted(names)) if len(names) <= 12 else "list all classes in data.classes"
    dropped = f", so {dropped_count} images with no other label are not used" if dropped_count else ""
    return (
        f"{root}: {format_name_list(sorted(reserved))}: reserved for unlabeled or ignored data, "
        f"and not a class{dropped}. "
        f"To learn it as a class: {remedy}"
    )


def clear_placeholder_labels(root: Path, split: str, examples: Collection[Example]) -> list[str]:
    """Mark the `examples` of the test split `split` as unlabeled if all have the same labels, and return a warning.

    Without a negative image, AP would be 1 for any scores.
    """
    label_sets = {frozenset(example.labels.items()) for example in examples if example.labels is not None}
    labeled_count = sum(example.labels is not None for example in examples)
    if labeled_count < 2 or len(label_sets) > 1:
        return []
    labels = label_sets.pop()
    if not labels:
        return []
    for example in examples:
        example.labels = None
    return [
        f"{root}: all {labeled_count} images of the {split} split have the label "
        f"{format_name_list(sorted(dict(labels)))}, "
        "which is treated as a placeholder. They get scores, but no AP or accuracy."
    ]
