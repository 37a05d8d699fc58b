"""Synthetic images with a natural 1/f spectrum, and typical duplicates of them."""

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from helpers.exports import CLASSES, write_file

IMAGE_SIZE = 64
# By file name suffix: the transform that creates a duplicate. The extension selects the compression.
DUPLICATE_TRANSFORMS = {
    "same.png": lambda image: image,
    "recompressed.jpg": lambda image: image,
    "resized.jpg": lambda image: image.resize((48, 56)),
    "mirrored.png": ImageOps.mirror,
    "sideways.png": lambda image: image.rotate(90),
    "augmented.jpg": lambda image: ImageEnhance.Brightness(image.rotate(2)).enhance(1.1),
}


def create_photograph(seed):
    """Return a square grayscale PIL image of 1/f noise, which `seed` determines."""
    axis_frequencies = np.fft.fftfreq(IMAGE_SIZE)
    frequencies = np.hypot(*np.meshgrid(axis_frequencies, axis_frequencies)) + 1 / IMAGE_SIZE
    white_noise = np.random.default_rng(seed).normal(size=(IMAGE_SIZE, IMAGE_SIZE))
    noise = np.fft.ifft2(np.fft.fft2(white_noise) / frequencies).real
    return Image.fromarray((128 + 40 * (noise - noise.mean()) / noise.std()).clip(0, 255).astype(np.uint8))


def write_photographs(root, seeds, duplicate_suffixes=()):
    """Write `<seed>.png` for each of `seeds`, and `<seed>.<suffix>` for each of `duplicate_suffixes`. Returns `root`.

    The class directory under `root` depends on the seed's parity, so the labels are independent of the pixels.
    """
    for seed in seeds:
        image = create_photograph(seed)
        class_directory = root / CLASSES[seed % 2]
        write_file(class_directory / f"{seed}.png", np.asarray(image))
        for suffix in duplicate_suffixes:
            write_file(class_directory / f"{seed}.{suffix}", np.asarray(DUPLICATE_TRANSFORMS[suffix](image)))
    return root


def parse_seeds(paths):
    """Return the seed that starts the file name of each of `paths`."""
    return [int(path.name.split(".")[0]) for path in paths]
