"""Reading of the results that a run has written to its work directory."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from voc_fv import store
from voc_fv.errors import StageError

REQUIRED_KEYS = {
    "map",
    "ap",
    "metric",
    "split",
    "images",
    "training_images",
    "vocabulary_size",
    "dimension",
    "settings",
}


def read_results(work_directory: Path) -> dict[str, Any]:
    """Parse results.json in `work_directory`. Raises `StageError` unless it is an object with all `REQUIRED_KEYS`."""
    path = work_directory / "results.json"
    try:
        results = json.loads(path.read_bytes())
    except ValueError:
        results = None
    if not isinstance(results, dict) or not results.keys() >= REQUIRED_KEYS:
        raise StageError(f"{path}: damaged (invalid JSON or missing keys). `vocfv run` regenerates it.")
    return results


def read_group_indices(work_directory: Path, image_ids: list[str]) -> np.ndarray:
    """Return the (N,) group indices of `image_ids` from scores.h5 in `work_directory`, renumbered from 0.

    If that file is unreadable or lacks one of the images, each image is its own group.
    """
    with suppress(StageError, KeyError), store.open_stage_file(work_directory / "scores.h5") as file:
        group_by_id = dict(zip(file.read("ids"), file.read("groups"), strict=True))
        return np.unique([group_by_id[image_id] for image_id in image_ids], return_inverse=True)[1]
    return np.arange(len(image_ids))
