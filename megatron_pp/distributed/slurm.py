"""Reads a task's place and its job's address from SLURM's environment, and requeues the job."""

import logging
import os
import re
import subprocess

logger = logging.getLogger(__name__)

_PORTS = range(20_000, 29_473)  # a prime count, below torchrun's default and the ports that Linux hands out
_PORTS_OF_A_JOB = 16
_COMMAND_SECONDS = 60


def started_by_srun() -> bool:
    """Whether srun started this process as one task of several. A batch script or an `srun --pty` shell is alone."""
    is_task = os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1" and "SLURM_PTY_PORT" not in os.environ
    return is_task and "WORLD_SIZE" not in os.environ


def tasks_on_this_node() -> int:
    """Returns this node's entry in SLURM's list of task counts, in which `4(x2),3` means 4, 4, 3."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_STEP_TASKS_PER_NODE"])
    counts = [int(count) for count, nodes in runs for _ in range(int(nodes or 1))]
    return counts[int(os.environ["SLURM_NODEID"])]


def first_node(node_list: str) -> str:
    """Returns the first name in a SLURM node list: `gpu07` for `gpu[07-09,12],login1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]


def first_node_address() -> str:
    """Returns the address of the step's first node. It asks scontrol, as a node's name need not be a host name."""
    name = first_node(os.environ["SLURM_STEP_NODELIST"])
    try:
        address = re.search(r"\bNodeAddr=(\S+)", _scontrol("show", "node", name))
    except OSError:  # containers often lack SLURM's commands
        return name
    return address[1] if address else name


def step_port() -> int:
    """Returns the port on which the ranks meet. It differs between a job's steps, and between nearby job ids."""
    job, step = int(os.environ["SLURM_JOB_ID"]), int(os.environ["SLURM_STEP_ID"])
    return _PORTS[(job * _PORTS_OF_A_JOB + step % _PORTS_OF_A_JOB) % len(_PORTS)]


def requeue_job() -> None:
    """Asks SLURM to queue this batch job again. Does nothing outside a batch job."""
    if not (job := os.environ.get("SLURM_JOB_ID")):
        return
    try:
        facts = _scontrol("show", "job", job).split()
        # scancel sends SIGTERM too, and a requeue would bring the cancelled job back.
        if {"JobState=RUNNING", "BatchFlag=1", "Requeue=1"} <= set(facts):
            logger.info("requeueing job %s", job)
            _scontrol("requeue", job)
    except OSError as error:
        logger.warning("cannot requeue job %s (%s); submit it again to resume", job, error)


def _scontrol(*arguments: str) -> str:
    try:
        done = subprocess.run(["scontrol", *arguments], capture_output=True, errors="replace", timeout=_COMMAND_SECONDS)
    except subprocess.TimeoutExpired as error:
        raise OSError(str(error)) from error
    if done.returncode:
        raise OSError(done.stderr.strip())
    return done.stdout
