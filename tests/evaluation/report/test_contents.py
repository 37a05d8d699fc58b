"""The counts, galleries and sections of the report, against scikit-learn and direct computations."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers.evaluation_outputs import create_synthetic_evaluation
from PIL import ExifTags, Image
from sklearn.calibration import calibration_curve
from sklearn.metrics import confusion_matrix

from voc_fv.evaluation.report import charts, galleries
from voc_fv.evaluation.report.confusion_masks import ConfusionMasks
from voc_fv.evaluation.report.page import render_report
from voc_fv.images import ImageSize, load_image, load_preview

CLASSES = ["ant", "bee", "cat", "dog"]


def create_evaluation_and_masks(single_label=True):
    """Return a synthetic evaluation of 60 images in `CLASSES`, and the confusion masks of its test split."""
    evaluation = create_synthetic_evaluation(CLASSES, single_label=single_label)
    return evaluation, ConfusionMasks(evaluation.dataset.test, evaluation.test_decisions)


def test_confusion_matrix_galleries_f1_and_accuracy_are_consistent():
    evaluation, masks = create_evaluation_and_masks()
    true_classes = masks.true_labels.argmax(axis=1)
    no_prediction_index = len(CLASSES)
    has_prediction = masks.predicted_labels.any(axis=1)
    predicted_classes = np.where(has_prediction, masks.predicted_labels.argmax(axis=1), no_prediction_index)
    expected_matrix = confusion_matrix(true_classes, predicted_classes)[: len(CLASSES)]
    np.testing.assert_array_equal(masks.compute_confusion_matrix(), expected_matrix)

    no_prediction_count = expected_matrix[:, no_prediction_index].sum()
    assert no_prediction_count > 0
    assert galleries.build_no_prediction_gallery(masks).candidate_count == no_prediction_count
    assert evaluation.results["unlabelled"] == no_prediction_count
    assert (expected_matrix.trace() + masks.count_correct_without_prediction()) / 60 == evaluation.results["accuracy"]

    for class_index, class_galleries in galleries.build_class_galleries(masks, range(len(CLASSES))).items():
        true_positives, false_positives, false_negatives = class_galleries
        is_positive = true_classes == class_index
        is_predicted = predicted_classes == class_index
        assert true_positives.candidate_count == expected_matrix[class_index, class_index]
        assert all(is_positive[row] and is_predicted[row] for row, _ in true_positives.entries)
        assert false_negatives.entries
        assert all(is_positive[row] and not is_predicted[row] for row, _ in false_negatives.entries)
        assert all(not is_positive[row] and is_predicted[row] for row, _ in false_positives.entries)
        min_confidence = masks.confidences[is_positive & ~is_predicted, class_index].min()
        assert masks.confidences[false_negatives.entries[0]] == min_confidence
        error_count = false_positives.candidate_count + false_negatives.candidate_count
        f1 = 2 * true_positives.candidate_count / (2 * true_positives.candidate_count + error_count)
        assert f1 == pytest.approx(evaluation.results["by_class"][CLASSES[class_index]]["f1"])


@pytest.mark.parametrize("single_label", [True, False])
def test_confused_pairs_count_images_with_a_false_negative_and_a_false_positive(single_label):
    _, masks = create_evaluation_and_masks(single_label)
    expected = Counter()
    for true_labels, is_predicted in zip(masks.true_labels, masks.predicted_labels, strict=True):
        for true_class, predicted_class in np.ndindex(4, 4):
            is_false_negative = true_labels[true_class] == 1 and not is_predicted[true_class]
            is_false_positive = true_labels[predicted_class] == -1 and is_predicted[predicted_class]
            if is_false_negative and is_false_positive:
                expected[true_class, predicted_class] += 1
    pairs = masks.find_confused_pairs(100)
    assert expected
    assert {(pair.true_class, pair.predicted_class): pair.image_count for pair in pairs} == expected
    assert masks.find_confused_pairs(1)[0].image_count == max(expected.values())
    assert all(galleries.build_pair_gallery(masks, pair).candidate_count == pair.image_count for pair in pairs)


@pytest.mark.parametrize("single_label", [True, False])
def test_mislabeled_training_image_is_first_in_the_label_error_galleries(single_label):
    evaluation = create_synthetic_evaluation(CLASSES, single_label=single_label)
    held_out_masks = ConfusionMasks(evaluation.held_out_split, evaluation.held_out_decisions)
    error_galleries = galleries.build_label_error_galleries(held_out_masks, single_label)
    expected = [(0, 1)] if single_label else [(0, 0), (0, 1)]
    assert [gallery.entries[0] for gallery in error_galleries] == expected


@pytest.mark.parametrize("single_label", [True, False])
def test_reliability_bins_match_sklearn_calibration_curve(single_label, monkeypatch):
    monkeypatch.setattr(charts, "MAX_VALUES_PER_BLOCK", 28)
    _, masks = create_evaluation_and_masks(single_label)
    selection = (np.arange(60), masks.confidences.argmax(axis=1)) if single_label else masks.true_labels != 0
    positive_fractions, mean_probabilities = calibration_curve(
        masks.true_labels[selection] > 0, masks.confidences[selection], n_bins=10, strategy="uniform"
    )
    points = [reliability_bin.point for reliability_bin in charts.compute_reliability_bins(masks, single_label)]
    np.testing.assert_allclose(points, np.column_stack([mean_probabilities, positive_fractions]), rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "expected_sections"),
    [
        ({}, "weakest pairs matrix no-label suspects reliability"),
        ({"single_label": False}, "weakest pairs no-label suspects reliability"),
        ({"labeled": False}, "no-label suspects"),
        ({"calibrated": False}, "weakest pairs matrix no-label"),
    ],
)
def test_report_contains_only_the_applicable_sections(options, expected_sections):
    html = render_report(create_synthetic_evaluation(CLASSES, **options), worker_count=2)
    optional_sections = ("weakest", "pairs", "matrix", "no-label", "suspects", "reliability")
    assert [name for name in optional_sections if f'id="{name}"' in html] == expected_sections.split()
    assert "9.8.7" in html
    assert "2001-02-03" in html
    assert "<td>seed<" in html
    assert "<td>pca<" not in html
    assert "<u>" not in html
    assert "&lt;u&gt;a warning" in html


def test_precision_recall_curve_extends_past_the_last_positive():
    _, masks = create_evaluation_and_masks()
    curve = charts.compute_precision_recall_curve(masks, 0, ties_keep_order=False)
    assert curve[-1] == pytest.approx((1, 1 / len(CLASSES)))


def test_class_without_positives_is_excluded_from_the_weakest_classes_table():
    html = render_report(create_synthetic_evaluation(CLASSES, image_count=3), worker_count=1)
    table = html.partition('id="weakest"')[2].partition("</table>")[0]
    assert [name for name in CLASSES if f">{name}<" in table] == CLASSES[1:]


def test_confidence_interval_is_shown_with_its_metric():
    evaluation = create_synthetic_evaluation(CLASSES)
    evaluation = replace(evaluation, results=evaluation.results | {"map_interval": [0.1234, 0.9876]})
    html = render_report(evaluation, worker_count=1)
    assert "[0.123, 0.988]" in html.partition('id="map"')[2].partition("</div>")[0]


def test_report_with_300_classes_has_confused_pairs_and_a_bounded_size():
    Image.new("L", (8, 8)).save("one.png")
    classes = [f"class {index}" for index in range(300)]
    evaluation = create_synthetic_evaluation(classes, image_count=1500, image_paths=[Path("one.png")] * 1500)
    html = render_report(evaluation, worker_count=1)
    assert 'id="pairs"' in html
    assert 'id="matrix"' not in html
    assert "class 299" in html
    assert html.count('class="class"') == 100
    assert html.count('class="tile"') < 700


def test_preview_applies_exif_orientation_and_matches_the_loaded_image(photograph):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    path = Path("large.jpg")
    Image.fromarray(photograph).resize((1600, 1200)).save(path, exif=exif)
    size = ImageSize(max_side=100)
    preview = load_preview(path, size).astype(int)
    image = load_image(path, size).astype(int)
    assert preview.shape == (100, 75)
    assert np.abs(preview - image).mean() < 1
