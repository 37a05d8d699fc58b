"""The novelty statistics, and the limits that are fitted to them."""

import numpy as np
import pytest

from voc_fv.classifiers.novelty import NoveltyFeatures, compute_statistics, fit_novelty_detector
from voc_fv.encoders.normalize import VectorShape


def generate_features(rng, class_sizes, class_means, patch_count=1000):
    """Return the features, scores and labels of correctly classified images with two channels."""
    classes = np.repeat(np.arange(len(class_sizes)), class_sizes)
    statistics = rng.normal(np.take(class_means, classes)[:, None, None], 0.2, (len(classes), 2, 2))
    labels = np.where(classes[:, None] == np.arange(len(class_sizes)), 1, -1)
    return NoveltyFeatures(statistics, np.full(len(classes), patch_count)), labels.astype(float), labels


def test_statistics_match_a_loop_over_components(rng):
    shape = VectorShape(word_count=4, block_size=3, part_count=2, tail_size=3)
    raw = rng.normal(size=(2, 2 * shape.dim)).astype(np.float32)
    raw[1] = 0
    regions = [shape.group_by_word(region) for region in raw[0].reshape(2, -1)]
    norms = np.array([np.linalg.norm([region[word] for region in regions]) for word in range(4)])
    expected = [np.log(np.linalg.norm(norms)), np.log(norms.mean() / np.sqrt(norms).mean() ** 2)]
    statistics = compute_statistics(raw, shape)
    np.testing.assert_allclose(statistics[0], expected, atol=1e-6)
    assert np.isnan(statistics[1]).all()


@pytest.mark.parametrize("class_sizes", [(5, 5), (1000, 8)])
def test_known_images_of_common_and_rare_classes_are_familiar(class_sizes, rng):
    rejected_fractions = []
    for _ in range(40):
        detector = fit_novelty_detector(*generate_features(rng, class_sizes, [1, 3]))
        features, scores, _ = generate_features(rng, (200, 200), [1, 3])
        rejected_fractions.append(detector.find_unfamiliar(features, scores).mean())
        features, scores, _ = generate_features(rng, (20, 20), [3, 5])
        assert detector.find_unfamiliar(features, scores).all()
    assert np.mean(rejected_fractions) < 0.01


def test_limits_are_higher_for_images_with_fewer_patches(rng):
    detector = fit_novelty_detector(*generate_features(rng, (100, 100), [1, 1]))
    scores = np.ones((2, 2))
    features = NoveltyFeatures(np.full((2, 2, 2), 1.7), np.array([1000, 100]))
    assert detector.find_unfamiliar(features, scores).tolist() == [True, False]
