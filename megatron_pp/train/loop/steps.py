"""The parts of one training step: the passes and optimizer step, validation, logging, and the SDC check.

An SDC check looks for silent data corruption, which is a GPU that computes wrong results without reporting an error.
"""

import contextlib
import functools
import math
import time
from typing import Self

from megatron_pp.checkpoint.step_folders import step_folder
from megatron_pp.data.loader.prefetch import Prefetcher
from megatron_pp.errors import TrainingError
from megatron_pp.fault_tolerance.sdc.detector import SDCDetector
from megatron_pp.fault_tolerance.sdc.step_retry import StepRetry
from megatron_pp.fault_tolerance.signals import shielding_child_processes
from megatron_pp.fault_tolerance.stragglers import StragglerDetector
from megatron_pp.optim.distributed_optimizer import StepResult
from megatron_pp.train.callbacks.base import Callbacks
from megatron_pp.train.loop.loss import MeanLoss, RunLoss
from megatron_pp.train.loop.metrics import Metrics, StepOutcome
from megatron_pp.train.loop.saving import Checkpointer
from megatron_pp.train.loop.validation import Batch, score
from megatron_pp.train.startup.run_data import NamedSets, RunData
from megatron_pp.train.startup.start import Start
from megatron_pp.train.state.job import Job


