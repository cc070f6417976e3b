"""Follows a run's loss, to tell when it has spiked and which steps' weights are known to be healthy.

Every run has one `SpikeWatch`. All ranks see the same losses, so they agree without a collective, and checkpoints hold
the watch, so a restart changes no decision. The loss can be up in two ways:

- In a spike, each loss is far above the median of the last ordinary ones. High losses never count as ordinary, so a
  spike lasts until the loss is back. Spikes are warned of, and `spike_rules` decides whether to roll one back.
- In a drift, the loss has risen too slowly for that: its recent median is well above the lowest that it has had.

A loss is taken before its step's update, so one that is not up vouches for the weights of the step before.

A change of data or settings moves the loss, so the watch then learns its level anew. If the loss was up at that moment,
or leaps at the change, the watch remembers a `Setback` until the loss is back.
"""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from megatron_pp.config.trainer import TrainerConfig
from megatron_pp.errors import TrainingError

_WINDOW, _LEAST_HISTORY = 50, 10
_LEAST_RISE = 0.1  # a large batch has so little noise that harmless ripples would count
_LEAP_IN_NATS, _LEAP_AS_A_SHARE = 2.0, 0.5  # a rise by both is more than the noise of even a small batch
_SIGMAS_IN_A_MEDIAN_DEVIATION = 1.4826
_SIGMAS_IN_A_LARGE_RISE = 1.8124  # the ninth decile of the difference between two normal values
_SHORTEST_PAST_SPIKE, _MOST_PAST_SPIKES = 3, 16


@dataclass
class Rollback:
    """A decision to go back to a checkpoint, and to skip some steps on the way forward again."""

    spike_step: int
    usual_loss: float | None
    """None if no loss was finite before the spike."""
    back_to_step: int
    first_skipped: int
    last_skipped: int
    optim_id: int | None = None
    """A hash of the optimizer's settings at the time. None if that was not recorded."""

    @property
    def skipped(self) -> range:
        return range(self.first_skipped, self.last_skipped + 1)

    @property
    def cause(self) -> str:
        if self.usual_loss is None:
            return f"the loss or its gradient was not finite from step {self.spike_step} on"
        return f"the loss rose from about {self.usual_loss:.4f} at step {self.spike_step} and stayed up"

    def __str__(self) -> str:
        return (
            f"{self.cause}, so the run went back to step {self.back_to_step}, "
            f"and skips steps {self.first_skipped}-{self.last_skipped}"
        )


@dataclass
class Setback:
    """A rise of the loss that cannot be followed as a spike, since the data or the settings have changed."""

    healthy_step: int
    limit: float
    """The loss is back once its recent median is no higher than this."""


class Spike(NamedTuple):
    """Steps in a row whose loss was high."""

    first_step: int
    last_step: int
    length: int
    """How many of those steps had a loss."""
    usual_loss: float | None
    is_over: bool


