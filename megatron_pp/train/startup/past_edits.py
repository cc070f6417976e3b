"""Refuses a config that changes the data or batches of steps which have already run.

Such an edit would be saved with the run, but never honoured.
"""

import copy
from dataclasses import replace

from megatron_pp.config.data import DataConfig, phase_key
from megatron_pp.data.loader.blended_dataset import Corpus, PlannedPhase
from megatron_pp.data.loader.loader_state import LoaderState
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.errors import ConfigError, DataError
from megatron_pp.experiment.batch_schedule import BatchSchedule
from megatron_pp.experiment.experiment import Experiment


def require_same_past(exp: Experiment, saved: Experiment, now: BatchSchedule, is_branch: bool) -> None:
    """Raises ConfigError if `exp` changes the skipped steps, batch sizes or phase starts of steps that have run.

    `saved` is the checkpoint's experiment, and `now` is the batch schedule of `exp`. A branch may leave out what its
    parent has run.
    """
    before = saved.batch_schedule(now.past)
    _require_same_skips(exp, saved, now, is_branch)
    _require_same_batch_sizes(exp, before, now, is_branch)
    _require_same_phase_starts(before, now, is_branch)


def _require_same_skips(exp: Experiment, saved: Experiment, now: BatchSchedule, is_branch: bool) -> None:
    done = now.past.steps
    skips = {step for step in exp.trainer_cfg.skip_steps or () if step <= done}
    old_skips = {step for step in saved.trainer_cfg.skip_steps or () if step <= done}
    if added := skips - set(now.past.skipped_steps) - old_skips:
        raise ConfigError(
            f"trainer_cfg.skip_steps has step {min(added)}, which the checkpoint of step {done} has trained on",
            advice="drop it, or go back to a checkpoint before it with checkpoint_cfg.branch_from",
        )
    if not is_branch and (removed := old_skips - skips):
        raise ConfigError(f"trainer_cfg.skip_steps lacks step {min(removed)}, which was skipped", advice="put it back")


def _require_same_batch_sizes(exp: Experiment, before: BatchSchedule, now: BatchSchedule, is_branch: bool) -> None:
    done = now.past.steps
    # It is enough to compare the steps at which the batch size changed, or at which either ramp changes it.
    boundaries = {batching.first_step for batching in now.batchings}
    boundaries |= {last + 1 for last in (*now.last_steps_of_stages, *before.last_steps_of_stages)}
    for step in sorted(boundaries):
        ran = now.batching_of(step)
        requested = now.ramp_size_of(step)
        if requested is None and not is_branch and before.ramp_size_of(step):
            requested = exp.trainer_cfg.global_batch_size
        if step <= done and ran and requested not in (None, ran.size):
            raise ConfigError(
                f"trainer_cfg.batch_ramp now gives step {step} a batch of {requested}, and it ran with {ran.size}",
                advice=f"restore the stages up to step {done}, and change only what comes after it",
            )


def _require_same_phase_starts(before: BatchSchedule, now: BatchSchedule, is_branch: bool) -> None:
    done = now.past.steps
    starts = [step for step in now.first_steps_of_phases[1:] if step <= done]
    old_starts = [step for step in before.first_steps_of_phases[1:] if step <= done]
    if starts != old_starts and (starts or not is_branch):
        raise ConfigError(
            f"by step {done}, data_cfg.phases had changed the data {_at(old_starts)}, and now it would {_at(starts)}",
            advice=f"restore the phases that have begun, and start a new one with start_step={done + 1} or later",
        )


def _at(steps: list[int]) -> str:
    if not steps:
        return "at no step"
    noun = "steps" if len(steps) > 1 else "step"
    return f"at {noun} {', '.join(map(str, steps))}"


def require_same_blends(
    exp: Experiment, cfg: DataConfig, saved: DataConfig, now: BatchSchedule, loader_state: LoaderState, mesh: Mesh
) -> None:
    """Raises ConfigError if `cfg` changes the data blend of a phase that has begun. Every rank calls it.

    A phase's files may have moved, so where its keys differ from the `saved` ones, the content decides. The first
    phase, which is `data_cfg`'s own keys, may change for as long as the run is in it.
    """
    done = now.past.steps
    starts = now.first_steps_of_phases
    if now.phase_of(done + 1) == 0:
        return
    for number, (new, old) in enumerate(zip(cfg.by_phase(), saved.by_phase(), strict=False)):
        if starts[number] > done or (new.paths, new.weights, new.seq_len) == (old.paths, old.weights, old.seq_len):
            continue
        last_step_run = min([done, *(first - 1 for first in starts[number + 1 :])])
        samples = now.samples_of(last_step_run)
        if not samples or samples.start < loader_state.phases[0].first_sample:  # the phase ran in another program
            continue
        as_requested = PlannedPhase(now.past.samples, replace(new, long_chats=old.long_chats), phase_key(number))
        try:
            corpus = Corpus(
                [as_requested], exp.model_cfg.vocab_size, 0, mesh, copy.deepcopy(loader_state), is_quiet=True
            )
        except DataError as error:
            refusal = ConfigError(error.problem, advice=error.advice, on_every_rank=True)
            refusal.add_remark(f"its phase has run, so restoring {phase_key(number)} will do")
            raise refusal from error
        if not corpus.loader_state.phases[-1].blends_like(loader_state.phase_of(samples.start)):
            keys = [key for key in ("paths", "weights", "seq_len") if getattr(new, key) != getattr(old, key)]
            raise ConfigError(
                f"{phase_key(number)}.{keys[0]} was {getattr(old, keys[0])} in steps that have run, and is now "
                f"{getattr(new, keys[0])}",
                advice=f"restore it, and add a phase with start_step={done + 1} to data_cfg.phases",
                on_every_rank=True,
            )
