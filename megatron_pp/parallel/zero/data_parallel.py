"""Data parallelism: gradient accumulation in fp32, and a reduce-scatter that overlaps with the last backward."""

import functools
import weakref
from collections import Counter
from collections.abc import Collection

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_pp.distributed.collectives import Reduction, start_reduce_scatter
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.kernels.linear.gradient_accumulation import MainGrad, WeightQueue
from megatron_pp.model.decoder import Decoder
from megatron_pp.model.modules.layers import DirectGradient
from megatron_pp.parallel.zero.buckets import Bucket, refuse_stray_gradient

_MOST_BUFFERED = 16_000_000
"""The number of elements in gloo's buffers above which the next reduction waits for earlier ones to end."""


class DataParallel:
    """The gradients of a rank under `zero=1`.

    It counts the contributions to each bucket, and starts the bucket's reduce-scatter as soon as the last has arrived.
    """

    def __init__(self, buckets: list[Bucket], decoders: Collection[Decoder], mesh: Mesh, queue: WeightQueue) -> None:
        self.buckets = buckets
        self._mesh = mesh
        self._queue = queue
        modules = (module for decoder in decoders for module in decoder.modules())
        self._layers = [module for module in modules if isinstance(module, DirectGradient)]
        self.main_grads: dict[Tensor, MainGrad] = {}
        """The fp32 gradient of each trained parameter."""
        self.has_gradients = False
        uses = sum((decoder.vocabulary_uses() for decoder in decoders), Counter[Tensor]())
        self._uses = [sum(uses.get(slot.parameter, 1) for slot in bucket.slots) for bucket in buckets]
        """The number of contributions that each bucket gets from one micro-batch."""
        self._awaited: list[int] = []
        """The number of contributions that each bucket still waits for in this pass."""
        self._reductions: list[Reduction] = []
        self._started = 0
        """The number of buckets whose reduction has started."""
        self.place_gradients(mesh.device)
        # Python cannot collect a cycle that runs through autograd's hooks.
        hook = functools.partial(_move_to_main_grad, weakref.proxy(self))
        for bucket in buckets:
            for slot in bucket.slots:
                slot.parameter.register_post_accumulate_grad_hook(hook)
            if bucket.tied_rank is not None and mesh.device.type != "meta":  # so that NCCL connects the two ends now
                self._exchange(bucket.grads[:1], bucket.tied_rank)

    def place_gradients(self, device: torch.device) -> None:
        """Allocates the gradient buffers on `device`, or moves them there if they hold gradients."""
        for index, bucket in enumerate(self.buckets):
            if self.has_gradients:
                bucket.grads = bucket.grads.to(device)
            else:
                bucket.grads = torch.zeros(self._held_elements(bucket), dtype=torch.float32, device=device)
            parameters = (slot.parameter for slot in bucket.slots)
            self.main_grads.update(zip(parameters, self._main_grads_of(index, bucket), strict=True))
        self._hand_to_layers()

    def _held_elements(self, bucket: Bucket) -> int:
        return bucket.size

    def _main_grads_of(self, index: int, bucket: Bucket) -> list[MainGrad]:
        added = functools.partial(self._added, index)
        return [MainGrad(slot.view(bucket.grads), added, self._queue) for slot in bucket.slots]

    def _hand_to_layers(self) -> None:
        for layer in self._layers:
            layer.main_grad = self.main_grads.get(layer.weight)

    def offload_gradients(self, host: torch.device) -> None:
        """Frees the buffers, or moves them to the host if they hold gradients that no step has used yet."""
        if self.has_gradients:
            self.place_gradients(host)
            return
        for bucket in self.buckets:
            bucket.grads = torch.empty(0)
        self.main_grads.clear()
        self._hand_to_layers()

    def begin_backward(self, micro_batches: int) -> None:
        """Prepares for a training pass over this many micro-batches."""
        if self.has_gradients:  # an earlier pass is already summed into its owner's shard
            for bucket in self.buckets:
                bucket.zero_other_grads()
        self.has_gradients = True
        self._awaited = [uses * micro_batches for uses in self._uses]
        self._reductions = []
        self._started = 0

    def finish_backward(self) -> None:
        """Finishes all reductions. Afterwards each rank's shard holds the sum over the data-parallel ranks."""
        self._awaited = [0] * len(self.buckets)
        self._start_ready_reductions()
        for reduction in self._reductions:
            reduction.finish()
        self._reductions = []

    def _added(self, index: int) -> None:
        """Counts one contribution to the bucket with this index."""
        if index < self._started and self.buckets[index].replicas.size > 1:
            refuse_stray_gradient()
        self._awaited[index] -= 1
        self._start_ready_reductions()

    def _start_ready_reductions(self) -> None:
        # Reductions always start in bucket order, since ranks match their collectives by order.
        while self._started < len(self.buckets) and not self._awaited[self._started]:
            bucket = self.buckets[self._started]
            self._started += 1
            if bucket.replicas.size > 1:
                buffered = sum(reduction.parts.numel() for reduction in self._reductions if reduction.parts is not None)
                is_full = buffered >= _MOST_BUFFERED
                self._reductions = [
                    reduction for reduction in self._reductions if not reduction.try_to_free_memory(is_full)
                ]
                self._reductions.append(start_reduce_scatter(bucket.grads, bucket.shard, bucket.replicas.group))

    def sum_tied_gradients(self) -> None:
        """Sums the tied embedding's gradient over both ends of the pipeline.

        Both get the same bits, since a + b equals b + a.
        """
        for bucket in self.buckets:
            if bucket.tied_rank is not None:
                mine = bucket.own_grads
                mine += self._exchange(mine, bucket.tied_rank)

    def _exchange(self, mine: Tensor, pp_rank: int) -> Tensor:
        """Sends a tensor to another pipeline rank, and returns the one that it sends back."""
        theirs = torch.empty_like(mine)
        group = self._mesh.pp_group
        send = dist.P2POp(dist.isend, mine, group=group, group_peer=pp_rank)
        receive = dist.P2POp(dist.irecv, theirs, group=group, group_peer=pp_rank)
        for work in dist.batch_isend_irecv([send, receive]):
            work.wait()
        return theirs

    def zero_gradients(self) -> None:
        for bucket in self.buckets:
            bucket.grads.zero_()
        self.has_gradients = False


def _move_to_main_grad(owner: DataParallel, parameter: Tensor) -> None:
    """Adds `parameter.grad` to the parameter's fp32 gradient, and clears it.

    Only some parameters get their gradients from autograd: norm weights, biases, and those of plain PyTorch modules.
    """
    main_grad = owner.main_grads.get(parameter)
    if parameter.grad is not None and main_grad is not None:
        grad, parameter.grad = parameter.grad, None
        main_grad.add_soon(Tensor.add_, grad)
