"""Works out the batch schedule: the batch size, sequence length and data phase of every step of a run.

The batch size changes with the stages of `trainer_cfg.batch_ramp`, and the sequence length with `data_cfg.phases`. Each
change is given at a step or at a token count, and the step on which a token count falls depends on the shapes of all
earlier batches. A resumed run may also have had other settings before. So the schedule keeps the steps that have run as
they were (`Past`), and plans the rest from the config. The result is a short list of `Batching`s, one for each change
of shape, from which it converts between steps, samples and tokens.
"""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import msgspec

from megatron_pp.config.data import DataConfig, phase_key
from megatron_pp.config.trainer import TrainerConfig
from megatron_pp.errors import ConfigError

_ALL_STEPS = range(2**63 - 1)


class Batching(msgspec.Struct):
    """A batching is the shape of the global batch from one step on. Checkpoints store these."""

    first_step: int
    first_sample: int
    size: int
    seq_len: int = 0
    """The sequence length. It is 0 where an earlier release recorded neither this nor `first_token`."""
    first_token: int = 0

    @property
    def step_tokens(self) -> int:
        return self.size * self.seq_len


class Past(NamedTuple):
    """This is the progress that a run has made before the current job."""

    steps: int = 0
    samples: int = 0
    tokens: int = 0
    batchings: Sequence[Batching] = ()
    skipped_steps: Sequence[int] = ()
    """The steps that were skipped, and those still ahead that a rollback has decided to skip."""


