"""Implements a linear layer's three matmuls in PyTorch: the forward, the input gradient and the weight gradient.

They accumulate in fp32, and are fast on bf16 tensors even on a CPU without bf16 instructions.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_pp.utils.torch_internals import cpu_has_amx, cpu_multiplies_bf16

CPU_MULTIPLIES_BF16 = cpu_multiplies_bf16()
CPU_HAS_AMX = cpu_has_amx()

# Outside compiled graphs, a large weight (the head) is multiplied in slices of its rows, so its fp32 copies stay small.
_SLICE_ROWS = 4096


@dataclass(frozen=True)
class Matmuls:
    """The three matmuls of a linear layer, bundled as one kernel. Routed experts have `GroupedMatmuls`."""

    project: Callable[..., Tensor]
    """Maps (x, weight, *converted) to `x @ weight.T`."""
    input_gradient: Callable[..., Tensor]
    """Maps (grad, weight, *converted) to `grad @ weight`."""
    add_weight_gradient: Callable[..., None]
    """Takes (total, grad, x), and adds `grad.T @ x` to the fp32 total."""
    convert: Callable[[Tensor], tuple[Tensor, ...]] | None = None
    """Maps a weight to `converted`, such as its FP8 values and scales, which is valid until the weight changes."""


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """Returns the dtype to multiply `tensor` in. A CPU without bf16 instructions is several times faster in fp32."""
    return torch.float32 if tensor.is_cpu and not CPU_MULTIPLIES_BF16 else tensor.dtype


def uses_amx(dtype: torch.dtype) -> bool:
    """Returns whether PyTorch multiplies this dtype on the CPU with Intel's matrix units."""
    return dtype == torch.bfloat16 and CPU_MULTIPLIES_BF16 and CPU_HAS_AMX


def _in_slices(weight: Tensor) -> bool:
    converts = compute_dtype(weight) != weight.dtype
    return converts and len(weight) > _SLICE_ROWS and not torch.compiler.is_compiling()


def project(x: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
    """Returns `x @ weight.T` for x of [tokens, in]. The result has the dtype of `out`, or else of the weight."""
    dtype = compute_dtype(weight)
    x = x.to(dtype)
    if out is None and not _in_slices(weight):
        result = x @ weight.to(dtype).T
        # Compiled by torch 2.11, an autograd.Function that returns a no-op `.to` silently gets zero gradients.
        return result if dtype == weight.dtype else result.to(weight.dtype)
    if out is None:
        out = weight.new_empty(len(x), len(weight))
    step = _SLICE_ROWS if _in_slices(weight) else len(weight)
    for rows, columns in zip(weight.split(step), out.split(step, dim=1), strict=True):
        if out.dtype == dtype:
            torch.mm(x, rows.to(dtype).T, out=columns)
        else:
            columns.copy_(x @ rows.to(dtype).T)
    return out


def input_gradient(grad: Tensor, weight: Tensor) -> Tensor:
    """Returns `grad @ weight` for grad of [tokens, out], in the weight's dtype."""
    dtype = compute_dtype(weight)
    if not _in_slices(weight):
        return (grad.to(dtype) @ weight.to(dtype)).to(weight.dtype)
    total = grad.new_zeros(len(grad), weight.shape[1], dtype=dtype)
    for rows, columns in zip(weight.split(_SLICE_ROWS), grad.split(_SLICE_ROWS, dim=1), strict=True):
        total.addmm_(columns.to(dtype), rows.to(dtype))
    return total.to(weight.dtype)


def add_weight_gradient(total: Tensor, grad: Tensor, x: Tensor) -> None:
    """Adds `grad.T @ x` to `total`, which is fp32."""
    dtype = compute_dtype(grad)
    x = x.to(dtype)
    if grad.dtype == torch.float32:
        total.addmm_(grad.T, x)
    elif grad.is_cuda:
        torch.addmm(total, grad.T, x, out_dtype=torch.float32, out=total)
    else:
        for rows, columns in zip(total.split(_SLICE_ROWS), grad.split(_SLICE_ROWS, dim=1), strict=True):
            if dtype == torch.float32:
                rows.addmm_(columns.to(dtype).T, x)
            else:  # the CPU has no matmul with bf16 inputs and an fp32 result
                rows.add_(columns.T @ x)


def add_rounded_weight_gradient(total: Tensor, grad: Tensor, x: Tensor) -> None:
    """Does what `add_weight_gradient` does, but rounds the result to `grad`'s dtype and adds it in a second pass."""
    total.add_(grad.T @ x.to(grad.dtype))


def _multiply_into(out: Tensor, left: Tensor, right: Tensor, scale: float, adds: bool) -> None:
    dtype = compute_dtype(out)
    if dtype == out.dtype:
        out.addmm_(left, right, beta=int(adds), alpha=scale)
    else:
        out.copy_(torch.addmm(out.to(dtype), left.to(dtype), right.to(dtype), beta=int(adds), alpha=scale))


# It is a custom operator because the compiler would turn a visible `addmm_` into a matmul and a pass of additions.
_OPERATOR = "megatron_pp::addmm_"
torch.library.define(_OPERATOR, "(Tensor(a!) out, Tensor left, Tensor right, float scale, bool adds) -> ()")
torch.library.impl(_OPERATOR, "default", _multiply_into)
torch.library.register_fake(_OPERATOR, lambda *_: None)
multiply_into = torch.ops.megatron_pp.addmm_.default
"""An operator of (out, left, right, scale, adds) that writes or adds `scale * left @ right` to `out`, for LoRA."""

MATMULS = Matmuls(project, input_gradient, add_weight_gradient)


def add_rows(total: Tensor, index: Tensor, rows: Tensor) -> None:
    """Adds `rows` to `total[index]`, with the operation that is deterministic on the device."""
    if total.is_cuda:
        total.index_put_((index,), rows.to(total.dtype), accumulate=True)
    else:
        total.index_add_(0, index, rows.to(total.dtype))
