"""Tests for duplicate detection and for the perceptual hashes that a model stores."""

from pathlib import Path

import numpy as np
import pytest
from helpers import build_tiny_arguments, run_vocfv
from helpers.exports import create_labeled_images, write_file
from helpers.photographs import DUPLICATE_TRANSFORMS, create_photograph, parse_seeds, write_photographs
from PIL import Image, ImageDraw

from voc_fv.datasets import DataSettings
from voc_fv.datasets.grouping import list_members
from voc_fv.datasets.groups import Grouper, create_record
from voc_fv.images import read_image_metadata
from voc_fv.images.packed_hashes import compute_fingerprint, match_packed_hashes, pack_hashes
from voc_fv.vocabularies import neighbors


def compute_groups(root, get_classes=lambda path: [path.parent.name], **settings):
    """Return the group index of each image under `root`, sorted by path, for the `data` `settings`.

    `get_classes` maps an image's path to its class names.
    """
    paths = sorted(root.glob("*/*"))
    records = [create_record(root, path, get_classes(path), "", read_image_metadata(path)) for path in paths]
    return Grouper(1).group_records(records, DataSettings(**settings), "").get_group_indices(paths)


def list_grouped_seeds(root, *arguments, **settings):
    """Return the seeds of the images under `root`, by group. Other arguments are passed to `compute_groups`."""
    seeds = np.array(parse_seeds(sorted(root.glob("*/*"))))
    return sorted(seeds[indices].tolist() for indices in list_members(compute_groups(root, *arguments, **settings)))


@pytest.mark.parametrize("max_exact_search_size", [4096, 0], ids=["exact", "graph"])
def test_all_duplicate_types_are_grouped_without_false_positives(max_exact_search_size, monkeypatch):
    monkeypatch.setattr(neighbors, "MAX_EXACT_SEARCH_SIZE", max_exact_search_size)
    groups = list_grouped_seeds(write_photographs(Path("photos"), range(20), DUPLICATE_TRANSFORMS))
    assert groups == [[seed] * 7 for seed in range(20)]


def test_duplicates_with_a_rare_label_combination_form_one_group():
    root = write_photographs(Path("photos"), range(8), DUPLICATE_TRANSFORMS)
    groups = list_grouped_seeds(root, lambda path: ["reed", "wave"] if path.name[0] == "0" else [path.parent.name])
    assert groups[0] == [0] * 7


def test_roboflow_file_names_group_images_with_different_pixels():
    for seed, name in enumerate(["reed/1", "reed/1", "reed/2", "wave/1"]):
        write_file(Path("photos", f"{name}.rf.{seed:032x}.jpg"), np.asarray(create_photograph(seed)))
    assert list_grouped_seeds(Path("photos")) == [[1], [1, 1], [2]]


def test_striped_images_are_not_duplicates():
    for stem, name, pixels in create_labeled_images(20):
        write_file(Path("photos", name, f"{stem}.jpg"), pixels)
    assert len(set(compute_groups(Path("photos")))) == 40


def test_different_small_objects_on_a_uniform_background_are_not_duplicates(rng):
    for index in range(2):
        sky = Image.new("L", (200, 150), 150 + 10 * index)
        vertices = np.array([(-14, 0), (0, -10), (14, 0), (0, 10)]) + rng.integers(-6, 7, (4, 2)) + (100, 75)
        ImageDraw.Draw(sky).polygon(vertices.ravel().tolist(), fill=40)
        write_file(Path("photos", f"class{index}", "sky.jpg"), np.asarray(sky))
    Image.open("photos/class0/sky.jpg").resize((100, 75)).save("photos/class0/small.jpg")
    assert compute_groups(Path("photos")).tolist() == [0, 0, 1]


def test_class_of_near_identical_images_is_not_one_group(rng):
    for index in range(10):
        part = np.asarray(create_photograph(0)) + rng.normal(0, 2, (64, 64))
        write_file(Path(f"photos/part/{index}.png"), part.clip(0, 255).astype(np.uint8))
    assert list_grouped_seeds(Path("photos")) == [[index] for index in range(10)]


def test_check_reports_leakage_and_label_conflicts():
    write_photographs(Path("photos/train"), range(8))
    write_photographs(Path("photos/test"), range(8, 12))
    assert "Warnings" not in run_vocfv("check", *build_tiny_arguments("photos")).stdout
    create_photograph(0).resize((48, 48)).save("photos/test/reed/leak.jpg")
    create_photograph(2).save("photos/train/wave/duplicate.png")
    leakage_line, conflict_line = (
        line
        for line in run_vocfv("check", *build_tiny_arguments("photos")).stdout.splitlines()
        if "photos/train/reed/" in line
    )
    assert "leak.jpg looks like a copy of the training image" in leakage_line and leakage_line.endswith("0.png")
    assert "duplicate.png is the same image as" in conflict_line and conflict_line.endswith(
        "labels conflict: wave; reed"
    )


