"""Saves and loads a live model: its checkpoints, its pretrained weights and its LoRA adapter."""

import itertools
import logging
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from megatron_pp.checkpoint.assets import Assets
from megatron_pp.checkpoint.frozen_base import FrozenBase
from megatron_pp.checkpoint.huggingface.adapter_files import (
    has_multimodal_base,
    read_adapter,
    require_supported,
    write_adapter,
)
from megatron_pp.checkpoint.huggingface.tower_adapter import TOWER_FILE, TowerAdapter, with_tower_merged
from megatron_pp.checkpoint.huggingface.weight_import import Pretrained
from megatron_pp.checkpoint.huggingface.weight_streaming import FullWeights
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
    """The random state of a model, which is all that dropout depends on."""

    seed: int
    training_passes: int = 0


class ModelFiles:
    """Saves and loads one rank's share of a model. Every rank calls each method together."""

    def __init__(
        self, model: RankModel, optimizer: DistributedOptimizer | None, mesh: Mesh, random: RandomState, assets: Assets
    ) -> None:
        self._random = random
        self._model, self._optimizer, self._mesh = model, optimizer, mesh
        self._cfg = model.outline.cfg
        self._state = ModelState(model, optimizer, mesh)
        self.saver = Saver(mesh)
        self._frozen_base = FrozenBase(self._state, self.saver, mesh)
        self.full_weights = FullWeights(model, self._state, mesh)
        self.assets = assets
        """The files that this model's checkpoints hold besides tensors. Only rank 0 has them."""
        self._tower = TowerAdapter()  # only rank 0 has its tensors

    def load_pretrained(self, with_tokenizer: bool) -> None:
        """Loads the Hugging Face weights that `model_cfg.pretrained` names, and keeps that model's assets."""
        cfg, model = self._cfg, self._model
        # A saved adapter brings its own copies of the fully trained modules, perhaps for a larger vocabulary.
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
        """Saves a checkpoint. Rank 0 calls `on_saved` once it is complete."""
        with self._mesh.sync_errors():
            extra = as_json(extra)
        manifest = self._manifest(extra)
        if self._cfg.lora:
            fingerprint = self._state.base_fingerprint()
            base = folder.with_name(f"base-{fingerprint}-{self._cfg.params_dtype}")
            self._frozen_base.ensure_saved(base, manifest)
            manifest.base = {"folder": base.name, "fingerprint": fingerprint}
        files = self.assets.files | self._tower.checkpoint_files()
        self.saver.save(folder, list(self._state.changing_chunks()), manifest, files, background, on_saved)

    def preflight_save(self, folder: Path, background: bool) -> None:
        """Makes a tiny save into `folder`, so that a storage fault shows before the first step."""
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
        self._frozen_base.ensure_saved(base, self._manifest({}))

    def load(self, checkpoint: Checkpoint, weights_only: bool) -> None:
        """Loads a checkpoint's weights and assets, and its optimizer state unless `weights_only` is set."""
        self._state.load(checkpoint, weights_only)
        self._mesh.run_on_rank_0(lambda: self._load_assets(checkpoint))
        self.require_supported_adapter()

    def _load_assets(self, checkpoint: Checkpoint) -> None:
        if (saved := Assets.of_checkpoint(checkpoint)) != Assets():
            self.assets = saved if self._cfg.lora else with_tower_merged(saved)
            self.assets.files.pop(TOWER_FILE, None)
        if self._cfg.lora and checkpoint.manifest.base:
            self._tower = TowerAdapter.of_checkpoint(checkpoint)

    def require_supported_adapter(self) -> None:
        """Refuses an adapter that `lora.save_format` cannot hold. That depends on the class which the base names."""
        if self._cfg.lora:
            self._mesh.run_on_rank_0(lambda: require_supported(self._saved_layout(), self._tower))

    def save_adapter(self, folder: Path) -> None:
        """Gathers the LoRA adapter on rank 0, which writes it in `lora.save_format`."""
        dtype = self._lora("save_adapter").save_dtype or self._model.outline.cfg.params_dtype
        fingerprint = self._state.base_fingerprint()
        weights = self.full_weights.adapter(to_dtype(dtype))

        def write() -> None:
            write_adapter(folder, weights, self._model.outline, self._saved_layout(), self._tower, fingerprint, dtype)

        self._mesh.run_on_rank_0(write)

    def load_adapter(self, source: str) -> None:
        """Loads a saved adapter, from a folder or the hub, into this model's LoRA weights."""
        self._lora("load_adapter")
        outline = self._model.outline
        tower = TowerAdapter()
        with self._mesh.sync_errors():
            files = AdapterFiles(source, outline.cfg, outline.names)
            if self._mesh.rank == 0:
                tower = TowerAdapter.of_adapter(files)
                layout = self._saved_layout()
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
        """Returns the layout of a saved adapter. It must run on rank 0, which alone has the base's config.json."""
        outline = self._model.outline
        assert outline.targets is not None
        base_config = self.assets.base_config()
        return SavedLayout(outline.targets, outline.targets.lora.save_format, has_multimodal_base(outline, base_config))

    def _lora(self, action: str) -> LoRAConfig:
        if self._cfg.lora is None:
            raise ConfigError(f"{action} needs an adapter", advice="set model_cfg.lora, or use apply_lora_to_model")
        return self._cfg.lora

    def _manifest(self, extra: Mapping[str, Any]) -> Manifest:
        updates = self._optimizer.updates if self._optimizer else 0
        manifest = Manifest(asdict(self._cfg), updates, self._random.seed, self._random.training_passes, dict(extra))
        return replace(manifest, tokenizer=self.assets.tokenizer, stop_ids=self.assets.stop_ids)
