"""Bootstrap draws and confidence intervals, against reference implementations and known distributions."""

from fractions import Fraction

import numpy as np
import pytest
from scipy import optimize, stats
from sklearn import metrics

from voc_fv.evaluation import bootstrap
from voc_fv.evaluation.formatting import format_interval
from voc_fv.evaluation.intervals import compute_confidence_interval
from voc_fv.evaluation.scored_split import ScoredSplit


def create_scored_split(labels, scores, groups=None, metric="voc07", ties_keep_order=False, predicted_labels=None):
    """Return a split with the classes "c0", "c1", … By default, each image is its own group."""
    if groups is None:
        groups = np.arange(len(labels))
    classes = [f"c{index}" for index in range(labels.shape[1])]
    return ScoredSplit(classes, labels, scores, groups, metric, ties_keep_order, predicted_labels=predicted_labels)


def create_one_hot_labels(class_indices, class_count):
    """Return (N, class_count) labels that are 1 at the (N,) `class_indices`, and −1 elsewhere."""
    return 2 * np.eye(class_count, dtype=int)[class_indices] - 1


def draw_bootstrap_weights(group_count):
    """Return the (DRAW_COUNT, group_count) weights that the bootstrap draws."""
    rng = np.random.default_rng(0)
    return rng.standard_exponential((group_count, bootstrap.DRAW_COUNT), np.float32).T.astype(float)


def compute_reference_ap(labels, scores, weights, metric, ties_keep_order):
    """Compute the weighted AP of (N,) arrays from its definition, with a precision and a recall at every threshold."""
    sort_keys = np.nan_to_num(scores, nan=-99)
    if ties_keep_order:
        sort_keys -= np.arange(len(scores)) * 1e-9
    points = []
    for threshold in np.unique(sort_keys[labels != 0])[::-1]:
        true_positives = weights[(sort_keys >= threshold) & (labels == 1)].sum()
        false_positives = weights[(sort_keys >= threshold) & (labels == -1)].sum()
        recall = Fraction(true_positives) / Fraction(weights[labels == 1].sum())
        points.append((recall, true_positives / (true_positives + false_positives)))
    levels = [Fraction(k, 10) for k in range(11)] if metric == "voc07" else [recall for recall, _ in points]
    envelope = [max(precision for recall, precision in points if recall >= level) for level in levels]
    if metric == "voc07":
        return np.mean(envelope)
    return np.diff(np.array(levels, float), prepend=0) @ envelope


@pytest.mark.parametrize("ties_keep_order", [False, True])
@pytest.mark.parametrize("metric", ["voc07", "area"])
def test_ap_draws_match_the_weighted_reference_ap(rng, metric, ties_keep_order):
    labels = rng.choice([1, 0, -1], (60, 2), p=[0.3, 0.1, 0.6])
    groups = np.arange(60) % 45
    scores = np.where(rng.random((60, 2)) < 0.1, np.nan, (2 * rng.normal(labels > 0)).round())
    split = create_scored_split(labels, scores, groups, metric, ties_keep_order)
    distribution = split.bootstrap_metrics()["map"]
    np.testing.assert_allclose(distribution.observed, list(split.compute_metrics()["ap"].values()), atol=1e-12)
    for draws, weights in zip(distribution.draws.T[:6], draw_bootstrap_weights(45), strict=False):
        expected = [
            compute_reference_ap(labels[:, column], scores[:, column], weights[groups], metric, ties_keep_order)
            for column in range(2)
        ]
        np.testing.assert_allclose(draws, expected, atol=1e-5)


def test_accuracy_and_f1_draws_match_weighted_sklearn_metrics(rng):
    true_classes = rng.integers(3, size=40)
    scores = rng.normal(size=(40, 3))
    predicted_labels = scores > 0
    top_classes = scores.argmax(axis=1)
    draw_index = 7
    weights = draw_bootstrap_weights(40)[draw_index]
    split = create_scored_split(create_one_hot_labels(true_classes, 3), scores, predicted_labels=predicted_labels)
    distributions = split.bootstrap_metrics()
    expected = {
        "accuracy": metrics.accuracy_score(true_classes, top_classes, sample_weight=weights),
        "mean_class_accuracy": metrics.balanced_accuracy_score(true_classes, top_classes, sample_weight=weights),
        "f1": metrics.f1_score(np.eye(3)[true_classes], predicted_labels, average="macro", sample_weight=weights),
    }
    actual = {key: distributions[key].draws[:, draw_index].mean() for key in expected}
    assert actual == pytest.approx(expected, abs=1e-5)


