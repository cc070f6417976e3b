"""The one table of dtype names."""

from typing import Literal

import torch

from megatron_pp.errors import ConfigError

DTypeName = Literal["bfloat16", "float32"]

DTYPES: dict[str, torch.dtype] = {"bfloat16": torch.bfloat16, "float32": torch.float32}
_SHORT_NAMES = {"bf16": "bfloat16", "fp32": "float32"}


def dtype_name(dtype: object) -> str:
    """The table's spelling of `bf16`, `torch.bfloat16` and the like. Unknown names pass through."""
    name = str(dtype).lower().removeprefix("torch.")
    return _SHORT_NAMES.get(name, name)


def to_dtype(dtype: str | torch.dtype) -> torch.dtype:
    name = dtype_name(dtype)
    if name not in DTYPES:
        raise ConfigError(f"dtype {dtype} is not supported", advice=f"use {' or '.join(DTYPES)}")
    return DTYPES[name]
