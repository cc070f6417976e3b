"""Reads and writes a run's layout.json: what `parallel.auto` chose at earlier starts, and which choices hit an OOM."""

import os
import secrets
from pathlib import Path
from typing import Any

import msgspec

from megatron_pp.config.parallel import Setting
from megatron_pp.storage.files import EARLIER_SUFFIX, TEMPORARY_SUFFIX, quarantine, write_synced
from megatron_pp.storage.retry import retried
from megatron_pp.storage.versioned_json import encode_record, read_disposable_record

RECORD_FILE = "layout.json"
FORMAT_VERSION = 1

_CHOICES_KEPT = 16


class Choice(msgspec.Struct):
    """A choice is the layout that the planner picked for one set of inputs."""

    question: str
    """A digest of the planner's inputs: the ranks, their hardware, the model, the batches and the pins."""
    ranks: int
    """The number of ranks that work. The job's others are idle."""
    settings: dict[Setting, Any]
    layout: str
    """The layout in words, for the log."""
    peak_bytes: float
    """The estimated bytes of tensors on the fullest rank."""
    reasons: list[str]


class OutOfMemory(msgspec.Struct):
    """This records a chosen layout that ran out of memory."""

    hardware: str
    """The kind of GPU, with its memory. An OOM says nothing about another kind."""
    layout: str
    peak_bytes: float
    """The bytes that the planner had estimated, which were too few."""


class Record(msgspec.Struct):
    """This is the content of layout.json."""

    format_version: int
    choices: list[Choice] = []
    out_of_memory: list[OutOfMemory] = []

    def with_choice(self, choice: Choice) -> "Record":
        others = [other for other in self.choices if other.question != choice.question]
        return Record(FORMAT_VERSION, [*others, choice][-_CHOICES_KEPT:], self.out_of_memory)

    def with_failure(self, failure: OutOfMemory) -> "Record":
        return Record(FORMAT_VERSION, self.choices, [*self.out_of_memory, failure])


def read_record(run: Path) -> Record:
    """Returns the run's record. A file that cannot be used only costs a warning, since a job can always plan anew."""
    record = read_disposable_record(run / RECORD_FILE, Record, FORMAT_VERSION, "the layout is planned anew")
    return record or Record(FORMAT_VERSION)


def write_record(run: Path, record: Record) -> None:
    """Writes the run's record atomically, or raises OSError.

    Ranks that ran out of memory together may write at once, so each has a temporary file of its own.
    """
    temporary = run / f".{RECORD_FILE}.{secrets.token_hex(4)}{TEMPORARY_SUFFIX}"
    try:
        retried(lambda: write_synced(temporary, encode_record(record).encode()))
        _keep_a_foreign_file(run / RECORD_FILE)
        os.replace(temporary, run / RECORD_FILE)
    finally:
        temporary.unlink(missing_ok=True)


def _keep_a_foreign_file(path: Path) -> None:
    try:
        msgspec.json.decode(path.read_bytes(), type=Record)
    except FileNotFoundError:
        pass
    except msgspec.DecodeError:  # it may be the user's own
        quarantine(path, EARLIER_SUFFIX)
