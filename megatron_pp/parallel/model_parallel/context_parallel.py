"""Context parallelism, and what else follows from giving each rank one run of every sequence.

Modules that mix tokens are replaced by forms that trade with the other ranks.
"""

import math
from typing import Any

import torch
from torch import Tensor

from megatron_pp.distributed.collectives import Peers, stack_over, swap_parts
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.kernels.attention.all_to_all import to_runs, to_stripes
from megatron_pp.kernels.attention.striped import Stripes
from megatron_pp.kernels.delta_rule.gated_delta_rule import filters_by_head
from megatron_pp.model.decoder import Decoder
from megatron_pp.model.micro_batch import DeviceBatch
from megatron_pp.model.mixers.attention_core import AttentionCore, head_parts
from megatron_pp.model.mixers.delta_core import DeltaCore, DeltaWeights, context_parts
from megatron_pp.model.modules.layers import Dropout
from megatron_pp.model.modules.pack import Pack
from megatron_pp.model.moe.layer import MoE
from megatron_pp.model.moe.router import SequenceSum
from megatron_pp.model.shard import part_of

# Context parallelism for attention.
#
# Ranks trade their run of all heads for whole sequences of some heads (DeepSpeed-Ulysses). Where the heads do not divide
# among all the ranks, several get the same heads, and each a stripe of their tokens; see `kernels/attention/striped.py`.
# Either way, each has the same work however the documents fall.


class SplitAttentionCore(AttentionCore):
    def __init__(self, whole: AttentionCore, peers: Peers) -> None:
        super().__init__(whole.heads, whole.window, whole.has_sinks)
        self.peers = peers

    def forward(self, q: Tensor, k: Tensor, v: Tensor, pack: Pack, sinks: Tensor | None = None) -> Tensor:
        peers, parts = self.peers, head_parts(q.shape[2], self.peers.size)
        if (copies := parts // math.gcd(k.shape[2], parts)) > 1:  # several parts need one query group
            k, v = k.repeat_interleave(copies, 2), v.repeat_interleave(copies, 2)
        runs = [tensor.flatten(2).unflatten(2, (parts, -1)) for tensor in (q, k, v)]  # [batch, run, part, features]
        own = to_stripes(torch.cat(runs, dim=3).movedim(2, 0), peers).split([run.shape[3] for run in runs], dim=2)
        # [batch, seq / stripes, own heads, width]
        q, k, v = (part.unflatten(2, (-1, like.shape[3])) for part, like in zip(own, (q, k, v), strict=True))
        # A sink's gradient is summed over context ranks, like that of any weight.
        sinks = None if sinks is None else sinks.chunk(parts)[peers.rank * parts // peers.size]
        if parts == peers.size:
            out = super().forward(q, k, v, pack, sinks)
        else:
            out = self.kernel(q, k, v, pack.documents, self.window, sinks, Stripes(peers.handle, peers.size // parts))
        return to_runs(out.flatten(2), peers, parts).movedim(0, 2).flatten(2).unflatten(2, (-1, v.shape[3]))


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


# Context parallelism for the gated delta rule.
#
# As around attention, ranks trade their run of all heads for whole sequences of some heads. So each has the same work
# however the documents fall, and neither the convolution nor the state meets a cut. The columns of a state do not depend
# on each other, so ranks that outnumber the heads divide those, each with a copy of the head's queries and keys.


class SplitDeltaCore(DeltaCore):
    keeps_its_inputs = False

    def __init__(self, whole: DeltaCore, peers: Peers) -> None:
        super().__init__(whole.sizes)
        self.peers = peers

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, b: Tensor, a: Tensor, weights: DeltaWeights, pack: Pack
    ) -> Tensor:
        head_parts, column_parts = context_parts(v.shape[2], self.peers.size)

        def copied(x: Tensor) -> Tensor:
            """[..., heads, width] -> [..., rank, its heads, width]"""
            if (copies := head_parts // math.gcd(x.shape[-2], head_parts)) > 1:  # ranks share a key head
                x = x.repeat_interleave(copies, -2)
            x = x.unflatten(-2, (head_parts, 1, -1))
            return x.expand(*x.shape[:-3], column_parts, -1, -1).flatten(-4, -3)

        def divided(x: Tensor) -> Tensor:
            """[..., heads, width] -> [..., rank, its heads, its columns]"""
            return x.unflatten(-2, (head_parts, -1)).unflatten(-1, (column_parts, -1)).transpose(-3, -2).flatten(-4, -3)

        # Each rank reads its part of the weights. Their gradients are summed over context ranks like any other's.
        rank, (of_q, of_k, of_v) = self.peers.rank, filters_by_head(weights.filters, (q, k, v))
        filters = [share(own.movedim(-1, 0)) for share, own in ((copied, of_q), (copied, of_k), (divided, of_v))]
        own_weights = DeltaWeights(
            torch.cat([each[:, rank].flatten(1) for each in filters], dim=1).T,
            *(copied(each[:, None])[rank, :, 0] for each in (weights.log_rate, weights.step_bias)),
        )
        q, k, v, gates = self._whole_sequences([copied(q), copied(k), divided(v), copied(torch.stack([b, a], dim=-1))])
        output = super().forward(q, k, v, gates[..., 0], gates[..., 1], own_weights, pack)
        runs = swap_parts(output.unflatten(1, (self.peers.size, -1)).transpose(0, 1), self.peers)
        # [head part, column part, batch, run, heads, columns] -> [batch, run, all heads, value_dim]
        return runs.unflatten(0, (head_parts, -1)).permute(2, 3, 0, 4, 1, 5).flatten(4, 5).flatten(2, 3)

    def _whole_sequences(self, parts: list[Tensor]) -> list[Tensor]:
        """Each [batch, run, rank, heads, width] -> [batch, seq, heads, width], in one transfer."""
        sent = torch.cat([part.flatten(3) for part in parts], dim=3).movedim(2, 0)
        whole = swap_parts(sent, self.peers).transpose(0, 1).flatten(1, 2)
        pieces = whole.split([part.shape[3] * part.shape[4] for part in parts], dim=2)
        return [piece.unflatten(2, part.shape[3:]) for piece, part in zip(pieces, parts, strict=True)]