class StepRunner:
    """Runs the parts of each step. Every rank calls each method.

    It advances the training state of `start`, and updates the `Run` that callbacks see.
    """

    def __init__(
        self,
        callbacks: Callbacks,
        data: RunData,
        named_sets: NamedSets,
        loss: RunLoss,
        start: Start,
        checkpointer: Checkpointer,
        job: Job,
    ) -> None:
        exp, model = callbacks.run.experiment, callbacks.run.model
        self._exp = exp
        self._cfg = exp.trainer_cfg
        self._model = model
        self._callbacks = callbacks
        self._named_sets = named_sets
        self._loss = loss
        self._checkpointer = checkpointer
        self._job = job
        self._state = start.training_state
        self._batch_schedule = start.batch_schedule
        self._batches = Prefetcher(data, exp.trainer_cfg, start.batch_schedule)
        self._trained_shape: tuple[int, int] | None = None
        """The batch size and sequence length of the last step. A new shape may compile, or search for a schedule."""
        self._evaluated_length: int | None = None
        """The sequence length of the last evaluation. A new length may be slow for the same reasons."""
        # A data plug-in or an object store may fail on any sample, so the ranks exchange errors after each read. Local
        # files seldom fail, so they do without that collective, and leave it to the watchdog to end the other ranks.
        may_fail = exp.data_cfg.source or exp.data_cfg.reads_urls
        self._reading = job.mesh.sync_errors if may_fail else contextlib.nullcontext
        self._metrics = Metrics(exp, model)
        self._stragglers = StragglerDetector(exp.monitor_cfg.straggler_factor, model)
        self._sdc = SDCDetector(model) if exp.trainer_cfg.replay_interval else None
        self._retry = StepRetry(model, self._sdc, job.watchdog.expect) if self._sdc else None
        self._has_unchecked_steps = False

    def __enter__(self) -> Self:
        self._exit_stack = contextlib.ExitStack()
        self._exit_stack.enter_context(self._batches)
        self._exit_stack.enter_context(self._stragglers)
        if self._sdc:
            self._exit_stack.enter_context(self._sdc.non_finite)
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        """Runs a last SDC check if the steps end early without an error, as for a signal or a loss spike."""
        with self._exit_stack:
            if kind is None and self._has_unchecked_steps:
                self._check_for_sdc()

    def train(self, step: int) -> StepOutcome:
        """Trains on the step's batch, unless the step is to be skipped, and advances the training state."""
        if step in self._batch_schedule.skipped:
            self._job.watchdog.expect(f"step {step}")
            outcome = StepOutcome(math.nan, math.nan, math.nan, was_applied=False, ran_forward_backward=False)
        else:
            outcome = self._train_on_batch(step)
        self._state.advance(self._batch_schedule)
        self._has_unchecked_steps = True
        run = self._callbacks.run
        run.step, run.loss, run.grad_norm = step, outcome.loss, outcome.grad_norm
        return outcome

    def _train_on_batch(self, step: int) -> StepOutcome:
        shape = len(self._batch_schedule.samples_of(step)), self._batch_schedule.seq_len_of(step)
        is_new_shape = shape != self._trained_shape
        self._trained_shape = shape
        self._job.watchdog.expect(f"step {step}", is_slow=is_new_shape)
        if is_new_shape:
            self._stragglers.start_over()
        started = time.perf_counter()
        lr = self._model.lr
        with self._reading(), self._stragglers.own_work():
            batch = self._batches.train_batch(step)
        with shielding_child_processes(), self._profiling_if_asked(step):
            loss, result = self._forward_backward_and_step(step, batch)
        if math.isfinite(result.grad_norm):
            self._state.skipped_in_a_row = 0
        else:
            self._state.skipped_in_a_row += 1
        seconds = time.perf_counter() - started
        self._metrics.count_step(seconds, *shape)
        self._stragglers.count_step(step, seconds)
        return StepOutcome(loss, result.grad_norm, lr, was_applied=result.success)

    def _forward_backward_and_step(self, step: int, batch: Batch) -> tuple[float, StepResult]:
        """Runs the forward and backward passes and the optimizer step. Returns the loss, and the optimizer's result."""

        def forward_backward() -> float:
            return self._loss.forward_backward(batch).value

        def optimizer_step() -> StepResult:
            return self._checkpointer.surviving_a_failed_save(self._model.optimizer_step)

        if self._retry:
            return self._retry.step(step, forward_backward, optimizer_step)
        loss = forward_backward()
        return loss, optimizer_step()

    def evaluate_if_due(self, step: int) -> dict[str, float]:
        """Runs validation if it is due, and returns the scores under their names in metrics.jsonl.

        A validation set without targets gives no score.
        """
        interval = self._cfg.eval_interval
        if not interval or (step % interval and step != self._cfg.train_iters):
            return {}
        length = self._batch_schedule.seq_len_of(step)
        evaluate = functools.partial(self._evaluate, step, length != self._evaluated_length)
        self._evaluated_length = length
        scores = {}
        with self._reading():
            batches = self._batches.held_out_batches(step)
        if found := score(batches, evaluate, None, self._job.mesh):
            scores["val_loss"] = found.loss
        for name, named_set in self._named_sets.sets.items():
            with self._reading():
                batches = self._batches.batches_of(named_set)
            if found := score(batches, evaluate, self._named_sets.token_bytes, self._job.mesh):
                scores[f"val_loss/{name}"] = found.loss
                if found.bits_per_byte is not None:
                    scores[f"val_bpb/{name}"] = found.bits_per_byte
        return scores

    def _evaluate(self, step: int, may_compile: bool, batch: Batch) -> MeanLoss:
        self._job.watchdog.expect(f"the evaluation of step {step}", is_slow=may_compile)
        with shielding_child_processes():
            return self._loss.evaluate(batch)

    def report(self, step: int, outcome: StepOutcome, scores: dict[str, float]) -> None:
        """Calls `on_log` if the step gets a line of metrics, and `on_step`. Then runs the SDC check if it is due."""
        intervals = self._cfg.log_interval, self._exp.monitor_cfg.layer_stats_interval
        is_due = any(interval and step % interval == 0 for interval in intervals) or step == self._cfg.last_step
        if is_due or scores or not outcome.was_applied:
            self._callbacks.on_log(self._metrics.line(step, outcome, self._state.tokens, scores))
        with self._stragglers.own_work():
            self._callbacks.on_step()
        # The check comes last in the step, so that it covers the weights that the step's checkpoint will hold.
        if self._cfg.replay_interval and (step % self._cfg.replay_interval == 0 or step == self._cfg.last_step):
            self._check_for_sdc()

    def _check_for_sdc(self) -> None:
        if self._sdc:
            step = self._state.step
            self._job.watchdog.expect(f"the SDC check after step {step}")
            with shielding_child_processes():
                self._sdc.check(step)
            self._state.checked_step = step
            self._has_unchecked_steps = False

    def require_finite_gradients(self) -> None:
        """Raises TrainingError if the gradient has not been finite for `max_skipped_steps` steps in a row."""
        skipped, step = self._state.skipped_in_a_row, self._state.step
        if skipped >= self._cfg.max_skipped_steps:
            raise TrainingError(
                f"the gradient was not finite for {skipped} steps in a row, up to step {step}",
                advice="lower optim_cfg.lr, lengthen the warm-up, or set model_cfg.check_nan=true to find the layer",
            )

    def _profiling_if_asked(self, step: int) -> contextlib.AbstractContextManager[None]:
        if step in (self._cfg.profile_steps or ()):
            return self._model.profile(step_folder(self._job.folder.path / "profile", step))
        return contextlib.nullcontext()
