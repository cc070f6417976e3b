"""Where an update runs: on the device, or under `offload=optimizer` on the host, a window of each shard at a time."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from megatron_pp.config.optim import OptimConfig
from megatron_pp.device.host_memory import Copies, CopyLane, host_buffer, host_bytes, host_of
from megatron_pp.distributed.process import current_place
from megatron_pp.errors import ConfigError
from megatron_pp.kernels.optimizer.update import Span
from megatron_pp.optim.weight_decay import weight_decay_of
from megatron_pp.parallel.cost_model.state_memory import WINDOW_ELEMENTS
from megatron_pp.parallel.zero.buckets import Bucket, Slot

Work = Callable[[int, slice, Tensor], Tensor | None]
"""Takes a bucket's number, a window of its shard, and the gradients there. Returns the values to write back, if any."""


class OnDevice:
    """The state lies beside the gradients, so a window is a whole shard."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def new_state(self, elements: int) -> Tensor:
        return torch.zeros(elements, dtype=torch.float32, device=self.device)

    def windows(self, bucket: Bucket) -> list[slice]:
        return [slice(0, len(bucket.own_grads))]

    def run(self, work: Work, buckets: Sequence[Bucket], targets: Sequence[Tensor]) -> None:
        """What `work` returns for a bucket goes into the same window of its target."""
        for number, (bucket, target) in enumerate(zip(buckets, targets, strict=True)):
            if (result := work(number, slice(0, len(target)), bucket.own_grads)) is not None:
                target.copy_(result)


class OnHost(OnDevice):
    """While the host works on one window, the next one's gradients arrive and the last one's results leave."""

    def __init__(self, device: torch.device, buckets: Sequence[Bucket]) -> None:
        super().__init__(host_of(device))
        self._card, self._to_host, self._to_device = device, CopyLane(device), CopyLane(device)
        self._window = min(WINDOW_ELEMENTS, max((len(bucket.own_grads) for bucket in buckets), default=0))
        self._arriving, self._leaving = (
            [host_buffer(self._window, torch.float32, device) for _ in range(2)] for _ in range(2)
        )

    def new_state(self, elements: int) -> Tensor:
        return host_buffer(elements, torch.float32, self._card, pinned=False).zero_()

    def windows(self, bucket: Bucket) -> list[slice]:
        size = len(bucket.own_grads)
        return [slice(start, min(start + self._window, size)) for start in range(0, size, self._window)]

    def run(self, work: Work, buckets: Sequence[Bucket], targets: Sequence[Tensor]) -> None:
        windows = [(number, window) for number, bucket in enumerate(buckets) for window in self.windows(bucket)]

        def fetch(turn: int) -> tuple[Tensor, Copies]:
            number, window = windows[turn]
            grads = self._arriving[turn % 2][: window.stop - window.start]
            return grads, self._to_host.start([(grads, buckets[number].own_grads[window])])

        arrivals, departures = deque([fetch(0)] if windows else []), [Copies(())] * 2
        for turn, (number, window) in enumerate(windows):
            if turn + 1 < len(windows):
                arrivals.append(fetch(turn + 1))
            grads, arrival = arrivals.popleft()
            arrival.finish_on_host()
            if (result := work(number, window, grads)) is not None:
                departures[turn % 2].finish_on_host()
                staged = self._leaving[turn % 2].view(targets[number].dtype)[: len(result)].copy_(result)
                departures[turn % 2] = self._to_device.start([(targets[number][window], staged)])
        for departure in departures:
            departure.finish_on_host()


def require_host_room(state_bytes: int) -> None:
    """Linux grants memory that it lacks, and then kills the process that touches it, with no message."""
    ranks = current_place().local_size
    if ranks * state_bytes > host_bytes():
        raise ConfigError(
            f"model_cfg.offload=optimizer needs {ranks * state_bytes / 1e9:.3g} GB of host memory for the {ranks} "
            f"rank{'s' * (ranks > 1)} of this node, which has {host_bytes() / 1e9:.3g}",
            advice="use more nodes, or unset any model_cfg.parallel.zero_ranks",
        )


def pieces_in(bucket: Bucket, window: slice) -> Iterator[tuple[Slot, slice]]:
    """The elements of each parameter in a window of the bucket's shard, counted from the window's start."""
    for slot, _, in_shard in bucket.pieces():
        start, stop = max(in_shard.start, window.start), min(in_shard.stop, window.stop)
        if start < stop:
            yield slot, slice(start - window.start, stop - window.start)


def spans_in(bucket: Bucket, window: slice, cfg: OptimConfig) -> list[Span]:
    return [Span(elements, weight_decay_of(cfg, slot)) for slot, elements in pieces_in(bucket, window)]
