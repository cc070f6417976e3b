"""Qwen3-MoE: Qwen3 with routed experts, after any dense first layers."""

from collections.abc import Mapping
from typing import Any, ClassVar

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.families.config_json import read_dense_layers, without
from megatron_pp.families.family import Family
from megatron_pp.families.mixtral import Mixtral, read_experts
from megatron_pp.families.qwen3 import Qwen3
from megatron_pp.families.serving_fault import SGLANG, SGLANG_ATTENTION_FACTOR, SGLANG_TIED, SGLANG_WINDOW, ServingFault

SGLANG_DENSE_LAYERS = ServingFault(
    SGLANG, "moe.num_dense_layers", "has experts in every layer", lambda cfg: cfg.moe and cfg.moe.num_dense_layers
)


def read_qwen_experts(config: Mapping[str, Any]) -> dict[str, Any]:
    return read_experts(config) | {
        "ffn_hidden_size": config["moe_intermediate_size"],
        "normalize_top_k": config["norm_topk_prob"],
        "num_dense_layers": read_dense_layers(config),
    }


def write_qwen_experts(cfg: MegatronPPModelConfig) -> dict[str, Any]:
    assert cfg.moe is not None
    return {
        "num_experts": cfg.moe.num_experts,
        "num_experts_per_tok": cfg.moe.top_k,
        "moe_intermediate_size": cfg.moe.ffn_hidden_size,
        "norm_topk_prob": cfg.moe.normalize_top_k,
        "mlp_only_layers": list(range(cfg.moe.num_dense_layers)),
    }


class Qwen3Moe(Qwen3, name="qwen3_moe"):
    has_experts = True
    config_defaults: ClassVar = {
        **Family.config_defaults,
        "num_key_value_heads": 4,
        "sliding_window": 4096,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": False,
    }
    expert_aliases = Mixtral.expert_aliases
    serving_faults = (SGLANG_ATTENTION_FACTOR, SGLANG_WINDOW, SGLANG_TIED, SGLANG_DENSE_LAYERS)

    def read_pattern(self, config: Mapping[str, Any]) -> None:
        """Returns None, since all of its layers have the same kind of attention."""

    def read_config(self, config: Mapping[str, Any]) -> dict[str, Any]:
        return super().read_config(config) | {"moe": read_qwen_experts(config)}

    def write_config(self, cfg: MegatronPPModelConfig) -> dict[str, Any]:
        return without(super().write_config(cfg), "max_window_layers") | write_qwen_experts(cfg)
