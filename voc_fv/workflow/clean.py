"""The `clean` command: deletes the intermediate files of a finished run."""

import logging
from contextlib import suppress
from itertools import product
from pathlib import Path

from voc_fv.errors import StageError, format_name_list
from voc_fv.store import DiskOutputCache, is_stage_file
from voc_fv.support.files import INTERNAL_FILE_PREFIX, lock_directory
from voc_fv.workflow.manifest import Manifest
from voc_fv.workflow.run_context import NETWORK_OUTPUT_DIRECTORY, SWEEP_DIRECTORY
from voc_fv.workflow.stages import STAGES
from voc_fv.workflow.targets import read_header

log = logging.getLogger(__name__)

CACHE_KEY_PATTERN = "[0-9a-f]" * 24
TRIAL_DIRECTORY_PATTERN = f"{SWEEP_DIRECTORY}/{CACHE_KEY_PATTERN}"


def clean_work_directory(directory: Path, force: bool) -> int:
    """Delete the intermediate, cached, sweep and temporary files in `directory`, and return the bytes freed.

    Raises `StageError` if the run in `directory` is not finished, unless `force` is true.
    """
    if not directory.is_dir():
        raise StageError(f"{directory}: no such work directory.")
    with lock_directory(directory):
        intermediate_paths = _find_intermediate_files(directory)
        network_output_paths = DiskOutputCache(directory / NETWORK_OUTPUT_DIRECTORY).list_files()
        has_sweep = (directory / SWEEP_DIRECTORY).is_dir()
        has_run_files = intermediate_paths or (network_output_paths and not has_sweep)
        if has_run_files and not force and (reason := _get_unfinished_reason(directory, intermediate_paths)):
            raise StageError(
                f"{directory}: the run is not finished: {reason}. To delete its files anyway, add --force."
            )
        paths = [
            *intermediate_paths,
            *network_output_paths,
            *filter(is_stage_file, directory.glob(f"{TRIAL_DIRECTORY_PATTERN}/*.h5*")),
            *directory.glob(f"{INTERNAL_FILE_PREFIX}*.tmp"),
            *directory.glob(f"{TRIAL_DIRECTORY_PATTERN}/{INTERNAL_FILE_PREFIX}*.tmp"),
        ]
        freed_bytes = sum(path.stat().st_size for path in paths)
        for path in paths:
            path.unlink()
        for parent in {path.parent for path in paths}:
            with suppress(OSError):  # it is not empty
                parent.rmdir()
    return freed_bytes


def _find_intermediate_files(directory: Path) -> list[Path]:
    """Return the intermediate stage files in `directory` that its manifest lists, and log the names of the others."""
    stage_patterns = [stage.intermediate_pattern for stage in STAGES.values() if stage.is_intermediate]
    candidates: set[Path] = set()
    for channel_prefix, pattern, suffix in product(("", "*."), stage_patterns, ("", ".partial")):
        candidates.update(filter(is_stage_file, directory.glob(channel_prefix + pattern + suffix)))
    manifest = Manifest(directory)
    if unregistered_names := [path.name for path in sorted(candidates) if not manifest.is_registered(path)]:
        log.info(
            "Not deleted, because vocfv has no record of writing them here: %s", format_name_list(unregistered_names)
        )
    return [path for path in sorted(candidates) if manifest.is_registered(path)]


def _get_unfinished_reason(directory: Path, intermediate_paths: list[Path]) -> str:
    """Return "" if scores.h5 was computed from the stage files now in `directory`, or else a description of why not.

    This needs neither the data nor the config.
    """
    scores_path = directory / "scores.h5"
    scores_header = read_header(scores_path)
    if not scores_header:
        return "there is no scores.h5"
    # An older file that is not an input of scores.h5 is obsolete, such as one of a channel that was removed.
    newer_paths = [path for path in intermediate_paths if path.stat().st_mtime_ns >= scores_path.stat().st_mtime_ns]
    input_paths = [directory / name for name in scores_header.source_cache_keys]
    for path in sorted({*newer_paths, *input_paths}):
        header = read_header(path, verify_checksum=False)
        if header and header.cache_key != scores_header.source_cache_keys.get(path.name):
            return f"scores.h5 was not computed from this {path.name}"
    return ""
