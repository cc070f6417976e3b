"""Reads a recipe's command line (`key=value` overrides, `--help` and `--dry-run`), and then trains."""

import argparse
import contextlib
import sys
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import MISSING

import torch.distributed as dist

from megatron_pp.config.overrides.apply import apply_overrides
from megatron_pp.config.schema.keys import Key, checked, is_section, item_type, plug_in_type, walk
from megatron_pp.config.schema.plugins import PlugIn
from megatron_pp.distributed.job_folder import has_job_folder, tell_script
from megatron_pp.distributed.process import Place, current_place, has_launcher
from megatron_pp.distributed.slurm import requeue_job
from megatron_pp.errors import MegatronPPError, TrainingStopped
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.fault_tolerance.signals import SavedAndInterrupted
from megatron_pp.launch.closed_pipes import ignoring_closed_pipes
from megatron_pp.launch.deprecations import logging_deprecated_keys
from megatron_pp.launch.dry_run import dry_run
from megatron_pp.launch.error_reporting import reporting_errors
from megatron_pp.launch.recipes import add_plugins_argument, load_plug_ins
from megatron_pp.launch.slurm.job_secrets import with_secrets_from_environment
from megatron_pp.utils.terminal import log_to_terminal, print_safely


def run_recipe(experiment: Experiment, argv: Sequence[str] | None, train: Callable[[Experiment], object]) -> None:
    """Applies the command line to `experiment` and calls `train`. An error that the user can fix exits with a message.

    If the run saves and stops early, as it does before a time limit, its SLURM job is requeued.
    """
    owns_process_group = not dist.is_initialized()
    with reporting_errors():
        place = current_place()
        with log_to_terminal(place.rank), logging_deprecated_keys(place.rank), ignoring_closed_pipes():
            exp = _read_command_line(experiment, argv, place)
            if exp is None:
                return
            try:
                train(exp)
            except TrainingStopped:
                if place.rank == 0 and has_job_folder():
                    tell_script("requeue")
                elif place.rank == 0:
                    requeue_job()
            except SavedAndInterrupted:
                if not has_launcher():  # a launcher would take the exit status for a failure, and restart the ranks
                    raise
    if owns_process_group and dist.is_initialized():
        dist.destroy_process_group()


def _read_command_line(experiment: Experiment, argv: Sequence[str] | None, place: Place) -> Experiment | None:
    """Returns the experiment with its overrides applied, or None after printing the help or a dry run."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("--dry-run", action="store_true")
    add_plugins_argument(parser)
    flags, overrides = parser.parse_known_args(argv)
    try:
        overrides = with_secrets_from_environment(overrides)
        load_plug_ins(flags.plugins)
        if flags.help:
            text = _help(parser.prog, checked(Experiment, experiment))
        elif not flags.dry_run:
            return apply_overrides(experiment, overrides)
        else:
            with contextlib.redirect_stdout(sys.stderr):  # so that the output is a config file, with no log in it
                text = dry_run(apply_overrides(experiment, overrides), place.world_size)
    except MegatronPPError as error:
        error.on_every_rank = True  # all ranks read the same recipe and arguments
        raise
    if place.rank == 0:
        print_safely(text, sys.stdout)
    return None


def _help(program: str, experiment: Experiment) -> str:
    lines = [
        f"usage: {program} [--help] [--dry-run] [--plugins FILE] [key=value ...]",
        "",
        "  --dry-run       check and print the resolved config, without training",
        "  --plugins FILE  load the plug-ins and model families that a Python file defines; repeatable",
        "",
        "keys, with this recipe's values:",
    ]
    for key in walk(experiment):
        lines.append(f"  {key.name}{_assignment(key.value)}")
        lines += textwrap.wrap(_description(key), 100, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join(lines)


def _assignment(value: object) -> str:
    """Returns what follows the key in an override that sets `value`. It is empty for a section, whose keys follow."""
    if isinstance(value, PlugIn):
        return f"={value.tag}"
    if isinstance(value, list) and value and all(isinstance(item, PlugIn) for item in value):
        return f"=[{','.join(item.tag for item in value)}]"
    has_sections = is_section(value) or (isinstance(value, list) and any(map(is_section, value)))
    return "" if value is MISSING or has_sections else f"={value}"


def _description(key: Key) -> str:
    """Returns a key's help: its docstring, that of the plug-in which it holds, and the tags that it could hold."""
    parts = [key.doc]
    if isinstance(key.value, PlugIn):
        cls = type(key.value)
        if cls.__doc__ and not cls.__doc__.startswith(f"{cls.__name__}("):  # that is dataclass's default docstring
            parts.append(f"{key.value.tag}: {' '.join(cls.__doc__.split())}")
    kind = plug_in_type(key.annotation) or plug_in_type(item_type(key.annotation))
    if key.doc and kind and kind.registered:
        parts.append(f"Loaded tags: {', '.join(sorted(kind.registered))}.")
    return " ".join(filter(None, parts))
