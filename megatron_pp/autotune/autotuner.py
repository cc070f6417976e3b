"""Autotuning: finds the fastest right candidate for each task, the same on all ranks.

1. All ranks check and time each task's first candidate, or the next ones until one is right. A run needs that much
   in any case, and its first step would build the same kernels, so the time limit does not apply.
2. The other candidates of that tier are dealt out to the ranks, a round at a time, until the time is up. The tasks
   that take longest get the most tries.
3. A candidate that beat the first one was seen by one rank only. So all ranks check and time it, and it wins if it is
   right on all, and still faster on the slowest.

Every decision follows from the record, of which all ranks keep the same copy, and from durations that they agree on.
Rank 0 writes the record before and after each trial. So a restart goes on where the last start ended, and a candidate
that ends the process leaves a trace.

Without a timer, as on a CPU, the first candidate that can run wins, and only a pinned one is checked.
"""

import functools
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from megatron_pp.autotune import measure
from megatron_pp.autotune.measure import Outcome
from megatron_pp.autotune.record import Measurement, Record, RecordFile
from megatron_pp.autotune.tasks import Task
from megatron_pp.device.accelerator import release_cached_memory
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.errors import ConfigError
from megatron_pp.kernels.selection import Candidate

logger = logging.getLogger(__name__)

SPARE_WORKSPACE_BYTES = 10**9
"""A candidate is dropped if it needs this much more memory than another right one."""

_MOST_UNFINISHED = 2  # one start may have been ended by a preemption


class _Entry(NamedTuple):
    task: Task
    candidate: Candidate


