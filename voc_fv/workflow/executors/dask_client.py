"""Submits to a Dask cluster the same tasks that the local threads would run. No other module imports Dask.

All computation and all data reach the scheduler as tasks, so it can recompute whatever a lost worker held.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any
from uuid import uuid4

import numpy as np

from voc_fv.backend import Array, Device, create_cpu_device
from voc_fv.errors import ClusterError, create_missing_extra_error
from voc_fv.model.executor import Call, Executor, Task
from voc_fv.sources import Source
from voc_fv.vocabularies.base import Vocabulary
from voc_fv.vocabularies.sample import DescriptorSample
from voc_fv.vocabularies.statistics import PosteriorStatistics
from voc_fv.workflow.executors import dask_worker

if TYPE_CHECKING:
    from distributed import Client, Future

log = logging.getLogger(__name__)

CONNECT_TIMEOUT_SECONDS = 4
WORKER_POLL_TIMEOUT_SECONDS = 10  # how long to wait for a result before checking that the cluster still has workers
MAX_IMAGES_PER_BATCH = 16
MAX_PENDING_BATCHES_PER_THREAD = 3  # bounds the memory of the results that have not been written yet
MAX_SHARD_ROWS = 2**17
MIN_TASKS_PER_THREAD = 8  # balances the load of a small job
REDUCTION_FAN_IN = 32  # the maximum number of partial sums that one process adds
RESUME_HINT = "Completed work is saved, and the same command resumes."


@contextmanager
def connect_to_cluster(address: str, worker_device_name: str, thread_count: int | None) -> Iterator["DaskExecutor"]:
    """Yield an executor for the Dask scheduler at `address`, and convert Dask's errors to `ClusterError`.

    Each worker uses the device `worker_device_name`. This process uses `thread_count` CPU threads, or all if None.
    """
    if not find_spec("distributed"):
        raise create_missing_extra_error("--scheduler", "cluster")
    import dask
    import distributed

    settings = {
        "distributed.admin.large-graph-warning-threshold": "1 TB",  # the sample is sent inside tasks
        "distributed.comm.timeouts.connect": f"{CONNECT_TIMEOUT_SECONDS}s",
    }
    with dask.config.set(settings):
        _check_scheduler(address)
        with distributed.Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False) as client:
            try:
                yield DaskExecutor(client, address, worker_device_name, create_cpu_device(thread_count))
            except distributed.KilledWorker:
                raise ClusterError(
                    f"{address}: several workers died on the same task. They may need more memory. {RESUME_HINT}"
                ) from None
            except (CancelledError, distributed.comm.CommClosedError, distributed.client.ClosedClientError):
                raise ClusterError(f"{address}: lost the connection to the scheduler. {RESUME_HINT}") from None


def _check_scheduler(address: str) -> None:
    """Raise `ClusterError` unless a scheduler answers at `address`. A `Client` would hang on the dashboard's port."""
    import distributed

    async def fetch_server_type() -> str:
        connection_args = distributed.Security().get_connection_args("client")
        async with distributed.rpc(address, connection_args=connection_args) as server:
            identity = await server.identity()
            return str(identity["type"])

    try:
        server_type = asyncio.run(asyncio.wait_for(fetch_server_type(), CONNECT_TIMEOUT_SECONDS))
        problem = "" if server_type == "Scheduler" else f"it is a {server_type}"
    except Exception as error:  # an unknown server can cause any exception
        problem = str(error) or "no response. Pass the tcp:// address that it printed, not its dashboard's"
    if problem:
        raise ClusterError(f"{address}: cannot reach a Dask scheduler there: {problem}.")


