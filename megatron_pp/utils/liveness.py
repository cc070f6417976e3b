"""Lets long work show the watchdog that it is slow, and not hung.

Any layer may call `note_progress` after a piece of work, such as a micro-batch or a chunk of a file. The call counts
for the thread that makes it, so a background save or upload cannot hide a step that hangs. On a thread that nobody
watches, it does nothing.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")

_MOST_EVENTS = 4096  # more than a GPU's queue of launches holds
_POLL_SECONDS = 0.25

_this_thread = threading.local()


class ProgressCounter:
    """Counts the pieces of work of one thread. Another thread may read `count`, and call `poll_gpu`."""

    def __init__(self, limit: Callable[[str], AbstractContextManager[object]] = contextlib.nullcontext) -> None:
        """`limit` makes the context that `limited` returns on that thread."""
        self.count = 0
        self.limit = limit
        self._events: deque[Any] = deque(maxlen=_MOST_EVENTS)

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        """Counts the progress that the calling thread notes in the body."""
        outer = _current_counter()
        _this_thread.counter = self
        try:
            yield
        finally:
            _this_thread.counter = outer

    def note(self, device: torch.device | None = None) -> None:
        self.count += 1
        if device is not None and device.type == "cuda":
            event = torch.cuda.Event()
            event.record()
            self._events.append(event)

    def start_over(self) -> None:
        """Counts the start of a task, and forgets the GPU's work for the one before."""
        self.count += 1
        self._events = deque(maxlen=_MOST_EVENTS)

    def poll_gpu(self) -> bool:
        """Returns whether the GPU has finished any noted work since the last call. It never waits for the GPU."""
        events = self._events
        has_advanced = False
        with contextlib.suppress(RuntimeError):  # a failed GPU makes no progress, and the training thread reports it
            while events:
                with torch.cuda.device(events[0].device):  # else this thread would start a context on GPU 0
                    if not events[0].query():
                        break
                events.popleft()
                has_advanced = True
        return has_advanced

    def result_of(self, future: Future[Result]) -> Result:
        """Returns the result of the work that this counter counts. While it waits, that progress is the caller's
        too."""
        seen = self.count
        while not wait([future], _POLL_SECONDS).done:
            if self.count != seen:
                seen = self.count
                note_progress()
        return future.result()


def note_progress(device: torch.device | None = None) -> None:
    """Counts a piece of work. If it was only queued on a GPU, name the `device`: it counts again when that is done."""
    if counter := _current_counter():
        counter.note(device)


def limited(task: str) -> AbstractContextManager[object]:
    """Marks work that notes its progress, and may outlast PyTorch's limit on a collective. Every rank enters it.

    The watchdog's limit on progress then holds in the body, also during start-up, in place of PyTorch's.
    """
    counter = _current_counter()
    return counter.limit(task) if counter else contextlib.nullcontext()


def _current_counter() -> ProgressCounter | None:
    return getattr(_this_thread, "counter", None)
