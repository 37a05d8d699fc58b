"""Tests for grouping by video clip, table column and path pattern, and for its effect on the splits."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from helpers import build_tiny_arguments, parse_executed_stages, read_hdf5_array, read_results_json, run_vocfv
from helpers.exports import write_file
from helpers.photographs import create_photograph, write_photographs

from voc_fv.datasets import DataSettings, groups, load_dataset
from voc_fv.datasets.file_scanner import FileScanner
from voc_fv.datasets.holdout import Holdout

ROOT = Path("data")


def write_clips(name_format, frame_counts, pan=0.0):
    """Write a clip for each of `frame_counts`, panning by the fraction `pan` of the scene. Returns each path's clip."""
    rng = np.random.default_rng(0)
    clip_indices = {}
    for clip, frame_count in enumerate(frame_counts):
        scene = create_photograph(clip)
        for frame in range(frame_count):
            left = pan * frame / frame_count * scene.width
            image = scene.resize((64, 48), box=(left, 0, left + (1 - pan) * scene.width, scene.height))
            fields = {"label": "ab"[clip % 2], "frame_label": "ab"[frame % 2], "counter": len(clip_indices)}
            path = ROOT / name_format.format(clip=clip, frame=frame, **fields)
            write_file(path, (np.asarray(image) + rng.normal(0, 2, (48, 64))).clip(0, 255).astype(np.uint8))
            clip_indices[path] = clip
    return clip_indices


def write_table(rows, header="path,label,patient_id"):
    """Write a distinct image for each of `rows`, which hold the cells after the path."""
    lines = [header]
    for index, row in enumerate(rows):
        write_file(ROOT / f"{index}.png", np.asarray(create_photograph(index)))
        lines.append(",".join([f"{index}.png", *map(str, row)]))
    (ROOT / "labels.csv").write_text("\n".join(lines))


def load_grouped_dataset(for_tuning=False, **settings):
    """Load, scan and group the dataset at `ROOT` with the `data` `settings`."""
    data = DataSettings(root=str(ROOT), **settings)
    holdout = Holdout(FileScanner(), data.split_seed, data.test_fraction)
    dataset = load_dataset(data, holdout, for_tuning)
    return holdout.grouper.group_dataset(dataset, holdout.scanner.scan_dataset(dataset), data)


def assert_groups_equal(dataset, expected_groups):
    """Assert that `dataset` has the partition `expected_groups`, by path, and that no group is in both splits."""
    pairs = {(dataset.grouping.group_ids[path], group) for path, group in expected_groups.items()}
    assert len(pairs) == len(set(expected_groups.values())) == len(set(dataset.grouping.group_ids.values()))
    training, test = ({expected_groups[path] for path in split.paths} for split in (dataset.train, dataset.test))
    assert test and not training & test


@pytest.mark.parametrize(("frame_count", "pan"), [(2, 0.1), (12, 0.0), (8, 0.2), (6, 0.5)])
@pytest.mark.parametrize(
    "name_format",
    [
        "{label}/clip{clip:02}_frame{frame:03}.jpg",
        "{label}/s{clip}_{frame}.jpg",
        "{label}/take{clip}/{frame}.jpg",
        "{label}/{frame}-s{clip}.jpg",
        "{label}/{counter:05}.jpg",
        "{frame_label}/s{clip}_{frame}.jpg",
        "{frame_label}/{frame_label}_s{clip}_{frame}.jpg",
        "{frame_label}/clip{clip}_{frame}_{frame_label}.jpg",
    ],
)
def test_frames_of_a_clip_form_one_group(name_format, frame_count, pan):
    clip_indices = write_clips(name_format, [frame_count] * 8, pan)
    assert_groups_equal(load_grouped_dataset(), clip_indices)


