"""Shared test helpers: synthetic data sets, runners for the command line, and an accelerator that needs no GPU."""

import json
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np
from click.testing import CliRunner
from PIL import Image

from voc_fv import store
from voc_fv.backend.accelerator import Accelerator
from voc_fv.cli import main

CLASSES = ("across", "down", "slanted")  # horizontal, vertical and diagonal stripes
# Overrides that make the `demo` config small enough for tests.
TINY_SETTINGS = [
    "descriptor.cell_sizes=[3,4]",
    "descriptor.step=4",
    "pca.dim=12",
    "vocabulary.size=6",
    "vocabulary.samples=2400",
]


def create_strict_device(free_byte_count=2**28):
    """Return an accelerator backed by `array_api_strict`, which reports `free_byte_count` bytes of free memory.

    Like GPU arrays, its arrays raise an error when they are mixed with NumPy arrays.
    """
    import array_api_strict as xp

    def to_host(device_array):
        return np.from_dlpack(device_array.to_device(xp.Device("CPU_DEVICE")))

    return Accelerator(
        "strict", "strict arrays", 2, xp, xp.Device("device1"), get_free_bytes=lambda: free_byte_count, to_host=to_host
    )


def create_striped_image(classes, rng, shape=(48, 64)):
    """Return an RGB PIL image of noisy stripes, of `shape` (height, width).

    `classes` are names from `CLASSES`. The first sets the direction in the left half, and the last in the right half.
    """
    y, x = np.indices(shape)
    phase_by_class = {"across": y, "down": x, "slanted": (x + y) / 1.4}
    phase = np.where(x < shape[1] / 2, phase_by_class[classes[0]], phase_by_class[classes[-1]])
    gray = 128 + 60 * np.sin(phase * rng.uniform(0.5, 0.9)) + rng.normal(0, 25, shape)
    return Image.fromarray((gray.clip(0, 255)[..., None] * rng.uniform(0.8, 1, 3)).astype(np.uint8))


def format_annotation_xml(labels):
    """Return VOC annotation XML for `labels`, which maps each class name to 1 (present) or 0 (difficult)."""
    objects = (
        f"<object><name>{name}</name><difficult>{1 - label}</difficult></object>" for name, label in labels.items()
    )
    return f"<annotation>{''.join(objects)}</annotation>"


def _create_voc_labels(image_index):
    """Return the labels of the image at `image_index` of the VOC data set: 1 (present) or 0 (difficult) by class."""
    labels = {CLASSES[image_index % 3]: 1}
    if image_index % 4 == 0:
        labels[CLASSES[(image_index + 1) % 3]] = 0 if image_index % 8 == 0 else 1
    return labels


def write_voc_dataset(root):
    """Write a data set in VOC layout with 24 trainval and 12 test images to `root`, and return `root`.

    Every fourth image has a second class, which is marked difficult in every eighth image.
    """
    rng = np.random.default_rng(0)
    for subdirectory in ("JPEGImages", "Annotations", "ImageSets/Main"):
        (root / subdirectory).mkdir(parents=True)
    for split, image_indices in (("trainval", range(24)), ("test", range(24, 36))):
        labels_by_id = {f"{index:06}": _create_voc_labels(index) for index in image_indices}
        for image_id, labels in labels_by_id.items():
            create_striped_image(list(labels), rng).save(root / f"JPEGImages/{image_id}.jpg")
            (root / f"Annotations/{image_id}.xml").write_text(format_annotation_xml(labels))
        (root / f"ImageSets/Main/{split}.txt").write_text("".join(f"{image_id}\n" for image_id in labels_by_id))
        for class_name in CLASSES:
            lines = (f"{image_id} {labels.get(class_name, -1):2}\n" for image_id, labels in labels_by_id.items())
            (root / f"ImageSets/Main/{class_name}_{split}.txt").write_text("".join(lines))
    return root


def write_class_directories(root, images_per_class=8, class_names=CLASSES, seed=0):
    """Write `images_per_class` striped PNG images for each of `CLASSES` to a subdirectory of `root`, and return `root`.

    `class_names` are the names of the three subdirectories, and `seed` seeds the image noise.
    """
    rng = np.random.default_rng(seed)
    for directory_name, stripe_class in zip(class_names, CLASSES, strict=True):
        (root / directory_name).mkdir(parents=True)
        for index in range(images_per_class):
            create_striped_image([stripe_class], rng).save(root / directory_name / f"{index}.png")
    return root


def run_vocfv(*arguments, expect_failure=False):
    """Run the command line in this process with `arguments`, and return click's result.

    Asserts that the exit code is nonzero if `expect_failure` is true, and zero otherwise.
    """
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert bool(result.exit_code) == expect_failure, result.output
    return result


def build_tiny_arguments(data_directory, *settings, work_directory="out"):
    """Return the CLI arguments that run a small config on `data_directory` on the CPU, writing to `work_directory`.

    `settings` are further "key=value" overrides.
    """
    arguments = ["demo", "--data", str(data_directory), "--work", str(work_directory), "--device", "cpu"]
    for setting in (*TINY_SETTINGS, *settings):
        arguments += ["--set", setting]
    return arguments


def parse_executed_stages(result):
    """Return the names of the stages that wrote a file, parsed from the log in a command's `result`."""
    return re.findall(r"^(.+): wrote ", result.stderr, re.MULTILINE)


def read_results_json(work_directory="out"):
    """Parse the results.json in the directory `work_directory`."""
    return json.loads(Path(work_directory, "results.json").read_text())


def read_hdf5_array(path, name):
    """Read the dataset `name` from the HDF5 file at `path`."""
    with h5py.File(path) as file:
        return file[name][()]


@contextmanager
def copy_model_with_edited_config(output_path):
    """Yield the config of out/model.h5 as a dict. On exit, save the model with the edited config to `output_path`."""
    with store.open_stage_file(Path("out/model.h5")) as file:
        header = file.header
        arrays = {name: file.read(name) for name in file.describe_arrays()}
    config = json.loads(arrays["config"])
    yield config
    store.save_stage_file(Path(output_path), header, arrays | {"config": json.dumps(config)})


def run_vocfv_in_subprocess(setup_code, *arguments):
    """Run the Python source `setup_code` and then the command line with `arguments`, in a new interpreter."""
    code = f"{setup_code}\nfrom voc_fv.cli import main; main()"
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, timeout=120)


def run_predict_for_scores(image_path, model_path="out"):
    """Return the score of each class that `vocfv predict` prints for `image_path` with the model at `model_path`."""
    records = json.loads(run_vocfv("predict", model_path, image_path, "--json").stdout)
    return list(records[0]["scores"].values())
