"""The part of a loaded LoRA adapter that belongs to a vision tower.

Only the text model is trained, so these tensors never change. They are saved in every checkpoint, written out again
with the adapter, and merged into the base's vision tower by a full export.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import safetensors.torch
from torch import Tensor

from megatron_pp.checkpoint.assets import MERGED_TOWERS_FOLDER, Assets
from megatron_pp.checkpoint.step_folders import Checkpoint
from megatron_pp.config.lora import LoRAConfig
from megatron_pp.families.adapter_formats import name_in_tower
from megatron_pp.families.family import Family
from megatron_pp.lora.peft_files import AdapterFiles
from megatron_pp.storage.retry import retried

TOWER_FILE = "adapter/tower.safetensors"
_A, _B = ".lora_A.weight", ".lora_B.weight"


@dataclass
class TowerAdapter:
    """An adapter's tensors for a vision tower. There are none for most adapters."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    """The A and B matrices and fully saved modules, under their names in a loaded model. Each B includes its scale."""

    @staticmethod
    def of_adapter(files: AdapterFiles) -> "TowerAdapter":
        """Reads an adapter's tower tensors. It skips a pair whose B is still zero, as after training on text alone."""
        stored = files.read(files.in_tower)
        tensors = {files.in_tower[name]: tensor for name, tensor in stored.items() if ".lora_" not in name}
        for prefix in (name.removesuffix(_B) for name, tensor in stored.items() if name.endswith(_B) and tensor.any()):
            a, b = stored[prefix + _A], stored[prefix + _B]
            tensors[files.in_tower[prefix + _A]] = a
            tensors[files.in_tower[prefix + _B]] = b.float() * files.scale_of(prefix, len(a))
        return TowerAdapter(tensors)

    @staticmethod
    def of_checkpoint(checkpoint: Checkpoint) -> "TowerAdapter":
        return _read(checkpoint, TOWER_FILE) if TOWER_FILE in checkpoint.manifest.files else TowerAdapter()

    def checkpoint_files(self) -> dict[str, bytes]:
        return {TOWER_FILE: safetensors.torch.save(self.tensors)} if self.tensors else {}

    def merged(self, family: Family, stored_name: str, weight: Tensor) -> Tensor:
        """Returns a tensor of the base's files with this adapter merged into it."""
        name = name_in_tower(family, stored_name) or ""
        module = name.removesuffix(".weight")
        if module + _A not in self.tensors:
            return self.tensors.get(name, weight).to(weight.dtype)
        term = self.tensors[module + _B].flatten(1) @ self.tensors[module + _A].float().flatten(1)
        return (weight.float() + term.view(weight.shape)).to(weight.dtype)

    def at_scale_of(self, lora: LoRAConfig) -> dict[str, Tensor]:
        """Returns the tensors for the file of an adapter with these settings."""
        return {name: tensor / lora.scale if name.endswith(_B) else tensor for name, tensor in self.tensors.items()}

    def added_to(self, config: Mapping[str, Any], lora: LoRAConfig) -> dict[str, Any]:
        """Returns an adapter_config.json that also names the modules of `at_scale_of`."""
        ranks = {name.removesuffix(_A): len(tensor) for name, tensor in self.tensors.items() if name.endswith(_A)}
        owners = {name.rpartition(".")[0] for name in self.tensors if ".lora_" not in name}
        prefixes = tuple(f"{owner}." for owner in owners)
        outermost = [module for module in sorted(owners) if not module.startswith(prefixes)]
        result = dict(config)
        result["target_modules"] = [*config["target_modules"], *sorted(ranks)]
        result["modules_to_save"] = [*(config["modules_to_save"] or ()), *outermost] or None
        if other_ranks := {re.escape(module): rank for module, rank in ranks.items() if rank != lora.rank}:
            alphas = {pattern: rank * lora.scale for pattern, rank in other_ranks.items()}
            result["rank_pattern"] = config.get("rank_pattern", {}) | other_ranks
            result["alpha_pattern"] = config.get("alpha_pattern", {}) | alphas
        return result


def with_tower_merged(assets: Assets) -> Assets:
    """Returns the assets with the tower adapter moved among those that count as merged into the base.

    That applies once the adapter is merged, as in an average. Its tower tensors then belong to no later adapter.
    """
    files = dict(assets.files)
    if content := files.pop(TOWER_FILE, None):
        number = sum(name.startswith(MERGED_TOWERS_FOLDER) for name in files)
        files[f"{MERGED_TOWERS_FOLDER}/{number:04d}.safetensors"] = content
    return replace(assets, files=files)


def towers_to_merge(checkpoint: Checkpoint) -> list[TowerAdapter]:
    """Returns the tower adapters that a full export merges into the base's vision tower, in order."""
    merged = sorted(name for name in checkpoint.manifest.files if name.startswith(MERGED_TOWERS_FOLDER))
    return [*(_read(checkpoint, name) for name in merged), TowerAdapter.of_checkpoint(checkpoint)]


def _read(checkpoint: Checkpoint, name: str) -> TowerAdapter:
    return TowerAdapter(safetensors.torch.load(retried((checkpoint.folder / name).read_bytes)))
