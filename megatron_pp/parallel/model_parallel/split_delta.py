"""Context parallelism for the gated delta rule.

As around attention, ranks trade their run of all heads for whole sequences of some heads. So each has the same work
however the documents fall, and neither the convolution nor the state meets a cut. The columns of a state do not depend
on each other, so ranks that outnumber the heads divide those, each with a copy of the head's queries and keys.
"""

import math

import torch
from torch import Tensor

from megatron_pp.distributed.collectives import Peers, swap_parts
from megatron_pp.kernels.delta_rule.gated_delta_rule import filters_by_head
from megatron_pp.model.mixers.delta_core import DeltaCore, DeltaWeights, context_parts
from megatron_pp.model.modules.pack import Pack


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
