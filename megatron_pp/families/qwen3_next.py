"""Qwen3-Next: Qwen3.5's layers and experts, with the delta rule's projections laid out by key head."""

from typing import Any, ClassVar

from torch import nn

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.families.config_json import without
from megatron_pp.families.family import Family
from megatron_pp.families.qwen3_5 import Qwen35Moe
from megatron_pp.families.qwen3_moe import SGLANG_DENSE_LAYERS
from megatron_pp.families.serving_fault import SGLANG_TIED, VLLM_TIED
from megatron_pp.model.mixers.gated_delta_net import GatedDeltaNet


class Qwen3Next(Qwen35Moe, name="qwen3_next"):
    multimodal_type = None
    config_names = Family.config_names
    config_defaults: ClassVar = {**Qwen35Moe.config_defaults, "num_experts": 512, "num_experts_per_tok": 10}
    config_limits = without(Qwen35Moe.config_limits, "mlp_only_layers", "norm_topk_prob")
    layer_names: ClassVar = {
        **Qwen35Moe.layer_names,
        "attention.qkvz": ("linear_attn.in_proj_qkvz",),
        "attention.ba": ("linear_attn.in_proj_ba",),
    }
    peft_stacks_adapters = True
    serving_faults = (*Qwen35Moe.serving_faults, SGLANG_TIED, VLLM_TIED, SGLANG_DENSE_LAYERS)

    def mixer(self, cfg: MegatronPPModelConfig, layer: int) -> nn.Module:
        if cfg.linear_attention and cfg.layer_type(layer) == "linear_attention":
            return GatedDeltaNet(cfg.hidden_size, cfg.linear_attention, cfg.norm_eps, interleaved=True)
        return super().mixer(cfg, layer)

    def write_config(self, cfg: MegatronPPModelConfig) -> dict[str, Any]:
        """Leaves out `rope_parameters`, since SGLang's config class for this family raises if a scaling is there."""
        return without(super().write_config(cfg), "rope_parameters")
