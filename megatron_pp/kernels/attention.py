"""Causal attention that stays inside each document and does no work across documents.

The fused kernels run inside one custom op. A compiled block therefore sees only fixed shapes, however many
documents a pack holds.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from megatron_pp import torch_internals
from megatron_pp.kernels import flash
from megatron_pp.kernels.device import to_device
from megatron_pp.kernels.matmul import compute_dtype
from megatron_pp.kernels.native import attention as native

# The CPU kernel skips masked keys only in blocks of 512, and a call has a fixed cost. So short documents share
# a tile of this many queries, longer ones are cut into such tiles, and only very long ones go in whole.
_TILE_QUERIES = 128
_WHOLE_FROM = 1536

Lengths = TypeVar("Lengths", int, Tensor)


class Documents(NamedTuple):
    """Where documents start in a flattened [batch * seq] pack."""

    starts: Tensor
    """int32 [tokens + 1] on the device: each start, then the token count repeated to the fixed length."""
    extent: Tensor
    """[count of documents, longest document]. It stays on the host, so reading it never stalls a GPU."""

    @staticmethod
    def find(document_ids: Tensor, device: torch.device) -> "Documents":
        """From [batch, seq] ids on the host. Each run of equal ids in a row is a document."""
        found = is_document_start(document_ids).flatten().nonzero().flatten()
        starts = torch.full((document_ids.numel() + 1,), document_ids.numel(), dtype=torch.int32)
        starts[: len(found)] = found
        return Documents(to_device(starts, device), torch.tensor([len(found), int(starts.diff().max())]))


def is_document_start(document_ids: Tensor) -> Tensor:
    is_start = torch.ones_like(document_ids, dtype=torch.bool)
    is_start[:, 1:] = document_ids[:, 1:] != document_ids[:, :-1]
    return is_start


def attended_pairs(length: Lengths, window: int | None) -> Lengths:
    """Of a query and a key that it sees, in a document of `length` tokens."""
    beyond = (length - window) * (length > window) if window else 0 * length
    return (length * (length + 1) - beyond * (beyond + 1)) // 2


def fused_attention(kernel: str, q: Tensor, k: Tensor, v: Tensor, documents: Documents, window: int | None) -> Tensor:
    """q is [batch, seq, heads, head_dim]; k and v have one head for each query group."""
    flat = (tensor.flatten(0, 1) for tensor in (q, k, v))  # [tokens, heads, head_dim]
    return _fused_attention(*flat, documents.starts, documents.extent, window or 0, kernel)[0].view(q.shape)


def default_attention(q: Tensor, k: Tensor, v: Tensor, documents: Documents, window: int | None) -> Tensor:
    """For a layer that has not been given a kernel."""
    if q.is_cpu:
        return fused_attention("tiled", q, k, v, documents, window)
    return masked_attention(q, k, v, documents, window)


def masked_attention(q: Tensor, k: Tensor, v: Tensor, documents: Documents, window: int | None) -> Tensor:
    """The plain form, for what flash attention does not take on a GPU: fp32, odd widths and older cards."""
    tokens = torch.arange(q.shape[0] * q.shape[1], device=q.device, dtype=torch.int32)
    document = torch.searchsorted(documents.starts, tokens, right=True).view(q.shape[:2])
    repeats = q.shape[2] // k.shape[2]
    visible = _visible(document, q.shape[1], window or 0)[:, None]
    q, k, v = (t.transpose(1, 2) for t in (q, k.repeat_interleave(repeats, 2), v.repeat_interleave(repeats, 2)))
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, attn_mask=visible).transpose(1, 2)


def _visible(document: Tensor, queries: int, window: int) -> Tensor:
    """[..., key] document numbers -> [..., query, key], where the queries are the last of the keys."""
    position = torch.arange(document.shape[-1], device=document.device)
    distance = position[-queries:, None] - position
    visible = (document[..., -queries:, None] == document[..., None, :]) & (distance >= 0)
    return visible & (distance < window) if window else visible


@functools.lru_cache(maxsize=64)  # every layer asks for the same ones
def _tile_mask(lengths: tuple[int, ...], queries: int, window: int, dtype: torch.dtype) -> Tensor | None:
    """Additive, over keys from documents of these lengths. None where plain causal attention is right."""
    if lengths == (queries,) and not 0 < window < queries:
        return None
    visible = _visible(torch.repeat_interleave(torch.tensor(lengths)), queries, window)
    return torch.zeros(visible.shape, dtype=dtype).masked_fill_(~visible, -torch.inf)


def _cpu_tiles(starts: list[int], window: int, dtype: torch.dtype) -> Iterator[tuple[slice, slice, Tensor | None]]:
    """Queries, the keys that they may see, and the mask between them."""
    groups = [[0]]
    for start, end in itertools.pairwise(starts):
        if len(groups[-1]) > 1 and end - groups[-1][0] > _TILE_QUERIES:
            groups.append([start])
        groups[-1].append(end)
    for group in groups:
        start, end = group[0], group[-1]
        if len(group) > 2 or (end - start >= _WHOLE_FROM and not 0 < window < end - start):
            lengths = tuple(stop - begin for begin, stop in itertools.pairwise(group))
            yield slice(start, end), slice(start, end), _tile_mask(lengths, end - start, window, dtype)
            continue
        for first in range(start, end, _TILE_QUERIES):
            stop, first_key = min(first + _TILE_QUERIES, end), max(start, first - window + 1) if window else start
            yield (
                slice(first, stop),
                slice(first_key, stop),
                _tile_mask((stop - first_key,), stop - first, window, dtype),
            )


def _cpu_dtype(q: Tensor, longest: int) -> torch.dtype:
    """On tiles, the kernel's backward takes twice as long in bf16 as in fp32, even with bf16 instructions."""
    return compute_dtype(q) if longest >= _WHOLE_FROM else torch.float32


