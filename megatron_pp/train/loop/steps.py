"""The parts of a step: training on the next batch, evaluating, and reporting."""

import contextlib
import functools
import math
import time
from typing import Self

from megatron_pp.checkpoint.step_folders import step_folder
from megatron_pp.data.loader.prefetch import ReadAhead
from megatron_pp.errors import TrainingError
from megatron_pp.fault_tolerance.sdc.detector import SDCDetector
from megatron_pp.fault_tolerance.sdc.step_retry import StepRetry
from megatron_pp.fault_tolerance.signals import shielding_child_processes
from megatron_pp.fault_tolerance.stragglers import Stragglers
from megatron_pp.optim.distributed_optimizer import StepResult
from megatron_pp.train.callbacks.base import Callbacks
from megatron_pp.train.loop.loss import MeanLoss, RunLoss
from megatron_pp.train.loop.metrics import Metrics, Update
from megatron_pp.train.loop.saving import Saving
from megatron_pp.train.loop.validation import Batch, score
from megatron_pp.train.startup.run_data import NamedSets, RunData
from megatron_pp.train.startup.start import Start
from megatron_pp.train.state.job import Job


class Steps:
    """Every rank calls each method. It advances the position of `start`, and the `Run` that callbacks see."""

    def __init__(
        self, hooks: Callbacks, data: RunData, named: NamedSets, loss: RunLoss, start: Start, saving: Saving, job: Job
    ) -> None:
        self._hooks, self._named, self._loss, self._saving, self._job = hooks, named, loss, saving, job
        self._position, self._batch_schedule = start.position, start.batch_schedule
        self._exp, self._model = exp, model = hooks.run.experiment, hooks.run.model
        self._cfg, self._batches = exp.trainer_cfg, ReadAhead(data, exp.trainer_cfg, start.batch_schedule)
        self._trained_shape: tuple[int, int] | None = None
        self._evaluated_length: int | None = None
        """Of the last step and the last evaluation. One that differs may compile, or search for a schedule."""
        # A user's source or a store may fail on any sample. Local files seldom do, so they save the collective, and
        # leave it to the watchdog to end the other ranks.
        may_fail = exp.data_cfg.source or exp.data_cfg.reads_urls
        self._reading = job.mesh.sync_errors if may_fail else contextlib.nullcontext
        self._metrics, self._stragglers = Metrics(exp, model), Stragglers(exp.monitor_cfg.straggler_factor, model)
        self._sdc = SDCDetector(model) if exp.trainer_cfg.replay_interval else None
        self._retry = StepRetry(model, self._sdc, job.watchdog.expect) if self._sdc else None
        self._has_unchecked_steps = False

    def __enter__(self) -> Self:
        self._closing = contextlib.ExitStack()
        self._closing.enter_context(self._batches)
        self._closing.enter_context(self._stragglers)
        if self._sdc:
            self._closing.enter_context(self._sdc.non_finite)
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        """Steps that end early, as for a signal or a loss spike, end with an SDC check too."""
        with self._closing:
            if kind is None and self._has_unchecked_steps:
                self._check_for_sdc()

    def train(self, step: int) -> Update:
        if step in self._batch_schedule.skipped:
            self._job.watchdog.expect(f"step {step}")
            update = Update(math.nan, math.nan, math.nan, was_applied=False, had_a_pass=False)
        else:
            update = self._update(step)
        self._position.advance(self._batch_schedule)
        self._has_unchecked_steps = True
        run = self._hooks.run
        run.step, run.loss, run.grad_norm = step, update.loss, update.grad_norm
        return update

    def _update(self, step: int) -> Update:
        shape = len(self._batch_schedule.samples_of(step)), self._batch_schedule.seq_len_of(step)
        is_new_shape, self._trained_shape = shape != self._trained_shape, shape
        self._job.watchdog.expect(f"step {step}", is_slow=is_new_shape)
        if is_new_shape:
            self._stragglers.start_over()
        started, lr = time.perf_counter(), self._model.lr
        with self._reading(), self._stragglers.own_work():
            batch = self._batches.train_batch(step)
        with shielding_child_processes(), self._profiling_if_asked(step):
            loss, (was_applied, grad_norm, _) = self._pass_and_update(step, batch)
        self._position.skipped_in_a_row = 0 if math.isfinite(grad_norm) else self._position.skipped_in_a_row + 1
        seconds = time.perf_counter() - started
        self._metrics.count_step(seconds, *shape)
        self._stragglers.count_step(step, seconds)
        return Update(loss, grad_norm, lr, was_applied)

    def _pass_and_update(self, step: int, batch: Batch) -> tuple[float, StepResult]:
        def forward_backward() -> float:
            return self._loss.forward_backward(batch).value

        def update() -> StepResult:
            return self._saving.surviving_a_failed_save(self._model.optimizer_step)

        return self._retry.step(step, forward_backward, update) if self._retry else (forward_backward(), update())

    def evaluate_if_due(self, step: int) -> dict[str, float]:
        """The scores, under their names in metrics.jsonl. Data without targets gives none."""
        interval, scores = self._cfg.eval_interval, {}
        if not interval or (step % interval and step != self._cfg.train_iters):
            return {}
        length = self._batch_schedule.seq_len_of(step)
        evaluate = functools.partial(self._evaluate, step, length != self._evaluated_length)
        self._evaluated_length = length
        with self._reading():
            batches = self._batches.held_out_batches(step)
        if found := score(batches, evaluate, None, self._job.mesh):
            scores["val_loss"] = found.loss
        for name, named_set in self._named.sets.items():
            with self._reading():
                batches = self._batches.batches_of(named_set)
            if found := score(batches, evaluate, self._named.token_bytes, self._job.mesh):
                scores[f"val_loss/{name}"] = found.loss
                scores |= {} if found.bits_per_byte is None else {f"val_bpb/{name}": found.bits_per_byte}
        return scores

    def _evaluate(self, step: int, may_compile: bool, batch: Batch) -> MeanLoss:
        self._job.watchdog.expect(f"the evaluation of step {step}", is_slow=may_compile)
        with shielding_child_processes():
            return self._loss.evaluate(batch)

    def report(self, step: int, update: Update, scores: dict[str, float]) -> None:
        """Tells the callbacks of the step, and of its line of metrics if it gets one. Then runs any SDC check."""
        intervals = self._cfg.log_interval, self._exp.monitor_cfg.layer_stats_interval
        is_due = any(interval and step % interval == 0 for interval in intervals) or step == self._cfg.last_step
        if is_due or scores or not update.was_applied:
            self._hooks.on_log(self._metrics.line(step, update, self._position.tokens, scores))
        with self._stragglers.own_work():
            self._hooks.on_step()
        # Last in the step, so that it covers the weights that the step's checkpoint gets.
        if self._cfg.replay_interval and (step % self._cfg.replay_interval == 0 or step == self._cfg.last_step):
            self._check_for_sdc()

    def _check_for_sdc(self) -> None:
        if self._sdc:
            step = self._position.step
            self._job.watchdog.expect(f"the SDC check after step {step}")
            with shielding_child_processes():
                self._sdc.check(step)
            self._position.checked_step, self._has_unchecked_steps = step, False

    def require_finite_gradients(self) -> None:
        skipped, step = self._position.skipped_in_a_row, self._position.step
        if skipped >= self._cfg.max_skipped_steps:
            raise TrainingError(
                f"the gradient was not finite for {skipped} steps in a row, up to step {step}",
                advice="lower optim_cfg.lr, lengthen the warm-up, or set model_cfg.check_nan=true to find the layer",
            )

    def _profiling_if_asked(self, step: int) -> contextlib.AbstractContextManager[None]:
        if step in (self._cfg.profile_steps or ()):
            return self._model.profile(step_folder(self._job.folder.path / "profile", step))
        return contextlib.nullcontext()
