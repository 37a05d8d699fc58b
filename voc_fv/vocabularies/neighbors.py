"""Nearest-neighbor search. This is the only module that calls faiss (Douze et al. 2024)."""

import math
from collections.abc import Callable
from typing import Literal

import numpy as np

MAX_EXACT_SEARCH_SIZE = 4096  # the search is exact among at most this many vectors
SearchMethod = Literal["lists", "faiss"]
# Maps (T, D) queries and a neighbor count to (T, neighbor count) word indices, padded with −1.
SearchFunction = Callable[[np.ndarray, int], np.ndarray]


class NeighborIndex:
    """A Euclidean nearest-neighbor index over `words`, a (K, D) float32 array.

    The search is exact if K is at most `MAX_EXACT_SEARCH_SIZE`. Otherwise it uses the approximate method
    `search_method`.
    """

    def __init__(self, words: np.ndarray, search_method: SearchMethod = "lists") -> None:
        import faiss

        self._faiss = faiss
        self._exact_index = faiss.IndexFlatL2(words.shape[1])
        self._exact_index.add(words)
        if len(words) > MAX_EXACT_SEARCH_SIZE:
            self._search = _SEARCH_BUILDERS[search_method](words)
        else:
            self._search = self._search_exactly

    def find_nearest(self, queries: np.ndarray, neighbor_count: int) -> np.ndarray:
        """Return the (T, `neighbor_count`) indices of the words nearest to each row of the (T, D) `queries`."""
        self._faiss.omp_set_num_threads(1)  # a per-thread setting; the caller runs its own thread pool
        indices = self._search(queries, neighbor_count)
        # A result is incomplete if the probed lists contain too few words, or if the query is far from all words.
        incomplete_rows = np.flatnonzero(indices[:, -1] < 0)
        if len(incomplete_rows):
            indices[incomplete_rows] = self._search_exactly(queries[incomplete_rows], neighbor_count)
        return indices

    def _search_exactly(self, queries: np.ndarray, neighbor_count: int) -> np.ndarray:
        """Return the indices of the `neighbor_count` words nearest to each row of `queries`, by brute force."""
        return self._exact_index.search(queries, neighbor_count)[1]


def _build_inverted_index_search(words: np.ndarray) -> SearchFunction:
    """Index the (K, D) `words` with an `InvertedIndex`, and return its search function."""
    from voc_fv.vocabularies.inverted_index import InvertedIndex

    return InvertedIndex(words).find_nearest


def _build_faiss_search(words: np.ndarray) -> SearchFunction:
    """Index the (K, D) `words` with faiss's IVF-PQ, and return its search function.

    The search scans the nearest inverted lists using 4-bit codes of the leading principal components, then re-ranks the
    best candidates by their exact distances. The scores of saved models depend on the constants in this function.
    """
    import faiss

    faiss.omp_set_num_threads(1)
    reduced_dim = min(words.shape[1], 48)
    list_count = len(words) // 200
    index = faiss.index_factory(words.shape[1], f"PCA{reduced_dim},IVF{list_count},PQ{reduced_dim}x4fs,RFlat")
    index.train(words)
    index.add(words)
    index.k_factor = 3
    faiss.extract_index_ivf(index).nprobe = max(math.ceil(0.055 * list_count), 4)
    return lambda queries, neighbor_count: index.search(queries, neighbor_count)[1]


_SEARCH_BUILDERS = {"lists": _build_inverted_index_search, "faiss": _build_faiss_search}


def find_neighbor_pairs(vectors: np.ndarray, neighbor_count: int) -> np.ndarray:
    """Return (P, 2) index pairs that link each row of the (N, D) `vectors` to its `neighbor_count` nearest other rows.

    If N exceeds `MAX_EXACT_SEARCH_SIZE`, the search is approximate (HNSW) and takes about linear time.
    """
    result_count = min(neighbor_count + 1, len(vectors))  # the results include the query itself
    if len(vectors) <= MAX_EXACT_SEARCH_SIZE:
        # The squared distances minus the query's squared norm, which does not affect the ranking.
        distances = np.vecdot(vectors, vectors) - 2 * vectors @ vectors.T
        indices = np.argpartition(distances, result_count - 1, axis=1)[:, :result_count]
    else:
        import faiss

        faiss.omp_set_num_threads(1)  # makes the graph construction deterministic
        graph = faiss.IndexHNSWFlat(vectors.shape[1], 16)
        graph.add(vectors)
        graph.hnsw.efSearch = 32
        indices = graph.search(vectors, result_count)[1]
    pairs = np.column_stack([np.arange(len(vectors)).repeat(result_count), indices.ravel()])
    return pairs[(pairs[:, 1] >= 0) & (pairs[:, 0] != pairs[:, 1])]
