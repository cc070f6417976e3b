"""Writes and reads LoRA adapters in peft's format: adapter_model.safetensors and adapter_config.json.

A pair is the A and B matrices of one adapted projection. Our models have one pair for each projection and expert. peft,
vLLM and SGLang may need them stacked or split instead (families/adapter_formats.py), so they are rearranged here.
"""

import json
import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_pp.checkpoint.huggingface.tower_adapter import TowerAdapter
from megatron_pp.checkpoint.huggingface.weight_import import fill_from_parts
from megatron_pp.config.model import WEIGHTLESS_KEYS, MegatronPPModelConfig
from megatron_pp.config.schema.dtypes import to_dtype
from megatron_pp.config.schema.origins import is_set
from megatron_pp.errors import CheckpointError
from megatron_pp.lora import peft_files as peft
from megatron_pp.lora.saved_layout import SavedLayout
from megatron_pp.outline import Outline
from megatron_pp.parallel.zero.state_chunks import Chunk
from megatron_pp.storage.files import new_folder, write_synced
from megatron_pp.storage.retry import retried
from megatron_pp.storage.tensor_files import save_tensors

logger = logging.getLogger(__name__)

STABLE_FILE = "STABLE"
"""The empty file that marks an adapter's folder as complete."""
ADAPTER_FILES = peft.WEIGHTS_FILE, peft.CONFIG_FILE, STABLE_FILE


def has_multimodal_base(outline: Outline, base_config: Mapping[str, Any]) -> bool:
    """Returns whether the model is the text part of a multimodal base.

    `base_config` is the config.json that the weights descend from. It is empty if none was kept.
    """
    cfg, multimodal_type = outline.cfg, outline.names.family.multimodal_type
    model_type = base_config.get("model_type", cfg.family if cfg.pretrained else None)
    return multimodal_type is not None and model_type == multimodal_type


def require_supported(layout: SavedLayout, tower: TowerAdapter) -> None:
    """Raises if the adapter's save format cannot hold all of its tensors."""
    layout.require_supported()
    if tower.tensors and layout.is_multimodal and layout.is_for_a_server:
        raise layout.refusal(
            f"the trained {min(tower.tensors)} of the vision tower", "start from an adapter on the text model alone"
        )


def write_adapter(
    folder: Path,
    weights: Mapping[str, Tensor],
    outline: Outline,
    layout: SavedLayout,
    tower: TowerAdapter,
    fingerprint: str,
    dtype: str,
    add_files: Callable[[Path], None] | None = None,
) -> None:
    """Writes an adapter from its unsharded `weights`, which have our names.

    The folder appears complete, with its STABLE marker, or not at all.
    """
    require_supported(layout, tower)
    names = outline.names
    lora = layout.targets.lora
    config = layout.config()
    theirs = outline.under_stored_names(weights) | _zero_pairs(layout)
    # As it loads, peft renames LoRA tensors from their stored to their loaded names, but not `modules_to_save`.
    tensors = {name if ".lora_" in name else names.family.loaded_name(name): tensor for name, tensor in theirs.items()}
    if outline.cfg.tie_embeddings and f"{names.embedding}.weight" in tensors:
        tensors[f"{names.head}.weight"] = tensors[f"{names.embedding}.weight"]
    tensors = _with_pairs_split(_with_experts_stacked(tensors, layout), layout)
    tensors = {layout.name_in_base(name): tensor for name, tensor in tensors.items()}
    if layout.is_multimodal:
        tensors |= tower.at_scale_of(lora)
        config = tower.added_to(config, lora)
    stored = {
        peft.TENSOR_PREFIX + name: tensor.to(
            torch.float32 if name.endswith(f".{names.family.selection_bias_name}") else to_dtype(dtype),
            copy=True,
            memory_format=torch.contiguous_format,
        )
        for name, tensor in tensors.items()
    }
    metadata = {"format_version": str(peft.ADAPTER_FORMAT_VERSION), "base_fingerprint": fingerprint}
    metadata[peft.WEIGHTLESS_FIELD] = json.dumps(_weightless_settings_of(outline.cfg))

    def write() -> None:
        with new_folder(folder) as temporary:
            save_tensors(temporary / peft.WEIGHTS_FILE, stored, metadata)
            write_synced(temporary / peft.CONFIG_FILE, f"{json.dumps(config, indent=2)}\n".encode())
            if add_files:
                add_files(temporary)
            (temporary / STABLE_FILE).touch()

    retried(write)


