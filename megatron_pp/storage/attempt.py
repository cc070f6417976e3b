"""One try of a request to a store, which is abandoned if it falls silent.

A driver may wait for ever on a frozen server, and cannot be interrupted. So each try runs on a thread of its own, while
its caller watches it. The try calls `report_progress` as its bytes move. That keeps the caller waiting, and it ends a
try that was abandoned, so that one which wakes up late does nothing more.
"""

import contextvars
from collections.abc import Callable
from concurrent.futures import wait
from typing import Generic, TypeVar

from megatron_pp.utils.background import in_background

Result = TypeVar("Result")

_TICK_SECONDS = 0.1
# A context variable, unlike a thread's own, follows a call into the event loop of an asynchronous driver.
_current: contextvars.ContextVar["Attempt"] = contextvars.ContextVar("attempt")


class Abandoned(Exception):
    """Nobody waits for this try any longer."""


class Attempt(Generic[Result]):
    def __init__(self, action: Callable[[], Result], on_progress: Callable[[int], object]) -> None:
        """Starts `action`. `on_progress` is called with the count of all bytes that it has moved so far."""
        self._on_progress = on_progress
        self._bytes_moved = 0
        self._is_abandoned = False
        self.silent_seconds = 0.0
        self._future = in_background(lambda: self._run(action))

    def result(self, should_abandon: Callable[[], bool]) -> Result:
        """Returns or raises what the action did. Raises Abandoned if `should_abandon` says so before that."""
        try:
            while not wait([self._future], _TICK_SECONDS).done:
                # Counted in ticks, so that the time for which the whole process was suspended is no silence.
                self.silent_seconds += _TICK_SECONDS
                if should_abandon():
                    raise Abandoned
            return self._future.result()
        finally:
            self._is_abandoned = True

    def _run(self, action: Callable[[], Result]) -> Result:
        _current.set(self)
        return action()

    def _advance(self, count: int) -> None:
        if self._is_abandoned:
            raise Abandoned
        if count:
            self.silent_seconds = 0.0
            self._bytes_moved += count
            self._on_progress(self._bytes_moved)


def report_progress(count: int) -> None:
    """Tells the calling try's watcher that `count` more bytes have moved. Raises Abandoned if it has given up."""
    _current.get()._advance(count)


def stop_if_abandoned() -> None:
    report_progress(0)
