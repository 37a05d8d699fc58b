"""Tests of the approximate nearest-neighbor search."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import voc_fv
from voc_fv.backend.cpu_kernels import product
from voc_fv.backend.cpu_kernels.inverted_index import InvertedListScorer
from voc_fv.vocabularies.neighbors import NeighborIndex


def compute_recall(actual_indices, queries, words):
    """Return the fraction of the (T, n) `actual_indices` that are among the n `words` nearest to their query."""
    expected_indices = cdist(queries, words).argsort(axis=1)[:, : actual_indices.shape[1]]
    return (actual_indices[:, :, None] == expected_indices[:, None]).any(axis=2).mean()


@pytest.mark.parametrize("search_method", ["lists", "faiss"])
def test_approximate_search_has_high_recall(search_method, photograph, rng):
    vectors = rng.permutation(voc_fv.dense_sift(photograph).vectors)
    words, queries = vectors[:5000], vectors[5000:5300]
    indices = NeighborIndex(words, search_method).find_nearest(queries, 5)
    assert compute_recall(indices, queries, words) > 0.9


@pytest.mark.parametrize("use_int16", [False, True])
@pytest.mark.parametrize(("dim", "neighbor_count"), [(3, 1), (33, 4), (48, 9)])
def test_each_query_gets_top_scoring_words_of_its_probed_lists(use_int16, dim, neighbor_count, rng, monkeypatch):
    monkeypatch.setattr(product, "is_int16_fast", lambda: use_int16)
    list_starts = np.array([0, 1, 1, 8, 75, 205])  # one list is empty
    slopes = 1e4 * rng.normal(size=(205, dim))
    offsets = 1e4 * rng.normal(size=205)
    queries = rng.normal(size=(300, dim)).astype(np.float32)
    lists = np.array([rng.permutation(6)[:2] - 1 for _ in queries])
    indices = InvertedListScorer(slopes, offsets, list_starts).find_top_words(queries, lists, neighbor_count)
    for query, query_lists, word_indices in zip(queries, lists, indices, strict=True):
        candidate_indices = np.concatenate(
            [np.arange(list_starts[i], list_starts[i + 1]) for i in query_lists if i >= 0]
        )
        scores = slopes @ query + offsets
        expected_scores = np.sort(scores[candidate_indices])[::-1][:neighbor_count]
        assert set(word_indices[: len(expected_scores)]) <= set(candidate_indices)
        assert (word_indices[len(expected_scores) :] == -1).all()
        np.testing.assert_allclose(scores[word_indices[: len(expected_scores)]], expected_scores, atol=30)


@pytest.mark.parametrize(("scale", "shift"), [(1e-6, 0), (255, 1e4)])
def test_each_word_is_its_own_nearest_neighbor_at_any_scale(scale, shift, rng):
    words = (scale * rng.normal(size=(4200, 6)) + shift).astype(np.float32)
    indices = NeighborIndex(words).find_nearest(words[:500], 64)
    assert (indices[:, 0] == np.arange(500)).all()
    assert all(len(set(row)) == 64 for row in indices)
    assert indices.min() >= 0


def test_identical_words_give_distinct_valid_indices():
    indices = NeighborIndex(np.ones((4200, 6), np.float32)).find_nearest(np.zeros((3, 6), np.float32), 5)
    assert all(len(set(row)) == 5 for row in indices)
    assert indices.min() >= 0


@pytest.mark.parametrize("scale", [255, 1e4])
def test_recall_is_high_for_queries_far_from_all_words(scale, rng):
    words = rng.normal(size=(4223, 8)).astype(np.float32)
    queries = scale * rng.normal(size=(200, 8)).astype(np.float32)
    indices = NeighborIndex(words).find_nearest(queries, 5)
    assert compute_recall(indices, queries, words) > 0.95
