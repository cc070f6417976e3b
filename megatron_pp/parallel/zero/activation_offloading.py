"""Activation offloading (`offload=activations`): what a layer saves for its backward waits in host memory."""

import contextlib
import functools
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megatron_pp.device.host_memory import AsyncCopies, CopyStream, host_buffer
from megatron_pp.model.modules.layers import Projection

_SMALLEST_BYTES = 256  # below this, a tensor is a setting or a scalar


class _Storage:
    """The memory behind one or more saved tensors, as bytes. It is copied in one piece, so that views stay views."""

    def __init__(self, tensor: Tensor) -> None:
        self.bytes = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


class _Saved(NamedTuple):
    """The record that autograd keeps in place of a saved tensor, and from which `_load` rebuilds it."""

    storage: _Storage
    dtype: torch.dtype
    offset: int
    shape: torch.Size
    stride: tuple[int, ...]


class OffloadedActivations:
    """The activations of a pass that are on the host, or on their way there or back.

    A key names one forward of one layer. For each key, call `saving`, `offload`, `drop`, `fetch` and `restore`, in that
    order.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._to_host = CopyStream(device)
        self._to_device = CopyStream(device)
        self._storages: dict[Hashable, list[_Storage]] = {}
        self._in_flight: dict[Hashable, tuple[AsyncCopies, list[Tensor]]] = {}

    @contextlib.contextmanager
    def saving(self, key: Hashable, layer: nn.Module, hidden: Tensor, pack: Any) -> Iterator[None]:
        """Records the tensors that autograd saves while the body runs the layer's forward.

        Tensors that stay on the device anyway are left out: the weights, the pack, and the stage's input.
        """
        storages: dict[int, _Storage] = {}
        shared = list(_tensors_in(pack))
        if hidden.is_leaf:  # it is the stage's input
            shared.append(hidden)

        @functools.cache
        def staying() -> set[int]:
            """Returns the addresses that are not offloaded. It runs late, once the layer's weights have arrived."""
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
        finally:  # autograd keeps `save` alive, which would keep these tensors alive too
            storages.clear()
            shared.clear()

    def offload(self, key: Hashable) -> None:
        """Starts to copy the activations to the host."""
        targets = [host_buffer(len(storage.bytes), torch.uint8, self._device) for storage in self._storages[key]]
        self._start(key, self._to_host, targets)

    def drop(self, key: Hashable) -> None:
        """Waits for the copy to the host, and frees the activations on the device."""
        self._finish(key)

    def fetch(self, key: Hashable) -> None:
        """Starts to copy the activations back to the device."""
        targets = [torch.empty_like(storage.bytes, device=self._device) for storage in self._storages[key]]
        self._start(key, self._to_device, targets)

    def restore(self, key: Hashable) -> None:
        """Waits for the copy to the device. Then only autograd holds the tensors, and frees each after its use."""
        self._finish(key)
        del self._storages[key]

    def forget(self) -> None:
        """Waits for any copies in flight and discards all activations, such as those left by a failed pass."""
        for copies, _ in self._in_flight.values():
            copies.finish()
        self._in_flight.clear()
        self._storages.clear()

    def _start(self, key: Hashable, lane: CopyStream, targets: list[Tensor]) -> None:
        sources = [storage.bytes for storage in self._storages[key]]
        self._in_flight[key] = lane.start(list(zip(targets, sources, strict=True))), targets

    def _finish(self, key: Hashable) -> None:
        copies, targets = self._in_flight.pop(key)
        copies.finish()
        for storage, target in zip(self._storages[key], targets, strict=True):
            storage.bytes = target


def _load(saved: _Saved | Tensor) -> Tensor:
    if isinstance(saved, Tensor):
        return saved
    memory = saved.storage.bytes
    return memory.new_empty(0, dtype=saved.dtype).set_(
        memory.untyped_storage(), saved.offset, saved.shape, saved.stride
    )


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _tensors_in(item)
