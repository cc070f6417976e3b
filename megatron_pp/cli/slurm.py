"""Runs `megatron-pp slurm`: checks the recipe, and writes or submits its batch script."""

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
from megatron_pp.config.auto import fewest_ranks
from megatron_pp.config.overrides.apply import apply_overrides
from megatron_pp.distributed.slurm import FINAL_ANSWERS, gpus_in, most_gpus_of_a_node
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
from megatron_pp.train.state.identity import Asked
from megatron_pp.utils.urls import argument_without_credentials

logger = logging.getLogger(__name__)

_USUAL_GPUS_OF_A_NODE = 8
_MEMORY_OPTIONS = "mem", "mem-per-node", "mem-per-cpu", "mem-per-gpu"
_LEAST = {"gpus_per_node": 1, "nproc_per_node": 1, "cpus_per_node": 1, "warn_seconds": 1, "max_restarts": 0}


def run(args: argparse.Namespace) -> None:
    _refuse_secrets_in_flags(args)
    args.overrides = with_secrets_from_environment(args.overrides)
    secrets = secrets_of(args.overrides)
    counts = _node_counts(args.nodes)
    for name, least in _LEAST.items():
        if (value := getattr(args, name)) is not None and value < least:
            raise ConfigError(
                f"--{name.replace('_', '-')}={value} is out of range", advice=f"it must be at least {least}"
            )
    processes = args.nproc_per_node or args.gpus_per_node or 1
    if processes > (args.gpus_per_node or processes):
        raise ConfigError(
            f"--nproc-per-node={processes} needs a GPU for each rank", advice="lower it, or raise --gpus-per-node"
        )
    directives, setup = _directives(args, counts, processes), setup_script(args.setup, Path.cwd())
    load_plug_ins(args.plugins)
    asked = apply_overrides(load_recipe(args.recipe), args.overrides)
    exp = _check_recipe(args, asked, counts, processes)
    parts = (
        ["controller.sbatch", "nodes.sbatch", "job.sbatch"] if len(counts) > 1 else ["controller.sbatch", "job.sbatch"]
    )
    job = [resources.files("megatron_pp.launch.slurm").joinpath(name).read_text() for name in parts]
    script = "\n".join(filter(None, [directives, setup, _settings(args, counts, processes, exp), *job]))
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
    """This comes first, since other errors quote the flags. Set-up lines have a check of their own."""
    for name, value in vars(args).items():
        if name not in ("overrides", "setup"):
            for text in value if isinstance(value, list) else [value]:
                refuse_secret_in_flag(str(text), "RECIPE" if name == "recipe" else f"--{name.replace('_', '-')}")


def _node_counts(text: str) -> range:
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
    """For each count of nodes. A planner that can use the fewest can use more, if only by leaving some idle."""
    is_elastic, is_auto = len(counts) > 1, asked.model_cfg.parallel.auto
    warnings: list[str] = []
    for_every_count = Asked(asked)  # so that its files are read once

    def check(ranks: int) -> Preflight:
        with as_if_run(find_recipe(args.recipe), args.overrides):  # so that it finds the run which the job resumes
            return check_without_data(for_every_count, ranks)

    def problem_with(ranks: int) -> str | None:
        try:
            check(ranks)
        except ConfigError as error:
            return error.problem
        return None

    for nodes in sorted({counts[0], counts[-1]}) if is_auto else counts:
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
        warnings += preflight.doubts
    if is_elastic and preflight.exp.checkpoint_cfg.interval_minutes is None:
        warnings.append(
            "a lost node costs the steps since the last checkpoint; checkpoint_cfg.interval_minutes bounds their time"
        )
    for warning in dict.fromkeys(warnings):
        logger.warning("%s", warning)
    return preflight.exp


def _directives(args: argparse.Namespace, counts: range, processes: int) -> str:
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
    directives += ["--requeue", *["--no-kill"] * (len(counts) > 1), *args.sbatch]
    for directive in directives:
        if not directive.startswith("-") or not directive.isprintable():
            raise ConfigError(
                f"{directive!r} is not an option for sbatch", advice="write one line, as in --sbatch=--qos=high"
            )
    check_sbatch_options(args.sbatch, asked | {"signal": args.warn_seconds and options["signal"]}, counts)
    return "#!/bin/bash\n" + "".join(f"#SBATCH {directive}\n" for directive in directives)


