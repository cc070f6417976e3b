"""Empty files through which the ranks and the script of `megatron-pp slurm` talk, as torchrun passes on neither
a warning nor an exit status."""

import contextlib
import os
from pathlib import Path
from typing import Literal

VARIABLE = "MEGATRON_PP_JOB_DIR"


def has_job_folder() -> bool:
    return bool(os.environ.get(VARIABLE))


def is_told_to_stop() -> bool:
    return has_job_folder() and os.path.exists(Path(os.environ[VARIABLE], "stop"))


def tell_script(outcome: Literal["requeue", "no-restart"]) -> None:
    if has_job_folder():
        with contextlib.suppress(OSError):  # a full disk must not hide the error that it caused
            Path(os.environ[VARIABLE], outcome).touch()
