"""Implements causal attention for sequence packing: it stays inside each document, and does no work across them.

The fused kernels run inside one custom op. A compiled block therefore sees only fixed shapes, however many
documents a pack holds.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from megatron_pp.device.accelerator import to_device
from megatron_pp.kernels.attention.backend import Backend, Spans, gradient_of_sinks
from megatron_pp.kernels.attention.masked import document_numbers, visible_keys
from megatron_pp.kernels.attention.registry import backend_named
from megatron_pp.kernels.attention.striped import Stripes, striped

Lengths = TypeVar("Lengths", int, Tensor)


class Documents(NamedTuple):
    """The boundaries of the documents in a flattened [batch * seq] pack."""

    starts: Tensor
    """The start of each document, then the token count repeated to a fixed length: int32 [tokens + 1] on the device."""
    extent: Tensor
    """The number of documents and the longest one's length. It stays on the host, so reading it never stalls a GPU."""
    host_starts: Tensor
    """A copy of `starts` that stays on the host."""

    @staticmethod
    def find(document_ids: Tensor, device: torch.device) -> "Documents":
        """Finds the documents from [batch, seq] ids on the host. Consecutive equal ids in a row are one document."""
        found = is_document_start(document_ids).flatten().nonzero().flatten()
        starts = torch.full((document_ids.numel() + 1,), document_ids.numel(), dtype=torch.int32)
        starts[: len(found)] = found
        extent = torch.tensor([len(found), int(starts.diff().max())])
        return Documents(to_device(starts, device), extent, starts.clone())

    def spans(self, window: int) -> Spans:
        """Returns the boundaries as a kernel takes them, without the repeats that give `starts` its fixed length."""
        stop = self.extent.tolist()[0] + 1
        return Spans(self.starts[:stop], self.host_starts[:stop].tolist(), window, len(self.starts) - 1)


def is_document_start(document_ids: Tensor) -> Tensor:
    """Returns a [batch, seq] mask that is true at each document's first token."""
    is_start = torch.ones_like(document_ids, dtype=torch.bool)
    is_start[:, 1:] = document_ids[:, 1:] != document_ids[:, :-1]
    return is_start


def attended_pairs(length: Lengths, window: int | None) -> Lengths:
    """Counts the (query, key) pairs that causal attention computes in a document of `length` tokens."""
    beyond = (length - window) * (length > window) if window else 0 * length
    return (length * (length + 1) - beyond * (beyond + 1)) // 2


@dataclass(frozen=True)
class AttentionKernel:
    """The attention function that a layer calls.

    It holds the name in registry.py of the kernel for each direction, and the two may differ.
    """

    forward: str
    backward: str

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        documents: Documents,
        window: int | None,
        sinks: Tensor | None = None,
        stripes: Stripes | None = None,
    ) -> Tensor:
        if self.forward == self.backward == "masked":
            return masked_attention(q, k, v, documents, window, sinks, stripes)
        return fused_attention(self.forward, q, k, v, documents, window, sinks, stripes, self.backward)


def fused_attention(
    kernel: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    documents: Documents,
    window: int | None,
    sinks: Tensor | None = None,
    stripes: Stripes | None = None,
    backward_kernel: str | None = None,
) -> Tensor:
    """Runs the named attention kernel inside the custom op.

    q is [batch, seq, heads, key_dim]. k and v have one head for each query group, and v may have another width. `sinks`
    is [heads]: one more logit in each head's softmax, which has no value. With `stripes`, q, k and v are this rank's
    stripe of each sequence, while `documents` still describes the whole sequences.
    """
    flat = (tensor.flatten(0, 1) for tensor in (q, k, v))  # [tokens, heads, width]
    handle, count = stripes or (None, 1)
    sinks = None if sinks is None else sinks.float()
    out, _ = _fused_attention(*flat, sinks, *documents, window or 0, kernel, backward_kernel or kernel, handle, count)
    return out.unflatten(0, q.shape[:2])


def default_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    documents: Documents,
    window: int | None,
    sinks: Tensor | None = None,
    stripes: Stripes | None = None,
) -> Tensor:
    """Runs attention for a layer that has not been assigned a kernel."""
    if q.is_cpu:
        return fused_attention("tiled", q, k, v, documents, window, sinks, stripes)
    return masked_attention(q, k, v, documents, window, sinks, stripes)


