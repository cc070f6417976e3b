"""Qwen2 and Qwen2.5: biases on the query, key and value projections."""

from collections.abc import Mapping
from typing import Any, ClassVar

from megatron_pp.config.mixers import LayerType
from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.config.schema.keys import Natural, convert
from megatron_pp.families.config_json import without
from megatron_pp.families.family import Family
from megatron_pp.families.serving_fault import SGLANG_ATTENTION_FACTOR, SGLANG_WINDOW, ServingFault


class Qwen2(Family, name="qwen2"):
    settings: ClassVar[Mapping[str, Any]] = {"qk_norm": False, "qkv_bias": True}
    config_defaults: ClassVar[Mapping[str, Any]] = {
        **Family.config_defaults,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
        "max_window_layers": 28,
    }
    # It has its biases whatever `attention_bias` says.
    config_limits: ClassVar[Mapping[str, tuple[Any, ...]]] = without(Family.config_limits, "attention_bias")
    serving_faults: ClassVar[tuple[ServingFault, ...]] = (SGLANG_ATTENTION_FACTOR, SGLANG_WINDOW)

    def read_window(self, config: Mapping[str, Any]) -> int | None:
        return config["sliding_window"] if config.get("use_sliding_window") else None

    def read_pattern(self, config: Mapping[str, Any]) -> list[LayerType] | None:
        """Returns full attention for the first `max_window_layers` layers, and any sliding window for the others."""
        full = convert(config["max_window_layers"], Natural, "max_window_layers")
        layers = convert(config["num_hidden_layers"], Natural, "num_hidden_layers")
        slides = self.read_window(config) is not None
        return ["sliding_attention" if slides and layer >= full else "full_attention" for layer in range(layers)]

    def write_config(self, cfg: MegatronPPModelConfig) -> dict[str, Any]:
        slides = bool(cfg.sliding_window)
        window = {"use_sliding_window": slides, "max_window_layers": 0 if slides else cfg.num_layers}
        return super().write_config(cfg) | window | ({"layer_types": cfg.all_layer_types} if cfg.layer_types else {})
