"""Logs the norms of each layer's weights, gradients and update."""

from typing import Any

from megatron_pp.train.callbacks.base import Callback, Run


class LayerStats(Callback):
    """Every rank has one. An update clears the gradients, so the model must know before the step to measure it."""

    def __init__(self, interval: int) -> None:
        self._interval = interval

    def on_start(self, run: Run) -> None:
        self.on_step(run)

    def on_step(self, run: Run) -> None:
        if (run.step + 1) % self._interval == 0:
            run.model.start_layer_norms()

    def on_log(self, run: Run, metrics: dict[str, Any]) -> None:
        if run.step % self._interval == 0:
            metrics.update(run.model.finish_layer_norms())

    def on_end(self, run: Run) -> None:
        """The caller may go on training the model, which should not measure a step that nobody reports."""
        run.model.cancel_layer_norms()