class DaskExecutor(Executor):
    """Runs tasks through `client`, which is connected to `address`, on each worker's device `worker_device_name`.

    `device` is the local one. Workers are awaited only when there is a task, so data errors are reported immediately.
    """

    is_local = False

    def __init__(self, client: "Client", address: str, worker_device_name: str, device: Device) -> None:
        super().__init__(device)
        self._client = client
        self._address = address
        self.worker_device_name = worker_device_name
        self._device_descriptions: set[str] = set()

    @property
    def thread_count(self) -> int:
        """The current number of worker threads, or 1 if there are none."""
        return sum(self._client.nthreads().values()) or 1

    @property
    def description(self) -> str:
        return f"Dask cluster of {' and '.join(sorted(self._device_descriptions))}, {self.thread_count} threads"

    def check_workers(self) -> None:
        """On the first call, verify each connected worker's code version, device and access to one image.

        Workers that join later are covered too, because every task repeats these checks on its own worker.
        """
        if self._device_descriptions:
            return
        self._wait_for_worker()
        if self._metadata_by_path:
            path, metadata = next(iter(self._metadata_by_path.items()))
            self._run_on_each_worker(dask_worker.check_image, path.absolute(), metadata.digest)
        descriptions = self._run_on_each_worker(dask_worker.describe_device, self.worker_device_name)
        self._device_descriptions = set(descriptions) or {"workers"}
        log.info("Workers: %s", self.description)

    def map_items(self, task: Task, source: Source, calls: Sequence[Call]) -> Iterator[Any]:
        """Yield the result of `task` for each of `calls`, in order. The workers load the inputs with `source`."""
        runner = self.submit_task(partial(dask_worker.TaskRunner, task, source, self.worker_device_name))
        thread_count = self.thread_count
        batch_size = int(np.clip(len(calls) // (MIN_TASKS_PER_THREAD * thread_count), 1, MAX_IMAGES_PER_BATCH))
        pending: deque[Future] = deque()
        for batch_index, start in enumerate(range(0, len(calls), batch_size)):
            batch = calls[start : start + batch_size]
            absolute_calls = [(path.absolute(), *arguments) for path, *arguments in batch]
            digests = self._get_digests(batch)
            run_batch = partial(dask_worker.TaskRunner.run_batch, calls=absolute_calls, digests=digests)
            pending.append(self.submit_task(run_batch, runner))
            if batch_index % (MAX_PENDING_BATCHES_PER_THREAD * thread_count) == 0:
                thread_count = self.thread_count  # workers may have joined or left
            if len(pending) > MAX_PENDING_BATCHES_PER_THREAD * thread_count:
                yield from self.wait_for_result(pending.popleft())
        while pending:
            yield from self.wait_for_result(pending.popleft())

    @contextmanager
    def distribute_sample(self, blocks: list[Array]) -> Iterator[DescriptorSample]:
        """Send the row `blocks` to the workers as shards, which they keep while the context is open."""
        max_blocks_per_shard = max(MAX_SHARD_ROWS // len(blocks[0]), 1)
        balanced_block_count = len(blocks) // (MIN_TASKS_PER_THREAD * self.thread_count)
        blocks_per_shard = int(np.clip(balanced_block_count, 1, max_blocks_per_shard))
        create_shard = partial(dask_worker.Shard, device_name=self.worker_device_name)
        shards = [
            self.submit_task(create_shard, np.concatenate(blocks[start : start + blocks_per_shard]))
            for start in range(0, len(blocks), blocks_per_shard)
        ]
        try:
            yield _DistributedSample(blocks, shards, self)
        finally:
            shards.clear()

    def submit_task(self, function: partial, *arguments: "Future | np.ndarray") -> "Future":
        """Submit `function(*arguments)`. Dask copies a large array less often as an argument than inside `function`."""
        name = function.func.__qualname__.replace(".", "-")
        return self._client.submit(_wrap_with_version_check(function), *arguments, key=f"{name}-{uuid4().hex}")

    def wait_for_result(self, future: "Future") -> Any:
        """Return the result of `future`. If all workers leave in the meantime, wait for a new one."""
        while True:
            try:
                return future.result(timeout=WORKER_POLL_TIMEOUT_SECONDS)
            except ImportError as error:
                raise ClusterError(f"{self._address}: a worker cannot run the task: {error}") from None
            except TimeoutError:
                if future.status == "error":
                    raise
                self._wait_for_worker()

    def _wait_for_worker(self) -> None:
        """Block until the cluster has a worker. There is no timeout, because a job queue can delay them for hours."""
        if not self._client.nthreads():
            log.warning("%s has no workers. Waiting for one; Ctrl-C stops.", self._address)
            self._client.wait_for_workers(1)

    def _run_on_each_worker[Result](self, function: Callable[..., Result], *arguments: object) -> Iterable[Result]:
        """Return `function(*arguments)` from every connected worker. Raises `ClusterError` if one of them fails."""
        result_by_worker = self._client.run(_wrap_with_version_check(partial(function, *arguments)), on_error="return")
        for worker_address, result in result_by_worker.items():
            if isinstance(result, Exception):
                raise ClusterError(f"Worker {worker_address}: {result}")
        return result_by_worker.values()


def _wrap_with_version_check(function: partial) -> Callable[..., Any]:
    """Return a wrapper that unpickles and calls `function` only on a worker with the same vocfv code as this process.

    The wrapper is pickled by value, so the scheduler does not need vocfv. It must not refer to this module's globals.
    """
    import cloudpickle

    pickled_function = cloudpickle.dumps(function)
    client_version = f"vocfv {dask_worker.get_code_version()}"

    def call_if_same_version(*arguments: Any) -> Any:
        import pickle
        import socket

        try:
            from voc_fv.workflow.executors.dask_worker import get_code_version

            worker_version = f"vocfv {get_code_version()}"
        except ImportError:
            worker_version = "no compatible vocfv"
        if worker_version != client_version:
            raise ImportError(
                f"{socket.gethostname()} has {worker_version}, and this is {client_version}. Install the same on both."
            )
        return pickle.loads(pickled_function)(*arguments)

    return call_if_same_version


class _DistributedSample(DescriptorSample):
    """A sample whose E step runs on the workers that hold `shards`. An iteration transfers only parameters and sums."""

    def __init__(self, blocks: list[Array], shards: list["Future"], executor: DaskExecutor) -> None:
        super().__init__(blocks, executor.device)
        self._shards = shards
        self._executor = executor

    def compute_statistics(self, vocabulary: Vocabulary) -> PosteriorStatistics:
        """Return the sufficient statistics of the sample under `vocabulary`, summed over the shards."""
        executor = self._executor
        create_scorer = partial(dask_worker.VocabularyScorer, vocabulary, self.use_float64, executor.worker_device_name)
        scorer = executor.submit_task(create_scorer)
        compute_statistics = partial(dask_worker.Shard.compute_statistics)
        partial_sums = [executor.submit_task(compute_statistics, shard, scorer) for shard in self._shards]
        # Reduce on the workers, so that the client's bandwidth does not limit a large cluster.
        sum_statistics = partial(dask_worker.sum_statistics)
        while len(partial_sums) > REDUCTION_FAN_IN:
            partial_sums = [
                executor.submit_task(sum_statistics, *partial_sums[start : start + REDUCTION_FAN_IN])
                for start in range(0, len(partial_sums), REDUCTION_FAN_IN)
            ]
        return dask_worker.sum_statistics(*map(executor.wait_for_result, partial_sums))
