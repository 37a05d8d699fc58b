"""The code that runs on Dask workers: thin wrappers that bind the local code to the worker's own device."""

import hashlib
import operator
from collections.abc import Callable, Sequence
from functools import cache, cached_property, reduce
from importlib.metadata import version
from pathlib import Path
from socket import gethostname
from typing import Any

import numpy as np

from voc_fv.backend import Array, Device, create_cpu_device, select_device
from voc_fv.errors import ClusterError
from voc_fv.model.executor import Call, Task, run_calls
from voc_fv.sources import Source
from voc_fv.support.files import compute_file_digest
from voc_fv.vocabularies.base import Vocabulary
from voc_fv.vocabularies.statistics import PosteriorStatistics, Scorer


@cache
def get_code_version() -> str:
    """Return the package version and a digest of its source, because two checkouts can share a version number."""
    hasher = hashlib.sha256()
    for path in sorted(Path(__file__).parents[2].rglob("*.py")):
        hasher.update(path.read_text(encoding="utf-8").encode())
    return f"{version('vocfv')} ({hasher.hexdigest()[:8]})"


@cache
def _get_worker_device(device_name: str) -> Device:
    """Return this worker's device for `device_name`, which is "auto", "cpu" or "cuda"."""
    device = select_device(device_name)
    # Dask provides the CPU parallelism. A GPU keeps its threads, which load its input.
    return create_cpu_device(1) if device.name == "cpu" else device


def describe_device(device_name: str) -> str:
    """Return "CPU" or the description of the GPU that this worker selects for `device_name`."""
    device = _get_worker_device(device_name)
    return "CPU" if device.name == "cpu" else device.description


def check_image(path: Path, expected_digest: str) -> None:
    """Raise `ClusterError` unless this worker can read `path`, and its contents have `expected_digest`."""
    hint = "The images must be at the same path on every worker."
    try:
        if compute_file_digest(path) != expected_digest:
            raise ClusterError(f"{gethostname()} has a different file at {path}. {hint}")
    except OSError as error:
        raise ClusterError(f"{gethostname()} cannot read {path}: {error.strerror}. {hint}") from None


def sum_statistics(*partial_sums: PosteriorStatistics) -> PosteriorStatistics:
    """Return the sum of `partial_sums`, added in order."""
    return reduce(operator.add, partial_sums)


class _Transferable:
    """An object that Dask may copy between workers. Its cached property `device_state` is not pickled."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "device_state"}


class TaskRunner(_Transferable):
    """Runs `task` on the worker's device `device_name`, on items that `source` loads."""

    def __init__(self, task: Task, source: Source, device_name: str) -> None:
        self.task = task
        self.source = source
        self.device_name = device_name

    @cached_property
    def device_state(self) -> Callable[..., Any]:
        """The task's function, bound to the worker's device."""
        return self.task(_get_worker_device(self.device_name))

    def run_batch(self, calls: Sequence[Call], digests: Sequence[str | None]) -> list[Any]:
        """Return the task's result for each of `calls`, after verifying its file against its entry of `digests`."""
        for (path, *_), digest in zip(calls, digests, strict=True):
            assert digest  # a cluster processes only registered files
            check_image(path, digest)
        return list(run_calls(self.device_state, self.source, calls, digests, _get_worker_device(self.device_name)))


class VocabularyScorer(_Transferable):
    """Computes posteriors under `vocabulary` on the worker's device `device_name`, in float64 if `use_float64`."""

    def __init__(self, vocabulary: Vocabulary, use_float64: bool, device_name: str) -> None:
        self.vocabulary = vocabulary
        self.use_float64 = use_float64
        self.device_name = device_name

    @cached_property
    def device_state(self) -> Scorer:
        """The vocabulary's scoring function on the worker's device."""
        device = _get_worker_device(self.device_name)
        return Scorer(self.vocabulary.to_linear_scores(device, self.use_float64), device)


class Shard(_Transferable):
    """The (N, D) `rows` of a part of the descriptor sample, for the worker's device `device_name`."""

    def __init__(self, rows: np.ndarray, device_name: str) -> None:
        self.rows = rows
        self.device_name = device_name

    def __sizeof__(self) -> int:
        """Return the size of the rows, so that the scheduler avoids transferring them."""
        return self.rows.nbytes

    @cached_property
    def device_state(self) -> list[Array]:
        """The rows, in blocks on the worker's device."""
        return _get_worker_device(self.device_name).split_into_blocks(self.rows, self.rows.shape[1])

    def compute_statistics(self, scorer: VocabularyScorer) -> PosteriorStatistics:
        """Return the sufficient statistics of the rows under the vocabulary of `scorer`."""
        return scorer.device_state.sum_statistics(self.device_state)
