"""A run's layout.json: what `parallel.auto` chose at earlier starts, and which choices ran out of memory."""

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
    question: str
    """A digest of all that it was chosen for: the ranks, their hardware, the model, the batches and the pins."""
    ranks: int
    """Those that work. The job's others are idle."""
    settings: dict[Setting, Any]
    layout: str
    """In words."""
    peak_bytes: float
    """The tensors of the fullest rank, by the plan."""
    reasons: list[str]


class OutOfMemory(msgspec.Struct):
    hardware: str
    """The kind of card, and its memory. A failure says nothing of another kind."""
    layout: str
    peak_bytes: float
    """What the plan had counted, which was too little."""


class Record(msgspec.Struct):
    format_version: int
    choices: list[Choice] = []
    out_of_memory: list[OutOfMemory] = []

    def with_choice(self, choice: Choice) -> "Record":
        others = [it for it in self.choices if it.question != choice.question]
        return Record(FORMAT_VERSION, [*others, choice][-_CHOICES_KEPT:], self.out_of_memory)

    def with_failure(self, failure: OutOfMemory) -> "Record":
        return Record(FORMAT_VERSION, self.choices, [*self.out_of_memory, failure])


def read_record(run: Path) -> Record:
    """A job can always plan anew, so a file that cannot be used costs a warning and no more."""
    record = read_disposable_record(run / RECORD_FILE, Record, FORMAT_VERSION, "the layout is planned anew")
    return record or Record(FORMAT_VERSION)


def write_record(run: Path, record: Record) -> None:
    """Raises OSError. Ranks that ran out of memory together may write at once, so each has a draft of its own."""
    draft = run / f".{RECORD_FILE}.{secrets.token_hex(4)}{TEMPORARY_SUFFIX}"
    try:
        retried(lambda: write_synced(draft, encode_record(record).encode()))
        _keep_a_foreign_file(run / RECORD_FILE)
        os.replace(draft, run / RECORD_FILE)
    finally:
        draft.unlink(missing_ok=True)


def _keep_a_foreign_file(path: Path) -> None:
    try:
        msgspec.json.decode(path.read_bytes(), type=Record)
    except FileNotFoundError:
        pass
    except msgspec.DecodeError:  # it may be the user's own
        quarantine(path, EARLIER_SUFFIX)
