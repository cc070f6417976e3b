"""DeepSeek-V3 and R1: multi-head latent attention (MLA), and sigmoid routers that choose groups of experts first."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from megatron_pp.config.mixers import LatentAttentionConfig
from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.config.moe import MoEConfig
from megatron_pp.config.schema.keys import Count, Natural, convert
from megatron_pp.families.config_json import read_named, refusal, without, write_named
from megatron_pp.families.family import Family
from megatron_pp.families.serving_fault import (
    SGLANG,
    SGLANG_ATTENTION_FACTOR,
    VLLM,
    VLLM_ONLY_YARN,
    VLLM_TIED,
    ServingFault,
)
from megatron_pp.families.sigmoid_experts import SigmoidExperts

_LATENT_NAMES = {
    "query_rank": "q_lora_rank",
    "key_value_rank": "kv_lora_rank",
    "rotary_head_dim": "qk_rope_head_dim",
    "value_head_dim": "v_head_dim",
    "interleaved_rotary": "rope_interleave",
}
_ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}
"""The fields that transformers assumes. Servers need them, as they share this class with DeepSeek-V2."""


def _has_one_mscale(cfg: MegatronPPModelConfig) -> bool:
    """Returns whether only one of YaRN's `mscale` and `mscale_all_dim` is set, to a value that has an effect."""
    scaling = cfg.rope_scaling
    if scaling is None:
        return False
    if scaling.mscale_all_dim is None:
        return scaling.mscale not in (None, 1)
    return scaling.mscale is None


_FAULTS_OF_BOTH = [
    fault._replace(server=server)
    for server in (VLLM, SGLANG)
    for fault in (
        SGLANG_ATTENTION_FACTOR,
        VLLM_ONLY_YARN,
        ServingFault(
            server,
            "rope_scaling.truncate",
            "always truncates",
            lambda cfg: cfg.rope_scaling and not cfg.rope_scaling.truncate,
        ),
        # Up to the default, the difference from 1e-6 is lost in the rounding of bf16.
        ServingFault(server, "norm_eps", "gives it to the latents' norms too", lambda cfg: cfg.norm_eps > 1e-5),
        ServingFault(server, "rope_scaling", "applies mscale or mscale_all_dim without the other", _has_one_mscale),
    )
]


class DeepseekV3(SigmoidExperts, name="deepseek_v3"):
    settings: ClassVar = {"qk_norm": False, "qkv_bias": False, "sliding_window": None}
    # Transformers means the rotary part of a head by `head_dim`.
    config_names = without(Family.config_names, "head_dim")
    config_defaults: ClassVar = {
        **SigmoidExperts.config_defaults,
        "num_key_value_heads": 128,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "rope_interleave": True,
        "n_routed_experts": 256,
        "moe_intermediate_size": 2048,
        "first_k_dense_replace": 3,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
    }
    # The published folders name their own code, and transformers' class computes the same.
    config_limits = without(SigmoidExperts.config_limits, "auto_map")
    layer_names: ClassVar = {
        **Family.layer_names,
        "attention.query": ("self_attn.q_proj",),
        "attention.down": ("self_attn.q_a_proj", "self_attn.kv_a_proj_with_mqa"),
        "attention.query_norm": ("self_attn.q_a_layernorm",),
        "attention.query_up": ("self_attn.q_b_proj",),
        "attention.key_value_down": ("self_attn.kv_a_proj_with_mqa",),
        "attention.key_value_norm": ("self_attn.kv_a_layernorm",),
        "attention.key_value_up": ("self_attn.kv_b_proj",),
    }
    serving_faults = (
        VLLM_TIED,
        *_FAULTS_OF_BOTH,
        ServingFault(
            VLLM,
            "latent_attention.interleaved_rotary",
            "always rotates neighbouring features as pairs",
            lambda cfg: cfg.latent_attention and not cfg.latent_attention.interleaved_rotary,
        ),
        ServingFault(
            SGLANG,
            "moe.num_shared_experts",
            "cannot load the empty shared expert that transformers needs",
            lambda cfg: cfg.moe and not cfg.moe.num_shared_experts,
        ),
    )

    def defaults(self, cfg: MegatronPPModelConfig) -> dict[str, Any]:
        latent = {} if cfg.latent_attention else {"latent_attention": LatentAttentionConfig(), "head_dim": 192}
        return latent | {"moe.num_shared_experts": 1}

    def mismatch(self, cfg: MegatronPPModelConfig) -> str | None:
        """Accepts a model without experts too, as one in which every layer is dense."""
        if cfg.latent_attention is None:
            return "needs model_cfg.latent_attention"
        return super().mismatch(cfg if cfg.moe else replace(cfg, moe=MoEConfig(**self.expert_settings)))

    def stored_mtp_layers(self, cfg: MegatronPPModelConfig) -> range:
        """Returns none for a dense model, since the MTP layers in this family's files always have experts."""
        return cfg.mtp_layers if cfg.moe else range(0)

    def read_config(self, config: Mapping[str, Any]) -> dict[str, Any]:
        settings = super().read_config(config)
        if config["num_key_value_heads"] not in (None, config["num_attention_heads"]):
            raise refusal("num_key_value_heads", config["num_key_value_heads"], "make it num_attention_heads")
        head_dim = sum(convert(config[name], Count, name) for name in ("qk_nope_head_dim", "qk_rope_head_dim"))
        dense = convert(config["first_k_dense_replace"], Natural, "first_k_dense_replace")
        layers = convert(config["num_hidden_layers"], Natural, "num_hidden_layers")
        if dense >= layers:
            settings["moe"] = None
        return settings | {"head_dim": head_dim, "latent_attention": read_named(config, _LATENT_NAMES)}

    def write_config(self, cfg: MegatronPPModelConfig) -> dict[str, Any]:
        assert cfg.latent_attention is not None and cfg.head_dim is not None
        plain = {"qk_nope_head_dim": cfg.head_dim - cfg.latent_attention.rotary_head_dim}
        return super().write_config(cfg) | write_named(cfg.latent_attention, _LATENT_NAMES) | plain | _ROUTING
