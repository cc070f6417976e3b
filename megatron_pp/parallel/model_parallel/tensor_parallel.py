"""Tensor parallelism with sequence parallelism, as in Megatron-LM.

Between projections, each rank has a shard of the sequence. A column-parallel linear all-gathers the sequence and
computes its shard of the output features. A row-parallel linear takes that shard, and reduce-scatters its partial
result along the sequence. Both overlap their communication with their matmul; see `kernels/tensor_parallel.py`. The
embedding and the head are sharded along the vocabulary.

Experts are not sharded here: they take the rank's own tokens, and expert parallelism shards them.
"""

import functools
import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from megatron_pp.distributed.collectives import (
    Peers,
    Transfer,
    all_gather_sequence,
    all_gather_stacked,
    as_sequence,
    reduce_scatter_sequence,
    start_all_gather_stacked,
)
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.kernels.fp8 import linear
from megatron_pp.kernels.fp8.casts import pack, unpack
from megatron_pp.kernels.linear.deferred_gradients import embedding
from megatron_pp.kernels.loss.cross_entropy import ChunkedCrossEntropy
from megatron_pp.kernels.tensor_parallel import column_linear, kernel_number, row_linear
from megatron_pp.model.decoder import Decoder
from megatron_pp.model.modules.described import Declaration, own_declarations
from megatron_pp.model.modules.layers import Embedding, FeatureSum, Linear, OwnGroups, WholeSequence
from megatron_pp.model.shard import Shard, Shards, part_of, shrink_to_shard


class _SplitLinear(Linear):
    """A tensor-parallel linear, which takes over the parameters and adapters of the linear that it replaces."""

    def __init__(self, whole: Linear, peers: Peers) -> None:
        with torch.device("meta"):
            super().__init__(whole.in_features, whole.widths, split=whole.split, takes_fp8=whole.takes_fp8)
        self.weight = whole.weight
        self.bias = whole.bias
        self.lora = whole.lora
        self.declarations = whole.declarations
        self.peers = peers

    def overlapping_kernel(self) -> int | None:
        """Returns the number of the kernel for an overlapped matmul, or None if the matmul runs in one piece.

        An adapter's collectives are too small to be worth overlapping.
        """
        needs_autograd = self.weight.requires_grad and self.gradient_hooks is None and torch.is_grad_enabled()
        is_head = self.declarations["weight"].role == "embedding"  # whose spare rows differ between ranks
        return None if self.is_adapter or is_head or needs_autograd else kernel_number(self.matmuls)


class PackedGather(NamedTuple):
    """An all-gather in FP8 that is in flight."""

    transfer: Transfer
    own: Tensor

    def finish(self) -> Tensor:
        """Returns [peer, ...], in the dtype of this rank's own part."""
        packed = self.transfer.finish()
        return unpack(packed, self.own.new_empty(len(packed), *self.own.shape))


class ColumnLinear(_SplitLinear):
    """A column-parallel linear, which has a shard of the output features.

    It keeps only its own tokens for the backward, which all-gathers them again.
    """

    def apply_weight(self, x: Tensor) -> Tensor:
        if (kernel := self.overlapping_kernel()) is None:
            return super().apply_weight(x)
        return column_linear(x, self.weight, self.gradient_hooks, kernel, self.converted, self.peers)

    def gathered(self, x: Tensor) -> Tensor:
        return all_gather_sequence(x, self.peers)

    def hook_rows(self, tokens: int) -> tuple[int, int]:
        return tokens, tokens * self.peers.size

    def start_gather(self, own: Tensor) -> Transfer | PackedGather:
        """Starts to all-gather the input again, for the weight gradient."""
        if linear.recipe_of(self.matmuls):
            return PackedGather(start_all_gather_stacked(pack(own), self.peers.group), own)
        return start_all_gather_stacked(own, self.peers.group)

    def queue_weight_gradient(self, grad: Tensor, x: Tensor, batch: int) -> None:
        own = x.detach().unflatten(0, (batch, -1))
        gather = functools.cache(functools.partial(self.start_gather, own))

        def add(total: Tensor, grad: Tensor) -> None:
            self.add_weight_gradient(total, grad, as_sequence(gather().finish()).flatten(0, -2))

        assert self.main_grad is not None
        self.main_grad.contribute(add, grad, start_transfer=gather)


class RowLinear(_SplitLinear):
    """A row-parallel linear, which has a shard of the input features."""

    def apply_weight(self, x: Tensor) -> Tensor:
        if (kernel := self.overlapping_kernel()) is None:
            return self.summed(super().apply_weight(x))
        return row_linear(x, self.weight, self.gradient_hooks, kernel, self.converted, self.peers)

    def summed(self, y: Tensor) -> Tensor:
        return reduce_scatter_sequence(y, self.peers)

    def hook_rows(self, tokens: int) -> tuple[int, int]:
        return tokens * self.peers.size, tokens * self.peers.size


