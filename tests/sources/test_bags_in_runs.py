"""Precomputed local features in the commands, in saved models and in the estimators."""

import json
import pickle
import shutil
from pathlib import Path

import h5py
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
from helpers.bags import DESCRIPTOR_DIM, generate_bag, make_bag_arguments, write_bags
from PIL import Image

import voc_fv
from voc_fv.config import load_config
from voc_fv.datasets import DataSettings, file_scanner, load_dataset
from voc_fv.sources import BagSource


@pytest.fixture
def bag_directory():
    return write_bags("bags")


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    """The work directory of a completed run on bags."""
    root = tmp_path_factory.mktemp("trained")
    run_vocfv("run", *make_bag_arguments(write_bags(root / "bags"), work_directory=str(root / "out")))
    return root / "out"


@pytest.mark.parametrize("has_positions", [False, True])
def test_run_on_saved_hog_matches_run_on_images(voc, has_positions):
    """With one cell size, the two runs also draw the same sample."""
    (voc / "Features").mkdir()
    for path in (voc / "JPEGImages").iterdir():
        image = Image.open(path)
        features = voc_fv.dense_hog(np.asarray(image), [4], 4)
        if has_positions:
            with h5py.File(voc / f"Features/{path.stem}.h5", "w") as file:
                file.update(
                    features._asdict() | {"image_size": image.size, "scales": np.full(len(features.vectors), 4)}
                )
        else:
            np.save(voc / f"Features/{path.stem}.npy", features.vectors)
    settings = ["append=[position, scale]", "pooling.grids=[[1, 1], [2, 2]]"] if has_positions else []
    run_vocfv(
        "run",
        *build_tiny_arguments(
            voc, *settings, "descriptor.cell_sizes=[4]", "descriptor.min_gradient=0", work_directory="pixels"
        ),
    )
    run_vocfv("run", *build_tiny_arguments(voc, *settings, "descriptor={kind: precomputed}", work_directory="files"))
    assert (
        read_results_json("files")["ap"] == read_results_json("pixels")["ap"]
        and read_results_json("files")["map"] > 0.8
    )
    assert not read_results_json("files")["warnings"]
    np.testing.assert_allclose(
        read_hdf5_array("files/scores.h5", "scores"), read_hdf5_array("pixels/scores.h5", "scores"), atol=2e-3
    )


def test_saved_hog_of_several_sizes_gives_the_same_vector_on_one_vocabulary(photograph):
    """Two runs would fit different vocabularies, since an image is sampled per cell size and a file as a whole."""
    image = photograph[:96, :128]
    np.save("a.npy", voc_fv.dense_hog(image, [4, 6], 4).vectors)
    descriptors = voc_fv.DenseHog(cell_sizes=[4, 6], step=4, min_gradient=0, min_side=1).transform([image])
    encoder = voc_fv.FisherEncoder(4, pca_dim=12, random_state=0).fit(descriptors)
    np.testing.assert_allclose(encoder.transform(["a.npy"]), encoder.transform(descriptors), atol=1e-4)


def test_check_extract_run_and_sweep_accept_bags(bag_directory, monkeypatch):
    monkeypatch.setattr(file_scanner, "CLOCK_TICK_SECONDS", 0)
    assert "No problems found." in run_vocfv("check", *make_bag_arguments(bag_directory)).stdout
    run_vocfv("extract", *make_bag_arguments(bag_directory), "--all")
    run_vocfv("run", *make_bag_arguments(bag_directory))
    assert read_results_json()["map"] == 1 and read_results_json()["settings"]["descriptor"]["width"] == DESCRIPTOR_DIM
    assert parse_executed_stages(run_vocfv("run", *make_bag_arguments(bag_directory))) == []
    np.save(bag_directory / "down/0.npy", 2 * np.load(bag_directory / "down/0.npy"))
    assert "eval" in parse_executed_stages(run_vocfv("run", *make_bag_arguments(bag_directory)))
    records = json.loads(
        run_vocfv(
            "sweep", *make_bag_arguments(bag_directory), "encoder.kind=vlad", "append=[],[position]", "--json"
        ).stdout
    )
    assert records[0]["map"] > 0.9 and "has no 'positions'" in records[1]["error"]


