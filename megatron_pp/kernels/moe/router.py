"""Computes the MoE router's logits, which are fp32 whatever the dtype of the operands is."""

from typing import Any

import torch
from torch import Tensor


def router_logits(x: Tensor, weight: Tensor) -> Tensor:
    """Returns `x @ weight.T` in fp32, for x of [..., in]."""
    if x.is_cpu or not x.dtype == weight.dtype == torch.bfloat16:
        return x.float() @ weight.float().T
    return _into_fp32(x.flatten(0, -2), weight).unflatten(0, x.shape[:-1])


@torch.library.custom_op("megatron_pp::mm_into_fp32", mutates_args=())
def _into_fp32(x: Tensor, weight: Tensor) -> Tensor:
    """Multiplies bf16 operands into fp32.

    Tensor cores sum exact products of bf16 in fp32, so converting the operands first would only cost time.
    """
    return torch.mm(x, weight.T, out_dtype=torch.float32)


def _save_operands(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
    x, weight = ctx.saved_tensors
    grad = grad.to(x.dtype)
    return grad @ weight, grad.T @ x


_into_fp32.register_fake(lambda x, weight: x.new_empty(len(x), len(weight), dtype=torch.float32))
_into_fp32.register_autograd(_differentiate, setup_context=_save_operands)