def write_parts(root, rng, outline_count):
    """Write 24 good and 24 scratched parts, which differ only by a shift of one pixel, sensor noise and a scratch."""
    outlines = ([(40, 40), (160, 50), (150, 160), (60, 140)], [(30, 100), (100, 20), (180, 120), (90, 130), (70, 180)])
    for index in range(48):
        class_name = ("good", "scratched")[index // 24]
        image = Image.new("L", (200, 200), 60)
        draw = ImageDraw.Draw(image)
        outline = np.array(outlines[rng.integers(outline_count)])
        draw.polygon((outline + rng.integers(-1, 2, 2)).ravel().tolist(), fill=190)
        if class_name == "scratched":
            x, y = rng.integers(75, 100, 2)
            draw.line([x, y, x + rng.integers(10, 25), y + rng.integers(-20, 20)], fill=90, width=2)
        pixels = np.asarray(image) + rng.normal(0, 3, (200, 200))
        write_file(root / class_name / f"{index}.png", pixels.clip(0, 255).astype(np.uint8))
    return root


@pytest.mark.parametrize("outline_count", [1, 2])
def test_similar_parts_are_neither_duplicates_nor_clips(outline_count, rng):
    root = write_parts(Path("parts"), rng, outline_count)
    assert len(set(compute_groups(root))) == 48
    assert "Warnings" not in run_vocfv("check", *build_tiny_arguments(root)).stdout


def test_recompressed_copy_is_found_among_similar_parts(rng):
    root = write_parts(Path("parts"), rng, 2)
    Image.open(root / "good/3.png").save(root / "good/3.copy.jpg", quality=75)
    assert [seeds for seeds in list_grouped_seeds(root) if len(seeds) > 1] == [[3, 3]]


def test_forms_that_differ_in_one_checkbox_are_not_duplicates():
    for index, class_name in enumerate(("accepted", "rejected")):
        form = create_photograph(0).resize((600, 600))
        ImageDraw.Draw(form).rectangle([100 + 50 * index, 100, 108 + 50 * index, 108], fill=0)
        write_file(Path("forms", class_name, f"{class_name}.png"), np.asarray(form))
    assert compute_groups(Path("forms")).tolist() == [0, 1]


@pytest.mark.parametrize(("mode", "group_size"), [("auto", 3), ("exact", 2), ("off", 1)])
def test_duplicates_setting_selects_what_is_grouped(mode, group_size):
    root = write_photographs(Path("photos"), range(8), ("same.png", "recompressed.jpg"))
    assert np.bincount(compute_groups(root, duplicates=mode)).max() == group_size


def test_eval_recognizes_reencoded_training_images():
    write_photographs(Path("photos/train"), range(12))
    write_photographs(Path("photos/test"), range(12, 16))
    run_vocfv("run", *build_tiny_arguments("photos"))
    write_photographs(Path("new"), range(20, 30))
    create_photograph(0).save("new/reed/reencoded.jpg", quality=60)
    create_photograph(1).resize((48, 48)).save("new/wave/resized.jpg")
    log = run_vocfv("eval", "out/model.h5", "--data", "new").stderr
    (warning,) = (line for line in log.splitlines() if "trained on" in line)
    assert "reencoded.jpg" in warning and "resized.jpg" in warning and ".png" not in warning


def list_fingerprints(paths):
    return [read_image_metadata(path).fingerprint for path in paths]


def reencode_images(paths, quality):
    """Save each of `paths` as a JPEG of the given `quality`, and return the new paths."""
    for path in paths:
        Image.open(path).save(path.with_suffix(".jpg"), quality=quality)
    return [path.with_suffix(".jpg") for path in paths]


@pytest.mark.parametrize("quality", [75, 90])
def test_stored_hashes_match_reencoded_parts_and_no_new_ones(quality, rng):
    paths = sorted(write_parts(Path("parts"), rng, 2).glob("*/*"))
    hashes = pack_hashes(list_fingerprints(paths[::2]))
    groups = np.arange(24)
    assert match_packed_hashes(list_fingerprints(reencode_images(paths[::2], quality)), hashes, groups).all()
    new_paths = paths[1::2] + reencode_images(paths[1::2], quality)
    assert not match_packed_hashes(list_fingerprints(new_paths), hashes, groups).any()


def test_stored_hashes_do_not_match_the_same_texture_with_other_shading():
    pixels = np.asarray(create_photograph(0))
    shaded = (pixels + np.linspace(-12, 12, 64)).clip(0, 255).astype(np.uint8)
    hashes = pack_hashes([compute_fingerprint(pixels)])
    fingerprints = [compute_fingerprint(pixels), compute_fingerprint(shaded)]
    assert match_packed_hashes(fingerprints, hashes, np.arange(1)).tolist() == [True, False]


def test_flat_images_and_empty_fingerprints_match_nothing():
    fingerprints = ["", compute_fingerprint(np.full((8, 8), 90, np.uint8))]
    assert not match_packed_hashes(fingerprints, pack_hashes(fingerprints), np.zeros(2)).any()


def test_fingerprint_is_stable_across_releases():
    stored_fingerprint = (
        "91495842a44cde37b546c5c0cec6a74ba7bea8c7754a1f4476cc044814b85c48dd44ebc68b4901477449d548d147f7bf"
        "4ec75e40413b24437841e2c0984452c517ba9de52f6657328bf4bb4ac846fb7dd328ff856439a476bd14d1331bbd38a8"
        "1b477851ccd96dbbf1c434b68542b9f3861ab6ab24458b86f3be7220a14391d20751aa0cd274f9a9a16a9c26aea90c72"
        "df0bf733bdd25ad986c0c471087d321a2804a345f6c396a0979ccd961cac454a07a0e493f9c5a8cf743780e3c267a862"
    )
    pixels = (np.arange(64 * 64).reshape(64, 64) ** 2 % 251).astype(np.uint8)
    assert match_packed_hashes([compute_fingerprint(pixels)], pack_hashes([stored_fingerprint]), np.arange(1)).all()