def masked_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    documents: Documents,
    window: int | None,
    sinks: Tensor | None = None,
    stripes: Stripes | None = None,
) -> Tensor:
    """Runs attention with an explicit mask, for what FlashAttention lacks on a GPU: fp32, odd widths, older GPUs."""
    if sinks is not None or stripes is not None:
        return fused_attention("masked", q, k, v, documents, window, sinks, stripes)
    document = document_numbers(documents.starts, q.shape[0] * q.shape[1]).view(q.shape[:2])
    repeats = q.shape[2] // k.shape[2]
    visible = visible_keys(document, q.shape[1], window or 0)[:, None]
    q, k, v = (t.transpose(1, 2) for t in (q, k.repeat_interleave(repeats, 2), v.repeat_interleave(repeats, 2)))
    return scaled_dot_product_attention(q, k, v, attn_mask=visible).transpose(1, 2)


def decoding_attention(q: Tensor, k: Tensor, v: Tensor, window: int | None, sinks: Tensor | None) -> Tensor:
    """Runs attention against a KV cache. Each row is one document, and the queries are its last tokens."""
    mask = visible_keys(k.new_zeros(k.shape[1]), q.shape[1], window or 0)  # [query, key]
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    if sinks is not None:  # a sink is a key and a value of zeros, whose score comes from the mask
        k, v = pad(k, (0, 0, 0, 1)), pad(v, (0, 0, 0, 1))
        key_bias = torch.where(mask, 0, -torch.inf).expand(len(sinks), -1, -1)
        mask = torch.cat([key_bias, sinks[:, None, None].expand(-1, len(mask), 1)], dim=-1).to(q.dtype)
    return scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(1, 2)


def _backend(kernel: str, handle: Tensor | None, stripes: int) -> Backend:
    return backend_named(kernel) if handle is None else striped(backend_named(kernel), Stripes(handle, stripes))


@torch.library.custom_op("megatron_pp::attention", mutates_args=())
def _fused_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    starts: Tensor,
    extent: Tensor,
    host_starts: Tensor,
    window: int,
    kernel: str,
    backward_kernel: str,
    handle: Tensor | None,
    stripes: int,
) -> tuple[Tensor, Tensor]:
    spans = Documents(starts, extent, host_starts).spans(window)
    out, lse = _backend(kernel, handle, stripes).forward(q, k, v, sinks, spans)
    return out.contiguous(), lse.contiguous()


@torch.library.custom_op("megatron_pp::attention_backward", mutates_args=())
def _fused_attention_backward(
    grad: Tensor,
    saved: list[Tensor],
    sinks: Tensor | None,
    window: int,
    kernel: str,
    handle: Tensor | None,
    stripes: int,
) -> list[Tensor]:
    """Returns the gradients of q, k, v and any sinks."""
    q, k, v, out, lse, *documents = saved
    backward = _backend(kernel, handle, stripes).backward
    spans = Documents(*documents).spans(window)
    return [each.contiguous() for each in backward(grad.contiguous(), q, k, v, sinks, out, lse, spans)]


def _allocate_outputs(q: Tensor, _k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty((*q.shape[:2], v.shape[2])), q.new_empty((q.shape[1], q.shape[0]), dtype=torch.float32)


def _allocate_grads(_grad: Tensor, saved: list[Tensor], sinks: Tensor | None, *_: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in (*saved[:3], sinks) if tensor is not None]


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, sinks, *documents, ctx.window, _, ctx.kernel, handle, ctx.stripes = inputs
    ctx.save_for_backward(sinks, handle, q, k, v, *output, *documents)
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, grad: Tensor, _grad_lse: Tensor) -> tuple[Tensor | None, ...]:
    sinks, handle, *saved = ctx.saved_tensors
    own_sinks = sinks if backend_named(ctx.kernel).differentiates_sinks else None
    grads = _fused_attention_backward(grad, saved, own_sinks, ctx.window, ctx.kernel, handle, ctx.stripes)
    if own_sinks is None:  # outside the op, the compiler fuses it into one pass
        out, lse = saved[3:5]
        grad_sinks = gradient_of_sinks(sinks, grad, out, lse) if ctx.needs_input_grad[3] else None
        grads = [*grads, grad_sinks]
    return *grads, *[None] * 8


_fused_attention.register_fake(_allocate_outputs)
_fused_attention_backward.register_fake(_allocate_grads)
_fused_attention.register_autograd(_backward, setup_context=_save_for_backward)