def _weightless_settings_of(cfg: MegatronPPModelConfig) -> dict[str, Any]:
    """Returns the settings that change what a model computes but have no weights."""
    return {name: value for name, value in asdict(cfg).items() if name in WEIGHTLESS_KEYS}


def _with_experts_stacked(tensors: dict[str, Tensor], layout: SavedLayout) -> dict[str, Tensor]:
    """Returns the tensors with one pair for each stack of experts.

    The pairs of the stack's projections become blocks on the diagonal of that pair.
    """
    family = layout.targets.names.family
    moe = layout.targets.cfg.moe
    tensors = dict(tensors)
    for experts, stacks in layout.stacks.items():
        assert moe is not None
        for place, stack in enumerate(stacks):
            modules = [
                [family.of_expert(f"{experts}.{name}", expert) for name in family.stacked_experts[stack]]
                for expert in range(moe.num_experts)
            ]
            a = [[tensors.pop(f"{module}.lora_A.weight") for module in of_expert] for of_expert in modules]
            b = [[tensors.pop(f"{module}.lora_B.weight") for module in of_expert] for of_expert in modules]
            # peft wraps the module once for each stack, the first innermost.
            prefix = experts + ".base_layer" * (len(stacks) - 1 - place)
            tensors[f"{prefix}.lora_A.weight"] = torch.cat([torch.cat(each) for each in a])
            tensors[f"{prefix}.lora_B.weight"] = torch.stack([torch.block_diag(*each) for each in b], -1).flatten(1)
    return tensors


def _with_pairs_split(tensors: dict[str, Tensor], layout: SavedLayout) -> dict[str, Tensor]:
    """Splits the pairs of the fused projections that the server accepts only in parts."""
    names = layout.targets.names
    result = {}
    widths = {module: fused for modules in names.modules.values() for module, fused in modules.items()}
    for name, tensor in tensors.items():
        module, _, side = name.partition(".lora_")
        parent, _, word = module.rpartition(".")
        if (split := layout.rules.splits.get(word)) is None:
            result[name] = tensor
            continue
        if side == "A.weight":
            pieces = [tensor] * len(split.parts)
        elif split.is_interleaved:
            pieces = list(tensor.unflatten(0, (-1, len(split.parts))).unbind(1))
        else:
            pieces = list(tensor.split(widths[module]))
        result |= {f"{parent}.{part}.lora_{side}": piece for part, piece in zip(split.parts, pieces, strict=True)}
    return result


def _zero_pairs(layout: SavedLayout) -> dict[str, Tensor]:
    """Returns pairs of zeros for the projections that the format needs and that the run did not adapt."""
    targets = layout.targets
    if not (absent := sorted(layout.with_pairs - targets.adapted)):
        return {}
    only_absent = Outline(replace(targets.cfg, lora=replace(targets.lora, target_modules=absent)))
    adapters = only_absent.shapes.keys() - only_absent.base_shapes.keys()
    return only_absent.under_stored_names({name: torch.zeros(only_absent.shapes[name]) for name in adapters})


