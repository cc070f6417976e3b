"""The outcome of a race, kept in a small file so that a restart does not repeat it."""

import json
import logging
from dataclasses import asdict, dataclass, field
from pathlib import Path

from megatron_pp.files import write_atomically

logger = logging.getLogger(__name__)

RECORD_FORMAT_VERSION = 1


@dataclass
class Record:
    """Kernels are named as `operation=kernel`."""

    seconds: dict[str, float] = field(default_factory=dict)
    """Of the kernels that were right."""
    faults: dict[str, str] = field(default_factory=dict)
    """Of those that were not."""
    unfinished: dict[str, int] = field(default_factory=dict)
    """How many starts ended while a kernel was being tried."""


class RecordFile:
    """A race can always be run again, so a file that cannot be used costs a warning and no more."""

    def __init__(self, path: Path) -> None:
        self.path, self._can_write = path, True

    def read(self) -> Record:
        try:
            content = json.loads(self.path.read_bytes())
            if (version := content["format_version"]) != RECORD_FORMAT_VERSION:
                raise ValueError(f"it has format version {version}")
            kinds = {"seconds": float, "faults": str, "unfinished": int}
            return Record(**{key: {k: kind(v) for k, v in content[key].items()} for key, kind in kinds.items()})
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            logger.warning("cannot use %s (%r), so the kernels are tried again", self.path, error)
        return Record()

    def write(self, record: Record) -> None:
        if not self._can_write:
            return
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            content = {"format_version": RECORD_FORMAT_VERSION, **asdict(record)}
            write_atomically(self.path, json.dumps(content, indent=1) + "\n")
        except OSError as error:
            self._can_write = False
            logger.warning("cannot write %s (%s), so a restart tries the kernels again", self.path, error.strerror)
