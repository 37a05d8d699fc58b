"""Measures the tables of docs/decisions.md on 15 Scenes: small training sets, rare classes and unfamiliar images.

Training images are drawn from `train`, and new images from `test`. Run it with `tests` on PYTHONPATH.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from helpers.unfamiliar_images import GENERATORS
from PIL import Image

import voc_fv

NEW_IMAGE_COUNT = 120  # for each draw
IMAGE_SIDES = (48, 96, 128, 256, 400)
SMALL_SETS = [[size] * class_count for class_count in (2, 6) for size in (3, 5, 10, 30)]
IMBALANCED_SETS = [[100, 10], [50, 5]]


def read_image(path, side):
    """Return the image at `path`, resized to `side` x `side` pixels unless `side` is None."""
    with Image.open(path) as image:
        return image.resize((side, side)) if side else image.copy()


def measure_draw(scenes, class_sizes, side, rng):
    """Train `quick` on random classes with these `class_sizes`, and return its figures on new images."""
    names = rng.choice(sorted(path.name for path in (scenes / "train").iterdir()), len(class_sizes), replace=False)
    new_images, true_names = [], []
    with tempfile.TemporaryDirectory() as temporary:
        data_directory, work_directory = Path(temporary, "data"), Path(temporary, "work")
        for name, size in zip(names, class_sizes, strict=True):
            (data_directory / name).mkdir(parents=True)
            for path in rng.permutation(sorted((scenes / "train" / name).iterdir()))[:size]:
                if side:
                    read_image(path, side).save(data_directory / name / f"{path.stem}.png")
                else:
                    shutil.copy(path, data_directory / name)
            for path in rng.permutation(sorted((scenes / "test" / name).iterdir()))[: NEW_IMAGE_COUNT // len(names)]:
                new_images.append(read_image(path, side))
                true_names.append(name)
        options = ["--data", data_directory, "--work", work_directory, "--set", "data.cross_validate=true"]
        subprocess.run([sys.executable, "-m", "voc_fv", "run", "quick", *options], check=True, capture_output=True)
        results = json.loads((work_directory / "results.json").read_text())
        model = voc_fv.load_model(work_directory)
    decisions = model.classify(model.iter_embeddings(new_images))
    true_columns = np.array([model.classes.index(name) for name in true_names])
    accuracy = np.mean(decisions.scores.argmax(axis=1) == true_columns)
    low, high = results["accuracy_interval"]
    rare_column = model.classes.index(names[-1])
    unfamiliar_images = [image for create in GENERATORS.values() for image in create(side or 256, rng)]
    return {
        "cross-validation": results["accuracy"],
        "new images": accuracy,
        "interval contains it": low <= accuracy <= high,
        "mean top probability": decisions.probabilities.max(axis=1).mean(),
        "within .15": abs(decisions.probabilities.max(axis=1).mean() - accuracy) <= 0.15,
        "recall of the last class": decisions.labels[true_columns == rare_column, rare_column].mean(),
        "known, no label": np.mean(~decisions.labels.any(axis=1)),
        "unfamiliar, no label": np.mean([not labels for labels in model.predict(unfamiliar_images)]),
    }


def print_draws(scenes, draw_count, side, seed):
    for index, class_sizes in enumerate(SMALL_SETS + IMBALANCED_SETS):
        rng = np.random.default_rng([seed, index])
        draws = [measure_draw(scenes, class_sizes, side, rng) for _ in range(draw_count)]
        if index == 0:
            print("| class sizes |", " | ".join(draws[0]), "|")
        means = [f"{np.mean([draw[key] for draw in draws]):.3f}" for key in draws[0]]
        print(f"| {class_sizes} |", " | ".join(means), "|", flush=True)


def print_rejection_rates(scenes, model_path, seed):
    """Print the fraction of images that the model at `model_path` gives no label, for each kind and size."""
    model, rng = voc_fv.load_model(model_path), np.random.default_rng(seed)
    paths = rng.permutation([path for name in model.classes for path in sorted((scenes / "test" / name).iterdir())])
    print("| side | known classes |", " | ".join(GENERATORS), "|")
    for side in IMAGE_SIDES:
        image_sets = [[read_image(path, side) for path in paths[:500]]]
        image_sets += [[image for _ in range(5) for image in create(side, rng)] for create in GENERATORS.values()]
        rates = [f"{np.mean([not labels for labels in model.predict(images)]):.1%}" for images in image_sets]
        print(f"| {side} |", " | ".join(rates), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", type=Path, help="the directory of 15 Scenes")
    parser.add_argument("--draws", type=int, default=8, help="random draws for each row")
    parser.add_argument("--side", type=int, help="resize the images to this many pixels [default: their own size]")
    parser.add_argument("--model", type=Path, help="measure this model's rejection rates instead")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.model:
        print_rejection_rates(arguments.scenes, arguments.model, arguments.seed)
    else:
        print_draws(arguments.scenes, arguments.draws, arguments.side, arguments.seed)


if __name__ == "__main__":
    main()
