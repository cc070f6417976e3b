"""Ends a job that has a dead, frozen or hung rank, and names it.

A thread on each rank sends a heartbeat that carries its stack, since a dead or frozen rank cannot be asked for one.
A process beside the rank sends a pulse, which does not need the GIL. Each rank watches its parent and children in a
tree, and whoever reaches a verdict (a reason to end the job) passes it on.

`step_timeout` limits the time in which no rank makes progress, since a healthy rank may wait for the others for most
of a step. Each rank counts its pieces of work (see utils/liveness.py). Heartbeats carry the sums up the tree and back down,
and any change starts the clock again. While that clock runs, PyTorch's own limit on a collective is lifted.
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

_SLOW_FACTOR = 10  # times `step_timeout`, for a task that compiles or saves
_LONGEST_PERIOD = 0.25
_QUIET_SHARE = 0.02  # of `step_timeout`: only after so long without progress is the GPU asked for its own
_CAUSE_SECONDS = 0.5  # to wait for word of a dead rank, which may come after the errors that it caused on its peers
_UNWIND_SECONDS = 5  # for a rank that raised an error to leave the run by itself
_LEAST_COLLECTIVE_SECONDS = 30 * 60  # start-up has no other limit
_MOST_COLLECTIVE_SECONDS = 7 * 24 * 3600


def collective_timeout(cfg: TrainerConfig) -> timedelta:
    """The limit wherever the watchdog has none, as in start-up. NCCL's default of ten minutes would be too short."""
    seconds = (cfg.step_timeout or math.inf) * (_SLOW_FACTOR + 1)
    return timedelta(seconds=min(max(seconds, _LEAST_COLLECTIVE_SECONDS), _MOST_COLLECTIVE_SECONDS))


class _Task(NamedTuple):
    name: str
    seconds: float


