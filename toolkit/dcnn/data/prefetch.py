"""Computing results ahead of their consumer, in threads that end with the iteration."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from typing import TypeVar

from dcnn.distributed import get_cores_per_rank

Item = TypeVar("Item")
Result = TypeVar("Result")

# This many workers decode faster than one GPU trains.
_MAX_DEFAULT_WORKERS = 16
_RESULTS_AHEAD_PER_THREAD = 12


def get_default_worker_count(local_world_size: int = 1) -> int:
    """Return one worker per core of this rank, up to 16, on a node with `local_world_size` ranks."""
    return min(get_cores_per_rank(local_world_size), _MAX_DEFAULT_WORKERS)


def prefetch(items: Iterable[Item], depth: int) -> Generator[Item, None, None]:
    """Yield `items`, evaluating the iterable `depth` items ahead of the consumer."""
    iterator = iter(items)
    pending = deque(islice(iterator, depth))
    for item in iterator:
        pending.append(item)
        yield pending.popleft()
    while pending:
        yield pending.popleft()


def map_in_threads(
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int, depth: int
) -> Generator[Result, None, None]:
    """Yield `function(item)` in order, computed up to `depth` items ahead.

    An exception is raised when its item is due. With `thread_count=0`, the consumer's thread does the work.
    """
    if not thread_count:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(thread_count, thread_name_prefix="dcnn-prefetch")
    try:
        with closing(prefetch((pool.submit(function, item) for item in items), depth)) as futures:
            for future in futures:
                yield future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def map_range(function: Callable[[int], Result], count: int, workers: int) -> Generator[Result, None, None]:
    """Yield `function(0)` to `function(count - 1)`, computed ahead in `workers` threads."""
    return map_in_threads(function, range(count), workers, _RESULTS_AHEAD_PER_THREAD * workers)
