"""Video clip detection. File names give candidate sequences, and pixel correlation confirms consecutive frames."""

import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

import numpy as np

from voc_fv.backend.threads import map_in_order
from voc_fv.datasets.duplicates import HashIndex, count_classes
from voc_fv.datasets.grouping import ImageRecord, Link, label_components, list_members
from voc_fv.datasets.sequences import FrameSequence, find_sequences, parse_frame_names
from voc_fv.images import ImageMetadata
from voc_fv.images.registration import correlate_frames, load_frame_detail

# Thresholds on `correlate_frames`.
MIN_PAIR_CORRELATION = 0.5  # for an isolated pair
MIN_SEQUENCE_CORRELATION = 0.2  # for a pair of a sequence in which most pairs reach this value
MIN_HASH_SIMILARITY = 0.6  # consecutive images that reach it are compared even outside a video-like sequence
MAX_SAMPLE_SIZE = 6  # how many pairs of a sequence are tried first
MIN_VIDEO_FRACTION = 1 / 3  # of its consecutive pairs, for a sequence to be video-like
MIN_ISOLATED_CLIP_LENGTH = 5  # in a sequence below that fraction
MIN_CONTINUOUS_FRACTION = 0.7  # of its consecutive pairs, for a sequence to be one clip despite cuts
# A clip's consecutive frames are this many times closer, in 1 - correlation, than it is to any other image.
MIN_DISTANCE_RATIO = 3.0
MIN_DISTANCE = 0.002  # a floor, for frames that are identical
MIN_REFERENCE_CORRELATION = 0.3
REFERENCE_SAMPLE_SIZE, REFERENCE_COUNT = 512, 4  # a run is compared with the most similar images of a sample
THUMBNAIL_CACHE_SIZE = 1024


