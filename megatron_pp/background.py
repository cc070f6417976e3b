"""Work that waits on a network. Its threads are daemons, unlike an executor's, so none keeps the process alive."""

import collections
import contextlib
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_THREADS = 32


def in_background(action: Callable[[], Result]) -> Future[Result]:
    future: Future[Result] = Future()

    def work() -> None:
        try:
            future.set_result(action())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, name="data", daemon=True).start()
    return future


def one_by_one(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    return [function(item) for item in items]


def concurrently(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """The results in the order of `items`. The first error is raised at once, and no further item is begun."""
    if len(items) < 2:
        return one_by_one(function, items)
    waiting, results = collections.deque(enumerate(items)), {}

    def take() -> tuple[int, Item] | None:
        with contextlib.suppress(IndexError):
            return waiting.popleft()
        return None

    def work() -> None:
        for number, item in iter(take, None):
            results[number] = function(item)

    try:
        for worker in wait([in_background(work) for _ in items[:_THREADS]], return_when=FIRST_EXCEPTION).done:
            worker.result()
    finally:
        waiting.clear()
    return [results[number] for number in range(len(items))]
