"""Assigns every image of a data set to a group, by table column, path pattern, video clip and duplicates."""

import json
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from voc_fv.datasets.clips import ClipDetector
from voc_fv.datasets.duplicates import HashIndex, link_exact_duplicates, link_near_duplicates
from voc_fv.datasets.file_scanner import ScanResult
from voc_fv.datasets.grouping import Grouping, ImageRecord, Link, label_components, link_equal_keys
from voc_fv.datasets.types import Dataset, DataSettings, Split
from voc_fv.errors import DataError, summarize_cases
from voc_fv.sources import ItemMetadata
from voc_fv.support.files import compute_content_digest, write_atomically

CACHE_FILE = ".vocfv-groups.json"
MAX_SHORT_CLIP_LENGTH = 2
ALGORITHM_VERSION = 2  # part of the cache key: increment it when clip or duplicate detection changes


def create_record(
    root: Path, path: Path, classes: Iterable[str], group_cell: str, metadata: ItemMetadata
) -> ImageRecord:
    """Return the record of the image at `path` under `root`, with its positive `classes` and `group_cell`."""
    name = str(path).removeprefix(f"{root}{os.sep}").replace(os.sep, "/")  # `Path.relative_to` is slow
    return ImageRecord(path, name, frozenset(classes), group_cell, metadata)


def list_records(dataset: Dataset, split: Split, scan: ScanResult) -> list[ImageRecord]:
    """Return a record for each image of `split` that has metadata in `scan`."""
    is_positive = np.zeros((len(split), 0)) if split.labels is None else split.labels > 0
    return [
        create_record(
            dataset.root,
            path,
            [dataset.classes[column] for column in row.nonzero()[0].tolist()],
            split.group_cells.get(path, ""),
            scan.images[path],
        )
        for path, row in zip(split.paths, is_positive, strict=True)
        if path in scan.images
    ]


