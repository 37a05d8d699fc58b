"""Selects the training and test splits of a layout, according to `data.train` and `data.test`."""

from typing import NamedTuple

from voc_fv.datasets.holdout import Holdout
from voc_fv.datasets.path_names import NONSTANDARD_SPLITS, find_split_in_name
from voc_fv.datasets.setting_hints import format_setting
from voc_fv.datasets.types import SPLIT_ALIASES, DataSettings, Example, Layout, normalize_split_name
from voc_fv.errors import DataError, format_name_list, format_suggestion

STANDARD_SPLITS = ("train", "val", "trainval", "test")
KNOWN_SPLITS = {
    *STANDARD_SPLITS,
    *NONSTANDARD_SPLITS,
    "extra",
}  # never reported as typos: "eval" is not a misspelled "val"
VALIDATION_FRACTION = 1 / 3


class RawSplit(NamedTuple):
    """A split before its labels are converted to a matrix."""

    name: str
    examples: list[Example]


def select_splits(
    layout: Layout, data: DataSettings, holdout: Holdout, read_test: bool = True
) -> tuple[RawSplit, RawSplit]:
    """Return the splits of `layout` that `data.train` and `data.test` name.

    The default names have fallbacks: "trainval" to train plus val, or to train; "test" to val, or to images that
    `holdout` takes from the training split. Any other name must exist. Unless `read_test`, an existing test split is
    returned without its examples.
    """
    train_name, test_name = data.train, data.test
    if test_name == "test" and not layout.has_split(test_name):
        if layout.has_split("val") and layout.has_split("train") and normalize_split_name(train_name) != "val":
            test_name = "val"
        elif layout.has_split(train_name) or train_name == "trainval":
            return _create_random_split(layout, data, holdout)
    _report_unused_splits(layout, {train_name, test_name}, is_error=False)

    if train_name != "trainval" or not layout.has_split("train"):
        train = read_split(layout, train_name)
    elif normalize_split_name(test_name) == "val" or not (layout.has_split("trainval") or layout.has_split("val")):
        train = read_split(layout, "train")
    elif layout.has_split("trainval"):
        train = read_split(layout, "trainval")
    else:
        train = RawSplit("trainval", layout.list_examples("train") + layout.list_examples("val"))
    test = read_split(layout, test_name) if read_test else RawSplit(test_name, [])
    return train, test


def _create_random_split(layout: Layout, data: DataSettings, holdout: Holdout) -> tuple[RawSplit, RawSplit]:
    """Divide the training split of `layout`, or all its images if it has none, into train and test with `holdout`."""
    split_name = next(filter(layout.has_split, (data.train, "train")), None)
    if split_name:
        _report_unused_splits(layout, {split_name}, is_error=True)
    elif len(layout.splits) > 1:
        _report_ambiguous_splits(layout)
    layout.description += ", split at random"
    training_examples, test_examples = holdout.split_examples(layout.list_examples(split_name), layout, data)
    return RawSplit("train", training_examples), RawSplit("test", test_examples)


def select_tuning_splits(layout: Layout, data: DataSettings, holdout: Holdout) -> tuple[RawSplit, RawSplit]:
    """Return training and validation splits of `layout` that exclude the test split that `data` selects.

    These are train and val if both exist and val is not the test split. Otherwise `holdout` takes
    `VALIDATION_FRACTION` of the training images for validation.
    """
    train, test = select_splits(layout, data, holdout, read_test=False)
    has_separate_test_split = layout.has_split(test.name) and normalize_split_name(test.name) != "val"
    is_standard_training_split = normalize_split_name(train.name) in ("train", "trainval")
    if has_separate_test_split and is_standard_training_split and layout.has_split("train") and layout.has_split("val"):
        return read_split(layout, "train"), read_split(layout, "val")
    validation_holdout = holdout.create_validation_holdout(VALIDATION_FRACTION)
    training_examples, validation_examples = validation_holdout.split_examples(train.examples, layout, data)
    return RawSplit("train", training_examples), RawSplit("held-out", validation_examples)


def pool_splits(layout: Layout, data: DataSettings) -> RawSplit:
    """Merge the labeled images of the training and test splits that `data` selects in `layout`, to cross-validate."""
    train_names, test_names = [data.train], [data.test]
    if data.train == "trainval" and not layout.has_split("trainval"):
        train_names = list(filter(layout.has_split, ("train", "val")))
    if data.test == "test" and not layout.has_split("test"):
        test_names = ["val"] if layout.has_split("train") and layout.has_split("val") else []
    split_names = train_names + test_names
    if split_names:
        _report_unused_splits(layout, set(split_names), is_error=False)
        examples = []
        for name in dict.fromkeys(split_names):
            examples += read_split(layout, name).examples
    else:
        if len(layout.splits) > 1:
            _report_ambiguous_splits(layout)
        examples = layout.list_examples(None)
    examples_by_path = {example.path: example for example in examples if example.labels is not None}
    return RawSplit("all", list(examples_by_path.values()))


def read_split(layout: Layout, name: str) -> RawSplit:
    """Return the split `name` of `layout`. If it does not exist, raises a `DataError` that lists those that do."""
    if layout.has_split(name):
        return RawSplit(name, layout.list_examples(name))
    available_names = [split_name for split_name in layout.splits if split_name]
    if not available_names:
        available_names = list(filter(layout.has_split, STANDARD_SPLITS))
    message = f"{layout.root}: there is no split named '{name}'. Splits found: {', '.join(available_names) or 'none'}."
    if "" in layout.splits:
        message += f" {layout.splits['']} is in no split."
    if any(layout.splits):
        message += " Choose among them in data.train and data.test."
    raise DataError(message)


def _report_ambiguous_splits(layout: Layout) -> None:
    """Add a problem or a warning to `layout`, which has several splits and no obvious training split.

    Splits such as "0" and "1" may be pooled, which is a warning. Pooling "train_fold1" and "train_fold2" is an error.
    """
    message = f"{layout.root}: none of the splits {format_name_list(layout.splits, 24)} is clearly the training split"
    if "train" in map(find_split_in_name, layout.splits):
        layout.problems.append(f"{message}. Choose in data.train and data.test.")
    else:
        layout.warnings.append(f"{message}, so they are pooled. To keep them, name them in data.train and data.test.")


def _report_unused_splits(layout: Layout, used_names: set[str], is_error: bool) -> None:
    """Add a message to `layout` for each nonstandard split that is not in `used_names`.

    An image in no split, or a probable typo of a standard name, is always a problem. Any other split is a warning
    unless `is_error`, which the caller sets if there is no test split, since the unused one may be it.
    """
    for name, origin in layout.splits.items():
        if name in SPLIT_ALIASES or name in map(layout.get_split_key, used_names):
            continue
        if not name:
            layout.problems.append(f"{origin}: this image is in no split, though others are.")
        elif normalize_split_name(name) not in KNOWN_SPLITS and (hint := format_suggestion(name, SPLIT_ALIASES)):
            layout.problems.append(f"{origin}: '{name}' is not a known split.{hint}")
        else:
            messages = layout.problems if is_error else layout.warnings
            messages.append(
                f"{origin}: the images of '{name}' are not used. To test on them: {format_setting('test', name)}"
            )
