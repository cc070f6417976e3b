"""The tensors that a model has in Hugging Face's format. An export writes them, and a live model streams them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from megatron_pp.checkpoint.huggingface.base_layout import BaseLayout
from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.errors import CheckpointError, MegatronPPError
from megatron_pp.families.registry import config_for
from megatron_pp.families.serving import serving_faults
from megatron_pp.model.shard import Stacked
from megatron_pp.outline import Outline


class Exported(NamedTuple):
    """One tensor of an export, and where its values come from."""

    name: str
    parts: list[Stacked]
    """Its one part, or the parts of all experts in order, where the files stack them."""
    source: str | None
    """The parameter or buffer that holds the parts, or None for a tensor of zeros."""
    dtype: torch.dtype
    stacking: Literal["out_in", "in_out"] | None = None
    """The order of each expert's dimensions in a stack."""

    @property
    def bytes(self) -> int:
        return sum(math.prod(part.shape) for part in self.parts) * self.dtype.itemsize

    def join(self, values: Sequence[Tensor]) -> Tensor:
        """Returns the tensor, given the values of its parts."""
        if self.stacking is None:
            return values[0]
        if self.stacking == "in_out":
            return torch.stack([each.t() for each in values])
        experts = len({part.expert for part in self.parts})
        return torch.cat(list(values)).unflatten(0, (experts, -1))


def exported_tensors(outline: Outline, dtype: torch.dtype, layout: BaseLayout | None = None) -> Iterator[Exported]:
    """Yields the tensors that come from the model's own weights, named and stacked as its base stores them."""
    names = outline.names
    family = names.family
    layout = layout or BaseLayout(outline)
    for source in outline.file_shapes:
        parts = outline.stored_tensors(source)
        stack = names.stack_of(parts[0].name)
        if source in outline.selection_biases:  # a selection bias is updated in steps too small for bf16
            yield Exported(layout.name_of(parts[0].name), parts, source, torch.float32)
        elif stack and (family.stores_experts_stacked or layout.has(stack.name)):
            by_expert = sorted(parts, key=lambda part: part.expert or 0)
            stacking: Literal["out_in", "in_out"] = "in_out" if family.stores_experts_stacked else "out_in"
            yield Exported(layout.name_of(stack.name), by_expert, source, layout.dtype_of(stack.name, dtype), stacking)
        else:
            for part in parts:
                yield Exported(layout.name_of(part.name), [part], source, layout.dtype_of(part.name, dtype))
    for name, source in layout.copies.items():
        yield Exported(layout.name_of(name), outline.stored_tensors(source), source, layout.dtype_of(name, dtype))
    for name, shape in family.zero_tensors(outline.cfg).items():
        if 0 not in shape or not layout.omits(name):
            yield Exported(layout.name_of(name), [Stacked(name, (0,) * len(shape), shape, None)], None, dtype)


def require_exportable(outline: Outline, has_selection_biases: bool) -> None:
    """Raises unless any adapter can be merged, and the family's files can hold the model."""
    require_mergeable(outline, "export it alone with --adapter-only")
    _require_a_family_that_holds(outline, has_selection_biases)


def require_mergeable(outline: Outline, fix: str) -> None:
    """Raises CheckpointError, with `fix` as its advice, if the adapter cannot be merged into the weights."""
    lora = outline.cfg.lora
    if lora and lora.moe_lora_mode != "per_projection":
        raise CheckpointError(
            f"a {lora.moe_lora_mode} adapter bypasses the experts, so it cannot be merged into their weights",
            advice=fix,
        )


def require_served_correctly(cfg: MegatronPPModelConfig, base_config: Mapping[str, Any]) -> None:
    """Raises CheckpointError if vLLM or SGLang would serve the model wrongly, unless they do so with its base too.

    `base_config` is the base's config.json, if there is one.
    """
    if faults := serving_faults(cfg, base_config if "model_type" in base_config else None):
        raise CheckpointError(
            f"an export of this model would be served wrongly. {' '.join(faults).removesuffix('.')}",
            advice="to export it all the same, for transformers, pass --allow-wrong-serving",
        )


def export_warnings(outline: Outline, base_config: Mapping[str, Any]) -> list[str]:
    """Returns what an export would refuse or leave out, so that a user hears of it before training for weeks."""
    try:
        _require_a_family_that_holds(outline, bool(outline.cfg.moe and outline.cfg.moe.bias_update_rate))
        require_served_correctly(outline.cfg, base_config)
    except MegatronPPError as error:
        return [f"{error}. It trains, resumes and generates all the same"]
    return left_out_of_export(outline)


def left_out_of_export(outline: Outline) -> list[str]:
    """Returns a warning if the family's files cannot hold all of the model's MTP layers."""
    cfg, family = outline.cfg, outline.names.family
    held = len(family.stored_mtp_layers(cfg))
    trained = len(cfg.mtp_layers)
    if held >= trained:
        return []
    return [
        f"the family {family.name} has a place for {held} of the {trained} layers of model_cfg.mtp, so an export "
        "leaves the others out; its logits do not depend on them"
    ]


def _require_a_family_that_holds(outline: Outline, has_selection_biases: bool) -> None:
    names = outline.names
    config_for(outline.cfg)
    if has_selection_biases and not names.family.selection_bias_name:
        raise CheckpointError(
            f"the routers have selection biases (model_cfg.moe.bias_update_rate), which the family "
            f"{names.family.name} cannot hold, so this run cannot be exported"
        )
    if names.unknown:
        raise CheckpointError(
            f"the family {names.family.name} has no name for {names.unknown[0]}, so this model cannot be exported",
            advice="add it to the family's layer_names, with one name or one for each fused projection",
        )


def adapter_pair_names(name: str) -> list[str]:
    """Returns the stored names of the LoRA A and B matrices that would adapt an exported tensor."""
    return [f"{name.removesuffix('.weight')}.lora_{side}.weight" for side in "AB"]


def adapter_parts(outline: Outline) -> dict[str, tuple[str, Stacked]]:
    """Maps the stored name of each LoRA A and B matrix to our parameter, and to its place in that parameter."""
    adapters = (name for name in outline.shapes if name not in outline.base_shapes)
    return {part.name: (name, part) for name in adapters for part in outline.stored_tensors(name)}


def merge_adapter(name: str, weight: Tensor, adapter: Mapping[str, Tensor], outline: Outline) -> None:
    """Merges a LoRA update into the exported tensor `name` in place, if `adapter` has an A and a B for it.

    The tensors of `adapter` are in fp32, under their stored names.
    """
    a, b = map(adapter.get, adapter_pair_names(name))
    if outline.cfg.lora and a is not None and b is not None:
        weight.copy_(torch.addmm(weight.float(), b, a, alpha=outline.cfg.lora.scale))
