"""The LoRA adapter formats of peft, vLLM and SGLang: what each needs of an adapter's files for each family.

All three read adapter_model.safetensors, and find a pair of A and B matrices by the name of the module that it adapts.
But the servers fuse projections and stack experts in ways of their own, and silently skip a name that they do not know.
The facts here are those of peft 0.22, vLLM 0.36 (`vllm/lora`) and SGLang 1.0.1 (`sglang/srt/lora`), with their model
classes. Projections are identified by the last word of their names.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from megatron_pp.config.lora import AdapterFormat
from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.families.family import Family
from megatron_pp.families.qwen3_5 import Qwen35

_QKV = ("q_proj", "k_proj", "v_proj")
_MLP = ("gate_proj", "up_proj", "down_proj", "gate_up_proj")
_LATENT_INPUTS = ("q_a_proj", "kv_a_proj_with_mqa")
_DELTA_INPUTS = ("in_proj_qkv", "in_proj_z")
_VLLM_MAX_RANK = 512


class Split(NamedTuple):
    """The pairs into which one projection's pair is split. They share its A, and each has some rows of its B."""

    parts: tuple[str, ...]
    is_interleaved: bool
    """Whether the parts take its rows in turn. If not, each takes one of the projection's fused widths."""


SPLITS = {
    "in_proj_qkv": Split(("in_proj_q", "in_proj_k", "in_proj_v"), is_interleaved=False),
    "gate_up_proj": Split(("gate_proj", "up_proj"), is_interleaved=True),
}
"""The projections that SGLang takes only in parts: that of Qwen3.5's delta rule, and that of gpt-oss's experts."""


@dataclass(frozen=True)
class FormatRules:
    """What one program needs of an adapter's files."""

    reader: str
    """The name of the program that reads the adapter, as its makers spell it."""
    stacks_experts: bool
    """Whether one pair covers all experts of a layer, as under peft's `target_parameters`."""
    fused: tuple[tuple[str, ...], ...] = ()
    """The groups of projections that the program fuses. If one of a group has an adapter, all of them need one."""
    splits: Mapping[str, Split] = field(default_factory=dict)
    supported: frozenset[str] | None = None
    """The only projections and routers that the program adapts, or None if it adapts all."""
    target_names: Mapping[str, str] | None = None
    """The names that the program spells differently in `target_modules`, if it reads only last words from there."""
    takes_value_head: bool = True
    max_rank: int | None = None


def rules_of(name: AdapterFormat, family: Family, cfg: MegatronPPModelConfig, is_multimodal: bool) -> FormatRules:
    """Returns the rules of one adapter format for a model.

    `is_multimodal` tells whether the adapter is for the multimodal class around the family's text model.
    """
    if name == "peft":
        return FormatRules("peft", stacks_experts=not family.peft_stacks_adapters)
    if name == "vllm":
        # Of Qwen3.5's two classes with experts, only the multimodal one takes them stacked.
        stacks_experts = family.stores_experts_stacked or (is_multimodal and not family.peft_stacks_adapters)
        return FormatRules("vLLM", stacks_experts, max_rank=_VLLM_MAX_RANK)
    return FormatRules(
        "SGLang",
        stacks_experts=False,
        fused=(_QKV, ("gate_proj", "up_proj"), _LATENT_INPUTS, _DELTA_INPUTS),
        splits=SPLITS,
        supported=frozenset(("o_proj", *_MLP, *_attention_in_sglang(family, cfg, is_multimodal))),
        target_names=dict.fromkeys(_DELTA_INPUTS, "in_proj_qkvz"),
        takes_value_head=False,
    )


def _attention_in_sglang(family: Family, cfg: MegatronPPModelConfig, is_multimodal: bool) -> tuple[str, ...]:
    """Returns the projections of attention, besides `o_proj`, for which SGLang's class has adapters."""
    if isinstance(family, Qwen35):  # only the multimodal class knows the widths of gated queries and the delta rule
        return (*_QKV, *_DELTA_INPUTS, "out_proj") if is_multimodal else ()
    # SGLang adapts the two down-projections only as one fused linear, which needs low-rank queries.
    if cfg.latent_attention:
        return (*_LATENT_INPUTS, "q_b_proj", "kv_b_proj") if cfg.latent_attention.query_rank else ("kv_b_proj",)
    return _QKV


def name_in_multimodal(name: str) -> str:
    """Returns the name that a module or tensor of a text model has in the multimodal class around it."""
    return name.replace("model.", "model.language_model.", 1) if name.startswith("model.") else name


def name_in_tower(family: Family, name: str) -> str | None:
    """Returns the name that a tensor of a vision tower or its projector has in a loaded model, and None for any other.

    `name` may be spelled as in a model's files, or as earlier versions of transformers did.
    """
    if not name.startswith(family.other_modalities):
        return None
    return "model." + name.removeprefix("model.").replace("vision_tower.vision_model.", "vision_tower.")
