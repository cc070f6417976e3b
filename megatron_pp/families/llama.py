"""Llama 1, 2 and 3, and the many models that reuse its class."""

from typing import ClassVar

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.families.family import Family, indivisible_heads
from megatron_pp.families.serving_fault import SGLANG_ATTENTION_FACTOR


class Llama(Family, name="llama"):
    settings: ClassVar = {"qk_norm": False, "qkv_bias": False, "sliding_window": None}
    serving_faults = (SGLANG_ATTENTION_FACTOR,)

    def mismatch(self, cfg: MegatronPPModelConfig) -> str | None:
        return indivisible_heads(cfg) or super().mismatch(cfg)