def test_model_accepts_every_input_type_of_bag(model_directory, rng):
    rows = generate_bag("down", rng)
    np.save("new.npy", rows)
    np.savez("new.npz", vectors=rows)
    record = json.loads(run_vocfv("predict", model_directory, "new.npy", "--json").stdout)[0]
    assert record["labels"] == ["down"]
    model = pickle.loads(pickle.dumps(voc_fv.load_model(model_directory, "cpu")))
    bag_inputs = [rows, "new.npy", Path("new.npz").read_bytes(), {"vectors": rows}]
    for inputs in (*bag_inputs, bag_inputs, [rows.tolist()], rows[None]):
        scores = model.scores(inputs)
        np.testing.assert_allclose(scores, [list(record["scores"].values())] * len(scores), atol=1e-5)
    assert model.predict([None, rows, np.empty((0, DESCRIPTOR_DIM))]) == [[], ["down"], []]
    with pytest.raises(ValueError, match=r"Bag 1: .*\(T, 10\)"):
        model.scores([rows, rows[:, 1:]])
    run_vocfv("embed", model_directory, "new.npy", "-o", "vectors.h5")
    np.testing.assert_array_equal(read_hdf5_array("vectors.h5", "vectors"), model.embed(rows))


def test_saved_model_validates_and_scores_new_bags(model_directory):
    other_directory = write_bags("other", 2, seed=1)
    assert (
        json.loads(run_vocfv("eval", model_directory, "--data", other_directory, "--work", "scored", "--json").stdout)[
            "map"
        ]
        == 1
    )
    np.save(other_directory / "down/0.npy", np.ones((5, 4)))
    for command in (
        ["predict", model_directory, other_directory],
        ["eval", model_directory, "--data", other_directory],
    ):
        assert "0.npy: its descriptors have 4 values, where 10 are" in run_vocfv(*command, expect_failure=True).stderr
    assert (
        len(json.loads(run_vocfv("predict", model_directory, other_directory, "--skip-bad-images", "--json").stdout))
        == 5
    )
    assert (
        "0.png: it is an image"
        in run_vocfv("predict", model_directory, write_class_directories(Path("photos"), 1), expect_failure=True).stderr
    )


def test_source_mismatch_error_suggests_a_matching_config(bag_directory, voc):
    for command in ("run", "check"):
        message = run_vocfv(command, "quick", "--data", bag_directory, expect_failure=True).stderr
        assert message.count("vocfv run precomputed --data") == 1 and ".npy" in message
    assert "a config such as quick" in run_vocfv("run", *make_bag_arguments(voc), expect_failure=True).stderr


def test_invalid_bags_are_reported_and_can_be_skipped(bag_directory):
    np.save(bag_directory / "across/0.npy", np.ones((40, 7)))
    np.save(bag_directory / "across/1.npy", np.full((40, DESCRIPTOR_DIM), np.nan))
    for class_name in CLASSES:
        np.save(bag_directory / class_name / "7.npy", np.empty((0, DESCRIPTOR_DIM)))
    message = run_vocfv("run", *make_bag_arguments(bag_directory), expect_failure=True).stderr
    assert "0.npy: its descriptors have 7 values" in message and "1.npy: descriptor 0 contains NaN" in message
    assert "7.npy: an empty bag" in run_vocfv("check", *make_bag_arguments(bag_directory), expect_failure=True).stdout
    run_vocfv("run", *make_bag_arguments(bag_directory, "data.skip_bad_images=true", "pca.dim=64"))
    warnings = " ".join(read_results_json()["warnings"])
    assert read_results_json()["skipped"] == 2 and read_results_json()["dimension"] == 2 * 3 * DESCRIPTOR_DIM + 2
    assert "only 10 values" in warnings and "An empty bag" in warnings and "Copies" not in warnings