class Watchdog:
    """A stuck collective cannot be interrupted, so a verdict ends the process, with status 1."""

    def __init__(self, cfg: TrainerConfig, mesh: Mesh) -> None:
        self._cfg, self._mesh = cfg, mesh
        self._silence = cfg.heartbeat_timeout or math.inf
        shortest = min(self._silence, cfg.step_timeout or math.inf)
        self._period = min(shortest / 5, _LONGEST_PERIOD)
        self._parent, self._children = parent_of(mesh.rank), children_of(mesh.rank, mesh.world_size)
        self._pulse: HeartbeatProcess | None = None
        self._longest_tick = shortest / 3
        self._task = _Task("start-up", math.inf)
        self._progress = ProgressCounter(self._limiting)
        self._counting = contextlib.ExitStack()
        self._lifted_timeouts: contextlib.ExitStack | None = None
        self._trainer_thread = threading.get_ident()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._leaving = threading.Event()
        self._own_failure: AbortReason | None = None
        self._failure: AbortReason | None = None
        self._failure_due = math.inf
        self._verdict: AbortReason | None = None
        self._failed_by_surprise = False
        self.on_abort: Callable[[str, bool], None] = lambda text, speaks_for_its_node: None
        """Gets half a second before the process ends."""

    def expect(self, task: str, is_slow: bool = False) -> None:
        """Starts the clock of `step_timeout` again. A slow task is one that compiles or writes."""
        self._begin(_Task(task, (self._cfg.step_timeout or math.inf) * (_SLOW_FACTOR if is_slow else 1)))

    def relax(self, task: str) -> None:
        """Only heartbeats are checked from here on."""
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
        if self._pulse:
            self._pulse.allow(*task)
            self._lift_timeouts(task.seconds < math.inf)

    def _lift_timeouts(self, lift: bool) -> None:
        """Lifts PyTorch's limit on a collective, which knows nothing of progress, or puts it back."""
        if lift and self._lifted_timeouts is None:
            self._lifted_timeouts = contextlib.ExitStack()
            self._lifted_timeouts.enter_context(self._mesh.waiting_up_to(timedelta(seconds=_MOST_COLLECTIVE_SECONDS)))
        elif not lift and self._lifted_timeouts is not None:
            self._lifted_timeouts.close()
            self._lifted_timeouts = None

    def __enter__(self) -> Self:
        self._members = self._mesh.gather(Member.me(self._mesh.rank))
        self._me = self._members[self._mesh.rank]
        self._node_members = [member for member in self._members if member.node == self._me.node]
        self._links = HeartbeatSockets()
        if self._cfg.heartbeat_timeout and self._mesh.world_size > 1:
            self._links.connect(self._mesh, [member.node for member in self._members])
            with shielding_child_processes():
                self._pulse = HeartbeatProcess(
                    self._links.descriptors(), self._period, self._longest_tick, str(self._me)
                )
        self._stack_groups: dict[int, list[StackGroup]] = {}
        """The stacks of each child and of the ranks under it."""
        self._stacks: dict[int, Stack] = dict.fromkeys(self._links, ())
        self._heard_at = dict.fromkeys(self._links, 0.0)
        self._counts = dict.fromkeys(self._links, 0)
        """The sum of progress that each neighbour last sent."""
        self._finished_on_gpu = self._job_count = 0
        self._clock = self._progressed_at = 0.0
        self._ticked_at = time.monotonic()
        self._counting.enter_context(self._progress.counting())
        self._thread.start()
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        is_unshared = isinstance(error, Exception) and not getattr(error, "on_every_rank", False)
        follows_a_verdict = self._verdict is not None
        if error is not None and is_unshared:
            self._own_failure = abort_reasons.failed(self._me, error)
            self._failed_by_surprise = not isinstance(error, MegatronPPError)
        self._leaving.set()
        self._links.wake()
        self._thread.join()
        if self._pulse:
            self._pulse.close()
        self._links.close()
        self._counting.close()
        self._lift_timeouts(False)
        if error is not None and is_unshared and not isinstance(error, MegatronPPError) and self._mesh.world_size > 1:
            if follows_a_verdict:
                raise SystemExit(1) from error
            error.add_note(f"raised on {self._me}")

    def _watch(self) -> None:
        self._verdict = self._await_verdict()
        if self._verdict is None:
            self._links.send({"leaving": True})
        else:
            self._links.send({"verdict": self._verdict})
            self._carry_out(self._verdict)

    def _await_verdict(self) -> AbortReason | None:
        """Sends and checks heartbeats until there is a verdict. None if this rank leaves the run first."""
        next_beat = 0.0
        while True:
            if self._leaving.is_set():
                if self._own_failure is None or not self._links:
                    return None
                self._note_failure(self._own_failure)
            if verdict := self._listen(until=min(next_beat, self._failure_due)):
                return verdict
            if self._clock >= self._failure_due:
                return self._failure
            if self._clock >= next_beat:
                next_beat = self._clock + self._period
                if verdict := self._beat():
                    return verdict

    def _beat(self) -> AbortReason | None:
        """Sends one heartbeat to each neighbour, and checks the deadlines."""
        task = self._task
        subtree_count = self._count_progress()
        stack = abort_reasons.stack_of(self._trainer_thread)
        own_group = StackGroup(stack, 1, [self._me.rank])
        groups = abort_reasons.merged([own_group, *itertools.chain(*self._stack_groups.values())])
        self._links.send({"stack": stack, "groups": groups, "count": subtree_count}, to=[self._parent], may_drop=True)
        self._links.send({"stack": stack, "count": self._job_count}, to=self._children, may_drop=True)
        return self._check_deadlines(task, groups, is_overdue=self._clock - self._progressed_at > task.seconds)

    def _count_progress(self) -> int:
        """Restarts the clock if any rank has made progress. Returns the count of this rank and of those under it."""
        is_quiet = self._clock - self._progressed_at > _QUIET_SHARE * (self._cfg.step_timeout or math.inf)
        if is_quiet and self._progress.poll_gpu():
            self._finished_on_gpu += 1
        own_count = self._progress.count + self._finished_on_gpu
        job_count = own_count + sum(self._counts.values())
        if job_count != self._job_count:
            self._job_count, self._progressed_at = job_count, self._clock
            if self._pulse:
                self._pulse.restart_clock()
        return own_count + sum(count for rank, count in self._counts.items() if rank != self._parent)

    def _listen(self, until: float) -> AbortReason | None:
        news, now = self._links.receive(max(0, until - self._clock)), time.monotonic()
        # Time for which the whole job was suspended counts against nobody.
        self._clock, self._ticked_at = self._clock + min(now - self._ticked_at, self._longest_tick), now
        for rank, message in news:
            if rank not in self._heard_at:
                continue
            if message is None:
                return abort_reasons.lost(
                    "died", [self._members[rank]], self._stacks[rank], f"during {self._task.name}"
                )
            self._heard_at[rank] = self._clock
            if "stack" in message:
                self._stacks[rank], self._counts[rank] = message["stack"], message["count"]
                self._stack_groups[rank] = message.get("groups", [])
            elif "verdict" in message:
                return AbortReason(*message["verdict"])
            elif "failure" in message:
                self._note_failure(AbortReason(*message["failure"]))
            elif "leaving" in message:
                self._links.drop(rank)
                self._stack_groups.pop(rank, None)
                del self._heard_at[rank]
        return None

    def _note_failure(self, failure: AbortReason) -> None:
        """Passes the first error up the tree. Rank 0 makes it the verdict, unless a rank turns out to have died."""
        if self._failure is None:
            self._failure = failure
            self._links.send({"failure": failure}, to=[self._parent])
            self._failure_due = self._clock + (_UNWIND_SECONDS if self._me.rank else _CAUSE_SECONDS)

    def _check_deadlines(self, task: _Task, groups: list[StackGroup], is_overdue: bool) -> AbortReason | None:
        limit = min(self._silence, task.seconds / 2) if is_overdue else self._silence
        if silent := sorted(rank for rank, at in self._heard_at.items() if self._clock - at > limit):
            key = "step_timeout" if is_overdue else "heartbeat_timeout"
            when = f"during {task.name} (trainer_cfg.{key}={getattr(self._cfg, key):g})"
            return abort_reasons.lost("silent", [self._members[rank] for rank in silent], self._stacks[silent[0]], when)
        if is_overdue and self._parent not in self._heard_at:  # the root has everyone's stack, so it speaks if it can
            return abort_reasons.stalled(groups, self._members, task.name, task.seconds)
        return None

    def _carry_out(self, verdict: AbortReason) -> None:
        """Prints the verdict once on each node, and ends this process. A rank that raised an error prints its own."""
        culprits = [member for member in self._node_members if member.rank in verdict.culprits]
        healthy = [member for member in self._node_members if member not in culprits]
        reports = healthy[:1] == [self._me] and not (verdict.kind == "failed" and culprits)
        if reports or (verdict.kind == "stalled" and not self._cfg.heartbeat_timeout):
            show_cursor = "\x1b[?25h\n" * os.isatty(2)  # the progress bar hides it
            with contextlib.suppress(OSError):  # not print, whose lock the stuck thread may hold
                os.write(2, f"{show_cursor}error: {verdict.text}\n".encode(errors="backslashreplace"))
        # On a thread of its own, since a stuck file system may be why the job ends.
        telling = threading.Thread(target=self._leave_word, args=(verdict, reports), daemon=True)
        telling.start()
        if verdict.kind == "failed" and self._leaving.wait(_UNWIND_SECONDS):
            return telling.join(_CAUSE_SECONDS)
        if verdict.kind == "silent" and reports:
            for member in culprits:
                _kill(member)
        time.sleep(_CAUSE_SECONDS)  # so that the verdict outruns the errors that this exit causes
        os._exit(1)

    def _leave_word(self, verdict: AbortReason, speaks_for_its_node: bool) -> None:
        """An error of this package's has a cause that it names, so the node that raised it is not to blame."""
        is_own_surprise = verdict.culprits == [self._me.rank] and self._failed_by_surprise
        if is_own_surprise if verdict.kind == "failed" else speaks_for_its_node:
            nodes = {self._members[rank].node for rank in verdict.culprits}
            tell_script_of_nodes("blamed", nodes)
        self.on_abort(verdict.text, speaks_for_its_node)


def _kill(member: Member) -> None:
    """A frozen process does not act on its launcher's SIGTERM, and would hold the job up."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(member.pid)
        if process.create_time() == member.started_at:  # in another container the number is another process's
            process.kill()
