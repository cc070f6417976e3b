"""`zero=3`: a bucket of which a rank keeps only its own shard, and has the rest while its unit computes.

Autograd holds views of the weights from a forward until its backward. So a release takes the memory away from under
all views, by resizing their storage, and the next gather gives it back.

Weights that are only multiplied in FP8 are gathered in FP8. Each rank packs its own shard, and unpacks all of them.
"""

import functools
import math
from collections.abc import Collection
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megatron_pp.device.storage_recycler import Recycler
from megatron_pp.distributed.collectives import Reduction, start_gather_into, start_reduce_to_shard
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.kernels.fp8.casts import pack, unpack
from megatron_pp.kernels.linear.gradient_accumulation import MainGrad, WeightQueue
from megatron_pp.model.decoder import Decoder
from megatron_pp.model.shard import Shards
from megatron_pp.parallel.schedule.fsdp_units import FSDPUnit
from megatron_pp.parallel.zero.buckets import Bucket, Member, Slot, refuse_stray_gradient
from megatron_pp.parallel.zero.data_parallel import DataParallel
from megatron_pp.utils import torch_internals


class _Copy(nn.Parameter):
    """A gathered copy. A change of its `requires_grad` is passed to the real parameter, so that it is not lost."""

    _original: nn.Parameter

    @staticmethod
    def of(original: nn.Parameter, values: Tensor) -> nn.Parameter:
        copy = _Copy(values, original.requires_grad)
        copy._original = original
        return copy

    def requires_grad_(self, requires_grad: bool = True) -> "_Copy":
        self.requires_grad = requires_grad
        return self

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name == "requires_grad" and hasattr(self, "_original"):  # a deep copy has none
            self._original.requires_grad = self.requires_grad


class ShardedBucket(Bucket):
    def __init__(
        self,
        parameters: list[Member],
        shards: Shards,
        mesh: Mesh,
        unit: FSDPUnit | None,
        tied_rank: int | None = None,
        *,
        gathers_in_fp8: bool = False,
    ) -> None:
        super().__init__(parameters, shards, mesh, unit, tied_rank)
        self._own = self._weights[self.shard].clone()
        self._views = [slot.view(self._weights) for slot in self.slots]
        # A read of a storage without memory would crash the process, so released parameters show NaN instead.
        absent = self._weights.new_full((), math.nan)
        self._stand_ins = [absent.expand(view.shape) for view in self._views]
        self.gathers_in_fp8 = gathers_in_fp8
        self._packed: Tensor | None = None
        """Every rank's packed shard, from the start of an FP8 gather until the weights are ready."""
        self.release()

    @property
    def own_weights(self) -> Tensor:
        return self._own

    def share_new_weights(self) -> None:
        """The next use gathers them."""

    def start_gather(self, recycler: Recycler) -> None:
        if self._weights.untyped_storage().nbytes():
            return
        recycler.fill(self._weights)
        # Through `data`, or autograd would take the write for a change to what it has saved.
        whole, own = self._weights.data, self._own
        if self.gathers_in_fp8:
            own = pack(own)
            self._packed = own.new_empty(self.replicas.size, len(own))
            whole = self._packed.view(-1)
        self._gather = start_gather_into(whole, own, self.replicas.group)

    def ready(self) -> None:
        """Waits for the gather. The parameters then have their values, and so have any FP8 copies of this pass."""
        self.finish_gather()
        if self._packed is not None:
            unpack(self._packed, self._weights.data)
            self._packed = None
        for slot, view in zip(self.slots, self._views, strict=True):
            slot.parameter.data = view
        for (parameter, convert), copies in self._converted.items():
            if not copies[0].untyped_storage().nbytes():
                for copy, fresh in zip(copies, convert(parameter.detach()), strict=True):
                    _refill(copy, fresh)

    def release(self, recycler: Recycler | None = None) -> None:
        self.finish_gather()
        self._packed = None
        for slot, stand_in in zip(self.slots, self._stand_ins, strict=True):
            slot.parameter.data = stand_in
        (recycler or Recycler()).empty(self._weights)
        for copy in (copy for copies in self._converted.values() for copy in copies):
            copy.untyped_storage().resize_(0)

    def end_pass(self) -> None:
        """A gather is still under way only after a failure that left the ranks out of step. It may never end."""
        self._converted.clear()
        if not self._gather:
            self.release()

    def move_weights(self, device: torch.device) -> None:
        self._own = self._own.to(device)

    def whole_parameters(self) -> dict[str, nn.Parameter]:
        """Copies, so that they outlast the next pass."""
        flat = self._weights.new_empty(self.size)
        for work in start_gather_into(flat, self._own.to(flat.device), self.replicas.group):
            work.wait()
        copies = {slot.name: _Copy.of(slot.parameter, slot.view(flat)) for slot in self.slots}
        for copy in copies.values():
            if copy.requires_grad:
                copy.register_hook(refuse_stray_gradient)  # it would never reach the real weight
        return copies

    def fill(self, slot: Slot, values: Tensor) -> None:
        for piece in self.pieces():
            if piece.slot is slot:
                self._own[piece.in_shard] = values.flatten()[piece.in_parameter]


