"""Labels and probabilities from the CLI and from Python, evaluation of a saved model, and vocabulary reuse."""

import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    CLASSES,
    build_tiny_arguments,
    create_striped_image,
    parse_executed_stages,
    read_hdf5_array,
    read_results_json,
    run_vocfv,
    write_class_directories,
)
from PIL import ExifTags, Image
from sklearn.metrics import f1_score

import voc_fv

COLOR_CHANNELS = "channels={hog: {}, colour: {descriptor: {kind: colour, cell_sizes: [4]}, weight: 0.2}}"
FORMAT_2_DIRECTORY = Path(__file__).parents[1] / "format-2"


def run_predict(*images, model="out"):
    """Return the JSON records of `vocfv predict` for `images`."""
    return json.loads(run_vocfv("predict", model, *images, "--json").stdout)


@pytest.fixture(scope="module")
def work_directory(tmp_path_factory):
    """The work directory of a two-channel run. Its data set is in the sibling directory photos/."""
    directory = tmp_path_factory.mktemp("trained")
    run_vocfv(
        "run",
        *build_tiny_arguments(
            write_class_directories(directory / "photos", 12), COLOR_CHANNELS, work_directory=directory / "out"
        ),
    )
    return directory / "out"


def test_labels_are_positive_scores_and_determine_f1_with_small_c(voc):
    run_vocfv("run", *build_tiny_arguments(voc, "svm.c=0.01"))
    records = run_predict(*sorted(voc.glob("JPEGImages/*"))[24:])
    assert all(record["labels"] == [name for name in CLASSES if record["scores"][name] > 0] for record in records)
    f1_scores = []
    for name in CLASSES:
        labels = np.loadtxt(voc / f"ImageSets/Main/{name}_test.txt")[:, 1]
        is_predicted = np.array([name in record["labels"] for record in records])
        f1_scores.append(f1_score(labels[labels != 0] > 0, is_predicted[labels != 0]))
    assert read_results_json()["f1"] == pytest.approx(np.mean(f1_scores))
    assert read_results_json()["f1"] > 0.7


def test_blank_image_gets_no_label_and_probabilities_sum_to_one(work_directory, rng):
    create_striped_image(["down"], rng).save("down.png")
    Image.new("RGB", (64, 48), (120, 120, 110)).save("blank.jpg")
    records = run_predict("down.png", "blank.jpg", model=work_directory)
    assert [record["labels"] for record in records] == [["down"], []]
    assert all(sum(record["probabilities"].values()) == pytest.approx(1) for record in records)
    assert records[0]["probabilities"]["down"] > 0.8
    assert "descriptor" not in read_results_json(work_directory)["settings"]


def test_blank_images_can_be_a_class():
    write_class_directories(Path("photos"))
    Path("photos/empty").mkdir()
    for level in range(8):
        Image.new("L", (64, 48), 30 * level).save(f"photos/empty/{level}.png")
    run_vocfv("run", *build_tiny_arguments("photos"))
    assert voc_fv.load_model("out").predict(np.full((48, 64), 7, np.uint8)) == [["empty"]]


def test_model_accepts_all_input_types_and_is_picklable_and_thread_safe(work_directory, rng):
    model = voc_fv.load_model(work_directory)
    image = create_striped_image(["down"], rng)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # rotate by 90° clockwise for display
    image.transpose(Image.Transpose.ROTATE_90).save("a.png", exif=exif)
    expected = model.scores("a.png")
    inputs = [Path("a.png"), Path("a.png").read_bytes(), Image.open("a.png"), image, np.asarray(image)]
    np.testing.assert_array_equal(model.scores(inputs), expected.repeat(5, axis=0))
    with ThreadPoolExecutor(4) as pool:
        assert all((scores == expected).all() for scores in pool.map(model.scores, inputs * 4))
    unpickled = pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(unpickled.predict_proba(image), model.predict_proba([image]))
    assert unpickled.predict(image) == [["down"]]
    assert unpickled.predict([]) == []
    with pytest.raises(ValueError, match="not a readable image"):
        model.predict(b"some text")


def test_uncalibrated_model_requires_retraining_for_probabilities():
    run = run_vocfv("predict", FORMAT_2_DIRECTORY, FORMAT_2_DIRECTORY / "000024.jpg", "--json")
    assert "Retrain" in run.stderr
    assert json.loads(run.stdout)[0]["probabilities"] is None
    with pytest.raises(voc_fv.VocfvError, match="Retrain"):
        voc_fv.load_model(FORMAT_2_DIRECTORY).predict_proba(FORMAT_2_DIRECTORY / "000024.jpg")


