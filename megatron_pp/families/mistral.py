"""Mistral: Llama with an optional sliding window."""

from typing import ClassVar

from megatron_pp.families.family import Family
from megatron_pp.families.serving_fault import SGLANG_ATTENTION_FACTOR, SGLANG_WINDOW


class Mistral(Family, name="mistral"):
    settings: ClassVar = {"qk_norm": False, "qkv_bias": False}
    config_defaults: ClassVar = {**Family.config_defaults, "num_key_value_heads": 8, "sliding_window": 4096}
    serving_faults = (SGLANG_ATTENTION_FACTOR, SGLANG_WINDOW)
