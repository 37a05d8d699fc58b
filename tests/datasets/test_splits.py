"""Tests for the random train/test split and the cross-validation folds."""

import shutil
from pathlib import Path

import pytest
from helpers import build_tiny_arguments, read_hdf5_array, read_results_json, run_vocfv
from helpers.photographs import parse_seeds, write_photographs

from voc_fv.classifiers import training
from voc_fv.datasets import DataSettings, load_dataset
from voc_fv.datasets.file_scanner import FileScanner
from voc_fv.datasets.holdout import Holdout

DUPLICATE_SUFFIXES = ("resized.jpg", "augmented.jpg")


def load_split_seeds(root, holdout=None, for_tuning=False, **settings):
    """Load the dataset at `root` with the `data` `settings`, and return the sets of training and test image seeds."""
    dataset = load_dataset(DataSettings(root=str(root), **settings), holdout, for_tuning)
    return set(parse_seeds(dataset.train.paths)), set(parse_seeds(dataset.test.paths))


def test_duplicates_share_a_split_in_the_test_and_validation_holdouts():
    root = write_photographs(Path("photos"), range(40), DUPLICATE_SUFFIXES)
    train, test = load_split_seeds(root)
    tuning, validation = load_split_seeds(root, for_tuning=True)
    assert test and not train & test and len(train | test) == 40
    assert validation and not tuning & validation and tuning | validation == train


def test_duplicates_share_a_fold_and_arbitrary_labels_are_not_learned(monkeypatch):
    folds = []
    original_function = training.choose_c

    def record_folds(*arguments, **options):
        folds.extend(arguments[2])
        return original_function(*arguments, **options)

    monkeypatch.setattr(training, "choose_c", record_folds)
    root = write_photographs(Path("photos"), range(60), ("same.png", "recompressed.jpg"))
    run_vocfv("run", *build_tiny_arguments(root, "svm.c=auto", "data.test_fraction=0.5", "vocabulary.size=16"))
    seeds = parse_seeds(Path(image_id.decode()) for image_id in read_hdf5_array("out/encodings-train.h5", "ids"))
    assert len(set(zip(seeds, folds, strict=True))) == len(set(seeds)) and len(set(folds)) == 5
    assert read_results_json()["accuracy"] < 0.75


def test_split_depends_on_split_seed_and_not_on_seed():
    root = write_photographs(Path("photos"), range(24))
    test_ids = []
    for setting in ("seed=0", "seed=1", "data.split_seed=1"):
        run_vocfv("run", *build_tiny_arguments(root, setting, work_directory=setting))
        test_ids.append(read_hdf5_array(f"{setting}/scores.h5", "ids").tolist())
    assert test_ids[0] == test_ids[1] != test_ids[2]


def test_split_is_stable_when_images_are_added_and_the_root_is_moved():
    train, test = load_split_seeds(write_photographs(Path("photos"), range(60)))
    write_photographs(Path("photos"), range(100), DUPLICATE_SUFFIXES)
    later_train, later_test = load_split_seeds(shutil.move("photos", "moved"))
    assert train <= later_train and test <= later_test and 15 <= len(later_test) <= 35


@pytest.mark.parametrize("seed", range(4))
def test_saved_assignments_keep_the_split_of_small_classes_stable(seed):
    train, test = set(), set()
    for image_count in range(4, 20, 2):
        holdout = Holdout(FileScanner(), seed, 0.25, Path())
        previous_train, previous_test = train, test
        train, test = load_split_seeds(write_photographs(Path("photos"), range(image_count)), holdout)
        holdout.save_assignments()
        assert previous_train <= train and previous_test <= test
        assert {image_seed % 2 for image_seed in train} == {image_seed % 2 for image_seed in test} == {0, 1}
