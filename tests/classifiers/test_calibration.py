"""Calibrated probabilities and thresholds against scikit-learn, and the held-out scores that they are fitted to."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.svm import SVC

from voc_fv.backend import create_cpu_device
from voc_fv.classifiers.calibration import FINAL_SCORE_SCALE, calibrate
from voc_fv.classifiers.folds import assign_folds
from voc_fv.classifiers.image_vectors import ChannelColumns, ImageVectors
from voc_fv.classifiers.training import Svm, fit_classifiers
from voc_fv.encoders.normalize import Normalize, Normalizer, VectorShape


def generate_scores(rng, row_count, priors=(0.02, 0.1, 0.4)):
    """Return multi-label (scores, labels) for classes with `priors`. Nearly all are negative, as a rare class's are."""
    labels = np.where(rng.random((row_count, len(priors))) < priors, 1, -1)
    return rng.normal(-1 + 0.4 * (labels > 0), 0.2), labels


def calibrate_and_decide(held_out, labels, scores):
    """Calibrate on the scores `held_out` and their `labels`, and return the decisions for the new `scores`."""
    calibration, thresholds = calibrate(held_out, labels, -np.ones(labels.shape[1]), np.arange(len(labels)) % 5)
    return calibration.decide(scores - thresholds, np.zeros(len(scores), bool))


def test_with_many_positives_sigmoid_matches_logistic_regression_and_threshold_maximizes_f1(rng):
    held_out, labels = generate_scores(rng, 20_000)
    scores, test_labels = generate_scores(rng, 20_000)
    final_scores = -1 + FINAL_SCORE_SCALE * (scores + 1)  # as the final classifiers would give
    decisions = calibrate_and_decide(held_out, labels, final_scores)
    for column in range(3):
        reference = LogisticRegression(alpha=1e-6).fit(held_out[:, [column]], labels[:, column])
        expected = reference.predict_proba(scores[:, [column]])[:, 1]
        np.testing.assert_allclose(decisions.probabilities[:, column], expected, atol=0.02)
        is_positive = test_labels[:, column] > 0
        best_f1 = max(f1_score(is_positive, scores[:, column] > threshold) for threshold in np.linspace(-1, -0.4, 13))
        assert f1_score(is_positive, decisions.labels[:, column]) > best_f1 - 0.01
    assert ((decisions.scores > 0) == decisions.labels).all()


def test_threshold_from_three_positives_gives_near_optimal_f1(rng):
    f1_scores = []
    for _ in range(20):
        held_out, labels = generate_scores(rng, 150)
        labels[:, 0] = np.where(np.arange(150) < 3, 1, -1)
        held_out[:, 0] = rng.normal(-1 + 0.4 * (labels[:, 0] > 0), 0.2)
        scores, test_labels = generate_scores(rng, 3000)
        f1_scores.append(f1_score(test_labels[:, 0] > 0, calibrate_and_decide(held_out, labels, scores).labels[:, 0]))
    # The optimal threshold gives an F1 of 0.36.
    assert np.mean(f1_scores) > 0.28
    assert min(f1_scores) > 0.1


def test_single_label_data_gets_top_class_and_bayes_posteriors(rng):
    def generate_single_label_scores():
        is_true_class = rng.integers(4, size=4000)[:, None] == np.arange(4)
        return rng.normal(is_true_class - 1.0, 0.5), np.where(is_true_class, 1, -1)

    held_out, labels = generate_single_label_scores()
    scores, _ = generate_single_label_scores()
    decisions = calibrate_and_decide(held_out, labels, scores)
    likelihoods = np.exp(scores / 0.5**2)
    np.testing.assert_allclose(decisions.probabilities, likelihoods / likelihoods.sum(axis=1, keepdims=True), atol=0.03)
    has_label = decisions.labels.any(axis=1)
    assert has_label.mean() > 0.98
    assert decisions.labels.sum() == has_label.sum()
    assert (decisions.labels.argmax(axis=1) == decisions.scores.argmax(axis=1))[has_label].all()
    assert not calibrate_and_decide(held_out, labels, -np.ones((1, 4))).labels.any()


def test_single_label_probabilities_match_class_balanced_logistic_regression(rng):
    true_classes = (rng.random(20_000) < 0.1).astype(int)
    margins = rng.normal(-1 + 0.5 * true_classes, 0.2)
    held_out = np.column_stack([-margins, margins])
    labels = np.where(true_classes[:, None] == np.arange(2), 1, -1)
    reference = LogisticRegression(alpha=1e-6, class_weight="balanced").fit(margins[:, None], true_classes)
    decisions = calibrate_and_decide(held_out, labels, held_out)
    np.testing.assert_allclose(decisions.probabilities, reference.predict_proba(margins[:, None]), atol=0.005)
    assert decisions.labels[true_classes == 1, 1].mean() > 0.85


def test_classes_of_equal_size_have_equal_counts_in_every_fold(rng):
    true_classes = np.repeat(np.arange(3), 6)
    folds = assign_folds(np.where(true_classes[:, None] == np.arange(3), 1, -1), np.arange(18), rng, 5)
    counts = [np.bincount(folds[true_classes == column]).tolist() for column in range(3)]
    assert counts[0] == counts[1] == counts[2]
    assert sorted(counts[0]) == [1, 1, 1, 1, 2]


@pytest.mark.parametrize("svm", [Svm(c=5.0), Svm(c=5.0, solver="streaming"), Svm(c=5.0, loss="logistic")], ids=str)
def test_held_out_scores_match_classifiers_trained_without_the_fold(svm, rng):
    raw = rng.normal(size=(300, 10)).astype(np.float32)
    unit_vectors = raw / np.linalg.norm(raw, axis=1, keepdims=True)
    labels = np.where(rng.normal(raw[:, :2]) > 0, 1, -1)
    vectors = ImageVectors(
        [ChannelColumns(raw, Normalizer(Normalize(alpha=1), VectorShape(1, 10), 1, create_cpu_device()))],
        create_cpu_device(),
    )
    folds = assign_folds(labels, np.arange(300), np.random.default_rng(0), 5)
    actual = fit_classifiers(vectors, labels, np.arange(300), svm, 0).held_out_scores[folds == 1, 0]
    reference = LogisticRegression(alpha=1 / 5) if svm.loss == "logistic" else SVC(C=5, kernel="linear")
    expected = reference.fit(unit_vectors[folds != 1], labels[folds != 1, 0]).decision_function(
        unit_vectors[folds == 1]
    )
    assert np.abs(actual - expected).mean() < (0.2 if svm.solver == "streaming" else 0.005)
