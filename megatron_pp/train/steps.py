"""The parts of a step: training on the next batch, evaluating, and reporting."""

import contextlib
import math
import time
from typing import NamedTuple, Self

from megatron_pp.checkpoint.history import step_folder
from megatron_pp.data.read_ahead import ReadAhead
from megatron_pp.errors import TrainingError
from megatron_pp.train.callbacks import Callbacks
from megatron_pp.train.job import Job
from megatron_pp.train.loss import RunLoss
from megatron_pp.train.metrics import Metrics
from megatron_pp.train.resume import Position
from megatron_pp.train.run_data import RunData
from megatron_pp.train.saving import Saving
from megatron_pp.train.stopping import shielding_child_processes
from megatron_pp.train.stragglers import Stragglers


class Update(NamedTuple):
    loss: float
    grad_norm: float
    lr: float
    was_applied: bool


class Steps:
    """Every rank calls each method. It advances `position`, and the `Run` that callbacks see."""

    def __init__(
        self, hooks: Callbacks, data: RunData, loss: RunLoss, position: Position, saving: Saving, job: Job
    ) -> None:
        self._hooks, self._loss, self._position, self._saving, self._job = hooks, loss, position, saving, job
        self._exp, self._model = exp, model = hooks.run.experiment, hooks.run.model
        self._cfg, self._first_step = exp.trainer_cfg, position.step + 1
        self._batches = ReadAhead(data, exp.trainer_cfg)
        # A user's source may fail on any sample. Our own readers seldom do, so they save the collective, and leave
        # it to the watchdog to end the other ranks.
        self._reading = job.mesh.failing_together if exp.data_cfg.source else contextlib.nullcontext
        self._metrics, self._stragglers = Metrics(exp, model), Stragglers(exp.monitor_cfg.straggler_factor, model)

    def __enter__(self) -> Self:
        self._closing = contextlib.ExitStack()
        self._closing.enter_context(self._batches)
        self._closing.enter_context(self._stragglers)
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.close()

    def train(self, step: int) -> Update:
        self._job.watchdog.expect(f"step {step}", is_slow=step == self._first_step)
        started, lr = time.perf_counter(), self._model.lr
        with self._reading(), self._stragglers.own_work():
            batch = self._batches.train_batch(self._position.samples)
        with shielding_child_processes(), self._profiling_if_asked(step):
            loss, _ = self._loss.forward_backward(batch)
            was_applied, grad_norm, _ = self._saving.surviving_a_failed_save(self._model.optimizer_step)
        self._position.advance(self._cfg.global_batch_size, self._exp.data_cfg.seq_len, math.isfinite(grad_norm))
        run, seconds = self._hooks.run, time.perf_counter() - started
        run.step, run.loss, run.grad_norm = step, loss, grad_norm
        self._metrics.count_step(seconds)
        self._stragglers.count_step(step, seconds)
        return Update(loss, grad_norm, lr, was_applied)

    def evaluate_if_due(self, step: int) -> float | None:
        """The validation loss. None also if the validation data has no targets."""
        interval = self._cfg.eval_interval
        if not interval or (step % interval and step != self._cfg.train_iters):
            return None
        with self._reading():
            batches = self._batches.validation_batches()
        losses, compiles = [], step < self._first_step + interval
        for batch in batches:
            self._job.watchdog.expect(f"the evaluation of step {step}", is_slow=compiles)
            with shielding_child_processes():
                losses.append(self._loss.evaluate(batch))
        count = sum(loss.divisor for loss in losses)
        return sum(loss.value * loss.divisor for loss in losses) / count if count else None

    def report(self, step: int, update: Update, val_loss: float | None) -> None:
        """Tells the callbacks of the step, and of its line of metrics if it gets one."""
        is_due = step % self._cfg.log_interval == 0 or step == self._cfg.last_step
        if is_due or val_loss is not None or not update.was_applied:
            loss, grad_norm, lr, was_applied = update
            tokens = self._position.tokens
            self._hooks.on_log(self._metrics.line(step, loss, grad_norm, lr, tokens, val_loss, was_applied))
        with self._stragglers.own_work():
            self._hooks.on_step()

    def require_finite_gradients(self) -> None:
        skipped, step = self._position.skipped_in_a_row, self._position.step
        if skipped >= self._cfg.max_skipped_steps:
            raise TrainingError(
                f"the gradient was not finite for {skipped} steps in a row, up to step {step}; "
                "lower optim_cfg.lr, lengthen the warm-up, or set model_cfg.check_nan=true to find the layer"
            )

    def _profiling_if_asked(self, step: int) -> contextlib.AbstractContextManager[None]:
        if step in (self._cfg.profile_steps or ()):
            return self._model.profile(step_folder(self._job.folder.path / "profile", step))
        return contextlib.nullcontext()