def read_adapter(files: peft.AdapterFiles, outline: Outline, fingerprint: str, chunks: Iterable[Chunk]) -> None:
    """Fills the chunks from a saved adapter. Raises CheckpointError if it does not fit this model and its base."""
    cfg, names, source = outline.cfg, outline.names, files.source
    loaded_name = names.family.loaded_name
    tensors = _as_our_pairs(files, outline)
    # A router that was saved without its selection bias keeps the base's.
    absent = {name for name in outline.selection_biases if outline.stored_tensors(name)[0].name not in tensors}
    parts = (part for name in outline.adapter_shapes if name not in absent for part in outline.stored_tensors(name))
    expected = {loaded_name(part.name): part.shape for part in parts}
    if cfg.tie_embeddings and f"{names.embedding}.weight" in expected:
        embedding = tensors.get(f"{names.embedding}.weight")
        head = tensors.pop(f"{names.head}.weight", None)
        if embedding is None or head is None or not torch.equal(embedding, head):
            raise _needs_own_model(source, "keeps the embedding and the head apart, and this model ties them")
    if full_weights := sorted(name for name in tensors.keys() - expected.keys() if ".lora_" not in name):
        raise _needs_own_model(source, f"brings its own {full_weights[0]}, where this model has the base's")
    for name, shape in expected.items():
        if name not in tensors or tensors[name].shape != shape:
            found = list(tensors[name].shape) if name in tensors else "absent"
            raise files.for_another_base(f"{name} is {found} there and {list(shape)} here")
    for name in tensors.keys() - expected.keys():
        if not name.endswith("lora_A.weight") and tensors[name].any():
            raise files.for_another_base(f"{name} has no place in this model")
    if files.metadata.get("base_fingerprint", fingerprint) != fingerprint:
        raise files.for_another_base("the shapes agree, but the frozen weights differ")
    ours = _weightless_settings_of(cfg)
    for name, theirs in files.weightless_settings.items():
        if theirs != ours[name] and not is_set(cfg, name):
            raise _needs_own_model(
                source, f"was trained with model_cfg.{name}={theirs}, and this model has {ours[name]}"
            )
    if (dropout := files.config.get("lora_dropout")) and cfg.lora and dropout != cfg.lora.dropout:
        logger.info(
            "%s has lora_dropout=%s; training follows model_cfg.lora.dropout=%s", source, dropout, cfg.lora.dropout
        )
    chunks = (chunk for chunk in chunks if chunk.name not in absent)
    fill_from_parts(chunks, outline, lambda part, box: tensors[loaded_name(part.name)][box])


def _needs_own_model(source: str, reason: str) -> CheckpointError:
    return CheckpointError(f"the adapter {source} {reason}", advice=f"build the model with {peft.KEY}={source}")


def _as_our_pairs(files: peft.AdapterFiles, outline: Outline) -> dict[str, Tensor]:
    """Returns the adapter's tensors with one A and B for each projection and expert, at this model's rank and scale."""
    cfg = outline.cfg
    assert cfg.lora is not None
    stored = files.read([*files.saved, *(f"{pair.prefix}.lora_{side}.weight" for pair in files.pairs for side in "AB")])
    tensors = {f"{module}.{name.rpartition('.')[2]}": stored[name] for name, module in files.saved.items()}
    for pair in files.pairs:
        if (padding := cfg.lora.rank - pair.rank) < 0:
            raise CheckpointError(
                f"{files.source} has rank {pair.rank}, above model_cfg.lora.rank={cfg.lora.rank}",
                advice=f"set {peft.KEY}, which takes the rank from the file",
            )
        a = stored[f"{pair.prefix}.lora_A.weight"].float()
        b = stored[f"{pair.prefix}.lora_B.weight"].float() * (pair.scale / cfg.lora.scale)
        # peft stacks A as [experts * rank, in], and B as [out, rank * experts].
        stored_rank = pair.rank * (len(pair.modules) if pair.is_block_diagonal else 1)
        all_a = a.unflatten(0, (-1, stored_rank))
        all_b = b.unflatten(1, (stored_rank, -1)).permute(2, 0, 1)
        if pair.is_transposed:
            all_a, all_b = all_b.mT, all_a.mT
        for expert, (a, b) in enumerate(zip(all_a, all_b, strict=True)):
            for place, (module, rows) in enumerate(zip(pair.modules, b.chunk(len(pair.modules)), strict=True)):
                own = slice(place * pair.rank, (place + 1) * pair.rank) if pair.is_block_diagonal else slice(None)
                name = outline.names.family.of_expert(module, expert) if pair.is_stacked else module
                tensors[f"{name}.lora_A.weight"] = torch.nn.functional.pad(a[own], (0, 0, 0, padding))
                tensors[f"{name}.lora_B.weight"] = torch.nn.functional.pad(rows[:, own], (0, padding))
    return tensors
