"""Splits one attention operation into several calls of a library, so that no call asks for more than 1 GB of workspace.

A backward sums gradients in fp32 buffers, which grow with the tokens. FlashAttention also pads each document in them
by a tile, so that a pack of thousands of short documents would need many gigabytes. Each library states what it takes
for a token and for a document. From that, `bounded` finds how many heads and how many documents one call may have:

- The count of heads depends only on the model and the pack's size, so a run's calls always have the same heads.
- The documents go in consecutive pieces. Their bounds are known on the host, so nothing waits for the GPU.

An ordinary pack is one piece with all its heads, and is passed to the library unchanged.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_pp.kernels.attention.backend import Backend, Spans

MOST_WORKSPACE_BYTES = 10**9
MOST_DOCUMENTS = 256
"""The most documents in one call. With more, FlashAttention 4 compiles other kernels and cuDNN needs other plans."""

_BUDGET = 0.97 * MOST_WORKSPACE_BYTES  # the rest is for the libraries' small tables
_FEWEST_DOCUMENTS = 16  # heads are split until a call has room for this many


class Workspace(NamedTuple):
    """The bytes that a library's backward takes beyond its operands and results."""

    per_token: int
    per_document: int = 0


WorkspaceOf = Callable[[int, int, int, int], Workspace]
"""A function from (heads, query groups, key width, value width) to the workspace that a library needs."""

Piece = tuple[int, int, Backend]
"""The documents of one call: the first, the one after the last, and the kernel that runs them."""


def bounded(backend: Backend, workspace_of: WorkspaceOf) -> Backend:
    """Wraps a kernel so that its calls are split by documents and by heads.

    A forward takes almost no workspace, so it is split only to stay within `MOST_DOCUMENTS`.
    """

    def backward_pieces(q: Tensor, v: Tensor, spans: Spans) -> Iterator[Piece]:
        per_token, per_document = workspace_of(q.shape[1], v.shape[1], q.shape[2], v.shape[2])
        room = int(_BUDGET - per_token * spans.capacity) // max(1, per_document) - 1  # buffers end with a spare tile
        return _even_pieces(backend, spans, max(_FEWEST_DOCUMENTS, min(MOST_DOCUMENTS, room)))

    forward = by_documents(lambda _q, _v, spans: _even_pieces(backend, spans, MOST_DOCUMENTS)).forward
    return by_heads(backend._replace(forward=forward, backward=by_documents(backward_pieces).backward), workspace_of)


def _even_pieces(backend: Backend, spans: Spans, most: int) -> Iterator[Piece]:
    for first in range(0, spans.documents, most):
        yield first, min(first + most, spans.documents), backend


def by_documents(pieces_of: Callable[[Tensor, Tensor, Spans], Iterable[Piece]]) -> Backend:
    """Returns a kernel that runs each piece of `pieces_of(q, v, spans)` by itself, and joins the results."""

    def forward(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, spans: Spans) -> tuple[Tensor, Tensor]:
        pieces = list(pieces_of(q, v, spans))
        if len(pieces) == 1:
            _, _, backend = pieces[0]
            return backend.forward(q, k, v, sinks, spans)
        results = [
            backend.forward(q[rows], k[rows], v[rows], sinks, own) for backend, rows, own in _cut_each(spans, pieces)
        ]
        outs, lses = zip(*results, strict=True)
        return torch.cat(outs), torch.cat(lses, dim=1)

    def backward(
        grad: Tensor, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, out: Tensor, lse: Tensor, spans: Spans
    ) -> Sequence[Tensor]:
        pieces = list(pieces_of(q, v, spans))
        if len(pieces) == 1:
            _, _, backend = pieces[0]
            return backend.backward(grad, q, k, v, sinks, out, lse, spans)
        results = [
            backend.backward(grad[rows], q[rows], k[rows], v[rows], sinks, out[rows], lse[:, rows].contiguous(), own)
            for backend, rows, own in _cut_each(spans, pieces)
        ]
        dq, dk, dv, *grad_sinks = zip(*results, strict=True)
        return *map(torch.cat, (dq, dk, dv)), *(torch.stack(parts).sum(0) for parts in grad_sinks)

    return Backend(forward, backward)


def _cut_each(spans: Spans, pieces: Iterable[Piece]) -> Iterator[tuple[Backend, slice, Spans]]:
    return ((backend, *cut(spans, first, stop)) for first, stop, backend in pieces)


def cut(spans: Spans, first: int, stop: int) -> tuple[slice, Spans]:
    """Returns the tokens of the documents from `first` up to `stop`, and their spans as counted from there."""
    bounds = spans.bounds[first : stop + 1]
    starts = spans.starts[first : stop + 1] - bounds[0]
    return slice(bounds[0], bounds[-1]), spans._replace(starts=starts, bounds=[each - bounds[0] for each in bounds])


def by_heads(backend: Backend, workspace_of: WorkspaceOf) -> Backend:
    """Returns the kernel with a backward that takes a few heads at a time, where all of them would not fit."""

    def backward(
        grad: Tensor, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, out: Tensor, lse: Tensor, spans: Spans
    ) -> Sequence[Tensor]:
        heads, groups = q.shape[1], k.shape[1]
        step = _heads_per_call(workspace_of, heads, groups, q.shape[2], v.shape[2], spans.capacity)
        if step == heads:
            return backend.backward(grad, q, k, v, sinks, out, lse, spans)
        results = []
        heads_per_group = heads // groups
        for first in range(0, heads, step):
            own = slice(first, first + step)
            # These are the key and value heads that those query heads attend to.
            shared = slice(first // heads_per_group, (first + step - 1) // heads_per_group + 1)
            inputs = q[:, own], k[:, shared], v[:, shared], None if sinks is None else sinks[own]
            results.append(
                backend.backward(grad[:, own].contiguous(), *inputs, out[:, own].contiguous(), lse[own], spans)
            )
        dq_parts, dk_parts, dv_parts, *grad_sinks = zip(*results, strict=True)
        dq, dk, dv = (torch.cat(parts, dim=1) for parts in (dq_parts, dk_parts, dv_parts))
        if step < heads_per_group:  # several calls had the same keys and values
            dk, dv = (each.unflatten(1, (groups, -1)).sum(2) for each in (dk, dv))
        return dq, dk, dv, *map(torch.cat, grad_sinks)

    return backend._replace(backward=backward)


@functools.lru_cache(maxsize=64)
def _heads_per_call(
    workspace_of: WorkspaceOf, heads: int, groups: int, key_dim: int, value_dim: int, tokens: int
) -> int:
    """Returns the most heads whose workspace fits in one call.

    The count must give equal calls, each of whole query groups or of a part of one group.
    """
    heads_per_group = heads // groups
    for count in range(heads, 1, -1):
        if heads % count == 0 and (count % heads_per_group == 0 or heads_per_group % count == 0):
            per_token, per_document = workspace_of(count, max(1, count // heads_per_group), key_dim, value_dim)
            if per_token * tokens + per_document * (_FEWEST_DOCUMENTS + 1) <= _BUDGET:
                return count
    return 1
