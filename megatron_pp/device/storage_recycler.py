"""Takes the memory from under a flat tensor and all its views, and gives it back."""

from collections import defaultdict

import torch
from torch import Tensor

from megatron_pp.utils import torch_internals


class Recycler:
    """On a CPU, what one tensor gives up goes straight to the next of its size. A GPU's allocator does that itself.

    glibc cannot put an aligned block into the hole that an equal one left, so the heap would grow with each layer.
    """

    def __init__(self) -> None:
        self._spare: defaultdict[int, list[torch.UntypedStorage]] = defaultdict(list)

    def fill(self, flat: Tensor) -> Tensor:
        """Its values are then undefined."""
        if (spare := self._take(flat.nbytes)) is not None:
            torch_internals.swap_memory(flat.untyped_storage(), spare)
        else:
            flat.untyped_storage().resize_(flat.nbytes)
        return flat

    def new_like(self, tensor: Tensor) -> Tensor:
        spare = self._take(tensor.nbytes)
        return torch.empty_like(tensor) if spare is None else tensor.new_empty(0).set_(spare).view(tensor.shape)

    def _take(self, size: int) -> torch.UntypedStorage | None:
        if self._spare[size]:
            return self._spare[size].pop()
        self.free_the_rest()  # before more is taken, so that recycling never raises the peak
        return None

    def empty(self, flat: Tensor) -> None:
        if flat.is_cpu and torch_internals.CAN_SWAP_MEMORY and flat.untyped_storage().nbytes():
            self._spare[flat.nbytes].append(torch.UntypedStorage(0, device="cpu"))
            torch_internals.swap_memory(flat.untyped_storage(), self._spare[flat.nbytes][-1])
        flat.untyped_storage().resize_(0)

    def free_the_rest(self) -> None:
        self._spare.clear()
