"""The goodput report, which says how much of a run's time went to training that was kept, and where the rest went.

Each start of a job adds an entry to the run's starts.json. callbacks/goodput_recorder.py writes that file.
"""

import contextlib
import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from megatron_pp.storage.versioned_json import read_record

STARTS_FILE = "starts.json"
ABORT_REASON_FILE = ".last_words"
"""The file in which a rank other than 0 records why the watchdog aborted the job."""

_ALWAYS_SHOWN = "training", "compiling", "saving", "lost steps"
_ACTIVITIES = *_ALWAYS_SHOWN, "evaluating", "starting", "rolling back", "other"


class Stretch(msgspec.Struct):
    """A sequence of consecutive steps, and the time that they took. A rollback begins a new one."""

    after_step: int
    last_step: int
    seconds: float = 0.0


class StartRecord(msgspec.Struct):
    """The entry of one start in starts.json."""

    began: float
    """The time of the start, in seconds since 1970."""
    last_seen: float
    """The time at which the job last wrote its entry, in seconds since 1970."""
    layout: str
    nodes: list[str]
    stretches: list[Stretch]
    seconds: dict[str, float]
    """The time that went to each activity other than training."""
    ending: str | None = None
    """Why the job ended. It is None while the job runs, and if it was killed before it could say."""


class Starts(msgspec.Struct):
    """The content of starts.json."""

    version: int = 1
    starts: list[StartRecord] = []


def read_starts(run_folder: Path) -> Starts:
    """Reads a run's starts.json. If rank 0 died, why the last start ended may come from another rank's file."""
    record = read_record(run_folder / STARTS_FILE, Starts)
    if record.starts and record.starts[-1].ending is None:
        with contextlib.suppress(OSError):
            record.starts[-1].ending = (run_folder / ABORT_REASON_FILE).read_text(errors="replace") or None
    return record


class GoodputReport(NamedTuple):
    """The totals over all starts of a run."""

    seconds: dict[str, float]
    """The time in which a job was running, by activity."""
    lost_steps: int
    """The number of steps whose work was discarded by a restart or a rollback."""
    seconds_between_starts: float

    def shares(self) -> str:
        """Returns each activity's percentage of the time, as text."""
        total = sum(self.seconds.values()) or 1
        shown = {
            activity: seconds for activity, seconds in self.seconds.items() if seconds or activity in _ALWAYS_SHOWN
        }
        return ", ".join(f"{activity} {seconds / total:.1%}" for activity, seconds in shown.items())


def goodput_of(starts: Sequence[StartRecord]) -> GoodputReport:
    """Adds up the time of a run's starts.

    A step is lost if a later stretch began before it. It is charged the mean time of a step in its own stretch.
    """
    seconds = dict.fromkeys(_ACTIVITIES, 0.0)
    lost_steps = 0
    redone_after = math.inf  # the earliest step that a later stretch began after
    for stretch in reversed([stretch for start in starts for stretch in start.stretches]):
        steps = stretch.last_step - stretch.after_step
        lost = int(min(steps, max(0, stretch.last_step - redone_after)))
        seconds["lost steps"] += stretch.seconds * lost / (steps or 1)
        seconds["training"] += stretch.seconds * (steps - lost) / (steps or 1)
        lost_steps += lost
        redone_after = min(redone_after, stretch.after_step)
    for activity in _ACTIVITIES:
        seconds[activity] += sum(start.seconds.get(activity, 0) for start in starts)
    seconds["other"] = max(0, sum(start.last_seen - start.began for start in starts) - sum(seconds.values()))
    between = sum(max(0, later.began - earlier.last_seen) for earlier, later in itertools.pairwise(starts))
    return GoodputReport(seconds, lost_steps, between)
