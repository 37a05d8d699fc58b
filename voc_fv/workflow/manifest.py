"""The list of the files that vocfv wrote in a work directory. It never replaces or deletes other files.

A stage file is recognized by its signature. The results and the report are text, so the manifest stores their digests.
"""

import json
import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from voc_fv import store
from voc_fv.errors import StageError
from voc_fv.evaluation.results import read_results
from voc_fv.support.files import compute_file_digest, write_atomically

log = logging.getLogger(__name__)

MANIFEST_FILE_NAME = ".vocfv"
REPORT_SIGNATURE = b"vocfv report</title>"


class Manifest:
    """The manifest of `directory`. If its file is missing or corrupt, it is reconstructed from scores.h5."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._digest_by_name: dict[str, str] = {}  # by relative path; "" for a stage file
        self._outputs_key = ""  # the cache key of the results and the report
        self.dataset_record: dict[str, Any] = {}  # identifies the model's data set: see `dataset_record.py`
        try:
            self._load()
        except (OSError, KeyError, TypeError, ValueError):
            self._reconstruct_from_scores()

    def _load(self) -> None:
        """Read the manifest file. If that fails, no attribute is changed."""
        content = json.loads((self.directory / MANIFEST_FILE_NAME).read_bytes())
        fields = dict(content["files"]), dict(content["data"]), str(content["about"])
        self._digest_by_name, self.dataset_record, self._outputs_key = fields

    def _reconstruct_from_scores(self) -> None:
        """Register the files that were written with scores.h5, as in a directory copied without its hidden files."""
        with (
            suppress(OSError, StageError, KeyError),
            store.open_stage_file(self.directory / "scores.h5") as scores_file,
        ):
            suffixes = tuple(f"_{class_name}.txt" for class_name in scores_file.read("classes"))
            result_paths = [path for path in self.directory.glob("results/comp?_cls_*") if path.name.endswith(suffixes)]
            self._digest_by_name = {self._get_relative_name(path): compute_file_digest(path) for path in result_paths}
            self._digest_by_name |= dict.fromkeys(scores_file.header.source_cache_keys, "")
            # The user may have replaced report.html or results.json, so their contents are checked.
            report_path = self.directory / "report.html"
            if report_path.is_file() and REPORT_SIGNATURE in report_path.read_bytes():
                self._digest_by_name[report_path.name] = compute_file_digest(report_path)
            data_root = Path(read_results(self.directory)["settings"]["data"]["root"])
            self.dataset_record = {"root": str(data_root.resolve())}
            self._digest_by_name["results.json"] = compute_file_digest(self.directory / "results.json")

    def save(self) -> None:
        """Write the manifest file atomically."""
        content = {"files": self._digest_by_name, "data": self.dataset_record, "about": self._outputs_key}
        write_atomically(self.directory / MANIFEST_FILE_NAME, json.dumps(content))

    def is_registered(self, path: Path) -> bool:
        """Return whether `path` is listed. A user's copy of a stage file has the signature, but is not listed."""
        return self._get_relative_name(path).removesuffix(".partial") in self._digest_by_name

    def check_replaceable(self, paths: Iterable[Path]) -> None:
        """Raise `StageError` if writing one of `paths` would replace a file that vocfv did not write."""
        for path in paths:
            if path.parent.is_file():
                raise StageError(f"{path.parent}: must be a directory, but is a file. Use another --work directory.")
            if self._can_overwrite(path):
                continue
            # A listed file that is not valid HDF5 was edited or corrupted. `prepare_to_write` backs it up.
            if self._get_relative_name(path) not in self._digest_by_name or store.is_hdf5(path):
                raise StageError(
                    f"{path}: exists, and vocfv did not write it. Move it, or use another --work directory."
                )

    def prepare_to_write(self, paths: list[Path]) -> None:
        """Register `paths`, and rename those that were modified to `<name>.changed-N`.

        Raises `StageError` if one of them exists and vocfv did not write it.
        """
        self.check_replaceable(paths)
        for path in paths:
            if not self._can_overwrite(path):
                backup_path = _find_backup_path(path)
                log.warning("%s was edited or damaged. It is renamed to %s, and regenerated.", path, backup_path.name)
                path.rename(backup_path)
        new_entries = {self._get_relative_name(path): "" for path in paths if path.suffix != ".partial"}
        self._digest_by_name = new_entries | self._digest_by_name
        self.save()

    def register_outputs(self, digest_by_path: Mapping[Path, str], outputs_key: str) -> None:
        """Record the text files in `digest_by_path` that were just written, and their cache key `outputs_key`.

        An earlier model's unmodified result files are deleted, because `vocfv score` would mix them with the new ones.
        """
        new_inodes = {path.stat().st_ino for path in digest_by_path}  # a file system may normalize names
        old_result_names = [name for name in self._digest_by_name if name.startswith("results/")]
        for name in old_result_names:
            path = self.directory / name
            if self._is_unmodified(path) and path.stat().st_ino not in new_inodes:
                path.unlink()
            del self._digest_by_name[name]
        self._digest_by_name |= {self._get_relative_name(path): digest for path, digest in digest_by_path.items()}
        self._outputs_key = outputs_key
        self.save()

    def get_outputs_stale_reason(self, paths: Iterable[Path], outputs_key: str) -> str:
        """Return why the text files at `paths` must be rewritten, or "" if they are intact and match `outputs_key`."""
        for path in paths:
            if not self._is_unmodified(path):
                state = "modified" if path.exists() else "missing"
                return f"incomplete ({path.name} is {state})"
        if outputs_key != self._outputs_key:
            return "incomplete (its report is out of date)"
        return ""

    def _get_relative_name(self, path: Path) -> str:
        """Return the key of `path` in the manifest."""
        return path.relative_to(self.directory).as_posix()

    def _is_unmodified(self, path: Path) -> bool:
        """Return whether the text file at `path` has its recorded digest."""
        return path.is_file() and self._digest_by_name.get(self._get_relative_name(path)) == compute_file_digest(path)

    def _can_overwrite(self, path: Path) -> bool:
        """Return whether `path` is absent, empty, a stage file, or an unmodified text output."""
        if not path.is_file():
            return not path.exists()
        if not path.stat().st_size:
            return True
        if ".h5" in path.suffixes[-2:]:
            return store.is_stage_file(path)
        return self._is_unmodified(path)


def _find_backup_path(path: Path) -> Path:
    """Return `path` with the suffix `.changed-N`, for the smallest N from 1 that does not exist yet."""
    number = 1
    while path.with_suffix(f".changed-{number}").exists():
        number += 1
    return path.with_suffix(f".changed-{number}")
