"""The window classifier's dual solver and hard-negative mining, and the late fusion of its scores."""

import numpy as np
from scipy.optimize import minimize

from voc_fv.classifiers.fusion import fit_fusion_weights
from voc_fv.classifiers.window_classifier import BIAS_FEATURE, FoldClassifiers, WindowExamples, mine_examples


def test_dual_coordinate_descent_reaches_primal_optimum(rng):
    """Each of 24 images has five windows. In a positive image, the first two are positive."""
    vectors = rng.normal(size=(24, 5, 30)).astype(np.float32) / 30**0.5
    labels = np.tile([1, -1, -1], 8)
    c = 2.0
    held_out_fold = 2
    classifiers = FoldClassifiers(np.zeros((3, 1, 30), np.float32), np.zeros((3, 1)))
    examples_by_image = [WindowExamples.create_empty()] * 24
    for row in np.concatenate([rng.permutation(24) for _ in range(80)]):
        scores = np.einsum("wd,fcd->wfc", vectors[row], classifiers.weights) + classifiers.biases
        examples = mine_examples(scores, held_out_fold, examples_by_image[row], labels[[row]], {0: [0, 1]})
        examples_by_image[row] = classifiers.fit_image(examples, vectors[row], examples.windows, held_out_fold, c)

    def compute_primal_objective(parameters):
        scores = vectors @ parameters[:-1] + BIAS_FEATURE * parameters[-1]
        slacks = np.append(1 - scores[labels > 0, :2], scores[labels < 0].max(axis=1)).clip(0)
        return parameters @ parameters / 2 + c * slacks @ slacks

    fitted_parameters = np.append(classifiers.weights[0], classifiers.biases[0] / BIAS_FEATURE)
    assert compute_primal_objective(fitted_parameters) <= 1.002 * minimize(compute_primal_objective, np.zeros(31)).fun
    assert not classifiers.weights[held_out_fold].any()


def test_training_folds_mine_own_negatives_and_held_out_fold_selects_positive_without_box():
    scores = np.repeat(np.eye(3)[..., None], 2, axis=2)  # fold f's classifier ranks window f first, for both classes
    examples = mine_examples(scores, 1, WindowExamples.create_empty(), np.array([-1, 1]), {})
    actual = set(zip(examples.windows, examples.classes, examples.signs, strict=True))
    assert actual == {(0, 0, -1), (2, 0, -1), (1, 1, 1)}


def test_fusion_weight_reflects_information_in_second_score(rng):
    labels = np.where(rng.random((3000, 4)) < 0.2, 1, -1)
    first_scores, second_scores, third_scores = labels + rng.normal(0, 1.5, (3, 3000, 4))
    first_scores[::3] = np.nan
    noise = third_scores - labels
    np.testing.assert_allclose(fit_fusion_weights(first_scores, 10 * second_scores, labels), 0.1, rtol=0.45)
    assert fit_fusion_weights(first_scores, noise, labels).max() < 0.2
    assert not fit_fusion_weights(first_scores, np.zeros_like(second_scores), labels).any()


def test_nearly_identical_negatives_score_zero_after_update_with_large_c(rng):
    vectors = (rng.normal(size=3000) / 3000**0.5 + 1e-7 * rng.normal(size=(6, 3000))).astype(np.float32)
    classifiers = FoldClassifiers(np.zeros((3, 1, 3000), np.float32), np.ones((3, 1)))
    examples = WindowExamples(np.arange(6), np.zeros(6, int), np.full(6, -1), np.zeros((6, 3)))
    classifiers.fit_image(examples, vectors, examples.windows, held_out_fold=2, c=1e5)
    np.testing.assert_allclose(vectors @ classifiers.weights[0, 0] + classifiers.biases[0, 0], 0, atol=1e-4)
