"""The stage files of a work directory as build targets: their cache keys, and whether they are up to date.

A file's cache key is a digest of its settings, of the images and labels that it reads, and of its inputs' cache keys.
It depends only on the config and the data, so a result stays up to date after its intermediate files are deleted.
A file also records digests of the fitted parameters that it derives from (its lineage), because the same cache key
can give slightly different parameters on another device.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from voc_fv import store
from voc_fv.errors import StageError
from voc_fv.support.settings import flatten_settings
from voc_fv.workflow.stages import STAGES, StageProperties

HeaderReader = Callable[[Path], store.Header | None]  # `read_header`, or a cached version of it


def read_header(path: Path, verify_checksum: bool = True) -> store.Header | None:
    """Return the header of the stage file at `path`, or None if the file is missing or corrupt."""
    try:
        with store.open_stage_file(path, verify_checksum) as file:
            return file.header
    except store.NewerFormatError:
        raise
    except StageError:
        return None


@dataclass(frozen=True, eq=False)
class Target:
    """One stage file and its dependencies, like a target in a Makefile."""

    stage: str  # a key of `STAGES`
    path: Path
    settings: dict[str, Any]  # the config sections that affect the file
    inputs: tuple["Target", ...] = ()
    data_digests: dict[str, str] = field(default_factory=dict)  # of the images and labels that the stage reads
    outputs: tuple[Path, ...] = ()  # text files that are generated from the stage file
    channel_name: str = ""
    split_name: str = ""

    @property
    def stage_properties(self) -> StageProperties:
        return STAGES[self.stage]

    @property
    def label(self) -> str:
        """The name in log lines and timings, as in "encode test (hog)"."""
        parts = [self.stage]
        if self.split_name:
            parts.append(self.split_name)
        if self.channel_name:
            parts.append(f"({self.channel_name})")
        return " ".join(parts)

    @cached_property
    def cache_key(self) -> str:
        input_keys = [target.cache_key for target in self.inputs]
        return store.compute_digest(self.stage_properties.version, self.settings, self.data_digests, input_keys)

    def list_ancestors(self) -> list["Target"]:
        """Return the direct and indirect inputs, without duplicates, in dependency order."""
        ancestors = []
        for target in self.inputs:
            ancestors += [*target.list_ancestors(), target]
        return list(dict.fromkeys(ancestors))

    def get_required_inputs(self, header_reader: HeaderReader = read_header) -> list["Target"]:
        """Return the inputs needed to update this target. Regenerating only `outputs` needs no intermediate file."""
        if self.get_stale_reason(header_reader):
            return list(self.inputs)
        return [target for target in self.inputs if not target.stage_properties.is_intermediate]

    def get_stale_reason(self, header_reader: HeaderReader = read_header) -> str:
        """Return why the file at `path` must be rebuilt, or "" if it is up to date. `outputs` are not checked."""
        header = header_reader(self.path)
        if header is None:
            return "damaged" if self.path.exists() else "missing"
        if header.cache_key != self.cache_key:
            changes = self._list_changes(header) or ["its inputs changed"]
            return f"out of date ({', '.join(changes)})"
        for ancestor in self.list_ancestors():
            if ancestor.stage_properties.is_intermediate:
                continue
            ancestor_header = header_reader(ancestor.path)
            if ancestor_header is None or ancestor_header.cache_key != ancestor.cache_key:
                continue
            file_name = ancestor.path.name
            if ancestor_header.lineage.get(file_name) != header.lineage.get(file_name):
                return f"out of date ({file_name} was rebuilt)"
        return ""

    def _list_changes(self, header: store.Header) -> list[str]:
        """Describe each difference between the stored `header` and this target's version, settings and data."""
        changes = []
        if header.algorithm_version != self.stage_properties.version:
            changes.append("the algorithm changed")
        stored_settings = dict(flatten_settings(header.settings))
        current_settings = dict(flatten_settings(self.settings))
        for key in current_settings | stored_settings:
            if stored_settings.get(key) != current_settings.get(key):
                changes.append(f"{key} changed")
        for key, digest in self.data_digests.items():
            if key not in header.data_digests:
                changes.append(f"it was built without the {key}")
            elif header.data_digests[key] != digest:
                changes.append(f"the {key} changed")
        return changes