class ClipDetector:
    """Finds video clips among `records`, using their perceptual `hashes` and pixel comparisons on `workers` threads."""

    def __init__(self, records: Sequence[ImageRecord], hashes: HashIndex, workers: int) -> None:
        self._records = records
        self._hashes = hashes
        self._workers = workers
        self._class_sizes = count_classes(records)
        self._correlations: dict[Link, float] = {}
        self._load_detail = lru_cache(THUMBNAIL_CACHE_SIZE)(load_frame_detail)

    def link_frames(self, indices: Sequence[int]) -> list[Link]:
        """Link the frames of each clip among the records at `indices`."""
        records = self._records
        candidate_names = {index: parse_frame_names(records[index].name, records[index].classes) for index in indices}
        links: list[Link] = []
        while candidate_names := {index: names for index, names in candidate_names.items() if names}:
            sequences = find_sequences({index: names[0] for index, names in candidate_names.items()})
            unconfirmed = []
            for sequence in sequences:
                if self._is_clip_by_name(sequence):
                    links += pairwise(sequence.indices)
                else:
                    unconfirmed.append(sequence)
            links += self._link_by_pixels(unconfirmed)
            linked = {index for link in links for index in link}
            candidate_names = {index: names[1:] for index, names in candidate_names.items() if index not in linked}
        return links

    def _is_clip_by_name(self, sequence: FrameSequence) -> bool:
        """Return whether the file names of `sequence` alone identify it as one clip.

        A "frame" prefix is not sufficient if the sequence is most of a class, which may be many clips with one counter.
        """
        if sequence.is_named_video:
            return True
        return sequence.has_frame_prefix and not self._find_majority_classes(sequence.indices)

    def _link_by_pixels(self, sequences: list[FrameSequence]) -> list[Link]:
        """Link the consecutive images of `sequences` that overlap. Most sequences cost only a sample of pairs."""
        pair_lists = [list(pairwise(sequence.indices)) for sequence in sequences]
        self._correlate_pairs([pair for pairs in pair_lists for pair in _sample_pairs(pairs)])
        all_pairs = [pair for pairs in pair_lists for pair in pairs]
        similarities = self._hashes.compute_similarities(np.array(all_pairs, int).reshape(-1, 2))
        candidates = [all_pairs[index] for index in np.flatnonzero(similarities >= MIN_HASH_SIMILARITY)]
        for pairs in pair_lists:
            if self._compute_match_fraction(_sample_pairs(pairs)) >= MIN_VIDEO_FRACTION:
                candidates += pairs
        self._correlate_pairs(candidates)
        match_fractions = [self._compute_match_fraction(pairs) for pairs in pair_lists]
        video_schemes = _find_video_schemes(sequences, match_fractions)
        links = []
        for sequence, pairs, match_fraction in zip(sequences, pair_lists, match_fractions, strict=True):
            is_continuous = len(pairs) > 1 and match_fraction >= MIN_CONTINUOUS_FRACTION
            is_clip = is_continuous or sequence.naming_scheme in video_schemes
            if is_clip and not self._find_majority_classes(sequence.indices):
                links += pairs
            else:
                links += self._link_shots(sequence, MIN_SEQUENCE_CORRELATION if is_continuous else MIN_PAIR_CORRELATION)
        frame_indices = {index for sequence in sequences if sequence.has_frame_prefix for index in sequence.indices}
        return self._drop_similar_objects(list(dict.fromkeys(links)), frame_indices)

    def _link_shots(self, sequence: FrameSequence, min_correlation: float) -> list[Link]:
        """Link the consecutive images of `sequence` that reach `min_correlation`, across single corrupted frames."""

        def is_match(pair: Link) -> bool:
            return self._correlations.get(pair, 0.0) >= min_correlation

        indices = sequence.indices
        bridges = [
            (before, after)
            for earlier, before, skipped, after in zip(indices, indices[1:], indices[2:], indices[3:], strict=False)
            if is_match((earlier, before)) and not is_match((before, skipped))
        ]
        self._correlate_pairs(bridges)
        links = list(filter(is_match, [*pairwise(indices), *bridges]))
        if len(links) >= MIN_VIDEO_FRACTION * (len(indices) - 1):
            return links
        # Among numbered photographs, a few similar ones in a row are not a clip.
        positions = {index: position for position, index in enumerate(indices)}
        shots = label_components(len(indices), [(positions[first], positions[second]) for first, second in links])
        is_long_enough = np.bincount(shots)[shots] >= MIN_ISOLATED_CLIP_LENGTH
        return [link for link in links if is_long_enough[positions[link[0]]]]

    def _drop_similar_objects(self, links: list[Link], frame_indices: set[int]) -> list[Link]:
        """Drop the `links` of runs that only show similar objects under a fixed camera, such as parts on a conveyor.

        Such a run is about as close to several other images, or to one of another class, as to itself. Or it is most of
        a class that has no other run, its distant images are about as close as its consecutive ones, and it is not
        among the `frame_indices`, whose names call them frames.
        """
        components = label_components(len(self._records), links)
        runs = [members for members in list_members(components) if len(members) > 1]
        matches = defaultdict(list)
        for link in links:
            matches[components[link[0]]].append(link)
        reference_pairs = [self._list_reference_pairs(members[len(members) // 2], components) for members in runs]
        self._correlate_pairs([pair for pairs in reference_pairs for pair in pairs])
        run_counts = Counter(name for members in runs for name in self._count_classes(members))
        dropped = set()
        for members, references in zip(runs, reference_pairs, strict=True):
            run = components[members[0]]
            distance = max(1 - self._compute_median_correlation(matches[run]), MIN_DISTANCE)
            threshold = max(1 - MIN_DISTANCE_RATIO * distance, MIN_REFERENCE_CORRELATION)
            similar_indices = [pair[1] for pair in references if self._correlations[pair] >= threshold]
            is_sole_run = any(run_counts[name] == 1 for name in self._find_majority_classes(members))
            other_classes = self._count_classes(similar_indices).keys() - self._count_classes(members).keys()
            if len(similar_indices) > 1 or other_classes:
                dropped.add(run)
            elif is_sole_run and members[0] not in frame_indices:
                distant_pairs = _sample_pairs(list(zip(members, members[len(members) // 2 :], strict=False)))
                self._correlate_pairs(distant_pairs)
                if self._compute_median_correlation(distant_pairs) >= threshold:
                    dropped.add(run)
        return [link for link in links if components[link[0]] not in dropped]

    def _list_reference_pairs(self, index: int, components: np.ndarray) -> list[Link]:
        """Pair the image at `index` with the most similar images of other `components`, one from each."""
        sample = np.arange(0, len(components), len(components) // REFERENCE_SAMPLE_SIZE + 1)
        sample = sample[components[sample] != components[index]]
        similarities = self._hashes.compute_similarities(np.column_stack([np.full_like(sample, index), sample]))
        ranked = sample[np.argsort(-similarities, kind="stable")]
        first_positions = np.sort(np.unique(components[ranked], return_index=True)[1])
        return [(index, other) for other in ranked[first_positions[:REFERENCE_COUNT]].tolist()]

    def _count_classes(self, indices: Sequence[int]) -> Counter[str]:
        return count_classes([self._records[index] for index in indices])

    def _find_majority_classes(self, indices: Sequence[int]) -> list[str]:
        """Return the classes that have more than half of their images at `indices`."""
        return [name for name, count in self._count_classes(indices).items() if 2 * count > self._class_sizes[name]]

    def _correlate_pairs(self, pairs: list[Link]) -> None:
        """Compute and cache the correlation of each of `pairs` that is not cached yet."""
        missing = [pair for pair in dict.fromkeys(pairs) if pair not in self._correlations]
        self._correlations.update(zip(missing, map_in_order(self._correlate_pair, missing, self._workers), strict=True))

    def _correlate_pair(self, pair: Link) -> float:
        """Return the correlation of two images, or 0 if they differ in size, which the frames of a clip do not."""
        first, second = (self._records[index] for index in pair)
        if not (isinstance(first.metadata, ImageMetadata) and isinstance(second.metadata, ImageMetadata)):
            return 0.0
        if (first.metadata.height, first.metadata.width) != (second.metadata.height, second.metadata.width):
            return 0.0
        return correlate_frames(self._load_detail(first.path), self._load_detail(second.path))

    def _compute_match_fraction(self, pairs: list[Link]) -> float:
        """Return the fraction of `pairs` that reach `MIN_SEQUENCE_CORRELATION`. Uncached pairs count as 0."""
        return sum(self._correlations.get(pair, 0.0) >= MIN_SEQUENCE_CORRELATION for pair in pairs) / len(pairs)

    def _compute_median_correlation(self, pairs: list[Link]) -> float:
        """Return the median cached correlation of `pairs`. Uncached pairs count as 0."""
        return float(np.median([self._correlations.get(pair, 0.0) for pair in pairs]))


def _find_video_schemes(sequences: list[FrameSequence], match_fractions: list[float]) -> set[str]:
    """Return the naming schemes of which most `sequences` are continuous. The rest are then featureless clips."""
    votes = defaultdict(list)
    for sequence, match_fraction in zip(sequences, match_fractions, strict=True):
        votes[sequence.naming_scheme].append(match_fraction >= MIN_CONTINUOUS_FRACTION)
    return {scheme for scheme, is_continuous in votes.items() if sum(is_continuous) > max(len(is_continuous) / 2, 2)}


def _sample_pairs(pairs: list[Link]) -> list[Link]:
    """Return a fixed pseudorandom sample of `pairs`. Evenly spaced ones could all fall on the cuts between clips."""
    return random.Random(0).sample(pairs, min(len(pairs), MAX_SAMPLE_SIZE))
