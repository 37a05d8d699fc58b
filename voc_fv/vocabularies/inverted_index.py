"""Approximate nearest-neighbor search with an inverted file (Jégou, Douze and Schmid 2011, section 4).

k-means partitions the words into inverted lists. A query is compared with the words of its nearest lists, in the
subspace of the words' leading principal components. The best candidates are then re-ranked by their exact distances.
"""

import math

import numpy as np

from voc_fv.backend import create_cpu_device
from voc_fv.backend.cpu_kernels.inverted_index import InvertedListScorer, rerank_candidates
from voc_fv.backend.cpu_kernels.product import pad_rows
from voc_fv.vocabularies import em
from voc_fv.vocabularies.kmeans import Codebook, KmeansTrainer
from voc_fv.vocabularies.sample import DescriptorSample

# The scores of saved models depend on these constants. They are tuned for a recall of 0.9 on 25,000 SIFT words, which
# `make bench` measures.
REDUCED_DIM = 48
WORDS_PER_LIST = 100
PROBED_LIST_FRACTION = 0.044
MIN_PROBED_LISTS = 8
EXTRA_CANDIDATE_COUNT = 3
KMEANS_MAX_ITER = 8
SCORE_RESOLUTION = 2**16  # the score difference for a squared distance equal to the total variance of the words


class InvertedIndex:
    """An approximate Euclidean nearest-neighbor index over `words`, a (K, D) float32 array.

    It is built in float64 and without random numbers, so that every machine builds the same lists.
    """

    def __init__(self, words: np.ndarray) -> None:
        self._mean = words.mean(axis=0, dtype=np.float64)
        centered_words = words - self._mean
        variances, axes = np.linalg.eigh(centered_words.T @ centered_words / len(words))
        self._score_scale = SCORE_RESOLUTION / (variances.sum() or 1)
        reduced_words = centered_words @ axes[:, -REDUCED_DIM:]
        self._axes = np.ascontiguousarray(axes[:, -REDUCED_DIM:], np.float32)

        device = create_cpu_device(1)
        trainer = KmeansTrainer(DescriptorSample(device.split_into_blocks(reduced_words, WORDS_PER_LIST), device))
        initial_codebook = Codebook(reduced_words[::WORDS_PER_LIST])
        centers = em.fit_model(trainer, initial_codebook, KMEANS_MAX_ITER, 0).model.centers
        list_indices = np.argmax(reduced_words @ centers.T - np.vecdot(centers, centers) / 2, axis=1)
        word_order = np.argsort(list_indices, kind="stable")
        list_starts = np.searchsorted(list_indices[word_order], np.arange(len(centers) + 1))

        self._center_list = self._build_scored_lists(centers, np.array([0, len(centers)]))
        self._word_lists = self._build_scored_lists(reduced_words[word_order], list_starts)
        self._probe_count = max(math.ceil(PROBED_LIST_FRACTION * len(centers)), MIN_PROBED_LISTS)
        self._sorted_words = pad_rows(words[word_order])
        self._original_indices = np.append(word_order, -1)  # the last entry maps the padding index −1 to itself

    def _build_scored_lists(self, points: np.ndarray, list_starts: np.ndarray) -> InvertedListScorer:
        """Return lists of `points` in which the nearest point has the highest score.

        List i contains points[list_starts[i] : list_starts[i + 1]]. argmin |x − p|² = argmax (2 x·p − |p|²).
        """
        slopes = 2 * self._score_scale * points
        offsets = -self._score_scale * np.vecdot(points, points)
        return InvertedListScorer(slopes, offsets, list_starts)

    def find_nearest(self, queries: np.ndarray, neighbor_count: int) -> np.ndarray:
        """Return the (T, `neighbor_count`) indices of the words nearest to each row of the (T, D) `queries`.

        A row is padded with −1 if its probed lists contain fewer than `neighbor_count` words.
        """
        reduced_queries = (queries - self._mean.astype(np.float32)) @ self._axes
        center_list_indices = np.zeros((len(queries), 1), np.int64)  # all centers are in list 0
        probed_lists = self._center_list.find_top_words(reduced_queries, center_list_indices, self._probe_count)
        candidates = self._word_lists.find_top_words(
            reduced_queries, probed_lists, neighbor_count + EXTRA_CANDIDATE_COUNT
        )
        sorted_indices = rerank_candidates(queries, self._sorted_words, candidates, neighbor_count, self._score_scale)
        return self._original_indices[sorted_indices]
