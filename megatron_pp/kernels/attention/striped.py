"""Attention over heads whose tokens are dealt out to several ranks, like cards.

With `count` ranks, stripe s is the tokens s, s + count, s + 2 * count and so on. A rank holds one stripe of queries,
keys and values. The other stripes' keys and values visit it one at a time, and the parts are merged by their
log-sum-exp. They visit again in the backward, so none is kept. The idea is that of Striped Attention.

Each part is an ordinary causal attention over the visiting stripe's documents, so any kernel can run it. And each rank
meets every stripe, so all have the same work however the documents fall.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_pp.distributed.collectives import Transfer, group_of, start_shift
from megatron_pp.kernels.attention.backend import Backend, Spans

_NO_CHANCE = 1e30  # as a log-sum-exp, it makes every chance 0. Infinity could give a kernel a NaN.


class Stripes(NamedTuple):
    """Each `size` neighbours in a group share heads. All ranks of the group must attend together."""

    handle: Tensor
    """The group's `Peers.handle`."""
    size: int


def visits(stripes: int, window: int | None) -> int:
    """Counts the other stripes that a query sees. Under a very short window, not all."""
    return min(stripes, window or stripes) - 1


class _Part(NamedTuple):
    """How a rank's queries meet one stripe. The first of `queries` stands just after the first of `keys`, and so on."""

    queries: slice
    keys: slice
    spans: Spans
    is_outside: Tensor
    """Marks the queries whose document has begun since their key. The kernel shows them the document before."""


class _Ring:
    """One call's stripes, as this rank sees them. A stripe's `distance` is how many tokens it lies behind our own."""

    def __init__(self, stripes: Stripes, tokens: int, spans: Spans) -> None:
        self._group, self._count = group_of(stripes.handle), stripes.size
        self._own = dist.get_rank(self._group) % self._count
        self._tokens, self._spans, self._window, starts = tokens, spans, spans.window, spans.starts
        positions = torch.arange(self._own, tokens * self._count, self._count, device=starts.device, dtype=starts.dtype)
        self._depths = positions - starts[torch.searchsorted(starts, positions, right=True) - 1]  # in their documents

    def send(self, k: Tensor, v: Tensor, distance: int) -> Transfer:
        """To the rank whose stripe is `distance` ahead. `_split` parts what arrives."""
        both = torch.cat([k.flatten(), v.flatten()])
        return start_shift(both, distance, self._group, torch.empty_like(both), self._count)

    def visitors(self, k: Tensor, v: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Yields each distance with its keys and values, our own first. The next travel while the caller works."""
        last, here = visits(self._count, self._window), (k, v)
        for distance in range(last):
            transfer = self.send(k, v, distance + 1)
            yield distance, *here
            here = _split(transfer.wait(), k, v)
        yield last, *here

    def part(self, distance: int) -> _Part | None:
        """None if no key of that stripe comes before a query of ours."""
        count, stripe = self._count, (self._own - distance) % self._count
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
        return _Part(slice(lag, None), slice(length), spans, self._depths[lag:] < distance)


def _split(both: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Into tensors of the shapes of `k` and `v`."""
    return both[: k.numel()].view(k.shape), both[k.numel() :].view(v.shape)


def striped(backend: Backend, stripes: Stripes) -> Backend:
    """Returns a kernel that takes this rank's stripe of every tensor, and the spans of all the tokens.

    Any sinks join the part of the rank's own stripe, which has all its queries.
    """

    def forward(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, spans: Spans) -> tuple[Tensor, Tensor]:
        ring = _Ring(stripes, len(q), spans)
        out = q.new_zeros((*q.shape[:2], v.shape[2]), dtype=torch.float32)
        lse = out.new_full((q.shape[1], len(q)), -torch.inf)  # finite after the first part, as a query sees itself
        for distance, keys, values in ring.visitors(k, v):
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

        def add(of_keys: Tensor, of_values: Tensor) -> None:
            dk.add_(of_keys)
            dv.add_(of_values)

        of_sinks: list[Tensor] = []
        returning = None  # the gradients that another rank has made for our keys and values
        for distance, keys, values in ring.visitors(k, v):
            of_keys, of_values = torch.zeros_like(keys), torch.zeros_like(values)
            if part := ring.part(distance):
                rows = part.queries
                inputs = q[rows], keys[part.keys], values[part.keys], None if distance else sinks
                part_lse = lse[:, rows].masked_fill(part.is_outside, _NO_CHANCE).contiguous()
                grads = backend.backward(grad[rows], *inputs, out[rows], part_lse, part.spans)
                dq[rows] += grads[0]
                of_keys[part.keys], of_values[part.keys] = grads[1:3]
                of_sinks += grads[3:]
            if returning:
                add(*_split(returning.finish(), k, v))
            if distance:
                returning = ring.send(of_keys, of_values, -distance)
            else:
                add(of_keys, of_values)
        if returning:
            add(*_split(returning.finish(), k, v))
        return dq.to(q.dtype), dk.to(q.dtype), dv.to(q.dtype), *of_sinks

    return backend._replace(forward=forward, backward=backward)