def test_unweighted_low_ranked_negatives_have_negligible_effect_on_the_interval(rng, monkeypatch):
    labels = np.where(rng.random((4000, 3)) < 0.01, 1, -1)
    split = create_scored_split(labels, rng.normal(1.5 * (labels > 0)))
    approximate_interval = split.compute_results()["map_interval"]
    monkeypatch.setattr(bootstrap, "MIN_WEIGHTED_DEPTH", 10**6)
    assert approximate_interval == pytest.approx(split.compute_results()["map_interval"], abs=2e-4)


@pytest.mark.parametrize(("correct_count", "image_count"), [(30, 30), (27, 30), (0, 12), (150, 200)])
def test_accuracy_interval_matches_the_mid_p_binomial_interval(correct_count, image_count):
    def find_endpoint(tail_probability):
        def compute_residual(accuracy):
            binomial_arguments = (correct_count, image_count, accuracy)
            return stats.binom.sf(*binomial_arguments) + stats.binom.pmf(*binomial_arguments) / 2 - tail_probability

        if compute_residual(0) * compute_residual(1) < 0:
            return optimize.brentq(compute_residual, 0, 1)
        return correct_count / image_count

    true_classes = np.arange(image_count) % 2
    top_classes = np.where(np.arange(image_count) < correct_count, true_classes, 1 - true_classes)
    split = create_scored_split(create_one_hot_labels(true_classes, 2), np.eye(2)[top_classes])
    expected = [find_endpoint(0.025), find_endpoint(0.975)]
    assert split.compute_results()["accuracy_interval"] == pytest.approx(expected, abs=0.015)


def test_confidence_interval_is_wide_for_30_correct_predictions():
    labels = create_one_hot_labels(np.arange(30) % 3, 3)
    results = create_scored_split(labels, labels * 1.0, predicted_labels=labels > 0).compute_results()
    for key in ("map", "accuracy", "mean_class_accuracy", "f1"):
        low, high = results[f"{key}_interval"]
        assert results[key] == 1
        assert high == 1
        assert 0.85 < low < 0.93
    assert all(low < 0.8 for low, _ in results["ap_interval"].values())


def test_duplicate_images_do_not_narrow_the_intervals(rng):
    labels = create_one_hot_labels(rng.integers(3, size=40), 3)
    scores = rng.normal(labels > 0)
    groups = np.arange(40).repeat(5)
    expected = create_scored_split(labels, scores).compute_results()
    actual = create_scored_split(labels[groups], scores[groups], groups).compute_results()
    for key in ("map_interval", "accuracy_interval", "mean_class_accuracy_interval"):
        assert actual[key] == pytest.approx(expected[key], abs=1e-5)


def test_interval_of_an_undefined_metric_is_none():
    results = create_scored_split(np.array([[1, -1], [-1, 0]]), np.eye(2)).compute_results()
    assert results["ap_interval"]["c1"] is None
    assert results["map_interval"][0] < 0.2
    assert create_scored_split(np.array([[1]]), np.eye(1)).compute_results()["map_interval"] is None  # no negative
    for labels in (None, -np.ones((2, 2))):
        results = ScoredSplit(
            ["a", "b"], labels, np.eye(2), np.arange(2), "area", predicted_labels=np.eye(2) > 0
        ).compute_results()
        assert results["map_interval"] is None
        assert results["f1_interval"] is None


def test_interval_coverage_of_the_population_ap_is_near_95_percent(rng):
    """The scores are normally distributed, so the population AP is an integral. Each class has about 15 positives."""
    prevalence = 0.15
    positive_mean = 1.5
    recalls = (np.arange(10_000) + 0.5) / 10_000
    false_positive_rates = stats.norm.sf(positive_mean + stats.norm.isf(recalls))
    population_ap = np.mean(prevalence * recalls / (prevalence * recalls + (1 - prevalence) * false_positive_rates))
    is_covered = []
    for _ in range(150):
        labels = np.where(rng.random((100, 4)) < prevalence, 1, -1)
        split = create_scored_split(labels, rng.normal(positive_mean * (labels > 0)), metric="area")
        low, high = compute_confidence_interval(split.bootstrap_metrics()["map"])
        is_covered.append(low <= population_ap <= high)
    assert 0.91 < np.mean(is_covered) < 0.995


def test_formatted_interval_is_rounded_outward():
    assert format_interval([0.9996, 1]) == "[0.999, 1.000]"
    assert format_interval([0.57, 0.58]) == "[0.570, 0.580]"
    assert format_interval(None) == "-"
    assert format_interval([-0.0001, 0.0201], "+") == "[-0.001, +0.021]"
