"""The report lists a setting only if it affected the run."""

from dataclasses import replace
from pathlib import Path

import pytest
from helpers import write_class_directories

from voc_fv.config import Config, parse_settings
from voc_fv.datasets import Dataset, DataSettings, Split, load_dataset
from voc_fv.evaluation.report.settings import format_effective_settings

SPLIT = Split("some", ["a"], [Path("a.png")], None)
PREDEFINED_SPLITS_DATASET = Dataset(Path("photos"), "synthetic", "voc07", [], SPLIT, SPLIT)


def list_reported_keys(settings=None, dataset=PREDEFINED_SPLITS_DATASET, **other_results):
    """Return the setting keys that the report lists for a run with the config `settings` on `dataset`."""
    config = parse_settings(Config, settings or {}, "")
    return set(format_effective_settings({"settings": config.dump_effective_settings(), **other_results}, dataset))


@pytest.mark.parametrize(
    ("key", "settings_using_key", "settings_ignoring_key"),
    [
        ("augment.test.crop_size", {"augment": {"test": {"crops": 5}}}, {"augment": {"train": {"crops": 5}}}),
        ("vocabulary.variance_floor", {}, {"encoder": {"kind": "vlad"}}),
        ("image.max_side", {}, {"descriptor": {"kind": "precomputed"}}),
        ("channels.a.weight", {"channels": {"a": {}, "b": {}}}, {"channels": {"a": {}}}),
        ("pca.dim", {}, {"pca": None}),
    ],
)
def test_setting_is_omitted_when_another_setting_disables_it(key, settings_using_key, settings_ignoring_key):
    assert key in list_reported_keys(settings_using_key)
    assert key not in list_reported_keys(settings_ignoring_key)


def test_fitting_settings_are_omitted_for_a_reused_vocabulary():
    omitted_keys = list_reported_keys() - list_reported_keys(vocabulary_from="earlier")
    assert omitted_keys == {f"vocabulary.{key}" for key in ("samples", "max_iter", "tol", "variance_floor")}


def test_only_the_settings_that_determined_the_splits_are_listed():
    def format_split_keys(dataset):
        reported_keys = list_reported_keys(dataset=dataset)
        split_keys = ("train", "test", "test_fraction", "split_seed", "cross_validate")
        return " ".join(key for key in split_keys if f"data.{key}" in reported_keys)

    randomly_split_dataset = load_dataset(DataSettings(root=str(write_class_directories(Path("photos")))))
    assert format_split_keys(randomly_split_dataset) == "train test test_fraction split_seed cross_validate"
    assert format_split_keys(PREDEFINED_SPLITS_DATASET) == "train test cross_validate"
    assert format_split_keys(replace(PREDEFINED_SPLITS_DATASET, cross_validated=True)) == "cross_validate"
    assert format_split_keys(replace(PREDEFINED_SPLITS_DATASET, train=SPLIT.select_rows([]))) == "test"
