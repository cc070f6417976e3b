"""The quantized formats that can be imported. Their weights are dequantized as they load."""

from collections.abc import Mapping
from typing import Any

from megatron_pp.config.schema.keys import Count, convert
from megatron_pp.families.config_json import refusal
from megatron_pp.families.family import Family


def block_size_of(config: Mapping[str, Any], family: Family) -> tuple[int, int] | None:
    """Returns the rows and columns that share a scale in FP8 weights, or None for plain floats and MXFP4 experts.

    Raises ConfigError for any other quantization.
    """
    stated = config.get("quantization_config")
    method = stated.get("quant_method") if isinstance(stated, dict) else None
    if stated is None or (method == "mxfp4" and family.stores_experts_stacked):
        return None
    if method == "fp8" and (block := stated.get("weight_block_size", [128, 128])):
        return convert(block, tuple[Count, Count], "quantization_config.weight_block_size")
    raise refusal("quantization_config", stated, "use unquantized weights, block-scaled FP8, or gpt-oss's MXFP4")
