"""Context parallelism for attention.

Ranks trade their run of all heads for whole sequences of some heads (DeepSpeed-Ulysses). Where the heads do not divide
among all the ranks, several get the same heads, and each a stripe of their tokens; see `kernels/attention/striped.py`.
Either way, each has the same work however the documents fall.
"""

import math

import torch
from torch import Tensor

from megatron_pp.distributed.collectives import Peers
from megatron_pp.kernels.attention.all_to_all import to_runs, to_stripes
from megatron_pp.kernels.attention.striped import Stripes
from megatron_pp.model.mixers.attention_core import AttentionCore, head_parts
from megatron_pp.model.modules.pack import Pack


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