def test_missing_positions_and_descriptors_are_reported_before_the_run(bag_directory):
    assert (
        "need positions, but it has no"
        in run_vocfv("run", *make_bag_arguments(bag_directory, "pooling.grids=[[3, 1]]"), expect_failure=True).stderr
    )
    for path in bag_directory.glob("*/*"):
        np.save(path, [])
    for command in ("check", "run"):
        assert (
            "give 0 descriptors" in run_vocfv(command, *make_bag_arguments(bag_directory), expect_failure=True).output
        )


def test_check_warns_about_gray_images_in_npy_files(bag_directory, photograph):
    for index, path in enumerate(sorted(bag_directory.glob("*/*"))):
        np.save(path, photograph[index : index + 64, :64])
    assert "0.npy: 64 x 64 smooth values" in run_vocfv("check", *make_bag_arguments(bag_directory)).stdout


def test_dirichlet_run_requires_and_accepts_probability_vectors(bag_directory):
    dirichlet_settings = ("descriptor.probabilities=true", "encoder={kind: dirichlet}", "pca=null")
    assert (
        "probability vectors"
        in run_vocfv("run", *make_bag_arguments(bag_directory, *dirichlet_settings), expect_failure=True).stderr
    )
    for path in bag_directory.glob("*/*"):
        rows = np.exp(np.load(path))
        np.save(path, (rows / rows.sum(axis=1, keepdims=True)).astype(np.float16))
    run_vocfv("run", *make_bag_arguments(bag_directory, *dirichlet_settings))
    assert read_results_json()["map"] == 1


@pytest.mark.parametrize("path_template", ["{}.npy", "{}", "{}.png"])
def test_table_paths_resolve_to_bags_with_any_suffix(bag_directory, path_template):
    shutil.copytree(write_class_directories(Path("photos"), 8), bag_directory, dirs_exist_ok=True)
    lines = []
    for class_name in CLASSES:
        for index in range(8):
            path_text = path_template.format(f"{class_name}/{index}")
            lines.append(f"{path_text},is {class_name}\n")
    (bag_directory / "labels.csv").write_text("path,label\n" + "".join(lines))
    for root in (bag_directory, bag_directory / "labels.csv"):
        dataset = load_dataset(DataSettings(root=str(root)), source=BagSource())
        assert not dataset.problems and dataset.classes == [f"is {class_name}" for class_name in CLASSES]
        assert sorted(dataset.train.paths + dataset.test.paths) == sorted(bag_directory.glob("*/*.npy"))


def test_config_selects_images_or_bags_in_a_mixed_directory(bag_directory):
    shutil.copytree(write_class_directories(Path("photos")), bag_directory, dirs_exist_ok=True)
    for config, suffix in (("quick", ".png"), ("precomputed", ".npy")):
        dataset = load_dataset(DataSettings(root=str(bag_directory)), source=load_config(config).source)
        assert not dataset.problems and {path.suffix for path in dataset.train.paths} == {suffix}


def test_estimators_accept_bag_files_and_positions(bag_directory, rng):
    paths = sorted(bag_directory.glob("*/*"))
    encoder = voc_fv.VladEncoder(3, random_state=0).fit(paths)
    np.testing.assert_array_equal(encoder.transform(paths), encoder.transform(list(map(np.load, paths))))
    # All positions are in the first of the two pooling regions.
    left_region_bags = [{"vectors": rows, "positions": rng.random((len(rows), 2)) / 3} for rows in map(np.load, paths)]
    pooled_vectors = voc_fv.ImageEncoder(
        "precomputed", {"vocabulary.size": 2, "pooling.grids": [[1, 2]]}
    ).fit_transform(left_region_bags)
    assert pooled_vectors.shape == (24, 2 * 41) and pooled_vectors[:, :40].all() and not pooled_vectors[:, 41:].any()
