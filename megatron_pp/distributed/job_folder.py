"""Reads and writes the marker files through which the ranks talk with the batch script of `megatron-pp slurm`.

Signals and exit statuses will not do: containers and wrappers may not pass a signal on, and srun gives the script only
one status for all nodes.
"""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

VARIABLE = "MEGATRON_PP_JOB_DIR"


def has_job_folder() -> bool:
    """Returns whether the batch script started this process."""
    return bool(os.environ.get(VARIABLE))


def is_told_to_stop() -> bool:
    """Returns whether the batch script has asked the ranks to save and stop, as it does before the time limit."""
    return has_job_folder() and os.path.exists(Path(os.environ[VARIABLE], "stop"))


def tell_script(outcome: Literal["requeue", "no-restart"]) -> None:
    """Asks the batch script, if there is one, to requeue the job or not to restart its ranks."""
    if has_job_folder():
        with contextlib.suppress(OSError):  # a full disk must not hide the error that it caused
            Path(os.environ[VARIABLE], outcome).touch()


def tell_script_of_nodes(finding: Literal["blamed", "faulty"], nodes: Iterable[str], fault: str = "") -> None:
    """Reports bad nodes to the batch script, if there is one.

    An elastic job leaves out a faulty node at once, and a node that is blamed for a failure at the second time. The
    script prints `fault` after the name of a faulty node.
    """
    if has_job_folder():
        with contextlib.suppress(OSError):
            for node in nodes:
                Path(os.environ[VARIABLE], f"{finding}.{node}").write_text(fault)
