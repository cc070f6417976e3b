"""Context parallelism: each rank has one contiguous shard of every sequence.

Most modules treat each token alone and need no change. `shard_sequence` replaces those that mix tokens by forms that
use an all-to-all, as in DeepSpeed-Ulysses: a rank gives up its shard of the sequence for all heads, and gets whole
sequences for some heads. So each rank has the same work, wherever the documents begin and end.

- In attention, if the heads do not divide among all ranks, several ranks get the same heads, and each takes a stripe of
  their tokens; see `kernels/attention/striped.py`.
- In the gated delta rule, neither the convolution nor the recurrent state crosses a shard's boundary. The columns of a
  state do not depend on each other, so ranks that outnumber the heads divide those columns, each with a copy of the
  head's queries and keys.

This module also shards a batch along the sequence, and all-gathers outputs for a user's function.
"""

import math
from typing import Any

import torch
from torch import Tensor

from megatron_pp.distributed.collectives import Peers, all_gather_stacked
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.kernels.attention.all_to_all import to_shards, to_stripes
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
from megatron_pp.parallel.model_parallel.tensor_parallel import SumOverRanks


def shard_sequence(stage: Decoder, mesh: Mesh) -> None:
    """Adapts a stage's modules, in place, to a sequence that context or sequence parallelism has sharded."""
    for name, module in list(stage.named_modules()):
        if isinstance(module, Dropout) and module.has_split_features:
            module.seq_part = mesh.context.rank
            module.width_part = mesh.tensor.rank
        elif isinstance(module, Dropout | MoE):
            module.seq_part = mesh.sequence.rank
        elif isinstance(module, SequenceSum) and mesh.sequence.size > 1:
            stage.set_submodule(name, SumOverRanks(mesh.sequence))
        elif isinstance(module, AttentionCore) and mesh.cp > 1:
            stage.set_submodule(name, SplitAttentionCore(module, mesh.context))
        elif isinstance(module, DeltaCore) and mesh.cp > 1:
            stage.set_submodule(name, SplitDeltaCore(module, mesh.context))


