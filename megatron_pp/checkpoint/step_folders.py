"""The step_N folders of a run: their names, their quarantine, and the verification of their checksums.

A quarantined checkpoint has been renamed with a suffix, as in step_8.damaged, so that no run resumes from it.
"""

import functools
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from megatron_pp.checkpoint.manifest import Manifest
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.errors import CheckpointError, DamagedCheckpointError
from megatron_pp.storage.retry import retried
from megatron_pp.utils.liveness import limited

CHECKPOINTS_FOLDER, ADAPTERS_FOLDER, BROADCASTS_FOLDER = "checkpoints", "adapters", "broadcasts"
REFERENCE_FOLDER = "reference"
"""The folder beside the steps that holds the frozen reference model of a loss such as DPO."""
DOWNLOADS_FOLDER = ".downloads"
DAMAGED_SUFFIX, ABANDONED_SUFFIX, SUSPECT_SUFFIX = ".damaged", ".abandoned", ".suspect"

_QUARANTINE_REASONS = {
    "damaged": "was quarantined as damaged",
    "suspect": "was saved after the last good check of a faulty GPU",
    "abandoned": "was abandoned when its run went back to an earlier step",
    "partial": "is a save that has not finished",
}
_QUARANTINED = re.compile(rf"\.?step_(?P<step>[0-9]+)\.(?P<kind>{'|'.join(_QUARANTINE_REASONS)})[-0-9a-f]*")


class Checkpoint(NamedTuple):
    """A checkpoint's folder and manifest. Its files have been verified, unless it was only peeked at."""

    folder: Path
    manifest: Manifest


def step_name(step: int) -> str:
    return f"step_{step}"


def step_folder(root: Path, step: int) -> Path:
    return root / step_name(step)


def in_checkpoints(*names: str) -> str:
    """Returns the path of a folder or file under checkpoints/, as a mirror names it."""
    return "/".join([CHECKPOINTS_FOLDER, *names])


def step_of(folder_name: str) -> int | None:
    """Returns the N of a folder named step_N, or None for any other name."""
    match = re.fullmatch(r"step_(0|[1-9][0-9]*)", folder_name)
    return int(match[1]) if match else None


def quarantine_reason(folder_name: str) -> str | None:
    """Returns why a run does not use a folder such as step_8.suspect, or None for any other name."""
    match = _QUARANTINED.fullmatch(folder_name)
    return _QUARANTINE_REASONS[match["kind"]] if match else None


def real_name(folder: Path) -> str:
    """Returns the name of the folder that a link, or a path such as `.`, stands for."""
    return os.path.basename(os.path.realpath(folder.expanduser()))


def require_not_quarantined(folder_name: str, shown: str) -> None:
    """Refuses a checkpoint that its run has quarantined. Its checksums may well match, so only its name tells."""
    if reason := quarantine_reason(folder_name):
        raise CheckpointError(
            f"{shown} {reason}",
            advice="name another checkpoint, or copy it to another name to use it all the same",
            on_every_rank=True,
        )


def faults_after(step: int, folder_names: Iterable[str]) -> list[str]:
    """Describes each quarantined checkpoint after `step`. An unfinished save was never one, and is left out."""
    matches = filter(None, map(_QUARANTINED.fullmatch, sorted(folder_names)))
    return [
        f"{match[0]} {quarantine_reason(match[0])}"
        for match in matches
        if int(match["step"]) > step and match["kind"] != "partial"
    ]


def saved_steps(root: Path) -> list[int]:
    """Returns the steps that have a folder under `root`, in order.

    Raises OSError if `root` cannot be read, where a glob would take it for an empty folder.
    """
    try:
        listed = retried(functools.partial(os.listdir, root))
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted(step for step in map(step_of, listed) if step is not None)


def verified(folder: Path, mesh: Mesh, with_base: bool = True) -> Checkpoint:
    """Returns the checkpoint in `folder` if all checksums match. The ranks share the reading of its files.

    Raises DamagedCheckpointError otherwise. With `with_base`, it also verifies the frozen base of a LoRA checkpoint.
    """
    with limited("the verification of a checkpoint"), mesh.sync_errors():
        manifest = Manifest.read(folder)
        manifest.verify_files(folder, mesh.rank, mesh.world_size)
    if with_base and (base := manifest.base_folder(folder)):
        verified(base, mesh)
    return Checkpoint(folder, manifest)


def damage_of(folder: Path, mesh: Mesh) -> str | None:
    """Returns what is wrong with a checkpoint, or None if it is intact. Every rank calls it."""
    try:
        verified(folder, mesh)
    except DamagedCheckpointError as error:
        return str(error)
    return None
