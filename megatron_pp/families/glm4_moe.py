"""GLM-4 MoE (4.5 to 4.7): DeepSeek-V3's routers and shared experts, with grouped-query attention and partial RoPE."""

from collections.abc import Mapping
from typing import Any, ClassVar

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.families.config_json import without
from megatron_pp.families.serving_fault import SGLANG_ATTENTION_FACTOR, SGLANG_TIED, VLLM_TIED
from megatron_pp.families.sigmoid_experts import SigmoidExperts


class Glm4Moe(SigmoidExperts, name="glm4_moe"):
    classifier = None
    settings: ClassVar = {"sliding_window": None, "latent_attention": None}
    config_defaults: ClassVar = {
        **SigmoidExperts.config_defaults,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "n_routed_experts": 128,
        "moe_intermediate_size": 1408,
        "first_k_dense_replace": 1,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.0,
    }
    config_limits = without(SigmoidExperts.config_limits, "attention_bias", "partial_rotary_factor")
    serving_faults = (SGLANG_ATTENTION_FACTOR, SGLANG_TIED, VLLM_TIED)

    def read_config(self, config: Mapping[str, Any]) -> dict[str, Any]:
        own = {"qk_norm": bool(config.get("use_qk_norm")), "qkv_bias": bool(config.get("attention_bias"))}
        return super().read_config(config) | own

    def write_config(self, cfg: MegatronPPModelConfig) -> dict[str, Any]:
        return super().write_config(cfg) | {"use_qk_norm": cfg.qk_norm, "attention_bias": cfg.qkv_bias}
