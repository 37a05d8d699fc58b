"""Duplicate detection: identical files, an export's augmented copies, and near duplicates.

The perceptual hash only proposes near duplicates. Each is confirmed on the pixels.
"""

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property

import numpy as np

from voc_fv.backend.threads import map_in_order
from voc_fv.datasets.grouping import ImageRecord, Link, label_components, link_equal_keys, list_members
from voc_fv.images.perceptual_hash import (
    compute_search_keys,
    correlate_spectra,
    decode_spectra,
    has_low_complexity,
    match_orientation,
)
from voc_fv.images.registration import is_duplicate, load_grayscale
from voc_fv.vocabularies.neighbors import find_neighbor_pairs

# Hash correlations. A copy rotated by 4° mostly reaches the first. Recompressed and resized copies reach the second,
# which is required of low-entropy images, since those correlate by chance.
MIN_SIMILARITY, MIN_LOW_ENTROPY_SIMILARITY = 0.83, 0.965
NEIGHBOR_COUNT = 12
PAIR_BATCH_SIZE = 2**14
MAX_REJECTIONS = 3  # per image: this bounds the number of pixel comparisons where all images are similar
# Images with different labels may differ by a small defect alone, so they are compared at a higher resolution.
COMPARISON_SIDE, CONFLICT_COMPARISON_SIDE = 256, 1024
MAX_DUPLICATES_AS_CLASS_MAJORITY = 4
ROBOFLOW_NAME_PATTERN = re.compile(r"(.*/)?([^/]+)\.rf\.[0-9a-zA-Z]{8,}(\.\w+)?")


class HashIndex:
    """The perceptual hashes of `records`, and the pairs of similar ones."""

    def __init__(self, records: Sequence[ImageRecord]) -> None:
        self._records = records
        self.spectra = decode_spectra([record.metadata.perceptual_hash for record in records])

    def compute_similarities(self, pairs: np.ndarray) -> np.ndarray:
        """Return the (P,) hash correlation of each of the (P, 2) `pairs` of indices."""
        batches = np.array_split(pairs, len(pairs) // PAIR_BATCH_SIZE + 1)
        return np.concatenate(
            [correlate_spectra(self.spectra[batch[:, 0]], self.spectra[batch[:, 1]]) for batch in batches]
        )

    @cached_property
    def similar_pairs(self) -> list[Link]:
        """Pairs of different files with similar hashes, the most similar first."""
        by_digest = {
            record.metadata.digest: index
            for index, record in enumerate(self._records)
            if record.metadata.perceptual_hash
        }
        if len(by_digest) < 2:
            return []
        indices = np.array([by_digest[digest] for digest in sorted(by_digest)])
        neighbor_pairs = find_neighbor_pairs(compute_search_keys(self.spectra[indices]), NEIGHBOR_COUNT)
        pairs = indices[np.unique(np.sort(neighbor_pairs), axis=0)]
        similarities = self.compute_similarities(pairs)
        candidates = np.unique(pairs[similarities >= MIN_SIMILARITY])
        is_low_entropy = np.zeros(len(self._records), bool)
        is_low_entropy[candidates] = has_low_complexity(self.spectra[candidates])
        is_similar = similarities >= np.where(
            is_low_entropy[pairs].all(axis=1), MIN_LOW_ENTROPY_SIMILARITY, MIN_SIMILARITY
        )
        order = np.argsort(-similarities[is_similar], kind="stable")
        return [(first, second) for first, second in pairs[is_similar][order].tolist()]


def link_exact_duplicates(records: Sequence[ImageRecord]) -> list[Link]:
    """Link the identical files of `records`, and the augmented copies that a Roboflow export names as such."""

    def generate_keys() -> Iterator[tuple[Hashable, int]]:
        for index, record in enumerate(records):
            if record.metadata.size:
                yield record.metadata.digest, index
            if match := ROBOFLOW_NAME_PATTERN.fullmatch(record.name):
                # The original's name alone is not enough: every class may have had its own 1.jpg.
                yield (match[2], match[1]), index
                yield (match[2], record.classes), index

    return link_equal_keys(generate_keys())


def link_near_duplicates(
    records: Sequence[ImageRecord], hashes: HashIndex, known_links: list[Link], workers: int
) -> list[Link]:
    """Link the similar pairs of `hashes` that the pixels confirm, skipping those that `known_links` connect.

    As in Borůvka's algorithm, each round tests the most similar remaining pair of each connected component, so the
    number of comparisons is linear in the number of `records`.
    """

    def confirm_pair(pair: Link) -> bool:
        first, second = (records[index] for index in pair)
        side = COMPARISON_SIDE if first.classes == second.classes else CONFLICT_COMPARISON_SIDE
        oriented = match_orientation(
            load_grayscale(second.path, side), hashes.spectra[pair[1]], hashes.spectra[pair[0]]
        )
        return is_duplicate(load_grayscale(first.path, side), oriented)

    links: list[Link] = []
    pending = hashes.similar_pairs
    rejection_counts = Counter[int]()
    while pending:
        components = label_components(len(records), known_links + links).tolist()
        batch, deferred, visited = [], [], set[int]()
        for pair in pending:
            endpoints = {components[index] for index in pair}
            if len(endpoints) == 1 or max(rejection_counts[index] for index in pair) >= MAX_REJECTIONS:
                continue
            if endpoints <= visited:
                deferred.append(pair)
            else:
                batch.append(pair)
                visited |= endpoints
        for pair, is_confirmed in zip(batch, map_in_order(confirm_pair, batch, workers), strict=True):
            if is_confirmed:
                links.append(pair)
            else:
                rejection_counts.update(pair)
        pending = deferred
    return _drop_class_majorities(records, links)


def _drop_class_majorities(records: Sequence[ImageRecord], links: list[Link]) -> list[Link]:
    """Drop the `links` of a component with most `records` of a class, which are similar but not duplicates."""
    class_sizes = count_classes(records)
    dropped: set[int] = set()
    for members in list_members(label_components(len(records), links)):
        if len(members) > MAX_DUPLICATES_AS_CLASS_MAJORITY:
            counts = count_classes([records[index] for index in members])
            if any(
                count > max(class_sizes[name] / 2, MAX_DUPLICATES_AS_CLASS_MAJORITY) for name, count in counts.items()
            ):
                dropped.update(members)
    return [link for link in links if link[0] not in dropped]


def count_classes(records: Sequence[ImageRecord]) -> Counter[str]:
    """Count the `records` of each class. Those with no positive class count under the empty name."""
    return Counter(name for record in records for name in record.classes or ("",))
