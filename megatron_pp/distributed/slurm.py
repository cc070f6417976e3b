"""Reads a task's place from SLURM's environment, asks SLURM about its nodes, and requeues the job."""

import logging
import os
import re
import subprocess
import time
from collections.abc import Sequence

from megatron_pp.errors import MegatronPPError
from megatron_pp.storage.retry import retried

logger = logging.getLogger(__name__)

PERMANENT_ERRORS = (
    "Invalid job id|presently disabled|permission denied|no longer pending|fatal: |Munge encode|not found|No such"
)
"""This matches the errors of SLURM's commands that a retry would meet too. Any other may be a busy controller."""

_PORTS = range(20_000, 29_473)  # a prime count, below torchrun's default and the ports that Linux hands out
_PORTS_OF_A_JOB = 16
_COMMAND_SECONDS = 60
_SECONDS_FOR_NODE_FACTS = 120
_SECONDS_FOR_A_REQUEUE = 3600


def started_by_srun() -> bool:
    """Returns whether srun started this process as one task of several, unlike a batch script or `srun --pty`."""
    is_task = os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1" and "SLURM_PTY_PORT" not in os.environ
    return is_task and "WORLD_SIZE" not in os.environ


def job_id() -> str | None:
    """Returns the id of the SLURM job, or None outside one."""
    return os.environ.get("SLURM_JOB_ID")


def seconds_until_the_time_limit() -> float | None:
    """Returns the seconds that the job has left, or None if that is not known, as before SLURM 23.02."""
    end_time = os.environ.get("SLURM_JOB_END_TIME", "")
    return int(end_time) - time.time() if end_time.isdigit() else None


def tasks_on_this_node() -> int:
    """Returns this node's entry in SLURM's list of task counts, in which `4(x2),3` means 4, 4, 3."""
    entries = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_STEP_TASKS_PER_NODE"])
    counts = [int(count) for count, nodes in entries for _ in range(int(nodes or 1))]
    return counts[int(os.environ["SLURM_NODEID"])]


def first_node(node_list: str) -> str:
    """Returns the first name in a SLURM node list: `gpu07` for `gpu[07-09,12],login1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]


def first_node_address() -> str:
    """Returns the address of the step's first node. It asks scontrol, as a node's name need not be a host name."""
    name = first_node(os.environ["SLURM_STEP_NODELIST"])
    try:
        address = re.search(r"\bNodeAddr=(\S+)", ask(["scontrol", "show", "node", name], _SECONDS_FOR_NODE_FACTS))
    except MegatronPPError:  # containers often lack SLURM's commands
        return name
    return address[1] if address else name


def step_port() -> int:
    """Returns the port on which the ranks meet. It differs between a job's steps, and between nearby job ids."""
    job, step = int(os.environ["SLURM_JOB_ID"]), int(os.environ["SLURM_STEP_ID"])
    return _PORTS[(job * _PORTS_OF_A_JOB + step % _PORTS_OF_A_JOB) % len(_PORTS)]


def most_gpus_of_a_node(partitions: str | None) -> int:
    """Returns the most GPUs that a node of `partitions`, or of the default one, has. It is 0 if sinfo fails."""
    try:
        table = ask(["sinfo", "--noheader", "--exact", "--format=%P %G"], _SECONDS_FOR_NODE_FACTS)
    except MegatronPPError:
        return 0
    most = 0
    for line in table.splitlines():
        name, _, resources = line.partition(" ")  # a star after the name marks the default partition
        is_wanted = name.removesuffix("*") in partitions.split(",") if partitions else name.endswith("*")
        if is_wanted:
            most = max(most, gpus_in(resources))
    return most


def gpus_in(resources: str) -> int:
    """Counts the GPUs in a list of SLURM's generic resources, such as `gpu:a100:4(S:0-1),shard:16`."""
    return sum(map(int, re.findall(r"(?:^|,)gpu:(?:[^:,(]+:)?(\d+)(?![^,(])", resources.strip())))


def requeue_job() -> None:
    """Asks SLURM to queue this batch job again, unless it was cancelled. Does nothing outside a batch job."""
    if not (job := job_id()):
        return

    def scontrol(*arguments: str) -> set[str]:
        return set(ask(["scontrol", *arguments, job], _SECONDS_FOR_A_REQUEUE).split())

    try:
        facts = scontrol("show", "job")
        if not {"BatchFlag=1", "Requeue=1"} <= facts or not facts & {"JobState=RUNNING", "Reason=TimeLimit"}:
            return
        logger.info("requeueing job %s", job)
        # With `Incomplete`, the controller skips a job that scancel or its time limit has ended meanwhile.
        scontrol("requeue", "Incomplete")
        if "Reason=TimeLimit" in scontrol("show", "job"):
            scontrol("requeue")
    except MegatronPPError as error:
        raise MegatronPPError(
            f"the run is saved, but job {job} cannot be requeued ({error.problem})", advice="submit it again to resume"
        ) from error


def ask(command: Sequence[str], seconds: float) -> str:
    """Returns the output of one of SLURM's commands. While the controller is busy, it tries again for `seconds`."""
    return retried(lambda: _output_of(command), seconds)


def _output_of(command: Sequence[str]) -> str:
    try:
        done = subprocess.run(command, capture_output=True, errors="replace", timeout=_COMMAND_SECONDS)
    except OSError as error:
        raise MegatronPPError(f"cannot run {command[0]}: {error.strerror}") from error
    except subprocess.TimeoutExpired:
        error_text = f"no answer in {_COMMAND_SECONDS} s"
    else:
        if done.returncode == 0:
            return done.stdout
        error_text = done.stderr.strip()
    raise MegatronPPError(
        f"{command[0]} failed: {error_text}", is_transient=not re.search(PERMANENT_ERRORS, error_text)
    )
