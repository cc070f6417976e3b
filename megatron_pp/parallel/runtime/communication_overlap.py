"""Overlaps a forward with a backward, so that each computes while the other's communication is in flight.

A compiled graph cannot be paused, so the backward runs on a second thread. The two threads share a lock, and only the
one that holds it runs. It hands the lock over at fixed places, such as just before it would wait for a collective. So
the order of kernels and collectives is the same on every rank and in every run.
"""

import contextlib
import contextvars
import threading
import traceback
from collections.abc import Callable
from concurrent import futures
from types import CodeType, FrameType

import torch

HandOver = Callable[[], None]
"""A function that lets the other thread run until that one hands back or ends."""
Task = Callable[[HandOver], None]
"""A forward or a backward, which takes the function by which it hands over."""


class OverlapThreads:
    """Runs overlapped forwards and backwards. The second thread starts at the first use, and ends with this object."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._second_thread = futures.ThreadPoolExecutor(max_workers=1, thread_name_prefix="megatron_pp backward")

    def run(self, forward: Task, backward: Task) -> None:
        """Runs the two by turns until both have ended. If one fails, the other is cancelled.

        The forward stays on this thread, which has the caller's hooks and loss function.
        """
        lock = _HandOverLock()
        threads = torch.get_num_threads()
        accelerator = torch.get_device_module(self._device)
        stream = accelerator.current_stream(self._device)

        def run_backward_with_callers_settings() -> None:
            if torch.get_num_threads() != threads:
                torch.set_num_threads(threads)
            accelerator.set_device(self._device)
            with accelerator.stream(stream):
                lock.run(_BACKWARD, backward)

        # PyTorch's compiler keeps its settings in context variables.
        other = self._second_thread.submit(contextvars.copy_context().run, run_backward_with_callers_settings)
        try:
            lock.run(_FORWARD, forward)
        finally:
            futures.wait([other])
        other.result()


def where_it_runs(thread: int, frames: dict[int, FrameType]) -> FrameType:
    """Returns the innermost frame of `thread`, or that of the overlapped backward if `thread` is waiting for it."""

    def in_this_file(innermost: FrameType) -> list[CodeType]:
        return [frame.f_code for frame, _ in traceback.walk_stack(innermost) if frame.f_code.co_filename == __file__]

    if in_this_file(frames[thread])[:1] not in ([_HandOverLock._take.__code__], [OverlapThreads.run.__code__]):
        return frames[thread]
    return next((frame for other, frame in frames.items() if other != thread and in_this_file(frame)), frames[thread])


_FORWARD, _BACKWARD = 0, 1


class _Cancelled(BaseException):
    """Unwinds a thread whose partner has failed. If it went on, its collectives might match no other rank's."""


class _HandOverLock:
    """A lock that two threads hand to each other explicitly."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._holder = _BACKWARD  # it goes first, as it has little to do before its first collective
        self._one_has_ended = self._one_has_failed = False

    def run(self, own: int, task: Task) -> None:
        def hand_over() -> None:
            self._give(own)
            self._take(own)

        try:
            with contextlib.suppress(_Cancelled):
                self._take(own)
                task(hand_over)
        except BaseException:
            self._one_has_failed = True
            raise
        finally:
            with self._changed:
                self._one_has_ended = True
                self._changed.notify()

    def _give(self, own: int) -> None:
        with self._changed:
            self._holder = 1 - own
            self._changed.notify()

    def _take(self, own: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._holder == own or self._one_has_ended)
        if self._one_has_failed:
            raise _Cancelled
