"""Qwen3: an RMSNorm on each query and key head."""

from collections.abc import Mapping
from typing import Any, ClassVar

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.families.family import Family
from megatron_pp.families.qwen2 import Qwen2
from megatron_pp.families.serving_fault import VLLM, ServingFault


class Qwen3(Qwen2, name="qwen3"):
    settings: ClassVar = {"qk_norm": True}
    config_defaults: ClassVar[Mapping[str, Any]] = {**Qwen2.config_defaults, "head_dim": 128}
    config_limits = Family.config_limits
    serving_faults: ClassVar[tuple[ServingFault, ...]] = (
        *Qwen2.serving_faults,
        ServingFault(
            VLLM, "layer_types", "has a window in all layers or in none", lambda cfg: len(set(cfg.all_layer_types)) > 1
        ),
    )

    def read_config(self, config: Mapping[str, Any]) -> dict[str, Any]:
        return super().read_config(config) | {"qkv_bias": bool(config.get("attention_bias"))}

    def write_config(self, cfg: MegatronPPModelConfig) -> dict[str, Any]:
        return super().write_config(cfg) | {"attention_bias": cfg.qkv_bias}

    def zero_tensors(self, cfg: MegatronPPModelConfig) -> dict[str, tuple[int, ...]]:
        """Returns the output projections' biases, which transformers expects whenever `attention_bias` is set."""
        layers = range(cfg.num_layers if cfg.qkv_bias else 0)
        return {f"{self.layer_prefix.format(layer)}self_attn.o_proj.bias": (cfg.hidden_size,) for layer in layers}
