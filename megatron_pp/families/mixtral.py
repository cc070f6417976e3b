"""Mixtral: Mistral with routed experts in every layer."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.families.family import Family
from megatron_pp.families.serving_fault import SGLANG, SGLANG_HEAD_DIM, SGLANG_TIED, SGLANG_WINDOW, ServingFault

_STORED_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def read_experts(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the number of experts and the router's top-k, as values of `model_cfg.moe`."""
    count = config.get("num_local_experts", config["num_experts"])
    return {"num_experts": count, "top_k": config["num_experts_per_tok"]}


def write_experts(cfg: MegatronPPModelConfig) -> dict[str, Any]:
    """Returns the experts' fields for a family with no dense layer, whose `intermediate_size` is an expert's."""
    assert cfg.moe is not None
    return {
        "num_local_experts": cfg.moe.num_experts,
        "num_experts_per_tok": cfg.moe.top_k,
        "intermediate_size": cfg.moe.ffn_hidden_size,
    }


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
    serving_faults = (
        SGLANG_WINDOW,
        SGLANG_HEAD_DIM,
        SGLANG_TIED,
        ServingFault(SGLANG, "rope_scaling", "never scales rotary positions", lambda cfg: cfg.rope_scaling),
    )

    def read_config(self, config: Mapping[str, Any]) -> dict[str, Any]:
        settings = super().read_config(config)
        return settings | {"moe": read_experts(config) | {"ffn_hidden_size": config["intermediate_size"]}}

    def write_config(self, cfg: MegatronPPModelConfig) -> dict[str, Any]:
        return super().write_config(cfg) | write_experts(cfg)

    def stored_name(self, name: str) -> str:
        for stored, loaded in _STORED_PROJECTIONS.items():
            name = name.replace(f".{loaded}", f".{stored}")
        return name.replace(".mlp.", ".block_sparse_moe.")

    def loaded_name(self, name: str) -> str:
        name = name.replace(".block_sparse_moe.", ".mlp.")
        return re.sub(r"(?<=\.)w[123](?=\.|$)", lambda found: _STORED_PROJECTIONS[found[0]], name)
