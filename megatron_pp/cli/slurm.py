"""Runs `megatron-pp slurm`, which checks a recipe and prints or submits a SLURM batch script that trains it.

The script is put together in this order:

1. The #SBATCH directives come from the flags.
2. The user's set-up lines follow, such as `module load`.
3. Shell variables then say what to run, and where.
4. The fixed parts in launch/slurm/*.sbatch read those variables. They start the ranks, restart them after a failure,
   and requeue the job at its time limit. nodes.sbatch is included only for an elastic job, whose `--nodes` is a range.
"""

import argparse
import logging
import os
import re
import shlex
import signal
import subprocess
import sys
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from megatron_pp.cli.arguments import DEFAULT_CPUS_PER_GPU, DEFAULT_WARNING_SECONDS
from megatron_pp.cli.run_arguments import flag_of
from megatron_pp.config.auto import fewest_ranks
from megatron_pp.config.overrides.apply import apply_overrides
from megatron_pp.distributed.slurm import PERMANENT_ERRORS, gpus_in, most_gpus_of_a_node
from megatron_pp.errors import ConfigError
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.launch.dry_run import Preflight, check_without_data
from megatron_pp.launch.recipes import (
    as_if_run,
    builtin_recipes,
    find_plug_ins,
    find_recipe,
    load_plug_ins,
    load_recipe,
)
from megatron_pp.launch.slurm.container import SRUN_PREFIXES, Container
from megatron_pp.launch.slurm.job_secrets import (
    refuse_secret_in_flag,
    secrets_of,
    with_secrets_from_environment,
    without_secret,
)
from megatron_pp.launch.slurm.options import (
    check_sbatch_options,
    require_exported,
    sbatch_options,
    srun_words,
    words_of,
)
from megatron_pp.launch.slurm.setup_lines import setup_script
from megatron_pp.train.state.identity import RequestedExperiment
from megatron_pp.utils.urls import argument_without_credentials

logger = logging.getLogger(__name__)

_USUAL_GPUS_OF_A_NODE = 8
_MEMORY_OPTIONS = "mem", "mem-per-node", "mem-per-cpu", "mem-per-gpu"
_MINIMUMS = {"gpus_per_node": 1, "nproc_per_node": 1, "cpus_per_node": 1, "warn_seconds": 1, "max_restarts": 0}


def run(args: argparse.Namespace) -> None:
    _refuse_secrets_in_flags(args)
    args.overrides = with_secrets_from_environment(args.overrides)
    secrets = secrets_of(args.overrides)
    counts = _node_counts(args.nodes)
    for name, least in _MINIMUMS.items():
        if (value := getattr(args, name)) is not None and value < least:
            raise ConfigError(f"{flag_of(name)}={value} is out of range", advice=f"it must be at least {least}")
    processes = args.nproc_per_node or args.gpus_per_node or 1
    if args.gpus_per_node and processes > args.gpus_per_node:
        raise ConfigError(
            f"--nproc-per-node={processes} needs a GPU for each rank", advice="lower it, or raise --gpus-per-node"
        )
    directives = _directives(args, counts, processes)
    setup = setup_script(args.setup, Path.cwd())
    load_plug_ins(args.plugins)
    asked = apply_overrides(load_recipe(args.recipe), args.overrides)
    exp = _check_recipe(args, asked, counts, processes)
    parts = (
        ["controller.sbatch", "nodes.sbatch", "job.sbatch"] if len(counts) > 1 else ["controller.sbatch", "job.sbatch"]
    )
    job = [resources.files("megatron_pp.launch.slurm").joinpath(name).read_text() for name in parts]
    script = "\n".join(filter(None, [directives, setup, _script_variables(args, counts, processes, exp), *job]))
    for variable in secrets:
        require_exported(variable, args.sbatch)
    if args.submit:
        _submit(script, secrets)
        return
    for variable, value in secrets.items():
        if os.environ.get(variable) != value:
            logger.warning(
                "a script holds no login or signature, so where you run sbatch, export %s as %s with its credentials; "
                "--submit does that for you",
                variable,
                argument_without_credentials(value),
            )
    print(script, end="")


def _refuse_secrets_in_flags(args: argparse.Namespace) -> None:
    """Raises ConfigError if a flag holds a URL with credentials. It must run first, since other errors quote flags.

    Overrides and set-up lines have checks of their own.
    """
    for name, value in vars(args).items():
        if name not in ("overrides", "setup"):
            for text in value if isinstance(value, list) else [value]:
                refuse_secret_in_flag(str(text), "RECIPE" if name == "recipe" else flag_of(name))