def _needs_all_memory(args: argparse.Namespace) -> bool:
    """Even a job that has whole nodes gets only the cluster's default memory, unless it asks for more."""
    options = sbatch_options(args.sbatch)
    if any(name in options or f"SBATCH_{name.upper().replace('-', '_')}" in os.environ for name in _MEMORY_OPTIONS):
        return False
    if options.get("exclusive", "user") not in ("user", "mcs", "topo"):
        return True
    partition = options.get("partition") or args.partition or os.environ.get("SBATCH_PARTITION")
    gpus = args.gpus_per_node or gpus_in(options.get("gres", "")) or gpus_in(f"gpu:{options.get('gpus-per-node')}")
    return gpus > 0 and gpus >= (most_gpus_of_a_node(partition) or _USUAL_GPUS_OF_A_NODE)


def _settings(args: argparse.Namespace, counts: range, processes: int, exp: Experiment) -> str:
    """Returns the variables that the .sbatch files read."""
    directory, log_dir = Path.cwd(), Path(args.log_dir).expanduser().absolute()
    recipe, plug_ins = find_recipe(args.recipe).absolute(), [find_plug_ins(name).absolute() for name in args.plugins]
    srun, wrapper, output = srun_words(args.srun), words_of(args.wrapper, "--wrapper"), []
    # Another Python has its own copy of the built-in recipes, and may not see this one's.
    goes_by_name = bool(args.container or args.python) and args.recipe in builtin_recipes()
    if args.container:
        output = [Path(folder).expanduser().absolute() for folder in filter(None, [exp.trainer_cfg.output_dir])]
        code = [file.parent for file in [*plug_ins, *[recipe] * (not goes_by_name)]]
        container = _container(args, srun, [directory, log_dir, *output, *code])
        has_gpus = bool(args.gpus_per_node) or any(re.match(r"--gres|--gpus|-G", option) for option in args.sbatch)
        srun, wrapper = container.srun_options(directory) + srun, container.command(directory, has_gpus) + wrapper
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
        "final_answers": FINAL_ANSWERS,
        "fewest_nodes": counts[0] if len(counts) > 1 else 0,
    }
    arrays: dict[str, Sequence[object]] = {
        "mounted_output": output,
        "container_options": [word for word in srun if word.startswith(SRUN_PREFIXES)],
        "srun_options": [word for word in srun if not word.startswith(SRUN_PREFIXES)],
        "wrapper": wrapper,
        "arguments": [
            args.recipe if goes_by_name else recipe,
            *(f"--plugins={file}" for file in plug_ins),
            *map(without_secret, args.overrides),
        ],
    }
    lines = [f"{name}={shlex.quote(str(value))}" for name, value in values.items()]
    for name, words in arrays.items():
        lines += [f"{name}=(", *(f"    {shlex.quote(str(word))}" for word in words), ")"] if words else [f"{name}=()"]
    return "".join(f"{line}\n" for line in lines)


def _container(args: argparse.Namespace, srun: Sequence[str], folders: Sequence[Path]) -> Container:
    for word in (*srun, *args.sbatch):
        if re.match(r"--(container(-image|-mounts)?|environment)([= ]|$)", word):
            raise ConfigError(
                f"{word} contradicts --container {args.container}", advice="drop it, and add folders with --mount"
            )
    return Container.of(args.container, args.container_runtime, args.mount, folders)


def _warning_seconds(time: str | None, asked: int | None) -> int:
    limit = limit_seconds(time) if time is not None else 0
    if asked is None:
        return min(DEFAULT_WARNING_SECONDS, limit // 4) if limit else DEFAULT_WARNING_SECONDS
    if asked > 65535 or 0 < limit <= asked:
        raise ConfigError(f"--warn-seconds={asked} is too long", advice="it must be below --time, and at most 65535")
    return asked


def limit_seconds(time: str) -> int:
    """sbatch's forms of a time limit. 0 is none."""
    if time.upper() in ("UNLIMITED", "INFINITE"):
        return 0
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", time)
    if not match:
        raise ConfigError(f"--time={time} is not a time limit", advice="write minutes, HH:MM:SS or DAYS-HH:MM:SS")
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    seconds = 86400 * int(match[1] or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))
    return -(-seconds // 60) * 60  # SLURM rounds up to minutes


def _submit(script: str, secrets: dict[str, str]) -> None:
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
