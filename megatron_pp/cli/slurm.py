"""Print a SLURM batch script that trains a recipe, or submit it."""

import argparse
import logging
import re
import shlex
import subprocess
import sys
from importlib import resources
from pathlib import Path

from megatron_pp.config.overrides import apply_overrides
from megatron_pp.errors import ConfigError
from megatron_pp.launch.command_line import check_without_data
from megatron_pp.launch.recipes import add_plugins_argument, find_plug_ins, find_recipe, load_plug_ins, load_recipe

logger = logging.getLogger(__name__)

_WARNING_SECONDS = 300
_CPUS_PER_GPU = 4
_LEAST = {"nodes": 1, "gpus_per_node": 1, "nproc_per_node": 1, "cpus_per_node": 1, "warn_seconds": 1, "max_restarts": 0}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("recipe", metavar="RECIPE", help="a recipe's file, a built-in recipe's name, or a run's config.yaml")
    add("overrides", metavar="key=value", nargs="*", help="overrides for the recipe")
    add_plugins_argument(parser)
    add("--nodes", type=int, required=True)
    add("--gpus-per-node", type=int, help="default: none are asked for")
    add("--nproc-per-node", type=int, help="ranks on a node (default: one for each GPU, or 1)")
    add("--cpus-per-node", type=int, help=f"default: {_CPUS_PER_GPU} for each GPU, or 1 for each rank")
    add("--time", help="limit of one allocation, as sbatch takes it, such as 4:00:00 (default: the partition's)")
    add("--warn-seconds", type=int, help=f"save this long before the limit (default: {_WARNING_SECONDS}, or a quarter)")
    add("--max-restarts", type=int, default=3, help="after failures, within one allocation (default: 3)")
    add("--partition")
    add("--account")
    add("--job-name", help="default: the recipe's name")
    add("--log-dir", default="slurm-logs", help="gets JOB_ID/NODE.log (default: slurm-logs)")
    add("--sbatch", action="append", default=[], metavar="OPTION", help="any other, as in --sbatch=--mem=0; repeatable")
    add("--submit", action="store_true", help="hand the script to sbatch instead of printing it")


def run(args: argparse.Namespace) -> None:
    for name, least in _LEAST.items():
        if (value := getattr(args, name)) is not None and value < least:
            raise ConfigError(f"--{name.replace('_', '-')}={value} is out of range; it must be at least {least}")
    processes = args.nproc_per_node or args.gpus_per_node or 1
    if processes > (args.gpus_per_node or processes):
        raise ConfigError(f"--nproc-per-node={processes} needs a GPU for each rank; lower it, or raise --gpus-per-node")
    script = _script(args, processes)
    load_plug_ins(args.plugins)
    asked = apply_overrides(load_recipe(args.recipe), args.overrides)
    try:
        _, warnings = check_without_data(asked, args.overrides, args.nodes * processes)
    except ConfigError as error:
        if "process" not in str(error):
            raise
        raise ConfigError(f"{error} (the job has --nodes={args.nodes} times --nproc-per-node={processes})") from None
    for warning in warnings:
        logger.warning("%s", warning)
    if args.submit:
        _submit(script)
    else:
        print(script, end="")


def _script(args: argparse.Namespace, processes: int) -> str:
    recipe = find_recipe(args.recipe)
    options = {
        "job-name": args.job_name or re.sub(r"[^\w.-]", "_", recipe.stem),
        "partition": args.partition,
        "account": args.account,
        "time": args.time,
        "nodes": args.nodes,
        "ntasks-per-node": 1,
        "gpus-per-node": args.gpus_per_node,
        "cpus-per-task": args.cpus_per_node or _CPUS_PER_GPU * (args.gpus_per_node or 0) or processes,
        "signal": f"B:USR1@{_warning_seconds(args.time, args.warn_seconds)}",
        "open-mode": "append",
    }
    directives = [f"--{name}={shlex.quote(str(value))}" for name, value in options.items() if value is not None]
    directives += ["--requeue", *args.sbatch]
    for directive in directives:
        if not directive.startswith("-") or not directive.isprintable():
            raise ConfigError(f"{directive!r} is not an option for sbatch; write one line, as in --sbatch=--qos=high")
    settings = {
        "directory": Path.cwd(),
        "python": sys.executable,
        "log_dir": Path(args.log_dir).expanduser().absolute(),
        "processes_per_node": processes,
        "max_restarts": args.max_restarts,
    }
    plug_ins = [f"--plugins={find_plug_ins(name).absolute()}" for name in args.plugins]
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH {directive}" for directive in directives),
        "",
        *(f"{name}={shlex.quote(str(value))}" for name, value in settings.items()),
        "arguments=(",
        *(f"    {shlex.quote(argument)}" for argument in [str(recipe.absolute()), *plug_ins, *args.overrides]),
        ")",
        "",
        resources.files("megatron_pp.launch").joinpath("job.sbatch").read_text(),
    ]
    return "\n".join(lines)


def _warning_seconds(time: str | None, asked: int | None) -> int:
    limit = limit_seconds(time) if time is not None else 0
    if asked is None:
        return min(_WARNING_SECONDS, limit // 4) if limit else _WARNING_SECONDS
    if asked > 65535 or 0 < limit <= asked:
        raise ConfigError(f"--warn-seconds={asked} is too long; it must be below --time, and at most 65535")
    return asked


def limit_seconds(time: str) -> int:
    """sbatch's forms of a time limit. 0 is none."""
    if time.upper() in ("UNLIMITED", "INFINITE"):
        return 0
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", time)
    if not match:
        raise ConfigError(f"--time={time} is not a time limit; write minutes, HH:MM:SS or DAYS-HH:MM:SS")
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    seconds = 86400 * int(match[1] or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))
    return -(-seconds // 60) * 60  # SLURM rounds up to minutes


def _submit(script: str) -> None:
    try:
        done = subprocess.run(["sbatch"], input=script, stderr=subprocess.PIPE, errors="surrogateescape")
    except OSError as error:
        raise ConfigError(
            f"cannot run sbatch: {error.strerror}; submit from a login node, or drop --submit to print the script"
        ) from error
    if done.returncode:
        raise ConfigError(f"sbatch refused the job: {'; '.join(done.stderr.strip().splitlines())}")
    sys.stderr.write(done.stderr)