@dataclass
class SpikeWatch:
    """What a run knows of its loss."""

    since_step: int = 0
    """The data and the settings have been the same since this step. No rollback goes beyond it."""
    usual_losses: list[float] = field(default_factory=list)
    """The last losses that were not high."""
    high_steps: list[int] = field(default_factory=list)
    """The first and the latest step of the spike that the run is in. Empty outside a spike."""
    rollbacks: list[Rollback] = field(default_factory=list)
    unlisted_high_steps: int = 0
    """How many steps of that spike `high_steps` leaves out."""
    recent_losses: list[float] = field(default_factory=list)
    """The last few finite losses, high or not."""
    lowest_median: float | None = None
    drift_limit: float | None = None
    """A recent median above this is a drift. It stays as it is while the loss is up."""
    healthy_step: int | None = None
    """The last step whose weights a loss has vouched for. `TrainingState` fills it in where it was not recorded."""
    past_spikes: list[tuple[int, int]] = field(default_factory=list)
    """For the last few times that the loss was up and came back, the first and last step with unhealthy weights."""
    setbacks: list[Setback] = field(default_factory=list)
    possible_setback: Setback | None = None
    """After a change, it becomes one of `setbacks` if the first loss is above its limit."""

    @property
    def knows_the_noise(self) -> bool:
        return len(self.usual_losses) >= _LEAST_HISTORY

    @property
    def is_up(self) -> bool:
        """Whether the run is in a spike or a drift."""
        recent, limit = self.recent_losses, self.drift_limit  # read once, since a saving thread may ask too
        is_drifting = bool(recent) and limit is not None and statistics.median(recent) > limit
        return bool(self.high_steps) or is_drifting

    def observe(self, step: int, loss: float, sigmas: float) -> Spike | None:
        """Takes note of a trained step's loss. Returns the spike that the step is in, or that it has ended."""
        if loss == 0:  # a batch with no targets
            return None
        was_up, is_finite = self.is_up, math.isfinite(loss)
        if self.possible_setback and not loss <= self.possible_setback.limit:
            self.setbacks.append(self.possible_setback)
        self.possible_setback = None
        if is_finite:
            self.recent_losses = [*self.recent_losses, loss][-_LEAST_HISTORY:]
        if not is_finite or loss > _spike_limit(self.usual_losses, sigmas):
            self.unlisted_high_steps += len(self.high_steps[1:])
            self.high_steps = [*self.high_steps[:1], step]
            return self._spike(is_over=False)
        ended = self._spike(is_over=True) if self.high_steps else None
        self.high_steps, self.unlisted_high_steps = [], 0
        self.usual_losses = [*self.usual_losses, loss][-_WINDOW:]
        if not self.is_up:
            self._vouch_for(step - 1, was_up)
            self._follow_the_level(sigmas)
        return ended

    def _spike(self, is_over: bool) -> Spike:
        usual = statistics.median(self.usual_losses) if self.usual_losses else None
        length = len(self.high_steps) + self.unlisted_high_steps
        return Spike(self.high_steps[0], self.high_steps[-1], length, usual, is_over)

    def _vouch_for(self, step: int, was_up: bool) -> None:
        # A high loss or two between ordinary ones come from their batches, and say nothing against the weights.
        if was_up and self.healthy_step is not None and step - self.healthy_step > _SHORTEST_PAST_SPIKE:
            self.past_spikes = [*self.past_spikes, (self.healthy_step + 1, step - 1)][-_MOST_PAST_SPIKES:]
        self.healthy_step = step

    def _follow_the_level(self, sigmas: float) -> None:
        if not self.knows_the_noise:
            return
        median, recent = statistics.median(self.usual_losses), statistics.median(self.recent_losses)
        self.lowest_median = lowest = median if self.lowest_median is None else min(median, self.lowest_median)
        # A median is steadier than one loss, so half as many standard deviations are as sure a sign.
        self.drift_limit = lowest + max(sigmas / 2 * _sigma_of_rises(self.usual_losses), _LEAST_RISE * abs(lowest))
        self.setbacks = [setback for setback in self.setbacks if recent > setback.limit]

    def note_change(self, step: int, moves_the_loss: bool) -> None:
        """Takes note that the data or the settings are different after `step`."""
        self.since_step = step
        if self.usual_losses and self.healthy_step is not None:
            usual = statistics.median(self.usual_losses)
            if self.is_up:
                limit = usual + _LEAST_RISE * abs(usual) if self.drift_limit is None else self.drift_limit
                self.setbacks.append(Setback(self.healthy_step, limit))
            elif moves_the_loss:  # a leap may come from much harder data, or from the last update before it
                self.possible_setback = Setback(self.healthy_step, _beyond_any_noise(usual))
        if moves_the_loss or self.is_up:
            self.usual_losses, self.recent_losses = [], []
            self.high_steps, self.unlisted_high_steps = [], 0
            self.lowest_median = self.drift_limit = None


def _spike_limit(usual_losses: Sequence[float], sigmas: float) -> float:
    """Returns the highest loss that is not high. While the noise is unknown, only a leap counts."""
    if not usual_losses:
        return math.inf
    usual = statistics.median(usual_losses)
    if len(usual_losses) < _LEAST_HISTORY:
        return _beyond_any_noise(usual)
    spread = _SIGMAS_IN_A_MEDIAN_DEVIATION * statistics.median(abs(each - usual) for each in usual_losses)
    return usual + max(sigmas * max(spread, _sigma_of_rises(usual_losses)), _LEAST_RISE * abs(usual))


def _beyond_any_noise(usual_loss: float) -> float:
    return usual_loss + max(_LEAP_IN_NATS, _LEAP_AS_A_SHARE * abs(usual_loss))


def _sigma_of_rises(losses: Sequence[float]) -> float:
    """Estimates the noise from the larger rises between steps. A trend hardly changes them, and a heavy tail shows."""
    rises = sorted(after - before for before, after in itertools.pairwise(losses))
    return rises[len(rises) * 9 // 10] / _SIGMAS_IN_A_LARGE_RISE


# Decides when a spike calls for a rollback, and which steps to skip. All ranks see the same losses, and agree.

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
