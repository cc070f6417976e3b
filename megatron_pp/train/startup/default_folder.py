"""Finds the folder of an experiment whose `output_dir` is unset: that of its own run, or a new one.

A new folder is named `runs/RECIPE-HASH`, after the experiment's identity. But a run is found again by the identity that
its checkpoints record, and not by that name. So it is still found when its starting files are gone, when its data has
moved, and when an earlier release named it.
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
from megatron_pp.config.schema.keys import first_few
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
    Asked,
    Identity,
    identity_of,
    input_names,
    saved_identity,
)
from megatron_pp.train.state.recorded_settings import changes_at_a_resume, has_stored_value
from megatron_pp.train.state.resume import is_finished
from megatron_pp.utils.seeds import derive_seed
from megatron_pp.utils.urls import without_credentials

logger = logging.getLogger(__name__)

_RUNS = Path("runs")
_HASH = "[0-9a-f]" * 6


class _Run(NamedTuple):
    """A run that has saved a checkpoint in a default folder."""

    folder: Path
    stored: dict[str, Any]
    """Its latest config."""
    identity: Identity
    checkpoint: Checkpoint | None
    """Its newest checkpoint, or None if all are damaged."""

    @property
    def step(self) -> int:
        return self.checkpoint.manifest.extra["position"]["step"] if self.checkpoint else 0

    @property
    def is_finished(self) -> bool:
        return self.checkpoint is not None and is_finished(self.checkpoint)


class _Gap(NamedTuple):
    """The keys in which a run differs from the experiment that is asked for."""

    settings: list[str]
    content: list[str]
    """These keys name the same files as the run did, and the files hold something else now."""


def default_folder(asked: Asked) -> Path:
    """Raises ConfigError where either going on or starting anew might not be what the user means."""
    gaps = _gaps(asked, _runs_in(_RUNS.glob(_pattern_of_names())))
    if own := _own_run(asked, gaps) or _own_run(asked, _gaps(asked, _run_of_the_mirror(asked))):
        return own.folder
    folder = _new_folder(asked)
    _tell_of_the_same_model(asked, folder, itertools.chain(gaps, _gaps_of_other_recipes(asked)))
    return folder


def _gaps(asked: Asked, runs: list[_Run]) -> list[tuple[_Run, _Gap]]:
    return [(run, _gap(asked, run)) for run in runs]


def _gaps_of_other_recipes(asked: Asked) -> Iterator[tuple[_Run, _Gap]]:
    """This is a generator, so that no manifest is read if a run of this recipe already has the same model."""
    ours = set(_RUNS.glob(_pattern_of_names()))
    for run in _runs_in(folder for folder in _RUNS.glob(f"*-{_HASH}") if folder not in ours):
        yield run, _gap(asked, run)


def _tell_of_the_same_model(asked: Asked, folder: Path, gaps: Iterable[tuple[_Run, _Gap]]) -> None:
    of_the_model = {"model_cfg", *ARCHITECTURE, *WEIGHTS_KEYS, *asked.exp.model_cfg.architecture()}
    for run, gap in gaps:
        if of_the_model.isdisjoint(gap.settings):
            keys = gap.settings or [f"the content of {key}" for key in gap.content] or ["the name of its recipe"]
            advice = f"to change or extend that run, set trainer_cfg.output_dir={run.folder}"
            if any(key in WEIGHTS_KEYS for key in gap.content):
                advice = "to go on with that run, restore its starting weights or move the new ones away"
            logger.warning(
                "a new run starts in %s, beside %s, which has the same model at step %d and differs in %s; %s",
                *(folder, run.folder, run.step, first_few(keys), advice),
            )
            return


def existing_default_folder(asked: Asked) -> Path | None:
    """Returns the folder that the experiment would resume in. Data is read only if a run has the same settings."""
    own = _own_run(asked, _gaps(asked, _runs_in(_RUNS.glob(_pattern_of_names()))))
    return own.folder if own else None


def _recipe_name() -> str:
    recipe = Path(sys.argv[0])
    return recipe.stem if recipe.suffix == ".py" else "run"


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


def _run_of_the_mirror(asked: Asked) -> list[_Run]:
    """Returns the run in the mirror, if its default folder was lost."""
    checkpoint = asked.mirrored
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


def _gap(asked: Asked, run: _Run) -> _Gap:
    if run.identity.began_unrecorded:
        return _gap_from_config(asked, run)
    theirs, names = run.identity.inputs, without_credentials(asked.names)
    settings = asked.keys_unlike(run.identity.settings) + sorted(names.keys() ^ theirs.keys())
    renamed = [key for key in names if key in theirs and names[key] != theirs[key].name]
    if settings:  # no file need be read
        return _Gap(settings + renamed, [])
    unlike = [key for key in names if not asked.input(key).is_same(theirs[key])]
    # A child goes on while its parent does. Once it has finished, the same command asks for a child of the later step.
    unlike = [
        key for key in unlike if run.is_finished or key in renamed or not asked.input(key).is_later_than(theirs[key])
    ]
    return _Gap([key for key in unlike if key in renamed], [key for key in unlike if key not in renamed])


def _gap_from_config(asked: Asked, run: _Run) -> _Gap:
    """Compares the experiment with the stored config of a run that recorded no identity at its start."""
    ours, theirs = without_credentials(asked.names), input_names(run.stored)
    settings = changes_at_a_resume(asked.exp, run.stored, run.identity)
    settings += [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
    return _Gap(settings, [] if settings or asked.has_the_data_of(run.checkpoint) else ["data_cfg.paths"])


def _own_run(asked: Asked, gaps: list[tuple[_Run, _Gap]]) -> _Run | None:
    for run, gap in gaps:
        if not (gap.settings or gap.content) or _was_adopted_at_this_length(asked, run, gap):
            _require_unchanged(asked, run)
            return run
    for run, gap in gaps:
        if not gap.settings and _is_restarted(run):
            return run
    for run, gap in gaps:
        if not run.is_finished and (reason := _reason_to_resume(asked, run, gap)):
            raise _ambiguous_run_error(run, reason)
    return None


def _was_adopted_at_this_length(asked: Asked, run: _Run, gap: _Gap) -> bool:
    """Returns whether this very command made the folder, for a run of another length that it took from a mirror."""
    if gap.content or not set(gap.settings) <= {f"trainer_cfg.{key}" for key in LENGTH_KEYS}:
        return False
    return asked.exp.checkpoint_cfg.mirror is not None and run.folder == next(_folder_names(asked))


def _is_restarted(run: _Run) -> bool:
    """Returns whether this job is a restart of the one that last saved a run."""
    if (job := _requeued_job()) and run.identity.slurm_job:
        return job == run.identity.slurm_job
    return is_restart() and not run.is_finished


def _requeued_job() -> str | None:
    return slurm.job_id() if os.environ.get("SLURM_RESTART_COUNT", "0") != "0" else None


def _reason_to_resume(asked: Asked, run: _Run, gap: _Gap) -> str | None:
    """Returns a reason to think that the user means to go on with an unfinished run, although it differs."""
    names, job = without_credentials(asked.names), _requeued_job()
    if not gap.settings:
        weights = (key for key in gap.content if key in WEIGHTS_KEYS)
        if any(asked.input(key).content != run.identity.inputs[key].content for key in weights):
            return None
        changed = first_few([names.get(key, key) for key in gap.content])
        return f"holds this experiment at step {run.step}, but {changed} had other content then"
    if job and job == run.identity.slurm_job and run.step != run.stored["trainer_cfg"].get("exit_at_iter"):
        return f"is where SLURM job {job} was requeued, and the recipe has another {first_few(gap.settings)} by now"
    unlike_its_start = [it for it in asked.settings if it.key in gap.settings]
    set_by_its_user = run.identity.user_keys or ()
    left_unset = [it for it in unlike_its_start if it.key not in set_by_its_user]
    if len(left_unset) == len(gap.settings):  # the command only sets keys that the run leaves unset
        return None
    # A resume would keep some values that a new run takes from its starting weights, so unset keys tell nothing.
    was_changed_so = all(it.is_set and has_stored_value(it, run.stored) for it in unlike_its_start)
    if (
        was_changed_so
        and names == input_names(run.stored)
        and not changes_at_a_resume(asked.exp, run.stored, run.identity)
    ):
        return f"began with another {first_few(gap.settings)}, and has these settings now, at step {run.step}"
    return None


def _ambiguous_run_error(run: _Run, reason: str) -> ConfigError:
    and_a_mirror = ", with a new mirror," if run.stored.get("checkpoint_cfg", {}).get("mirror") else ""
    return ConfigError(
        f"{run.folder} {reason}",
        advice=f"set trainer_cfg.output_dir={run.folder} to go on with it, "
        f"or to a new folder{and_a_mirror} to start from step 0",
    )


def _require_unchanged(asked: Asked, run: _Run) -> None:
    """A run that was changed or extended through its `output_dir` is no longer the experiment that it began as."""
    if run.identity.began_unrecorded or is_restart():
        return
    began, ours, latest = run.identity.inputs, without_credentials(asked.names), input_names(run.stored)
    changes = changes_at_a_resume(asked.exp, run.stored, run.identity)
    for key in latest.keys() - WEIGHTS_KEYS:
        if latest[key] != ours.get(key) and not (
            key in began and began[key].is_same(asked.input_named(key, latest[key]))
        ):
            changes.append(key)
    if changes:
        raise _ambiguous_run_error(
            run, f"began as this experiment, and has since been given another {first_few(changes)}"
        )


def _new_folder(asked: Asked) -> Path:
    return next(folder for folder in _folder_names(asked) if peek_checkpoint(folder / CHECKPOINTS_FOLDER) is None)


def _folder_names(asked: Asked) -> Iterator[Path]:
    """Returns the names that a new run of the experiment may take, in the order in which it tries them."""
    unlike_defaults = set(asked.keys_unlike({}))
    # The defaults of a plug-in are the user's code, so an edit of one is another experiment.
    settings = {
        it.key: it.value for it in asked.settings if it.key in unlike_defaults or not isinstance(it.holder, Section)
    }
    inputs = {key: asked.input(key) for key in asked.names}
    # The built-in corpus goes by its name, so that the built-in recipes have the same folders under every Python.
    by_content = {key for key, it in inputs.items() if it.content and it.name != BUILTIN_CORPUS}
    contents = {key: [it.content, it.beside] if key in by_content else it.name for key, it in inputs.items()}
    text = json.dumps([settings, contents], sort_keys=True)
    return (_RUNS / f"{_recipe_name()}-{derive_seed(text, turn) % 16**6:06x}" for turn in itertools.count())
