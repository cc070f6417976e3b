"""Assembles a run's callbacks: the user's, and the built-in ones for logging and monitoring."""

import copy
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megatron_pp.checkpoint.step_folders import DOWNLOADS_FOLDER
from megatron_pp.config.schema.user_code import explaining_user_errors
from megatron_pp.config.trainer import CallbackPlugIn
from megatron_pp.errors import ConfigError
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.train.callbacks.base import Callback, Run
from megatron_pp.train.callbacks.layer_stats import LayerStats
from megatron_pp.train.callbacks.progress import ProgressDisplay
from megatron_pp.train.callbacks.tensorboard_wandb import metric_loggers
from megatron_pp.train.state.job import Job
from megatron_pp.train.state.run_folder import RunFolder
from megatron_pp.utils.urls import is_url


def callbacks_of_run(exp: Experiment, given: Sequence[Callback], job: Job) -> list[Callback]:
    """Returns the run's callbacks in the order in which they are called.

    Those that write metrics come late, so that they see the numbers which the others add.
    """
    with job.mesh.sync_errors():
        if not isinstance(given, Sequence) or not all(isinstance(callback, Callback) for callback in given):
            raise ConfigError(f"callbacks={given!r} must be a list of instances of megatron_pp.Callback's subclasses")
        plugged_in = [_build(plug_in, index) for index, plug_in in enumerate(exp.trainer_cfg.callbacks)]
    callbacks: list[Callback] = []
    if interval := exp.monitor_cfg.layer_stats_interval:
        callbacks.append(LayerStats(interval))  # it comes first, so that the user's callbacks see its numbers
    callbacks += [*plugged_in, *given, *metric_loggers(exp.monitor_cfg, job.mesh)]
    if job.mesh.rank == 0:
        callbacks += [_MetricsFile(job.folder), ProgressDisplay()]
    if is_url(exp.checkpoint_cfg.branch_from or exp.checkpoint_cfg.init_from or ""):
        callbacks.append(DownloadCleaner())
    return callbacks


def _build(plug_in: CallbackPlugIn, index: int) -> Callback:
    name = f"build() of trainer_cfg.callbacks[{index}] ({plug_in.tag})"
    with explaining_user_errors(name):
        # A copy builds the callback, so that attributes which build() sets stay out of the config.
        callback = copy.deepcopy(plug_in).build()
    if not isinstance(callback, Callback):
        raise ConfigError(
            f"{name} returned {callback!r}", advice="return an instance of a subclass of megatron_pp.Callback"
        )
    return callback


class _MetricsFile(Callback):
    """Appends each line of metrics to metrics.jsonl."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder

    def on_log(self, run: Run, metrics: dict[str, Any]) -> None:
        self._folder.log(metrics)


class DownloadCleaner(Callback):
    """Removes the download of a `branch_from` or `init_from` URL, once the run has a checkpoint of its own."""

    def on_checkpoint(self, run: Run, folder: Path) -> None:
        shutil.rmtree(run.output_dir / DOWNLOADS_FOLDER, ignore_errors=True)
