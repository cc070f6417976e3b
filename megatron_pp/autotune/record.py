"""Stores the results of autotuning in a small JSON file, so that a restart repeats none of it."""

import logging
from pathlib import Path

import msgspec

from megatron_pp.storage.versioned_json import read_disposable_record, write_record

logger = logging.getLogger(__name__)

RECORD_FORMAT_VERSION = 2


class Measurement(msgspec.Struct, omit_defaults=True):
    """The result of checking and timing one candidate at one shape and direction."""

    seconds: float | None = None
    """The time of a call, if the candidate was correct. If several ranks measured it, this is the slowest one's."""
    workspace_bytes: int = 0
    on_all_ranks: bool = False
    """Whether every rank has checked it, as each must check a winner."""
    fault: str | None = None
    """The reason why the candidate failed, if it did."""
    lacked_memory: bool = False
    """Whether the fault was an OOM, which may be transient."""
    unfinished: int = 0
    """The number of starts that ended while it was being measured."""


class Record(msgspec.Struct):
    """The winner and the measurements (`trials`) of each task, which is an operation with a shape and a direction."""

    format_version: int
    winners: dict[str, str] = {}
    trials: dict[str, dict[str, Measurement]] = {}


class RecordFile:
    """The file of a `Record`. Tuning can always be repeated, so a file that cannot be used only causes a warning."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._can_write = True

    def read(self) -> Record:
        record = read_disposable_record(self.path, Record, RECORD_FORMAT_VERSION, "the kernels are tuned again")
        return record or Record(RECORD_FORMAT_VERSION)

    def write(self, record: Record) -> None:
        if not self._can_write:
            return
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            write_record(self.path, record)
        except OSError as error:
            self._can_write = False
            logger.warning("cannot write %s (%s), so a restart tunes the kernels again", self.path, error.strerror)
