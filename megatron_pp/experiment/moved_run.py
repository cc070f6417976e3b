"""Manages the config in a run's folder: which file is the run's own, and whether the folder has moved.

Each start writes the resolved config to a hidden file, and the same text to config.yaml. A config.yaml that differs
from the hidden file was written or edited by the user, and is never written again. A folder may lack the hidden file,
since earlier releases wrote none and `cp run/*` leaves it behind. Its config.yaml is then the run's own if it has the
form that we write, and names the `output_dir` that the run recorded.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from megatron_pp.migrations.run_folder import looks_written_by_a_run, output_dirs_in_checkpoints
from megatron_pp.storage.files import hidden_temporary_path, write_atomically, write_synced

CONFIG_FILE = "config.yaml"
RESOLVED_CONFIG_FILE = ".resolved_config.yaml"
STARTED_AS_FILE = ".output_dir"
"""This file holds the `output_dir` that config.yaml was written with, which tells a move from an edit of that key."""


def config_file_of(run: Path) -> Path:
    """Returns the file with the run's resolved config, which is never a file of the user's. It may not exist yet."""
    is_absent = not (run / CONFIG_FILE).exists() and (run / RESOLVED_CONFIG_FILE).exists()
    return run / (RESOLVED_CONFIG_FILE if is_absent or has_config_of_the_user(run) else CONFIG_FILE)


def is_run(folder: Path) -> bool:
    """Returns whether a run has begun in the folder."""
    with contextlib.suppress(OSError):
        return any(_names_when_written(folder))
    return False


def has_config_of_the_user(run: Path) -> bool:
    """Returns whether the folder has a config.yaml that the user wrote or edited."""
    config = run / CONFIG_FILE
    resolved = run / RESOLVED_CONFIG_FILE
    if config.is_symlink():
        return True
    if not config.exists():
        return False
    try:
        written = [file.read_bytes() for file in (resolved, hidden_temporary_path(resolved)) if file.exists()]
        if config.read_bytes() in written:
            return False
        return resolved.exists() or not looks_written_by_a_run(config, _names_when_written(run))
    except OSError:
        return True


def write_config(run: Path, text: str, output_dir: str, keeps_config_file: bool) -> None:
    """Writes the resolved config to the hidden file, and to config.yaml unless that is the user's.

    Wherever a kill interrupts this, config.yaml equals the hidden file or its temporary file, and so is still
    recognized as the run's own.
    """
    config = run / CONFIG_FILE
    resolved = run / RESOLVED_CONFIG_FILE
    temporary = hidden_temporary_path(resolved)
    if temporary.exists() and config.is_file() and temporary.read_bytes() == config.read_bytes():
        temporary.replace(resolved)  # the last start was killed just before it did this
    if keeps_config_file:  # the comment keeps the two files apart, even if the user's has the same settings
        write_synced(temporary, f"# The run's resolved config. {CONFIG_FILE} is the user's.\n{text}".encode())
    else:
        write_synced(temporary, text.encode())
        write_atomically(config, text)
    temporary.replace(resolved)
    write_atomically(run / STARTED_AS_FILE, output_dir)


def current_output_dir(config_file: Path, stated: str | None) -> str | None:
    """Returns the folder of `config_file` if the run was moved there from `stated`, and otherwise `stated`."""
    folder = config_file.parent
    if stated is None or Path(stated).expanduser().resolve() == folder.resolve():
        return stated
    return str(folder) if stated in _names_when_written(folder) else stated


def _names_when_written(folder: Path) -> Iterator[str]:
    """Yields the `output_dir` that the run in `folder` recorded, or else the one in each of its checkpoints."""
    with contextlib.suppress(FileNotFoundError):
        yield (folder / STARTED_AS_FILE).read_text(encoding="utf-8")
        return
    yield from output_dirs_in_checkpoints(folder)
