"""Loss spike detection: tells when the loss has spiked, which weights are healthy, and when to roll back.

Every run has one `SpikeDetector`. All ranks see the same losses, so they agree without a collective. Checkpoints hold
the detector, so a restart changes no decision. The loss can be elevated in two ways:

- In a spike, each loss is far above the median of the last ordinary ones. High losses never count as ordinary, so a
  spike lasts until the loss is back down. Spikes are warned of, and `rollback_for` decides whether to roll one back.
- In a drift, the loss has risen too slowly for that: its recent median is well above the lowest that it has had.

A step's loss is computed before its update, so a loss that is not elevated shows that the weights of the step before
are healthy. retention.py keeps the last healthy checkpoint.

A change of data or settings moves the loss, so the detector then learns its level anew. If the loss was elevated at
that moment, or jumps at the change, the detector remembers a `Setback` until the loss is back down.
"""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from megatron_pp.config.trainer import TrainerConfig
from megatron_pp.errors import TrainingError

_WINDOW = 50  # the number of ordinary losses whose median is the usual loss
_MIN_LOSSES = 10  # the number of losses that it takes to estimate the noise
_MIN_RELATIVE_RISE = 0.1  # a large batch has so little noise that harmless ripples would otherwise count
# A rise by both of these is a jump: it is more than the noise of even a small batch.
_JUMP_IN_NATS = 2.0
_RELATIVE_JUMP = 0.5
_SIGMAS_IN_A_MEDIAN_DEVIATION = 1.4826  # this turns a median absolute deviation into a standard deviation
_SIGMAS_IN_A_LARGE_RISE = 1.8124  # this is the 90th percentile of the difference between two standard normal values
_SHORTEST_PAST_SPIKE = 3
_MAX_PAST_SPIKES = 16
_ROLLBACK_WINDOW_STEPS = 1000  # a rollback that is further back than this no longer counts against `max_rollbacks`


@dataclass
class Rollback:
    """A decision to go back to a checkpoint, and to skip some steps on the way forward again."""

    spike_step: int
    usual_loss: float | None
    """The median loss before the spike, or None if no loss was finite before it."""
    back_to_step: int
    first_skipped: int
    last_skipped: int
    optim_id: int | None = None
    """A hash of the optimizer's settings at the time, or None if that was not recorded."""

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
    """A rise of the loss that can no longer be tracked as a spike, because the data or the settings have changed."""

    healthy_step: int
    """The last step before the rise whose weights were healthy."""
    limit: float
    """The rise is over once the recent median of the loss is no higher than this."""


class Spike(NamedTuple):
    """A sequence of consecutive steps whose loss was high."""

    first_step: int
    last_step: int
    length: int
    """The number of those steps that had a loss."""
    usual_loss: float | None
    is_over: bool


