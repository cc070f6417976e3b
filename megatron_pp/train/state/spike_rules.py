"""Decides when a spike calls for a rollback, and which steps to skip. All ranks see the same losses, and agree."""

from megatron_pp.config.trainer import TrainerConfig
from megatron_pp.errors import TrainingError
from megatron_pp.train.state.loss_spikes import Rollback, Spike, SpikeWatch

_STEPS_TO_FORGIVE = 1000  # a rollback that is this far back no longer counts against `max_rollbacks`


def rollback_for(spike: Spike, watch: SpikeWatch, cfg: TrainerConfig, optim_id: int) -> Rollback | None:
    """Returns None unless the run should go back. `back_to_step` is the latest step that it may go back to.

    Only rollbacks under the same `optim_id` count as tries, so a lower learning rate gets tries of its own.
    """
    tries = sum(
        spike.first_step - it.last_skipped <= _STEPS_TO_FORGIVE and it.optim_id in (None, optim_id)
        for it in watch.rollbacks
    )
    if not _has_lasted(spike, watch, tries, cfg):
        return None
    first_skipped = max(spike.first_step - _steps_before(tries, cfg), watch.since_step + 1)
    rollback = Rollback(spike.first_step, spike.usual_loss, first_skipped - 1, first_skipped, spike.last_step, optim_id)
    if tries >= cfg.max_rollbacks:
        raise TrainingError(
            f"{rollback.cause}, and trainer_cfg.max_rollbacks={cfg.max_rollbacks} is spent",
            advice=f"lower optim_cfg.lr, look at the data with `megatron-pp data RUN --step {spike.first_step}`, "
            "or raise max_rollbacks, and run again",
        )
    return rollback


def earliest_step_to_skip(watch: SpikeWatch, step: int, cfg: TrainerConfig) -> int:
    """Returns the earliest step that any rollback yet to come may skip. A checkpoint before it has to stay."""
    first_high = watch.high_steps[0] if watch.high_steps else step + 1
    return max(first_high - _steps_before(cfg.max_rollbacks - 1, cfg), watch.since_step + 1)


def _has_lasted(spike: Spike, watch: SpikeWatch, tries: int, cfg: TrainerConfig) -> bool:
    """A spike that begins where skipped steps end is the rest of a run of bad batches, however short that rest is.

    It is followed to its end, for twice as long with each try, so that a few tries get past a long run.
    """
    if 0 < tries < cfg.max_rollbacks and spike.first_step == watch.rollbacks[-1].last_skipped + 1:
        return spike.is_over or spike.length >= cfg.spike_steps * 2**tries
    return spike.length >= cfg.spike_steps


def _steps_before(tries: int, cfg: TrainerConfig) -> int:
    """A loss is taken before its step's update, so the cause may be the step before. Later tries look further."""
    return max(1, tries * cfg.spike_steps)
