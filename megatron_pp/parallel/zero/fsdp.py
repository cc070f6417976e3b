"""FSDP (ZeRO-3) and ZeRO-2: the sharded storage of weights and gradients.

Under `zero=3`, a `ShardedBucket` keeps only this rank's shard of its weights, and has the rest only while its FSDP unit
computes. Autograd holds views of the weights from a forward until its backward. So resharding takes the memory away
from under all views, by resizing their storage to zero, and the next all-gather gives it back. Weights that are used
only in FP8 matmuls are all-gathered in FP8: each rank packs its own shard, and unpacks all of them.

Under `zero=2` and 3, `ShardedGradients` keeps only this rank's shard of each gradient. A unit's unsharded gradient
exists while one micro-batch adds to it, and is then reduce-scattered. Layers hold views of it all along, so its memory
too comes and goes by resizing their storage.

`schedule/fsdp_prefetch.py` decides when these things happen, and `runtime/fsdp_executor.py` calls the methods here.
"""

import functools
import math
from collections.abc import Collection
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megatron_pp.device.storage_recycler import StorageRecycler
from megatron_pp.distributed.collectives import Reduction, start_all_gather, start_reduce_scatter
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.kernels.fp8.casts import pack, unpack
from megatron_pp.kernels.linear.gradient_accumulation import MainGrad, WeightQueue
from megatron_pp.model.decoder import Decoder
from megatron_pp.model.shard import Shards
from megatron_pp.parallel.schedule.fsdp_units import FSDPUnit
from megatron_pp.parallel.zero.buckets import Bucket, Member, Slot, refuse_stray_gradient
from megatron_pp.parallel.zero.data_parallel import DataParallel
from megatron_pp.utils import torch_internals


class _GatheredParameter(nn.Parameter):
    """A gathered copy of a parameter.

    It passes a change of `requires_grad` on to the real one, so that it is not lost.
    """

    _original: nn.Parameter

    @staticmethod
    def of(original: nn.Parameter, values: Tensor) -> nn.Parameter:
        copy = _GatheredParameter(values, original.requires_grad)
        copy._original = original
        return copy

    def requires_grad_(self, requires_grad: bool = True) -> "_GatheredParameter":
        self.requires_grad = requires_grad
        return self

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name == "requires_grad" and hasattr(self, "_original"):  # a deep copy has none
            self._original.requires_grad = self.requires_grad


class ShardedBucket(Bucket):
    """A bucket of which this rank keeps only its own shard of the weights between uses."""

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
        # A read of a storage without memory would crash the process, so resharded parameters show NaN instead.
        absent = self._weights.new_full((), math.nan)
        self._stand_ins = [absent.expand(view.shape) for view in self._views]
        self.gathers_in_fp8 = gathers_in_fp8
        self._packed: Tensor | None = None
        """Every rank's packed shard. It exists from the start of an FP8 all-gather until `wait_for_weights`."""
        self.reshard()

    @property
    def own_weights(self) -> Tensor:
        return self._own

    def share_new_weights(self) -> None:
        """Does nothing, since the next use of the weights all-gathers them."""

    def start_gather(self, recycler: StorageRecycler) -> None:
        """Allocates the unsharded weights and starts their all-gather, unless they have memory already."""
        if self._weights.untyped_storage().nbytes():
            return
        recycler.fill(self._weights)
        # The write goes through `data`, or autograd would take it for a change to what it has saved.
        unsharded, own = self._weights.data, self._own
        if self.gathers_in_fp8:
            own = pack(own)
            self._packed = own.new_empty(self.replicas.size, len(own))
            unsharded = self._packed.view(-1)
        self._gather = start_all_gather(unsharded, own, self.replicas.group)

    def wait_for_weights(self) -> None:
        """Waits for the all-gather. The parameters then have their values, and so have any FP8 copies of this pass."""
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

    def reshard(self, recycler: StorageRecycler | None = None) -> None:
        """Frees the unsharded weights and their FP8 copies."""
        self.finish_gather()
        self._packed = None
        for slot, stand_in in zip(self.slots, self._stand_ins, strict=True):
            slot.parameter.data = stand_in
        (recycler or StorageRecycler()).empty(self._weights)
        for copy in (copy for copies in self._converted.values() for copy in copies):
            copy.untyped_storage().resize_(0)

    def end_pass(self) -> None:
        """Reshards the weights, unless an all-gather is still in flight.

        That happens only after a failure that left the ranks out of step, and such an all-gather may never end.
        """
        self._converted.clear()
        if not self._gather:
            self.reshard()

    def move_weights(self, device: torch.device) -> None:
        self._own = self._own.to(device)

    def whole_parameters(self) -> dict[str, nn.Parameter]:
        """Returns all-gathered copies of the parameters, which stay valid beyond the next pass."""
        flat = self._weights.new_empty(self.size)
        for work in start_all_gather(flat, self._own.to(flat.device), self.replicas.group):
            work.wait()
        copies = {slot.name: _GatheredParameter.of(slot.parameter, slot.view(flat)) for slot in self.slots}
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


