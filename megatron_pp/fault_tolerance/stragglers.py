"""Detects stragglers: ranks that are slower than their peers, and so hold the whole job up.

Step time cannot show one, since all ranks wait for the slowest. So each rank times only its own work: the forward
passes of its stages, the wait for its batch, and its callbacks. Every `WINDOW` steps, the ranks all-reduce a histogram
of their median times, whose size does not depend on the job's. Each rank then compares its own time with that
histogram, and rank 0 logs the warnings.
"""

import contextlib
import logging
import statistics
import time
from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import Tensor

from megatron_pp.device.accelerator import now_on, seconds_between, to_device
from megatron_pp.fault_tolerance.watchdog.abort_reasons import Member
from megatron_pp.packed_model import PackedModel, internals_of

logger = logging.getLogger(__name__)

WINDOW = 10
_RECOVERY_STEPS = 1000  # a rank that is slow on and off is named once
_MIN_DELAY_SHARE = 0.1  # a delay below this share of a step gets no warning
_BINS_PER_OCTAVE = 32
_BIN_SECONDS = 2 ** torch.arange(-14, 14, 1 / _BINS_PER_OCTAVE, dtype=torch.float64)


class StragglerDetector:
    """A context manager that times this rank's own work, and warns if it takes `factor` times as long as expected."""

    def __init__(self, factor: float | None, model: PackedModel) -> None:
        self._factor = factor if model.mesh.world_size > 1 else None
        self._model = model
        self._me = Member.me(model.mesh.rank)
        self._forward_times: list[Any] = []
        """The start and the end of each forward pass of this step."""
        self._host_seconds = 0.0
        self._own_seconds: list[float] = []
        self._step_seconds: list[float] = []
        self._best = torch.full((model.mesh.pp,), torch.inf, dtype=torch.float64)
        """For each pipeline rank, this is the lowest median time of own work that any window has had."""
        self._last_slow = -_RECOVERY_STEPS

    def __enter__(self) -> Self:
        stages = internals_of(self._model).rank_model.stages.values() if self._factor else ()
        self._hooks = [stage.register_forward_pre_hook(self._record_time) for stage in stages]
        self._hooks += [stage.register_forward_hook(self._record_time) for stage in stages]
        return self

    def __exit__(self, *_: object) -> None:
        for hook in self._hooks:
            hook.remove()

    def _record_time(self, *_: object) -> None:
        if torch.is_grad_enabled():  # evaluation does not count
            self._forward_times.append(now_on(self._model.mesh.device))

    @contextlib.contextmanager
    def own_work(self) -> Iterator[None]:
        """Counts the body's time on the host as this rank's own work."""
        started = time.perf_counter()
        yield
        self._host_seconds += time.perf_counter() - started

    def start_over(self) -> None:
        """Forgets the earlier times. Call it when the batch's shape changes, since they no longer compare."""
        self._best.fill_(torch.inf)
        self._own_seconds, self._step_seconds = [], []

    def count_step(self, step: int, seconds: float) -> None:
        """Records a step that took `seconds`, and checks for stragglers at the end of a window. All ranks call it."""
        if self._factor is None:
            return
        forward_seconds = sum(map(seconds_between, self._forward_times[::2], self._forward_times[1::2]))
        self._own_seconds.append(self._host_seconds + forward_seconds)
        self._step_seconds.append(seconds)
        self._forward_times = []
        self._host_seconds = 0.0
        if len(self._own_seconds) == WINDOW:
            warning = self._warning_if_slow(statistics.median(self._own_seconds), step, self._factor)
            mesh = self._model.mesh
            if any(mesh.all_reduce_max(warning is not None)):
                for text in filter(None, mesh.gather_object(warning)):
                    logger.warning("%s", text)
            self._own_seconds, self._step_seconds = [], []

    def _warning_if_slow(self, taken: float, step: int, factor: float) -> str | None:
        """Returns a warning if this rank has newly become slow. Every rank calls it.

        Pipeline stages differ in cost, so a rank is compared with the best time of the ranks that have the same stages.
        """
        mesh = self._model.mesh
        counts = torch.zeros(mesh.pp, len(_BIN_SECONDS), dtype=torch.int32)
        counts[mesh.pp_rank, int((_BIN_SECONDS - taken).abs().argmin())] = 1
        counts = mesh.sum(to_device(counts, mesh.device)).cpu()
        self._best = self._best.minimum(torch.stack([_median_low(_BIN_SECONDS, row) for row in counts]))
        # A job that slows down as a whole has no straggler.
        job_slowdown = _median_low((_BIN_SECONDS / self._best[:, None]).flatten(), counts.flatten())
        expected = float(job_slowdown * self._best[mesh.pp_rank])
        if taken <= max(factor * expected, expected + _MIN_DELAY_SHARE * statistics.median(self._step_seconds)):
            return None
        is_new = step - self._last_slow >= _RECOVERY_STEPS
        self._last_slow = step
        details = f"up to step {step} its own work took {taken:.3g} s a step instead of {expected:.3g}"
        return f"{self._me} is straggling: {details}" if is_new else None


def _median_low(values: Tensor, counts: Tensor) -> Tensor:
    """Returns the low median of a histogram in which each of `values` occurs `counts` times."""
    values, order = values.sort()
    return values[torch.searchsorted(counts[order].cumsum(0), (counts.sum() + 1) // 2)]
