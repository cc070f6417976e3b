"""Context parallelism, and what else follows from giving each rank one run of every sequence.

Modules that mix tokens are replaced by forms that trade with the other ranks.
"""

from typing import Any

import torch
from torch import Tensor

from megatron_pp.distributed.collectives import Peers, stack_over
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.model.decoder import Decoder
from megatron_pp.model.micro_batch import DeviceBatch
from megatron_pp.model.mixers.attention_core import AttentionCore
from megatron_pp.model.mixers.delta_core import DeltaCore
from megatron_pp.model.modules.layers import Dropout
from megatron_pp.model.moe.layer import MoE
from megatron_pp.model.moe.router import SequenceSum
from megatron_pp.model.shard import part_of
from megatron_pp.parallel.model_parallel.split_attention import SplitAttentionCore
from megatron_pp.parallel.model_parallel.split_delta import SplitDeltaCore


class SplitSequenceSum(SequenceSum):
    def __init__(self, peers: Peers) -> None:
        super().__init__()
        self.peers = peers

    def forward(self, partial: Tensor) -> Tensor:
        return stack_over(partial, self.peers).sum(0)


def shard_sequence(stage: Decoder, mesh: Mesh) -> None:
    for name, module in list(stage.named_modules()):
        if isinstance(module, Dropout) and module.has_split_features:
            module.seq_part, module.width_part = mesh.context.rank, mesh.tensor.rank
        elif isinstance(module, Dropout | MoE):
            module.seq_part = mesh.sequence.rank
        elif isinstance(module, SequenceSum) and mesh.sequence.size > 1:
            stage.set_submodule(name, SplitSequenceSum(mesh.sequence))
        elif isinstance(module, AttentionCore) and mesh.cp > 1:
            stage.set_submodule(name, SplitAttentionCore(module, mesh.context))
        elif isinstance(module, DeltaCore) and mesh.cp > 1:
            stage.set_submodule(name, SplitDeltaCore(module, mesh.context))


def own_run(batch: DeviceBatch, mesh: Mesh) -> DeviceBatch:
    """Tensor ranks share what projections see, and split what the residual stream does."""
    if mesh.sequence.size == 1:
        return batch

    def run(tensor: Tensor, peers: Peers) -> Tensor:
        return tensor.chunk(peers.size, dim=1)[peers.rank].clone(memory_format=torch.contiguous_format)

    ids, targets, pack = batch
    positions, document_ids = run(pack.positions, mesh.context), run(pack.document_ids, mesh.context)
    pack = pack._replace(positions=positions, document_ids=document_ids, is_real=run(pack.is_real, mesh.sequence))
    return DeviceBatch(run(ids, mesh.context), run(targets, mesh.context), pack)


def whole_logits(logits: Tensor, vocab_size: int, mesh: Mesh) -> Tensor:
    """For a caller's function, which every tensor and context rank then runs alike."""
    if mesh.tp > 1:
        logits = _Join.apply(logits, 2, vocab_size, mesh.tensor)
    return whole_sequence(logits, mesh.context)


def whole_sequence(run: Tensor, peers: Peers) -> Tensor:
    """[batch, seq / peers, ...] -> [batch, seq, ...], for a caller's function that all the peers run alike."""
    return _Join.apply(run, 1, run.shape[1] * peers.size, peers) if peers.size > 1 else run


class _Join(torch.autograd.Function):
    """All ranks compute the same from the result, so each already has its part's whole gradient."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, dim: int, size: int, peers: Peers) -> Tensor:
        runs = [part_of(size, peers.size, rank) for rank in range(peers.size)]
        ctx.own = dim, runs[peers.rank].start, len(runs[peers.rank])
        spare = max(map(len, runs)) - part.shape[dim]
        stacked = stack_over(torch.nn.functional.pad(part, (0, 0) * (part.ndim - 1 - dim) + (0, spare)), peers)
        return torch.cat([each.narrow(dim, 0, len(run)) for each, run in zip(stacked, runs, strict=True)], dim)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return grad.narrow(*ctx.own).contiguous(), None, None, None