@pytest.mark.parametrize("name_format", ["{}_clip{}_{}.jpg", "{}_s{}_{}.jpg"])
def test_clips_of_different_classes_with_equal_numbers_stay_separate(name_format):
    expected_groups = {}
    lines = ["path,label"]
    for path, clip in write_clips("{clip}_{frame}.jpg", [6] * 8, pan=0.2).items():
        label = "ab"[clip % 2]
        frame = path.stem.split("_")[1]
        name = name_format.format(label, clip // 2, frame)
        expected_groups[path.rename(ROOT / name)] = clip
        lines.append(f"{name},{label}")
    (ROOT / "labels.csv").write_text("\n".join(lines))
    assert_groups_equal(load_grouped_dataset(), expected_groups)


def test_long_clip_with_a_black_frame_is_one_group_and_is_not_held_out():
    clip_indices = write_clips("{label}/s{clip}_{frame}.jpg", [300, 5, 5, 5, 5, 5], pan=0.5)
    write_file(ROOT / "a/s0_100.jpg", np.zeros((48, 64), np.uint8))
    dataset = load_grouped_dataset()
    assert len({dataset.grouping.group_ids[path] for path, clip in clip_indices.items() if clip == 0}) <= 2
    assert not {ROOT / "a/s0_99.jpg", ROOT / "a/s0_101.jpg"} & set(dataset.test.paths)


@pytest.mark.parametrize("name_format", ["IMG_{:04}.jpg", "2024_{}.jpg", "day{0}/DSC{0}.jpg", "clip_{}.jpg"])
def test_numbered_photographs_are_not_a_clip(name_format):
    for index in range(40):
        write_file(ROOT / "ab"[index // 20] / name_format.format(index), np.asarray(create_photograph(index)))
    assert not load_grouped_dataset().grouping.has_groups


def test_run_logs_clips_and_intervals_count_them():
    write_clips("{label}/clip{clip:02}_frame{frame:03}.jpg", [10] * 12)
    assert "120 images form 12 groups: by clip" in run_vocfv("run", *build_tiny_arguments(ROOT)).stderr
    assert set(np.bincount(read_hdf5_array("out/scores.h5", "groups"))) == {10}
    lower, upper = read_results_json()["accuracy_interval"]
    assert lower < 0.5 and upper - lower > 0.4


def test_one_clip_for_each_class_is_an_error_that_a_pattern_overrides():
    write_clips("{label}/frame{frame}.jpg", [12, 12])
    assert "No group can be held out" in run_vocfv("run", *build_tiny_arguments(ROOT), expect_failure=True).stderr
    assert load_grouped_dataset(group_pattern=".*", duplicates="off").test


def test_class_of_one_group_stays_in_training_and_is_reported():
    write_table([("a", "p")] * 6 + [("b", index // 2) for index in range(12)])
    assert not (load_grouped_dataset().test.labels[:, 0] > 0).any()
    assert "6 training images of class 'a' are all one group" in run_vocfv("check", *build_tiny_arguments(ROOT)).stdout


def test_patients_with_mixed_labels_stay_together_in_the_holdout_and_in_a_sweep():
    write_table([("ab"[index % 3 % 2], index // 4) for index in range(48)])
    patients = {ROOT / f"{index}.png": index // 4 for index in range(48)}
    assert_groups_equal(load_grouped_dataset(), patients)
    assert_groups_equal(load_grouped_dataset(for_tuning=True), patients)
    assert "by column 'patient_id', 48 images in 12" in run_vocfv("check", *build_tiny_arguments(ROOT)).stdout


def test_holdout_cap_counts_images():
    write_table([(label, f"{label}{max(index, 17)}") for label in "ab" for index in range(25)])
    for seed in range(12):
        counts = (load_grouped_dataset(split_seed=seed).test.labels > 0).sum(axis=0)
        assert counts.min() >= 1 and counts.max() <= 12


def test_holdout_of_few_groups_takes_at_least_half_its_fraction():
    write_table([("ab"[index // 2 % 2], index // 2) for index in range(48)])
    for seed in range(12):
        assert (load_grouped_dataset(split_seed=seed).test.labels > 0).sum(axis=0).min() >= 3


def test_group_that_crosses_a_given_split_is_reported_and_the_split_is_kept():
    rows = [("ab"[index % 2], f"p{index // 4}", "train" if index < 10 else "test") for index in range(16)]
    write_table(rows, "path,label,patient_id,split")
    output = run_vocfv("check", *build_tiny_arguments(ROOT)).stdout
    assert "10 train, 6 test" in output and output.count("is in both splits") == 1
    assert "patient_id 'p2' is in both splits, with 2 training and 2 test images" in output


def test_crossing_group_of_several_patients_is_not_named_after_one():
    rows = [("ab"[index % 2], f"p{index // 4}", "train" if index < 8 else "test") for index in range(16)]
    write_table(rows, "path,label,patient_id,split")
    (ROOT / "8.png").write_bytes((ROOT / "0.png").read_bytes())
    output = run_vocfv("check", *build_tiny_arguments(ROOT)).stdout
    assert "one group is in both splits, with 4 training and 4 test images" in output and "'p0'" not in output


def test_group_pattern_groups_by_its_captures():
    expected_groups = {ROOT / "ab"[index % 2] / f"{index}_lot{index // 4}.png": index // 4 for index in range(32)}
    for index, path in enumerate(expected_groups):
        write_file(path, np.asarray(create_photograph(index)))
    assert_groups_equal(load_grouped_dataset(group_pattern=r"\d+_lot(\d+)"), expected_groups)
    (warning,) = load_grouped_dataset(group_pattern="lot[0-6]").grouping.warnings
    assert "does not match" in warning and "4 in all" in warning


@pytest.mark.parametrize(("pattern", "message"), [("lot(", "not a valid regular expression"), ("x", "matches no path")])
def test_invalid_group_pattern_is_an_error(pattern, message):
    write_photographs(ROOT, range(8))
    assert (
        message
        in run_vocfv("run", *build_tiny_arguments(ROOT, f"data.group_pattern={pattern}"), expect_failure=True).stderr
    )


def test_changed_groups_invalidate_the_model_and_unchanged_ones_are_cached(monkeypatch):
    write_photographs(ROOT / "train", range(24))
    write_photographs(ROOT / "test", range(30, 38))
    run_vocfv("run", *build_tiny_arguments(ROOT))
    grouped = build_tiny_arguments(ROOT, r"data.group_pattern=train/.*(\d)\.png")
    assert {"train", "eval"} <= set(parse_executed_stages(run_vocfv("run", *grouped)))
    monkeypatch.delattr(groups, "HashIndex")
    assert not parse_executed_stages(run_vocfv("run", *grouped))


@pytest.mark.parametrize(
    ("splits", "settings", "expected_splits"),
    [
        (("train", "test", "rejected"), {}, {"train", "test"}),
        (("train", "val", "rejected"), {}, {"train", "val"}),
        (("train", "rejected"), {}, {"train"}),
        (("train", "val", "test"), {}, {"train", "val", "test"}),
        (("train", "val", "test"), {"train": "train"}, {"train", "test"}),
        (("2021", "2022", "2023"), {"train": "2021", "test": "2022"}, {"2021", "2022"}),
    ],
)
def test_cross_validation_uses_only_the_splits_of_a_normal_run(splits, settings, expected_splits):
    write_table([("ab"[index % 2], split) for split in splits for index in range(4)], "path,label,split")
    dataset = load_dataset(DataSettings(root=str(ROOT), cross_validate=True, **settings))
    assert Counter(splits[int(path.stem) // 4] for path in dataset.train.paths) == dict.fromkeys(expected_splits, 4)
    for split in set(splits) - expected_splits - {"val"}:
        assert any(f"'{split}' are not used" in warning for warning in dataset.warnings)