def test_eval_scores_saved_model_on_new_dataset(work_directory):
    write_class_directories(Path("new"), 4, ("across", "down", "other"), seed=5)
    shutil.copy(work_directory.parent / "photos/down/0.png", "new/down/maybe-seen.png")
    shutil.copy(work_directory.parent / "photos/down/1.png", "new/down/or-this.png")
    original_results = read_results_json(work_directory)
    new_results = json.loads(run_vocfv("eval", work_directory, "--data", "new", "--json", "--work", "scored").stdout)
    assert new_results["images"] == 14
    assert new_results["ap"] == {"across": 1, "down": 1, "slanted": None}
    assert "other" in new_results["warnings"][0]
    assert "trained on some" in new_results["warnings"][1]
    assert new_results == read_results_json("scored")
    assert Path("scored/report.html").exists()
    assert read_results_json(work_directory) == original_results
    assert (
        "holds a model"
        in run_vocfv("eval", work_directory, "--data", "new", "--work", work_directory, expect_failure=True).stderr
    )
    assert "mAP" in run_vocfv("eval", FORMAT_2_DIRECTORY / "model.h5", "--data", "new").stdout


def test_reused_vocabulary_encodes_only_new_images(rng):
    run_vocfv("run", *build_tiny_arguments(write_class_directories(Path("photos"))))
    means = read_hdf5_array("out/model.h5", "vocabulary/means")
    Path("photos/both").mkdir()
    for index in range(4):
        create_striped_image(["across", "down"], rng).save(f"photos/both/{index}.png")
    run = run_vocfv("run", *build_tiny_arguments("photos"), "--vocabulary", "out")
    assert parse_executed_stages(run) == ["encode train", "encode folds", "encode test", "train", "eval"]
    assert sum(int(line.split()[-1]) for line in run.stderr.splitlines() if "vectors reused" in line) == 4
    assert not parse_executed_stages(run_vocfv("run", *build_tiny_arguments("photos"), "--vocabulary", "out"))
    np.testing.assert_array_equal(read_hdf5_array("out/model.h5", "vocabulary/means"), means)

    shutil.copy("out/model.h5", "standalone.h5")
    run_vocfv("run", *build_tiny_arguments("photos", work_directory="from-model-file"), "--vocabulary", "standalone.h5")
    np.testing.assert_array_equal(
        read_hdf5_array("from-model-file/scores.h5", "scores"), read_hdf5_array("out/scores.h5", "scores")
    )
    assert (
        "step = 4"
        in run_vocfv(
            "run", *build_tiny_arguments("photos", "descriptor.step=5"), "--vocabulary", "out", expect_failure=True
        ).stderr
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([COLOR_CHANNELS, "channels.hog.pca=null"], "channel hog was fitted with pca.dim = "),
        ([COLOR_CHANNELS, "vocabulary.samples=999"], "vocabulary.samples = 2400, and this config has 999"),
        ([COLOR_CHANNELS, "vocabulary.max_iter=2"], "and this config has 2"),
        ([], "its channels (hog, colour) are not this config's (none)"),
    ],
)
def test_vocabulary_reuse_rejects_different_settings(work_directory, settings, message):
    run = run_vocfv(
        "run",
        *build_tiny_arguments(work_directory.parent / "photos", *settings),
        "--vocabulary",
        work_directory,
        expect_failure=True,
    )
    assert message in run.stderr


@pytest.mark.parametrize("setting", ["data.cross_validate=true", "data.ignore=[down]", "data.classes=[down,across]"])
def test_score_on_result_files_reproduces_run_ap(setting):
    run_vocfv("run", *build_tiny_arguments(write_class_directories(Path("photos")), setting))
    assert (
        json.loads(run_vocfv("score", "out/results", "--data", "photos", "--json").stdout)["ap"]
        == read_results_json()["ap"]
    )


def test_cross_validation_trains_on_all_images_and_is_near_chance_on_arbitrary_labels(rng):
    run_vocfv("run", *build_tiny_arguments(write_class_directories(Path("photos")), "data.cross_validate=true"))
    assert read_results_json()["training_images"] == read_results_json()["images"] == 24
    assert read_results_json()["accuracy"] > 0.8
    assert not read_results_json()["warnings"]
    paths = sorted(Path("photos").glob("*/*"))
    rows = [f"{path},{'ab'[index % 2]}\n" for index, path in enumerate(paths)]
    Path("arbitrary.csv").write_text("path,label\n" + "".join(rows))
    run_vocfv("run", *build_tiny_arguments("arbitrary.csv", "data.cross_validate=true", work_directory="arbitrary"))
    assert read_results_json("arbitrary")["accuracy"] < 0.75
