"""Mixtral: Mistral with routed experts in every layer."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.errors import ConfigError
from megatron_pp.families.family import Family

_STORED_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def require_plain_experts(cfg: MegatronPPModelConfig, more_unsupported: Mapping[str, object]) -> None:
    """`more_unsupported` says, of each further setting that a family lacks, whether the model has it."""
    assert cfg.moe is not None
    unsupported = {
        "moe.num_shared_experts": cfg.moe.num_shared_experts,
        "moe.score_function=sigmoid": cfg.moe.score_function == "sigmoid",
        **more_unsupported,
    }
    if used := [setting for setting, is_used in unsupported.items() if is_used]:
        raise ConfigError(f"neither Qwen3-MoE nor Mixtral can hold a model with {used[0]}, so it cannot be exported")


def read_experts(config: Mapping[str, Any]) -> dict[str, Any]:
    count = config.get("num_local_experts", config["num_experts"])
    return {"num_experts": count, "top_k": config["num_experts_per_tok"]}


class Mixtral(Family, name="mixtral"):
    settings: ClassVar = {"qk_norm": False}
    has_experts = True
    config_defaults: ClassVar = {
        **Family.config_defaults,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_experts": 8,
        "num_experts_per_tok": 2,
    }
    expert_aliases = _STORED_PROJECTIONS

    def read_config(self, config: Mapping[str, Any]) -> dict[str, Any]:
        settings = super().read_config(config)
        return settings | {"moe": read_experts(config) | {"ffn_hidden_size": config["intermediate_size"]}}

    def write_config(self, cfg: MegatronPPModelConfig) -> dict[str, Any]:
        moe = cfg.moe
        assert moe is not None
        only_in_qwen = {
            "qkv_bias without qk_norm": cfg.qkv_bias,
            "moe.num_dense_layers without qk_norm": moe.num_dense_layers,
            "moe.normalize_top_k=false without qk_norm": not moe.normalize_top_k,
        }
        require_plain_experts(cfg, only_in_qwen)
        return super().write_config(cfg) | {
            "num_local_experts": moe.num_experts,
            "num_experts_per_tok": moe.top_k,
            "intermediate_size": moe.ffn_hidden_size,
        }

    def stored_name(self, name: str) -> str:
        for stored, loaded in _STORED_PROJECTIONS.items():
            name = name.replace(f".{loaded}", f".{stored}")
        return name.replace(".mlp.", ".block_sparse_moe.")

    def loaded_name(self, name: str) -> str:
        name = name.replace(".block_sparse_moe.", ".mlp.")
        return re.sub(r"(?<=\.)w[123](?=\.|$)", lambda found: _STORED_PROJECTIONS[found[0]], name)
