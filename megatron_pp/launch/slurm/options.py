"""Checks the options that a user passes through to sbatch and srun against those that the job's script relies on."""

import logging
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence

from megatron_pp.errors import ConfigError

logger = logging.getLogger(__name__)

_LONG_NAMES = {
    "A": "account",
    "c": "cpus-per-task",
    "D": "chdir",
    "J": "job-name",
    "k": "no-kill",
    "K": "kill-on-bad-exit",
    "n": "ntasks",
    "N": "nodes",
    "p": "partition",
    "r": "relative",
    "t": "time",
}
_ONE_TASK = "the job starts one launcher on each node; set the ranks with --nproc-per-node"
_RESTARTS = "the job restarts all ranks when one fails; see --max-restarts"
_OWN_STEP = "the job starts its own command, in its own allocation; drop it"
_REFUSED_FOR_SRUN = {
    **dict.fromkeys(("ntasks", "ntasks-per-node", "tasks-per-node", "ntasks-per-gpu"), _ONE_TASK),
    **dict.fromkeys(("nodes", "relative"), "the ranks run on all of the job's nodes; set --nodes"),
    **dict.fromkeys(("kill-on-bad-exit", "no-kill"), _RESTARTS),
    **dict.fromkeys(("multi-prog", "pty", "jobid", "test-only"), _OWN_STEP),
    **dict.fromkeys(("time", "signal"), "the job saves before its own limit; set --time and --warn-seconds"),
    **dict.fromkeys(("chdir", "container-workdir"), "the job runs in the current folder; change to the one you want"),
    "cpus-per-task": "each node's launcher gets all of the job's cores there; set --cpus-per-node",
    "export": "the ranks need the job's whole environment; add to it with --setup 'export NAME=VALUE'",
}


def check_sbatch_options(directives: Sequence[str], flags: Mapping[str, object], nodes: range) -> None:
    """Raises ConfigError for an `--sbatch` option that would break the job, and warns of one that replaces a flag.

    `flags` has the values that the user's other flags set, under sbatch's names. Of two values, sbatch takes the last.
    """
    for directive in directives:
        for name, value in _options(words_of(directive, "--sbatch")):
            if reason := _harm_of_sbatch_option(name, value, nodes):
                raise ConfigError(f"--sbatch={directive} would break the job: {reason}")
            if name == "signal" and not re.fullmatch(r"R?BR?:((SIG)?(USR1|TERM)|10|15)(@\d+)?", value.upper()):
                logger.warning(
                    "with --sbatch=%s the job will not save before its time limit, as it does when its script gets "
                    "SIGUSR1; set the time with --warn-seconds instead",
                    directive,
                )
            elif flags.get(name) is not None and str(flags[name]) not in (value, value.rpartition(":")[2]):
                logger.warning(
                    "--sbatch=%s replaces the %s=%s that another flag asks for", directive, name, flags[name]
                )


def sbatch_options(directives: Sequence[str]) -> dict[str, str]:
    """Returns the last value of each option, by its long name."""
    return {name: value for directive in directives for name, value in _options(words_of(directive, "--sbatch"))}


def require_exported(variable: str, directives: Sequence[str]) -> None:
    """Refuses a job that would not get `variable` from the environment in which it is submitted."""
    exported = os.environ.get("SBATCH_EXPORT") or sbatch_options(directives).get("export", "ALL")
    if variable not in exported.split(",") and "ALL" not in exported.upper().split(","):
        raise ConfigError(
            f"the job takes a URL's credentials from the variable {variable}, which sbatch's --export leaves out",
            advice="add that name or ALL to --sbatch=--export, and to any SBATCH_EXPORT",
        )


def _harm_of_sbatch_option(name: str, value: str, nodes: range) -> str | None:
    """Returns why the option would break the job, or None if it is harmless."""
    harmless_tasks = {"ntasks": str(nodes[0]), "ntasks-per-node": "1", "tasks-per-node": "1", "ntasks-per-gpu": None}
    if len(nodes) > 1 and name in harmless_tasks:
        return "a count of tasks fixes the count of nodes, and --nodes is a range; drop it"
    if harmless_tasks.get(name, value) != value:
        return _ONE_TASK
    return _OWN_STEP if name == "wrap" else None


def srun_words(options: Sequence[str]) -> list[str]:
    """Splits the `--srun` options into arguments of srun. Raises ConfigError for one that would break the job."""
    words = []
    for option in options:
        option_words = words_of(option, "--srun")
        # srun would take any other word for the command.
        if not option_words or not all(re.match(r"--?\w", word) for word in option_words):
            raise ConfigError(
                f"{option!r} is not an option for srun", advice="join its name and value, as in --srun=--cpu-bind=none"
            )
        for name, _ in _options(option_words):
            if name in _REFUSED_FOR_SRUN:
                raise ConfigError(f"--srun={option} would break the job: {_REFUSED_FOR_SRUN[name]}")
        words += option_words
    return words


def words_of(text: str, flag: str) -> list[str]:
    """Splits the value of `flag` as a shell would, but expands nothing."""
    try:
        return shlex.split(text, comments=flag == "--sbatch")  # a directive may end in a comment
    except ValueError:
        raise ConfigError(f"{flag}={text} has a quote that does not end", advice="close it") from None


def _options(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yields each option's long name and value, from `--name=value`, `--name value`, `-nvalue` or `-n value`."""
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word.startswith("--"):
            name, _, value = word[2:].partition("=")
            yield name, value or following
        elif word.startswith("-") and word[1:2] in _LONG_NAMES:
            yield _LONG_NAMES[word[1]], word[2:] or following
