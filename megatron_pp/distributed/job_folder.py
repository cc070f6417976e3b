"""Marker files through which the ranks talk with the batch script that `megatron-pp slurm` writes.

Signals and exit statuses will not do: torchrun kills the ranks soon after it passes a signal on, and hides their
statuses from the script.
"""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

VARIABLE = "MEGATRON_PP_JOB_DIR"


def has_job_folder() -> bool:
    return bool(os.environ.get(VARIABLE))


def is_told_to_stop() -> bool:
    return has_job_folder() and os.path.exists(Path(os.environ[VARIABLE], "stop"))


def script_has_restarted() -> bool:
    with contextlib.suppress(OSError):
        return has_job_folder() and Path(os.environ[VARIABLE], "attempt").read_text().strip() != "0"
    return False


def tell_script(outcome: Literal["requeue", "no-restart"]) -> None:
    if has_job_folder():
        with contextlib.suppress(OSError):  # a full disk must not hide the error that it caused
            Path(os.environ[VARIABLE], outcome).touch()


def tell_script_of_nodes(finding: Literal["blamed", "faulty"], nodes: Iterable[str]) -> None:
    """An elastic job leaves out a faulty node at once, and one that is blamed for a failure at the second time."""
    if has_job_folder():
        with contextlib.suppress(OSError):
            for node in nodes:
                Path(os.environ[VARIABLE], f"{finding}.{node}").touch()
