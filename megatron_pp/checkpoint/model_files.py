"""Moves one model between this rank's memory and files: checkpoints, pretrained weights and adapters."""

import itertools
import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from megatron_pp.checkpoint.assets import PRETRAINED_FOLDER, Assets
from megatron_pp.checkpoint.frozen_base import FrozenBase
from megatron_pp.checkpoint.huggingface.adapter_files import (
    has_multimodal_base,
    read_adapter,
    require_supported,
    write_adapter,
)
from megatron_pp.checkpoint.huggingface.tower_adapter import TOWER_FILE, TowerAdapter, with_tower_merged
from megatron_pp.checkpoint.huggingface.weight_import import Pretrained
from megatron_pp.checkpoint.huggingface.weight_streaming import WholeWeights
from megatron_pp.checkpoint.manifest import Manifest, as_json
from megatron_pp.checkpoint.model_state import ModelState
from megatron_pp.checkpoint.saver import Saver
from megatron_pp.checkpoint.step_folders import Checkpoint
from megatron_pp.config.lora import LoRAConfig
from megatron_pp.config.schema.dtypes import to_dtype
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.errors import CheckpointError, ConfigError
from megatron_pp.lora.peft_files import AdapterFiles
from megatron_pp.lora.saved_layout import SavedLayout
from megatron_pp.optim.distributed_optimizer import DistributedOptimizer
from megatron_pp.parallel.runtime.rank_model import RankModel

logger = logging.getLogger(__name__)


@dataclass
class RandomState:
    """All that dropout depends on."""

    seed: int
    training_passes: int = 0