class Autotuner:
    """Every rank makes one, and calls its methods in the same order."""

    def __init__(self, mesh: Mesh, find_path: Callable[[], Path], seconds: float) -> None:
        """`find_path` gives the record's place. All ranks call it together, and only if there is something to try."""
        self._mesh, self._find_path, self._seconds = mesh, find_path, seconds
        self._first: dict[Task, Candidate] = {}
        self._durations: dict[_Entry, float] = {}
        """How long each trial of this start took, with its compilation."""
        self._warned: set[tuple[str, str]] = set()
        self._is_remembered = False
        self._untried = 0

    def winners(self, tasks: Sequence[Task]) -> dict[Task, Candidate]:
        winners = {task: self.first_right(task) for task in tasks}
        timed = [task for task in tasks if measure.timer_for(task.problem.device)]
        if open_tasks := [task for task in timed if self._recorded_winner(task) is None]:
            deadline = self._clock() + self._seconds
            self._search(open_tasks, deadline)
            self._confirm(open_tasks, deadline)
            for task in open_tasks:
                winners[task] = self._fastest(task, on_all_ranks=True)
                if not any(trial.lacked_memory for trial in self._trials(task).values()):
                    self._record.winners[str(task)] = str(winners[task])
            self._save()
        for task in tasks:
            self._warn_of_dropped(task, is_timed=task in timed)
        return winners

    def first_right(self, task: Task) -> Candidate:
        """Returns the recorded winner, or else the first candidate that is right on all ranks. Raises ConfigError."""
        if task not in self._first:
            self._first[task] = self._find_first_right(task)
        return self._first[task]

    def account(self) -> str:
        """Returns the end of the log's line about kernels."""
        if self._durations:
            left = f"; {self._untried} more did not fit in model_cfg.kernels.tuning_seconds" if self._untried else ""
            return f"; {len(self._durations)} candidates checked and timed in {self._file.path}{left}"
        return f"; as checked and timed before in {self._file.path}" if self._is_remembered else ""

    def _find_first_right(self, task: Task) -> Candidate:
        device = task.problem.device
        is_timed = measure.timer_for(device) is not None
        if is_timed and (winner := self._recorded_winner(task)):
            self._is_remembered = True
            return winner
        for tier in filter(None, task.tiers):
            # The meta device has no values, and the test suite proves what a CPU takes by itself.
            if not is_timed and (device.type == "meta" or not task.pin):
                return tier[0]
            right: list[Candidate] = []
            for candidate in tier:
                if any(candidate.name == earlier.name for earlier in right):
                    continue
                if self._is_right_on_all_ranks(_Entry(task, candidate)):
                    right.append(candidate)
                    # Whether a large workspace is needed shows only beside another kernel's.
                    if self._trial(task, candidate).workspace_bytes <= SPARE_WORKSPACE_BYTES:
                        break
            if right:
                return right[0]
        raise self._refusal(task)

    def _search(self, tasks: list[Task], deadline: float) -> None:
        def priority(entry: _Entry) -> float:
            seconds = self._trial(entry.task, self._first[entry.task]).seconds
            return self._tier(entry.task).index(entry.candidate) / (seconds or math.ulp(1))

        entries = (_Entry(task, candidate) for task in tasks for candidate in self._tier(task))
        waiting = sorted(filter(self._is_untried, entries), key=priority)
        while True:
            left = deadline - self._clock() - sum(map(self._likely_duration, self._unconfirmed(tasks)))
            fitting = [entry for entry in waiting if self._likely_duration(entry) < left]
            if not fitting:
                break
            # One that was running when a start ended runs alone, so that no other is blamed for it again.
            suspects = [entry for entry in fitting if self._trial(*entry).unfinished]
            dealt = suspects[:1] or fitting[: self._mesh.world_size]
            self._try_one_on_each_rank(dealt)
            waiting = [entry for entry in waiting if entry not in dealt]
        self._untried += len(waiting)

    def _confirm(self, tasks: list[Task], deadline: float) -> None:
        while True:
            left = deadline - self._clock()
            fitting = [entry for entry in self._unconfirmed(tasks) if self._likely_duration(entry) <= left]
            if not fitting:
                return
            self._is_right_on_all_ranks(max(fitting, key=self._gain))

    def _unconfirmed(self, tasks: list[Task]) -> Iterator[_Entry]:
        """Yields the leading candidates that only one rank has tried."""
        leaders = (_Entry(task, self._fastest(task, on_all_ranks=False)) for task in tasks)
        return (entry for entry in leaders if not self._trial(*entry).on_all_ranks)

    def _gain(self, entry: _Entry) -> float:
        confirmed = self._fastest(entry.task, on_all_ranks=True)
        return (self._trial(entry.task, confirmed).seconds or 0) - (self._trial(*entry).seconds or 0)

    def _fastest(self, task: Task, on_all_ranks: bool) -> Candidate:
        right = self._right(task, on_all_ranks)
        most_bytes = min(trial.workspace_bytes for trial in right.values()) + SPARE_WORKSPACE_BYTES
        lean = {
            candidate: trial.seconds or 0 for candidate, trial in right.items() if trial.workspace_bytes <= most_bytes
        }
        return min(lean, key=lean.__getitem__)

    def _right(self, task: Task, on_all_ranks: bool) -> dict[Candidate, Measurement]:
        trials = self._trials(task)
        known = {candidate: trials[str(candidate)] for candidate in self._tier(task) if str(candidate) in trials}
        right = {candidate: trial for candidate, trial in known.items() if trial.seconds is not None}
        return {candidate: trial for candidate, trial in right.items() if trial.on_all_ranks or not on_all_ranks}

    def _likely_duration(self, entry: _Entry) -> float:
        """Most of a trial is compilation, which takes about as long for each setting of a kernel."""
        if entry in self._durations:
            return self._durations[entry]
        of_operation = {
            each: taken for each, taken in self._durations.items() if each.task.operation == entry.task.operation
        }
        of_kernel = [taken for each, taken in of_operation.items() if each.candidate.name == entry.candidate.name]
        return max(of_kernel) if of_kernel else min(max(of_operation.values(), default=0), self._seconds / 2)

    def _is_untried(self, entry: _Entry) -> bool:
        """Memory may have been short for other reasons, so a candidate that ran out gets another try at each start."""
        trial = self._trial(*entry)
        if trial.unfinished >= _MOST_UNFINISHED and not entry.task.pin:
            self._note(entry, Measurement(fault=f"{_MOST_UNFINISHED} starts ended while it was being tried"))
            return False
        if entry in self._durations or trial.seconds is not None:
            return False
        return trial.fault is None or trial.lacked_memory or entry.task.pin is not None

    def _is_right_on_all_ranks(self, entry: _Entry) -> bool:
        is_untried, trial = self._is_untried(entry), self._trial(*entry)
        if not is_untried and (trial.fault or trial.on_all_ranks):
            self._is_remembered = True
            return trial.fault is None
        self._begin([entry])
        outcome, duration = self._try(entry)
        complaint = self._mesh.first_of(outcome.fault)
        seconds, workspace, lacked_memory, self._durations[entry] = self._mesh.all_reduce_max(
            outcome.seconds, outcome.workspace_bytes, outcome.lacked_memory, duration
        )
        if complaint:
            where = "" if complaint.from_all else f"on rank {complaint.rank}, "
            self._note(entry, Measurement(fault=where + complaint.value, lacked_memory=bool(lacked_memory)))
        else:
            self._note(entry, Measurement(seconds, int(workspace), on_all_ranks=True))
        self._save()
        return not complaint

    def _try_one_on_each_rank(self, entries: list[_Entry]) -> None:
        self._begin(entries)
        own = self._try(entries[self._mesh.rank]) if self._mesh.rank < len(entries) else None
        results = filter(None, self._mesh.gather(own))
        for entry, (outcome, self._durations[entry]) in zip(entries, results, strict=True):
            measured = Measurement(outcome.seconds, outcome.workspace_bytes, on_all_ranks=self._mesh.world_size == 1)
            failed = Measurement(fault=outcome.fault, lacked_memory=outcome.lacked_memory)
            self._note(entry, failed if outcome.fault else measured)
        self._save()

    def _begin(self, entries: list[_Entry]) -> None:
        """Writes these down as unfinished before any rank starts, since a crash leaves no other trace."""
        for entry in entries:
            self._note(entry, Measurement(unfinished=self._trial(*entry).unfinished + 1))
        self._save()
        self._mesh.all_reduce_max(0)

    def _try(self, entry: _Entry) -> tuple[Outcome, float]:
        (task, candidate), started = entry, time.monotonic()
        outcome = measure.try_candidate(task.operation, candidate, task.problem, measure.timer_for(task.problem.device))
        release_cached_memory(task.problem.device)
        return outcome, time.monotonic() - started

    def _warn_of_dropped(self, task: Task, is_timed: bool) -> None:
        """Warns once of each kernel, however many of its shapes and settings have the same trouble."""
        dropped = {Candidate(name): task.reasons[name] for name in task.lacking_on_some_ranks}
        if is_timed:
            trials, right = self._trials(task), self._right(task, on_all_ranks=False)
            least = min((trial.workspace_bytes for trial in right.values()), default=0)
            for candidate in (each for tier in task.tiers for each in tier if str(each) in trials):
                trial = trials[str(candidate)]
                if trial.fault:
                    again = "" if trial.lacked_memory else f"; delete {self._file.path} to try it again"
                    dropped[candidate] = trial.fault + again
                elif trial.workspace_bytes > least + SPARE_WORKSPACE_BYTES:
                    sizes = trial.workspace_bytes / 1e9, least / 1e9
                    dropped[candidate] = "it needs {:.1f} GB of workspace, where another needs {:.1f}".format(*sizes)
        for candidate, reason in dropped.items():
            if self._mesh.rank == 0 and (task.operation, candidate.name) not in self._warned:
                self._warned.add((task.operation, candidate.name))
                logger.warning("the kernel %s is dropped on all ranks for %s: %s", candidate, task, reason)

    def _refusal(self, task: Task) -> ConfigError:
        reasons = {name: task.reasons.get(name) for tier in task.kernel_tiers for name in tier}
        for candidate in (each for tier in task.tiers for each in tier):
            reasons[candidate.name] = reasons[candidate.name] or self._trial(task, candidate).fault
        listed = ". ".join(f"{name}: {reason}" for name, reason in reasons.items())
        if pin := task.pin:
            problem = f"{pin.key}={pin.kernel} cannot be honoured: {reasons[pin.kernel]}"
            advice = f"or leave {pin.key} unset"
        elif task.operation == "fp8_linear":
            problem = f"model_cfg.fp8=true has no kernel here: {reasons['torch']}"
            advice = "use a GPU with FP8, or unset fp8"
        else:
            problem, advice = f"no kernel works here for {task}", f"run `megatron-pp doctor`. {listed}"
        return ConfigError(problem, advice=advice, on_every_rank=True)

    def _tier(self, task: Task) -> list[Candidate]:
        return next(tier for tier in task.tiers if self._first[task] in tier)

    def _recorded_winner(self, task: Task) -> Candidate | None:
        label = self._record.winners.get(str(task))
        return next((candidate for tier in task.tiers for candidate in tier if str(candidate) == label), None)

    def _trials(self, task: Task) -> dict[str, Measurement]:
        return self._record.trials.setdefault(str(task), {})

    def _trial(self, task: Task, candidate: Candidate) -> Measurement:
        return self._trials(task).get(str(candidate)) or Measurement()

    def _note(self, entry: _Entry, trial: Measurement) -> None:
        self._trials(entry.task)[str(entry.candidate)] = trial

    def _clock(self) -> float:
        """Returns rank 0's time."""
        return self._mesh.all_reduce_max(time.monotonic() if self._mesh.rank == 0 else -math.inf)[0]

    @functools.cached_property
    def _file(self) -> RecordFile:
        return RecordFile(self._find_path())

    @functools.cached_property
    def _record(self) -> Record:
        file = self._file
        return self._mesh.broadcast_object(file.read() if self._mesh.rank == 0 else Record(0))

    def _save(self) -> None:
        if self._mesh.rank == 0:
            self._file.write(self._record)
