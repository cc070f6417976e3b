"""Implements Striped Attention, a load-balanced ring attention, for context-parallel ranks that share the same heads.

With `count` ranks, stripe s is the tokens s, s + count, s + 2 * count and so on. Each rank holds one stripe of the
queries, keys and values. The forward goes like this:

1. A rank attends to its own stripe, while the keys and values of the next stripe are being sent to it.
2. It attends to each other stripe in turn, always with the next one in flight.
3. It merges the partial outputs by their log-sum-exp.

The backward sends the keys and values again, so none is saved, and sends their gradients back to their owner.

Each part is an ordinary causal attention over one stripe's documents, so any kernel can run it. And each rank meets
every stripe, so all ranks have the same work wherever the documents start.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_pp.distributed.collectives import Transfer, group_of, start_ring_shift
from megatron_pp.kernels.attention.backend import Backend, Spans

_HUGE_LSE = 1e30  # as a log-sum-exp, it makes every probability 0; infinity could give a NaN


class Stripes(NamedTuple):
    """A context-parallel group in which each `size` consecutive ranks share heads.

    All ranks of the group must call attention together.
    """

    handle: Tensor
    """The group's `Peers.handle`."""
    size: int


def other_stripes_seen(stripes: int, window: int | None) -> int:
    """Counts the other stripes that a query sees, which is all of them unless the sliding window is very short."""
    return min(stripes, window or stripes) - 1


class _Part(NamedTuple):
    """The causal attention between this rank's queries and one stripe's keys.

    In the sequence, the first of `queries` comes just after the first of `keys`, and so on.
    """

    queries: slice
    keys: slice
    spans: Spans
    is_outside: Tensor
    """A mask of the queries whose document starts after their aligned key.

    The kernel shows them the previous document, so their results must be discarded.
    """


class _Ring:
    """The ring of stripes in one call.

    A stripe's `distance` is the number of tokens that it lies behind this rank's.
    """

    def __init__(self, stripes: Stripes, tokens: int, spans: Spans) -> None:
        self._group = group_of(stripes.handle)
        self._count = stripes.size
        self._own = dist.get_rank(self._group) % self._count
        self._tokens = tokens
        self._spans = spans
        self._window = spans.window
        starts = spans.starts
        positions = torch.arange(self._own, tokens * self._count, self._count, device=starts.device, dtype=starts.dtype)
        self._document_positions = positions - starts[torch.searchsorted(starts, positions, right=True) - 1]

    def send(self, k: Tensor, v: Tensor, distance: int) -> Transfer:
        """Starts sending k and v to the rank whose stripe is `distance` ahead. `_split` separates what arrives."""
        both = torch.cat([k.flatten(), v.flatten()])
        return start_ring_shift(both, distance, self._group, torch.empty_like(both), self._count)

    def each_stripe(self, k: Tensor, v: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Yields each distance with its keys and values, this rank's first. The next ones are sent meanwhile."""
        last = other_stripes_seen(self._count, self._window)
        here = k, v
        for distance in range(last):
            transfer = self.send(k, v, distance + 1)
            yield distance, *here
            here = _split(transfer.wait(), k, v)
        yield last, *here

    def part(self, distance: int) -> _Part | None:
        """Returns how to attend to the stripe at this distance, or None if none of its keys precedes a query."""
        count = self._count
        stripe = (self._own - distance) % count
        lag = int(stripe > self._own)  # then our first query precedes all its keys, and its last key all our queries
        if not (length := self._tokens - lag):
            return None
        shift = count - 1 - stripe
        # A short document may have no token in this stripe. It is left out, on the host and on the device alike.
        bounds = list(dict.fromkeys(min((bound + shift) // count, length) for bound in self._spans.bounds))
        starts = ((self._spans.starts + shift) // count).clamp_(max=length)
        starts = starts.masked_fill(starts.diff(append=starts[-1:]) == 0, length).sort().values[: len(bounds)]
        window = (self._window - 1 - distance) // count + 1 if self._window else 0
        spans = Spans(starts, bounds, window, length)
        return _Part(slice(lag, None), slice(length), spans, self._document_positions[lag:] < distance)


def _split(both: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Splits a flat buffer into two tensors with the shapes of `k` and `v`."""
    return both[: k.numel()].view(k.shape), both[k.numel() :].view(v.shape)


def striped(backend: Backend, stripes: Stripes) -> Backend:
    """Returns a kernel that takes this rank's stripe of every tensor, and the spans of all the tokens.

    Any sinks are added to the attention over the rank's own stripe, since that part has all its queries.
    """

    def forward(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, spans: Spans) -> tuple[Tensor, Tensor]:
        ring = _Ring(stripes, len(q), spans)
        out = q.new_zeros((*q.shape[:2], v.shape[2]), dtype=torch.float32)
        lse = out.new_full((q.shape[1], len(q)), -torch.inf)  # finite after the first part, as a query sees itself
        for distance, keys, values in ring.each_stripe(k, v):
            if part := ring.part(distance):
                rows = part.queries
                inputs = q[rows], keys[part.keys], values[part.keys], None if distance else sinks
                part_out, part_lse = backend.forward(*inputs, part.spans)
                part_lse = part_lse.masked_fill(part.is_outside, -torch.inf)
                lse[:, rows] = torch.logaddexp(lse[:, rows], part_lse)
                out[rows].lerp_(part_out.float(), (part_lse - lse[:, rows]).exp().T[..., None])
        return out.to(q.dtype), lse

    def backward(
        grad: Tensor, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, out: Tensor, lse: Tensor, spans: Spans
    ) -> Sequence[Tensor]:
        ring = _Ring(stripes, len(q), spans)
        dq, dk, dv = (tensor.new_zeros(tensor.shape, dtype=torch.float32) for tensor in (q, k, v))

        def add(grad_keys: Tensor, grad_values: Tensor) -> None:
            dk.add_(grad_keys)
            dv.add_(grad_values)

        grad_sinks: list[Tensor] = []
        returning = None  # the gradients that another rank has made for our keys and values
        for distance, keys, values in ring.each_stripe(k, v):
            grad_keys, grad_values = torch.zeros_like(keys), torch.zeros_like(values)
            if part := ring.part(distance):
                rows = part.queries
                inputs = q[rows], keys[part.keys], values[part.keys], None if distance else sinks
                part_lse = lse[:, rows].masked_fill(part.is_outside, _HUGE_LSE).contiguous()
                grads = backend.backward(grad[rows], *inputs, out[rows], part_lse, part.spans)
                dq[rows] += grads[0]
                grad_keys[part.keys], grad_values[part.keys] = grads[1:3]
                grad_sinks += grads[3:]
            if returning:
                add(*_split(returning.finish(), k, v))
            if distance:
                returning = ring.send(grad_keys, grad_values, -distance)
            else:
                add(grad_keys, grad_values)
        if returning:
            add(*_split(returning.finish(), k, v))
        return dq.to(q.dtype), dk.to(q.dtype), dv.to(q.dtype), *grad_sinks

    return backend._replace(forward=forward, backward=backward)