def _node_counts(text: str) -> range:
    """Parses `--nodes`, which is COUNT or MIN:MAX, into the numbers of nodes that the job may run on."""
    if not (match := re.fullmatch(r"(-?\d+)(?:[:-](\d+))?", text.strip())):
        raise ConfigError(
            f"--nodes={text} is not a count of nodes", advice="write one such as 4, or a range such as 3:4"
        )
    fewest, most = int(match[1]), int(match[2] or match[1])
    if fewest < 1:
        raise ConfigError(f"--nodes={text} is out of range", advice="it must be at least 1")
    if fewest > most:
        raise ConfigError(
            f"--nodes={text} is an empty range", advice=f"write the lower count first, as in {most}:{fewest}"
        )
    return range(fewest, most + 1)


def _check_recipe(args: argparse.Namespace, asked: Experiment, counts: range, processes: int) -> Experiment:
    """Checks the recipe for each number of nodes in `counts`, and returns it resolved for the highest.

    Under `parallel.auto` only the lowest and highest are checked. A planner that can use the fewest nodes can use more,
    if only by leaving some idle.
    """
    is_elastic = len(counts) > 1
    is_auto = asked.model_cfg.parallel.auto
    warnings: list[str] = []
    for_every_count = RequestedExperiment(asked)  # it is shared, so that the recipe's files are read only once

    def check(ranks: int) -> Preflight:
        with as_if_run(find_recipe(args.recipe), args.overrides):  # so that it finds the run which the job resumes
            return check_without_data(for_every_count, ranks)

    def problem_with(ranks: int) -> str | None:
        try:
            check(ranks)
        except ConfigError as error:
            return error.problem
        return None

    counts_to_check = sorted({counts[0], counts[-1]}) if is_auto else counts
    for nodes in counts_to_check:
        try:
            preflight = check(nodes * processes)
        except ConfigError as error:
            if problem_with(fewest_ranks(asked)) == error.problem:  # so the size of the job is not the cause
                raise
            if is_elastic:
                advice = "" if is_auto else "; model_cfg.parallel.auto=true finds a layout for any count"
                error.add_remark(f"with {nodes} of --nodes={args.nodes}{advice}")
            else:
                error.add_remark(f"the job has --nodes={nodes} times --nproc-per-node={processes}")
            raise
        warnings += preflight.warnings
    if is_elastic and preflight.exp.checkpoint_cfg.interval_minutes is None:
        warnings.append(
            "a lost node costs the steps since the last checkpoint; checkpoint_cfg.interval_minutes bounds their time"
        )
    for warning in dict.fromkeys(warnings):
        logger.warning("%s", warning)
    return preflight.exp


def _directives(args: argparse.Namespace, counts: range, processes: int) -> str:
    """Returns the first lines of the script: the shebang and the #SBATCH directives."""
    asked = {
        "job-name": args.job_name or None,
        "partition": args.partition,
        "account": args.account,
        "time": args.time,
        "nodes": f"{counts[0]}-{counts[-1]}" if len(counts) > 1 else counts[0],
        "gpus-per-node": args.gpus_per_node,
        "cpus-per-task": args.cpus_per_node,
    }
    options = asked | {
        "job-name": args.job_name or re.sub(r"[^\w.-]", "_", find_recipe(args.recipe).stem),
        "cpus-per-task": args.cpus_per_node or DEFAULT_CPUS_PER_GPU * (args.gpus_per_node or 0) or processes,
        "ntasks-per-node": 1 if len(counts) == 1 else None,  # with it, SLURM grants only the fewest of a range
        "signal": f"B:USR1@{_warning_seconds(args.time, args.warn_seconds)}",
        "open-mode": "append",
        "mem": 0 if not args.default_memory and _needs_all_memory(args) else None,
    }
    directives = [f"--{name}={shlex.quote(str(value))}" for name, value in options.items() if value is not None]
    directives.append("--requeue")
    if len(counts) > 1:
        directives.append("--no-kill")  # an elastic job outlives the loss of a node
    directives += args.sbatch
    for directive in directives:
        if not directive.startswith("-") or not directive.isprintable():
            raise ConfigError(
                f"{directive!r} is not an option for sbatch", advice="write one line, as in --sbatch=--qos=high"
            )
    check_sbatch_options(args.sbatch, asked | {"signal": args.warn_seconds and options["signal"]}, counts)
    return "#!/bin/bash\n" + "".join(f"#SBATCH {directive}\n" for directive in directives)


def _needs_all_memory(args: argparse.Namespace) -> bool:
    """Returns whether the job fills its nodes and no option of the user's sets its memory.

    Even a job that has whole nodes gets only the cluster's default memory, unless it asks for more.
    """
    options = sbatch_options(args.sbatch)
    if any(name in options or f"SBATCH_{name.upper().replace('-', '_')}" in os.environ for name in _MEMORY_OPTIONS):
        return False
    if options.get("exclusive", "user") not in ("user", "mcs", "topo"):
        return True
    partition = options.get("partition") or args.partition or os.environ.get("SBATCH_PARTITION")
    gpus = args.gpus_per_node or gpus_in(options.get("gres", "")) or gpus_in(f"gpu:{options.get('gpus-per-node')}")
    return gpus > 0 and gpus >= (most_gpus_of_a_node(partition) or _USUAL_GPUS_OF_A_NODE)