def _refill(emptied: Tensor, fresh: Tensor) -> None:
    """Gives a tensor whose memory was taken away the values of one that was made in the same way."""
    if torch_internals.CAN_SWAP_MEMORY:
        torch_internals.swap_memory(emptied.untyped_storage(), fresh.untyped_storage())
    else:
        emptied.untyped_storage().resize_(fresh.untyped_storage().nbytes())
        emptied.data.copy_(fresh)


# `zero=2` and 3: a rank keeps only its shard of each gradient.
#
# A unit's whole gradient exists while one micro-batch adds to it, and is then reduced onto the shards. Layers hold views
# of it all along, so its memory comes and goes by resizing their storage.


class ShardedGradients(DataParallel):
    """The step's program says when each bucket is opened, reduced and added. One with no replica needs none of it."""

    def __init__(self, buckets: list[Bucket], decoders: Collection[Decoder], mesh: Mesh, queue: WeightQueue) -> None:
        self._whole: dict[Bucket, Tensor] = {}
        self._reducing: dict[Bucket, Reduction] = {}
        self._summing: dict[Bucket, Any] = {}
        super().__init__(buckets, decoders, mesh, queue)

    def _held_elements(self, bucket: Bucket) -> int:
        return bucket.size // bucket.replicas.size

    def _main_grads_of(self, index: int, bucket: Bucket) -> list[MainGrad]:
        if bucket.replicas.size == 1:
            return [MainGrad(slot.view(bucket.grads), lambda: None, self._queue) for slot in bucket.slots]
        whole = self._whole[bucket] = bucket.grads.new_empty(bucket.size, device=self._mesh.device)
        require_open = functools.partial(self._require_open, bucket)
        main_grads = [MainGrad(slot.view(whole), lambda: None, self._queue, require_open) for slot in bucket.slots]
        whole.untyped_storage().resize_(0)
        return main_grads

    def _require_open(self, bucket: Bucket) -> None:
        if bucket in self._reducing or not self._whole[bucket].untyped_storage().nbytes():
            refuse_stray_gradient()

    def open(self, bucket: Bucket, recycler: Recycler) -> None:
        if bucket in self._whole:
            recycler.fill(self._whole[bucket]).zero_()

    def start_reduction(self, bucket: Bucket, recycler: Recycler) -> None:
        if bucket in self._whole and bucket not in self._reducing:
            whole, group = self._whole[bucket], bucket.replicas.group
            self._reducing[bucket] = start_reduce_to_shard(whole, bucket.shard, group, recycler.new_like)

    def add_reduction(self, bucket: Bucket, recycler: Recycler) -> None:
        if reduction := self._reducing.pop(bucket, None):
            buffers = [self._whole[bucket], *([] if reduction.parts is None else [reduction.parts])]
            bucket.grads.add_(reduction.finish())
            for buffer in buffers:
                recycler.empty(buffer)

    def start_hsdp_all_reduce(self, bucket: Bucket) -> None:
        """Once a pass, so that little crosses between nodes."""
        if bucket.copies.size > 1 and bucket not in self._summing:
            self._summing[bucket] = dist.all_reduce(bucket.grads, group=bucket.copies.group, async_op=True)

    def begin_backward(self, micro_batches: int) -> None:
        for bucket in self.buckets if self.has_gradients else ():
            if bucket.copies.rank > 0:  # an earlier pass is already summed into every copy, and must count once
                bucket.grads.zero_()
        self.has_gradients = True

    def finish_backward(self) -> None:
        for bucket in list(self._reducing):
            self.add_reduction(bucket, Recycler())
        for bucket in self.buckets:
            self.start_hsdp_all_reduce(bucket)
        while self._summing:
            self._summing.popitem()[1].wait()