def _heads_first(dtype: torch.dtype, *tensors: Tensor) -> list[Tensor]:
    return [tensor.to(dtype).transpose(0, 1)[None] for tensor in tensors]  # [1, heads, tokens, head_dim]


def _tiled_forward(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, longest: int, window: int) -> tuple[Tensor, Tensor]:
    out, lse = _allocate_outputs(q)
    dtype = _cpu_dtype(q, longest)
    (heads_out,), (q, k, v) = _heads_first(out.dtype, out), _heads_first(dtype, q, k, v)
    for queries, keys, mask in _cpu_tiles(starts.tolist(), window, dtype):
        tile = torch_internals.cpu_flash_forward(q[:, :, queries], k[:, :, keys], v[:, :, keys], mask)
        heads_out[:, :, queries], lse[None, :, queries] = tile
    return out, lse


def _tiled_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, starts: Tensor, longest: int, window: int
) -> tuple[Tensor, Tensor, Tensor]:
    dq, dk, dv = (
        q.new_empty(q.shape),
        torch.zeros(k.shape, dtype=torch.float32),
        torch.zeros(v.shape, dtype=torch.float32),
    )
    heads_dq, heads_dk, heads_dv = (tensor.transpose(0, 1)[None] for tensor in (dq, dk, dv))
    dtype = _cpu_dtype(q, longest)
    grad, q, k, v, out = _heads_first(dtype, grad, q, k, v, out)
    for queries, keys, mask in _cpu_tiles(starts.tolist(), window, dtype):
        inputs = q[:, :, queries], k[:, :, keys], v[:, :, keys]
        outputs = out[:, :, queries], lse[None, :, queries]
        tile = torch_internals.cpu_flash_backward(grad[:, :, queries], *inputs, *outputs, mask)
        heads_dq[:, :, queries] = tile[0]
        heads_dk[:, :, keys].add_(tile[1])
        heads_dv[:, :, keys].add_(tile[2])
    return dq, dk.to(dq.dtype), dv.to(dq.dtype)


_FORWARD_AND_BACKWARD = {
    "native": (native.forward, native.backward),
    "tiled": (_tiled_forward, _tiled_backward),
    "flash2": (torch_internals.cuda_flash_forward, torch_internals.cuda_flash_backward),
    "flash3": (flash.flash3_forward, flash.flash3_backward),
    "flash4": (flash.flash4_forward, flash.flash4_backward),
    "cudnn": (flash.cudnn_forward, flash.cudnn_backward),
}


@torch.library.custom_op("megatron_pp::attention", mutates_args=())
def _fused_attention(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor, extent: Tensor, window: int, kernel: str
) -> tuple[Tensor, Tensor]:
    count, longest = extent.tolist()
    out, lse = _FORWARD_AND_BACKWARD[kernel][0](q, k, v, starts[: count + 1], longest, window)
    return out.contiguous(), lse.contiguous()


@torch.library.custom_op("megatron_pp::attention_backward", mutates_args=())
def _fused_attention_backward(
    grad: Tensor, saved: list[Tensor], window: int, kernel: str
) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v, out, lse, starts, extent = saved
    count, longest = extent.tolist()
    backward = _FORWARD_AND_BACKWARD[kernel][1]
    dq, dk, dv = backward(grad.contiguous(), q, k, v, out, lse, starts[: count + 1], longest, window)
    return dq.contiguous(), dk.contiguous(), dv.contiguous()


def _allocate_outputs(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty((q.shape[1], q.shape[0]), dtype=torch.float32)


def _allocate_grads(grad: Tensor, saved: list[Tensor], *_: Any) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in saved[:3])


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, starts, extent, ctx.window, ctx.kernel = inputs
    ctx.save_for_backward(q, k, v, *output, starts, extent)
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, grad: Tensor, _grad_lse: Tensor) -> tuple[Tensor | None, ...]:
    return *_fused_attention_backward(grad, list(ctx.saved_tensors), ctx.window, ctx.kernel), None, None, None, None


_fused_attention.register_fake(_allocate_outputs)
_fused_attention_backward.register_fake(_allocate_grads)
_fused_attention.register_autograd(_backward, setup_context=_save_for_backward)
