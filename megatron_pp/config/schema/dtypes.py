"""Names the supported dtypes. Configs hold only the names, so reading a config does not import torch."""

from typing import TYPE_CHECKING, Literal, get_args

from megatron_pp.errors import ConfigError

if TYPE_CHECKING:
    import torch

DTypeName = Literal["bfloat16", "float32"]

DTYPE_NAMES: tuple[str, ...] = get_args(DTypeName)
_SHORT_NAMES = {"bf16": "bfloat16", "fp32": "float32"}


def dtype_name(dtype: object) -> str:
    """Returns our spelling of `bf16`, `torch.bfloat16` and the like. Unknown names pass through."""
    name = str(dtype).lower().removeprefix("torch.")
    return _SHORT_NAMES.get(name, name)


def to_dtype(dtype: "str | torch.dtype") -> "torch.dtype":
    import torch

    name = dtype_name(dtype)
    if name not in DTYPE_NAMES:
        raise ConfigError(f"dtype {dtype} is not supported", advice=f"use {' or '.join(DTYPE_NAMES)}")
    return getattr(torch, name)
