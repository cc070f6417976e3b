"""Runs a forward and a backward by turns, so that each computes while the other's transfer travels.

A compiled graph cannot be paused, so the backward gets a thread. Only the strand that holds the baton runs, and it
hands that over at fixed places. So the order of kernels and collectives is the same on every rank and in every run.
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
"""Lets the other strand run until it hands back or ends."""
Strand = Callable[[HandOver], None]


class OverlapThreads:
    """The thread starts with the first pair, and ends with this object."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._second_thread = futures.ThreadPoolExecutor(max_workers=1, thread_name_prefix="megatron_pp backward")

    def run(self, forward: Strand, backward: Strand) -> None:
        """The forward stays on this thread, with the caller's hooks and loss. If one fails, the other is dropped."""
        baton, threads = _Baton(), torch.get_num_threads()
        accelerator = torch.get_device_module(self._device)
        stream = accelerator.current_stream(self._device)

        def as_the_caller() -> None:
            if torch.get_num_threads() != threads:
                torch.set_num_threads(threads)
            accelerator.set_device(self._device)
            with accelerator.stream(stream):
                baton.run(_BACKWARD, backward)

        # PyTorch's compiler keeps its settings in context variables.
        other = self._second_thread.submit(contextvars.copy_context().run, as_the_caller)
        try:
            baton.run(_FORWARD, forward)
        finally:
            futures.wait([other])
        other.result()


def where_it_runs(thread: int, frames: dict[int, FrameType]) -> FrameType:
    """The innermost frame of `thread`, or that of its pair's backward while it waits for that one."""

    def in_this_file(innermost: FrameType) -> list[CodeType]:
        return [frame.f_code for frame, _ in traceback.walk_stack(innermost) if frame.f_code.co_filename == __file__]

    if in_this_file(frames[thread])[:1] not in ([_Baton._take.__code__], [OverlapThreads.run.__code__]):
        return frames[thread]
    return next((frame for other, frame in frames.items() if other != thread and in_this_file(frame)), frames[thread])


_FORWARD, _BACKWARD = 0, 1


class _Dropped(BaseException):
    """Unwinds a strand whose partner has failed. Were it to go on, its collectives might match no other rank's."""


class _Baton:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._holder = _BACKWARD  # which has little to do before its first transfer
        self._one_has_ended = self._one_has_failed = False

    def run(self, own: int, strand: Strand) -> None:
        def hand_over() -> None:
            self._give(own)
            self._take(own)

        try:
            with contextlib.suppress(_Dropped):
                self._take(own)
                strand(hand_over)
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
            raise _Dropped