class ModelFiles:
    """Every rank calls its methods together."""

    def __init__(
        self, model: RankModel, optimizer: DistributedOptimizer | None, mesh: Mesh, random: RandomState, assets: Assets
    ) -> None:
        self._random = random
        self._model, self._cfg, self._optimizer, self._mesh = model, model.outline.cfg, optimizer, mesh
        self._state, self.saver = ModelState(model, optimizer, mesh), Saver(mesh)
        self._frozen_base = FrozenBase(self._state, self.saver, mesh)
        self.whole_weights = WholeWeights(model, self._state, mesh)
        self.assets = assets
        """On rank 0, what this model's checkpoints carry besides tensors."""
        self._tower = TowerAdapter()  # likewise on rank 0

    def load_pretrained(self, with_tokenizer: bool) -> None:
        cfg, model = self._cfg, self._model
        # A saved adapter brings its whole modules along, perhaps for a larger vocabulary.
        names = model.base_names if cfg.lora and cfg.lora.adapter else model.names_without_adapters
        with self._mesh.sync_errors():
            pretrained = Pretrained(model.outline)
        self._state.load_weights(names, pretrained.read_into)
        with self._mesh.sync_errors():
            pretrained.read_into(self._state.buffer_chunks())
            if self._mesh.rank == 0:
                pretrained.log_what_is_left_out()
                self.assets = Assets.of_pretrained(str(cfg.pretrained), with_tokenizer=with_tokenizer)

    def save(
        self,
        folder: Path,
        extra: Mapping[str, Any],
        background: bool,
        on_saved: Callable[[], None] | None,
    ) -> None:
        with self._mesh.sync_errors():
            extra = as_json(extra)
        manifest = self._manifest(extra)
        if self._cfg.lora:
            fingerprint = self._state.base_fingerprint()
            base = folder.with_name(f"base-{fingerprint}-{self._cfg.params_dtype}")
            self._frozen_base.ensure_whole(base, manifest)
            manifest.base = {"folder": base.name, "fingerprint": fingerprint}
        files = self.assets.files | self._tower.checkpoint_files()
        self.saver.save(folder, list(self._state.changing_chunks()), manifest, files, background, on_saved)

    def preflight_save(self, folder: Path, background: bool) -> None:
        """Tries all that a save into `folder` needs, so that a storage fault shows before the first step."""
        self.saver.preflight(folder.absolute(), list(self._state.changing_chunks()), self._manifest({}), background)

    def restore_base(self, checkpoint: Checkpoint) -> None:
        """Writes the damaged base of a LoRA checkpoint again, from this model's frozen weights."""
        base, recorded = checkpoint.manifest.base_folder(checkpoint.folder), checkpoint.manifest.base
        assert base is not None and recorded is not None
        if self._state.base_fingerprint() != recorded["fingerprint"]:
            raise CheckpointError(
                f"{base} is damaged, and the weights that the run began with have changed since",
                advice="restore one of the two",
                on_every_rank=True,
            )
        self._frozen_base.ensure_whole(base, self._manifest({}))

    def load(self, checkpoint: Checkpoint, weights_only: bool) -> None:
        self._state.load(checkpoint, weights_only)
        with self._mesh.sync_errors():
            if self._mesh.rank == 0 and (theirs := Assets.of_checkpoint(checkpoint)) != Assets():
                self.assets = theirs if self._cfg.lora else with_tower_merged(theirs)
                self.assets.files.pop(TOWER_FILE, None)
            if self._mesh.rank == 0 and self._cfg.lora and checkpoint.manifest.base:
                self._tower = TowerAdapter.of_checkpoint(checkpoint)
        self.require_supported_adapter()

    def require_supported_adapter(self) -> None:
        """Refuses an adapter that `lora.save_format` cannot hold. That depends on the class which the base names."""
        if self._cfg.lora:
            with self._mesh.sync_errors():
                if self._mesh.rank == 0:
                    require_supported(self._saved_layout(), self._tower)

    def save_adapter(self, folder: Path) -> None:
        dtype = self._lora("save_adapter").save_dtype or self._model.outline.cfg.params_dtype
        fingerprint, weights = self._state.base_fingerprint(), self.whole_weights.adapter(to_dtype(dtype))
        with self._mesh.sync_errors():
            if self._mesh.rank == 0:
                write_adapter(
                    folder, weights, self._model.outline, self._saved_layout(), self._tower, fingerprint, dtype
                )

    def load_adapter(self, source: str) -> None:
        self._lora("load_adapter")
        outline, tower = self._model.outline, TowerAdapter()
        with self._mesh.sync_errors():
            files = AdapterFiles(source, outline.cfg, outline.names)
            if self._mesh.rank == 0:
                tower, layout = TowerAdapter.of_adapter(files), self._saved_layout()
                require_supported(layout, tower)
                if tower.tensors:
                    fate = "are kept as they are" if layout.is_multimodal else "have no place in this text model"
                    logger.info("the %d tensors that %s has for a vision tower %s", len(tower.tensors), source, fate)
        fingerprint = self._state.base_fingerprint()
        buffers = [chunk for chunk in self._state.buffer_chunks() if chunk.name in outline.adapter_shapes]
        self._state.load_weights(
            self._model.own_names,
            lambda chunks: read_adapter(files, outline, fingerprint, itertools.chain(chunks, buffers)),
        )
        self._tower = tower

    def _saved_layout(self) -> SavedLayout:
        """Only rank 0 has the base's config.json."""
        outline = self._model.outline
        assert outline.targets is not None
        base_config = json.loads(self.assets.files.get(f"{PRETRAINED_FOLDER}/config.json", "{}"))
        return SavedLayout(outline.targets, outline.targets.lora.save_format, has_multimodal_base(outline, base_config))

    def _lora(self, action: str) -> LoRAConfig:
        if self._cfg.lora is None:
            raise ConfigError(f"{action} needs an adapter", advice="set model_cfg.lora, or use apply_lora_to_model")
        return self._cfg.lora

    def _manifest(self, extra: Mapping[str, Any]) -> Manifest:
        updates = self._optimizer.updates if self._optimizer else 0
        manifest = Manifest(asdict(self._cfg), updates, self._random.seed, self._random.training_passes, dict(extra))
        return replace(manifest, tokenizer=self.assets.tokenizer, stop_ids=self.assets.stop_ids)
