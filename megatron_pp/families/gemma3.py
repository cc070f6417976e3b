"""Gemma 3's text model: norms before and after each sublayer, local and global layers, GELU, a scaled embedding."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import nn

from megatron_pp.config.mixers import LayerType
from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.config.schema.keys import Count, convert
from megatron_pp.families.config_json import ending_in_full, without
from megatron_pp.families.family import Family, indivisible_heads
from megatron_pp.families.rope_json import read_two_ropes, write_two_ropes
from megatron_pp.families.serving_fault import SGLANG, ServingFault
from megatron_pp.model.block import DecoderStyle
from megatron_pp.model.mixers.attention import AttentionStyle
from megatron_pp.model.modules.mlp import SwiGLU


class Gemma3(Family, name="gemma3_text"):
    classifier = "Gemma3TextForSequenceClassification"
    multimodal_type = "gemma3"
    settings: ClassVar = {"qk_norm": True, "qkv_bias": False}
    style = DecoderStyle(norms_after=True, zero_centred_norms=True, scales_embedding=True)
    attention_style = AttentionStyle(zero_centred_norms=True)
    layer_pattern = ending_in_full("sliding_attention", 6)
    # The published multimodal folders leave out whatever equals these.
    config_defaults: ClassVar = {
        **Family.config_defaults,
        "num_hidden_layers": 26,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "vocab_size": 262208,
        "tie_word_embeddings": True,
        "max_position_embeddings": 131072,
        "query_pre_attn_scalar": 256,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
    }
    config_limits: ClassVar = {
        **without(Family.config_limits, "hidden_act"),
        "hidden_activation": ("gelu_pytorch_tanh",),
        "attn_logit_softcapping": (),
        "final_logit_softcapping": (),
        "use_bidirectional_attention": (False,),
    }
    layer_names: ClassVar = {
        **Family.layer_names,
        "attention_out_norm": ("post_attention_layernorm",),
        "mlp_norm": ("pre_feedforward_layernorm",),
        "mlp_out_norm": ("post_feedforward_layernorm",),
    }
    other_modalities = tuple(
        f"{outer}{part}." for outer in ("", "model.") for part in ("vision_tower", "multi_modal_projector")
    )
    serving_faults = (
        ServingFault(
            SGLANG,
            "tie_embeddings",
            "never loads a head that is not the embedding",
            lambda cfg: not cfg.tie_embeddings and not cfg.value_head,
        ),
    )

    def defaults(self, cfg: MegatronPPModelConfig) -> dict[str, Any]:
        slides = "sliding_attention" in cfg.all_layer_types
        local_theta = self.config_defaults["rope_local_base_freq"] if slides else None
        return super().defaults(cfg) | {"sliding_rope_theta": local_theta, "tie_embeddings": not cfg.value_head}

    def mismatch(self, cfg: MegatronPPModelConfig) -> str | None:
        return indivisible_heads(cfg) or super().mismatch(cfg)

    def mlp(self, cfg: MegatronPPModelConfig, layer: int) -> nn.Module:
        return SwiGLU(cfg.hidden_size, cfg.sizes.ffn, "ffn_hidden_size", gelu=True)

    def read_pattern(self, config: Mapping[str, Any]) -> list[LayerType]:
        period = convert(config["sliding_window_pattern"], Count, "sliding_window_pattern")
        return ending_in_full("sliding_attention", period)

    def read_rotary(self, config: Mapping[str, Any]) -> dict[str, Any]:
        return read_two_ropes(config, config["rope_local_base_freq"])

    def read_config(self, config: Mapping[str, Any]) -> dict[str, Any]:
        return super().read_config(config) | {"attention_scalar": config["query_pre_attn_scalar"]}

    def write_config(self, cfg: MegatronPPModelConfig) -> dict[str, Any]:
        return without(super().write_config(cfg), "hidden_act") | {
            "hidden_activation": "gelu_pytorch_tanh",
            "query_pre_attn_scalar": cfg.attention_scalar or cfg.head_dim,
            "rope_local_base_freq": cfg.sliding_rope_theta or cfg.rope_theta,
            **write_two_ropes(cfg),
        }
