"""Thread pools for work that releases the GIL: decoding, inference and network I/O."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor


def get_core_count() -> int:
    """Return SLIDEGRADE_THREADS if it is a positive integer, or else the number of usable CPU cores."""
    configured = os.environ.get("SLIDEGRADE_THREADS", "")
    if configured.isdecimal() and int(configured) > 0:
        return int(configured)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int
) -> Generator[Result, None, None]:
    """Yield `function(item)` in the order of `items`, from a thread pool.

    At most two calls for each thread are pending, which bounds the memory use.
    """
    pool = ThreadPoolExecutor(thread_count)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) >= 2 * thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        # Joins the running calls, so that the caller cannot close a slide that they still read.
        pool.shutdown(cancel_futures=True)
