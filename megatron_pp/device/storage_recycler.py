"""Frees and reallocates the storage of a flat tensor while its views stay valid, as FSDP needs for resharding."""

from collections import defaultdict

import torch
from torch import Tensor

from megatron_pp.utils import torch_internals


class StorageRecycler:
    """A pool that hands the storage freed by one CPU tensor straight to the next tensor of the same size.

    A GPU's caching allocator does that by itself. glibc cannot put an aligned block into the hole that an equal one
    left, so without the pool the heap would grow with each layer.
    """

    def __init__(self) -> None:
        self._spare: defaultdict[int, list[torch.UntypedStorage]] = defaultdict(list)

    def fill(self, flat: Tensor) -> Tensor:
        """Gives storage back to a tensor that `empty` freed, and returns the tensor. Its values are undefined."""
        if (spare := self._take(flat.nbytes)) is not None:
            torch_internals.swap_memory(flat.untyped_storage(), spare)
        else:
            flat.untyped_storage().resize_(flat.nbytes)
        return flat

    def new_like(self, tensor: Tensor) -> Tensor:
        """Does what `torch.empty_like` does, with pooled storage if there is some of the right size."""
        spare = self._take(tensor.nbytes)
        return torch.empty_like(tensor) if spare is None else tensor.new_empty(0).set_(spare).view(tensor.shape)

    def _take(self, size: int) -> torch.UntypedStorage | None:
        if self._spare[size]:
            return self._spare[size].pop()
        self.clear_pool()  # before more is taken, so that recycling never raises the peak
        return None

    def empty(self, flat: Tensor) -> None:
        """Frees the storage of a tensor and of all its views. On a CPU, the storage goes into the pool."""
        if flat.is_cpu and torch_internals.CAN_SWAP_MEMORY and flat.untyped_storage().nbytes():
            self._spare[flat.nbytes].append(torch.UntypedStorage(0, device="cpu"))
            torch_internals.swap_memory(flat.untyped_storage(), self._spare[flat.nbytes][-1])
        flat.untyped_storage().resize_(0)

    def clear_pool(self) -> None:
        """Releases all storage in the pool."""
        self._spare.clear()
