"""The small JSON files in which a run's jobs leave word for later ones. Each has a `version`."""

from pathlib import Path
from typing import TypeVar

import msgspec

from megatron_pp.errors import CheckpointError
from megatron_pp.storage.files import write_atomically
from megatron_pp.storage.retry import retried

Record = TypeVar("Record", bound=msgspec.Struct)


class _Versioned(msgspec.Struct):
    version: int


def read_record(path: Path, kind: type[Record], newest_version: int = 1) -> Record:
    """An empty one if there is no such file."""
    try:
        text = retried(lambda: path.read_text(encoding="utf-8-sig"))
        if (version := msgspec.json.decode(text, type=_Versioned).version) > newest_version:
            raise CheckpointError(f"{path} has version {version}, from a newer release", advice="upgrade megatron_pp")
        return msgspec.json.decode(text, type=kind)
    except FileNotFoundError:
        return kind()
    except (OSError, ValueError) as error:
        raise CheckpointError(
            f"cannot read {path}: {error}", advice="restore it, or delete it to go on without"
        ) from error


def write_record(path: Path, record: msgspec.Struct) -> None:
    """Raises OSError."""
    write_atomically(path, msgspec.json.format(msgspec.json.encode(record)).decode() + "\n")
