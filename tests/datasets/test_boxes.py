"""Tests for reading bounding boxes from VOC, YOLO and COCO labels."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import build_tiny_arguments, run_vocfv
from helpers.objects import WINDOW_SETTINGS, format_voc_xml, write_object_dataset

from voc_fv.datasets import DataSettings, load_dataset
from voc_fv.errors import DataError

EXPECTED_COORDINATES = (0.25, 0.125, 0.75, 0.5)  # top, left, bottom and right, as fractions of a 96 x 128 image


@pytest.fixture
def root():
    return write_object_dataset(Path("photos"), 6, 3)


def read_first_image_boxes(root):
    """Return the boxes of train/0.png in the dataset at `root`."""
    split = load_dataset(DataSettings(root=str(root))).train
    return split.boxes[root / "train/0.png"](96, 128)


@pytest.mark.parametrize(
    "xml",
    [
        format_voc_xml("across", 16, 24, 64, 72),
        format_voc_xml("across", "64.0", 72, 16, 24, size=(0, 0)),
        format_voc_xml("across", 32, 48, 128, 144, size=(256, 192)),
    ],
    ids=["standard", "swapped corners and no size", "resized after labeling"],
)
def test_voc_box_is_normalized(root, xml):
    (root / "train/0.xml").write_text(xml)
    assert read_first_image_boxes(root) == [("across", *EXPECTED_COORDINATES)]


@pytest.mark.parametrize(
    "xml", [format_voc_xml("across", 1, 2, 30, 40, difficult=1), format_voc_xml("across", 5, 5, 5, 40)]
)
def test_difficult_or_zero_area_box_is_omitted(root, xml):
    (root / "train/0.xml").write_text(xml)
    assert read_first_image_boxes(root) == []


def delete_xml_files(root):
    """Delete the VOC annotations under `root`, and return the sorted image paths."""
    for path in list(root.glob("*/*.xml")):
        path.unlink()
    return sorted(root.glob("*/*.png"))


@pytest.mark.parametrize(
    "line",
    [
        "0.3125 0.5 0.375 0.5",
        "0.3125 0.5 0.375 0.5 0.9",
        "0.125 0.25 0.5 0.3 0.4 0.75",
        "0.3125 0.5 0.375 0.5 0.2 0.3 2 0.4 0.4 1",
    ],
    ids=["box", "with a confidence", "polygon", "keypoints"],
)
def test_yolo_line_formats_give_the_same_box(root, line):
    for image_path in delete_xml_files(root):
        image_path.with_suffix(".txt").write_text(f"{int(image_path.stem) % 3} {line}\n")
    (root / "classes.txt").write_text("a\nb\nc\n")
    ((name, *coordinates),) = read_first_image_boxes(root)
    assert name == "a" and np.allclose(coordinates, EXPECTED_COORDINATES)


@pytest.mark.parametrize(
    ("config", "line", "coordinates"),
    [
        ("kpt_shape: [2, 2]", "0.7 0.7 0.2 0.2 0.65 0.65 0.75 0.75", (0.6, 0.6, 0.8, 0.8)),
        ("", "0.5 0.5 0.6 0.2 0.9 0.2 1 0.6 0.8 1", (0.2, 0.5, 1, 1)),
    ],
    ids=["keypoints with no visibility", "a polygon on the edges"],
)
def test_yolo_config_distinguishes_keypoints_from_polygons(root, config, line, coordinates):
    for image_path in delete_xml_files(root):
        image_path.with_suffix(".txt").write_text(f"{int(image_path.stem) % 3} {line}\n")
    (root / "data.yaml").write_text(f"names: [a, b, c]\n{config}\n")
    np.testing.assert_allclose(read_first_image_boxes(root)[0][1:], coordinates)
    (root / "train/0.txt").write_text("0 0.5 0.5 -0.2 0.2")
    with pytest.raises(DataError, match=r"0\.txt, line 1.*negative"):
        read_first_image_boxes(root)


@pytest.mark.parametrize(
    "shape",
    [{"bbox": [16, 24, 48, 48]}, {"bbox": [], "segmentation": [[16, 24, 30, 30, 20, 40], [64, 50, 40, 72, 50, 60]]}],
    ids=["box", "polygons"],
)
def test_coco_box_or_polygons_give_one_box_and_crowds_are_omitted(root, shape):
    image_paths = delete_xml_files(root)
    for split in ("train", "test"):
        images = [
            {"id": int(path.stem), "file_name": path.name, "width": 128, "height": 96}
            for path in image_paths
            if split in path.parts
        ]
        objects = [
            {"image_id": image["id"], "category_id": image["id"] % 3, "iscrowd": is_crowd} | shape
            for image in images
            for is_crowd in (0, 1)
        ]
        categories = [{"id": index, "name": name} for index, name in enumerate("abc")]
        content = {"images": images, "annotations": objects, "categories": categories}
        (root / split / "_annotations.coco.json").write_text(json.dumps(content))
    assert read_first_image_boxes(root) == [("a", *EXPECTED_COORDINATES)]


@pytest.mark.parametrize(
    ("xml", "expected_message"),
    [
        (format_voc_xml("across", "", 2, 30, 40), "missing or not a number"),
        (format_voc_xml("across", "nan", 2, 30, 40), "missing or not a number"),
        (format_voc_xml("across", 300, 2, 330, 40), "outside the image"),
        (format_voc_xml("across", 1, 2, 30, 40, size=(96, 128)), "rotated by 90 degrees"),
        (format_voc_xml("across", 1, 2, 30, 40, size=(192, 256)), "rotated by 90 degrees"),
    ],
)
def test_invalid_box_fails_only_a_run_with_windows(root, xml, expected_message):
    (root / "train/0.xml").write_text(xml)
    message = run_vocfv("run", *build_tiny_arguments(root, *WINDOW_SETTINGS), expect_failure=True).stderr
    assert "train/0.xml" in message and expected_message in message
    run_vocfv("extract", *build_tiny_arguments(root, *WINDOW_SETTINGS, "windows=null"))
