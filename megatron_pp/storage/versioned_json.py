"""Reads and writes the small JSON files that carry a format version, such as starts.json and layout.json.

`decode_versioned` is the one decoder. The readers differ only in what a file that cannot be used costs: `read_record`
stops the job, and `read_disposable_record` warns, for a file whose content can be worked out again.
"""

import logging
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from megatron_pp.errors import CheckpointError
from megatron_pp.storage.files import write_atomically
from megatron_pp.storage.retry import retried

logger = logging.getLogger(__name__)

Record = TypeVar("Record", bound=msgspec.Struct)
Fields = dict[str, Any]


class UnknownVersionError(ValueError):
    """A file has a format version that this release does not read."""

    def __init__(self, version: int) -> None:
        super().__init__(f"it has format version {version}")
        self.version = version


def decode_versioned(
    content: bytes,
    kind: type[Record],
    versions: Container[int],
    upgrade: Callable[[Fields], Fields] = dict,
    parse: Callable[[str], Any] = msgspec.json.decode,
) -> Record:
    """Parses a file of one of these versions. Raises UnknownVersionError for another, and ValueError for damage.

    The version is checked first, since a file of another version may have other fields. It is in the field
    `format_version` if `kind` has one, and otherwise in `version`. `upgrade` brings the fields of an old version up to
    date. `parse` is the JSON parser, which must take all that the file's writer may write.
    """
    key = "format_version" if "format_version" in kind.__struct_fields__ else "version"
    try:
        fields = parse(content.decode("utf-8-sig"))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(fields, dict):
        raise ValueError("it holds no JSON object")
    if not isinstance(version := fields.get(key), int):
        raise ValueError(f"it has no `{key}`")
    if version not in versions:
        raise UnknownVersionError(version)
    return msgspec.convert(upgrade(fields), kind, str_keys=True)


def encode_record(record: msgspec.Struct) -> str:
    return msgspec.json.format(msgspec.json.encode(record)).decode() + "\n"


def read_record(path: Path, kind: type[Record], newest_version: int = 1) -> Record:
    """Returns the record in a run's file, or an empty one if there is no such file. Raises CheckpointError."""
    try:
        return decode_versioned(retried(path.read_bytes), kind, range(newest_version + 1))
    except FileNotFoundError:
        return kind()
    except UnknownVersionError as error:
        raise from_a_newer_release(path, error) from None
    except (OSError, ValueError) as error:
        raise CheckpointError(
            f"cannot read {path}: {error}", advice="restore it, or delete it to go on without"
        ) from error


def read_disposable_record(path: Path, kind: type[Record], version: int, consequence: str) -> Record | None:
    """Returns None if there is no such file. If it cannot be used, a warning says so and ends with `consequence`."""
    try:
        return decode_versioned(retried(path.read_bytes), kind, [version])
    except (FileNotFoundError, NotADirectoryError):
        pass
    except (OSError, ValueError) as error:
        logger.warning("cannot use %s (%s), so %s", path, error, consequence)
    return None


def from_a_newer_release(place: object, error: UnknownVersionError) -> CheckpointError:
    return CheckpointError(f"{place} has version {error.version}, from a newer release", advice="upgrade megatron_pp")


def write_record(path: Path, record: msgspec.Struct) -> None:
    """Replaces the file atomically. Raises OSError."""
    write_atomically(path, encode_record(record))
