"""Qwen3.5, dense or with experts: gated delta-rule layers between layers of gated attention, and zero-centred norms."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import nn

from megatron_pp.config.mixers import LayerType
from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.config.schema.keys import Count, convert
from megatron_pp.families.config_json import ending_in_full, read_named, without, write_named
from megatron_pp.families.family import Family, mlp_names
from megatron_pp.families.qwen3_moe import read_qwen_experts, write_qwen_experts
from megatron_pp.families.rope_json import rope_parameters
from megatron_pp.families.serving_fault import SGLANG, SGLANG_ATTENTION_FACTOR, ServingFault
from megatron_pp.model.block import DecoderStyle
from megatron_pp.model.mixers.attention import AttentionStyle
from megatron_pp.model.moe.layer import MoE

_LINEAR_NAMES = {
    "num_key_heads": "linear_num_key_heads",
    "num_value_heads": "linear_num_value_heads",
    "key_head_dim": "linear_key_head_dim",
    "value_head_dim": "linear_value_head_dim",
    "conv_width": "linear_conv_kernel_dim",
}


def _first_full_layer(cfg: MegatronPPModelConfig) -> int:
    """Returns the index of the first layer with full attention, or `num_layers` if all layers are linear."""
    return [*cfg.all_layer_types, "full_attention"].index("full_attention")


def _is_irregular(cfg: MegatronPPModelConfig) -> bool:
    """Returns whether no `full_attention_interval` gives the model's layers."""
    pattern = ending_in_full("linear_attention", _first_full_layer(cfg) + 1)
    return any(kind != pattern[layer % len(pattern)] for layer, kind in enumerate(cfg.all_layer_types))


class Qwen35(Family, name="qwen3_5_text"):
    class_prefix = "Qwen3_5"
    classifier: ClassVar[str | None] = "Qwen3_5TextForSequenceClassification"
    multimodal_type: ClassVar[str | None] = "qwen3_5"
    settings: ClassVar = {"qk_norm": True, "qkv_bias": False, "sliding_window": None}
    style = DecoderStyle(zero_centred_norms=True)
    attention_style = AttentionStyle(gated=True, zero_centred_norms=True)
    layer_pattern = ending_in_full("linear_attention", 4)
    config_defaults: ClassVar[Mapping[str, Any]] = {
        **Family.config_defaults,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    }
    config_limits: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **without(Family.config_limits, "partial_rotary_factor"),
        "attn_output_gate": (True,),
        "output_gate_type": ("silu", "swish"),
        "mtp_use_dedicated_embeddings": (False,),
        "mlp_only_layers": ([],),
        "norm_topk_prob": (True,),
    }
    layer_names: ClassVar[Mapping[str, tuple[str, ...]]] = {
        **Family.layer_names,
        "attention:A_log": ("linear_attn",),
        "attention.qkvz": (*["linear_attn.in_proj_qkv"] * 3, "linear_attn.in_proj_z"),
        "attention.ba": ("linear_attn.in_proj_b", "linear_attn.in_proj_a"),
        "attention.conv": ("linear_attn.conv1d",),
        "attention.norm": ("linear_attn.norm",),
        "attention:A_log.out": ("linear_attn.out_proj",),
        **mlp_names("mlp.shared", "mlp.shared_expert"),
        "mlp.shared_gate": ("mlp.shared_expert_gate",),
    }
    other_modalities = ("model.visual.",)
    mtp_field = "mtp_num_hidden_layers"
    serving_faults: ClassVar[tuple[ServingFault, ...]] = (
        SGLANG_ATTENTION_FACTOR,
        ServingFault(
            SGLANG, "layer_types", "has full attention only at the end of equal runs of linear layers", _is_irregular
        ),
    )

    def read_pattern(self, config: Mapping[str, Any]) -> list[LayerType]:
        period = convert(config["full_attention_interval"], Count, "full_attention_interval")
        return ending_in_full("linear_attention", period)

    def read_config(self, config: Mapping[str, Any]) -> dict[str, Any]:
        settings = super().read_config(config)
        has_linear = "linear_attention" in settings["layer_types"]
        return settings | {"linear_attention": read_named(config, _LINEAR_NAMES) if has_linear else None}

    def write_config(self, cfg: MegatronPPModelConfig) -> dict[str, Any]:
        sizes = write_named(cfg.linear_attention, _LINEAR_NAMES) if cfg.linear_attention else {}
        for_servers = {
            "full_attention_interval": _first_full_layer(cfg) + 1,  # SGLang places its layers by this alone
            "mamba_ssm_dtype": "float32",  # the delta rule's state, which vLLM would keep in the weights' dtype
            "rope_parameters": rope_parameters(cfg) | {"partial_rotary_factor": cfg.rotary_fraction or 1.0},
        }
        return super().write_config(cfg) | sizes | for_servers

    def stored_mtp_layers(self, cfg: MegatronPPModelConfig) -> range:
        """Returns the first MTP layer only, since the files have one projection and one set of norms for all."""
        return cfg.mtp_layers[:1]

    def mtp_prefixes(self, num_layers: int, depth: int) -> dict[str, str]:
        own = {"embedding_norm": "pre_fc_norm_embedding", "hidden_norm": "pre_fc_norm_hidden", "projection": "fc"}
        prefixes = {ours: f"mtp.{name}" for ours, name in (own | {"final_norm": "norm"}).items()}
        if depth > 0:
            prefixes = {ours: f"{name}_{depth}" for ours, name in prefixes.items()}
        return prefixes | {"layer": f"mtp.layers.{depth}."}


class Qwen35Moe(Qwen35, name="qwen3_5_moe_text"):
    class_prefix = "Qwen3_5Moe"
    classifier: ClassVar[str | None] = None
    multimodal_type: ClassVar[str | None] = "qwen3_5_moe"
    has_experts = True
    expert_settings: ClassVar = {"num_shared_experts": 1}
    config_names: ClassVar[Mapping[str, str]] = without(Family.config_names, "ffn_hidden_size")  # no layer is dense
    config_defaults: ClassVar[Mapping[str, Any]] = {
        **Qwen35.config_defaults,
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "norm_topk_prob": True,
    }
    peft_stacks_adapters = False

    def mlp(self, cfg: MegatronPPModelConfig, layer: int) -> nn.Module:
        if cfg.moe and cfg.has_experts(layer):
            return MoE(cfg.hidden_size, cfg.moe, cfg.recompute == "selective", gates_shared=True)
        return super().mlp(cfg, layer)

    def read_config(self, config: Mapping[str, Any]) -> dict[str, Any]:
        shared = {"num_shared_experts": 1, "shared_ffn_hidden_size": config["shared_expert_intermediate_size"]}
        return {"ffn_hidden_size": None} | super().read_config(config) | {"moe": read_qwen_experts(config) | shared}

    def write_config(self, cfg: MegatronPPModelConfig) -> dict[str, Any]:
        assert cfg.moe is not None
        experts = write_qwen_experts(cfg) | {"shared_expert_intermediate_size": cfg.moe.shared_width}
        # Only Qwen3-Next has these two fields. For Qwen3.5, transformers would ignore them.
        fixed = [name for name in ("mlp_only_layers", "norm_topk_prob") if name in self.config_limits]
        return super().write_config(cfg) | without(experts, *fixed)
