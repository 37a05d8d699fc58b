"""The output of evaluating a model on a data set, from which the result files and the report are written."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from voc_fv.classifiers.calibration import Decisions
from voc_fv.datasets import Dataset, Split

# (image path, class indices, (height, width)) -> one evidence map of that shape per class
EvidenceFunction = Callable[[Path, list[int], tuple[int, int]], list[np.ndarray]]


@dataclass(frozen=True)
class EvaluationOutput:
    """A model's predictions and metrics on a data set."""

    results: dict[str, Any]  # the contents of results.json
    dataset: Dataset
    test_decisions: Decisions  # for the images of the test split of `dataset`
    held_out_split: Split  # the training images that have held-out scores; may be empty
    held_out_decisions: Decisions  # for the images of `held_out_split`, from classifiers that were not trained on them
    single_label: bool  # whether the model predicts at most one label per image
    log_likelihood: np.ndarray  # of the first channel's vocabulary, at each iteration
    compute_evidence: EvidenceFunction | None  # None if the model does not support evidence maps
