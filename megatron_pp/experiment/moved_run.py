"""Notices that a run's folder was copied or moved since its config.yaml was written."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

STARTED_AS_FILE = ".output_dir"
"""Holds the `output_dir` that config.yaml was written with, which tells a move from an edit of that key."""


def current_output_dir(config_file: Path, stated: str | None) -> str | None:
    """The folder of `config_file`, if that is the run that `stated` used to name. Else `stated`."""
    folder = config_file.parent
    if stated is None or Path(stated).expanduser().resolve() == folder.resolve():
        return stated
    return str(folder) if stated in _names_when_written(folder) else stated


def _names_when_written(folder: Path) -> Iterator[str]:
    with contextlib.suppress(FileNotFoundError):
        yield (folder / STARTED_AS_FILE).read_text(encoding="utf-8")
        return
    # `cp run/*` leaves that file behind, and version 1 had none.
    for manifest in folder.glob("checkpoints/step_*/manifest.json"):
        with contextlib.suppress(OSError, ValueError, LookupError):
            yield json.loads(manifest.read_bytes())["extra"]["experiment"]["trainer_cfg"]["output_dir"]
