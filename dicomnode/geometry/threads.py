"""Whole pieces of work side by side, such as the ROIs of a structure set."""

from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from functools import cached_property
from typing import Any, TypeVar

import torch

T = TypeVar("T")
R = TypeVar("R")
MOST_AT_ONCE = 4  # each has its own arrays in memory


def on_all_cores(work: Callable[[T], R], items: Iterable[T], most: int = MOST_AT_ONCE) -> Generator[R, None, None]:
    """`map` with a core for each item, for work that has too many small steps to share each among the cores.

    Only a few results are made ahead of the one that is read. Until it is exhausted or closed, the reader too has
    only its share of the threads.
    """
    threads = torch.get_num_threads()
    if (workers := min(threads, most, MOST_AT_ONCE)) < 2:
        yield from map(work, items)
        return
    ahead = list[Future[R]]()
    pool = ThreadPoolExecutor(workers, initializer=_take_threads, initargs=(threads // workers,))
    try:
        _take_threads(threads // workers)
        for item in items:
            ahead.append(pool.submit(work, item))
            if len(ahead) > workers:
                yield ahead.pop(0).result()
        while ahead:
            yield ahead.pop(0).result()
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)  # the last value that any thread has set is that of later threads


class remembered(cached_property[R]):
    """Without the one lock for all instances that Python 3.11 has. Two threads may both compute it."""

    def __init__(self, function: Callable[[Any], R]) -> None:
        super().__init__(function)
        self.lock = nullcontext()


def _take_threads(count: int) -> None:
    torch.get_num_threads()  # the first use in a thread sets its number, and would undo ours
    torch.set_num_threads(count)
