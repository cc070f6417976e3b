"""Offloads a model's weights and optimizer state to host memory and back, so that several models can share a GPU."""

import torch

from megatron_pp.device.accelerator import HOST, release_cached_memory
from megatron_pp.errors import TrainingError
from megatron_pp.optim.distributed_optimizer import DistributedOptimizer
from megatron_pp.parallel.runtime.rank_model import RankModel
from megatron_pp.parallel.zero.data_parallel import DataParallel


class Offloading:
    """Implements the `offload_*` and `backload_*` methods of `PackedModel`."""

    def __init__(
        self,
        model: RankModel,
        data_parallel: DataParallel | None,
        optimizer: DistributedOptimizer | None,
        device: torch.device,
    ) -> None:
        self._model, self._data_parallel, self._optimizer, self._device = model, data_parallel, optimizer, device
        self.state_is_offloaded = False

    @property
    def model_is_offloaded(self) -> bool:
        """Returns whether any weights are on the host. Another model that shares the buckets may have moved them."""
        return any(bucket.is_offloaded for bucket in self._model.buckets)

    def offload_model(self) -> None:
        for bucket in self._model.buckets:
            bucket.move_weights(HOST)
            bucket.is_offloaded = True
        if self._data_parallel:
            self._data_parallel.offload_gradients(HOST)
        release_cached_memory(self._device)

    def backload_model(self) -> None:
        if self._data_parallel and any(bucket.is_offloaded for bucket in self._model.trained_buckets):
            self._data_parallel.place_gradients(self._device)
        for bucket in self._model.buckets:
            bucket.move_weights(self._device)
            bucket.is_offloaded = False

    def offload_state(self) -> None:
        if self._optimizer:
            self._optimizer.move_state(HOST)
        self.state_is_offloaded = True
        release_cached_memory(self._device)

    def backload_state(self) -> None:
        if self._optimizer:
            self._optimizer.move_state(self._device)
        self.state_is_offloaded = False

    def require_loaded(self, with_state: bool = False) -> None:
        """Raises TrainingError if the weights are offloaded or, `with_state`, if the optimizer state is."""
        if self.model_is_offloaded or (with_state and self.state_is_offloaded):
            part = "model" if self.model_is_offloaded else "state"
            raise TrainingError(
                f"the {part} is offloaded", advice=f"call backload_{part}() or use `with model.on_gpu():`"
            )
