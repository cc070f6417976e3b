"""Runs the watchdog, which detects a dead, frozen or hung rank, names it, and aborts the job.

A collective that waits for a lost rank cannot be interrupted, and its own timeout says nothing of the cause. So the
ranks are also joined in a tree of plain sockets (heartbeat_sockets.py), in which each watches its parent and children:

- A socket that closes means that the rank has died.
- A rank that sends no heartbeat for `heartbeat_timeout` has frozen. A thread on each rank sends heartbeats that carry
  its stack, since a lost rank cannot be asked for one. A process beside the rank sends plain ones, which need no GIL
  (heartbeat_process.py).
- If no rank makes progress for `step_timeout`, the job hangs. One rank's time would not do, since a healthy rank may
  wait for the others for most of a step. Each rank counts its pieces of work (utils/liveness.py). Heartbeats carry the
  sums up the tree and back down, and any change restarts the clock. While that clock runs, PyTorch's own timeout on
  collectives is lifted.
- A rank that raises an error sends it up the tree. Rank 0 waits a moment, since a death elsewhere may be the cause.

The rank that finds a reason to abort sends it to its neighbours, which pass it on. One rank on each node prints it
(abort_reasons.py), and every rank exits with status 1.
"""

import contextlib
import itertools
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import NamedTuple, Self

import psutil

from megatron_pp.config.trainer import TrainerConfig
from megatron_pp.distributed.job_folder import tell_script_of_nodes
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.errors import MegatronPPError
from megatron_pp.fault_tolerance.signals import shielding_child_processes
from megatron_pp.fault_tolerance.watchdog import abort_reasons
from megatron_pp.fault_tolerance.watchdog.abort_reasons import AbortReason, Member, Stack, StackGroup
from megatron_pp.fault_tolerance.watchdog.heartbeat_process import HeartbeatProcess
from megatron_pp.fault_tolerance.watchdog.heartbeat_sockets import HeartbeatSockets, children_of, parent_of
from megatron_pp.utils.liveness import ProgressCounter

_SLOW_FACTOR = 10  # a task that compiles or saves gets this many times `step_timeout`
_LONGEST_PERIOD = 0.25  # the most seconds between two heartbeats
_QUIET_SHARE = 0.02  # the GPU is polled for progress only after this share of `step_timeout` has passed without any
_CAUSE_SECONDS = 0.5  # news of a dead rank may come this long after the errors that it caused on its peers
_UNWIND_SECONDS = 5  # a rank that raised an error gets this long to leave the run by itself
_MIN_COLLECTIVE_SECONDS = 30 * 60  # start-up has no other limit
_MAX_COLLECTIVE_SECONDS = 7 * 24 * 3600


def collective_timeout(cfg: TrainerConfig) -> timedelta:
    """Returns the timeout of collectives where the watchdog sets none, as in start-up.

    NCCL's default of ten minutes would be too short.
    """
    seconds = (cfg.step_timeout or math.inf) * (_SLOW_FACTOR + 1)
    return timedelta(seconds=min(max(seconds, _MIN_COLLECTIVE_SECONDS), _MAX_COLLECTIVE_SECONDS))


class _Task(NamedTuple):
    """The work that the trainer is doing, and how long it may go without progress."""

    name: str
    seconds: float


