"""An order-preserving parallel map, with BLAS limited to one thread while it runs."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain, islice

from threadpoolctl import LibController, ThreadpoolController

PREFETCH_ITEMS_PER_WORKER = 3


def count_available_cores() -> int:
    """Return the number of CPU cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@lru_cache(maxsize=1)
def _find_blas_libraries(_imported_module_count: int) -> list[LibController]:
    """Return the loaded BLAS libraries. The search is slow, so the result is cached.

    `_imported_module_count` is only the cache key: importing a module, such as SciPy or faiss, may load another BLAS.
    """
    return ThreadpoolController().select(user_api="blas").lib_controllers


_saved_thread_counts: list[tuple[LibController, int]] = []
_limit_lock = threading.Lock()
_limit_reference_count = 0


@contextmanager
def limit_blas_to_one_thread() -> Iterator[None]:
    """Limit every loaded BLAS library to one thread within the `with` block.

    The limit is process-wide and reference-counted: the first caller to enter sets it, and the last to exit removes it.
    """
    global _limit_reference_count
    with _limit_lock:
        if not _limit_reference_count:
            # threadpoolctl's `limit` queries every library's details, which makes a small encoding 20% slower.
            libraries = _find_blas_libraries(len(sys.modules))
            _saved_thread_counts[:] = [(library, library.num_threads) for library in libraries]
            for library, _ in _saved_thread_counts:
                library.set_num_threads(1)
        _limit_reference_count += 1
    try:
        yield
    finally:
        with _limit_lock:
            _limit_reference_count -= 1
            if not _limit_reference_count:
                for library, thread_count in _saved_thread_counts:
                    library.set_num_threads(thread_count)


def map_in_order[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Iterator[Result]:
    """Yield `function(item)` for each of `items`, computed on `workers` threads with a bounded prefetch queue.

    Results are in input order, so a sum over them is bitwise identical for any value of `workers`.
    """
    remaining_items = iter(items)
    first_items = list(islice(remaining_items, 2))
    with limit_blas_to_one_thread():
        if workers == 1 or len(first_items) < 2:
            yield from map(function, chain(first_items, remaining_items))
            return
        pending_futures: deque[Future[Result]] = deque()
        pool = ThreadPoolExecutor(workers)
        try:
            for item in chain(first_items, remaining_items):
                pending_futures.append(pool.submit(function, item))
                if len(pending_futures) > PREFETCH_ITEMS_PER_WORKER * workers:
                    yield pending_futures.popleft().result()
            while pending_futures:
                yield pending_futures.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)