class SplitAttentionCore(AttentionCore):
    """Attention under context parallelism, with an all-to-all before the kernel and one after it."""

    def __init__(self, whole: AttentionCore, peers: Peers) -> None:
        super().__init__(whole.heads, whole.window, whole.has_sinks)
        self.peers = peers

    def forward(self, q: Tensor, k: Tensor, v: Tensor, pack: Pack, sinks: Tensor | None = None) -> Tensor:
        peers = self.peers
        parts = head_parts(q.shape[2], self.peers.size)
        if (copies := parts // math.gcd(k.shape[2], parts)) > 1:  # several parts need one query group
            k, v = k.repeat_interleave(copies, 2), v.repeat_interleave(copies, 2)
        # [batch, seq / cp, part, features]
        shards = [tensor.flatten(2).unflatten(2, (parts, -1)) for tensor in (q, k, v)]
        widths = [shard.shape[3] for shard in shards]
        own = to_stripes(torch.cat(shards, dim=3).movedim(2, 0), peers).split(widths, dim=2)
        # [batch, seq / stripes, own heads, width]
        q, k, v = (part.unflatten(2, (-1, like.shape[3])) for part, like in zip(own, (q, k, v), strict=True))
        # A sink's gradient is summed over context-parallel ranks, like that of any weight.
        sinks = None if sinks is None else sinks.chunk(parts)[peers.rank * parts // peers.size]
        if parts == peers.size:
            out = super().forward(q, k, v, pack, sinks)
        else:
            out = self.kernel(q, k, v, pack.documents, self.window, sinks, Stripes(peers.handle, peers.size // parts))
        return to_shards(out.flatten(2), peers, parts).movedim(0, 2).flatten(2).unflatten(2, (-1, v.shape[3]))


class SplitDeltaCore(DeltaCore):
    """The gated delta rule under context parallelism, with an all-to-all before the kernel and one after it."""

    keeps_its_inputs = False

    def __init__(self, whole: DeltaCore, peers: Peers) -> None:
        super().__init__(whole.sizes)
        self.peers = peers

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, b: Tensor, a: Tensor, weights: DeltaWeights, pack: Pack
    ) -> Tensor:
        head_parts, column_parts = context_parts(v.shape[2], self.peers.size)

        def copied(x: Tensor) -> Tensor:
            """Turns [..., heads, width] into [..., rank, its heads, width], with copies where ranks share a head."""
            if (copies := head_parts // math.gcd(x.shape[-2], head_parts)) > 1:  # ranks share a key head
                x = x.repeat_interleave(copies, -2)
            x = x.unflatten(-2, (head_parts, 1, -1))
            return x.expand(*x.shape[:-3], column_parts, -1, -1).flatten(-4, -3)

        def divided(x: Tensor) -> Tensor:
            """Turns [..., heads, width] into [..., rank, its heads, its columns]."""
            return x.unflatten(-2, (head_parts, -1)).unflatten(-1, (column_parts, -1)).transpose(-3, -2).flatten(-4, -3)

        # Each rank reads its part of the weights. Their gradients are summed over context-parallel ranks, like those of
        # any weight.
        rank = self.peers.rank
        of_q, of_k, of_v = filters_by_head(weights.filters, (q, k, v))
        filters = [copied(of_q.movedim(-1, 0)), copied(of_k.movedim(-1, 0)), divided(of_v.movedim(-1, 0))]
        own_weights = DeltaWeights(
            torch.cat([each[:, rank].flatten(1) for each in filters], dim=1).T,
            *(copied(each[:, None])[rank, :, 0] for each in (weights.log_rate, weights.step_bias)),
        )
        q, k, v, gates = self._whole_sequences([copied(q), copied(k), divided(v), copied(torch.stack([b, a], dim=-1))])
        output = super().forward(q, k, v, gates[..., 0], gates[..., 1], own_weights, pack)
        shards = to_shards(output, self.peers, self.peers.size)
        # [head part, column part, batch, seq / cp, heads, columns] -> [batch, seq / cp, all heads, value_dim]
        return shards.unflatten(0, (head_parts, -1)).permute(2, 3, 0, 4, 1, 5).flatten(4, 5).flatten(2, 3)

    def _whole_sequences(self, parts: list[Tensor]) -> list[Tensor]:
        """Turns each [batch, seq / cp, rank, heads, width] into [batch, seq, heads, width], in one all-to-all."""
        sent = torch.cat([part.flatten(3) for part in parts], dim=3).movedim(2, 0)
        whole = to_stripes(sent, self.peers)
        pieces = whole.split([part.shape[3] * part.shape[4] for part in parts], dim=2)
        return [piece.unflatten(2, part.shape[3:]) for piece, part in zip(pieces, parts, strict=True)]


def shard_batch(batch: DeviceBatch, mesh: Mesh) -> DeviceBatch:
    """Returns this rank's shard of a micro-batch.

    Tensor-parallel ranks get the same tokens, since their projections see all of them. Only `is_real`, which goes with
    the hidden states, is sharded among them too.
    """
    if mesh.sequence.size == 1:
        return batch

    def shard(tensor: Tensor, peers: Peers) -> Tensor:
        return tensor.chunk(peers.size, dim=1)[peers.rank].clone(memory_format=torch.contiguous_format)

    ids, targets, pack = batch
    positions = shard(pack.positions, mesh.context)
    document_ids = shard(pack.document_ids, mesh.context)
    pack = pack._replace(positions=positions, document_ids=document_ids, is_real=shard(pack.is_real, mesh.sequence))
    return DeviceBatch(shard(ids, mesh.context), shard(targets, mesh.context), pack)


def whole_logits(logits: Tensor, vocab_size: int, mesh: Mesh) -> Tensor:
    """All-gathers logits over the vocabulary and the sequence, for a user's function that all these ranks run alike."""
    if mesh.tp > 1:
        logits = _AllGatherOutputs.apply(logits, 2, vocab_size, mesh.tensor)
    return whole_sequence(logits, mesh.context)


def whole_sequence(shard: Tensor, peers: Peers) -> Tensor:
    """All-gathers [batch, seq / peers, ...] into [batch, seq, ...], for a user's function that all peers run alike."""
    return _AllGatherOutputs.apply(shard, 1, shard.shape[1] * peers.size, peers) if peers.size > 1 else shard


class _AllGatherOutputs(torch.autograd.Function):
    """All-gathers shards, which may be of unequal size, along one dimension.

    All ranks compute the same from the result, so each already has its shard's whole gradient, and the backward needs
    no collective.
    """

    @staticmethod
    def forward(ctx: Any, part: Tensor, dim: int, size: int, peers: Peers) -> Tensor:
        ranges = [part_of(size, peers.size, rank) for rank in range(peers.size)]
        ctx.own = dim, ranges[peers.rank].start, len(ranges[peers.rank])
        spare = max(map(len, ranges)) - part.shape[dim]
        stacked = all_gather_stacked(torch.nn.functional.pad(part, (0, 0) * (part.ndim - 1 - dim) + (0, spare)), peers)
        return torch.cat([padded.narrow(dim, 0, len(own)) for padded, own in zip(stacked, ranges, strict=True)], dim)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return grad.narrow(*ctx.own).contiguous(), None, None, None
