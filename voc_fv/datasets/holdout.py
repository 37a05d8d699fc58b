"""The random train/test split of a dataset that has no test split.

A hash of the seed and a group's contents assigns the group to a split, independently of the other images. The hash is
overridden only where a class would have no test image, no training image, or far from its fraction held out.
"""

import json
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from voc_fv.datasets.duplicates import count_classes
from voc_fv.datasets.file_scanner import FileScanner
from voc_fv.datasets.grouping import ImageRecord, list_members
from voc_fv.datasets.groups import Grouper, create_record
from voc_fv.datasets.types import PRESENT, DataSettings, Example, Layout
from voc_fv.support.files import compute_content_digest, write_atomically

ASSIGNMENTS_FILE = ".vocfv-split.json"
# Sentinels outside the hash's range [0, 1), for groups that an earlier run assigned.
ALWAYS_HELD_OUT, NEVER_HELD_OUT = -1.0, 2.0


class Group(NamedTuple):
    """The images that must share a split, with their hash and their count in each class."""

    split_hash: float
    records: list[ImageRecord]
    class_counts: Counter[str]


class SavedSplit(NamedTuple):
    """The contents of `ASSIGNMENTS_FILE`."""

    seed: int
    fraction: float
    assignments: dict[str, bool]  # content digest -> whether the image is held out


class Holdout:
    """Holds out about `fraction` of each class, in whole groups, by hashing `seed` with content digests from `scanner`.

    Assignments are saved in `work_directory`, if given, so that an image stays in its split even if its hash was
    overridden.
    """

    def __init__(self, scanner: FileScanner, seed: int, fraction: float, work_directory: Path | None = None) -> None:
        self.scanner = scanner
        self.seed = seed
        self.fraction = fraction
        self.grouper = Grouper(scanner.workers, work_directory)
        self._assignments_path = work_directory / ASSIGNMENTS_FILE if work_directory else None
        # Both map an image's content digest to whether it is held out.
        self._assignments: dict[str, bool] = {}
        self._saved_assignments: dict[str, bool] = {}
        saved = _read_saved_split(self._assignments_path) if self._assignments_path else None
        if saved and saved.seed == seed and saved.fraction == fraction:
            self._saved_assignments = saved.assignments

    @classmethod
    def from_work_directory(cls, work_directory: Path) -> "Holdout":
        """Return the holdout with the seed and fraction that are saved in `work_directory`, or with the defaults."""
        saved = _read_saved_split(work_directory / ASSIGNMENTS_FILE)
        if saved is None:
            saved = SavedSplit(DataSettings().split_seed, DataSettings().test_fraction, {})
        return cls(FileScanner(work_directory=work_directory), saved.seed, saved.fraction, work_directory)

    def create_validation_holdout(self, fraction: float) -> "Holdout":
        """Return a holdout of `fraction` of the training images, with the same groups and a different seed."""
        holdout = Holdout(self.scanner, -1 - self.seed, fraction)
        holdout.grouper = self.grouper
        return holdout

    def split_examples(
        self, examples: list[Example], layout: Layout, data: DataSettings
    ) -> tuple[list[Example], list[Example]]:
        """Divide `examples` of `layout` into training and held-out ones, by the groups that `data` defines."""
        examples = sorted(examples, key=lambda example: example.id)
        metadata = self.scanner.scan_files([example.path for example in examples if not example.error]).images
        records = [
            create_record(
                layout.root, example.path, _list_positive_classes(example), example.group, metadata[example.path]
            )
            for example in examples
            if example.path in metadata
        ]
        grouping = self.grouper.group_records(records, data, layout.group_column)
        groups = []
        for indices in list_members(grouping.get_group_indices([record.path for record in records])):
            members = [records[index] for index in indices]
            groups.append(Group(self._compute_split_hash(members), members, count_classes(members)))
        selected = self._select_groups(groups, count_classes(records))
        held_out_paths = {record.path for group in selected for record in group.records}
        self._assignments |= {record.metadata.digest: record.path in held_out_paths for record in records}
        training = [example for example in examples if example.path not in held_out_paths]
        return training, [example for example in examples if example.path in held_out_paths]

    def save_assignments(self) -> None:
        """Write the assignments to the work directory, if there is one and any of them is new or has changed."""
        if self._assignments_path and not self._assignments.items() <= self._saved_assignments.items():
            saved = SavedSplit(self.seed, self.fraction, self._saved_assignments | self._assignments)
            write_atomically(self._assignments_path, json.dumps(saved))

    def _compute_split_hash(self, members: list[ImageRecord]) -> float:
        """Hash the seed and the group's `members` to [0, 1). Returns a sentinel if their saved assignments agree."""
        saved_assignments = {self._saved_assignments.get(record.metadata.digest) for record in members} - {None}
        if len(saved_assignments) == 1:
            return ALWAYS_HELD_OUT if saved_assignments.pop() else NEVER_HELD_OUT
        # Hash the likely original, which is the largest and has the shortest name, so that new copies change nothing.
        original = min(members, key=lambda record: (-record.metadata.size, len(record.name), record.name))
        return int(compute_content_digest(f"{self.seed} {original.metadata.digest}".encode())[:12], 16) / 16**12

    def _select_groups(self, groups: list[Group], class_sizes: Counter[str]) -> list[Group]:
        """Return the `groups` to hold out. `class_sizes` counts the images of each class."""
        selected: dict[Path, Group] = {}  # by the path of its first image
        held_out_counts = Counter[str]()
        remaining = defaultdict(list)  # by class: the groups that their hash did not select

        def compute_held_out_fraction(group: Group) -> float:
            """Return the largest fraction of any class of `group` that would be held out after selecting it."""
            return max(
                (held_out_counts[name] + count) / class_sizes[name] for name, count in group.class_counts.items()
            )

        def select_group(group: Group) -> None:
            selected[group.records[0].path] = group
            held_out_counts.update(group.class_counts)

        max_fraction = 2 * self.fraction
        for group in sorted(groups, key=lambda group: group.split_hash):
            fraction = compute_held_out_fraction(group)
            is_within_cap = fraction <= max_fraction or group.split_hash == ALWAYS_HELD_OUT
            if group.split_hash < self.fraction and is_within_cap and fraction < 1:
                select_group(group)
            else:
                for name in group.class_counts:
                    remaining[name].append(group)
        for name in sorted(class_sizes, key=lambda name: (class_sizes[name], name)):
            if not held_out_counts[name]:
                # The first group within the cap, or else the one that exceeds it least.
                group = min(remaining[name], key=lambda group: max(compute_held_out_fraction(group), max_fraction))
                if compute_held_out_fraction(group) < 1:
                    select_group(group)
            # With few groups, the hashes alone often hold out far too little.
            for group in remaining[name]:
                if held_out_counts[name] >= self.fraction / 2 * class_sizes[name]:
                    break
                is_available = group.split_hash != NEVER_HELD_OUT and group.records[0].path not in selected
                fraction = compute_held_out_fraction(group)
                if len(group.records) > 1 and is_available and fraction <= max_fraction and fraction < 1:
                    select_group(group)
        return list(selected.values())


def _list_positive_classes(example: Example) -> list[str]:
    return [name for name, label in (example.labels or {}).items() if label == PRESENT]


def _read_saved_split(path: Path) -> SavedSplit | None:
    """Return the split that is saved at `path`, or None if the file is missing or corrupt."""
    with suppress(OSError, TypeError, ValueError):
        seed, fraction, assignments = json.loads(path.read_bytes())
        return SavedSplit(int(seed), float(fraction), dict(assignments))
    return None
