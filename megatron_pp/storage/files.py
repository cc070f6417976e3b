"""Atomic writes: after a kill or a power cut, a file or a folder is either complete or absent."""

import contextlib
import itertools
import json
import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from megatron_pp.errors import CheckpointError
from megatron_pp.storage.retry import retried

logger = logging.getLogger(__name__)

TEMPORARY_SUFFIX = ".partial"
EARLIER_SUFFIX = ".earlier"
"""The suffix that is given to what an earlier run left where a new one writes."""


def user_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "megatron_pp")


def hidden_temporary_path(final: Path) -> Path:
    """Returns a temporary name beside `final`, which no reader that looks for `final` or its like will match."""
    return final.with_name(f".{final.name}{TEMPORARY_SUFFIX}")


@contextlib.contextmanager
def new_folder(final: Path) -> Iterator[Path]:
    """Yields a hidden temporary folder to fill, which becomes `final` only if the body succeeds."""
    temporary = hidden_temporary_path(final)
    try:
        if not is_free(final):
            raise CheckpointError(f"{final} already exists and is not empty", advice="choose a new folder")
        shutil.rmtree(temporary, ignore_errors=True)
        temporary.mkdir(parents=True)
        yield temporary
        publish_folder(temporary, final)
    except OSError as error:
        reason = error.strerror or error
        raise CheckpointError(
            f"cannot write {final}: {reason}", advice="free space or choose another folder"
        ) from error
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def write_synced(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, json.dumps(content, indent=2) + "\n")


def write_atomically(path: Path, text: str) -> None:
    """Replaces a file through a temporary one, and retries transient faults."""
    temporary = path.with_name(path.name + TEMPORARY_SUFFIX)

    def write() -> None:
        try:
            write_synced(temporary, text.encode())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)

    retried(write)


def publish_folder(temporary: Path, final: Path) -> None:
    """Renames a folder whose files are already synced to `final`, durably. If it raises, `final` has not appeared."""
    sync_to_disk(temporary)
    temporary.rename(final)
    try:
        retried(lambda: sync_to_disk(final.parent))
    except OSError as error:
        logger.warning("%s is complete, but a power cut may yet lose it (%s)", final, error.strerror)


def quarantine(path: Path, suffix: str) -> None:
    """Renames a file or folder out of the way by appending `suffix`, and a number if that name is taken."""
    names = (path.with_name(f"{path.name}{suffix}{number or ''}") for number in itertools.count())
    path.rename(next(name for name in names if not name.exists()))


def is_free(folder: Path) -> bool:
    """Returns whether a folder is absent or empty, so that one can be published there without losing anything."""
    return not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))


def sync_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def stamps_of(paths: Sequence[Path]) -> list[tuple[str, int, int]]:
    """Returns each file's real path, size and time of change, by which a cache knows it without reading it."""
    stamps = []
    for path in paths:
        status = path.stat()
        stamps.append((str(path.resolve()), status.st_size, status.st_mtime_ns))
    return stamps
