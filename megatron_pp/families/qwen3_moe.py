"""Qwen3-MoE: Qwen3 with routed experts, after any dense first layers."""

from collections.abc import Mapping
from typing import Any, ClassVar

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.config.schema import Natural, convert
from megatron_pp.families.config_json import refusal
from megatron_pp.families.family import Family
from megatron_pp.families.mixtral import Mixtral, read_experts, require_plain_experts
from megatron_pp.families.qwen3 import Qwen3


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

    def read_window(self, config: Mapping[str, Any]) -> int | None:
        return config["sliding_window"] if config.get("use_sliding_window") else None

    def read_config(self, config: Mapping[str, Any]) -> dict[str, Any]:
        settings = super().read_config(config)
        dense = convert(config.get("mlp_only_layers") or [], list[Natural], "mlp_only_layers")
        if sorted(dense) != list(range(len(dense))):
            raise refusal("mlp_only_layers", dense, "use a model whose dense layers are its first")
        moe = read_experts(config) | {
            "ffn_hidden_size": config["moe_intermediate_size"],
            "normalize_top_k": config["norm_topk_prob"],
            "num_dense_layers": len(dense),
        }
        return settings | {"moe": moe}

    def write_config(self, cfg: MegatronPPModelConfig) -> dict[str, Any]:
        moe = cfg.moe
        assert moe is not None
        require_plain_experts(cfg, {})
        config = super().write_config(cfg)
        del config["max_window_layers"]  # all of its layers attend alike
        return config | {
            "num_experts": moe.num_experts,
            "num_experts_per_tok": moe.top_k,
            "moe_intermediate_size": moe.ffn_hidden_size,
            "norm_topk_prob": moe.normalize_top_k,
            "mlp_only_layers": list(range(moe.num_dense_layers)),
        }
