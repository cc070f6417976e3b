"""Expert parallelism: each rank keeps a run of every layer's experts, and rows travel to them by all-to-all."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_pp.distributed.mesh import Mesh
from megatron_pp.kernels.grouped import permute, sort_by
from megatron_pp.model.decoder import Decoder
from megatron_pp.model.layers import GroupedLinear
from megatron_pp.model.moe import Experts, MoE
from megatron_pp.model.shard import Shard, Shards, cut, part_of


def shard_experts(stage: Decoder, mesh: Mesh, shards: Shards) -> None:
    """The stage must still be on the meta device."""
    if mesh.ep == 1:
        return
    for module in stage.modules():
        if isinstance(module, GroupedLinear):
            own = part_of(len(module.weight), mesh.ep, mesh.experts.rank)
            cut(module.weight, Shard(tuple(module.weight.shape), 0, (own,), "expert"), shards)
        elif isinstance(module, MoE):
            module.exchange = _Exchange(mesh)


class _Exchange:
    def __init__(self, mesh: Mesh) -> None:
        self._size, self._group = mesh.ep, mesh.experts.group

    def __call__(self, experts: Experts, rows: Tensor, counts: Tensor, seeds: Tensor | None) -> Tensor:
        sent = counts.view(self._size, -1)  # [to rank, its expert]
        received = torch.empty_like(sent)  # [from rank, local expert]
        dist.all_to_all_single(received, sent, group=self._group)
        # The one wait for the device: collectives take their sizes on the host.
        sent_rows, received_rows = torch.stack([sent.sum(1), received.sum(1)]).tolist()

        # Rows arrive by rank, then expert; the experts want them by expert.
        expert_of_run = torch.arange(received.shape[1], device=rows.device).repeat(self._size)
        order, inverse = sort_by(expert_of_run.repeat_interleave(received.flatten(), output_size=sum(received_rows)))
        arrived = permute(_AllToAll.apply(rows, sent_rows, received_rows, self._group), order, inverse)
        if seeds is not None:
            seeds = _all_to_all(seeds, sent_rows, received_rows, self._group)[order]
        y = experts(arrived, received.sum(0), seeds)
        return _AllToAll.apply(permute(y, inverse, order), received_rows, sent_rows, self._group)


def _all_to_all(rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
    arrived = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=group)
    return arrived


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.way_back = received, sent, group
        return _all_to_all(rows, sent, received, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _all_to_all(grad, *ctx.way_back), None, None, None
