"""The groups of a dataset: sets of images that are not independent, and so must share a split and a fold."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from voc_fv.sources import ItemMetadata

Link = tuple[int, int]  # the indices of two images of one group


class ImageRecord(NamedTuple):
    """A readable image, with everything that its group depends on."""

    path: Path
    name: str  # the path relative to the dataset's root, with forward slashes
    classes: frozenset[str]  # its positive classes
    group_cell: str  # see `Example.group`
    metadata: ItemMetadata


@dataclass(frozen=True)
class Grouping:
    """The group of each image, by path. An image that is not listed forms its own group."""

    group_ids: dict[Path, int] = field(default_factory=dict)
    duplicate_ids: dict[Path, int] = field(default_factory=dict)  # duplicates share an id, and also a group
    sources: list[str] = field(default_factory=list)  # one phrase for each rule that grouped images
    warnings: list[str] = field(default_factory=list)

    @property
    def has_groups(self) -> bool:
        return bool(self.sources)

    def describe(self) -> str:
        """Return one line with the image count, the group count and the rules that formed the groups."""
        group_count = len(set(self.group_ids.values()))
        noun = "group" if group_count == 1 else "groups"
        return f"{len(self.group_ids)} images form {group_count} {noun}: {'; '.join(self.sources)}"

    def get_group_indices(self, paths: Sequence[Path]) -> np.ndarray:
        """Return the (N,) group of each of `paths`, numbered from 0 in order of first occurrence."""
        return enumerate_keys(self.group_ids.get(path, path) for path in paths)


def enumerate_keys(keys: Iterable[Hashable]) -> np.ndarray:
    """Return an index for each of `keys`, counting the distinct ones from 0 in order of first occurrence."""
    indices: dict[Hashable, int] = {}
    return np.array([indices.setdefault(key, len(indices)) for key in keys], int)


def list_members(labels: np.ndarray) -> list[list[int]]:
    """Return the indices that share each value of the (N,) `labels`, in order of first occurrence."""
    members = defaultdict(list)
    for index, label in enumerate(labels.tolist()):
        members[label].append(index)
    return list(members.values())


def link_equal_keys(keyed_indices: Iterable[tuple[Hashable, int]]) -> list[Link]:
    """Link each index of `keyed_indices` to the first one that has the same key."""
    first_indices: dict[Hashable, int] = {}
    links = [(first_indices.setdefault(key, index), index) for key, index in keyed_indices]
    return [(first, index) for first, index in links if first != index]


def label_components(image_count: int, links: Sequence[Link]) -> np.ndarray:
    """Return the (image_count,) connected component of each image in the graph with the edges `links`."""
    if not links:
        return np.arange(image_count)
    from scipy.sparse import coo_array  # slow to import
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(links), bool), tuple(np.transpose(links))), shape=(image_count, image_count))
    return connected_components(graph, directed=False)[1]
