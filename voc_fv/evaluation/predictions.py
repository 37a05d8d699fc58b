"""The output formats of `vocfv predict`: a text table, CSV and JSON.

Each formatter takes the N image names, the C class names, and the model's decisions for those images.
"""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from voc_fv.classifiers.calibration import Decisions
from voc_fv.evaluation.formatting import format_aligned_table, format_csv_rows

RUNNER_UP_COUNT = 2
UNFAMILIAR_LABEL = "(none: unlike the training images)"
SPREADSHEET_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def format_table(image_names: list[str], classes: list[str], decisions: Decisions) -> str:
    """Format `decisions` as a text table with the predicted labels and the runner-up classes of each image.

    Each class is shown with its probability, or with its score if the model is not calibrated.
    """
    scores, labels, probabilities, unfamiliar = decisions
    confidences = scores if probabilities is None else probabilities
    format_spec = "+.2f" if probabilities is None else ".2f"

    def format_classes(row: int, class_indices: np.ndarray) -> str:
        return ", ".join(f"{classes[index]} {confidences[row, index]:{format_spec}}" for index in class_indices)

    rows = [("image", "labels", "next likeliest")]
    for row, (image_name, is_predicted, is_unfamiliar) in enumerate(zip(image_names, labels, unfamiliar, strict=True)):
        if is_unfamiliar:
            rows.append((image_name, UNFAMILIAR_LABEL, ""))
            continue
        ranked_classes = np.argsort(-confidences[row], kind="stable")
        predicted_classes = ranked_classes[is_predicted[ranked_classes]]
        runners_up = ranked_classes[~is_predicted[ranked_classes]][:RUNNER_UP_COUNT]
        rows.append((image_name, format_classes(row, predicted_classes) or "(none)", format_classes(row, runners_up)))
    return format_aligned_table(rows, left_column_count=3)


def format_json(image_names: list[str], classes: list[str], decisions: Decisions) -> str:
    """Format `decisions` as a JSON array with one object per image."""
    return json.dumps(list(_iter_records(image_names, classes, decisions)), indent=2)


def format_csv(image_names: list[str], classes: list[str], decisions: Decisions) -> str:
    """Format `decisions` as CSV, with a header and one row per image."""
    leading_headings = ["image", "top_class"]
    probability_headings = [] if decisions.probabilities is None else [f"p({name})" for name in classes]
    trailing_headings = ["labels", *probability_headings, "unfamiliar"]
    score_headings = _create_score_headings(classes, {*leading_headings, *trailing_headings})
    rows = [
        [
            _escape_formula(record["image"]),
            _escape_formula(record["top_class"]),
            *record["scores"].values(),
            _escape_formula(";".join(record["labels"])),
            *(record["probabilities"] or {}).values(),
            str(record["unfamiliar"]).lower(),
        ]
        for record in _iter_records(image_names, classes, decisions)
    ]
    return format_csv_rows([[*leading_headings, *score_headings, *trailing_headings], *rows])


def _create_score_headings(classes: list[str], other_headings: set[str]) -> list[str]:
    """Return a unique heading for each class: its name, or `score(name)` if that is already a heading."""
    used_headings = set(other_headings)
    headings = []
    for name in classes:
        heading = _escape_formula(name)
        while heading in used_headings:
            heading = f"score({heading})"
        used_headings.add(heading)
        headings.append(heading)
    return headings


def _iter_records(image_names: list[str], classes: list[str], decisions: Decisions) -> Iterator[dict[str, Any]]:
    """Yield a JSON-serializable record of the `decisions` for each of `image_names`."""
    scores, labels, probabilities, unfamiliar = decisions
    for row, image_name in enumerate(image_names):
        yield {
            "image": image_name,
            "labels": [classes[column] for column in np.flatnonzero(labels[row])],
            "top_class": classes[scores[row].argmax()],
            "probabilities": None if probabilities is None else _round_by_class(classes, probabilities[row], digits=9),
            "scores": _round_by_class(classes, scores[row], digits=6),
            "unfamiliar": bool(unfamiliar[row]),
        }


def _escape_formula(cell: str) -> str:
    """Prefix `cell` with an apostrophe if a spreadsheet would otherwise evaluate it as a formula."""
    return f"'{cell}" if cell.startswith(SPREADSHEET_FORMULA_PREFIXES) else cell


def _round_by_class(classes: list[str], values: np.ndarray, digits: int) -> dict[str, float]:
    """Return the (C,) `values`, rounded to `digits` decimals, by class name."""
    return {name: round(value, digits) for name, value in zip(classes, values.tolist(), strict=True)}
