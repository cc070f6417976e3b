"""The gated delta rule, with the convolution before it. Neither reaches from one document into another.

A kernel is called as `kernel(q, k, v, log_decay, beta, filters, documents)`, and returns a tensor like v:

    q, k              [batch, seq, key heads, key_dim], as they come from their projection
    v                 [batch, seq, value heads, value_dim]; each key head serves a run of value heads
    log_decay, beta   fp32 [batch, seq, value heads]
    filters           [the features of q, then of k, then of v; conv_width], with the newest token last

The rule runs inside one custom op, so a compiled block sees only fixed shapes. That op keeps nothing but its inputs:
the backward computes the states again. delta_chunks.py has the mathematics.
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
    """What a layer calls. It has the name of each direction's kernel, and the two may differ."""

    forward: str
    backward: str

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, filters: Tensor, documents: Documents
    ) -> Tensor:
        if "native" in (self.forward, self.backward):  # it convolves each head as it reads it, so it takes both
            return _rule([q, k, v, log_decay, beta, filters], *documents, "native", "native")
        if self.forward == self.backward == "fla":  # its convolution moves less memory than the compiler's
            return _rule([q, k, v, log_decay, beta, filters], *documents, "fla", "fla")
        is_start = chunked.document_start_flags(documents.starts, *v.shape[:2])
        # Its shifted copies would otherwise be kept for the backward, and be most of a layer's memory.
        qkv = checkpoint(convolve, (q, k, v), filters, is_start, use_reentrant=False, preserve_rng_state=False)
        return _rule([*qkv, log_decay, beta], *documents, self.forward, self.backward)


default_rule = DeltaKernel("chunked", "chunked")
"""For a layer that has not been given a kernel."""


def filters_by_head(filters: Tensor, qkv: Sequence[Tensor]) -> list[Tensor]:
    """Those of q, k and v, each as [heads, width, conv_width]."""
    parts = filters.split([each.shape[2] * each.shape[3] for each in qkv])
    return [part.unflatten(0, each.shape[2:]) for part, each in zip(parts, qkv, strict=True)]


def convolve(qkv: Sequence[Tensor], filters: Tensor, is_start: Tensor) -> list[Tensor]:
    """The convolution and its SiLU. Keys then get a length of 1, and queries of 1 / sqrt(key_dim)."""
    parts = zip(qkv, filters_by_head(filters, qkv), strict=True)
    q, k, v = (functional.silu(_filtered(x, own, is_start)) for x, own in parts)
    q, k = (x * (x.square().sum(-1, keepdim=True) + UNIT_LENGTH_EPS).rsqrt() for x in (q, k))
    return [x.to(qkv[2].dtype) for x in (q * q.shape[-1] ** -0.5, k, v)]


def _filtered(x: Tensor, filters: Tensor, is_start: Tensor) -> Tensor:
    """As a sum of shifted copies, which the compiler fuses into one pass."""
    gradient_hooks, seq_len = filters.float().movedim(-1, 0).contiguous(), x.shape[1]  # [conv_width, heads, width]
    total, is_cut_off = x * gradient_hooks[-1], is_start
    for back in range(1, min(len(gradient_hooks), seq_len)):
        earlier = functional.pad(x[:, :-back], (0, 0, 0, 0, back, 0))
        total = total + earlier.masked_fill(is_cut_off[..., None, None], 0) * gradient_hooks[-1 - back]
        is_cut_off = is_cut_off | functional.pad(is_start[:, :-back], (back, 0))
    return total


@torch.library.custom_op("megatron_pp::delta_rule", mutates_args=())
def _rule(
    inputs: list[Tensor], starts: Tensor, extent: Tensor, host_starts: Tensor, kernel: str, backward_kernel: str
) -> Tensor:
    return _FORWARD_AND_BACKWARD[kernel][0](inputs, Documents(starts, extent, host_starts)).contiguous()


@torch.library.custom_op("megatron_pp::delta_rule_backward", mutates_args=())
def _rule_backward(grad: Tensor, inputs: list[Tensor], documents: list[Tensor], kernel: str) -> list[Tensor]:
    return [each.contiguous() for each in _FORWARD_AND_BACKWARD[kernel][1](grad, inputs, Documents(*documents))]


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    tensors, *documents, _, ctx.kernel = inputs
    ctx.save_for_backward(*tensors, *documents)


def _backward(ctx: Any, grad: Tensor) -> tuple[list[Tensor] | None, ...]:
    *inputs, starts, extent, host_starts = ctx.saved_tensors
    return _rule_backward(grad, inputs, [starts, extent, host_starts], ctx.kernel), *[None] * 5


_rule.register_fake(lambda inputs, *_: inputs[2].new_empty(inputs[2].shape))
_rule_backward.register_fake(lambda _grad, inputs, *_: [each.new_empty(each.shape) for each in inputs])
_rule.register_autograd(_backward, setup_context=_save_for_backward)
