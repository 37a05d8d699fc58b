"""Synthetic images with one small striped object, whose orientation is the class, on a cluttered background."""

import numpy as np
from PIL import Image
from scipy import ndimage

from helpers import CLASSES, create_striped_image

IMAGE_HEIGHT = 96
IMAGE_WIDTH = 128
OBJECT_SIZE = 36
WINDOW_SETTINGS = ("channels={parts: {append: [scale]}}", "windows={channels: [parts], passes: 2}")


def generate_scene(class_name, rng):
    """Return an image with an object of `class_name` at a random position, and that position as (left, top)."""
    background = ndimage.gaussian_filter(rng.normal(size=(IMAGE_HEIGHT, IMAGE_WIDTH)), 2)
    image = Image.fromarray((128 + 50 * background / background.std()).clip(0, 255).astype(np.uint8)).convert("RGB")
    left = int(rng.integers(IMAGE_WIDTH - OBJECT_SIZE))
    top = int(rng.integers(IMAGE_HEIGHT - OBJECT_SIZE))
    image.paste(create_striped_image([class_name], rng, (OBJECT_SIZE, OBJECT_SIZE)), (left, top))
    return image, (left, top)


def format_voc_xml(class_name, left, top, right, bottom, size=(IMAGE_WIDTH, IMAGE_HEIGHT), difficult=0):
    """Return a Pascal VOC annotation with one box of `class_name`, for an image of `size` = (width, height)."""
    box = f"<xmin>{left}</xmin><ymin>{top}</ymin><xmax>{right}</xmax><ymax>{bottom}</ymax>"
    return (
        f"<annotation><size><width>{size[0]}</width><height>{size[1]}</height></size><object><name>{class_name}</name>"
        f"<difficult>{difficult}</difficult><bndbox>{box}</bndbox></object></annotation>"
    )


def write_object_dataset(root, train_count=30, test_count=15):
    """Write that many scenes, each with a VOC annotation, to train/ and test/ under `root`. Returns `root`."""
    rng = np.random.default_rng(0)
    for split, image_count in (("train", train_count), ("test", test_count)):
        (root / split).mkdir(parents=True)
        for index in range(image_count):
            class_name = CLASSES[index % 3]
            image, (left, top) = generate_scene(class_name, rng)
            image.save(root / split / f"{index}.png")
            annotation = format_voc_xml(class_name, left, top, left + OBJECT_SIZE, top + OBJECT_SIZE)
            (root / split / f"{index}.xml").write_text(annotation)
    return root
