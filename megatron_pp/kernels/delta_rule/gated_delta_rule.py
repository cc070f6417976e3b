"""Runs the gated delta rule and the causal convolution before it. Neither reaches from one document into another.

A kernel is called as `kernel(q, k, v, log_decay, beta, filters, documents)`, and returns a tensor like v:

    q, k              [batch, seq, key heads, key_dim], as they come from their projection
    v                 [batch, seq, value heads, value_dim]; each key head serves consecutive value heads
    log_decay, beta   fp32 [batch, seq, value heads]
    filters           [the features of q, then of k, then of v; conv_width], with the newest token last

The rule runs inside one custom op, so a compiled block sees only fixed shapes. That op keeps nothing but its inputs:
the backward computes the states again. chunked.py has the mathematics.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from megatron_pp.kernels.attention.packed_attention import Documents
from megatron_pp.kernels.delta_rule import chunked, flash_linear_attention, native
from megatron_pp.kernels.delta_rule.chunked import UNIT_LENGTH_EPS

_FORWARD_AND_BACKWARD = {
    "fla": (flash_linear_attention.forward, flash_linear_attention.backward),
    "native": (native.forward, native.backward),
    "chunked": (chunked.forward, chunked.backward),
}


@dataclass(frozen=True)
class DeltaKernel:
    """The delta-rule function that a layer calls. It names the kernel for each direction, and the two may differ."""

    forward: str
    backward: str

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, filters: Tensor, documents: Documents
    ) -> Tensor:
        # The C++ kernel convolves each head as it reads it, so it must run both directions.
        if "native" in (self.forward, self.backward):
            return _rule([q, k, v, log_decay, beta, filters], *documents, "native", "native")
        if self.forward == self.backward == "fla":  # its convolution moves less memory than the compiler's
            return _rule([q, k, v, log_decay, beta, filters], *documents, "fla", "fla")
        is_start = chunked.document_start_flags(documents.starts, *v.shape[:2])
        # Without activation checkpointing, the convolution's shifted copies would be most of a layer's saved memory.
        qkv = checkpoint(convolve, (q, k, v), filters, is_start, use_reentrant=False, preserve_rng_state=False)
        return _rule([*qkv, log_decay, beta], *documents, self.forward, self.backward)


default_rule = DeltaKernel("chunked", "chunked")
"""The kernel of a layer that has not been assigned one."""


def filters_by_head(filters: Tensor, qkv: Sequence[Tensor]) -> list[Tensor]:
    """Splits the convolution's filters into those of q, k and v, each as [heads, width, conv_width]."""
    parts = filters.split([each.shape[2] * each.shape[3] for each in qkv])
    return [part.unflatten(0, each.shape[2:]) for part, each in zip(parts, qkv, strict=True)]


def convolve(qkv: Sequence[Tensor], filters: Tensor, is_start: Tensor) -> list[Tensor]:
    """Applies the convolution and SiLU, and then normalises keys to length 1 and queries to 1 / sqrt(key_dim)."""
    parts = zip(qkv, filters_by_head(filters, qkv), strict=True)
    q, k, v = (functional.silu(_filtered(x, own, is_start)) for x, own in parts)
    q, k = (x * (x.square().sum(-1, keepdim=True) + UNIT_LENGTH_EPS).rsqrt() for x in (q, k))
    return [x.to(qkv[2].dtype) for x in (q * q.shape[-1] ** -0.5, k, v)]


def _filtered(x: Tensor, filters: Tensor, is_start: Tensor) -> Tensor:
    """Computes the causal convolution as a sum of shifted copies, which the compiler fuses into one pass."""
    by_offset = filters.float().movedim(-1, 0).contiguous()  # [conv_width, heads, width]
    seq_len = x.shape[1]
    total = x * by_offset[-1]
    is_cut_off = is_start  # true where the token `back` places earlier is in another document
    for back in range(1, min(len(by_offset), seq_len)):
        earlier = functional.pad(x[:, :-back], (0, 0, 0, 0, back, 0))
        total = total + earlier.masked_fill(is_cut_off[..., None, None], 0) * by_offset[-1 - back]
        is_cut_off = is_cut_off | functional.pad(is_start[:, :-back], (back, 0))
    return total


@torch.library.custom_op("megatron_pp::delta_rule", mutates_args=())
def _rule(
    inputs: list[Tensor], starts: Tensor, extent: Tensor, host_starts: Tensor, kernel: str, backward_kernel: str
) -> Tensor:
    forward, _ = _FORWARD_AND_BACKWARD[kernel]
    return forward(inputs, Documents(starts, extent, host_starts)).contiguous()


@torch.library.custom_op("megatron_pp::delta_rule_backward", mutates_args=())
def _rule_backward(grad: Tensor, inputs: list[Tensor], documents: list[Tensor], kernel: str) -> list[Tensor]:
    _, backward = _FORWARD_AND_BACKWARD[kernel]
    return [each.contiguous() for each in backward(grad, inputs, Documents(*documents))]


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    tensors, *documents, _, ctx.kernel = inputs
    ctx.save_for_backward(*tensors, *documents)


def _backward(ctx: Any, grad: Tensor) -> tuple[list[Tensor] | None, ...]:
    *inputs, starts, extent, host_starts = ctx.saved_tensors
    return _rule_backward(grad, inputs, [starts, extent, host_starts], ctx.kernel), *[None] * 5


_rule.register_fake(lambda inputs, *_: inputs[2].new_empty(inputs[2].shape))
_rule_backward.register_fake(lambda _grad, inputs, *_: [each.new_empty(each.shape) for each in inputs])
_rule.register_autograd(_backward, setup_context=_save_for_backward)
