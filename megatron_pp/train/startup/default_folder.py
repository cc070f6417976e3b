"""Chooses the folder of an experiment whose `output_dir` is unset, so that the same command resumes the same run.

A new folder is named `runs/RECIPE-HASH`, after the experiment's identity (state/identity.py). But a run is found again
by the identity that its checkpoints record, and not by that name. So it is still found when its starting files are
gone, when its data has moved, and when an earlier release named it.

The requested experiment is compared with each run of the same recipe, and then with the run in its mirror:

1. A run that does not differ is resumed. So is one whose files alone differ, if this job is a restart of its job.
2. If an unfinished run differs, but the user may well mean to continue it, the command is refused as ambiguous.
3. Otherwise a new run starts, with a warning if an existing run has the same model.
"""

import contextlib
import glob
import itertools
import json
import logging
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from megatron_pp.checkpoint.search import peek_checkpoint
from megatron_pp.checkpoint.step_folders import CHECKPOINTS_FOLDER, Checkpoint
from megatron_pp.config.data import BUILTIN_CORPUS
from megatron_pp.config.schema.origins import Section
from megatron_pp.distributed import slurm
from megatron_pp.distributed.elastic import is_restart
from megatron_pp.errors import ConfigError, MegatronPPError
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.experiment.moved_run import config_file_of
from megatron_pp.train.state.identity import (
    ARCHITECTURE,
    LENGTH_KEYS,
    WEIGHTS_KEYS,
    Identity,
    RequestedExperiment,
    identity_of,
    input_names,
    saved_identity,
)
from megatron_pp.train.state.recorded_settings import changes_at_a_resume, has_stored_value
from megatron_pp.train.state.resume import is_finished
from megatron_pp.utils.seeds import derive_seed
from megatron_pp.utils.text import first_few
from megatron_pp.utils.urls import without_credentials

logger = logging.getLogger(__name__)

_RUNS = Path("runs")
_HASH = "[0-9a-f]" * 6


class _Run(NamedTuple):
    """A run that has saved a checkpoint in a default folder."""

    folder: Path
    stored: dict[str, Any]
    """The run's latest config."""
    identity: Identity
    checkpoint: Checkpoint | None
    """The run's newest checkpoint, or None if all are damaged."""

    @property
    def step(self) -> int:
        return self.checkpoint.manifest.extra["position"]["step"] if self.checkpoint else 0

    @property
    def is_finished(self) -> bool:
        return self.checkpoint is not None and is_finished(self.checkpoint)


class _Difference(NamedTuple):
    """The keys in which a run differs from the requested experiment."""

    settings: list[str]
    """The keys that have other values."""
    content: list[str]
    """The keys that name the same files as the run did, where those files now hold something else."""


def default_folder(requested: RequestedExperiment) -> Path:
    """Returns the folder of the experiment's existing run, or else a new one.

    It raises ConfigError if it is unclear whether the user means to continue a run or to start anew.
    """
    differences = _differences(requested, _runs_of_this_recipe())
    if own := _own_run(requested, differences) or _own_run(
        requested, _differences(requested, _run_of_the_mirror(requested))
    ):
        return own.folder
    folder = _new_folder(requested)
    _warn_of_the_same_model(requested, folder, itertools.chain(differences, _differences_of_other_recipes(requested)))
    return folder


def _differences(requested: RequestedExperiment, runs: list[_Run]) -> list[tuple[_Run, _Difference]]:
    return [(run, _difference(requested, run)) for run in runs]


def _differences_of_other_recipes(requested: RequestedExperiment) -> Iterator[tuple[_Run, _Difference]]:
    """Yields the runs of other recipes, each with its difference from the requested experiment.

    It is a generator, so that none of their manifests is read if a run of this recipe already has the same model.
    """
    ours = set(_RUNS.glob(_pattern_of_names()))
    for run in _runs_in(folder for folder in _RUNS.glob(f"*-{_HASH}") if folder not in ours):
        yield run, _difference(requested, run)


def _warn_of_the_same_model(
    requested: RequestedExperiment, folder: Path, differences: Iterable[tuple[_Run, _Difference]]
) -> None:
    """Warns that a new run starts although a run of the same model exists, since the user may have meant that one."""
    of_the_model = {"model_cfg", *ARCHITECTURE, *WEIGHTS_KEYS, *requested.exp.model_cfg.architecture()}
    for run, difference in differences:
        if of_the_model.isdisjoint(difference.settings):
            keys = (
                difference.settings
                or [f"the content of {key}" for key in difference.content]
                or ["the name of its recipe"]
            )
            advice = f"to change or extend that run, set trainer_cfg.output_dir={run.folder}"
            if any(key in WEIGHTS_KEYS for key in difference.content):
                advice = "to go on with that run, restore its starting weights or move the new ones away"
            logger.warning(
                "a new run starts in %s, beside %s, which has the same model at step %d and differs in %s; %s",
                folder,
                run.folder,
                run.step,
                first_few(keys),
                advice,
            )
            return


