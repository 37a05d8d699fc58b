"""Result files in the VOC devkit's format: one file per class, with an image id and a score on each line."""

import logging
import math
import re
from pathlib import Path

import numpy as np

from voc_fv.datasets.filesystem import normalize_unicode, read_text
from voc_fv.datasets.types import Split
from voc_fv.errors import DataError

log = logging.getLogger(__name__)

# The file name prefixes of the VOC challenge's two classification competitions.
PROVIDED_DATA_PREFIX = "comp1"  # trained on the training split alone
EXTERNAL_DATA_PREFIX = "comp2"  # trained on other data too


def escape_file_name(text: str) -> str:
    """Percent-encode "%" and the characters of `text` that are invalid in a file name on some platform."""
    return re.sub(r'[\x00-\x1f%/\\:*?"<>|]', lambda match: f"%{ord(match[0]):02X}", text)


def get_result_file_name(split_name: str, class_name: str, uses_external_data: bool = False) -> str:
    """Return the result file's name for `split_name` and `class_name`. `uses_external_data` selects its prefix."""
    prefix = EXTERNAL_DATA_PREFIX if uses_external_data else PROVIDED_DATA_PREFIX
    return escape_file_name(f"{prefix}_cls_{split_name}_{class_name}.txt")


def format_scores(ids: list[str], scores: np.ndarray) -> str:
    """Return the text of a result file for the image `ids` and their (N,) `scores`.

    Nine significant digits round-trip any float32, so the file preserves the ranking.
    """
    return "".join(f"{image_id} {score:.9g}\n" for image_id, score in zip(ids, scores.tolist(), strict=True))


def read_scores(directory: Path, split: Split, classes: list[str]) -> np.ndarray:
    """Read the (N, C) scores of the images of `split` for `classes` from the result files in `directory`.

    A score is NaN if its file omits the image. Raises `DataError` for a missing, empty or malformed file.
    """
    rows_by_id = {image_id: row for row, image_id in enumerate(split.ids)}
    image_count = len(rows_by_id)
    scores = np.full((image_count, len(classes)), np.nan)
    uses_external_data = _has_external_data_results(directory, split.name, classes)
    for column, class_name in enumerate(classes):
        path = directory / get_result_file_name(split.name, class_name, uses_external_data)
        if not path.is_file():
            raise DataError(f"{path}: the result file of class '{class_name}' is missing.")
        for line_number, raw_line in enumerate(normalize_unicode(read_text(path)).splitlines(), 1):
            line = raw_line.strip()
            if not line:
                continue
            try:
                image_id, score_text = line.rsplit(maxsplit=1)
                score = float(score_text)
            except ValueError:
                score = math.nan
            if math.isnan(score):
                raise DataError(f"{path}, line {line_number}: '{line}' is not an image id followed by a number.")
            if image_id not in rows_by_id:
                raise DataError(f"{path}, line {line_number}: the {split.name} split has no image '{image_id}'.")
            if not math.isnan(scores[rows_by_id[image_id], column]):
                raise DataError(f"{path}, line {line_number}: image '{image_id}' is scored twice.")
            scores[rows_by_id[image_id], column] = score
        missing_count = np.isnan(scores[:, column]).sum()
        if missing_count == image_count:
            raise DataError(f"{path}: the file has no scores.")
        if missing_count:
            log.warning("%s: %d of %d images have no score, and rank last.", path, missing_count, image_count)
    return scores


def _has_external_data_results(directory: Path, split_name: str, classes: list[str]) -> bool:
    """Return whether the result files in `directory` for `split_name` and `classes` are comp2 files.

    Raises `DataError` if there are both comp1 and comp2 files.
    """

    def has_result_files(uses_external_data: bool) -> bool:
        return any(
            (directory / get_result_file_name(split_name, name, uses_external_data)).is_file() for name in classes
        )

    has_external_results = has_result_files(uses_external_data=True)
    if has_external_results and has_result_files(uses_external_data=False):
        raise DataError(
            f"{directory}: contains both {PROVIDED_DATA_PREFIX} and {EXTERNAL_DATA_PREFIX} files for the {split_name} "
            "split. Use a separate directory for each competition."
        )
    return has_external_results
