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


class FrozenBase:
    def __init__(self, state: ModelState, saver: Saver, mesh: Mesh) -> None:
        self._state, self._saver, self._mesh = state, saver, mesh
        self._when_whole: _Stamps = []

    def ensure_whole(self, folder: Path, manifest: Manifest) -> None:
        """Reading it all takes as long as a full save, so that is done only at first and once a file has changed."""
        stamps = _stamps(folder) if self._mesh.rank == 0 else []
        exists, is_unchanged = self._mesh.broadcast_object((bool(stamps), stamps == self._when_whole))
        damage = damage_of(folder, self._mesh) if exists and not is_unchanged else None
        if damage:
            with self._mesh.sync_errors():
                if self._mesh.rank == 0:
                    logger.warning("the frozen base is damaged (%s), so it is written again", damage)
                    try:
                        retried(lambda: quarantine(folder, DAMAGED_SUFFIX))
                    except OSError as error:
                        raise CheckpointError(
                            f"cannot move {folder} aside: {error.strerror}", advice="remove it"
                        ) from error
        if damage or not exists:
            bare = replace(manifest, extra={}, base=None, tokenizer=None)
            self._saver.save(folder, self._state.base_chunks(), bare, {}, background=False, then=None)
        self._when_whole = _stamps(folder) if self._mesh.rank == 0 else []


def _stamps(folder: Path) -> _Stamps:
    def read() -> _Stamps:
        return sorted(
            (entry.path, entry.stat().st_size, entry.stat().st_ctime_ns) for entry in list(os.scandir(folder))
        )

    try:
        return retried(read)
    except OSError:  # if it is there after all, writing it again will say what is wrong
        return []
