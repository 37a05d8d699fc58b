"""Unusual, blank and modified images in complete runs."""

import csv
import io
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
from helpers import (
    CLASSES,
    build_tiny_arguments,
    create_striped_image,
    read_hdf5_array,
    read_results_json,
    run_predict_for_scores,
    run_vocfv,
    run_vocfv_in_subprocess,
    write_class_directories,
)
from PIL import Image

from voc_fv.datasets import file_scanner
from voc_fv.workflow.stages import encode as encode_stage


@pytest.mark.parametrize(
    ("suffix", "convert_pixels"),
    [("tif", lambda gray: gray + np.uint16(300)), ("png", lambda gray: np.dstack([0 * gray] * 3 + [gray]))],
    ids=["low-contrast 12 bits", "drawing in alpha"],
)
def test_run_and_predict_agree_on_16_bit_and_alpha_images(suffix, convert_pixels, rng):
    for class_name in CLASSES:
        Path("photos", class_name).mkdir(parents=True)
        for index in range(8):
            gray = np.asarray(create_striped_image([class_name], rng).convert("L"))
            Image.fromarray(convert_pixels(gray)).save(f"photos/{class_name}/{index}.{suffix}")
    run_vocfv("run", *build_tiny_arguments("photos"))
    assert read_results_json()["accuracy"] == 1
    image_id = read_hdf5_array("out/scores.h5", "ids")[0].decode()
    scores = read_hdf5_array("out/scores.h5", "scores")[0]
    np.testing.assert_allclose(run_predict_for_scores(next(Path("photos").glob(f"{image_id}*"))), scores, atol=1e-5)


def test_check_warns_that_only_the_first_page_is_read(rng):
    pages = rng.integers(256, size=(3, 48, 64), dtype=np.uint8)
    tifffile.imwrite(write_class_directories(Path("photos")) / "down/stack.tif", pages, photometric="minisblack")
    assert "stack.tif: only page 1 of 3 is read" in run_vocfv("check", *build_tiny_arguments("photos")).stdout


@pytest.mark.parametrize("settings", [(), ("descriptor.kind=sift", "image.min_side=64", "augment.test.crops=5")])
def test_run_and_predict_accept_extreme_image_shapes(settings, rng):
    for split in ("train", "test"):
        root = write_class_directories(Path("photos", split), 3)
        for height, width in ((1, 1), (1, 70_000), (70_000, 2), (13, 600)):
            pixels = rng.integers(256, size=(height, width, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(root / f"down/{height}x{width}.png")
    run_vocfv("run", *build_tiny_arguments("photos", *settings))
    assert read_results_json()["images"] == len(json.loads(run_vocfv("predict", "out", root, "--json").stdout)) == 13


def test_image_modified_during_a_run_leaves_no_stale_vector(voc, monkeypatch):
    image = voc / "JPEGImages/000030.jpg"
    encode = encode_stage.build_target
    original_content = image.read_bytes()
    run_vocfv("run", *build_tiny_arguments(voc, work_directory="reference"))
    with monkeypatch.context() as patch:

        def modify_image_and_encode(*arguments):
            shutil.copy(image.with_stem("000031"), image)
            encode(*arguments)

        patch.setattr(encode_stage, "build_target", modify_image_and_encode)
        assert (
            "000030.jpg: the image changed during the run"
            in run_vocfv("run", *build_tiny_arguments(voc), expect_failure=True).stderr
        )
    image.write_bytes(original_content)
    run_vocfv("run", *build_tiny_arguments(voc))
    np.testing.assert_array_equal(
        read_hdf5_array("out/scores.h5", "scores"), read_hdf5_array("reference/scores.h5", "scores")
    )


def test_corrupt_metadata_cache_is_ignored(voc, monkeypatch):
    monkeypatch.setattr(file_scanner, "CLOCK_TICK_SECONDS", 0)
    image = voc / "JPEGImages/000000.jpg"
    cache = Path(file_scanner.CACHE_FILE)
    scanner = file_scanner.FileScanner(work_directory=Path())
    metadata = scanner.scan_files([image]).images[image]
    scanner.save_cache()
    cache.write_text(cache.read_text().replace(metadata.digest, metadata.digest[::-1]))
    assert file_scanner.FileScanner(work_directory=Path()).scan_files([image]).images[image] == metadata


def test_blank_test_images_score_at_chance():
    write_class_directories(Path("photos/train"), 4)
    for class_name, count in zip(CLASSES, (2, 9, 9), strict=True):
        Path("photos/test", class_name).mkdir(parents=True)
        for index in range(count):
            Image.new("L", (64, 48), 5 * index + len(class_name)).save(f"photos/test/{class_name}/{index}.png")
    run_vocfv("run", *build_tiny_arguments("photos"))
    assert list(read_results_json()["ap"].values()) == pytest.approx([0.1, 0.45, 0.45])


@pytest.mark.skipif(sys.platform == "win32", reason="Windows forbids this filename")
def test_csv_output_quotes_a_carriage_return_in_a_filename():
    model = Path(__file__).parents[1] / "format-2"
    shutil.copy(model / "000024.jpg", "a\r=1.jpg")
    output = run_vocfv("predict", model, "a\r=1.jpg", "--csv").stdout_bytes.decode()
    assert [row[0] for row in csv.reader(io.StringIO(output, newline=""))] == ["image", "a\r=1.jpg"]


def test_import_adds_no_filter_for_pillow_warnings():
    prelude = """
import warnings, voc_fv.cli
[getattr(voc_fv, name) for name in voc_fv.__all__]
assert "PIL" not in repr(warnings.filters), warnings.filters"""
    process = run_vocfv_in_subprocess(prelude, "--help")
    assert process.returncode == 0, process.stderr
