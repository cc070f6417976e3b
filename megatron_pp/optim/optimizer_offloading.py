"""Optimizer offloading (ZeRO-Offload): the choice of where the optimizer state lives and the update runs.

An optimizer writes its update as a `Work` function over a window, which is a slice of one bucket's shard. `OnDevice`
calls it once for each whole shard. Under `offload=optimizer`, `OnHost` keeps the state in host memory and calls it for
one window after another, overlapping the copies to and from the GPU with the CPU's arithmetic.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from megatron_pp.config.optim import OptimConfig
from megatron_pp.device.host_memory import AsyncCopies, CopyStream, host_buffer, host_bytes, host_of
from megatron_pp.distributed.process import current_place
from megatron_pp.errors import ConfigError
from megatron_pp.kernels.optimizer.update import Span
from megatron_pp.optim.weight_decay import weight_decay_of
from megatron_pp.parallel.cost_model.state_memory import WINDOW_ELEMENTS
from megatron_pp.parallel.zero.buckets import Bucket, Slot
from megatron_pp.utils.text import counted

Work = Callable[[int, slice, Tensor], Tensor | None]
"""An update. It takes a bucket's number, a window of its shard and the gradients there, and returns the values to write
back, if any.
"""


class OnDevice:
    """Keeps the state on the device, beside the gradients. A window is then a whole shard."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def new_state(self, elements: int) -> Tensor:
        return torch.zeros(elements, dtype=torch.float32, device=self.device)

    def windows(self, bucket: Bucket) -> list[slice]:
        return [slice(0, len(bucket.own_grads))]

    def run(self, work: Work, buckets: Sequence[Bucket], targets: Sequence[Tensor]) -> None:
        """Calls `work` on every window, and copies what it returns into that window of the bucket's target."""
        for number, (bucket, target) in enumerate(zip(buckets, targets, strict=True)):
            if (result := work(number, slice(0, len(target)), bucket.own_grads)) is not None:
                target.copy_(result)


class OnHost(OnDevice):
    """Keeps the state on the host. Its copies are double-buffered.

    While the CPU updates one window, the next window's gradients are copied in, and the previous results copied out.
    """

    def __init__(self, device: torch.device, buckets: Sequence[Bucket]) -> None:
        super().__init__(host_of(device))
        self._gpu = device
        self._to_host = CopyStream(device)
        self._to_device = CopyStream(device)
        self._window = min(WINDOW_ELEMENTS, max((len(bucket.own_grads) for bucket in buckets), default=0))
        self._gradient_buffers = [host_buffer(self._window, torch.float32, device) for _ in range(2)]
        self._result_buffers = [host_buffer(self._window, torch.float32, device) for _ in range(2)]

    def new_state(self, elements: int) -> Tensor:
        return host_buffer(elements, torch.float32, self._gpu, pinned=False).zero_()

    def windows(self, bucket: Bucket) -> list[slice]:
        size = len(bucket.own_grads)
        return [slice(start, min(start + self._window, size)) for start in range(0, size, self._window)]

    def run(self, work: Work, buckets: Sequence[Bucket], targets: Sequence[Tensor]) -> None:
        windows = [(number, window) for number, bucket in enumerate(buckets) for window in self.windows(bucket)]

        def fetch(index: int) -> tuple[Tensor, AsyncCopies]:
            number, window = windows[index]
            grads = self._gradient_buffers[index % 2][: window.stop - window.start]
            return grads, self._to_host.start([(grads, buckets[number].own_grads[window])])

        copies_in = deque([fetch(0)] if windows else [])
        copies_out = [AsyncCopies(())] * 2
        for index, (number, window) in enumerate(windows):
            if index + 1 < len(windows):
                copies_in.append(fetch(index + 1))
            grads, copy_in = copies_in.popleft()
            copy_in.finish_on_host()
            if (result := work(number, window, grads)) is not None:
                copies_out[index % 2].finish_on_host()
                staged = self._result_buffers[index % 2].view(targets[number].dtype)[: len(result)].copy_(result)
                copies_out[index % 2] = self._to_device.start([(targets[number][window], staged)])
        for copy_out in copies_out:
            copy_out.finish_on_host()


def require_host_room(state_bytes: int) -> None:
    """Raises ConfigError if the node's memory cannot hold `state_bytes` for each of its ranks.

    Linux would grant the memory that it lacks, and then kill the process that touches it, with no message.
    """
    ranks = current_place().local_size
    if ranks * state_bytes > host_bytes():
        raise ConfigError(
            f"model_cfg.offload=optimizer needs {ranks * state_bytes / 1e9:.3g} GB of host memory for the "
            f"{counted(ranks, 'rank')} of this node, which has {host_bytes() / 1e9:.3g}",
            advice="use more nodes, or unset any model_cfg.parallel.zero_ranks",
        )


def pieces_in(bucket: Bucket, window: slice) -> Iterator[tuple[Slot, slice]]:
    """Yields each parameter in a window of the bucket's shard, with its elements counted from the window's start."""
    for slot, _, in_shard in bucket.pieces():
        start, stop = max(in_shard.start, window.start), min(in_shard.stop, window.stop)
        if start < stop:
            yield slot, slice(start - window.start, stop - window.start)


def spans_in(bucket: Bucket, window: slice, cfg: OptimConfig) -> list[Span]:
    """Returns each parameter's elements in a window, with its weight decay."""
    return [Span(elements, weight_decay_of(cfg, slot)) for slot, elements in pieces_in(bucket, window)]
