"""Attention over packed documents by PyTorch's CPU kernel, a tile at a time. See `attention_forms.Form`."""

import functools
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from megatron_pp import torch_internals
from megatron_pp.kernels.attention_masked import visible_keys
from megatron_pp.kernels.matmul import compute_dtype

# The CPU kernel skips masked keys only in blocks of 512, and a call has a fixed cost. So short documents share
# a tile of this many queries, longer ones are cut into such tiles, and only very long ones go in whole.
_TILE_QUERIES = 128
_WHOLE_FROM = 1536


@functools.lru_cache(maxsize=64)  # every layer asks for the same ones
def _tile_mask(lengths: tuple[int, ...], queries: int, window: int, dtype: torch.dtype) -> Tensor | None:
    """Additive, over keys from documents of these lengths. None where plain causal attention is right."""
    if lengths == (queries,) and not 0 < window < queries:
        return None
    visible = visible_keys(torch.repeat_interleave(torch.tensor(lengths)), queries, window)
    return torch.zeros(visible.shape, dtype=dtype).masked_fill_(~visible, -torch.inf)


def _cpu_tiles(starts: list[int], window: int, dtype: torch.dtype) -> Iterator[tuple[slice, slice, Tensor | None]]:
    """Queries, the keys that they may see, and the mask between them."""
    groups = [[0]]
    for start, end in itertools.pairwise(dict.fromkeys(starts)):  # without empty documents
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


def forward(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, longest: int, window: int) -> tuple[Tensor, Tensor]:
    out, lse = q.new_empty(q.shape), q.new_empty((q.shape[1], len(q)), dtype=torch.float32)
    dtype = _cpu_dtype(q, longest)
    (heads_out,), (q, k, v) = _heads_first(out.dtype, out), _heads_first(dtype, q, k, v)
    for queries, keys, mask in _cpu_tiles(starts.tolist(), window, dtype):
        tile = torch_internals.cpu_flash_forward(q[:, :, queries], k[:, :, keys], v[:, :, keys], mask)
        heads_out[:, :, queries], lse[None, :, queries] = tile
    return out, lse


def backward(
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
