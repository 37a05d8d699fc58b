"""The `compare` command."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    CLASSES,
    build_tiny_arguments,
    parse_executed_stages,
    read_hdf5_array,
    read_results_json,
    run_vocfv,
    write_class_directories,
)

from voc_fv import store
from voc_fv.workflow import experiment


@pytest.fixture(scope="module")
def finished_runs_directory(tmp_path_factory):
    """A directory with two cleaned runs: `good`, and `poor`, whose training set has two class labels swapped."""
    directory = tmp_path_factory.mktemp("compared")
    for work_name, data_name, class_names in (("good", "photos", CLASSES), ("poor", "swapped", CLASSES[::-1])):
        write_class_directories(directory / data_name / "train", 4, class_names)
        write_class_directories(directory / data_name / "test", 5, seed=1)
        run_vocfv("run", *build_tiny_arguments(directory / data_name, "svm.c=1", work_directory=directory / work_name))
        run_vocfv("clean", "demo", "--work", directory / work_name)
    return directory


@pytest.fixture(autouse=True)
def _copy_finished_runs(finished_runs_directory, tmp_path):
    shutil.copytree(finished_runs_directory, tmp_path, dirs_exist_ok=True)


def compare_runs(*arguments):
    """Return the JSON records that `vocfv compare` prints for `arguments`."""
    return json.loads(run_vocfv("compare", *arguments, "--json").stdout)


def rewrite_scores_file(work_directory, retained_keys=None, **replaced_arrays):
    """Rewrite scores.h5 in `work_directory` with only `retained_keys` (by default all), and with `replaced_arrays`."""
    path = Path(work_directory, "scores.h5")
    with store.open_stage_file(path) as file:
        header = file.header
        arrays = {key: file.read(key) for key in retained_keys or file.describe_arrays()}
    store.save_stage_file(path, header, arrays | replaced_arrays)


def test_compare_needs_only_scores_files():
    expected_results = [read_results_json(work_directory) for work_directory in ("good", "poor")]
    shutil.rmtree("photos")
    for path in [*Path().glob("*/model.h5"), *Path().glob("*/results.json")]:
        path.unlink()
    good, poor = records = compare_runs("good", "poor")
    for key in ("map", "map_interval", "ap_interval", "accuracy_interval", "f1_interval"):
        assert [record[key] for record in records] == [expected[key] for expected in expected_results]
    assert (good["difference"], good["difference_interval"]) == (0, [0, 0])
    assert poor["difference"] == poor["map"] - good["map"] < 0
    assert poor["difference_interval"][0] < poor["difference"] < poor["difference_interval"][1]
    assert poor["ap_difference"] == {name: ap - good["ap"][name] for name, ap in poor["ap"].items()}
    for output_format in ("text", "markdown", "latex"):
        assert f"{poor['difference']:+.3f}" in run_vocfv("compare", "good", "poor", "--format", output_format).stdout


def test_renamed_and_reordered_images_are_paired_by_content():
    for path in list(Path("photos/test").glob("*/*.png")):
        path.rename(path.with_stem(f"x{9 - int(path.stem)}"))
    run_vocfv("eval", "poor", "--data", "photos/test", "--work", "renamed")
    _, poor, renamed = compare_runs("good", "poor", "renamed")
    for key in ("map_interval", "difference_interval", "accuracy_difference_interval"):
        assert renamed[key] == pytest.approx(poor[key], abs=1e-5)


def test_incompatible_runs_are_rejected():
    def get_compare_error(**replaced_arrays):
        shutil.copytree("poor", "other", dirs_exist_ok=True)
        rewrite_scores_file("other", **replaced_arrays)
        return run_vocfv("compare", "good", "other", expect_failure=True).stderr

    digests = read_hdf5_array("poor/scores.h5", "digests")
    digests[0] = b"0"
    labels = read_hdf5_array("poor/scores.h5", "labels")
    labels[1] = labels[-1]
    assert "different images: 1 of the 15 in good, such as 'test/across/0" in get_compare_error(digests=digests)
    assert "different labels for 1 of their images, such as 'test/across/1" in get_compare_error(labels=labels)
    assert "only other has 'bent'" in get_compare_error(classes=["across", "down", "bent"])
    assert "no labels" in get_compare_error(labels=-np.ones_like(labels))
    assert "--metric" in get_compare_error(metric="area")
    assert [record["metric"] for record in compare_runs("good", "other", "--metric", "area")] == ["area"] * 2
    assert "photos: has no scores.h5" in run_vocfv("compare", "good", "photos", expect_failure=True).stderr
    assert "two" in run_vocfv("compare", "good", expect_failure=True).stderr


def test_scores_file_without_digests_error_says_to_repeat_run():
    rewrite_scores_file("poor", retained_keys=("ids", "classes", "scores"))
    message = run_vocfv("compare", "good", "poor", expect_failure=True).stderr
    assert str(Path("poor/scores.h5")) in message and "Repeat the run with --work poor" in message


def test_new_outputs_version_reruns_only_eval(monkeypatch):
    rewrite_scores_file("good", retained_keys=("ids", "classes", "scores", "unfamiliar"))
    monkeypatch.setattr(experiment, "OUTPUTS_VERSION", -1)
    assert parse_executed_stages(
        run_vocfv("run", *build_tiny_arguments("photos", "svm.c=1", work_directory="good"))
    ) == ["eval"]
    assert read_hdf5_array("good/scores.h5", "labels").shape == (15, 3)


def test_by_name_pairs_items_with_different_digests():
    rewrite_scores_file("poor", digests=read_hdf5_array("poor/scores.h5", "digests")[::-1].astype("S20"))
    assert "--by-name" in run_vocfv("compare", "good", "poor", expect_failure=True).stderr
    assert (
        compare_runs("good", "poor", "--by-name")[1]["difference"]
        == read_results_json("poor")["map"] - read_results_json("good")["map"]
    )
