"""Selection, storage and use of the value range of 16-bit images."""

from pathlib import Path

import numpy as np
import pytest
from helpers import (
    CLASSES,
    build_tiny_arguments,
    create_striped_image,
    read_hdf5_array,
    read_results_json,
    run_predict_for_scores,
    run_vocfv,
)
from PIL import Image

import voc_fv
from voc_fv.images import as_pixels
from voc_fv.images.value_range import select_value_range


def write_12_bit_images(root, rng, gain=16):
    """Write 6 images per class under `root`, with 8-bit values times `gain` and one hot pixel. Returns the paths."""
    for class_name in CLASSES:
        Path(root, class_name).mkdir(parents=True)
        for index in range(6):
            values = np.asarray(create_striped_image([class_name], rng).convert("L")) * np.uint16(gain)
            values[0, 0] = 60_000
            Image.fromarray(values).save(f"{root}/{class_name}/{index}.png")
    return sorted(Path(root).glob("*/*"))


@pytest.mark.parametrize("value_range", ["auto", (0, 4095)])
@pytest.mark.parametrize("hot_value", [4096, 16_000, 65_535])
def test_hot_pixel_changes_no_other_pixel(photograph, hot_value, value_range):
    values = photograph * np.uint16(16)
    values[0, 0] = hot_value
    np.testing.assert_array_equal(as_pixels(values, value_range)[1:], photograph[1:])


def test_value_range_selection():
    assert select_value_range([None]) is None
    assert select_value_range([(0, 900), None, (10, 3000)]) == (0, 4095)
    assert select_value_range([(0, 3000)] * 99 + [(0, 60_000)]) == (0, 4095)
    assert select_value_range([(0, 3000)] * 19 + [(0, 60_000)]) == (0, 4095)
    assert select_value_range([(30_000, 30_400), (30_100, 30_900)]) == (30_000, 30_900)
    assert select_value_range([(-1000, 2000)]) == (-1000, 3095)


def test_model_stores_the_training_range_and_vocabulary_reuse_inherits_it(rng):
    paths = write_12_bit_images("bright", rng)
    run_vocfv("run", *build_tiny_arguments("bright"))
    model = voc_fv.load_model("out", "cpu")
    assert model.config.image.value_range == (0, 4095)
    image_id = read_hdf5_array("out/scores.h5", "ids")[0].decode()
    scores = read_hdf5_array("out/scores.h5", "scores")[0]
    np.testing.assert_allclose(run_predict_for_scores(next(Path("bright").glob(f"{image_id}*"))), scores, atol=1e-5)
    dark_values = np.asarray(Image.open(paths[0])) // 4
    np.testing.assert_array_equal(model.scores(dark_values), model.scores((dark_values >> 4).clip(0, 255).astype("u1")))
    write_12_bit_images("dark", rng, gain=4)
    run_vocfv("run", *build_tiny_arguments("dark", work_directory="reused"), "--vocabulary", "out")
    assert read_results_json("reused")["settings"]["image"]["value_range"] == [0, 4095]


def test_estimators_select_the_range_in_fit(rng):
    paths = write_12_bit_images("photos", rng)
    assert voc_fv.DenseHog().fit(paths).value_range_ == (0, 4095)
    encoder = voc_fv.ImageEncoder("demo", {"vocabulary.size": 2, "vocabulary.samples": 500}, device="cpu")
    assert encoder.fit([np.asarray(Image.open(path)) for path in paths]).config_.image.value_range == (0, 4095)


def test_remedy_for_mixed_bit_depths(rng):
    write_12_bit_images("photos/train", rng, gain=256)
    write_12_bit_images("photos/test", rng)
    assert "--set image.value_range=per-image" in run_vocfv("check", *build_tiny_arguments("photos")).stdout
    assert "lose most" not in run_vocfv("check", *build_tiny_arguments("photos", "image.value_range=per-image")).stdout


def test_check_reports_downscaling_with_a_working_remedy(voc):
    output = run_vocfv("check", *build_tiny_arguments(voc, "image.max_side=40")).stdout
    assert "36 of 36 images will be scaled down to 40 pixels" in output and "--set image.max_side=64" in output
    assert "scaled down" not in run_vocfv("check", *build_tiny_arguments(voc, "image.max_side=64")).stdout


def test_explain_uses_the_stored_range_and_old_models_scale_per_image(rng):
    paths = write_12_bit_images("photos", rng)
    run_vocfv("run", *build_tiny_arguments("photos"))
    model = voc_fv.load_model("out", "cpu")
    values = np.asarray(Image.open(paths[0])) // 4
    expected = model.explain((values >> 4).clip(0, 255).astype("u1"), "down")
    np.testing.assert_array_equal(model.explain(values, "down"), expected)
    old_model = voc_fv.load_model(Path(__file__).parents[1] / "format-3", "cpu")
    assert old_model.config.image.value_range == "per-image-maximum"
