"""What autotuning found, kept in a small file so that a restart repeats none of it."""

import logging
from pathlib import Path

import msgspec

from megatron_pp.storage.versioned_json import read_disposable_record, write_record

logger = logging.getLogger(__name__)

RECORD_FORMAT_VERSION = 2


class Measurement(msgspec.Struct, omit_defaults=True):
    """What is known of one candidate at one shape and direction."""

    seconds: float | None = None
    """The time of a call, if it was right. On several ranks it is the slowest one's."""
    workspace_bytes: int = 0
    on_all_ranks: bool = False
    """Whether every rank has checked it, as each must check a winner."""
    fault: str | None = None
    lacked_memory: bool = False
    """Whether that was its fault, which may pass."""
    unfinished: int = 0
    """How many starts ended while it was being tried."""


class Record(msgspec.Struct):
    """Both tables are by task: an operation with a shape and a direction."""

    format_version: int
    winners: dict[str, str] = {}
    trials: dict[str, dict[str, Measurement]] = {}


class RecordFile:
    """Tuning can always be done again, so a file that cannot be used costs a warning and no more."""

    def __init__(self, path: Path) -> None:
        self.path, self._can_write = path, True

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
