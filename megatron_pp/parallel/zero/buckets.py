"""Buckets: flat buffers for a rank's weights and gradients, which ZeRO divides into one shard for each replica.

The replicas of a weight are the ranks that compute with the same values of it. Each updates only its own shard of the
bucket, and the new weights are then all-gathered.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megatron_pp.distributed.collectives import start_all_gather
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.errors import TrainingError
from megatron_pp.kernels.loss.cross_entropy import spare_rows
from megatron_pp.model.modules.described import Declaration
from megatron_pp.model.shard import Shard, Shards, shard_of
from megatron_pp.parallel.schedule.fsdp_units import FSDPUnit

ALIGNMENT = 128
"""Parameters and shards start at multiples of this many elements, as vectorised kernels expect."""

Member = tuple[str, nn.Parameter, Declaration]
Convert = Callable[[Tensor], tuple[Tensor, ...]]


class Slot(NamedTuple):
    """The place of one parameter in a bucket."""

    name: str
    parameter: nn.Parameter
    start: int
    shard: Shard
    declaration: Declaration

    def view(self, flat: Tensor) -> Tensor:
        """Returns the parameter's part of a flat tensor that is laid out like the bucket."""
        return flat[self.start : self.start + self.parameter.numel()].view(self.parameter.shape)


class Piece(NamedTuple):
    """The part of a flattened parameter that lies in this rank's shard."""

    slot: Slot
    in_parameter: slice
    in_shard: slice


class Bucket:
    """One flat buffer of weights, and one of their gradients. It gives memory to parameters on the meta device.

    Its parameters are all trained or all frozen, and are all sharded alike by tensor or expert parallelism.
    """

    def __init__(
        self, parameters: list[Member], shards: Shards, mesh: Mesh, unit: FSDPUnit | None, tied_rank: int | None = None
    ) -> None:
        first = parameters[0][1]
        split = shard_of(first, shards).split
        self.is_trained = first.requires_grad
        self.is_offloaded = False
        self.unit = unit
        """The FSDP unit of all its parameters. It is None under `zero=1`, where a bucket may span layers."""
        self.checksums: dict[object, int] = {}
        """The cached checksums of frozen chunks, which are valid until the weights are loaded again."""
        self.tied_rank = tied_rank
        """The other pipeline rank that holds this bucket, if it is the tied embedding."""
        self.replicas = mesh.replicas[split]
        """The ranks over which the bucket is sharded."""
        self.hsdp_replicas = mesh.hsdp_peers[split]
        """The ranks that hold the same shard as this one, under `zero_ranks`."""
        self.is_replica = tied_rank == 0 or self.hsdp_replicas.rank > 0
        """Whether another rank has the same shard, and is the one that counts and saves it."""
        self.slots: list[Slot] = []
        size = 0
        for name, parameter, declaration in parameters:
            self.slots.append(Slot(name, parameter, size, shard_of(parameter, shards), declaration))
            size += _round_up(parameter.numel() + _spare_elements(parameter, declaration), ALIGNMENT)
        self.size = _round_up(size, ALIGNMENT * self.replicas.size)
        shard_size = self.size // self.replicas.size
        self.shard = slice(self.replicas.rank * shard_size, (self.replicas.rank + 1) * shard_size)
        self._gather: list[Any] = []
        self._converted: dict[tuple[nn.Parameter, Convert], tuple[Tensor, ...]] = {}
        self._weights = torch.zeros(self.size, dtype=first.dtype, device=mesh.device)
        self.grads = torch.empty(0)
        """The fp32 gradients that accumulate over a step. From `zero=2` up, it holds only this rank's shard."""
        for slot in self.slots:
            torch.utils.swap_tensors(slot.parameter, nn.Parameter(slot.view(self._weights), self.is_trained))

    @property
    def weights(self) -> Tensor:
        """Returns the flat weights, after waiting for any all-gather into them."""
        self.finish_gather()
        return self._weights

    @property
    def own_weights_without_waiting(self) -> Tensor:
        """Returns `own_weights`, but lets an all-gather of the other shards go on to overlap the next forward."""
        return self._weights[self.shard]

    @property
    def own_weights(self) -> Tensor:
        """Returns this rank's shard of the weights."""
        return self.weights[self.shard]

    @property
    def own_grads(self) -> Tensor:
        """Returns this rank's shard of the gradients."""
        return self.grads[self.shard] if len(self.grads) == self.size else self.grads

    def zero_other_grads(self) -> None:
        """Zeroes the gradients outside this rank's shard."""
        if len(self.grads) == self.size:
            self.grads[: self.shard.start].zero_()
            self.grads[self.shard.stop :].zero_()

    def share_new_weights(self) -> None:
        """Starts the all-gather of the weights. Call it after `own_weights` have changed."""
        self._converted.clear()
        if self.replicas.size > 1:
            self._gather = start_all_gather(self.weights, self.own_weights, self.replicas.group)

    def finish_gather(self) -> None:
        """Waits for the all-gather. Call it before any use of the parameters, which are views of the weights."""
        works, self._gather = self._gather, []
        for work in works:
            work.wait()

    def converted(self, parameter: nn.Parameter, convert: Convert) -> tuple[Tensor, ...]:
        """Returns a parameter's FP8 copies, which are cached until the weights change or go to another device."""
        if (parameter, convert) not in self._converted:
            self._converted[parameter, convert] = convert(parameter.detach())
        return self._converted[parameter, convert]

    def move_weights(self, device: torch.device) -> None:
        self._weights = self.weights.to(device)
        self._converted.clear()
        for slot in self.slots:
            slot.parameter.data = slot.view(self.weights)

    def whole_parameters(self) -> dict[str, nn.Parameter]:
        """Returns the parameters by name, with the values of all shards. All replicas must call it."""
        self.finish_gather()
        return {slot.name: slot.parameter for slot in self.slots}

    def fill(self, slot: Slot, values: Tensor) -> None:
        """Sets a parameter to values that all replicas have."""
        slot.view(self.weights).copy_(values)

    def pieces(self) -> Iterator[Piece]:
        """Yields the piece of each parameter that reaches into this rank's shard."""
        for slot in self.slots:
            low = max(slot.start, self.shard.start)
            high = min(slot.start + slot.parameter.numel(), self.shard.stop)
            if low < high:
                in_shard = slice(low - self.shard.start, high - self.shard.start)
                yield Piece(slot, slice(low - slot.start, high - slot.start), in_shard)


def buckets_by_parameter(buckets: Iterable[Bucket]) -> dict[nn.Parameter, Bucket]:
    return {slot.parameter: bucket for bucket in buckets for slot in bucket.slots}


def gather_weights(buckets: Sequence[Bucket]) -> None:
    """Starts the all-gather of each bucket's updated shards, in the order in which a forward reads them."""
    for bucket in reversed(buckets):
        bucket.share_new_weights()


def finish_gathers(buckets: Iterable[Bucket]) -> None:
    for bucket in buckets:
        bucket.finish_gather()


def refuse_stray_gradient(*_: object) -> None:
    """Raises the error for a gradient that comes when its bucket cannot take it. It also serves as a hook."""
    raise TrainingError(
        "a weight got a gradient outside its layer's backward, when that cannot be reduced",
        advice="loss_fn must reach the weights only through the logits",
    )


def _spare_elements(parameter: Tensor, declaration: Declaration) -> int:
    """Returns the padding that a head's spare rows need.

    Like all padding in a bucket it stays zero, and no optimizer or checkpoint sees it.
    """
    return spare_rows(len(parameter)) * parameter[0].numel() if declaration.role == "embedding" else 0


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
