"""Stops a run gracefully at a signal, a preemption or a time limit, so that it saves a checkpoint first.

Any rank may get a request to stop, at any moment. A signal handler only notes it. After a step the ranks all-reduce
their requests, so all of them save and stop after the same step.
"""

import contextlib
import enum
import os
import select
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any, Self

from megatron_pp.distributed.job_folder import is_told_to_stop
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.distributed.process import current_place, has_launcher, started_by_torchrun
from megatron_pp.errors import TrainingError, TrainingStopped

_SAME_KEYSTROKE_SECONDS = 0.5  # a launcher may pass on a signal that its whole process group also got


class SavedAndInterrupted(KeyboardInterrupt):
    """The KeyboardInterrupt of a Ctrl-C, which was held back until every rank had saved."""


class Reason(enum.IntEnum):
    """A reason to stop. If ranks have different ones the highest wins, so an interrupt outranks a time limit."""

    NONE = 0
    STORE_DOWN = enum.auto()
    BUDGET = enum.auto()
    WARNING = enum.auto()
    LAUNCHER_GONE = enum.auto()
    SIGHUP = enum.auto()
    SIGTERM = enum.auto()
    CALLBACK = enum.auto()
    INTERRUPT = enum.auto()

    def __str__(self) -> str:
        return {
            Reason.STORE_DOWN: "the store of its data is down",
            Reason.BUDGET: "trainer_cfg.exit_after_minutes is spent",
            Reason.WARNING: "warned of a time limit or preemption",
            Reason.LAUNCHER_GONE: "torchrun is gone" if started_by_torchrun() else "the launcher is gone",
            Reason.SIGHUP: "got SIGHUP",
            Reason.SIGTERM: "got SIGTERM",
            Reason.CALLBACK: "a callback asked for it",
            Reason.INTERRUPT: "interrupted",
        }.get(self, "")


@contextlib.contextmanager
def shielding_child_processes() -> Iterator[None]:
    """Blocks the stop signals in the child processes that the body starts.

    A signal to the whole job would otherwise kill a compiler in mid-pass, and the run with it. Children inherit this
    thread's signal mask, while this process still gets its signals through its other threads.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class StopRequests:
    """A context manager that collects this rank's requests to stop, and lets all ranks agree on them.

    If they have agreed to stop, leaving it raises TrainingStopped or SavedAndInterrupted, unless a callback asked for
    the stop. Signals are caught only on the main thread, and their handlers are put back afterwards.
    """

    def __init__(self, budget_minutes: float | None) -> None:
        self.agreed = Reason.NONE
        """The reason that the ranks last agreed on."""
        self._requested = Reason.NONE
        self._interrupted_at = 0.0
        self._deadline = time.monotonic() + 60 * (budget_minutes or float("inf"))
        self._launcher = os.getppid() if has_launcher() else None
        self._handlers: dict[int, Any] = {}
        self.is_elastic = False
        """This is true if the other nodes should go on when one is told to leave."""

    def __enter__(self) -> Self:
        self._catch(signal.SIGUSR1, lambda *_: self.request(Reason.WARNING))
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if error is not None or self.agreed in (Reason.NONE, Reason.CALLBACK):
            return
        if self.is_elastic and self.agreed in (Reason.SIGTERM, Reason.SIGHUP, Reason.LAUNCHER_GONE):
            # A torchrun whose workers succeed takes the run for finished.
            raise TrainingError(
                f"saved and stopped ({self.agreed})",
                advice="the status is 1 so that the nodes which are left go on",
                is_transient=True,
            )
        raise SavedAndInterrupted if self.agreed is Reason.INTERRUPT else TrainingStopped(str(self.agreed))

    def defer_signals(self) -> None:
        """Turns SIGTERM, SIGHUP and Ctrl-C into requests to stop, from now on.

        Call it when training starts. Until then there is nothing to save, so they end the process as usual.
        """
        self._catch(signal.SIGTERM, lambda *_: self.request(Reason.SIGTERM))
        self._catch(signal.SIGINT, self._interrupt)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            self._catch(signal.SIGHUP, self._hang_up)

    def request(self, reason: Reason) -> None:
        """Notes a reason to stop on this rank. The other ranks learn of it at the next `agree`."""
        self._requested = max(self._requested, reason)

    def agree(self, mesh: Mesh) -> Reason:
        """Returns the highest reason to stop that any rank has. Every rank calls it after the same steps."""
        return self.agree_along_with(mesh, False)[0]

    def agree_along_with(self, mesh: Mesh, flag: bool) -> tuple[Reason, bool]:
        """Does what `agree` does, and learns in the same collective whether `flag` is set on any rank."""
        if time.monotonic() >= self._deadline:
            self.request(Reason.BUDGET)
        if mesh.rank == 0 and is_told_to_stop():
            self.request(Reason.WARNING)
        # SIGUSR1 kills a plain torchrun, and never reaches its workers.
        if self._launcher not in (None, os.getppid()):
            self.request(Reason.LAUNCHER_GONE)
        reason, is_set_anywhere = mesh.all_reduce_max(self._requested, flag)
        self.agreed = Reason(int(reason))
        return self.agreed, bool(is_set_anywhere)

    def _catch(self, number: int, handler: Any) -> None:
        if threading.current_thread() is threading.main_thread():
            self._handlers[number] = signal.signal(number, handler)

    def _hang_up(self, *_: object) -> None:
        """Handles SIGHUP. It discards output whose terminal is gone, as a failed `print` would end the run unsaved."""
        self.request(Reason.SIGHUP)
        outputs = select.poll()
        for descriptor in (1, 2):
            outputs.register(descriptor, select.POLLHUP | select.POLLERR)
        with open(os.devnull, "w") as nowhere:
            for descriptor, _events in outputs.poll(0):
                os.dup2(nowhere.fileno(), descriptor)

    def _interrupt(self, *_: object) -> None:
        """Handles Ctrl-C. The first one requests a stop, and a second one quits at once."""
        if self._requested is not Reason.INTERRUPT:
            self._requested = Reason.INTERRUPT
            self._interrupted_at = time.monotonic()
            if current_place().local_rank == 0:
                with contextlib.suppress(OSError):  # not print, which the signal may have interrupted
                    os.write(2, b"saving after this step; Ctrl-C again quits at once\n")
        elif time.monotonic() - self._interrupted_at > _SAME_KEYSTROKE_SECONDS:
            raise KeyboardInterrupt