class Watchdog:
    """A context manager that watches the job from a background thread. Every rank enters it.

    A stuck collective cannot be interrupted, so an abort ends the process, with status 1.
    """

    def __init__(self, cfg: TrainerConfig, mesh: Mesh) -> None:
        self._cfg = cfg
        self._mesh = mesh
        self._heartbeat_timeout = cfg.heartbeat_timeout or math.inf
        shortest = min(self._heartbeat_timeout, cfg.step_timeout or math.inf)
        self._period = min(shortest / 5, _LONGEST_PERIOD)
        self._parent = parent_of(mesh.rank)
        self._children = children_of(mesh.rank, mesh.world_size)
        self._heartbeat_process: HeartbeatProcess | None = None
        self._longest_tick = shortest / 3
        """The clock advances by at most this much at a time, so that a suspension of the whole job does not count."""
        self._task = _Task("start-up", math.inf)
        self._progress = ProgressCounter(self._limiting)
        self._counting = contextlib.ExitStack()
        self._lifted_timeouts: contextlib.ExitStack | None = None
        self._trainer_thread = threading.get_ident()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._leaving = threading.Event()
        self._own_failure: AbortReason | None = None
        self._failure: AbortReason | None = None
        """The first error that this rank raised or heard of. It becomes the abort reason at `_failure_due`."""
        self._failure_due = math.inf
        self._abort_reason: AbortReason | None = None
        self._failed_unexpectedly = False
        self.on_abort: Callable[[str, bool], None] = lambda text, reports_for_node: None
        """This is called with the message at an abort, and gets half a second before the process ends."""

    def expect(self, task: str, is_slow: bool = False) -> None:
        """Begins a task under `step_timeout`. A slow task, one that compiles or writes, gets ten times as long."""
        self._begin(_Task(task, (self._cfg.step_timeout or math.inf) * (_SLOW_FACTOR if is_slow else 1)))

    def relax(self, task: str) -> None:
        """Begins a task that has no timeout, during which only heartbeats are checked."""
        self._begin(_Task(task, math.inf))

    @contextlib.contextmanager
    def _limiting(self, task: str) -> Iterator[None]:
        """Treats its body as a slow task. Inside another task with a limit, it keeps that one's name."""
        outer = self._task
        self.expect(outer.name if outer.seconds < math.inf else task, is_slow=True)
        try:
            yield
        finally:
            self._begin(outer)

    def _begin(self, task: _Task) -> None:
        self._progress.start_over()  # first, so that a shorter limit never meets the old clock
        self._task = task
        if self._heartbeat_process:
            self._heartbeat_process.allow(*task)
            self._lift_timeouts(task.seconds < math.inf)

    def _lift_timeouts(self, lift: bool) -> None:
        """Lifts PyTorch's timeout on collectives, which knows nothing of progress, or puts it back."""
        if lift and self._lifted_timeouts is None:
            self._lifted_timeouts = contextlib.ExitStack()
            self._lifted_timeouts.enter_context(self._mesh.waiting_up_to(timedelta(seconds=_MAX_COLLECTIVE_SECONDS)))
        elif not lift and self._lifted_timeouts is not None:
            self._lifted_timeouts.close()
            self._lifted_timeouts = None

    def __enter__(self) -> Self:
        self._members = self._mesh.gather(Member.me(self._mesh.rank))
        self._me = self._members[self._mesh.rank]
        self._node_members = [member for member in self._members if member.node == self._me.node]
        self._sockets = HeartbeatSockets()
        if self._cfg.heartbeat_timeout and self._mesh.world_size > 1:
            self._sockets.connect(self._mesh, [member.node for member in self._members])
            with shielding_child_processes():
                self._heartbeat_process = HeartbeatProcess(
                    self._sockets.descriptors(), self._period, self._longest_tick, str(self._me)
                )
        self._stack_groups: dict[int, list[StackGroup]] = {}
        """The stacks of each child and of the ranks under it."""
        self._stacks: dict[int, Stack] = dict.fromkeys(self._sockets, ())
        self._heard_at = dict.fromkeys(self._sockets, 0.0)
        self._counts = dict.fromkeys(self._sockets, 0)
        """The sum of progress that each neighbour last sent."""
        self._finished_on_gpu = self._job_count = 0
        self._clock = self._progressed_at = 0.0
        self._ticked_at = time.monotonic()
        self._counting.enter_context(self._progress.counting())
        self._thread.start()
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        is_local_error = isinstance(error, Exception) and not getattr(error, "on_every_rank", False)
        is_aborting = self._abort_reason is not None
        if error is not None and is_local_error:
            self._own_failure = abort_reasons.failed(self._me, error)
            self._failed_unexpectedly = not isinstance(error, MegatronPPError)
        self._leaving.set()
        self._sockets.wake()
        self._thread.join()
        if self._heartbeat_process:
            self._heartbeat_process.close()
        self._sockets.close()
        self._counting.close()
        self._lift_timeouts(False)
        if (
            error is not None
            and is_local_error
            and not isinstance(error, MegatronPPError)
            and self._mesh.world_size > 1
        ):
            if is_aborting:
                raise SystemExit(1) from error
            error.add_note(f"raised on {self._me}")

    def _watch(self) -> None:
        """Runs in the watchdog's thread, until this rank leaves the run or the job is aborted."""
        self._abort_reason = self._await_abort_reason()
        if self._abort_reason is None:
            self._sockets.send({"leaving": True})
        else:
            self._sockets.send({"abort": self._abort_reason})
            self._abort(self._abort_reason)

    def _await_abort_reason(self) -> AbortReason | None:
        """Sends and checks heartbeats until there is a reason to abort. Returns None if this rank leaves first."""
        next_heartbeat = 0.0
        while True:
            if self._leaving.is_set():
                if self._own_failure is None or not self._sockets:
                    return None
                self._note_failure(self._own_failure)
            if reason := self._listen(until=min(next_heartbeat, self._failure_due)):
                return reason
            if self._clock >= self._failure_due:
                return self._failure
            if self._clock >= next_heartbeat:
                next_heartbeat = self._clock + self._period
                if reason := self._send_heartbeat():
                    return reason

    def _send_heartbeat(self) -> AbortReason | None:
        """Sends one heartbeat to each neighbour, and checks the deadlines."""
        task = self._task
        subtree_count = self._count_progress()
        stack = abort_reasons.stack_of(self._trainer_thread)
        own_group = StackGroup(stack, 1, [self._me.rank])
        groups = abort_reasons.merged([own_group, *itertools.chain(*self._stack_groups.values())])
        self._sockets.send({"stack": stack, "groups": groups, "count": subtree_count}, to=[self._parent], may_drop=True)
        self._sockets.send({"stack": stack, "count": self._job_count}, to=self._children, may_drop=True)
        return self._check_deadlines(task, groups, is_overdue=self._clock - self._progressed_at > task.seconds)

    def _count_progress(self) -> int:
        """Restarts the clock if any rank has made progress. Returns the count of this rank and of those under it."""
        is_quiet = self._clock - self._progressed_at > _QUIET_SHARE * (self._cfg.step_timeout or math.inf)
        if is_quiet and self._progress.poll_gpu():
            self._finished_on_gpu += 1
        own_count = self._progress.count + self._finished_on_gpu
        job_count = own_count + sum(self._counts.values())
        if job_count != self._job_count:
            self._job_count = job_count
            self._progressed_at = self._clock
            if self._heartbeat_process:
                self._heartbeat_process.restart_clock()
        return own_count + sum(count for rank, count in self._counts.items() if rank != self._parent)

    def _listen(self, until: float) -> AbortReason | None:
        """Handles the messages that arrive until the clock reads `until`. Returns any abort reason among them."""
        messages = self._sockets.receive(max(0, until - self._clock))
        now = time.monotonic()
        # Time for which the whole job was suspended counts against nobody.
        self._clock += min(now - self._ticked_at, self._longest_tick)
        self._ticked_at = now
        for rank, message in messages:
            if rank not in self._heard_at:
                continue
            if message is None:
                return abort_reasons.lost(
                    "died", [self._members[rank]], self._stacks[rank], f"during {self._task.name}"
                )
            self._heard_at[rank] = self._clock
            if "stack" in message:
                self._stacks[rank] = message["stack"]
                self._counts[rank] = message["count"]
                self._stack_groups[rank] = message.get("groups", [])
            elif "abort" in message:
                return AbortReason(*message["abort"])
            elif "failure" in message:
                self._note_failure(AbortReason(*message["failure"]))
            elif "leaving" in message:
                self._sockets.drop(rank)
                self._stack_groups.pop(rank, None)
                del self._heard_at[rank]
        return None

    def _note_failure(self, failure: AbortReason) -> None:
        """Passes the first error up the tree. Rank 0 aborts with it, unless a rank turns out to have died."""
        if self._failure is None:
            self._failure = failure
            self._sockets.send({"failure": failure}, to=[self._parent])
            self._failure_due = self._clock + (_UNWIND_SECONDS if self._me.rank else _CAUSE_SECONDS)

    def _check_deadlines(self, task: _Task, groups: list[StackGroup], is_overdue: bool) -> AbortReason | None:
        """Returns an abort reason if a neighbour has been silent for too long, or if the task is overdue.

        An overdue task shortens the allowed silence, so that a frozen rank is named as the cause of the hang.
        """
        limit = min(self._heartbeat_timeout, task.seconds / 2) if is_overdue else self._heartbeat_timeout
        if silent := sorted(rank for rank, at in self._heard_at.items() if self._clock - at > limit):
            key = "step_timeout" if is_overdue else "heartbeat_timeout"
            when = f"during {task.name} (trainer_cfg.{key}={getattr(self._cfg, key):g})"
            return abort_reasons.lost("silent", [self._members[rank] for rank in silent], self._stacks[silent[0]], when)
        if is_overdue and self._parent not in self._heard_at:  # only the root reports, as it has all stacks
            return abort_reasons.stalled(groups, self._members, task.name, task.seconds)
        return None

    def _abort(self, reason: AbortReason) -> None:
        """Prints the reason once on each node, and ends this process. A rank that raised an error prints its own."""
        failed_members = [member for member in self._node_members if member.rank in reason.failed_ranks]
        healthy = [member for member in self._node_members if member not in failed_members]
        reports_for_node = healthy[:1] == [self._me] and not (reason.kind == "failed" and failed_members)
        if reports_for_node or (reason.kind == "stalled" and not self._cfg.heartbeat_timeout):
            show_cursor = "\x1b[?25h\n" if os.isatty(2) else ""  # the progress bar hides it
            with contextlib.suppress(OSError):  # not print, whose lock the stuck thread may hold
                os.write(2, f"{show_cursor}error: {reason.text}\n".encode(errors="backslashreplace"))
        # This runs on a thread of its own, since a stuck file system may be why the job ends.
        reporter = threading.Thread(
            target=self._report_to_script_and_callback, args=(reason, reports_for_node), daemon=True
        )
        reporter.start()
        if reason.kind == "failed" and self._leaving.wait(_UNWIND_SECONDS):
            return reporter.join(_CAUSE_SECONDS)
        if reason.kind == "silent" and reports_for_node:
            for member in failed_members:
                _kill(member)
        time.sleep(_CAUSE_SECONDS)  # so that the abort reason outruns the errors that this exit causes
        os._exit(1)

    def _report_to_script_and_callback(self, reason: AbortReason, reports_for_node: bool) -> None:
        """Tells the SLURM script which nodes are to blame, and calls `on_abort`.

        An error of this package's names its own cause, so the node that raised one is not blamed.
        """
        is_own_unexpected_error = reason.failed_ranks == [self._me.rank] and self._failed_unexpectedly
        assigns_blame = is_own_unexpected_error if reason.kind == "failed" else reports_for_node
        if assigns_blame:
            nodes = {self._members[rank].node for rank in reason.failed_ranks}
            tell_script_of_nodes("blamed", nodes)
        self.on_abort(reason.text, reports_for_node)


def _kill(member: Member) -> None:
    """Kills a frozen process, which would not act on its launcher's SIGTERM and so would hold the job up."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(member.pid)
        if process.create_time() == member.started_at:  # in another container the number is another process's
            process.kill()
