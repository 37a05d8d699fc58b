"""Synthetic evaluation outputs, for testing the report without training a model."""

from pathlib import Path

import numpy as np
from PIL import Image

from voc_fv.classifiers.calibration import Calibration, Decisions
from voc_fv.datasets import Dataset, Split
from voc_fv.evaluation.evaluation_output import EvaluationOutput
from voc_fv.evaluation.metrics import compute_prediction_metrics, compute_score_metrics

# The entries of results.json other than metrics. Those that contain "<u>" test HTML escaping.
RUN_METADATA = {
    "config": "synthetic",
    "split": "test",
    "version": "9.8.7",
    "date": "2001-02-03",
    "device": "CPU",
    "warnings": ["<u>a warning"],
    "skipped": 0,
    "timings": {},
    "dimension": 8,
    "c": 1.0,
    "settings": {
        "seed": 0,
        "pca": None,
        "image": {"value_range": "auto"},
        "data": {"root": "<u>photos", "ignore": []},
    },
}


def create_synthetic_evaluation(
    classes, image_count=60, single_label=True, labeled=True, calibrated=True, image_paths=None
):
    """Return an evaluation output with noisy scores, so that every kind of error occurs.

    Training image 0 is mislabeled: it scores as class 0, but has the label of class 1.

    Parameters
    ----------
    classes : list of class names
    image_count : the number of images in each of the two splits
    single_label : whether each image has exactly one label
    labeled : whether the test split has labels
    calibrated : if false, there are no probabilities and no held-out training images
    image_paths : existing images to use for both splits. By default, images are written to the current directory.
    """
    rng = np.random.default_rng(0)
    class_count = len(classes)
    priors = np.full(class_count, 1 / class_count)
    calibration = Calibration(np.full(class_count, 3.0), np.zeros(class_count), priors, single_label)

    def create_split_and_decisions(split_name):
        rows = np.arange(image_count)
        labels = np.full((image_count, class_count), -1, np.int8)
        if not single_label:
            labels[rows, rng.integers(class_count, size=image_count)] = rng.integers(2, size=image_count)
        labels[rows, (rows + 1) % class_count] = 1
        scores = (labels > 0) + 0.5 * rng.standard_normal(labels.shape, np.float32) - np.float32(0.7)
        if split_name == "train":
            labels[0, 0] = -1
            scores[0, :2] = (4, -4)
        image_ids = [f"{split_name} <u>{row}&amp;.png" for row in rows]
        paths = image_paths
        if paths is None:
            paths = list(map(Path, image_ids))
            for path in paths:
                Image.new("RGB", (320, 240), tuple(rng.integers(256, size=3))).save(path, "JPEG")
        has_labels = labeled or split_name == "train"
        split = Split(split_name, image_ids, paths, labels if has_labels else None)
        return split, calibration.decide(scores, np.zeros(image_count, bool))

    train_split, held_out_decisions = create_split_and_decisions("train")
    test_split, decisions = create_split_and_decisions("test")
    if not calibrated:
        decisions = Decisions(decisions.scores, decisions.scores > 0, None, decisions.unfamiliar)
        train_split = train_split.select_rows([])
        held_out_decisions = Decisions(decisions.scores[:0], decisions.labels[:0], None, decisions.unfamiliar[:0])
    return EvaluationOutput(
        results={
            **compute_score_metrics(classes, test_split.labels, decisions.scores, "voc07"),
            **compute_prediction_metrics(classes, test_split.labels, decisions.labels),
            **RUN_METADATA,
        },
        dataset=Dataset(Path("<u>photos"), "synthetic", "voc07", classes, train_split, test_split),
        test_decisions=decisions,
        held_out_split=train_split,
        held_out_decisions=held_out_decisions,
        single_label=single_label and calibrated,
        log_likelihood=np.arange(3.0),
        compute_evidence=None,
    )
