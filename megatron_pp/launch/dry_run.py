"""Checks an experiment without training it, for `--dry-run`, `megatron-pp slurm` and `megatron-pp plan`.

These often run on a login node. So a path or a hub that only the compute nodes may reach gets a warning, not an error.
"""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from megatron_pp.autotune.choice import require_sound_kernel_settings
from megatron_pp.config.auto import adopt_plan, fewest_ranks
from megatron_pp.data.loader.datasets import find_path
from megatron_pp.errors import DataError, HubError
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.experiment.model import outline_of
from megatron_pp.plan.auto import dry_run_plan, require_a_layout
from megatron_pp.plan.vocabulary import with_vocabulary
from megatron_pp.train.startup.default_folder import existing_default_folder
from megatron_pp.train.startup.describe import (
    describe_batch_schedule,
    describe_model,
    describe_random_base,
    warnings_of_export,
)
from megatron_pp.train.startup.prepare import naming_a_missing_parent, resolved_for_run
from megatron_pp.train.startup.same_weights import require_same_weights
from megatron_pp.train.startup.start import Start, check_start, start_at
from megatron_pp.train.startup.starting_points import Findings, StartingPoints
from megatron_pp.train.state.branching import require_apart_from_parent
from megatron_pp.train.state.identity import RequestedExperiment
from megatron_pp.train.state.resume import require_continues
from megatron_pp.train.state.run_folder import require_outside_other_runs
from megatron_pp.utils.text import counted


class Preflight(NamedTuple):
    """The result of checking a job before it has opened its data."""

    exp: Experiment
    """The resolved experiment."""
    warnings: list[str]
    """A warning for each thing that could not be checked from this machine."""
    folder: Path | None
    """The run's folder. It is None for a default folder that does not exist yet."""
    start: Start


def dry_run(experiment: Experiment, world_size: int) -> str:
    """Returns the resolved config as YAML, followed by notes and warnings as comments.

    With a `world_size` of 1, it checks the smallest job that the layout fits.
    """
    asked = RequestedExperiment(experiment)
    if world_size == 1:
        world_size = fewest_ranks(asked.exp)
    exp, warnings, folder, start = check_without_data(asked, world_size)
    notes = [f"checked for {counted(world_size, 'process', 'processes')}"]
    if start.kind == "resume":
        notes.append(f"resumes {folder or exp.checkpoint_cfg.mirror} after step {start.training_state.step}")
    warnings += warnings_of_export(exp.model_cfg, start)
    if exp.model_cfg.parallel.auto:
        plan, lines = dry_run_plan(exp, start.batch_schedule, start.checkpoint, world_size, folder)
        notes += lines
        if plan:
            adopt_plan(exp, plan.choice.settings)
            world_size = plan.choice.ranks
    notes += [*describe_model(exp, world_size, None), *describe_random_base(exp, start)]
    notes += describe_batch_schedule(exp, start.batch_schedule)
    return exp.to_yaml() + "\n".join(f"# {note}" for note in [*notes, *(f"warning: {warning}" for warning in warnings)])


def resolve_offline(asked: RequestedExperiment, found: Findings, world_size: int) -> tuple[Experiment, list[str]]:
    """Returns the resolved experiment, and warnings about what could not be reached from this machine.

    If the hub does not answer, the recipe's own architecture stands in for that of its pretrained model.
    """
    cfg = asked.exp.model_cfg
    warnings = list(found.warnings)
    if found.missing_parent:
        warnings.append(f"{found.missing_parent} holds no checkpoint yet, so the recipe was checked without it")
    try:
        exp = resolved_for_run(asked, found, world_size)
    except HubError as error:
        if cfg.vocab_size is None:  # the recipe does not spell the model out, so there is nothing to check
            raise
        exp = replace(asked.exp, model_cfg=replace(cfg, pretrained=None)).resolved(world_size)
        exp.model_cfg.pretrained = cfg.pretrained
        warnings.append(f"{error}. The recipe's own architecture was checked instead")
    require_sound_kernel_settings(exp.model_cfg, exp.optim_cfg, outline_of(exp.model_cfg))
    return exp, warnings


def check_without_data(asked: RequestedExperiment, world_size: int) -> Preflight:
    """Makes every check of a job's start that needs neither its data nor its GPUs."""
    folder = asked.output_dir or existing_default_folder(asked)
    found = StartingPoints(asked.exp, folder, "look", asked).peek()
    exp, warnings = resolve_offline(asked, found, world_size)
    require_apart_from_parent(exp)
    if folder:
        require_outside_other_runs(folder, "trainer_cfg.output_dir")
    start = start_at(found.kind, found.checkpoint, exp)
    with naming_a_missing_parent(found):
        _check_the_start(asked, exp, start, world_size)
        if exp.model_cfg.parallel.auto:
            require_a_layout(exp, start.batch_schedule, world_size)
    for key, path in exp.data_cfg.named_paths():
        try:
            find_path(path, key)
        except DataError as error:
            warnings.append(str(error))
    return Preflight(exp, warnings, folder, start)


def _check_the_start(asked: RequestedExperiment, exp: Experiment, start: Start, world_size: int) -> None:
    """Raises if the run could not resume from its checkpoint, or start from its weights."""
    if start.continued:
        vocab_size = exp.model_cfg.vocab_size or start.continued.manifest.model_cfg["vocab_size"]
        require_continues(start.continued, with_vocabulary(exp, vocab_size))
    elif exp.checkpoint_cfg.branch_from:  # a branch's schedule goes on from its parent's, which is not there yet
        return
    check_start(start, exp, world_size)
    require_same_weights(asked, start)
