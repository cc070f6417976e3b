"""gpt-oss: attention sinks, a window in every other layer, biases throughout, and experts with a clamped activation."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import nn

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.families.config_json import ending_in_full, refusal, without
from megatron_pp.families.family import Family
from megatron_pp.families.mixtral import read_experts, write_experts
from megatron_pp.families.serving_fault import (
    SGLANG_ATTENTION_FACTOR,
    SGLANG_TIED,
    VLLM,
    VLLM_ONLY_YARN,
    VLLM_TIED,
    ServingFault,
    depends_on_yarn_keys,
)
from megatron_pp.kernels.moe.activation import CLAMPED_SWIGLU_SLOPE
from megatron_pp.model.mixers.attention import AttentionStyle
from megatron_pp.model.moe.layer import MoE

_UNSCALED = {"rope_type": "yarn", "factor": 1.0, "beta_fast": 32.0, "beta_slow": 1.0}
"""Plain RoPE, spelled as YaRN with a factor of 1, since vLLM loads no gpt-oss without YaRN's fields."""


def _has_irregular_windows(cfg: MegatronPPModelConfig) -> bool:
    """Returns whether the layers are mixed in another way than a sliding window in every even layer."""
    slides = [kind == "sliding_attention" for kind in cfg.all_layer_types]
    return len(set(slides)) > 1 and slides != [layer % 2 == 0 for layer in range(cfg.num_layers)]


class GptOss(Family, name="gpt_oss"):
    settings: ClassVar = {"qk_norm": False, "qkv_bias": True}
    has_experts = True
    attention_style = AttentionStyle(sinks=True, out_bias=True)
    layer_pattern = ending_in_full("sliding_attention", 2)
    config_defaults: ClassVar = {
        **Family.config_defaults,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32.0,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        },
        "sliding_window": 128,
        "num_experts": 128,
        "num_experts_per_tok": 4,
        "swiglu_limit": 7.0,
    }
    config_limits: ClassVar = {
        **Family.config_limits,
        "attention_bias": (True,),
        "swiglu_alpha": (CLAMPED_SWIGLU_SLOPE,),
    }
    layer_names: ClassVar = {
        **Family.layer_names,
        "attention": ("self_attn",),
        "mlp.router": ("mlp.router",),
        "mlp.experts.gate_up": ("mlp.experts.gate_up_proj",),
    }
    stacked_experts: ClassVar = {"gate_up_proj": ("gate_up_proj",), "down_proj": ("down_proj",)}
    stores_experts_stacked = True
    peft_stacks_adapters = False
    serving_faults = (
        SGLANG_ATTENTION_FACTOR,
        SGLANG_TIED,
        VLLM_TIED,
        ServingFault(
            VLLM, "layer_types", "gives the window to every other layer, from the first", _has_irregular_windows
        ),
        ServingFault(VLLM, "norm_eps", "always takes 1e-5", lambda cfg: cfg.norm_eps != 1e-5),
        ServingFault(VLLM, "moe.swiglu_limit", "always clamps at 7", lambda cfg: cfg.moe and cfg.moe.swiglu_limit != 7),
        VLLM_ONLY_YARN,
        ServingFault(
            VLLM,
            "rope_scaling",
            "ignores attention_factor, mscale and mscale_all_dim",
            lambda cfg: depends_on_yarn_keys(cfg, "attention_factor", "mscale", "mscale_all_dim"),
        ),
    )

    def defaults(self, cfg: MegatronPPModelConfig) -> dict[str, Any]:
        return super().defaults(cfg) | {"moe.swiglu_limit": self.config_defaults["swiglu_limit"]}

    def mlp(self, cfg: MegatronPPModelConfig, layer: int) -> nn.Module:
        if cfg.moe and cfg.has_experts(layer):
            return MoE(cfg.hidden_size, cfg.moe, cfg.recompute == "selective", bias=True)
        return super().mlp(cfg, layer)

    def read_rotary(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Reads RoPE as transformers does, which applies YaRN even if `rope_scaling` and `rope_parameters` are null."""
        usual = {"rope_parameters": self.config_defaults["rope_parameters"]}
        stated = config.get("rope_scaling") or config["rope_parameters"]
        if isinstance(stated, dict) and without(stated, "rope_theta", "type") == _UNSCALED:
            config = {**config, "rope_scaling": without(stated, "type", *_UNSCALED) | {"rope_type": "default"}}
        return super().read_rotary({**config, **usual} if config["rope_parameters"] is None else config)

    def read_config(self, config: Mapping[str, Any]) -> dict[str, Any]:
        if not config["swiglu_limit"]:
            raise refusal("swiglu_limit", config["swiglu_limit"], "use a model with a limit above 0")
        settings = super().read_config(config)
        own = {"ffn_hidden_size": config["intermediate_size"], "swiglu_limit": config["swiglu_limit"]}
        return settings | {"moe": read_experts(config) | own}

    def write_config(self, cfg: MegatronPPModelConfig) -> dict[str, Any]:
        assert cfg.moe is not None
        config = super().write_config(cfg) | write_experts(cfg) | {"swiglu_limit": cfg.moe.swiglu_limit}
        return config | {"attention_bias": True, "rope_scaling": config["rope_scaling"] or _UNSCALED}
