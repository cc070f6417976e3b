"""Refuses a config that rewrites steps which have already run. Such an edit would be saved, and never honoured."""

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
    """Of skipped steps, batch sizes and the starts of phases. A branch may leave out what its parent has run."""
    before, done = saved.batch_schedule(now.past), now.past.steps
    skips, old_skips = ({step for step in it.trainer_cfg.skip_steps or () if step <= done} for it in (exp, saved))
    if added := skips - set(now.past.skipped_steps) - old_skips:
        raise ConfigError(
            f"trainer_cfg.skip_steps has step {min(added)}, which the checkpoint of step {done} has trained on",
            advice="drop it, or go back to a checkpoint before it with checkpoint_cfg.branch_from",
        )
    if not is_branch and (removed := old_skips - skips):
        raise ConfigError(f"trainer_cfg.skip_steps lacks step {min(removed)}, which was skipped", advice="put it back")

    ends = (*now.last_steps_of_stages, *before.last_steps_of_stages)
    for step in sorted({*(batching.first_step for batching in now.batchings), *(last + 1 for last in ends)}):
        ran, asked = now.batching_of(step), now.ramp_size_of(step)
        if asked is None and not is_branch and before.ramp_size_of(step):
            asked = exp.trainer_cfg.global_batch_size
        if step <= done and ran and asked not in (None, ran.size):
            raise ConfigError(
                f"trainer_cfg.batch_ramp now gives step {step} a batch of {asked}, and it ran with {ran.size}",
                advice=f"restore the stages up to step {done}, and change only what comes after it",
            )

    starts, old_starts = ([step for step in it.first_steps_of_phases[1:] if step <= done] for it in (now, before))
    if starts != old_starts and (starts or not is_branch):
        raise ConfigError(
            f"by step {done}, data_cfg.phases had changed the data {_at(old_starts)}, and now it would {_at(starts)}",
            advice=f"restore the phases that have begun, and start a new one with start_step={done + 1} or later",
        )


def _at(steps: list[int]) -> str:
    return f"at step{'s' * (len(steps) > 1)} {', '.join(map(str, steps))}" if steps else "at no step"


def require_same_blends(
    exp: Experiment, cfg: DataConfig, saved: DataConfig, now: BatchSchedule, history: LoaderState, mesh: Mesh
) -> None:
    """Of the phases that have begun. Their files may have moved, so where the keys differ the content decides.

    `data_cfg`'s own keys may change for as long as they are in use. Every rank calls it.
    """
    done, starts = now.past.steps, now.first_steps_of_phases
    if now.phase_of(done + 1) == 0:
        return
    for number, (new, old) in enumerate(zip(cfg.by_phase(), saved.by_phase(), strict=False)):
        if starts[number] > done or (new.paths, new.weights, new.seq_len) == (old.paths, old.weights, old.seq_len):
            continue
        samples = now.samples_of(min([done, *(first - 1 for first in starts[number + 1 :])]))
        if not samples or samples.start < history.phases[0].first_sample:  # it ran in another program
            continue
        as_asked = PlannedPhase(now.past.samples, replace(new, long_chats=old.long_chats), phase_key(number))
        try:
            corpus = Corpus([as_asked], exp.model_cfg.vocab_size, 0, mesh, copy.deepcopy(history), is_quiet=True)
        except DataError as error:
            refusal = ConfigError(error.problem, advice=error.advice, on_every_rank=True)
            refusal.add_remark(f"its phase has run, so restoring {phase_key(number)} will do")
            raise refusal from error
        if not corpus.history.phases[-1].blends_like(history.phase_of(samples.start)):
            keys = [key for key in ("paths", "weights", "seq_len") if getattr(new, key) != getattr(old, key)]
            raise ConfigError(
                f"{phase_key(number)}.{keys[0]} was {getattr(old, keys[0])} in steps that have run, and is now "
                f"{getattr(new, keys[0])}",
                advice=f"restore it, and add a phase with start_step={done + 1} to data_cfg.phases",
                on_every_rank=True,
            )
