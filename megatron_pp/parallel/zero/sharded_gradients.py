"""`zero=2` and 3: a rank keeps only its shard of each gradient.

A unit's whole gradient exists while one micro-batch adds to it, and is then reduced onto the shards. Layers hold views
of it all along, so its memory comes and goes by resizing their storage.
"""

import functools
from collections.abc import Collection
from typing import Any

import torch.distributed as dist
from torch import Tensor

from megatron_pp.device.storage_recycler import Recycler
from megatron_pp.distributed.collectives import Reduction, start_reduce_to_shard
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.kernels.linear.gradient_accumulation import MainGrad, WeightQueue
from megatron_pp.model.decoder import Decoder
from megatron_pp.parallel.zero.buckets import Bucket, refuse_stray_gradient
from megatron_pp.parallel.zero.data_parallel import DataParallel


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

    def start_sum_of_copies(self, bucket: Bucket) -> None:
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
            self.start_sum_of_copies(bucket)
        while self._summing:
            self._summing.popitem()[1].wait()
