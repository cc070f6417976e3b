"""Where a run's time went, from the record of its starts."""

import contextlib
import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from megatron_pp.storage.versioned_json import read_record

STARTS_FILE = "starts.json"
LAST_WORDS_FILE = ".last_words"

_ALWAYS_SHOWN = "training", "compiling", "saving", "lost steps"
_USES = *_ALWAYS_SHOWN, "evaluating", "starting", "rolling back", "other"


class Stretch(msgspec.Struct):
    """Steps that ran one after another, and their time. A rollback begins a new stretch."""

    after_step: int
    last_step: int
    seconds: float = 0.0


class StartRecord(msgspec.Struct):
    began: float
    last_seen: float
    """Both in seconds since 1970."""
    layout: str
    nodes: list[str]
    stretches: list[Stretch]
    seconds: dict[str, float]
    """What went to anything but training."""
    ending: str | None = None
    """None while it runs, and if it was killed before it could say."""


class Starts(msgspec.Struct):
    version: int = 1
    starts: list[StartRecord] = []


def read_starts(run_folder: Path) -> Starts:
    """If rank 0 died, another rank may have left word of why the last start ended."""
    record = read_record(run_folder / STARTS_FILE, Starts)
    if record.starts and record.starts[-1].ending is None:
        with contextlib.suppress(OSError):
            record.starts[-1].ending = (run_folder / LAST_WORDS_FILE).read_text(errors="replace") or None
    return record


class Account(NamedTuple):
    seconds: dict[str, float]
    """The time in which a job ran, by what it went to."""
    lost_steps: int
    seconds_between_starts: float

    def shares(self) -> str:
        total = sum(self.seconds.values()) or 1
        shown = {use: seconds for use, seconds in self.seconds.items() if seconds or use in _ALWAYS_SHOWN}
        return ", ".join(f"{use} {seconds / total:.1%}" for use, seconds in shown.items())


def goodput_of(starts: Sequence[StartRecord]) -> Account:
    """A step is lost if a later stretch began before it. It counts with the mean time of its own stretch's steps."""
    seconds, lost_steps, redone_after = dict.fromkeys(_USES, 0.0), 0, math.inf
    for stretch in reversed([stretch for start in starts for stretch in start.stretches]):
        steps = stretch.last_step - stretch.after_step
        lost = int(min(steps, max(0, stretch.last_step - redone_after)))
        seconds["lost steps"] += stretch.seconds * lost / (steps or 1)
        seconds["training"] += stretch.seconds * (steps - lost) / (steps or 1)
        lost_steps, redone_after = lost_steps + lost, min(redone_after, stretch.after_step)
    for use in _USES:
        seconds[use] += sum(start.seconds.get(use, 0) for start in starts)
    seconds["other"] = max(0, sum(start.last_seen - start.began for start in starts) - sum(seconds.values()))
    between = sum(max(0, later.began - earlier.last_seen) for earlier, later in itertools.pairwise(starts))
    return Account(seconds, lost_steps, between)
