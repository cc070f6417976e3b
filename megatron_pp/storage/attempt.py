"""One attempt at a request to a store, which is abandoned if it stalls.

A driver may wait for ever on a frozen server, and cannot be interrupted. So each attempt runs on a thread of its own,
while its caller watches it. The attempt calls `report_progress` as it transfers bytes. That keeps the caller waiting,
and it ends an attempt that was abandoned, so that one which wakes up late does nothing more.
"""

import contextvars
from collections.abc import Callable
from concurrent.futures import wait
from typing import Generic, TypeVar

from megatron_pp.utils.background import in_background

Result = TypeVar("Result")

_TICK_SECONDS = 0.1
# A context variable, unlike a thread-local one, follows a call into the event loop of an asynchronous driver.
_current: contextvars.ContextVar["Attempt"] = contextvars.ContextVar("attempt")


class Abandoned(Exception):
    """The exception that ends an attempt for which nobody waits any longer."""


class Attempt(Generic[Result]):
    """An action that runs in the background, with the time since it last made progress (`silent_seconds`)."""

    def __init__(self, action: Callable[[], Result], on_progress: Callable[[int], object]) -> None:
        """Starts `action`. `on_progress` is called with the total of the bytes that it has transferred so far."""
        self._on_progress = on_progress
        self._bytes_moved = 0
        self._is_abandoned = False
        self.silent_seconds = 0.0
        self._future = in_background(lambda: self._run(action))

    def result(self, should_abandon: Callable[[], bool]) -> Result:
        """Returns or raises what the action did. Raises Abandoned if `should_abandon` says so before that."""
        try:
            while not wait([self._future], _TICK_SECONDS).done:
                # Ticks are counted, and not the clock, so that a suspension of the whole process is not a stall.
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
    """Reports that the current attempt has transferred `count` more bytes. Raises Abandoned if it was abandoned."""
    _current.get()._advance(count)


def stop_if_abandoned() -> None:
    report_progress(0)