class ShardedGradients(DataParallel):
    """The gradients of a rank under `zero=2` or 3.

    The pass's program says when each bucket's gradient is allocated, reduce-scattered and accumulated. A bucket that is
    sharded over only one rank needs none of that.
    """

    def __init__(self, buckets: list[Bucket], decoders: Collection[Decoder], mesh: Mesh, queue: WeightQueue) -> None:
        self._unsharded: dict[Bucket, Tensor] = {}
        self._reducing: dict[Bucket, Reduction] = {}
        self._all_reduces: dict[Bucket, Any] = {}
        super().__init__(buckets, decoders, mesh, queue)

    def _held_elements(self, bucket: Bucket) -> int:
        return bucket.size // bucket.replicas.size

    def _main_grads_of(self, index: int, bucket: Bucket) -> list[MainGrad]:
        if bucket.replicas.size == 1:
            return [MainGrad(slot.view(bucket.grads), lambda: None, self._queue) for slot in bucket.slots]
        unsharded = self._unsharded[bucket] = bucket.grads.new_empty(bucket.size, device=self._mesh.device)
        require_allocated = functools.partial(self._require_allocated, bucket)
        main_grads = [
            MainGrad(slot.view(unsharded), lambda: None, self._queue, require_allocated) for slot in bucket.slots
        ]
        unsharded.untyped_storage().resize_(0)
        return main_grads

    def _require_allocated(self, bucket: Bucket) -> None:
        if bucket in self._reducing or not self._unsharded[bucket].untyped_storage().nbytes():
            refuse_stray_gradient()

    def allocate(self, bucket: Bucket, recycler: StorageRecycler) -> None:
        """Gives the bucket's unsharded gradient zeroed memory."""
        if bucket in self._unsharded:
            recycler.fill(self._unsharded[bucket]).zero_()

    def start_reduce_scatter(self, bucket: Bucket, recycler: StorageRecycler) -> None:
        if bucket in self._unsharded and bucket not in self._reducing:
            unsharded, group = self._unsharded[bucket], bucket.replicas.group
            self._reducing[bucket] = start_reduce_scatter(unsharded, bucket.shard, group, recycler.new_like)

    def accumulate(self, bucket: Bucket, recycler: StorageRecycler) -> None:
        """Waits for the bucket's reduce-scatter, adds the result to the shard, and frees the buffers."""
        if reduction := self._reducing.pop(bucket, None):
            buffers = [self._unsharded[bucket]]
            if reduction.parts is not None:
                buffers.append(reduction.parts)
            bucket.grads.add_(reduction.finish())
            for buffer in buffers:
                recycler.empty(buffer)

    def start_hsdp_all_reduce(self, bucket: Bucket) -> None:
        """Starts to sum the shard over its HSDP replicas. This happens once a pass, so little crosses between nodes."""
        if bucket.hsdp_replicas.size > 1 and bucket not in self._all_reduces:
            self._all_reduces[bucket] = dist.all_reduce(bucket.grads, group=bucket.hsdp_replicas.group, async_op=True)

    def begin_backward(self, micro_batches: int) -> None:
        if self.has_gradients:  # an earlier pass is already summed into every HSDP replica, and must count only once
            for bucket in self.buckets:
                if bucket.hsdp_replicas.rank > 0:
                    bucket.grads.zero_()
        self.has_gradients = True

    def finish_backward(self) -> None:
        for bucket in list(self._reducing):
            self.accumulate(bucket, StorageRecycler())
        for bucket in self.buckets:
            self.start_hsdp_all_reduce(bucket)
        while self._all_reduces:
            _, work = self._all_reduces.popitem()
            work.wait()
