"""Provides fake kernels that are planted in the table beside a CPU's own, and a clock that only they advance."""

import contextlib
import logging
from types import SimpleNamespace

import pytest

from megatron_pp.autotune import autotuner, measure
from megatron_pp.autotune.table import TABLE, update
from megatron_pp.autotune.table.rows import Kernel, ready
from megatron_pp.kernels.attention.packed_attention import AttentionKernel
from megatron_pp.kernels.attention.registry import FORMS
from megatron_pp.parallel.partition.pipeline_stages import Workload

SMALL = Workload(seq_len=200, micro_batches=1)
TILED = FORMS["tiled"]


class Plot:
    """The state that `planted` yields. `seconds` is the timer's clock, and `wall` is that of the time limit."""

    def __init__(self, patch):
        self.patch, self.log, self.seconds, self.wall = patch, [], 0.0, 0.0

    @property
    def warnings(self):
        return [line for line in self.log if line.startswith("WARNING")]

    def taking(self, seconds, function):
        """Wraps a function so that it takes `seconds` on the timer's clock, which may depend on its arguments."""

        def timed(*args, **kwargs):
            self.seconds += seconds(*args) if callable(seconds) else seconds
            return function(*args, **kwargs)

        return timed

    def attention(self, name, form=TILED, forward=1, backward=1, needs=()):
        timed = form._replace(forward=self.taking(forward, form.forward), backward=self.taking(backward, form.backward))
        self.patch.setitem(FORMS, name, timed)
        self.patch.setitem(TABLE["attention"].kernels, name, Kernel(ready(AttentionKernel(name, name)), needs))

    def time_a_call(self, run):
        before = self.seconds
        run()
        return self.seconds - before


@contextlib.contextmanager
def planted(with_clock=True):
    """Yields a `Plot`. The CPU's usual attention takes 2 s, so that a planted one wins if it passes its check."""
    logger, handler = logging.getLogger("megatron_pp"), logging.Handler()
    with pytest.MonkeyPatch.context() as patch:
        plot, level = Plot(patch), logger.level
        handler.emit = lambda record: plot.log.append(f"{record.levelname}: {record.getMessage()}")
        patch.setattr(logger, "handlers", [handler])
        patch.setattr(update, "_UPDATED_ELEMENTS", 1 << 13)  # only a real clock needs more than the cache holds
        plot.attention("tiled", forward=2, backward=2)
        if with_clock:
            patch.setattr(measure, "timer_for", lambda _: plot.time_a_call)
            patch.setattr(autotuner, "time", SimpleNamespace(monotonic=lambda: plot.wall))
        logger.setLevel(logging.INFO)
        try:
            yield plot
        finally:
            logger.setLevel(level)