@dataclass
class SpikeDetector:
    """Tracks the level and noise of a run's loss, and the spikes in it. Checkpoints store its fields."""

    since_step: int = 0
    """The step since which the data and the settings have been the same. No rollback goes back beyond it."""
    usual_losses: list[float] = field(default_factory=list)
    """The last ordinary losses, which are those that were not high."""
    high_steps: list[int] = field(default_factory=list)
    """The first and the latest step of the spike that the run is in. It is empty outside a spike."""
    rollbacks: list[Rollback] = field(default_factory=list)
    unlisted_high_steps: int = 0
    """The number of steps of that spike that `high_steps` leaves out."""
    recent_losses: list[float] = field(default_factory=list)
    """The last few finite losses, high or not."""
    lowest_median: float | None = None
    """The lowest median that `usual_losses` has had."""
    drift_limit: float | None = None
    """The recent median above which the loss is drifting. It does not change while the loss is elevated."""
    healthy_step: int | None = None
    """The last step whose weights are known to be healthy. `TrainingState` fills it in if it was not recorded."""
    past_spikes: list[tuple[int, int]] = field(default_factory=list)
    """The first and last step with unhealthy weights, for the last few times that the loss rose and came back down."""
    setbacks: list[Setback] = field(default_factory=list)
    possible_setback: Setback | None = None
    """The setback that is added to `setbacks` if the first loss after a change is above its limit."""

    @property
    def knows_the_noise(self) -> bool:
        """Whether there are enough ordinary losses to estimate their noise."""
        return len(self.usual_losses) >= _MIN_LOSSES

    @property
    def is_elevated(self) -> bool:
        """Whether the run is in a spike or a drift."""
        # Each is read only once, since the thread that saves a checkpoint may call this while training changes them.
        recent, limit = self.recent_losses, self.drift_limit
        is_drifting = bool(recent) and limit is not None and statistics.median(recent) > limit
        return bool(self.high_steps) or is_drifting

    def observe(self, step: int, loss: float, sigmas: float) -> Spike | None:
        """Records a trained step's loss. Returns the spike that the step is in or has ended, if any.

        A loss is high if it is more than `sigmas` standard deviations above the usual loss, or is not finite.
        """
        if loss == 0:  # a batch with no targets
            return None
        was_elevated = self.is_elevated
        is_finite = math.isfinite(loss)
        if self.possible_setback and not loss <= self.possible_setback.limit:  # NaN counts as above the limit
            self.setbacks.append(self.possible_setback)
        self.possible_setback = None
        if is_finite:
            self.recent_losses = [*self.recent_losses, loss][-_MIN_LOSSES:]
        if not is_finite or loss > _spike_limit(self.usual_losses, sigmas):
            self.unlisted_high_steps += len(self.high_steps[1:])
            self.high_steps = [*self.high_steps[:1], step]
            return self._spike(is_over=False)
        ended = self._spike(is_over=True) if self.high_steps else None
        self._forget_the_spike()
        self.usual_losses = [*self.usual_losses, loss][-_WINDOW:]
        if not self.is_elevated:
            self._mark_healthy(step - 1, was_elevated)
            self._update_drift_limit(sigmas)
        return ended

    def _forget_the_spike(self) -> None:
        self.high_steps = []
        self.unlisted_high_steps = 0

    def _spike(self, is_over: bool) -> Spike:
        usual = statistics.median(self.usual_losses) if self.usual_losses else None
        length = len(self.high_steps) + self.unlisted_high_steps
        return Spike(self.high_steps[0], self.high_steps[-1], length, usual, is_over)

    def _mark_healthy(self, step: int, was_elevated: bool) -> None:
        # A high loss or two between ordinary ones come from their batches, and say nothing against the weights.
        if was_elevated and self.healthy_step is not None and step - self.healthy_step > _SHORTEST_PAST_SPIKE:
            self.past_spikes = [*self.past_spikes, (self.healthy_step + 1, step - 1)][-_MAX_PAST_SPIKES:]
        self.healthy_step = step

    def _update_drift_limit(self, sigmas: float) -> None:
        """Updates the drift limit from the level of the loss, and drops the setbacks that are over."""
        if not self.knows_the_noise:
            return
        median = statistics.median(self.usual_losses)
        recent = statistics.median(self.recent_losses)
        lowest = median if self.lowest_median is None else min(median, self.lowest_median)
        self.lowest_median = lowest
        # A median is steadier than one loss, so half as many standard deviations are as sure a sign.
        self.drift_limit = lowest + max(
            sigmas / 2 * _sigma_of_rises(self.usual_losses), _MIN_RELATIVE_RISE * abs(lowest)
        )
        self.setbacks = [setback for setback in self.setbacks if recent > setback.limit]

    def note_change(self, step: int, moves_the_loss: bool) -> None:
        """Records that the data or the settings are different after `step`."""
        self.since_step = step
        if self.usual_losses and self.healthy_step is not None:
            usual = statistics.median(self.usual_losses)
            if self.is_elevated:
                limit = usual + _MIN_RELATIVE_RISE * abs(usual) if self.drift_limit is None else self.drift_limit
                self.setbacks.append(Setback(self.healthy_step, limit))
            elif moves_the_loss:  # a jump may come from much harder data, or from the last update before the change
                self.possible_setback = Setback(self.healthy_step, _jump_limit(usual))
        if moves_the_loss or self.is_elevated:
            self.usual_losses = []
            self.recent_losses = []
            self._forget_the_spike()
            self.lowest_median = self.drift_limit = None


