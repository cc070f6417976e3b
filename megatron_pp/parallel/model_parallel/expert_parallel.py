"""Expert parallelism: each rank keeps a shard of every layer's experts, and tokens are sent to them by all-to-all.

One all-to-all dispatches the tokens, and a second returns the outputs to be combined. A token is sent once to a rank,
however many of its experts are there, and one sum of their outputs comes back. The start of each all-to-all and the
wait for it are separate autograd nodes, so that shared experts can overlap with it in both passes.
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
from megatron_pp.model.shard import Shard, Shards, part_of, shrink_to_shard


def shard_experts(stage: Decoder, mesh: Mesh, shards: Shards) -> None:
    """Shards a stage's experts in place, and records the shards. The stage must still be on the meta device."""
    if mesh.ep == 1:
        return
    for module in stage.modules():
        if isinstance(module, GroupedLinear):
            own = part_of(len(module.weight), mesh.ep, mesh.experts.rank)
            for parameter in module.parameters(recurse=False):
                shrink_to_shard(parameter, Shard(tuple(parameter.shape), 0, (own,), "expert"), shards)
        elif isinstance(module, MoE):
            module.exchange = TokenDispatcher(mesh, module.cfg.num_experts // mesh.ep)


class TokenDispatcher:
    """The token dispatcher of one MoE layer."""

    def __init__(self, mesh: Mesh, experts_of_a_rank: int) -> None:
        self._size = mesh.ep
        self._rank = mesh.experts.rank
        self._group = mesh.experts.group
        self._local_experts = experts_of_a_rank

    def routes(self, experts: Tensor) -> Routes:
        """Returns the routes of tokens to ranks, given each token's experts. A token goes to each rank at most once."""
        ranks = experts // self._local_experts
        is_repeat = (ranks[:, :, None] == ranks[:, None, :]).tril(-1).any(-1)
        return Routes.of(ranks.masked_fill(is_repeat, self._size), self._size)

    def start(self, routed: Routed) -> Callable[[Experts], Tensor]:
        """Starts the dispatch. Returns a function that waits for it, runs this rank's experts, and combines."""
        sent, received, rows = self._counts(routed)
        routes = routed.routes.first(sum(sent))
        x = routed.x.flatten(0, 1)
        labels = routed.experts if routed.seeds is None else torch.cat([routed.experts, routed.seeds[:, None]], 1)
        dispatch = _AllToAll(sent, received, self._group)
        combine = _AllToAll(received, sent, self._group)
        payload = (regroup(each, routes.from_tokens) for each in (routed.gates, x))
        handle = _StartAllToAll.apply(dispatch, labels.int().index_select(0, routes.tokens), *payload)

        def finish(experts: Experts) -> Tensor:
            labels, gates, arrived = _FinishAllToAll.apply(dispatch, handle)
            chosen = labels[:, : gates.shape[1]].long()
            seeds = None if routed.seeds is None else labels[:, -1].long()
            here = torch.where(
                chosen // self._local_experts == self._rank, chosen % self._local_experts, self._local_experts
            )
            y = experts(arrived, Routes.of(here, self._local_experts).first(rows), gates, choice_seeds(seeds, chosen))
            (returned,) = _FinishAllToAll.apply(combine, _StartAllToAll.apply(combine, y.to(x.dtype)))
            return regroup(returned, routes.to_tokens)

        return finish

    def _counts(self, routed: Routed) -> tuple[list[int], list[int], int]:
        """Returns the tokens to send to each rank, those to receive from each, and the rows for this rank's experts."""
        ends = routed.routes.ends
        ranks = routed.experts.flatten() // self._local_experts
        rows = torch.zeros_like(ends).index_add_(0, ranks, ends.new_ones(()).expand(len(ranks)))
        mine = torch.stack([ends.diff(prepend=ends.new_zeros(1)), rows], dim=1)  # [to rank, 2]
        theirs = torch.empty_like(mine)
        dist.all_to_all_single(theirs, mine, group=self._group)
        # This is the only synchronisation with the device. Collectives take their sizes on the host.
        sent, _, received, arriving_rows = torch.cat([mine, theirs], dim=1).T.tolist()
        return sent, received, sum(arriving_rows)


class _AllToAll:
    """The all-to-all of several tensors, and later of their gradients. Integer tensors come first, the largest last."""

    def __init__(self, sent: list[int], received: list[int], group: Any) -> None:
        self._counts = sent, received
        self._group = group
        self._transfers: list[Transfer] = []

    def start(self, tensors: Sequence[Tensor], is_backward: bool) -> None:
        sent, received = self._counts[::-1] if is_backward else self._counts
        self._transfers = [start_all_to_all(tensor, sent, received, self._group) for tensor in tensors]

    def finish(self) -> tuple[Tensor, ...]:
        *small, largest = self._transfers
        self._transfers = []
        last = largest.wait()
        # The small ones started earlier and have ended, so there is nothing left to overlap with other work.
        return *(transfer.finish() for transfer in small), last


class _StartAllToAll(torch.autograd.Function):
    """Starts an all-to-all, and returns an empty tensor that ties it to `_FinishAllToAll` in the autograd graph.

    In the backward the two swap roles, so whatever runs between them overlaps with communication in both passes.
    """

    @staticmethod
    def forward(ctx: Any, all_to_all: _AllToAll, *tensors: Tensor) -> Tensor:
        ctx.all_to_all = all_to_all
        ctx.without_gradient = sum(not tensor.is_floating_point() for tensor in tensors)
        all_to_all.start(tensors, is_backward=False)
        return tensors[-1].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *[None] * ctx.without_gradient, *ctx.all_to_all.finish()


class _FinishAllToAll(torch.autograd.Function):
    """Waits for an all-to-all and returns what arrived. Its backward starts the all-to-all of the gradients."""

    @staticmethod
    def forward(ctx: Any, all_to_all: _AllToAll, handle: Tensor) -> tuple[Tensor, ...]:
        arrived = all_to_all.finish()
        ctx.all_to_all = all_to_all
        ctx.without_gradient = sum(not tensor.is_floating_point() for tensor in arrived)
        return arrived

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor]:
        ctx.all_to_all.start(grads[ctx.without_gradient :], is_backward=True)
        return None, grads[-1].new_empty(0)
