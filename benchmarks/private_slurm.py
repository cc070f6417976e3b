"""A two-node SLURM cluster on loopback, with its own config, ports and munge key. It needs no systemd or cgroups."""

import contextlib
import getpass
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

NODES = "node1", "node2"
_PROGRAMS = "munged", "slurmctld", "slurmd", "sbatch"
_CONFIG = """\
ClusterName=private
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={port}
SlurmUser={user}
SlurmdUser={user}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthType=auth/munge
# A requeued job waits for its old credential to expire.
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2,batch_sched_delay=0
SlurmdParameters=config_overrides
MinJobAge=3600
{nodes}
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def wait_until(condition: Callable[[], object], what: str, seconds: float = 240) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.5)


def output_of(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


@contextlib.contextmanager
def private_slurm(folder: Path) -> Iterator[None]:
    """Points SLURM's commands at the cluster, and afterwards ends its jobs and daemons."""
    os.environ["PATH"] += os.pathsep + "/usr/sbin"
    if missing := [name for name in _PROGRAMS if not shutil.which(name)]:
        sys.exit(f"error: {missing[0]} was not found; run `apt-get install slurmctld slurmd slurm-client munge`")
    for name in [name for name in os.environ if name.startswith(("SLURM", "SBATCH", "SQUEUE", "SCANCEL"))]:
        del os.environ[name]
    os.environ["SLURM_CONF"] = str(_configure(folder))
    munge = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed", "log")]
    with contextlib.ExitStack() as stack:

        def start(name: str, *command: str) -> None:
            with (folder / f"{name}.out").open("w") as log:
                daemon = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
            stack.callback(_stop, daemon)

        start("munged", "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *munge)
        wait_until((folder / "munge.socket").exists, f"munged; see {folder}", 30)
        start("slurmctld", "slurmctld", "-D", "-c")
        for node in NODES:
            start(node, "slurmd", "-D", "-N", node)
        wait_until(lambda: output_of("sinfo", "-h", "-o", "%D %t") == "2 idle", f"idle nodes; see {folder}", 60)
        stack.callback(_cancel_jobs)
        yield


def _configure(folder: Path) -> Path:
    for name in ("state", *NODES):
        (folder / name).mkdir(parents=True)
    (folder / "munge.key").touch(mode=0o600)
    (folder / "munge.key").write_bytes(secrets.token_bytes(128))
    with contextlib.ExitStack() as stack:
        port, *ports = [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(3)]
    host = socket.gethostname().split(".")[0]
    nodes = "\n".join(
        f"NodeName={node} NodeHostname={host} NodeAddr=127.0.0.1 Port={own} CPUs=4"
        for node, own in zip(NODES, ports, strict=True)
    )
    path = folder / "slurm.conf"
    path.write_text(_CONFIG.format(host=host, port=port, user=getpass.getuser(), folder=folder, nodes=nodes))
    return path


def _cancel_jobs() -> None:
    if jobs := output_of("squeue", "-h", "-o", "%A").split():
        output_of("scancel", *jobs)
    wait_until(lambda: not output_of("squeue", "-h"), "the jobs to end", 120)


def _stop(daemon: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        family = [psutil.Process(daemon.pid), *psutil.Process(daemon.pid).children(recursive=True)]
        daemon.terminate()
        for survivor in psutil.wait_procs(family, timeout=15)[1]:
            survivor.kill()
