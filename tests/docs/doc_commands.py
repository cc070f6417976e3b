"""Finds the shell commands in a page of the manual, and runs them without starting an interpreter for each."""

import contextlib
import io
import itertools
import re
import runpy
import shlex
from typing import NamedTuple

from torch.distributed.run import get_args_parser

from megatron_pp import cli

# These pages go from one command to the next, and test_tutorial.py and campaign/test_manual.py follow them.
HAVE_THEIR_OWN_TESTS = "tutorial.md", "multi_phase_pretraining.md"
NO_MONITORING = "monitor_cfg.tensorboard=false", "trainer_cfg.heartbeat_timeout=None"

_FENCE = re.compile(r"^ *```(\w*)[^\n]*\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
_SHELL_LANGUAGES = "bash", "sh", "shell", "console"
# Outside a shell block, only text that starts one of this project's programs is taken for a command.
_STARTS_OUR_PROGRAM = re.compile(
    r"(\w+=\S+ )*((torchrun|srun|sbatch|python[\d.]*) (.* )?)?"
    r"(megatron-pp\b|-m megatron_pp\b|(scripts|benchmarks)/\w+\.(sh|sbatch)\b)"
    r"|(\w+=\S+ )*(torchrun|srun|python[\d.]*) (.* )?\S+\.py\b"
)


class Invocation(NamedTuple):
    """A command as a number of processes, each of which runs `megatron-pp` with these arguments."""

    processes: int
    arguments: list[str]


def code_blocks(page, *languages):
    return [code for language, code in _FENCE.findall(page) if language in languages]


def commands_in(page):
    """Returns the commands of a Markdown page or a docstring in order, without their comments.

    They are every line of a shell block, and any other line or inline code that starts one of our programs.
    """
    found, parts = [], _FENCE.split(page.replace("\\\n", ""))
    for prose, language, code in itertools.zip_longest(parts[::3], parts[1::3], parts[2::3], fillvalue=""):
        spans = re.findall(r"`([^`]+)`|^((?:\w+=\S+ )*(?:python|torchrun|megatron-pp) [^`\n]+)$", prose, re.MULTILINE)
        texts = [" ".join((inline or line).split()) for inline, line in spans]
        found += filter(_STARTS_OUR_PROGRAM.match, texts)
        lines = [line.strip().removeprefix("$ ") for line in code.splitlines()]
        if language in _SHELL_LANGUAGES:
            found += lines
        elif not language:
            found += filter(_STARTS_OUR_PROGRAM.match, lines)
    without_comments = (re.sub(r"(^|\s+)#.*", "", command) for command in found)
    return [" ".join(command.split()) for command in without_comments if command]


def shell_commands_in(page):
    """Returns the commands of a page's shell blocks alone, which are the steps that its reader takes."""
    return [it for code in code_blocks(page, *_SHELL_LANGUAGES) for it in commands_in(f"```sh\n{code}```")]


def words_of(command):
    """Splits a command as the shell does, and drops the environment variables that are set before it."""
    return list(itertools.dropwhile(lambda word: re.match(r"[A-Z_]+=", word), shlex.split(command)))


def as_invocation(words):
    """Translates `megatron-pp`, `python` or `torchrun` with a recipe or `-m megatron_pp`. torchrun parses its flags."""
    program, *arguments = words
    if program == "megatron-pp":
        return Invocation(1, arguments)
    processes = 1
    if program == "torchrun":
        launch = get_args_parser().parse_args(arguments)
        processes = int(launch.nproc_per_node) * int(launch.nnodes.partition(":")[0])
        arguments = [*(["-m"] if launch.module else []), launch.training_script, *launch.training_script_args]
    else:
        assert program == "python", f"{program} is not a program that the tests can run"
    if arguments[:2] == ["-m", "megatron_pp"]:
        return Invocation(processes, arguments[2:])
    return Invocation(processes, ["train", *arguments])


def output_in(folder, arguments):
    """Runs `megatron-pp` in this process, and returns what it printed."""
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            cli.main(arguments)
        except SystemExit as end:  # argparse ends a --help so
            assert not end.code, f"megatron-pp {shlex.join(arguments)} failed; its message is in the captured stderr"
    return output.getvalue()


def output_of(invocation, folder, ranks):
    """Returns what rank 0 printed."""
    if invocation.processes == 1:
        return output_in(folder, invocation.arguments)
    return ranks.run(invocation.processes, output_in, folder, invocation.arguments)[0]


def save_python_files(page, folder):
    """Saves each Python block of a page under the name in its first line, as the page tells its reader to."""
    for source in code_blocks(page, "python"):
        (folder / re.match(r"# (\w+\.py)\n", source)[1]).write_text(source)


def output_of_script(name, folder):
    """Runs a Python file that takes no arguments in this process, and returns what it printed."""
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(name, run_name="__main__")
    return output.getvalue()
