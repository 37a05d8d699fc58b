"""Runs a task over a batch of items, on this machine's threads or GPU. `DaskExecutor` uses a cluster instead."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from voc_fv.backend import Array, Device
from voc_fv.sources import ItemMetadata, Source
from voc_fv.vocabularies.sample import DescriptorSample

# Takes a device, and returns a function of a loaded item and its further arguments. It must be picklable.
Task = Callable[[Device], Callable[..., Any]]
Call = tuple[Any, ...]  # an input (a path, or an object in memory), followed by further arguments for the task


class Executor:
    """Runs tasks in this process, on `device`."""

    is_local = True

    def __init__(self, device: Device) -> None:
        self.device = device
        self._metadata_by_path: Mapping[Path, ItemMetadata] = {}

    @property
    def description(self) -> str:
        return self.device.description

    def register_files(self, metadata_by_path: Mapping[Path, ItemMetadata]) -> None:
        """Record the digests in `metadata_by_path`, so that loading a file that has changed since is an error."""
        self._metadata_by_path = metadata_by_path

    def check_workers(self) -> None:
        """Raise `ClusterError` if a cluster worker cannot run tasks. A local executor has nothing to check."""

    def map_items(self, task: Task, source: Source, calls: Sequence[Call]) -> Iterator[Any]:
        """Yield the result of `task` for each of `calls`, in order. `source` loads each call's input."""
        return run_calls(task(self.device), source, calls, self._get_digests(calls), self.device)

    def distribute_sample(self, blocks: list[Array]) -> AbstractContextManager[DescriptorSample]:
        """Keep `blocks`, the rows that a vocabulary is fitted to, in the workers' memory within the context."""
        return nullcontext(DescriptorSample(blocks, self.device))

    def _get_digests(self, calls: Sequence[Call]) -> list[str | None]:
        """Return the registered digest of each call's input, or None if it is not a registered file."""
        metadata = (self._metadata_by_path.get(item) if isinstance(item, Path) else None for item, *_ in calls)
        return [entry.digest if entry else None for entry in metadata]


def run_calls(
    compute: Callable[..., Any], source: Source, calls: Sequence[Call], digests: Sequence[str | None], device: Device
) -> Iterator[Any]:
    """Yield `compute(item, *arguments)` for each of `calls`. A file with an entry in `digests` must match it."""

    def load_call(index: int) -> Call:
        item_input, *arguments = calls[index]
        item = source.load_file(item_input, digests[index]) if digests[index] else source.load_input(item_input, index)
        return item, *arguments

    return device.load_and_map(load_call, lambda loaded: compute(*loaded), range(len(calls)))


@dataclass(frozen=True)
class ItemBatch:
    """Images or bags that have not been loaded yet, with the source that loads them and the executor to run on."""

    inputs: Sequence[Any]  # paths, or objects in memory
    source: Source
    executor: Executor

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def device(self) -> Device:
        return self.executor.device

    def select(self, rows: Iterable[int]) -> "ItemBatch":
        """Return a batch of the inputs at the indices `rows`."""
        return replace(self, inputs=[self.inputs[row] for row in rows])

    def map(self, task: Task, *argument_lists: Sequence[Any]) -> Iterator[Any]:
        """Yield the result of `task` for each item, with that item's entry of each of `argument_lists`."""
        return self.executor.map_items(task, self.source, list(zip(self.inputs, *argument_lists, strict=True)))
