"""The step_N folders of a run: finding the newest whole one, and removing old ones."""

import contextlib
import functools
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from megatron_pp.checkpoint.manifest import MANIFEST_FILE, Manifest
from megatron_pp.checkpoint.tensor_store import METADATA_FILE
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.errors import CheckpointError, DamagedCheckpointError
from megatron_pp.storage.files import DRAFT_SUFFIX, hidden_draft, set_aside
from megatron_pp.storage.retry import retried
from megatron_pp.urls import without_credentials

logger = logging.getLogger(__name__)

CHECKPOINTS_FOLDER = "checkpoints"
REFERENCE_FOLDER = "reference"
"""Beside the steps: the frozen model that a loss such as DPO compares with."""
DAMAGED_SUFFIX = ".damaged"

_WHY_SET_ASIDE = {
    "damaged": "was set aside as damaged",
    "suspect": "was saved after the last good check of a faulty GPU",
    "abandoned": "was abandoned when its run went back to an earlier step",
    "partial": "is a save that has not finished",
}
_SET_ASIDE = re.compile(rf"\.?step_(?P<step>[0-9]+)\.(?P<kind>{'|'.join(_WHY_SET_ASIDE)})[-0-9a-f]*")


class Checkpoint(NamedTuple):
    """One whose files were verified, unless it comes from `peek_checkpoint`."""

    folder: Path
    manifest: Manifest


def step_folder(root: Path, step: int) -> Path:
    return root / f"step_{step}"


def step_of(folder_name: str) -> int | None:
    match = re.fullmatch(r"step_(0|[1-9][0-9]*)", folder_name)
    return int(match[1]) if match else None


def why_set_aside(folder_name: str) -> str | None:
    """Returns why a run does not use a folder such as step_8.suspect, or None for any other name."""
    match = _SET_ASIDE.fullmatch(folder_name)
    return _WHY_SET_ASIDE[match["kind"]] if match else None


def real_name(folder: Path) -> str:
    """Returns the name of the folder that a link, or a path such as `.`, stands for."""
    return os.path.basename(os.path.realpath(folder.expanduser()))


def require_not_set_aside(folder_name: str, shown: str) -> None:
    """Refuses a checkpoint that its run has set aside. Its checksums may well match, so only its name tells."""
    if reason := why_set_aside(folder_name):
        raise CheckpointError(
            f"{shown} {reason}; name another checkpoint, or copy it to another name to use it all the same",
            on_every_rank=True,
        )


def faults_after(step: int, folder_names: Iterable[str]) -> list[str]:
    """Describes each later checkpoint that was set aside. A save that has not finished never was a checkpoint."""
    matches = filter(None, map(_SET_ASIDE.fullmatch, sorted(folder_names)))
    return [f"{it[0]} {why_set_aside(it[0])}" for it in matches if int(it["step"]) > step and it["kind"] != "partial"]


