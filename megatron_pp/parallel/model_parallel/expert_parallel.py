"""Expert parallelism: each rank keeps a run of every layer's experts, and tokens travel to them by all-to-all.

A token goes once to a rank, however many of its experts live there, and one sum of their outputs comes back.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_pp.distributed.collectives import Transfer, start_all_to_all
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.kernels.moe.routes import Routes, regroup
from megatron_pp.model.decoder import Decoder
from megatron_pp.model.modules.layers import GroupedLinear
from megatron_pp.model.moe.experts import Experts
from megatron_pp.model.moe.layer import MoE, Routed, choice_seeds
from megatron_pp.model.shard import Shard, Shards, cut, part_of


def shard_experts(stage: Decoder, mesh: Mesh, shards: Shards) -> None:
    """The stage must still be on the meta device."""
    if mesh.ep == 1:
        return
    for module in stage.modules():
        if isinstance(module, GroupedLinear):
            own = part_of(len(module.weight), mesh.ep, mesh.experts.rank)
            for parameter in module.parameters(recurse=False):
                cut(parameter, Shard(tuple(parameter.shape), 0, (own,), "expert"), shards)
        elif isinstance(module, MoE):
            module.exchange = _Exchange(mesh, module.cfg.num_experts // mesh.ep)


class _Exchange:
    def __init__(self, mesh: Mesh, experts_of_a_rank: int) -> None:
        self._size, self._rank, self._group = mesh.ep, mesh.experts.rank, mesh.experts.group
        self._held = experts_of_a_rank

    def routes(self, experts: Tensor) -> Routes:
        ranks = experts // self._held
        is_repeat = (ranks[:, :, None] == ranks[:, None, :]).tril(-1).any(-1)
        return Routes.of(ranks.masked_fill(is_repeat, self._size), self._size)

    def start(self, routed: Routed) -> Callable[[Experts], Tensor]:
        sent, received, rows = self._counts(routed)
        routes, x = routed.routes.first(sum(sent)), routed.x.flatten(0, 1)
        labels = routed.experts if routed.seeds is None else torch.cat([routed.experts, routed.seeds[:, None]], 1)
        out, back = _Journey(sent, received, self._group), _Journey(received, sent, self._group)
        travellers = (regroup(each, routes.from_tokens) for each in (routed.gates, x))
        ticket = _Depart.apply(out, labels.int().index_select(0, routes.tokens), *travellers)

        def finish(experts: Experts) -> Tensor:
            labels, gates, arrived = _Arrive.apply(out, ticket)
            chosen, seeds = labels[:, : gates.shape[1]].long(), None if routed.seeds is None else labels[:, -1].long()
            here = torch.where(chosen // self._held == self._rank, chosen % self._held, self._held)
            y = experts(arrived, Routes.of(here, self._held).first(rows), gates, choice_seeds(seeds, chosen))
            (returned,) = _Arrive.apply(back, _Depart.apply(back, y.to(x.dtype)))
            return regroup(returned, routes.to_tokens)

        return finish

    def _counts(self, routed: Routed) -> tuple[list[int], list[int], int]:
        """The tokens for each rank and from each, and the rows that those make for this rank's experts."""
        ends, ranks = routed.routes.ends, routed.experts.flatten() // self._held
        rows = torch.zeros_like(ends).index_add_(0, ranks, ends.new_ones(()).expand(len(ranks)))
        mine = torch.stack([ends.diff(prepend=ends.new_zeros(1)), rows], dim=1)  # [to rank, 2]
        theirs = torch.empty_like(mine)
        dist.all_to_all_single(theirs, mine, group=self._group)
        # The one wait for the device: collectives take their sizes on the host.
        sent, _, received, arriving_rows = torch.cat([mine, theirs], dim=1).T.tolist()
        return sent, received, sum(arriving_rows)


class _Journey:
    """Tensors that travel together, integers first and the largest last; and later their gradients."""

    def __init__(self, sent: list[int], received: list[int], group: Any) -> None:
        self._counts, self._group = (sent, received), group
        self._transfers: list[Transfer] = []

    def start(self, tensors: Sequence[Tensor], is_backward: bool) -> None:
        sent, received = self._counts[::-1] if is_backward else self._counts
        self._transfers = [start_all_to_all(tensor, sent, received, self._group) for tensor in tensors]

    def finish(self) -> tuple[Tensor, ...]:
        (*small, largest), self._transfers = self._transfers, []
        last = largest.wait()
        return *(transfer.finish() for transfer in small), last  # these came first, so there is nothing left to hide


class _Depart(torch.autograd.Function):
    """Starts a journey, and returns a ticket for `_Arrive`. Whatever runs between the two does so in both passes."""

    @staticmethod
    def forward(ctx: Any, journey: _Journey, *tensors: Tensor) -> Tensor:
        ctx.journey, ctx.without_gradient = journey, sum(not tensor.is_floating_point() for tensor in tensors)
        journey.start(tensors, is_backward=False)
        return tensors[-1].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *[None] * ctx.without_gradient, *ctx.journey.finish()


class _Arrive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, journey: _Journey, ticket: Tensor) -> tuple[Tensor, ...]:
        arrived = journey.finish()
        ctx.journey, ctx.without_gradient = journey, sum(not tensor.is_floating_point() for tensor in arrived)
        return arrived

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor]:
        ctx.journey.start(grads[ctx.without_gradient :], is_backward=True)
        return None, grads[-1].new_empty(0)
