"""Implements kernel autotuning: finds the fastest correct candidate for each task, and the same one on all ranks.

A task is one operation at one shape and direction. A candidate is a kernel with one of its settings, such as a tile
size. To measure a candidate is to check its results against fp32 PyTorch and then time it. There are three phases:

1. All ranks measure each task's first candidate, or the next ones until one is correct. A run needs that much in any
   case, and its first step would compile the same kernels, so the time limit does not apply.
2. The other candidates of that tier are distributed over the ranks, a round at a time, until the time is up. The tasks
   that take longest get the most tries.
3. A candidate that beat the first one was measured by one rank only. So all ranks measure it, and it wins if it is
   correct on all, and still faster on the slowest.

Every decision follows from the record, of which all ranks keep the same copy, and from durations that they agree on.
Rank 0 writes the record before and after each measurement. So a restart continues where the last start ended, and a
candidate that crashes the process leaves a trace.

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
"""The extra workspace, over that of another correct candidate, beyond which a candidate is dropped."""

_MOST_UNFINISHED = 2  # one start may have been ended by a preemption


class _Entry(NamedTuple):
    """One candidate for one task."""

    task: Task
    candidate: Candidate


class Autotuner:
    """The autotuner of one start. Every rank makes one, and calls its methods in the same order."""

    def __init__(self, mesh: Mesh, find_path: Callable[[], Path], seconds: float) -> None:
        """Sets up tuning with a time limit of `seconds`.

        `find_path` returns the record's path. All ranks call it together, and only if there is something to measure.
        """
        self._mesh = mesh
        self._find_path = find_path
        self._seconds = seconds
        self._first: dict[Task, Candidate] = {}
        self._durations: dict[_Entry, float] = {}
        """The seconds that each measurement of this start took, including compilation."""
        self._warned: set[tuple[str, str]] = set()
        self._used_record = False
        self._untried = 0

    def winners(self, tasks: Sequence[Task]) -> dict[Task, Candidate]:
        """Tunes the tasks that have no recorded winner, and returns the winner of every task."""
        winners = {task: self.first_correct(task) for task in tasks}
        timed = [task for task in tasks if measure.timer_for(task.problem.device)]
        if open_tasks := [task for task in timed if self._recorded_winner(task) is None]:
            deadline = self._clock() + self._seconds
            self._search(open_tasks, deadline)
            self._confirm(open_tasks, deadline)
            for task in open_tasks:
                winners[task] = self._fastest(task, on_all_ranks=True)
                if not any(measurement.lacked_memory for measurement in self._measurements(task).values()):
                    self._record.winners[str(task)] = str(winners[task])
            self._save()
        for task in tasks:
            self._warn_of_dropped(task, is_timed=task in timed)
        return winners

    def first_correct(self, task: Task) -> Candidate:
        """Returns the recorded winner, or else the first candidate that is correct on all ranks.

        Raises ConfigError if there is none.
        """
        if task not in self._first:
            self._first[task] = self._find_first_correct(task)
        return self._first[task]

    def summary(self) -> str:
        """Returns what autotuning did, for the end of the log line that lists the kernels."""
        if self._durations:
            left = f"; {self._untried} more did not fit in model_cfg.kernels.tuning_seconds" if self._untried else ""
            return f"; {len(self._durations)} candidates checked and timed in {self._file.path}{left}"
        return f"; as checked and timed before in {self._file.path}" if self._used_record else ""

    def _find_first_correct(self, task: Task) -> Candidate:
        device = task.problem.device
        is_timed = measure.timer_for(device) is not None
        if is_timed and (winner := self._recorded_winner(task)):
            self._used_record = True
            return winner
        for tier in filter(None, task.tiers):
            # The meta device has no values to check, and the test suite covers the kernels that a CPU takes by default.
            if not is_timed and (device.type == "meta" or not task.pin):
                return tier[0]
            correct: list[Candidate] = []
            for candidate in tier:
                if any(candidate.name == earlier.name for earlier in correct):
                    continue
                if self._is_correct_on_all_ranks(_Entry(task, candidate)):
                    correct.append(candidate)
                    # Whether a large workspace is necessary shows only by comparison, so another kernel is measured
                    # too.
                    if self._measurement(task, candidate).workspace_bytes <= SPARE_WORKSPACE_BYTES:
                        break
            if correct:
                return correct[0]
        raise self._no_kernel_error(task)

    def _search(self, tasks: list[Task], deadline: float) -> None:
        """Runs phase 2. It leaves enough time before the deadline to confirm the leading candidates."""

        def priority(entry: _Entry) -> float:
            seconds = self._measurement(entry.task, self._first[entry.task]).seconds
            return self._tier(entry.task).index(entry.candidate) / (seconds or math.ulp(1))

        entries = (_Entry(task, candidate) for task in tasks for candidate in self._tier(task))
        waiting = sorted(filter(self._is_untried, entries), key=priority)
        while True:
            left = deadline - self._clock() - sum(map(self._likely_duration, self._unconfirmed(tasks)))
            fitting = [entry for entry in waiting if self._likely_duration(entry) < left]
            if not fitting:
                break
            # A candidate that was running when a start ended runs alone, so that no other is blamed for a crash.
            suspects = [entry for entry in fitting if self._measurement(*entry).unfinished]
            assigned = suspects[:1] or fitting[: self._mesh.world_size]
            self._try_one_on_each_rank(assigned)
            waiting = [entry for entry in waiting if entry not in assigned]
        self._untried += len(waiting)

    def _confirm(self, tasks: list[Task], deadline: float) -> None:
        """Runs phase 3, starting with the candidates that gain the most."""
        while True:
            left = deadline - self._clock()
            fitting = [entry for entry in self._unconfirmed(tasks) if self._likely_duration(entry) <= left]
            if not fitting:
                return
            self._is_correct_on_all_ranks(max(fitting, key=self._gain))

    def _unconfirmed(self, tasks: list[Task]) -> Iterator[_Entry]:
        """Yields the leading candidates that only one rank has tried."""
        leaders = (_Entry(task, self._fastest(task, on_all_ranks=False)) for task in tasks)
        return (entry for entry in leaders if not self._measurement(*entry).on_all_ranks)

    def _gain(self, entry: _Entry) -> float:
        """Returns the seconds that a candidate would save over the fastest one that all ranks have confirmed."""
        confirmed = self._fastest(entry.task, on_all_ranks=True)
        return (self._measurement(entry.task, confirmed).seconds or 0) - (self._measurement(*entry).seconds or 0)

    def _fastest(self, task: Task, on_all_ranks: bool) -> Candidate:
        """Returns the fastest correct candidate among those whose workspace is not excessive."""
        correct = self._correct(task, on_all_ranks)
        most_bytes = min(measurement.workspace_bytes for measurement in correct.values()) + SPARE_WORKSPACE_BYTES
        seconds_of = {
            candidate: measurement.seconds or 0
            for candidate, measurement in correct.items()
            if measurement.workspace_bytes <= most_bytes
        }
        return min(seconds_of, key=seconds_of.__getitem__)

    def _correct(self, task: Task, on_all_ranks: bool) -> dict[Candidate, Measurement]:
        """Returns the candidates that passed their correctness check, on all ranks or on at least one."""
        correct = {}
        for candidate in self._tier(task):
            measurement = self._measurement(task, candidate)
            if measurement.seconds is not None and (measurement.on_all_ranks or not on_all_ranks):
                correct[candidate] = measurement
        return correct

    def _likely_duration(self, entry: _Entry) -> float:
        """Estimates how long a measurement will take.

        Most of that is compilation, which takes about as long for each setting of a kernel.
        """
        if entry in self._durations:
            return self._durations[entry]
        of_operation = {
            each: taken for each, taken in self._durations.items() if each.task.operation == entry.task.operation
        }
        of_kernel = [taken for each, taken in of_operation.items() if each.candidate.name == entry.candidate.name]
        return max(of_kernel) if of_kernel else min(max(of_operation.values(), default=0), self._seconds / 2)

    def _is_untried(self, entry: _Entry) -> bool:
        """Returns whether a candidate must still be measured, and records a fault for one that keeps crashing.

        Memory may have been short for other reasons, so a candidate that hit an OOM gets another try at each start.
        """
        measurement = self._measurement(*entry)
        if measurement.unfinished >= _MOST_UNFINISHED and not entry.task.pin:
            self._set_measurement(entry, Measurement(fault=f"{_MOST_UNFINISHED} starts ended while it was being tried"))
            return False
        if entry in self._durations or measurement.seconds is not None:
            return False
        return measurement.fault is None or measurement.lacked_memory or entry.task.pin is not None

    def _is_correct_on_all_ranks(self, entry: _Entry) -> bool:
        """Returns whether a candidate is correct on all ranks, and measures it on all unless the record says."""
        is_untried, measurement = self._is_untried(entry), self._measurement(*entry)
        if not is_untried and (measurement.fault or measurement.on_all_ranks):
            self._used_record = True
            return measurement.fault is None
        self._begin([entry])
        outcome, duration = self._try(entry)
        failure = self._mesh.first_of(outcome.fault)
        seconds, workspace, lacked_memory, self._durations[entry] = self._mesh.all_reduce_max(
            outcome.seconds, outcome.workspace_bytes, outcome.lacked_memory, duration
        )
        if failure:
            where = "" if failure.from_all else f"on rank {failure.rank}, "
            self._set_measurement(entry, Measurement(fault=where + failure.value, lacked_memory=bool(lacked_memory)))
        else:
            self._set_measurement(entry, Measurement(seconds, int(workspace), on_all_ranks=True))
        self._save()
        return not failure

    def _try_one_on_each_rank(self, entries: list[_Entry]) -> None:
        self._begin(entries)
        own = self._try(entries[self._mesh.rank]) if self._mesh.rank < len(entries) else None
        results = filter(None, self._mesh.gather(own))
        for entry, (outcome, duration) in zip(entries, results, strict=True):
            self._durations[entry] = duration
            if outcome.fault:
                measurement = Measurement(fault=outcome.fault, lacked_memory=outcome.lacked_memory)
            else:
                measurement = Measurement(
                    outcome.seconds, outcome.workspace_bytes, on_all_ranks=self._mesh.world_size == 1
                )
            self._set_measurement(entry, measurement)
        self._save()

    def _begin(self, entries: list[_Entry]) -> None:
        """Records the candidates as unfinished before any rank starts one, since a crash leaves no other trace."""
        for entry in entries:
            self._set_measurement(entry, Measurement(unfinished=self._measurement(*entry).unfinished + 1))
        self._save()
        self._mesh.all_reduce_max(0)  # a barrier

    def _try(self, entry: _Entry) -> tuple[Outcome, float]:
        """Measures a candidate on this rank, and returns the outcome and the seconds that measuring took."""
        task, candidate = entry
        started = time.monotonic()
        outcome = measure.try_candidate(task.operation, candidate, task.problem, measure.timer_for(task.problem.device))
        release_cached_memory(task.problem.device)
        return outcome, time.monotonic() - started

    def _warn_of_dropped(self, task: Task, is_timed: bool) -> None:
        """Warns once about each dropped kernel, however many of its shapes and settings have the same fault."""
        dropped = {Candidate(name): task.reasons[name] for name in task.lacking_on_some_ranks}
        if is_timed:
            measurements = self._measurements(task)
            correct = self._correct(task, on_all_ranks=False)
            least = min((measurement.workspace_bytes for measurement in correct.values()), default=0)
            for candidate in (each for tier in task.tiers for each in tier if str(each) in measurements):
                measurement = measurements[str(candidate)]
                if measurement.fault:
                    again = "" if measurement.lacked_memory else f"; delete {self._file.path} to try it again"
                    dropped[candidate] = measurement.fault + again
                elif measurement.workspace_bytes > least + SPARE_WORKSPACE_BYTES:
                    dropped[candidate] = (
                        f"it needs {measurement.workspace_bytes / 1e9:.1f} GB of workspace, "
                        f"where another needs {least / 1e9:.1f}"
                    )
        for candidate, reason in dropped.items():
            if self._mesh.rank == 0 and (task.operation, candidate.name) not in self._warned:
                self._warned.add((task.operation, candidate.name))
                logger.warning("the kernel %s is dropped on all ranks for %s: %s", candidate, task, reason)

    def _no_kernel_error(self, task: Task) -> ConfigError:
        """Returns the error for a task that has no working kernel."""
        reasons = {name: task.reasons.get(name) for tier in task.kernel_tiers for name in tier}
        for candidate in (each for tier in task.tiers for each in tier):
            reasons[candidate.name] = reasons[candidate.name] or self._measurement(task, candidate).fault
        listed = ". ".join(f"{name}: {reason}" for name, reason in reasons.items())
        if pin := task.pin:
            problem = f"{pin.key}={pin.kernel} cannot be honoured: {reasons[pin.kernel]}"
            advice = f"or leave {pin.key} unset"
        elif task.operation == "fp8_linear":
            problem = f"model_cfg.fp8=true has no kernel here: {reasons['torch']}"
            advice = "use a GPU with FP8, or unset fp8"
        else:
            problem = f"no kernel works here for {task}"
            advice = f"run `megatron-pp doctor`. {listed}"
        return ConfigError(problem, advice=advice, on_every_rank=True)

    def _tier(self, task: Task) -> list[Candidate]:
        """Returns the tier that holds the task's first correct candidate. Only that tier is searched."""
        return next(tier for tier in task.tiers if self._first[task] in tier)

    def _recorded_winner(self, task: Task) -> Candidate | None:
        label = self._record.winners.get(str(task))
        return next((candidate for tier in task.tiers for candidate in tier if str(candidate) == label), None)

    def _measurements(self, task: Task) -> dict[str, Measurement]:
        return self._record.trials.setdefault(str(task), {})

    def _measurement(self, task: Task, candidate: Candidate) -> Measurement:
        return self._measurements(task).get(str(candidate)) or Measurement()

    def _set_measurement(self, entry: _Entry, measurement: Measurement) -> None:
        self._measurements(entry.task)[str(entry.candidate)] = measurement

    def _clock(self) -> float:
        """Returns rank 0's time on every rank, so that all ranks agree on what fits before the deadline."""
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
