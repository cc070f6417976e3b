"""Sorts the arguments that a subcommand's parser left over into overrides and mistakes."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from megatron_pp.config.schema.other_tools import find_foreign_key
from megatron_pp.config.schema.suggestions import did_you_mean

_OVERRIDE_WITH_DASHES = re.compile(r"--[A-Za-z_][\w.-]*=")
_TO_SBATCH = "pass an option of sbatch as --sbatch=OPTION, as in --sbatch=--qos=high"
_SBATCH_OPTIONS = (
    *("--array", "--begin", "--chdir", "--comment", "--constraint", "--dependency", "--error", "--exclude"),
    *("--exclusive", "--mail-type", "--mail-user", "--mem", "--mem-per-cpu", "--mem-per-gpu", "--nice", "--nodelist"),
    *("--output", "--qos", "--reservation", "--switches", "--time-min"),
)
_ADVICE_BY_COMMAND = {
    "plan": dict.fromkeys(
        ("--nodes", "--nnodes", "--nproc-per-node", "--world-size"),
        "give the GPUs of all nodes as --gpus, and those of one node as --gpus-per-node",
    ),
    "slurm": {
        **dict.fromkeys(_SBATCH_OPTIONS, _TO_SBATCH),
        **dict.fromkeys(("--gres", "--gpus"), f"ask for GPUs with --gpus-per-node, or {_TO_SBATCH}"),
        **dict.fromkeys(("--ntasks", "--ntasks-per-node"), "set the ranks with --nproc-per-node"),
        "--cpus-per-task": "set --cpus-per-node",
    },
}
"""This holds the advice for the options of sbatch and torchrun that users try on our commands."""


def mistake_in(leftovers: Sequence[str], command: str, options: Collection[str]) -> str | None:
    """Returns the error for the first flag that is not a `--key=value` override, or None if there is no such flag.

    `options` holds the command's own flags. The keys of overrides are checked later, once the recipe is loaded.
    """
    for argument in leftovers:
        flag = argument.partition("=")[0]
        if advice := _ADVICE_BY_COMMAND.get(command, {}).get(flag):
            return f"unrecognized arguments: {argument}; {advice}"
        if not argument.startswith("-") or _OVERRIDE_WITH_DASHES.match(argument):
            continue
        if foreign := find_foreign_key(argument):
            return str(foreign.as_bare_flag())
        advice = did_you_mean(flag, options) or "if it is a config key, write key=value with no spaces"
        other_options = f"; {_TO_SBATCH}" if command == "slurm" else ""
        return f"unrecognized arguments: {argument}; {advice}{other_options}"
    return None


def in_typed_order(overrides: Sequence[str], argv: Sequence[str]) -> list[str]:
    """Returns the overrides as `key=value`, in their order in `argv`, since a later one replaces an earlier one."""
    unplaced = Counter(overrides)
    ordered = []
    for argument in argv:
        if unplaced[argument]:
            unplaced[argument] -= 1
            ordered.append(argument.removeprefix("--") if _OVERRIDE_WITH_DASHES.match(argument) else argument)
    return ordered