def _spike_limit(usual_losses: Sequence[float], sigmas: float) -> float:
    """Returns the highest loss that is still ordinary. While the noise is unknown, only a large jump is above it."""
    if not usual_losses:
        return math.inf
    usual = statistics.median(usual_losses)
    if len(usual_losses) < _MIN_LOSSES:
        return _jump_limit(usual)
    spread = _SIGMAS_IN_A_MEDIAN_DEVIATION * statistics.median(abs(each - usual) for each in usual_losses)
    return usual + max(sigmas * max(spread, _sigma_of_rises(usual_losses)), _MIN_RELATIVE_RISE * abs(usual))


def _jump_limit(usual_loss: float) -> float:
    """Returns the loss above which a rise from `usual_loss` cannot be noise."""
    return usual_loss + max(_JUMP_IN_NATS, _RELATIVE_JUMP * abs(usual_loss))


def _sigma_of_rises(losses: Sequence[float]) -> float:
    """Estimates the standard deviation of the loss from the larger rises between consecutive steps.

    A trend hardly changes those rises, and a heavy tail shows in them.
    """
    rises = sorted(after - before for before, after in itertools.pairwise(losses))
    return rises[len(rises) * 9 // 10] / _SIGMAS_IN_A_LARGE_RISE


def rollback_for(spike: Spike, detector: SpikeDetector, cfg: TrainerConfig, optim_id: int) -> Rollback | None:
    """Returns the rollback that a spike calls for, or None. Raises TrainingError if `max_rollbacks` is used up.

    The result's `back_to_step` is the latest step that the run may go back to. Only rollbacks under the same `optim_id`
    count as tries, so a lower learning rate gets tries of its own.
    """
    recent = [
        earlier for earlier in detector.rollbacks if spike.first_step - earlier.last_skipped <= _ROLLBACK_WINDOW_STEPS
    ]
    tries = sum(earlier.optim_id in (None, optim_id) for earlier in recent)
    if not _has_lasted(spike, detector, tries, cfg):
        return None
    first_skipped = max(spike.first_step - _steps_before(tries, cfg), detector.since_step + 1)
    rollback = Rollback(
        spike_step=spike.first_step,
        usual_loss=spike.usual_loss,
        back_to_step=first_skipped - 1,
        first_skipped=first_skipped,
        last_skipped=spike.last_step,
        optim_id=optim_id,
    )
    if tries >= cfg.max_rollbacks:
        raise TrainingError(
            f"{rollback.cause}, and trainer_cfg.max_rollbacks={cfg.max_rollbacks} is used up",
            advice=f"lower optim_cfg.lr, look at the data with `megatron-pp data RUN --step {spike.first_step}`, "
            "or raise max_rollbacks, and run again",
        )
    return rollback


def earliest_step_to_skip(detector: SpikeDetector, step: int, cfg: TrainerConfig) -> int:
    """Returns the earliest step that a future rollback may skip. A checkpoint before it has to be kept."""
    first_high = detector.high_steps[0] if detector.high_steps else step + 1
    return max(first_high - _steps_before(cfg.max_rollbacks - 1, cfg), detector.since_step + 1)


def _has_lasted(spike: Spike, detector: SpikeDetector, tries: int, cfg: TrainerConfig) -> bool:
    """Returns whether a spike is long enough to roll back.

    A spike that begins where skipped steps end is the rest of a series of bad batches, so it counts however short it
    is. It is followed to its end, for twice as long with each try, so that a few tries get past a long series.
    """
    if 0 < tries < cfg.max_rollbacks and spike.first_step == detector.rollbacks[-1].last_skipped + 1:
        return spike.is_over or spike.length >= cfg.spike_steps * 2**tries
    return spike.length >= cfg.spike_steps


def _steps_before(tries: int, cfg: TrainerConfig) -> int:
    """Returns how many steps before a spike are skipped with it.

    A step's loss is computed before its update, so the cause may be the step before. Later tries go further back.
    """
    return max(1, tries * cfg.spike_steps)