def existing_default_folder(requested: RequestedExperiment) -> Path | None:
    """Returns the folder that the experiment would resume in, if any. It reads data only if a run's settings match."""
    own = _own_run(requested, _differences(requested, _runs_of_this_recipe()))
    return own.folder if own else None


def _recipe_name() -> str:
    recipe = Path(sys.argv[0])
    return recipe.stem if recipe.suffix == ".py" else "run"


def _runs_of_this_recipe() -> list[_Run]:
    return _runs_in(_RUNS.glob(_pattern_of_names()))


def _runs_in(folders: Iterable[Path]) -> list[_Run]:
    """Returns the runs in `folders`, with the one that saved last at the front."""
    runs = []
    for folder in folders:
        checkpoint = peek_checkpoint(folder / CHECKPOINTS_FOLDER)
        if checkpoint and (identity := saved_identity(checkpoint)):
            runs.append(_Run(folder, checkpoint.manifest.extra["experiment"], identity, checkpoint))
        elif _has_saved(folder):
            with contextlib.suppress(MegatronPPError):
                stored = json.loads(json.dumps(Experiment.from_yaml(config_file_of(folder)).as_stored()))
                runs.append(_Run(folder, stored, identity_of(stored), None))
    return sorted(runs, key=lambda run: (run.folder / CHECKPOINTS_FOLDER).stat().st_mtime_ns, reverse=True)


def _run_of_the_mirror(requested: RequestedExperiment) -> list[_Run]:
    """Returns the run in the mirror as a list of one, if its default folder was lost, and otherwise an empty list."""
    checkpoint = requested.mirrored
    if checkpoint is None or (identity := saved_identity(checkpoint)) is None:
        return []
    stored = checkpoint.manifest.extra["experiment"]
    folder = Path(stored["trainer_cfg"]["output_dir"])
    is_lost = folder.parent == _RUNS and folder.match(_pattern_of_names()) and not _has_saved(folder)
    return [_Run(folder, stored, identity, checkpoint)] if is_lost else []


def _pattern_of_names() -> str:
    return f"{glob.escape(_recipe_name())}-{_HASH}"


def _has_saved(folder: Path) -> bool:
    return any(folder.glob(f"{CHECKPOINTS_FOLDER}/step_*/manifest.json"))


def _difference(requested: RequestedExperiment, run: _Run) -> _Difference:
    """Compares the requested experiment with the identity that a run began with."""
    if run.identity.began_unrecorded:
        return _difference_from_config(requested, run)
    theirs = run.identity.inputs
    names = without_credentials(requested.names)
    settings = requested.keys_differing_from(run.identity.settings) + sorted(names.keys() ^ theirs.keys())
    renamed = [key for key in names if key in theirs and names[key] != theirs[key].name]
    if settings:  # no file need be read
        return _Difference(settings + renamed, [])
    unlike = [key for key in names if not requested.input(key).is_same(theirs[key])]
    # An unfinished run continues even if the run that it started from has trained on. Once it has finished, the same
    # command asks for a new run from that later step.
    if not run.is_finished:
        unlike = [key for key in unlike if key in renamed or not requested.input(key).is_later_than(theirs[key])]
    return _Difference(
        settings=[key for key in unlike if key in renamed], content=[key for key in unlike if key not in renamed]
    )