class SplitEmbedding(Embedding):
    """A vocabulary-parallel embedding. It gives zeros for other ranks' tokens, and the ranks then sum their results."""

    def __init__(self, whole: Embedding, peers: Peers) -> None:
        with torch.device("meta"):
            super().__init__(whole.vocab_size, whole.weight.shape[1])
        self.weight = whole.weight
        self.peers = peers
        self.first_id = part_of(whole.vocab_size, peers.size, peers.rank).start

    def forward(self, ids: Tensor) -> Tensor:
        rows = ids - self.first_id
        held = rows.clamp(0, len(self.weight) - 1)
        found = embedding(held, self.weight, self.main_grad).where((held == rows)[..., None], 0)
        return reduce_scatter_sequence(found, self.peers)


class SumOverRanks(nn.Module):
    """Sums partial results over ranks that each have a shard of the features, or of the sequence."""

    def __init__(self, peers: Peers) -> None:
        super().__init__()
        self.peers = peers

    def forward(self, partial: Tensor) -> Tensor:
        return all_gather_stacked(partial, self.peers).sum(0)


class SplitWholeSequence(WholeSequence):
    """All-gathers the shards of the sequence over the tensor-parallel ranks."""

    def __init__(self, peers: Peers) -> None:
        super().__init__()
        self.peers = peers

    def forward(self, shard: Tensor) -> Tensor:
        return all_gather_sequence(shard, self.peers)


class SharedGroups(OwnGroups):
    """Gives each rank the keys and values of its queries where `tp` does not divide the number of query groups.

    Each rank still holds an equal shard of the key and value weights, so no weight has a copy that an optimizer or a
    checkpoint would have to know of. The few features that those weights produce are all-gathered instead.
    """

    def __init__(self, whole: OwnGroups, peers: Peers) -> None:
        super().__init__(whole.groups)
        self.peers = peers
        places = math.lcm(whole.groups, peers.size)
        self.own = [place * whole.groups // places for place in part_of(places, peers.size, peers.rank)]
        """The query group that each equal slice of this rank's queries attends to."""

    def forward(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        whole = (
            all_gather_stacked(torch.stack([k, v]), self.peers).movedim(0, -2).flatten(-2)
        )  # [2, batch, seq, features]
        heads = whole.chunk(self.groups, dim=-1)
        k, v = torch.cat([heads[group] for group in self.own], dim=-1)
        return k, v


_LINEARS = {"columns": ColumnLinear, "rows": RowLinear}


def shard_tensors(stage: Decoder, mesh: Mesh, shards: Shards) -> None:
    """Shards a stage's weights in place, and records the shards. The stage must still be on the meta device.

    A weight that is not sharded gets only a part of its gradient on each rank.
    """
    if mesh.tp == 1:
        return
    peers = mesh.tensor
    for name, module in list(stage.named_modules()):
        for _, parameter, declaration in own_declarations(module):
            if declaration.split_dim is not None and parameter not in shards:  # a tied weight comes up twice
                shrink_to_shard(parameter, _own_shard(parameter, declaration, peers), shards)
        if isinstance(module, Linear) and module.split:
            stage.set_submodule(name, _LINEARS[module.split](module, peers))
        elif isinstance(module, Embedding):
            stage.set_submodule(name, SplitEmbedding(module, peers))
        elif isinstance(module, FeatureSum):
            stage.set_submodule(name, SumOverRanks(peers))
        elif isinstance(module, WholeSequence):
            stage.set_submodule(name, SplitWholeSequence(peers))
        elif isinstance(module, OwnGroups) and module.groups % peers.size:
            stage.set_submodule(name, SharedGroups(module, peers))
    if stage.has_head:
        vocab = stage.head.out_features
        stage.cross_entropy = ChunkedCrossEntropy(
            peers, part_of(vocab, peers.size, peers.rank).start, -(-vocab // peers.size)
        )


def _own_shard(parameter: nn.Parameter, declaration: Declaration, peers: Peers) -> Shard:
    """Returns this rank's shard of a parameter. Matrices that are fused along their rows are each sharded alone."""
    dim = declaration.split_dim or 0
    widths = declaration.fused if dim == 0 and declaration.fused else (parameter.shape[dim],)
    parts = (part_of(width, peers.size, peers.rank) for width in widths)
    starts = itertools.accumulate(widths[:-1], initial=0)
    ranges = tuple(range(start + part.start, start + part.stop) for start, part in zip(starts, parts, strict=True))
    return Shard(tuple(parameter.shape), dim, ranges, "tensor")
