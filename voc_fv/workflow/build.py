"""The state of a target while it is being built: its timer, its checkpoints and its warnings."""

import logging
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from voc_fv import store
from voc_fv.errors import StageError
from voc_fv.support.files import get_partial_path
from voc_fv.support.progress import create_progress_bar
from voc_fv.workflow.targets import Target, read_header

log = logging.getLogger(__name__)

CHECKPOINT_INTERVAL_SECONDS = 1.0


class Build:
    """One execution of the stage of `target`. `device_description` is recorded in the file's header."""

    def __init__(self, target: Target, device_description: str) -> None:
        self.target = target
        self.label = target.label
        self._device_description = device_description
        self._start_time = time.monotonic()
        self._last_checkpoint_time = self._start_time
        self._warnings: list[str] = []
        input_headers = [read_header(input_target.path) for input_target in target.get_required_inputs()]
        self._input_headers = [header for header in input_headers if header]

    @property
    def elapsed_seconds(self) -> float:
        """The duration so far, including that of an interrupted build that this one resumed."""
        return time.monotonic() - self._start_time

    def add_warning(self, warning: str) -> None:
        """Store `warning` in the header, so that it appears in the results of every run that uses this file."""
        self._warnings.append(warning)

    def create_header(self, fitted_arrays: dict[str, Any] | None = None) -> store.Header:
        """Return the header of the target's file, which includes the lineage, timings and warnings of its inputs.

        The digest of `fitted_arrays` is added to the lineage, so that files from different fits are never combined.
        """
        target = self.target
        lineage: dict[str, str] = {}
        timings: dict[str, float] = {}
        devices: dict[str, str] = {}
        warnings: list[str] = []
        for header in self._input_headers:
            lineage |= header.lineage
            timings |= header.timings
            devices |= header.devices
            warnings += header.warnings
        if fitted_arrays:
            lineage[target.path.name] = store.compute_digest(*fitted_arrays.values())
        timings[self.label] = round(self.elapsed_seconds, 2)
        devices[self.label] = self._device_description
        return store.Header(
            stage=target.stage,
            algorithm_version=target.stage_properties.version,
            cache_key=target.cache_key,
            settings=target.settings,
            data_digests=target.data_digests,
            source_cache_keys={source.path.name: source.cache_key for source in (*target.list_ancestors(), target)},
            lineage=lineage,
            timings=timings,
            devices=devices,
            warnings=list(dict.fromkeys(warnings + self._warnings)),
        )

    def should_checkpoint(self, interval_seconds: float = CHECKPOINT_INTERVAL_SECONDS) -> bool:
        """Return whether `interval_seconds` have passed since the last checkpoint. If so, restart that timer."""
        if time.monotonic() - self._last_checkpoint_time < interval_seconds:
            return False
        self._last_checkpoint_time = time.monotonic()
        return True

    def save_checkpoint(self, arrays: dict[str, Any]) -> None:
        """Write `arrays` to the target's `.partial` file."""
        store.save_stage_file(get_partial_path(self.target.path), self.create_header(), arrays)

    def load_checkpoint[State](
        self, read_state: Callable[[store.StageFile], State], describe_progress: Callable[[State], str]
    ) -> State | None:
        """Return `read_state` of the checkpoint file, or None if it is missing, corrupt or from other inputs.

        `describe_progress` formats the state for the log, as in "3 iterations".
        """
        with suppress(StageError), store.open_stage_file(get_partial_path(self.target.path)) as file:
            if file.header.has_same_origin(self.create_header()):
                state = read_state(file)
                self._resume_timer(file.header.timings[self.label], describe_progress(state))
                return state
        return None

    def save_fitted_arrays(self, arrays: dict[str, Any]) -> None:
        """Write the fitted parameters `arrays` as the target's file, and delete the checkpoint."""
        store.save_stage_file(self.target.path, self.create_header(arrays), arrays)
        get_partial_path(self.target.path).unlink(missing_ok=True)

    def save_rows(
        self,
        shape: tuple[int, int],
        compute_rows: Callable[[int], Iterable[np.ndarray]],
        extra_arrays: dict[str, Any],
        format_zero_rows_warning: Callable[[list[int]], str] | None = None,
    ) -> None:
        """Write the target's file with one row per image, with checkpoints. An interrupted file is resumed.

        Parameters
        ----------
        shape : the (N, D) shape of the matrix
        compute_rows : takes the index of the first missing row, and yields that (D,) row and all later ones
        extra_arrays : further datasets of the file
        format_zero_rows_warning : takes the indices of the all-zero rows, if there are any, and returns a warning
        """
        with store.ResumableMatrixFile(self.target.path, self.create_header(), shape) as file:
            start_row = file.row_count
            if start_row:
                self._resume_timer(file.elapsed_seconds, f"{start_row} images")
            is_zero = [not row.any() for row in file.iter_written_rows()]
            for row in create_progress_bar(compute_rows(start_row), self.label, "images", shape[0], start_row):
                file.append(row)
                is_zero.append(not row.any())
                if self.should_checkpoint():
                    file.save_checkpoint(self.elapsed_seconds)
            if format_zero_rows_warning and any(is_zero):
                self.add_warning(format_zero_rows_warning(np.flatnonzero(is_zero).tolist()))
            file.finish(self.create_header(), extra_arrays)

    def _resume_timer(self, previous_seconds: float, progress_description: str) -> None:
        """Add the `previous_seconds` of an interrupted build to the timer, and log `progress_description`."""
        log.info("%s: resuming after %s", self.label, progress_description)
        self._start_time -= previous_seconds
