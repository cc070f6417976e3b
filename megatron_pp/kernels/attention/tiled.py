"""Runs attention over packed documents through PyTorch's CPU FlashAttention kernel, a tile at a time.

The kernel skips masked keys only in blocks of 512, and a call has a fixed cost. So short documents share a tile, longer
ones are split into tiles, and only very long ones go in whole. `registry.Form` describes the arguments.

In bf16 each of the kernel's small matmuls has a fixed cost too, so a small tile is faster in fp32, even with bf16
instructions. The exception is the forward with AMX, which is two to three times as fast in bf16 at any size.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_pp.kernels.attention.masked import visible_keys
from megatron_pp.kernels.linear import matmul
from megatron_pp.utils import torch_internals

_TILE_QUERIES, _WIDE_TILE_QUERIES = 128, 256
_SHORTEST_UNCUT = 1536  # a document of this length goes in whole; with AMX, one of `_LEAST_BF16_ROWS` does
_LEAST_BF16_ROWS = 768  # from here the kernel takes 256 rows at a time, not 64, so bf16 is faster forward and backward
_LEAST_STACKED_HEAD_DIM = 64  # at 32, stacked heads in bf16 take 1.4 times as long as single heads in fp32


class _Tile(NamedTuple):
    """The queries and keys of one call of the kernel."""

    queries: slice
    keys: slice
    lengths: tuple[int, ...]
    """The number of keys in each document. The queries are the last tokens of the keys' range."""

    @property
    def size(self) -> int:
        return self.queries.stop - self.queries.start

    def mask(self, window: int, dtype: torch.dtype, heads: int = 1) -> Tensor | None:
        """Returns the additive mask, repeated for `heads` stacked heads, or None if a plain causal mask is right."""
        if heads == 1 and self.lengths == (self.size,) and not 0 < window < self.size:
            return None
        mask = _mask(self.lengths, self.size, window, dtype)
        return mask if heads == 1 else mask.repeat(heads, 1)


@functools.lru_cache(maxsize=64)  # every layer asks for the same ones
def _mask(lengths: tuple[int, ...], queries: int, window: int, dtype: torch.dtype) -> Tensor:
    visible = visible_keys(torch.repeat_interleave(torch.tensor(lengths)), queries, window)
    return torch.zeros(visible.shape, dtype=dtype).masked_fill_(~visible, -torch.inf)


def _tiles(q: Tensor, starts: Tensor, window: int, step: int = _TILE_QUERIES) -> Iterator[_Tile]:
    """Yields tiles that cover each query once. A document that is split gives tiles of `step` queries."""
    shortest_uncut = _LEAST_BF16_ROWS if matmul.uses_amx(q.dtype) else _SHORTEST_UNCUT
    groups = [[0]]
    for start, end in itertools.pairwise(dict.fromkeys(starts.tolist())):  # without empty documents
        if len(groups[-1]) > 1 and end - groups[-1][0] > _TILE_QUERIES:
            groups.append([start])
        groups[-1].append(end)
    for group in groups:
        start, end = group[0], group[-1]
        if len(group) > 2 or (end - start >= shortest_uncut and not 0 < window < end - start):
            lengths = tuple(stop - begin for begin, stop in itertools.pairwise(group))
            yield _Tile(slice(start, end), slice(start, end), lengths)
            continue
        for first in range(start, end, step):
            stop = min(first + step, end)
            first_key = max(start, first - window + 1) if window else start
            yield _Tile(slice(first, stop), slice(first_key, stop), (stop - first_key,))


def _heads_first(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1)[None]  # [1, heads, tokens, head_dim]


def _converter(*tensors: Tensor) -> Callable[[torch.dtype], list[Tensor]]:
    """Returns a function that gives the tensors heads first, and converts them to each dtype only once."""
    return functools.cache(lambda dtype: [_heads_first(tensor.to(dtype)) for tensor in tensors])


def forward(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, _longest: int, window: int) -> tuple[Tensor, Tensor]:
    out = q.new_empty(q.shape)
    lse = q.new_empty((q.shape[1], len(q)), dtype=torch.float32)
    heads_out = _heads_first(out)
    inputs_in = _converter(q, k, v)
    for tile in _tiles(q, starts, window):
        dtype = matmul.compute_dtype(q) if tile.size >= _LEAST_BF16_ROWS or matmul.uses_amx(q.dtype) else torch.float32
        queries, keys, values = inputs_in(dtype)
        heads_out[:, :, tile.queries], lse[None, :, tile.queries] = torch_internals.cpu_flash_forward(
            queries[:, :, tile.queries], keys[:, :, tile.keys], values[:, :, tile.keys], tile.mask(window, dtype)
        )
    return out, lse


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, starts: Tensor, _longest: int, window: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of q, k and v.

    With AMX, the query heads of one key head are stacked into one, if that gives a tile enough rows for bf16.
    """
    dq = q.new_empty(q.shape)
    dk = torch.zeros(k.shape, dtype=torch.float32)
    dv = torch.zeros(v.shape, dtype=torch.float32)
    heads_dq, heads_dk, heads_dv = map(_heads_first, (dq, dk, dv))
    inputs_in = _converter(grad, q, out, k, v)
    stackable = q.shape[1] // k.shape[1] if matmul.uses_amx(q.dtype) and q.shape[2] >= _LEAST_STACKED_HEAD_DIM else 1
    step = _WIDE_TILE_QUERIES if stackable * _WIDE_TILE_QUERIES >= _LEAST_BF16_ROWS else _TILE_QUERIES
    for tile in _tiles(q, starts, window, step):
        stacked = stackable if tile.size < _LEAST_BF16_ROWS <= stackable * tile.size else 1
        dtype = matmul.compute_dtype(q) if stacked * tile.size >= _LEAST_BF16_ROWS else torch.float32
        *by_query, keys, values = inputs_in(dtype)
        tile_grad, tile_q, tile_out, tile_lse = (
            _stack_heads(each[:, :, tile.queries], stacked) for each in (*by_query, lse[None])
        )
        tile_dq, tile_dk, tile_dv = torch_internals.cpu_flash_backward(
            tile_grad,
            tile_q,
            keys[:, :, tile.keys],
            values[:, :, tile.keys],
            tile_out,
            tile_lse,
            tile.mask(window, dtype, stacked),
        )
        heads_dq[:, :, tile.queries] = tile_dq.reshape(1, q.shape[1], tile.size, -1)
        heads_dk[:, :, tile.keys].add_(tile_dk)
        heads_dv[:, :, tile.keys].add_(tile_dv)
    return dq, dk.to(dq.dtype), dv.to(dq.dtype)


def _stack_heads(tensor: Tensor, heads: int) -> Tensor:
    """Stacks every `heads` heads along the tokens: [1, H, T, ...] becomes [1, H / heads, heads * T, ...]."""
    return tensor if heads == 1 else tensor.unflatten(1, (-1, heads)).flatten(2, 3)
