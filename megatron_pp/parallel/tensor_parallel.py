"""Tensor parallelism with sequence parallelism.

Between projections each rank has a run of the sequence. A projection out of the residual stream gathers the
sequence and makes its share of the features; one into the stream sums the shares and scatters the sequence.
Experts are left whole: they take the rank's own tokens, and `ep` splits them.
"""

from collections.abc import Sequence

from torch import Tensor

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.kernels.collectives import Peers, gather_sequence, sum_to_own_sequence
from megatron_pp.kernels.linear import embedding
from megatron_pp.lora.modules import LoRA, ProjectionAdapters
from megatron_pp.model.block import Attention
from megatron_pp.model.decoder import Decoder
from megatron_pp.model.layers import Embedding, Linear
from megatron_pp.model.mlp import SwiGLU
from megatron_pp.model.shard import Shard, Shards, cut, part_of


class ColumnLinear(Linear):
    """Has some of the output features. It keeps only its own tokens for the backward, which gathers them again."""

    peers: Peers

    def gathered(self, x: Tensor) -> Tensor:
        return gather_sequence(x, self.peers)

    def tap_rows(self, tokens: int) -> tuple[int, int]:
        return tokens, tokens * self.peers.size


class RowLinear(Linear):
    """Has some of the input features."""

    peers: Peers

    def product(self, x: Tensor) -> Tensor:
        return sum_to_own_sequence(super().product(x), self.peers)

    def tap_rows(self, tokens: int) -> tuple[int, int]:
        return tokens * self.peers.size, tokens * self.peers.size


class SplitEmbedding(Embedding):
    peers: Peers
    first_id: int

    def forward(self, ids: Tensor) -> Tensor:
        rows = ids - self.first_id
        held = rows.clamp(0, len(self.weight) - 1)
        return sum_to_own_sequence(embedding(held, self.weight).where((held == rows)[..., None], 0), self.peers)


def shard_tensors(stage: Decoder, cfg: MegatronPPModelConfig, mesh: Mesh, shards: Shards) -> None:
    """The stage must still be on the meta device. Weights that stay whole get a part of their gradient on each rank."""
    if mesh.tp == 1:
        return
    peers = mesh.tensor
    for module in stage.modules():
        if isinstance(module, Attention):
            _split_columns(module.qkv, module.qkv_sizes, peers, shards)
            _split_rows(module.out, mesh, shards)
            module.qkv_sizes = tuple(size // peers.size for size in module.qkv_sizes)
        elif isinstance(module, SwiGLU):
            _split_columns(module.gate_up, [module.down.weight.shape[1]] * 2, peers, shards)
            _split_rows(module.down, mesh, shards)

    ids = part_of(cfg.sizes.vocab, peers.size, peers.rank)
    table = Shard((cfg.sizes.vocab, cfg.hidden_size), 0, (ids,), "tensor")
    if stage.is_first:
        cut(stage.embedding.weight, table, shards)
        stage.embedding.__class__ = SplitEmbedding
        vars(stage.embedding).update(peers=peers, first_id=ids.start)
    if stage.is_last:
        cut(stage.head.weight, table, shards)
        _become(stage.head, ColumnLinear, peers)
        stage.cross_entropy.peers, stage.cross_entropy.first_id = peers, ids.start
        stage.cross_entropy.chunked_as_width = -(-cfg.sizes.vocab // peers.size)


def _split_columns(linear: Linear, widths: Sequence[int], peers: Peers, shards: Shards) -> None:
    """Each stacked projection is split on its own. An adapter's A stays whole, and its B is split alike."""
    parts = [part_of(width, peers.size, peers.rank) for width in widths]
    runs = tuple(range(sum(widths[:i]) + part.start, sum(widths[:i]) + part.stop) for i, part in enumerate(parts))
    for parameter in linear.parameters(recurse=False):
        cut(parameter, Shard(tuple(parameter.shape), 0, runs, "tensor"), shards)
    _become(linear, ColumnLinear, peers)
    if isinstance(linear.lora, ProjectionAdapters):
        linear.lora.widths = {name: width // peers.size for name, width in linear.lora.widths.items()}
    for adapter in _adapters(linear):
        assert isinstance(adapter.lora_B, Linear)
        _split_columns(adapter.lora_B, [len(adapter.lora_B.weight)], peers, shards)


def _split_rows(linear: Linear, mesh: Mesh, shards: Shards) -> None:
    """An adapter's A is split alike, and its B stays whole."""
    peers, shape = mesh.tensor, tuple(linear.weight.shape)
    cut(linear.weight, Shard(shape, 1, (part_of(shape[1], peers.size, peers.rank),), "tensor"), shards)
    _become(linear, RowLinear, peers)
    for adapter in _adapters(linear):
        assert isinstance(adapter.lora_A, Linear)
        _split_rows(adapter.lora_A, mesh, shards)
        adapter.dropout.seq_part, adapter.dropout.width_part = mesh.context.rank, peers.rank


def _adapters(linear: Linear) -> list[LoRA]:
    return [module for module in linear.modules() if isinstance(module, LoRA)]


def _become(linear: Linear, kind: type[Linear], peers: Peers) -> None:
    linear.__class__ = kind
    vars(linear)["peers"] = peers
