"""Decides when a spike calls for a rollback, and which steps to skip. All ranks see the same losses, and agree."""

import math
import statistics

from megatron_pp.config.trainer import TrainerConfig
from megatron_pp.errors import TrainingError
from megatron_pp.train.loss_spikes import WINDOW, is_high
from megatron_pp.train.resume import SpikeWatch

_STEPS_TO_FORGIVE = 1000  # a rollback that is this far back no longer counts against `max_rollbacks`


def steps_to_skip(watch: SpikeWatch, step: int, loss: float, cfg: TrainerConfig, sigmas: float) -> range | None:
    """Takes note of a trained step's loss. Returns None unless the run should go back."""
    if loss == 0:  # a batch with no targets
        return None
    is_up = is_high(loss, watch.usual_losses, sigmas)
    if is_up:
        watch.high_steps.append(step)
    if watch.high_steps and _has_lasted(watch, is_up, cfg):
        return _spike_with_its_cause(watch, cfg)
    if not is_up and math.isfinite(loss):
        watch.high_steps, watch.usual_losses = [], [*watch.usual_losses, loss][-WINDOW:]
    return None


def earliest_step_to_skip(watch: SpikeWatch, step: int, cfg: TrainerConfig) -> int:
    """Of any rollback that may yet come. A checkpoint before it has to stay."""
    first_high = watch.high_steps[0] if watch.high_steps else step + 1
    return max(first_high - _steps_before(cfg.max_rollbacks - 1, cfg), watch.since_step + 1)


def _tries(watch: SpikeWatch) -> int:
    return sum(watch.high_steps[0] - it.last_skipped <= _STEPS_TO_FORGIVE for it in watch.rollbacks)


def _has_lasted(watch: SpikeWatch, is_up: bool, cfg: TrainerConfig) -> bool:
    """A spike that begins where skipped steps end is the rest of a run of bad batches, however short that rest is.

    It is followed to its end, for twice as long with each try, so that a few tries get past a long run.
    """
    tries = _tries(watch)
    if 0 < tries < cfg.max_rollbacks and watch.high_steps[0] == watch.rollbacks[-1].last_skipped + 1:
        return not is_up or len(watch.high_steps) >= cfg.spike_steps * 2**tries
    return len(watch.high_steps) >= cfg.spike_steps


def _steps_before(tries: int, cfg: TrainerConfig) -> int:
    """A loss is taken before its step's update, so the cause may be the step before. Later tries look further."""
    return max(1, tries * cfg.spike_steps)


def _spike_with_its_cause(watch: SpikeWatch, cfg: TrainerConfig) -> range:
    first, last, tries = watch.high_steps[0], watch.high_steps[-1], _tries(watch)
    if tries >= cfg.max_rollbacks:
        raise TrainingError(
            f"the loss rose from about {statistics.median(watch.usual_losses):.4f} at step {first} and stayed up, and "
            f"trainer_cfg.max_rollbacks={cfg.max_rollbacks} is spent; lower optim_cfg.lr, look at the data with "
            f"`megatron-pp data RUN --step {first}`, or raise max_rollbacks, and run again"
        )
    return range(max(first - _steps_before(tries, cfg), watch.since_step + 1), last + 1)
