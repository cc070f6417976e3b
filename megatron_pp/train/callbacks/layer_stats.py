"""Logs the norms of each layer's weights, gradients and update."""

from typing import Any

from megatron_pp.optim.layer_norms import LayerNorms
from megatron_pp.packed_model import PackedModel, internals_of, optimizer_of
from megatron_pp.train.callbacks.base import Callback, Run


class LayerStats(Callback):
    """Adds the norms to the metrics every `interval` steps. Every rank has one.

    The optimizer step clears the gradients, so the model must be told before a step that it is to be measured.
    """

    def __init__(self, interval: int) -> None:
        self._interval = interval

    def on_start(self, run: Run) -> None:
        self.on_step(run)

    def on_step(self, run: Run) -> None:
        if (run.step + 1) % self._interval == 0:
            start_layer_norms(run.model)

    def on_log(self, run: Run, metrics: dict[str, Any]) -> None:
        if run.step % self._interval == 0:
            metrics.update(finish_layer_norms(run.model))

    def on_end(self, run: Run) -> None:
        """Cancels a pending measurement, since the caller may go on training the model, and nobody would report it."""
        optimizer_of(run.model).layer_norms = None


def start_layer_norms(model: PackedModel) -> None:
    """Makes the model's next `optimizer_step` measure each layer's gradient and update."""
    outline = internals_of(model).rank_model.outline
    trained = (name for name in outline.shapes if name in outline.trained)
    optimizer_of(model).layer_norms = LayerNorms(trained, model.mesh)


def finish_layer_norms(model: PackedModel) -> dict[str, float]:
    """Returns what `start_layer_norms` asked for, and the norms of the weights, by their keys in the metrics."""
    optimizer = optimizer_of(model)
    norms, optimizer.layer_norms = optimizer.layer_norms, None
    assert norms is not None
    return norms.finish(optimizer.masters)
