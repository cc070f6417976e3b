"""The tensors that a model has as a Hugging Face model. An export writes them, and a live model streams them."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_pp.errors import CheckpointError
from megatron_pp.families.registry import config_for
from megatron_pp.model.moe import Router
from megatron_pp.model.stacked import Stacked
from megatron_pp.outline import Outline


class Exported(NamedTuple):
    tensor: Stacked
    source: str | None
    """The parameter that it is a part of, or None for zeros."""


def exported_tensors(outline: Outline) -> Iterator[Exported]:
    for name in outline.base_shapes:
        yield from (Exported(part, name) for part in outline.stored_tensors(name))
    for name, shape in outline.names.family.zero_tensors(outline.cfg).items():
        yield Exported(Stacked(name, (0,) * len(shape), shape, None), None)


def selection_biases(outline: Outline) -> dict[str, torch.Size]:
    """The names and shapes of the routers' buffers."""
    routers = ((name, module) for name, module in outline.decoder.named_modules() if isinstance(module, Router))
    return {f"{name}.selection_bias": router.selection_bias.shape for name, router in routers}


def require_exportable(outline: Outline, has_selection_biases: bool) -> None:
    cfg, names = outline.cfg, outline.names
    config_for(cfg)
    if cfg.lora and cfg.lora.moe_lora_mode != "per_projection":
        raise CheckpointError(
            f"a {cfg.lora.moe_lora_mode} adapter bypasses the experts, so it cannot be merged into their weights; "
            "export it alone with --adapter-only"
        )
    if has_selection_biases:
        raise CheckpointError(
            f"the routers have selection biases (model_cfg.moe.bias_update_rate), which the family "
            f"{names.family.name} cannot hold, so this run cannot be exported"
        )
    if names.unknown:
        raise CheckpointError(
            f"the family {names.family.name} has no name for {names.unknown[0]}, so this model cannot be exported; "
            "add it to the family's layer_names, with one name or one for each fused projection"
        )


def adapter_pair_names(name: str) -> list[str]:
    """The stored names of the A and the B that would adapt an exported tensor."""
    return [f"{name.removesuffix('.weight')}.lora_{side}.weight" for side in "AB"]


def merge_adapter(name: str, weight: Tensor, adapter: Mapping[str, Tensor], outline: Outline) -> None:
    """Adds to an exported tensor the pair that `adapter` has for it, if any. Those are fp32, under stored names."""
    a, b = map(adapter.get, adapter_pair_names(name))
    if outline.cfg.lora and a is not None and b is not None:
        weight.copy_(torch.addmm(weight.float(), b, a, alpha=outline.cfg.lora.scale))
