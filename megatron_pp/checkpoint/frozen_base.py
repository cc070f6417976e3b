"""The folder beside LoRA checkpoints that holds their frozen weights. It is written once, and again if damaged."""

import logging
import os
from dataclasses import replace
from pathlib import Path

from megatron_pp.checkpoint.manifest import Manifest
from megatron_pp.checkpoint.model_state import ModelState
from megatron_pp.checkpoint.saver import Saver
from megatron_pp.checkpoint.step_folders import DAMAGED_SUFFIX, damage_of
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.errors import CheckpointError
from megatron_pp.storage.files import quarantine
from megatron_pp.storage.retry import retried

logger = logging.getLogger(__name__)

_Stamps = list[tuple[str, int, int]]
"""The path, size and change time of each file in a folder."""


class FrozenBase:
    """Keeps the saved copy of a LoRA model's frozen weights intact. Every rank calls its method together."""

    def __init__(self, state: ModelState, saver: Saver, mesh: Mesh) -> None:
        self._state, self._saver, self._mesh = state, saver, mesh
        self._verified_stamps: _Stamps = []

    def ensure_saved(self, folder: Path, manifest: Manifest) -> None:
        """Saves the frozen weights to `folder`, unless it already holds an undamaged copy.

        Verifying the checksums takes as long as a full save, so it is done only in the first call and after a file has
        changed.
        """
        stamps = _stamps(folder) if self._mesh.rank == 0 else []
        exists, is_unchanged = self._mesh.broadcast_object((bool(stamps), stamps == self._verified_stamps))
        damage = damage_of(folder, self._mesh) if exists and not is_unchanged else None
        if damage:
            self._mesh.run_on_rank_0(lambda: _quarantine_damaged(folder, damage))
        if damage or not exists:
            bare = replace(manifest, extra={}, base=None, tokenizer=None)
            self._saver.save(folder, self._state.base_chunks(), bare, {}, background=False, then=None)
        self._verified_stamps = _stamps(folder) if self._mesh.rank == 0 else []


def _quarantine_damaged(folder: Path, damage: str) -> None:
    logger.warning("the frozen base is damaged (%s), so it is written again", damage)
    try:
        retried(lambda: quarantine(folder, DAMAGED_SUFFIX))
    except OSError as error:
        raise CheckpointError(f"cannot quarantine {folder}: {error.strerror}", advice="remove it") from error


def _stamps(folder: Path) -> _Stamps:
    def read() -> _Stamps:
        return sorted(
            (entry.path, entry.stat().st_size, entry.stat().st_ctime_ns) for entry in list(os.scandir(folder))
        )

    try:
        return retried(read)
    except OSError:  # if the folder does exist, the attempt to write it again will report what is wrong
        return []