def _script_variables(args: argparse.Namespace, counts: range, processes: int, exp: Experiment) -> str:
    """Returns the lines of bash that set the variables which the .sbatch files read."""
    directory = Path.cwd()
    log_dir = Path(args.log_dir).expanduser().absolute()
    recipe = find_recipe(args.recipe).absolute()
    plug_ins = [find_plug_ins(name).absolute() for name in args.plugins]
    srun = srun_words(args.srun)
    wrapper = words_of(args.wrapper, "--wrapper")
    output: list[Path] = []
    # Another Python has its own copy of the built-in recipes, and may not see this one's.
    is_passed_by_name = bool(args.container or args.python) and args.recipe in builtin_recipes()
    if args.container:
        if exp.trainer_cfg.output_dir:
            output.append(Path(exp.trainer_cfg.output_dir).expanduser().absolute())
        code_files = plug_ins if is_passed_by_name else [*plug_ins, recipe]
        container = _container(args, srun, [directory, log_dir, *output, *(file.parent for file in code_files)])
        has_gpus = bool(args.gpus_per_node) or any(re.match(r"--gres|--gpus|-G", option) for option in args.sbatch)
        srun = container.srun_options(directory) + srun
        wrapper = container.command(directory, has_gpus) + wrapper
    elif args.mount or args.container_runtime:
        raise ConfigError(
            f"--{'mount' if args.mount else 'container-runtime'} needs an image", advice="add --container IMAGE"
        )
    values = {
        "directory": directory,
        "python": os.path.expanduser(args.python or ("python3" if args.container else sys.executable)),
        "log_dir": log_dir,
        "processes_per_node": processes,
        "max_restarts": args.max_restarts,
        "permanent_errors": PERMANENT_ERRORS,
        "fewest_nodes": counts[0] if len(counts) > 1 else 0,
    }
    arrays: dict[str, Sequence[object]] = {
        "mounted_output": output,
        "container_options": [word for word in srun if word.startswith(SRUN_PREFIXES)],
        "srun_options": [word for word in srun if not word.startswith(SRUN_PREFIXES)],
        "wrapper": wrapper,
        "arguments": [
            args.recipe if is_passed_by_name else recipe,
            *(f"--plugins={file}" for file in plug_ins),
            *map(without_secret, args.overrides),
        ],
    }
    lines = [f"{name}={shlex.quote(str(value))}" for name, value in values.items()]
    for name, words in arrays.items():
        lines += [f"{name}=(", *(f"    {shlex.quote(str(word))}" for word in words), ")"] if words else [f"{name}=()"]
    return "".join(f"{line}\n" for line in lines)


def _container(args: argparse.Namespace, srun: Sequence[str], folders: Sequence[Path]) -> Container:
    """Returns the job's container, with `folders` mounted. Raises ConfigError if another option also sets one up."""
    for word in (*srun, *args.sbatch):
        if re.match(r"--(container(-image|-mounts)?|environment)([= ]|$)", word):
            raise ConfigError(
                f"{word} contradicts --container {args.container}", advice="drop it, and add folders with --mount"
            )
    return Container.of(args.container, args.container_runtime, args.mount, folders)


def _warning_seconds(time: str | None, asked: int | None) -> int:
    """Returns how long before its time limit the job gets the signal to save."""
    limit = limit_seconds(time) if time is not None else 0
    if asked is None:
        return min(DEFAULT_WARNING_SECONDS, limit // 4) if limit else DEFAULT_WARNING_SECONDS
    if asked > 65535 or 0 < limit <= asked:
        raise ConfigError(f"--warn-seconds={asked} is too long", advice="it must be below --time, and at most 65535")
    return asked


def limit_seconds(time: str) -> int:
    """Parses a time limit in any of sbatch's forms into seconds. It returns 0 for no limit."""
    if time.upper() in ("UNLIMITED", "INFINITE"):
        return 0
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", time)
    if not match:
        raise ConfigError(f"--time={time} is not a time limit", advice="write minutes, HH:MM:SS or DAYS-HH:MM:SS")
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    seconds = 86400 * int(match[1] or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))
    return (seconds + 59) // 60 * 60  # SLURM rounds up to minutes


def _submit(script: str, secrets: dict[str, str]) -> None:
    """Hands `script` to sbatch, with `secrets` in the environment that the job inherits."""
    try:
        done = subprocess.run(
            ["sbatch"], input=script, env=os.environ | secrets, stderr=subprocess.PIPE, errors="surrogateescape"
        )
    except OSError as error:
        raise ConfigError(
            f"cannot run sbatch: {error.strerror}",
            advice="submit from a login node, or drop --submit to print the script",
        ) from error
    if done.returncode not in (0, -signal.SIGPIPE):  # sbatch writes to standard output only once the job is queued
        raise ConfigError(f"sbatch refused the job: {'; '.join(done.stderr.strip().splitlines())}")
    sys.stderr.write(done.stderr)
