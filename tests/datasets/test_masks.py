"""Segmentation masks are kept with their images, and are never used as images."""

from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from helpers import format_annotation_xml
from helpers.exports import create_labeled_images, write_csv, write_file
from helpers.tool_exports import count_positives, load_from_path

from voc_fv.datasets import masks

ROOT = Path("set")


def create_mask(index, value=255):
    """Return a (96, 96) mask with a rectangle of `value`, whose position and width depend on `index`."""
    mask = np.zeros((96, 96), np.uint8)
    mask[index : index + 45, 20 : 20 + 10 * (index % 4)] = value  # every fourth is empty
    return mask


def write_pairs(image_pattern, mask_pattern, value=255):
    """Write 16 images and their masks, and return the expected `Split.masks` of both splits together."""
    expected = {}
    for index, (stem, name, pixels) in enumerate(create_labeled_images()):
        fields = {"stem": stem, "name": name, "split": "train" if index < 12 else "test", "number": index // 2}
        image = write_file(ROOT / image_pattern.format(**fields), pixels)
        expected[image] = (write_file(ROOT / mask_pattern.format(**fields), create_mask(index, value)),)
    return expected


def assert_masks(dataset, expected):
    assert count_positives(dataset) == {"reed": 8, "wave": 8}
    assert dataset.train.masks | dataset.test.masks == expected
    assert sum("segmentation masks" in warning for warning in dataset.warnings) == 1


@pytest.mark.parametrize("value", [1, 255])
@pytest.mark.parametrize(
    ("image_pattern", "mask_pattern"),
    [
        ("{name}/{stem}.jpg", "{name}/{stem}.png"),
        ("{name}/{stem}.bmp", "{name}/{stem}.png"),
        ("{name}/{stem}.png", "{name}/{stem}_mask.png"),
        ("{name}/{stem}.jpg", "{name}/{stem}_GT.jpg"),
        ("{name}/{stem}.bmp", "{name}/{stem}_lesion.bmp"),
        ("{name}/{stem}.jpg", "{name}/{stem}.jpg.png"),
        ("{name}/{stem}.jpg", "{name}/{stem}_defect_mask.png"),
        ("{name}/{number}_sat.jpg", "{name}/{number}_mask.png"),
        ("{name}/{stem}_leftImg8bit.png", "{name}/{stem}_gtFine_labelIds.png"),
        ("{name}/images/{stem}_rgb.png", "{name}/masks/{stem}_gt.png"),
        ("{name}/img_{stem}.png", "{name}/mask_{stem}.png"),
        ("{name}/images/{number}.png", "{name}/masks/{number}.png"),
        ("images/{name}/{number}.jpg", "masks/{name}/{number}.png"),
        ("{name}/{stem}.jpg", "{name}_masks/{stem}.png"),
        ("{name}/{stem}.jpg", "annotations/trimaps/{stem}.png"),
        ("{split}/{name}/{number}.png", "ground_truth/{name}/{number}_mask.png"),
        ("{split}/{name}/{stem}.png", "{split}_labels/{name}/{stem}.png"),
    ],
)
def test_masks_are_paired_with_their_images(image_pattern, mask_pattern, value):
    expected = write_pairs(image_pattern, mask_pattern, value)
    assert_masks(load_from_path(ROOT), expected)


@pytest.mark.parametrize("mask_pattern", ["images/{stem}.png", "masks/{stem}.png"])
@pytest.mark.parametrize("lists_masks", [False, True])
def test_masks_are_paired_with_images_listed_in_a_table(mask_pattern, lists_masks):
    expected = write_pairs("images/{stem}.jpg", mask_pattern)
    patterns = ["images/{stem}.jpg", mask_pattern] if lists_masks else ["images/{stem}.jpg"]
    rows = [(pattern.format(stem=stem), name) for stem, name, _ in create_labeled_images() for pattern in patterns]
    table = write_csv(ROOT / "labels.csv", [("path", "label"), *rows])
    assert_masks(load_from_path(ROOT), expected)
    assert_masks(load_from_path(table), expected)


def test_table_that_lists_only_masks_uses_them():
    write_pairs("{stem}.jpg", "{stem}.png")
    write_csv(
        ROOT / "labels.csv", [("path", "label"), *((f"{stem}.png", name) for stem, name, _ in create_labeled_images())]
    )
    dataset = load_from_path(ROOT)
    assert {path.suffix for path in dataset.train.paths} == {".png"}
    assert "name only segmentation masks" in "".join(dataset.warnings)


@pytest.mark.parametrize("directory", ["JPEGImages", "SegmentationClass"])
def test_masks_are_paired_with_devkit_images(directory):
    expected = write_pairs("JPEGImages/{stem}.jpg", directory + "/{stem}.png")
    for stem, name, _ in create_labeled_images():
        write_file(ROOT / f"Annotations/{stem}.xml", format_annotation_xml({name: 1}))
    dataset = load_from_path(ROOT)
    assert count_positives(dataset) == {"reed": 8, "wave": 8}
    assert dataset.train.masks | dataset.test.masks == expected


def test_extra_mask_is_paired_and_orphan_mask_is_reported():
    expected = write_pairs("{name}/{stem}.png", "{name}/{stem}_mask.png")
    expected[ROOT / "reed/p00.png"] += (write_file(ROOT / "reed/p00_mask_1.png", create_mask(1)),)
    write_file(ROOT / "reed/p99_mask.png", create_mask(1))
    dataset = load_from_path(ROOT)
    assert_masks(dataset, expected)
    assert "No single image matches 'reed/p99_mask.png'" in "".join(dataset.warnings)


@pytest.mark.parametrize("pattern", ["{name}/{stem}.png", "{name}/{stem}_mask.jpg", "{name}/{stem}_side.png"])
def test_photographs_with_mask_names_are_images(pattern):
    for (stem, name, pixels), (_, _, other_pixels) in zip(
        create_labeled_images(), create_labeled_images(16)[16:], strict=True
    ):
        write_file(ROOT / name / f"{stem}.jpg", pixels)
        write_file(ROOT / pattern.format(stem=stem, name=name), other_pixels)
    assert count_positives(load_from_path(ROOT)) == {"reed": 16, "wave": 16}


def test_binary_drawings_are_images():
    drawings = {f"{name}/{index}.png": create_mask(4 * index + 1) for name in ("mask", "hat") for index in range(4)}
    drawings["hat/0.jpg"] = drawings["hat/0.png"]
    assert masks.find_masks({name: write_file(ROOT / name, pixels) for name, pixels in drawings.items()}) == {}


@pytest.mark.parametrize("mask_pattern", ["{name}/{stem}.png", "masks/{stem}.png"])
def test_resized_masks_are_paired_with_their_images(mask_pattern):
    expected = write_pairs("{name}/{stem}.jpg", mask_pattern)
    for index, (mask_path,) in enumerate(expected.values()):
        write_file(mask_path, create_mask(index)[::2, ::2])
    assert_masks(load_from_path(ROOT), expected)


def test_drawings_with_a_common_stem_prefix_are_images():
    drawings = {"arrow.png": create_mask(3) | create_mask(43).T, "arrow_small.png": create_mask(1)}
    assert masks.find_masks({name: write_file(ROOT / name, pixels) for name, pixels in drawings.items()}) == {}


def test_one_stem_collision_does_not_turn_other_drawings_into_masks():
    images = {f"{index}.png": create_mask(4 * index + 1) for index in range(6)} | {
        "0.jpg": create_labeled_images()[0][2]
    }
    assert masks.find_masks({name: write_file(ROOT / name, pixels) for name, pixels in images.items()}) == {
        "0.png": "0.jpg"
    }


def test_only_a_sample_of_masks_is_decoded(monkeypatch):
    write_pairs("{stem}.jpg", "{stem}_mask.png")
    load_image = Mock(wraps=masks.load_image)
    monkeypatch.setattr(masks, "load_image", load_image)
    assert len(masks.find_masks({path.name: path for path in ROOT.iterdir()})) == 16
    assert load_image.call_count <= masks.SAMPLE_SIZE
