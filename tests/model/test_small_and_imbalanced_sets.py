"""Held-out scores, probabilities and labels for small and imbalanced training sets, and for unfamiliar images."""

import csv
import json
import os
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    build_tiny_arguments,
    create_striped_image,
    parse_executed_stages,
    read_hdf5_array,
    read_results_json,
    run_vocfv,
    write_class_directories,
)
from helpers.unfamiliar_images import GENERATORS
from PIL import Image
from skimage import data

import voc_fv

CLASSES = ("brick", "gravel")
SMALL_SAMPLE_SETTINGS = [
    "channels.hog.vocabulary.samples=20000",
    "channels.lines.vocabulary.samples=8000",
    "channels.colour.vocabulary.samples=8000",
]


def generate_texture_crops(class_name, count, rng):
    """Return `count` randomly rotated and zoomed crops of a photograph of bricks or gravel."""
    photograph = Image.fromarray(getattr(data, class_name)())
    crops = []
    for _ in range(count):
        side = rng.integers(80, 150)
        left, top = rng.integers(80, 280, 2)
        crops.append(photograph.rotate(rng.uniform(-30, 30)).resize((96, 96), box=(left, top, left + side, top + side)))
    return crops


def load_scenes(class_name, count, split):
    """Return the first `count` images of `class_name` in `split` of 15 Scenes, or skip the test without that set."""
    if not os.environ.get("VOCFV_SCENES"):
        pytest.skip("set VOCFV_SCENES to the directory of 15 Scenes")
    paths = sorted(Path(os.environ["VOCFV_SCENES"], split, class_name).iterdir())[:count]
    return [Image.open(path).resize((128, 128)) for path in paths]


@pytest.fixture(params=["textures", "scenes"])
def train_and_decide(request, rng):
    """A function that cross-validates `quick` on two classes, and returns its decisions on 60 new images of each."""
    is_scenes = request.param == "scenes"
    class_names = ("Coast", "Forest") if is_scenes else CLASSES

    def generate_images(class_name, count, split):
        if is_scenes:
            return load_scenes(class_name, count, split)
        return generate_texture_crops(class_name, count, rng)

    def run(class_sizes):
        for class_name, size in zip(class_names, class_sizes, strict=True):
            Path("photos", class_name).mkdir(parents=True)
            for index, image in enumerate(generate_images(class_name, size, "train")):
                image.save(f"photos/{class_name}/{index}.png")
        settings = ["data.cross_validate=true", *([] if is_scenes else SMALL_SAMPLE_SETTINGS)]
        run_vocfv("run", "quick", "--data", "photos", "--work", "out", *(f"--set={setting}" for setting in settings))
        model = voc_fv.load_model("out")
        new_images = [image for class_name in class_names for image in generate_images(class_name, 60, "test")]
        return model.classify(model.iter_embeddings(new_images)), np.repeat([0, 1], 60)

    return run


@pytest.mark.parametrize("class_size", [6, 10])
def test_cross_validation_and_probabilities_predict_the_accuracy_on_new_images(train_and_decide, class_size):
    decisions, true_classes = train_and_decide([class_size, class_size])
    accuracy = np.mean(decisions.scores.argmax(axis=1) == true_classes)
    low, high = read_results_json()["accuracy_interval"]
    assert accuracy > 0.9
    assert low <= accuracy <= high
    assert decisions.probabilities.max(axis=1).mean() == pytest.approx(accuracy, abs=0.15)


def test_a_rare_class_is_predicted_and_unfamiliar_images_are_not(train_and_decide, rng):
    decisions, true_classes = train_and_decide([100, 10])
    assert decisions.labels[true_classes == 1, 1].mean() >= 0.8
    assert decisions.labels[true_classes == 0, 0].mean() >= 0.8
    assert np.mean(~decisions.labels.any(axis=1)) <= 0.02
    unfamiliar_images = [image for create in GENERATORS.values() for side in (128, 256) for image in create(side, rng)]
    assert not any(voc_fv.load_model("out").predict(unfamiliar_images))


