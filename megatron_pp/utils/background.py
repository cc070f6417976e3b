"""Runs work that waits on a network in threads. Unlike an executor's, they are daemons, and never delay an exit."""

import collections
import contextlib
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ALL_COMPLETED, FIRST_EXCEPTION, Future, wait
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_THREADS = 32


def in_background(action: Callable[[], Result]) -> Future[Result]:
    """Starts `action` on a new thread, and returns the future of its result."""
    future: Future[Result] = Future()

    def work() -> None:
        try:
            future.set_result(action())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, name="background", daemon=True).start()
    return future


def one_by_one(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    return [function(item) for item in items]


def concurrently(
    function: Callable[[Item], Result], items: Sequence[Item], at_once: int | None = None, lets_others_end: bool = False
) -> list[Result]:
    """Calls `function` on up to `at_once` items at a time, and returns the results in the order of `items`.

    After an error, no further item is begun. The error is raised at once, or with `lets_others_end` when the calls that
    are under way have ended. Calls that write need that, or they might still be writing while their caller cleans up or
    tries again.
    """
    if len(items) < 2:
        return one_by_one(function, items)
    waiting = collections.deque(enumerate(items))
    results = {}

    def take() -> tuple[int, Item] | None:
        with contextlib.suppress(IndexError):
            return waiting.popleft()
        return None

    def work() -> None:
        try:
            for number, item in iter(take, None):
                results[number] = function(item)
        finally:
            waiting.clear()

    try:
        workers = [in_background(work) for _ in items[: at_once or _THREADS]]
        for worker in wait(workers, return_when=ALL_COMPLETED if lets_others_end else FIRST_EXCEPTION).done:
            worker.result()
    finally:
        waiting.clear()  # the caller may have been interrupted
    return [results[number] for number in range(len(items))]
