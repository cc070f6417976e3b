"""OLMo 2 and 3: norms after each sublayer instead of before it, and QK-norm across heads. OLMo 3 adds windows."""

from collections.abc import Mapping
from typing import Any, ClassVar

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.families.config_json import ending_in_full
from megatron_pp.families.family import Family
from megatron_pp.families.rope_json import read_two_ropes, write_two_ropes
from megatron_pp.families.serving_fault import SGLANG, SGLANG_ATTENTION_FACTOR, SGLANG_HEAD_DIM, ServingFault
from megatron_pp.model.block import DecoderStyle
from megatron_pp.model.mixers.attention import AttentionStyle


class Olmo2(Family, name="olmo2"):
    settings: ClassVar[Mapping[str, Any]] = {"qk_norm": True, "qkv_bias": False, "sliding_window": None}
    style = DecoderStyle(norms_before=False, norms_after=True)
    attention_style = AttentionStyle(whole_norms=True)
    config_defaults: ClassVar[Mapping[str, Any]] = {**Family.config_defaults, "rms_norm_eps": 1e-5}
    layer_names: ClassVar = {
        **Family.layer_names,
        "attention_out_norm": ("post_attention_layernorm",),
        "mlp_out_norm": ("post_feedforward_layernorm",),
    }
    serving_faults: ClassVar[tuple[ServingFault, ...]] = (SGLANG_ATTENTION_FACTOR, SGLANG_HEAD_DIM)


class Olmo3(Olmo2, name="olmo3"):
    settings: ClassVar = {"qk_norm": True, "qkv_bias": False}
    layer_pattern = ending_in_full("sliding_attention", 4)
    config_defaults: ClassVar = {**Olmo2.config_defaults, "rope_theta": 5e5, "sliding_window": 4096}
    serving_faults = (
        *Olmo2.serving_faults,
        ServingFault(
            SGLANG,
            "sliding_rope_theta",
            "gives all layers rope_theta",
            lambda cfg: cfg.sliding_rope_theta not in (None, cfg.rope_theta),
        ),
    )

    def defaults(self, cfg: MegatronPPModelConfig) -> dict[str, Any]:
        """Gives sliding layers a RoPE base of their own, so that `rope_scaling` applies only to full attention."""
        slides = "sliding_attention" in cfg.all_layer_types
        return super().defaults(cfg) | {"sliding_rope_theta": cfg.rope_theta if slides else None}

    def read_rotary(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Reads RoPE as transformers does: sliding layers get the default base, whatever a plain `rope_theta` says."""
        return read_two_ropes(config, self.config_defaults["rope_theta"])

    def write_config(self, cfg: MegatronPPModelConfig) -> dict[str, Any]:
        return super().write_config(cfg) | write_two_ropes(cfg)
