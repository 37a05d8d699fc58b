"""Tests of the codebook encoders and of spatial pooling."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from voc_fv.descriptors import Hog, Patches
from voc_fv.encoders import BagOfWords, Fisher, Llc, SuperVector, Vlad
from voc_fv.encoders.pooling import Pooling
from voc_fv.model.encoding import ChannelEncoder, PatchBlock
from voc_fv.vocabularies.gmm import Gmm
from voc_fv.vocabularies.kmeans import Codebook
from voc_fv.vocabularies.projection import create_patch_projector


def encode_descriptors(encoder, vocabulary, descriptors, device, positions=0, grids=((1, 1),)):
    """Return the raw vector of `descriptors` at pixel `positions` in a 100 x 60 image, pooled over `grids`."""
    patches = Patches.from_vectors(descriptors)
    patches.frames[:, :2] = positions
    bound_encoder = encoder.bind_vocabulary(vocabulary, device)
    channel_encoder = ChannelEncoder(create_patch_projector(None, device), bound_encoder, Pooling(grids=grids), device)
    return channel_encoder.encode(
        map(PatchBlock, Hog().normalize_frames(patches, height=60, width=100).iter_blocks(device))
    )


@pytest.mark.parametrize("word_count", [6, 70])
def test_nearest_word_encoders_match_their_definitions(word_count, rng, device):
    descriptors = rng.normal(3, 1, (400, 8)).astype(np.float32)
    words = rng.normal(3, 1, (word_count, 8))
    words[0] = 20  # no descriptor is assigned to this word
    word_indices = cdist(descriptors, words).argmin(axis=1)
    frequencies = np.bincount(word_indices, minlength=word_count) / 400
    residuals = np.array([(descriptors[word_indices == k] - words[k]).sum(axis=0) for k in range(word_count)]) / 400
    sqrt_frequencies = np.sqrt(frequencies)[:, None]
    for encoder, expected in (
        (BagOfWords(), frequencies),
        (Vlad(), residuals),
        (SuperVector(s=0.3), np.hstack([0.3 * sqrt_frequencies, residuals / np.maximum(sqrt_frequencies, 1e-9)])),
    ):
        np.testing.assert_allclose(
            encode_descriptors(encoder, Codebook(words), descriptors, device), expected.ravel(), atol=1e-5
        )


def test_llc_matches_its_definition(rng, device):
    descriptors = rng.normal(size=(200, 8)).astype(np.float32)
    words = rng.normal(size=(40, 8))
    descriptors[0] = words[0]
    codes = np.zeros((200, 40))
    for index, word_indices in enumerate(cdist(descriptors, words).argsort(axis=1)[:, :5]):
        differences = words[word_indices] - descriptors[index]
        covariance = differences @ differences.T
        weights = np.linalg.solve(covariance + 1e-4 * np.trace(covariance) * np.eye(5), np.ones(5))
        codes[index, word_indices] = weights / weights.sum()
    np.testing.assert_allclose(
        encode_descriptors(Llc(), Codebook(words), descriptors, device), codes.max(axis=0), atol=1e-4
    )


@pytest.mark.parametrize("encoder", [Fisher(), Vlad(), Llc()], ids=lambda encoder: encoder.kind)
def test_each_pooling_region_is_encoded_independently(encoder, rng, device):
    descriptors = rng.normal(size=(500, 4)).astype(np.float32)
    words = rng.normal(size=(7, 4))
    vocabulary = Gmm(np.full(7, 1 / 7), words, np.ones((7, 4))) if encoder.kind == "fisher" else Codebook(words)
    # Some positions are exactly on a grid line, and none is in the bottom stripe.
    positions = rng.integers(0, [100, 40], (500, 2)).astype(np.float32)
    x, y = positions.T
    quarters = [(y // 30 == row) & (x // 50 == column) for row in (0, 1) for column in (0, 1)]
    stripes = [y // 20 == row for row in range(3)]
    region_masks = [x >= 0, *quarters, *stripes]
    expected = np.concatenate(
        [encode_descriptors(encoder, vocabulary, descriptors[mask], device) for mask in region_masks]
    )
    actual = encode_descriptors(encoder, vocabulary, descriptors, device, positions, ((1, 1), (2, 2), (3, 1)))
    np.testing.assert_allclose(actual, expected, atol=5e-5)
    assert not actual.reshape(8, -1)[-1].any()