class Grouper:
    """Groups one dataset, once, on `workers` threads. Pixel comparisons are cached in `work_directory`, if given."""

    def __init__(self, workers: int, work_directory: Path | None = None) -> None:
        self._workers = workers
        self._cache_path = work_directory / CACHE_FILE if work_directory else None
        self._grouping: Grouping | None = None
        self._unsaved_cache = ""

    def group_dataset(self, dataset: Dataset, scan: ScanResult, data: DataSettings) -> Dataset:
        """Return `dataset` with a `grouping` of both splits, from the metadata in `scan` and the settings `data`."""
        if self._grouping is None:
            records = list_records(dataset, dataset.train, scan) + list_records(dataset, dataset.test, scan)
            self._grouping = self.group_records(records, data, dataset.group_column)
        return replace(dataset, grouping=self._grouping)

    def group_records(self, records: Sequence[ImageRecord], data: DataSettings, group_column: str) -> Grouping:
        """Group `records` by the settings `data` and the table column named `group_column`, which may be empty.

        Later calls, which may pass a subset, return the first call's result.
        """
        if self._grouping is None:
            unique_records = {record.path: record for record in records}.values()
            sorted_records = sorted(unique_records, key=lambda record: record.name)
            self._grouping = self._compute_grouping(sorted_records, data, group_column)
        return self._grouping

    def save_cache(self) -> None:
        """Write any newly detected links to the cache file."""
        if self._cache_path and self._unsaved_cache:
            write_atomically(self._cache_path, self._unsaved_cache)
            self._unsaved_cache = ""

    def _compute_grouping(self, records: list[ImageRecord], data: DataSettings, group_column: str) -> Grouping:
        """Return the connected components of `records`, linked by `group_column`, pattern, clip and duplicate."""
        declared_keys, warnings = _read_declared_groups(records, data, group_column)
        declared_indices = {index for keys in declared_keys.values() for _, index in keys}
        undeclared_indices = [index for index in range(len(records)) if index not in declared_indices]
        clip_links, duplicate_links = self._detect_links(records, undeclared_indices, data)
        links_by_source = {source: link_equal_keys(keys) for source, keys in declared_keys.items()}
        links_by_source |= {"clip": clip_links, "duplicates": duplicate_links}
        links = [link for source_links in links_by_source.values() for link in source_links]
        paths = [record.path for record in records]
        return Grouping(
            dict(zip(paths, label_components(len(records), links).tolist(), strict=True)),
            dict(zip(paths, label_components(len(records), duplicate_links).tolist(), strict=True)),
            [_describe_source(source, links, records) for source, links in links_by_source.items() if links],
            warnings,
        )

    def _detect_links(
        self, records: list[ImageRecord], undeclared_indices: list[int], data: DataSettings
    ) -> tuple[list[Link], list[Link]]:
        """Return the links of clips among the records at `undeclared_indices`, and the links of duplicates."""
        inputs = [(record.name, record.metadata.digest, sorted(record.classes)) for record in records]
        cache_key = json.dumps([ALGORITHM_VERSION, data.duplicates, undeclared_indices, inputs])
        with suppress(OSError, TypeError, ValueError):
            if self._cache_path:
                checksum, cached_links = json.loads(self._cache_path.read_bytes())
                if checksum == _compute_checksum(cache_key, cached_links):
                    return list(map(tuple, cached_links[0])), list(map(tuple, cached_links[1]))
        hashes = HashIndex(records)
        clip_links = ClipDetector(records, hashes, self._workers).link_frames(undeclared_indices)
        duplicate_links = [] if data.duplicates == "off" else link_exact_duplicates(records)
        if data.duplicates == "auto":
            # Frames of a long clip are not compared: they share a group already, and are not reported as duplicates.
            clips = label_components(len(records), clip_links)
            is_in_long_clip = np.bincount(clips)[clips] > MAX_SHORT_CLIP_LENGTH
            known_links = duplicate_links + [link for link in clip_links if is_in_long_clip[link[0]]]
            duplicate_links += link_near_duplicates(records, hashes, known_links, self._workers)
        duplicate_ids = label_components(len(records), duplicate_links)
        clip_links = [(first, second) for first, second in clip_links if duplicate_ids[first] != duplicate_ids[second]]
        links = (clip_links, duplicate_links)
        self._unsaved_cache = json.dumps([_compute_checksum(cache_key, links), links])
        return links


def _compute_checksum(cache_key: str, links: object) -> str:
    """Return a digest of `cache_key` and `links`, which detects both a stale cache and a corrupt one."""
    return compute_content_digest((cache_key + json.dumps(links)).encode())


def _read_declared_groups(
    records: list[ImageRecord], data: DataSettings, group_column: str
) -> tuple[dict[str, list[tuple[str, int]]], list[str]]:
    """Return the (group name, index) pairs of the column and of the pattern, by source, and any warnings."""
    keys = {}
    warnings = []
    if group_column and (data.group_column or not data.group_pattern):
        keys[f"column '{group_column}'"] = [
            (record.group_cell, index) for index, record in enumerate(records) if record.group_cell
        ]
    if data.group_pattern:
        pattern = re.compile(data.group_pattern)
        matched, unmatched = [], []
        for index, record in enumerate(records):
            if match := pattern.search(record.name):
                matched.append((repr(match.groups() or match[0]), index))
            else:
                unmatched.append(record.name)
        if unmatched and not matched:
            raise DataError(f"data.group_pattern: '{data.group_pattern}' matches no path, such as '{unmatched[0]}'.")
        if unmatched:
            warnings.append(
                summarize_cases("Images that data.group_pattern does not match, and so does not group", unmatched)
            )
        keys["data.group_pattern"] = matched
    return keys, warnings


def _describe_source(source: str, links: list[Link], records: list[ImageRecord]) -> str:
    """Return a phrase that counts the `records` and groups that the `links` of the rule `source` connect."""
    components = label_components(len(records), links)
    indices = np.unique(links)
    first, second = (records[index].name for index in links[0])
    group_count = len(set(components[indices]))
    return f"by {source}, {len(indices)} images in {group_count} (such as {first} with {second})"
