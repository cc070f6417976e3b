"""Flat buffers that hold a rank's weights and gradients, cut into one shard for each rank with the same weights."""

import math
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.kernels.collectives import start_gather_shards
from megatron_pp.kernels.cross_entropy import spare_rows
from megatron_pp.model.decoder import TIED_WEIGHT, Decoder
from megatron_pp.model.described import Declaration, declarations_of
from megatron_pp.model.shard import Shard, Shards, shard_of

ALIGNMENT = 128
"""Parameters and shards start at multiples of this many elements, as vectorised kernels expect."""

Member = tuple[str, nn.Parameter, Declaration]
BucketKind = Callable[[Declaration], Hashable]
"""Parameters of different kinds share no bucket, so that an optimizer can treat whole buckets alike."""


class Slot(NamedTuple):
    name: str
    parameter: nn.Parameter
    start: int
    shard: Shard
    declaration: Declaration

    def view(self, flat: Tensor) -> Tensor:
        return flat[self.start : self.start + self.parameter.numel()].view(self.parameter.shape)


class Piece(NamedTuple):
    """The part of a flattened parameter that lies in this rank's shard."""

    slot: Slot
    in_parameter: slice
    in_shard: slice


class Bucket:
    """Gives memory to parameters on the meta device. They are all trained or all frozen, and all split alike."""

    def __init__(self, parameters: list[Member], shards: Shards, mesh: Mesh, tied_rank: int | None = None) -> None:
        first = parameters[0][1]
        self.is_trained = first.requires_grad
        self.is_offloaded = False
        self.checksums: dict[object, int] = {}
        """Of frozen chunks, kept until the weights are loaded again."""
        self.converted: dict[str, tuple[Tensor, ...]] = {}
        """FP8 copies by name, kept until the weights change or move."""
        self.tied_rank = tied_rank
        """The other pipeline rank that holds this bucket, if it is the tied embedding."""
        self.is_replica = tied_rank == 0
        """Whether another rank's copy is the one that is counted and saved."""
        self.replicas = mesh.replicas[shard_of(first, shards).split]
        self.slots: list[Slot] = []
        size = 0
        for name, parameter, declaration in parameters:
            self.slots.append(Slot(name, parameter, size, shard_of(parameter, shards), declaration))
            size += _round_up(parameter.numel() + _spare_elements(parameter, declaration), ALIGNMENT)
        shard_size = _round_up(size, ALIGNMENT * self.replicas.size) // self.replicas.size
        self.shard = slice(self.replicas.rank * shard_size, (self.replicas.rank + 1) * shard_size)
        self._gather: Any = None
        self._weights = torch.zeros(shard_size * self.replicas.size, dtype=first.dtype, device=mesh.device)
        self.grads = torch.empty(0)
        for slot in self.slots:
            torch.utils.swap_tensors(slot.parameter, nn.Parameter(slot.view(self.weights), self.is_trained))

    @property
    def weights(self) -> Tensor:
        self.finish_gather()
        return self._weights

    def start_gather(self) -> None:
        if self.replicas.size > 1:
            self._gather = start_gather_shards(self.weights, self.shard, self.replicas.group)

    def finish_gather(self) -> None:
        """Must come before any use of the parameters, which are views of the weights."""
        gather, self._gather = self._gather, None
        if gather is not None:
            gather.wait()

    def move_weights(self, device: torch.device) -> None:
        self._weights = self.weights.to(device)
        self.converted.clear()
        for slot in self.slots:
            slot.parameter.data = slot.view(self.weights)

    def pieces(self) -> Iterator[Piece]:
        for slot in self.slots:
            low, high = max(slot.start, self.shard.start), min(slot.start + slot.parameter.numel(), self.shard.stop)
            if low < high:
                in_shard = slice(low - self.shard.start, high - self.shard.start)
                yield Piece(slot, slice(low - slot.start, high - slot.start), in_shard)


def make_buckets(
    stages: Sequence[Decoder],
    names: Collection[str],
    shards: Shards,
    cfg: MegatronPPModelConfig,
    mesh: Mesh,
    bucket_kind: BucketKind,
) -> list[Bucket]:
    """For the named parameters, in the order in which the backward finishes their gradients."""
    buckets = []
    has_both_ends = stages[0].is_first and stages[-1].is_last
    for stage in reversed(stages):
        declarations, backwards = declarations_of(stage), reversed(list(stage.named_parameters()))
        parameters = {name: (name, parameter, declarations[name]) for name, parameter in backwards if name in names}
        tied: list[Bucket] = []
        if has_both_ends and not stage.is_first:
            parameters.pop(TIED_WEIGHT, None)  # it is the first stage's
        elif cfg.embeds_at_both_ends and not has_both_ends and TIED_WEIGHT in parameters:
            # Alone in its bucket, so that both ranks shard it alike.
            other_rank = 0 if stage.is_last else mesh.pp - 1
            tied.append(Bucket([parameters.pop(TIED_WEIGHT)], shards, mesh, other_rank))
        rest = [Bucket(group, shards, mesh) for group in _groups(parameters.values(), shards, cfg, bucket_kind)]
        buckets += tied + rest if stage.is_last else rest + tied
    return buckets


def gather_weights(buckets: Sequence[Bucket]) -> None:
    """After the shards have changed: starts to share each with its replicas, in the order in which a forward reads."""
    for bucket in reversed(buckets):
        bucket.converted.clear()
        bucket.start_gather()


def finish_gathers(buckets: Iterable[Bucket]) -> None:
    for bucket in buckets:
        bucket.finish_gather()


def _groups(
    members: Collection[Member], shards: Shards, cfg: MegatronPPModelConfig, bucket_kind: BucketKind
) -> Iterator[list[Member]]:
    open_groups: dict[Hashable, list[Member]] = {}
    for name, parameter, declaration in members:
        split = shard_of(parameter, shards).split
        kind = parameter.requires_grad, split, bucket_kind(declaration)
        open_groups.setdefault(kind, []).append((name, parameter, declaration))
        # By whole sizes, so that ranks with unequal parts of the vocabulary still cut their buckets alike.
        whole = sum(math.prod(shard_of(member, shards).shape) for _, member, _ in open_groups[kind])
        parts = {"tensor": cfg.parallel.tp, "expert": cfg.parallel.ep}.get(split, 1)
        if whole >= cfg.parallel.grad_bucket_size * parts:
            yield open_groups.pop(kind)
    yield from open_groups.values()


def _spare_elements(parameter: Tensor, declaration: Declaration) -> int:
    """Room for a head's spare rows. Like all padding here they stay zero, and no optimizer or checkpoint sees them."""
    return spare_rows(len(parameter)) * parameter[0].numel() if declaration.role == "embedding" else 0


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
