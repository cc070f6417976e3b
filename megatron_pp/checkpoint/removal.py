"""Removes saved steps from a local folder, or quarantines them. train/state/retention.py decides which.

Only the files that a step's own manifest lists are ever removed. Whatever else a user has put in its folder stays.
"""

import contextlib
import functools
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

from megatron_pp.checkpoint.huggingface.adapter_files import ADAPTER_FILES, STABLE_FILE
from megatron_pp.checkpoint.manifest import MANIFEST_FILE, files_listed_in, manifest_bytes_in
from megatron_pp.checkpoint.step_folders import ABANDONED_SUFFIX, REFERENCE_FOLDER, saved_steps, step_folder
from megatron_pp.storage.files import TEMPORARY_SUFFIX, hidden_temporary_path, quarantine
from megatron_pp.storage.retry import retried

logger = logging.getLogger(__name__)

_COMPLETION_MARKERS = MANIFEST_FILE, STABLE_FILE
"""The files that mark a folder as a complete checkpoint or adapter."""
_OUR_TEMPORARY_FOLDER = re.compile(
    rf"\.*(step_\d+|base-[-\w]+|{REFERENCE_FOLDER}|trial|uploading[-\w]*)({re.escape(TEMPORARY_SUFFIX)})+"
)


def remove_saved(folder: Path) -> None:
    """Removes a checkpoint or an adapter. Of a link to one, it removes the link. Raises OSError."""
    if folder.is_symlink():
        return folder.unlink()
    ours = _files_we_wrote(folder)
    present = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if not _is_real_folder(path)}
    if ours and present <= ours:
        # It is renamed first, so that neither a kill nor a reader meets a half-deleted folder under a real name.
        return shutil.rmtree(folder.rename(hidden_temporary_path(folder)), ignore_errors=True)
    for name in sorted(present & ours, key=lambda name: name not in _COMPLETION_MARKERS):
        (folder / name).unlink()
        with contextlib.suppress(OSError):  # it stops at the first folder that is not empty
            os.removedirs((folder / name).parent)


def _files_we_wrote(folder: Path) -> set[str]:
    if (folder / STABLE_FILE).exists():
        return set(ADAPTER_FILES)
    listed = files_listed_in(manifest_bytes_in(folder))
    return {*listed, MANIFEST_FILE} if listed else set()


def _is_real_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def prune(root: Path, expired: Callable[[list[int]], Iterable[int]]) -> None:
    """Removes those of the saved steps that `expired` returns. What cannot be removed now is left for the next call."""
    try:
        steps = [step for step in saved_steps(root) if _holds_a_save(step_folder(root, step))]
        for step in expired(steps):
            retried(functools.partial(remove_saved, step_folder(root, step)))
    except OSError as error:
        logger.warning("cannot remove an old step from %s (%s); training goes on", root, error.strerror)


def _holds_a_save(folder: Path) -> bool:
    return any((folder / name).exists() for name in _COMPLETION_MARKERS)


def tidy(root: Path, resumed_step: int, keep_as: str | None) -> None:
    """Removes our temporary folders, and frees the names of the steps that will run again. Raises OSError.

    The folders of the steps after `resumed_step` are quarantined with the suffix `keep_as`, or removed if it is None.
    """
    for temporary in root.glob(f"*{TEMPORARY_SUFFIX}"):
        if _OUR_TEMPORARY_FOLDER.fullmatch(temporary.name):
            shutil.rmtree(temporary, ignore_errors=True)
    for folder in [step_folder(root, step) for step in reversed(saved_steps(root)) if step > resumed_step]:
        if keep_as is None:
            remove_saved(folder)
        if folder.exists():
            quarantine(folder, keep_as or ABANDONED_SUFFIX)
