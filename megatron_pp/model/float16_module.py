"""Mixed precision: a wrapper that keeps the weights of one pipeline stage in a 16-bit dtype."""

from typing import Any

import torch
from torch import Tensor, nn

from megatron_pp.config.schema.dtypes import to_dtype


class Float16Module(nn.Module):
    """Keeps a stage's weights in `params_dtype`, and upcasts the last stage's output if `fp32_output`.

    The stage's `is_first` and `is_last` give its place in the pipeline. A module without them is a whole model. Buffers
    keep their dtype.
    """

    def __init__(self, module: nn.Module, params_dtype: str | torch.dtype, fp32_output: bool = True) -> None:
        super().__init__()
        self.module = module
        self.params_dtype = to_dtype(params_dtype)
        self.fp32_output = fp32_output
        for parameter in module.parameters():
            parameter.data = _cast(parameter.data, self.params_dtype)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if getattr(self.module, "is_first", True):
            args = tuple(_cast(arg, self.params_dtype) if isinstance(arg, Tensor) else arg for arg in args)
        output = self.module(*args, **kwargs)
        if self.fp32_output and getattr(self.module, "is_last", True):
            return _cast(output, torch.float32)
        return output


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_cast(item, dtype) for item in value)
    return value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() else value
