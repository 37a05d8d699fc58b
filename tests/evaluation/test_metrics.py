"""Average precision and accuracy, against the Pascal VOC devkit and scikit-learn."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics

from voc_fv.classifiers.ranking import compute_class_ap
from voc_fv.evaluation.metrics import average_precision, compute_score_metrics

# The expected values were computed by the official devkit, under Octave.
DEVKIT_CASES = json.loads(Path(__file__).with_name("average-precision.json").read_text())


@pytest.mark.parametrize("metric", ["voc07", "area"])
@pytest.mark.parametrize("case", DEVKIT_CASES, ids=lambda case: case["name"])
def test_average_precision_matches_the_devkit(case, metric):
    assert average_precision(case["labels"], case["scores"], metric) == pytest.approx(case[f"ap_{metric}"], abs=1e-9)


def test_recall_of_exactly_three_tenths_reaches_that_recall_level():
    labels = [1] * 3 + [-1] * 10 + [1] * 7
    assert average_precision(labels, -np.arange(20)) == pytest.approx((4 * 1 + 7 * 0.5) / 11)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from([1, 0, -1]), st.integers(-3, 3)), min_size=1))
def test_ap_is_invariant_to_difficult_images_and_monotonic_score_transforms(label_score_pairs):
    labels, scores = np.array(label_score_pairs).T
    for ties_keep_order in (True, False):
        expected = compute_class_ap(labels[labels != 0], np.exp(scores[labels != 0]), "voc07", ties_keep_order)
        assert compute_class_ap(labels, scores, "voc07", ties_keep_order) == expected


def test_class_without_positives_is_excluded_from_map():
    results = compute_score_metrics(["a", "b"], np.array([[1, -1], [-1, 0]]), np.array([[1.0, 0], [0, 1]]), "voc07")
    assert results["ap"] == {"a": 1, "b": None}
    assert results["map"] == 1
    assert "accuracy" not in results


def test_single_label_accuracy_and_confusion_matrix_match_sklearn(rng):
    true_classes = rng.choice(3, 50, p=[0.6, 0.3, 0.1])
    scores = rng.normal(size=(50, 3))
    top_classes = scores.argmax(axis=1)
    results = compute_score_metrics("abc", 2 * np.eye(3)[true_classes] - 1, scores, "area")
    assert results["accuracy"] == pytest.approx(metrics.accuracy_score(true_classes, top_classes))
    assert results["mean_class_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(true_classes, top_classes))
    assert results["confusion"] == metrics.confusion_matrix(true_classes, top_classes).tolist()


def test_ap_is_independent_of_the_order_of_tied_scores_by_default(rng):
    labels = np.array([1] * 2 + [-1] * 18)
    for metric in ("voc07", "area"):
        assert compute_class_ap(labels, np.zeros(20), metric) == pytest.approx(0.1)
        scores = rng.integers(3, size=20)
        permutation = rng.permutation(20)
        assert compute_class_ap(labels, scores, metric) == compute_class_ap(
            labels[permutation], scores[permutation], metric
        )


@pytest.mark.parametrize(
    ("labels", "metric", "message"),
    [
        ([0, 1, 0], "voc07", "np.where.labels, 1, -1"),
        ([False, True, False], "voc07", "np.where.labels, 1, -1"),
        ([1, 2, 3], "voc07", "labels must be .* got values such as 1, 2, 3"),
        ([1, -1], "voc07", "shapes"),
        ([1, -1, 1], "Area", "got 'Area'"),
    ],
)
def test_average_precision_rejects_invalid_arguments(labels, metric, message):
    with pytest.raises(ValueError, match=message):
        average_precision(labels, [3, 2, 1], metric)
