"""Qwen2 and Qwen2.5: biases on the query, key and value projections."""

from collections.abc import Mapping
from typing import Any, ClassVar

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.config.schema import Natural, convert
from megatron_pp.families.config_json import ALL_ALIKE, has_sliding_layers, refusal
from megatron_pp.families.family import Family


class Qwen2(Family, name="qwen2"):
    settings: ClassVar[Mapping[str, Any]] = {"qk_norm": False, "qkv_bias": True}
    config_defaults: ClassVar[Mapping[str, Any]] = {
        **Family.config_defaults,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
        "max_window_layers": 28,
    }
    # It has its biases whatever `attention_bias` says.
    config_limits: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        name: allowed for name, allowed in Family.config_limits.items() if name != "attention_bias"
    }

    def read_window(self, config: Mapping[str, Any]) -> int | None:
        """Without `layer_types`, the first `max_window_layers` layers attend in full."""
        window = config["sliding_window"] if config.get("use_sliding_window") else None
        if window is None or has_sliding_layers(config):
            return window
        full, layers = (convert(config[name], Natural, name) for name in ("max_window_layers", "num_hidden_layers"))
        if 0 < full < layers:
            raise refusal("use_sliding_window=true with max_window_layers", full, ALL_ALIKE)
        return None if full else window

    def write_config(self, cfg: MegatronPPModelConfig) -> dict[str, Any]:
        slides = bool(cfg.sliding_window)
        window = {"use_sliding_window": slides, "max_window_layers": 0 if slides else cfg.num_layers}
        return super().write_config(cfg) | window