def test_a_fold_vocabulary_does_not_depend_on_the_images_that_the_fold_holds_out():
    """At the maximum-likelihood mixture, the vectors of the images that it was fitted to sum to about zero."""
    settings = ["vocabulary.samples=100000", "vocabulary.max_iter=100", "vocabulary.tol=0", "data.cross_validate=true"]
    run_vocfv("run", *build_tiny_arguments(write_class_directories(Path("photos"), 5), *settings))
    assert np.abs(read_hdf5_array("out/encodings-all.h5", "vectors").mean(axis=0)).max() < 0.01
    held_out_rows = []
    for fold in range(5):
        vectors = read_hdf5_array("out/folds.encodings-all.h5", f"fold{fold}/vectors")
        by_class = vectors.reshape(3, 5, -1)
        # Exactly one choice of a held-out image in each class leaves a sum near zero.
        sums = vectors.sum(axis=0) - by_class[0, :, None, None] - by_class[1, None, :, None] - by_class[2, None, None]
        errors = np.abs(sums).max(axis=-1) / 12
        assert errors.min() < 0.01 < np.abs(vectors.mean(axis=0)).max()
        held_out_rows.append(np.unravel_index(errors.argmin(), errors.shape))
    assert (np.sort(held_out_rows, axis=0) == np.arange(5)[:, None]).all()


def test_folds_share_the_vocabulary_of_a_large_set_or_of_other_images(monkeypatch):
    run_vocfv(
        "run", *build_tiny_arguments(write_class_directories(Path("other"), seed=1), work_directory="other-model")
    )
    run = run_vocfv(
        "run", *build_tiny_arguments(write_class_directories(Path("photos"))), "--vocabulary", "other-model"
    )
    assert "encode folds" not in parse_executed_stages(run)
    monkeypatch.setattr("voc_fv.model.training.MAX_REFIT_GROUP_COUNT", 10)
    assert "encode folds" not in parse_executed_stages(
        run_vocfv("run", *build_tiny_arguments("photos", work_directory="large"))
    )


def test_predict_marks_unfamiliar_images_in_every_format(rng):
    run = run_vocfv(
        "run",
        *build_tiny_arguments(
            write_class_directories(Path("photos"), 12, ("image", "labels", "unfamiliar")),
            "data.layout=folders",
            "vocabulary.size=32",
        ),
    )
    header, first_row = (line.split() for line in run.stdout.splitlines()[1:3])
    assert header[:3] == ["class", "precision", "recall"]
    assert first_row[1:3] == [f"{read_results_json()['by_class']['image'][key]:.3f}" for key in ("precision", "recall")]

    GENERATORS["dark frames"](200, rng)[0].save("dark.png")
    create_striped_image(["down"], rng).save(
        "down.tif", save_all=True, append_images=[create_striped_image(["across"], rng)]
    )
    table = run_vocfv("predict", "out", "dark.png", "down.tif")
    assert "unlike the training images" in table.stdout.splitlines()[1]
    assert "down.tif" in table.stderr
    records = json.loads(run_vocfv("predict", "out", "dark.png", "down.tif", "--json").stdout)
    assert [(record["labels"], record["unfamiliar"]) for record in records] == [([], True), (["labels"], False)]
    headings, *rows = csv.reader(run_vocfv("predict", "out", "dark.png", "down.tif", "--csv").stdout.splitlines())
    assert len(set(headings)) == len(headings)
    assert headings[2:5] == [
        "score(image)",
        "score(labels)",
        "score(unfamiliar)",
    ]
    assert [row[headings.index("unfamiliar")] for row in rows] == ["true", "false"]
    assert voc_fv.load_model("out").find_unfamiliar(["dark.png", "down.tif"]).tolist() == [True, False]

    Path("one-class/labels").mkdir(parents=True)
    for index in range(3):
        create_striped_image(["down"], rng).save(f"one-class/labels/{index}.png")
    options = ["--data", "one-class", "--set", "data.layout=folders", "--json", "--work", "scored"]
    metrics = json.loads(run_vocfv("eval", "out", *options).stdout)
    assert metrics["map"] is None
    assert metrics["accuracy"] == 1


def test_cross_validation_is_refused_if_each_class_is_one_patient():
    paths = sorted(write_class_directories(Path("photos"), 4).glob("*/*"))
    rows = [f"{path},{path.parent.name},P{index // 4}\n" for index, path in enumerate(paths)]
    Path("labels.csv").write_text("path,label,patient\n" + "".join(rows))
    message = run_vocfv(
        "run", *build_tiny_arguments("labels.csv", "data.cross_validate=true"), expect_failure=True
    ).stderr
    assert "two independent images" in message
    assert "data.group_column; 'none'" in message
    run_vocfv("run", *build_tiny_arguments("labels.csv", "data.cross_validate=true", "data.group_column=none"))
