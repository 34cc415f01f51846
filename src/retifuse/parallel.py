"""Work on many files at once. Threads suffice: Pillow, OpenCV and hashlib release the GIL."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import cv2

T = TypeVar("T")
R = TypeVar("R")
MAX_WORKERS = 16
_limit: int | None = None


def usable_cores() -> int:
    """Return the number of cores, respecting a container's quota and the process's affinity."""
    return min(cv2.getNumberOfCPUs(), _limit or sys.maxsize)


def limit_cores(count: int) -> None:
    """Limit this process to `count` cores, for workers that share a machine."""
    global _limit
    _limit = count
    cv2.setNumThreads(count)


def map_in_order(function: Callable[[T], R], items: Iterable[T], ahead: int = 4) -> Iterator[R]:
    """Run `map` on threads. At most `ahead` results wait for each thread, to bound memory."""
    workers = min(usable_cores(), MAX_WORKERS)
    pending: deque[Future[R]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > ahead * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