def last_checkpoint_is_unusable(run: str, faults: list[str], older: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(
        f"the last checkpoint of {run} cannot be used ({', '.join(faults)}); "
        f"restore it, or take the older step by naming {older}",
        on_every_rank=True,
    )


def saved_steps(root: Path) -> list[int]:
    """Raises OSError, where a glob would take a folder that cannot be read for an empty one."""
    try:
        listed = retried(functools.partial(os.listdir, root))
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted(step for step in map(step_of, listed) if step is not None)


def peek_checkpoint(path: Path) -> Checkpoint | None:
    """What `find_checkpoint` would find if nothing is damaged: a quick look by one process, which reads no tensors."""
    path = path.expanduser()
    with contextlib.suppress(OSError):
        root = path / CHECKPOINTS_FOLDER if (path / CHECKPOINTS_FOLDER).is_dir() else path
        for folder in (path, *(step_folder(root, step) for step in reversed(saved_steps(root)))):
            with contextlib.suppress(CheckpointError):
                return Checkpoint(folder, Manifest.read(folder))
    return None


def verified(folder: Path, mesh: Mesh, with_base: bool = True) -> Checkpoint:
    """The ranks share the reading."""
    with mesh.failing_together():
        manifest = Manifest.read(folder)
        manifest.verify_files(folder, mesh.rank, mesh.world_size)
    if with_base and (base := manifest.base_folder(folder)):
        verified(base, mesh)
    return Checkpoint(folder, manifest)


def damage_of(folder: Path, mesh: Mesh) -> str | None:
    try:
        verified(folder, mesh)
    except DamagedCheckpointError as error:
        return str(error)
    return None


def newest_checkpoint(root: Path, mesh: Mesh, with_base: bool = True) -> Checkpoint | None:
    """Returns the newest whole checkpoint, for a resume to train any lost steps again. None means it never saved."""
    checkpoint, faults = _newest_whole(root, mesh, with_base)
    if checkpoint and mesh.rank == 0:
        for fault in faults:
            logger.warning("%s; it stays on disk, and %s is used", fault, checkpoint.folder.name)
    return checkpoint


def _last_checkpoint(root: Path, mesh: Mesh) -> Checkpoint | None:
    """Returns a run's last checkpoint and never an older one, which is another model. None means it never saved."""
    checkpoint, faults = _newest_whole(root, mesh, with_base=True)
    if checkpoint is None:
        return None
    faults += mesh.from_first(faults_after(step_of(checkpoint.folder.name) or 0, (it.name for it in root.glob("*"))))
    if faults:
        raise last_checkpoint_is_unusable(str(root), faults, str(checkpoint.folder))
    return checkpoint


def _newest_whole(root: Path, mesh: Mesh, with_base: bool) -> tuple[Checkpoint | None, list[str]]:
    """Returns the newest whole checkpoint, and what is wrong with each later one. It raises if all are damaged."""
    with mesh.failing_together():
        try:
            listed = saved_steps(root) if mesh.rank == 0 else []
        except OSError as error:
            raise CheckpointError(f"cannot list {root}: {error.strerror}; fix that and run again") from error
    steps, damaged_earlier = mesh.from_first((listed, sorted(root.glob(f"step_*{DAMAGED_SUFFIX}*"))))
    faults: list[str] = []
    for step in reversed(steps):
        try:
            return verified(step_folder(root, step), mesh, with_base), faults
        except DamagedCheckpointError as error:
            faults.append(f"step_{step} is damaged: {error}")
    if faults := faults + [f"{folder.name} was set aside earlier" for folder in damaged_earlier]:
        raise DamagedCheckpointError(
            f"no checkpoint in {root} is usable ({'; '.join(faults)}); restore one from a backup, "
            "or start again in another trainer_cfg.output_dir",
            on_every_rank=True,
        )
    return None, []


def find_checkpoint(path: Path, mesh: Mesh) -> Checkpoint:
    """`path` is one checkpoint, a run's folder, or the folder of its checkpoints. It never takes an older step."""
    if re.match(r"\w+:/", str(path)) and not path.exists():  # a Path keeps one slash of a URL's two
        raise CheckpointError(
            f"{without_credentials(str(path).replace(':/', '://', 1))} is a URL, which only checkpoint_cfg.init_from "
            "and branch_from take; download it, and name the copy",
            on_every_rank=True,
        )
    path = path.expanduser()
    require_not_set_aside(mesh.from_first(real_name(path)), str(path))
    is_one, is_run = mesh.from_first(
        ((path / MANIFEST_FILE).exists() or (path / METADATA_FILE).exists(), (path / CHECKPOINTS_FOLDER).is_dir())
    )
    found = verified(path, mesh) if is_one else _last_checkpoint(path / CHECKPOINTS_FOLDER if is_run else path, mesh)
    if found is None:
        fault = "holds no checkpoint" if path.exists() else "does not exist"
        raise CheckpointError(
            f"{path} {fault}; name a run's output_dir, or a checkpoints/step_N folder in it", on_every_rank=True
        )
    return found


def tidy(root: Path, resumed_step: int, keep_as: str | None) -> None:
    """Drops half-written folders, and clears the way for the steps that will run again.

    Those steps' folders are removed, or get the suffix `keep_as`, so that neither saves nor retention touch them.
    """
    for draft in root.glob(f"*{DRAFT_SUFFIX}"):
        shutil.rmtree(draft, ignore_errors=True)
    for folder in [step_folder(root, step) for step in saved_steps(root) if step > resumed_step]:
        if keep_as:
            set_aside(folder, keep_as)
        else:
            _remove(folder)


def prune(root: Path, keep: int | None, is_spared: Callable[[int], bool]) -> None:
    """What cannot be removed now is no reason to stop a run, and the next call tries it again."""
    try:
        for step in saved_steps(root)[:-keep] if keep else ():
            if not is_spared(step):
                retried(functools.partial(_remove, step_folder(root, step)))
    except OSError as error:
        logger.warning("cannot remove an old step from %s (%s); training goes on", root, error.strerror)


def _remove(folder: Path) -> None:
    # Renamed first, so that neither a kill nor a reader meets a half-deleted folder under a real name.
    shutil.rmtree(folder.rename(hidden_draft(folder)), ignore_errors=True)