class _Mark(NamedTuple):
    """A mark is a point of the run: after so many steps, or else after the step that reaches so many tokens."""

    steps: int | None
    tokens: int | None

    def steps_away(self, steps: int, tokens: int, step_tokens: int) -> int:
        """Returns how many more steps of `step_tokens` reach the mark. That is 0 or less once it has passed."""
        return (self.steps or 0) - steps if self.tokens is None else -((tokens - self.tokens) // step_tokens)


def ramp_key(number: int) -> str:
    return f"trainer_cfg.batch_ramp.{number}"


class BatchSchedule:
    """The batch schedule has the steps of `past` as they ran, and later ones as the config asks. Steps count from 1."""

    def __init__(self, trainer: TrainerConfig, data: DataConfig, past: Past | None = None) -> None:
        past = past or Past()
        self.past = past
        self._cfg = trainer
        self._lengths = [phase.seq_len for phase in data.by_phase()]
        stage_ends = _ends_of_stages(trainer)
        phase_starts = _starts_of_phases(data)
        self.batchings = [batching for batching in past.batchings if batching.first_step <= past.steps]
        self._plan(stage_ends, phase_starts)
        self._with_tokens = [batching for batching in self.batchings if batching.seq_len]
        self.last_steps_of_stages = [self._steps_before(mark) for mark in stage_ends]
        self.first_steps_of_phases = [self._steps_before(mark) + 1 for mark in phase_starts]
        self.end = self.step_reaching(trainer.train_tokens) if trainer.train_tokens else trainer.train_iters
        """The last step of the whole run."""
        self.end_of_the_job = replace(trainer, train_iters=self.end).last_step
        self.skipped = {*past.skipped_steps, *(step for step in trainer.skip_steps or () if step > past.steps)}
        self._skipped_in_order = sorted(self.skipped)

    def _plan(self, stage_ends: list[_Mark], phase_starts: list[_Mark]) -> None:
        """Appends the future batchings one by one, since a mark in tokens depends on all the steps before it."""
        steps, samples, tokens = self.past.steps, self.past.samples, self.past.tokens
        sizes = [*(stage.batch_size for stage in self._cfg.batch_ramp or ()), self._cfg.global_batch_size]
        stage = phase = 0  # how many marks of each kind have passed
        while True:
            while stage < len(stage_ends) and stage_ends[stage].steps_away(steps, tokens, 1) <= 0:
                stage += 1
            while phase < len(phase_starts) and phase_starts[phase].steps_away(steps, tokens, 1) <= 0:
                phase += 1
            ahead = stage_ends[stage : stage + 1] + phase_starts[phase : phase + 1]
            size = sizes[stage]
            seq_len = self._lengths[phase - 1]
            if not self.batchings or (self.batchings[-1].size, self.batchings[-1].seq_len) != (size, seq_len):
                self.batchings.append(Batching(steps + 1, samples, size, seq_len, tokens))
            if not ahead:
                return
            count = min(mark.steps_away(steps, tokens, size * seq_len) for mark in ahead)
            steps += count
            samples += count * size
            tokens += count * size * seq_len

    def _steps_before(self, mark: _Mark) -> int:
        return (mark.steps or 0) if mark.tokens is None else self.step_reaching(mark.tokens)

    def batching_of(self, step: int) -> Batching | None:
        """Returns the shape of a step's batch, or None if the step ran elsewhere or before checkpoints recorded it."""
        return _in_force(self.batchings, step)

    def samples_of(self, step: int) -> range:
        """Returns the indices of the run's samples in a step's batch. The range is empty if they are not known."""
        if (batching := self.batching_of(step)) is None:
            return range(0)
        start = batching.first_sample + (step - batching.first_step) * batching.size
        return range(start, start + batching.size)

    def seq_len_of(self, step: int) -> int:
        return (_in_force(self._with_tokens, step) or self._with_tokens[0]).seq_len

    def phase_of(self, step: int) -> int:
        return max(0, bisect.bisect_right(self.first_steps_of_phases, step) - 1)

    def stage_of(self, step: int) -> int:
        return bisect.bisect_left(self.last_steps_of_stages, step)

    def first_steps_of_the_job(self) -> list[int]:
        """Returns the job's first step, and each later step of the job that begins a ramp stage or a phase."""
        first = self.past.steps + 1
        steps = first, *self.first_steps_of_phases, *(step + 1 for step in self.last_steps_of_stages)
        return [step for step in steps if first <= step <= self.end_of_the_job]

    def ramp_size_of(self, step: int) -> int | None:
        """Returns the batch size that `batch_ramp` asks of a step, even a past one, or None once the ramp has ended."""
        stages = (self._cfg.batch_ramp or [])[self.stage_of(step) :]
        return stages[0].batch_size if stages else None

    def tokens_after(self, step: int) -> int:
        """Returns the tokens up to the end of `step`. Steps whose shapes were not recorded count as equal."""
        if batching := _in_force(self._with_tokens, step + 1):
            return batching.first_token + (step + 1 - batching.first_step) * batching.step_tokens
        first = self._with_tokens[0]
        return first.first_token * step // (first.first_step - 1)

    def step_reaching(self, tokens: int) -> int:
        """Returns the first step after which the run has trained on at least `tokens`."""
        return bisect.bisect_left(_ALL_STEPS, tokens, key=self.tokens_after)

    def step_of_update(self, update: int) -> int:
        """Returns the step that makes this optimizer update. Skipped steps make none, but advance the learning rate."""
        for skipped in self._skipped_in_order:
            if skipped <= update:
                update += 1
        return update

    def stretches(self) -> list[tuple[Batching, int]]:
        """Returns each batching up to the run's end, with its last step."""
        ends = [*(batching.first_step - 1 for batching in self._with_tokens[1:]), self.end]
        pairs = zip(self._with_tokens, ends, strict=True)
        return [(batching, min(last, self.end)) for batching, last in pairs if batching.first_step <= self.end]

    def validate(self) -> None:
        """Raises ConfigError if the settings contradict each other, or name a step that the run never reaches."""
        cfg, end = self._cfg, max(self.end, self.past.steps)
        if cfg.train_tokens and cfg.train_iters not in (TrainerConfig.train_iters, self.end):
            raise ConfigError(
                f"trainer_cfg.train_tokens={cfg.train_tokens} ends the run at step {self.end}, and "
                f"train_iters={cfg.train_iters} at another",
                advice="drop one of the two",
            )
        for number, (before, last) in enumerate(itertools.pairwise(self.last_steps_of_stages), 1):
            if last <= before:
                raise ConfigError(
                    f"{ramp_key(number)} ends at step {last}, and the stage before it at step {before}",
                    advice="ends count from the start of the run, so make each later than the one before",
                )
        for number, (before, first) in enumerate(itertools.pairwise(self.first_steps_of_phases), 1):
            if first <= before:
                raise ConfigError(
                    f"{phase_key(number)} starts at step {first}, and {phase_key(number - 1)} at step {before}",
                    advice="data_cfg's own keys are the first phase, and each other must start later than the one "
                    "before",
                )
        limit = f"train_tokens={cfg.train_tokens}, step {self.end}" if cfg.train_tokens else f"train_iters={self.end}"
        needed = {
            "trainer_cfg.profile_steps has": max(cfg.profile_steps or [0]),
            "trainer_cfg.skip_steps has": max(cfg.skip_steps or [0]),
            "trainer_cfg.batch_ramp reaches global_batch_size at": max(self.last_steps_of_stages, default=-1) + 1,
            "the last of data_cfg.phases starts at": max(self.first_steps_of_phases[1:], default=0),
        }
        for words, step in needed.items():
            if step > end:
                raise ConfigError(
                    f"{words} step {step}, beyond {limit}", advice="lower or drop it, or stop with exit_at_iter"
                )
        if both := self.skipped.intersection(step for step in cfg.profile_steps or () if step > self.past.steps):
            raise ConfigError(
                f"trainer_cfg.profile_steps and skip_steps both have step {min(both)}", advice="drop it from one"
            )


def _in_force(batchings: list[Batching], step: int) -> Batching | None:
    number = bisect.bisect_right(batchings, step, key=lambda batching: batching.first_step)
    return batchings[number - 1] if number else None


def _ends_of_stages(cfg: TrainerConfig) -> list[_Mark]:
    marks = [_Mark(stage.until_step, stage.until_tokens) for stage in cfg.batch_ramp or ()]
    for number, mark in enumerate(marks):
        if mark.count(None) != 1:
            raise ConfigError(f"{ramp_key(number)} needs exactly one of until_step and until_tokens", advice="give one")
    return marks


def _starts_of_phases(cfg: DataConfig) -> list[_Mark]:
    marks = [_Mark(steps=0, tokens=None)]
    for phase in cfg.phases or ():
        steps_before = None if phase.start_step is None else phase.start_step - 1
        marks.append(_Mark(steps_before, phase.start_tokens))
    for number, mark in enumerate(marks):
        if mark.count(None) != 1:
            raise ConfigError(
                f"{phase_key(number)} needs exactly one of start_step and start_tokens",
                advice="give one (data_cfg's own paths, weights and seq_len are the first phase)",
            )
    return marks
