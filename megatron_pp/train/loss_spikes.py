"""Tells when the loss has jumped, and warns of it."""

import logging
import math
import shlex
import statistics
from collections import deque
from collections.abc import Sequence

from megatron_pp.train.callbacks import Callback, Run

logger = logging.getLogger(__name__)

WINDOW, _LEAST_HISTORY = 50, 10
_LEAST_RISE = 0.1  # a large batch has so little noise that harmless ripples would count
_SIGMAS_IN_A_MEDIAN_DEVIATION = 1.4826


def is_high(loss: float, recent: Sequence[float], sigmas: float) -> bool:
    """Compares with the recent median, so that one spike does not hide the next. A NaN is high."""
    if len(recent) < _LEAST_HISTORY:
        return False
    usual = statistics.median(recent)
    sigma = _SIGMAS_IN_A_MEDIAN_DEVIATION * statistics.median(abs(each - usual) for each in recent)
    return not loss - usual <= max(sigmas * sigma, _LEAST_RISE * abs(usual))


class LossSpikes(Callback):
    """A long spike gets one warning."""

    def __init__(self, sigmas: float | None) -> None:
        self._sigmas, self._in_spike = sigmas, False
        self._recent: deque[float] = deque(maxlen=WINDOW)

    def on_step(self, run: Run) -> None:
        # Steps that are not finite are reported as skipped, and a loss of 0 means a batch with no targets.
        if self._sigmas is None or run.rank or not 0 < run.loss < math.inf:
            return
        was_in_spike, self._in_spike = self._in_spike, is_high(run.loss, self._recent, self._sigmas)
        if self._in_spike and not was_in_spike:
            logger.warning(
                "loss spike at step %d: %.4f after a recent median of %.4f, with gradient norm %.3g; "
                "`megatron-pp data %s --step %d` shows its text",
                *(run.step, run.loss, statistics.median(self._recent), run.grad_norm),
                *(shlex.quote(str(run.output_dir)), run.step),
            )
        self._recent.append(run.loss)

    def on_rollback(self, run: Run) -> None:
        self._in_spike = False
        self._recent.clear()
