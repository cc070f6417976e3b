"""Checks and embeds the shell commands with which a SLURM job begins, such as `module load` and `conda activate`."""

import os
import shlex
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from megatron_pp.errors import ConfigError
from megatron_pp.launch.slurm.job_secrets import refuse_secret_in_setup
from megatron_pp.utils.urls import redacted

# The lines run at the top level, since a function would make their `declare`s local. The job's own variables are set
# after them, so they cannot overwrite one.
_SCRIPT = """\
cd {directory} || exit 1
setup_lines=(
{lines}
)
trap '' USR1  # until the job's own trap is set
trap 'echo "error: a set-up line ended the job with status $?; fix it and submit again: $setup_line" >&2; exit 1' EXIT
for setup_line in "${{setup_lines[@]}}"; do
    set +eu  # the scripts of modules and conda read unset variables, and run commands that may fail
    eval "$setup_line" || exit
done
set +eu +o pipefail
trap - EXIT
"""


def setup_script(sources: Sequence[str | Path], directory: Path) -> str:
    """Returns bash that runs the `--setup` lines and `--setup-file` files in order. It is empty if there are none."""
    commands = [command for source in sources for command in _commands(source)]
    lines = "\n".join(f"    {shlex.quote(command)}" for command in commands)
    return _SCRIPT.format(directory=shlex.quote(str(directory)), lines=lines) if commands else ""


def _commands(source: str | Path) -> Iterator[str]:
    """Yields the commands of a line or a file. Each spans as many lines as bash needs to parse it, as an `if` does."""
    name = f"--setup-file {source}" if isinstance(source, Path) else f"--setup {redacted(source)!r}"
    command = syntax_error = ""
    first_line = 1
    for number, line in enumerate(_text(source, name).split("\n"), 1):
        if not command and line.strip()[:1] in ("", "#"):
            continue
        refuse_secret_in_setup(line, f"line {number} of {name}" if isinstance(source, Path) else "a --setup line")
        if not command:
            first_line = number
        command += line
        syntax_error = "it ends in a backslash" if line.endswith("\\") else _syntax_error(command)
        if syntax_error:  # the command may go on in the next line
            command += "\n"
        else:
            yield command
            command = ""
    if command:
        raise ConfigError(f"{name} is not valid bash from its line {first_line} on ({syntax_error})", advice="fix that")


def _text(source: str | Path, name: str) -> str:
    try:
        # A file's text is held as an argument's is, so that it reaches the script unchanged in any locale.
        text = os.fsdecode(source.expanduser().read_text("utf-8-sig").encode()) if isinstance(source, Path) else source
    except (OSError, UnicodeDecodeError) as error:
        reason = getattr(error, "strerror", "it is not text")
        raise ConfigError(f"cannot read {name}: {reason}", advice="name a file of shell commands") from error
    if any(line.startswith("#SBATCH") for line in text.split("\n")):
        raise ConfigError(
            f"{name} has an #SBATCH line, which would have no effect", advice="pass it as --sbatch=OPTION"
        )
    return text


def _syntax_error(command: str) -> str:
    """Returns the syntax error that bash finds in `command`, or an empty string. Nothing is run.

    Bash only warns of a here-document that has not ended, so anything that it prints counts as an error.
    """
    try:
        parsed = subprocess.run(["bash", "-n"], input=command, capture_output=True, errors="surrogateescape", env={})
    except OSError as error:
        raise ConfigError(
            f"cannot run bash to check the set-up lines: {error.strerror}", advice="install it"
        ) from error
    return parsed.stderr.partition("\n")[0].split(": ", 2)[-1]