def _difference_from_config(requested: RequestedExperiment, run: _Run) -> _Difference:
    """Compares the experiment with the stored config of a run that recorded no identity at its start."""
    ours, theirs = without_credentials(requested.names), input_names(run.stored)
    settings = changes_at_a_resume(requested.exp, run.stored, run.identity)
    settings += [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
    if settings or requested.has_the_data_of(run.checkpoint):
        return _Difference(settings, [])
    return _Difference([], ["data_cfg.paths"])


def _own_run(requested: RequestedExperiment, differences: list[tuple[_Run, _Difference]]) -> _Run | None:
    """Returns the run that the command resumes, or None. Raises ConfigError if that is ambiguous."""
    for run, difference in differences:
        if not (difference.settings or difference.content) or _was_adopted_at_this_length(requested, run, difference):
            _require_unchanged(requested, run)
            return run
    for run, difference in differences:
        if not difference.settings and _is_restarted(run):
            return run
    for run, difference in differences:
        if not run.is_finished and (reason := _reason_to_resume(requested, run, difference)):
            raise _ambiguous_run_error(run, reason)
    return None


def _was_adopted_at_this_length(requested: RequestedExperiment, run: _Run, difference: _Difference) -> bool:
    """Returns whether this very command made the folder, for a run of another length that it took from a mirror."""
    if difference.content or not set(difference.settings) <= {f"trainer_cfg.{key}" for key in LENGTH_KEYS}:
        return False
    return requested.exp.checkpoint_cfg.mirror is not None and run.folder == next(_folder_names(requested))


def _is_restarted(run: _Run) -> bool:
    """Returns whether this job is a restart of the one that last saved `run`."""
    if (job := _requeued_job()) and run.identity.slurm_job:
        return job == run.identity.slurm_job
    return is_restart() and not run.is_finished


def _requeued_job() -> str | None:
    """Returns the SLURM job's id if the job has been requeued, or else None."""
    return slurm.job_id() if os.environ.get("SLURM_RESTART_COUNT", "0") != "0" else None


def _reason_to_resume(requested: RequestedExperiment, run: _Run, difference: _Difference) -> str | None:
    """Returns a reason to think that the user means to go on with an unfinished run, although it differs."""
    names = without_credentials(requested.names)
    job = _requeued_job()
    if not difference.settings:
        weights = (key for key in difference.content if key in WEIGHTS_KEYS)
        if any(requested.input(key).content != run.identity.inputs[key].content for key in weights):
            return None
        changed = first_few([names.get(key, key) for key in difference.content])
        return f"holds this experiment at step {run.step}, but {changed} had other content then"
    if job and job == run.identity.slurm_job and run.step != run.stored["trainer_cfg"].get("exit_at_iter"):
        return (
            f"is where SLURM job {job} was requeued, and the recipe has another {first_few(difference.settings)} by now"
        )
    unlike_its_start = [setting for setting in requested.settings if setting.key in difference.settings]
    set_by_its_user = run.identity.user_keys or ()
    left_unset = [setting for setting in unlike_its_start if setting.key not in set_by_its_user]
    if len(left_unset) == len(difference.settings):  # the command only sets keys that the run leaves unset
        return None
    # A resume would keep some values that a new run takes from its starting weights, so unset keys tell nothing.
    run_has_these_values = all(setting.is_set and has_stored_value(setting, run.stored) for setting in unlike_its_start)
    if (
        run_has_these_values
        and names == input_names(run.stored)
        and not changes_at_a_resume(requested.exp, run.stored, run.identity)
    ):
        return f"began with another {first_few(difference.settings)}, and has these settings now, at step {run.step}"
    return None


def _ambiguous_run_error(run: _Run, reason: str) -> ConfigError:
    and_a_mirror = ", with a new mirror," if run.stored.get("checkpoint_cfg", {}).get("mirror") else ""
    return ConfigError(
        f"{run.folder} {reason}",
        advice=f"set trainer_cfg.output_dir={run.folder} to go on with it, "
        f"or to a new folder{and_a_mirror} to start from step 0",
    )


def _require_unchanged(requested: RequestedExperiment, run: _Run) -> None:
    """Raises ConfigError if the run was changed or extended through its `output_dir`.

    It is then no longer the experiment that it began as.
    """
    if run.identity.began_unrecorded or is_restart():
        return
    began = run.identity.inputs
    ours = without_credentials(requested.names)
    latest = input_names(run.stored)
    changes = changes_at_a_resume(requested.exp, run.stored, run.identity)
    for key in latest.keys() - WEIGHTS_KEYS:
        if latest[key] == ours.get(key):
            continue
        has_only_moved = key in began and began[key].is_same(requested.input_named(key, latest[key]))
        if not has_only_moved:
            changes.append(key)
    if changes:
        raise _ambiguous_run_error(
            run, f"began as this experiment, and has since been given another {first_few(changes)}"
        )


def _new_folder(requested: RequestedExperiment) -> Path:
    return next(folder for folder in _folder_names(requested) if peek_checkpoint(folder / CHECKPOINTS_FOLDER) is None)


def _folder_names(requested: RequestedExperiment) -> Iterator[Path]:
    """Returns the names that a new run of the experiment may take, in the order in which it tries them."""
    unlike_defaults = set(requested.keys_differing_from({}))
    # The defaults of a plug-in are the user's code, so an edit of one is another experiment.
    settings = {
        setting.key: setting.value
        for setting in requested.settings
        if setting.key in unlike_defaults or not isinstance(setting.holder, Section)
    }
    contents: dict[str, Any] = {}
    for key in requested.names:
        source = requested.input(key)
        # The built-in corpus goes by its name, so that the built-in recipes have the same folders under every Python.
        if source.content and source.name != BUILTIN_CORPUS:
            contents[key] = [source.content, source.beside]
        else:
            contents[key] = source.name
    text = json.dumps([settings, contents], sort_keys=True)
    return (_RUNS / f"{_recipe_name()}-{derive_seed(text, attempt) % 16**6:06x}" for attempt in itertools.count())
