"""Warns when the loss jumps."""

import logging
import math
import shlex
import statistics
from collections import deque

from megatron_pp.train.callbacks import Callback, Run

logger = logging.getLogger(__name__)

_WINDOW, _LEAST_HISTORY = 50, 10
_LEAST_RISE = 0.1  # a large batch has so little noise that harmless ripples would count
_SIGMAS_IN_A_MEDIAN_DEVIATION = 1.4826


class LossSpikes(Callback):
    """Compares with the recent median, so that one spike does not hide the next. A long spike gets one warning."""

    def __init__(self, sigmas: float | None) -> None:
        self._sigmas, self._in_spike = sigmas, False
        self._recent: deque[float] = deque(maxlen=_WINDOW)

    def on_step(self, run: Run) -> None:
        # Steps that are not finite are reported as skipped, and a loss of 0 means a batch with no targets.
        if self._sigmas is None or run.rank or not 0 < run.loss < math.inf:
            return
        if len(self._recent) >= _LEAST_HISTORY:
            usual = statistics.median(self._recent)
            sigma = _SIGMAS_IN_A_MEDIAN_DEVIATION * statistics.median(abs(loss - usual) for loss in self._recent)
            is_high = run.loss - usual > max(self._sigmas * sigma, _LEAST_RISE * usual)
            if is_high and not self._in_spike:
                logger.warning(
                    "loss spike at step %d: %.4f after a recent median of %.4f, with gradient norm %.3g; "
                    "`megatron-pp data %s --step %d` shows its text",
                    *(run.step, run.loss, usual, run.grad_norm, shlex.quote(str(run.output_dir)), run.step),
                )
            self._in_spike = is_high
        self._recent.append(run.loss)
