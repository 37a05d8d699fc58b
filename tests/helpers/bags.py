"""Synthetic data sets of precomputed local features."""

from pathlib import Path

import numpy as np

from helpers import CLASSES

DESCRIPTOR_DIM = 10


def generate_bag(label, rng, dim=DESCRIPTOR_DIM):
    """Return 30 to 59 normal descriptors of dimension `dim`, with a mean of 2 in the column of the class `label`."""
    descriptors = rng.normal(size=(rng.integers(30, 60), dim))
    descriptors[:, CLASSES.index(label)] += 2
    return descriptors.astype(np.float32)


def write_bags(root, count=8, seed=0):
    """Write `count` .npy bags to a subdirectory of `root` for each class, and return `root` as a path."""
    rng = np.random.default_rng(seed)
    for class_name in CLASSES:
        Path(root, class_name).mkdir(parents=True)
        for index in range(count):
            np.save(Path(root, class_name, f"{index}.npy"), generate_bag(class_name, rng))
    return Path(root)


def make_bag_arguments(data, *settings, work_directory="out"):
    """Return the CLI arguments that run `precomputed` on `data` with a small vocabulary and key=value `settings`."""
    arguments = ["precomputed", "--data", str(data), "--work", work_directory, "--device", "cpu"]
    for setting in ("vocabulary.size=3", "pca.dim=6", "svm.c=1", *settings):
        arguments += ["--set", setting]
    return arguments
