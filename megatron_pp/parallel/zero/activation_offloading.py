"""`offload=activations`: what a layer saves for its backward waits in host memory."""

import contextlib
import functools
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megatron_pp.device.host_memory import Copies, CopyLane, host_buffer
from megatron_pp.model.modules.layers import Projection

_SMALLEST_BYTES = 256  # below this, a tensor is a setting or a scalar


class _Storage:
    """The memory behind one or more saved tensors, as bytes. It moves whole, so that views stay views."""

    def __init__(self, tensor: Tensor) -> None:
        self.bytes = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


class _Saved(NamedTuple):
    """What autograd holds in place of a tensor."""

    storage: _Storage
    dtype: torch.dtype
    offset: int
    shape: torch.Size
    stride: tuple[int, ...]


class OffloadedActivations:
    """A key names one forward of one layer. It is saved, offloaded, dropped, fetched and restored, in that order."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._to_host, self._to_device = device, CopyLane(device), CopyLane(device)
        self._storages: dict[Hashable, list[_Storage]] = {}
        self._moving: dict[Hashable, tuple[Copies, list[Tensor]]] = {}

    @contextlib.contextmanager
    def saving(self, key: Hashable, layer: nn.Module, hidden: Tensor, pack: Any) -> Iterator[None]:
        """Around the layer's forward. What others hold anyway stays: weights, the pack, and a stage's input."""
        storages: dict[int, _Storage] = {}
        shared = [*_tensors_in(pack), *[hidden] * hidden.is_leaf]

        @functools.cache
        def staying() -> set[int]:  # not sooner, as the layer's weights may still be on their way
            converted = (each.converted for each in layer.modules() if isinstance(each, Projection))
            tensors = (*shared, *layer.parameters(), *layer.buffers(), *_tensors_in(tuple(converted)))
            return {tensor.untyped_storage().data_ptr() for tensor in tensors}

        def save(tensor: Tensor) -> _Saved | Tensor:
            is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and tensor.device == self._device
            if not is_plain or tensor.is_conj() or tensor.untyped_storage().nbytes() < _SMALLEST_BYTES:
                return tensor.detach()
            if (address := tensor.untyped_storage().data_ptr()) in staying():
                return tensor.detach()
            storage = storages.setdefault(address, _Storage(tensor))
            return _Saved(storage, tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride())

        try:
            with torch.autograd.graph.saved_tensors_hooks(torch.compiler.disable(save), _load):
                yield
            self._storages[key] = list(storages.values())
        finally:  # autograd keeps `save`, and with it these
            storages.clear()
            shared.clear()

    def offload(self, key: Hashable) -> None:
        targets = [host_buffer(len(storage.bytes), torch.uint8, self._device) for storage in self._storages[key]]
        self._start(key, self._to_host, targets)

    def drop(self, key: Hashable) -> None:
        self._finish(key)

    def fetch(self, key: Hashable) -> None:
        targets = [torch.empty_like(storage.bytes, device=self._device) for storage in self._storages[key]]
        self._start(key, self._to_device, targets)

    def restore(self, key: Hashable) -> None:
        """From here autograd alone holds them, and frees each as the backward is done with it."""
        self._finish(key)
        del self._storages[key]

    def forget(self) -> None:
        """After a failure."""
        for copies, _ in self._moving.values():
            copies.finish()
        self._moving.clear()
        self._storages.clear()

    def _start(self, key: Hashable, lane: CopyLane, targets: list[Tensor]) -> None:
        sources = [storage.bytes for storage in self._storages[key]]
        self._moving[key] = lane.start(list(zip(targets, sources, strict=True))), targets

    def _finish(self, key: Hashable) -> None:
        copies, targets = self._moving.pop(key)
        copies.finish()
        for storage, target in zip(self._storages[key], targets, strict=True):
            storage.bytes = target


def _load(saved: _Saved | Tensor) -> Tensor:
    if isinstance(saved, Tensor):
        return saved
    memory = saved.storage.bytes
    return memory.new_empty(0, dtype=saved.dtype).set_(memory.untyped_storage(), *saved[2:])


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    for item in value if isinstance(value, tuple) else ():
        yield from _tensors_in(item)
