"""`zero=3`: a bucket of which a rank keeps only its own shard, and has the rest while its unit computes.

Autograd holds views of the weights from a forward until its backward. So a release takes the memory away from under
all views, by resizing their storage, and the next gather gives it back.
"""

import math

import torch
from torch import Tensor, nn

from megatron_pp.distributed.mesh import Mesh
from megatron_pp.kernels.collectives import start_gather_into
from megatron_pp.kernels.recycler import Recycler
from megatron_pp.model.shard import Shards
from megatron_pp.parallel.buckets import Bucket, Convert, Member, Slot, refuse_stray_gradient
from megatron_pp.parallel.units import Unit


class ShardedBucket(Bucket):
    def __init__(
        self, parameters: list[Member], shards: Shards, mesh: Mesh, unit: Unit | None, tied_rank: int | None = None
    ) -> None:
        super().__init__(parameters, shards, mesh, unit, tied_rank)
        self._own = self._weights[self.shard].clone()
        self._views = [slot.view(self._weights) for slot in self.slots]
        # A read of a storage without memory would crash the process, so released parameters show NaN instead.
        absent = self._weights.new_full((), math.nan)
        self._stand_ins = [absent.expand(view.shape) for view in self._views]
        self._converters: dict[nn.Parameter, Convert] = {}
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
        self._gather = start_gather_into(self._weights.data, self._own, self.replicas.group)

    def ready(self) -> None:
        """Waits for the gather. The parameters then have their values, and so have any FP8 copies of this pass."""
        self.finish_gather()
        for slot, view in zip(self.slots, self._views, strict=True):
            slot.parameter.data = view
        for parameter, copies in self._converted.items():
            if not copies[0].untyped_storage().nbytes():
                for copy, fresh in zip(copies, self._converters[parameter](parameter.detach()), strict=True):
                    copy.untyped_storage().resize_(fresh.untyped_storage().nbytes())
                    copy.data.copy_(fresh)

    def converted(self, parameter: nn.Parameter, convert: Convert) -> tuple[Tensor, ...]:
        self._converters[parameter] = convert
        return super().converted(parameter, convert)

    def release(self, recycler: Recycler | None = None) -> None:
        self.finish_gather()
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
        copies = {slot.name: nn.Parameter(slot.view(flat), self.is_trained) for slot in self.slots}
        for copy in copies.values() if self.is_trained else ():
            copy.register_hook(refuse_stray_gradient)  # it would never reach the real weight
        return copies

    def fill(self, slot: Slot, values: Tensor) -> None:
        for piece in self.pieces():
            if piece.slot is slot:
                self._own[piece.in_shard] = values.flatten()[piece.in_parameter]
