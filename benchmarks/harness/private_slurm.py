"""Runs a small SLURM cluster on loopback, with its own config, ports and munge key. It needs no systemd or cgroups."""

import contextlib
import ctypes
import getpass
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Literal

import psutil

_PROGRAMS = "munged", "slurmctld", "slurmd", "sbatch"
_PR_SET_CHILD_SUBREAPER = 36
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
ReturnToService=2
GresTypes=gpu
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


class Cluster:
    def __init__(self, folder: Path, nodes: Sequence[str], closing: contextlib.ExitStack) -> None:
        self._folder, self.nodes, self._closing = folder, nodes, closing
        self._daemons: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, name: str, *command: str) -> None:
        with (self._folder / f"{name}.out").open("a") as log:
            self._daemons[name] = subprocess.Popen(
                command, stdout=log, stderr=log, start_new_session=True, preexec_fn=_adopt_orphans
            )
        self._closing.callback(lambda daemon=self._daemons[name]: _stop(daemon))

    def boot(self, node: str) -> None:
        self.start(node, "slurmd", "-D", "-c", "-N", node)

    @contextlib.contextmanager
    def with_setting(self, line: str) -> Iterator[None]:
        before = (path := self._folder / "slurm.conf").read_text()
        path.write_text(f"{before}{line}\n")
        output_of("scontrol", "reconfigure")
        yield
        path.write_text(before)
        output_of("scontrol", "reconfigure")

    @contextlib.contextmanager
    def without_controller(self, how: Literal["frozen", "stopped"]) -> Iterator[None]:
        """Calls to a frozen controller time out, as to a busy one. A stopped one refuses them until it is restarted."""
        controller = self._daemons["slurmctld"]
        controller.send_signal(signal.SIGSTOP if how == "frozen" else signal.SIGTERM)
        try:
            yield
        finally:
            if how == "frozen":
                controller.send_signal(signal.SIGCONT)
            else:
                controller.wait(60)
                self.start("slurmctld", "slurmctld", "-D")
            wait_until(lambda: output_of("sinfo"), "the controller")

    def processes_of(self, node: str) -> list[psutil.Process]:
        daemon = psutil.Process(self._daemons[node].pid)
        return [daemon, *daemon.children(recursive=True)]

    def wait_for_idle_nodes(self) -> None:
        def are_idle() -> bool:
            return output_of("sinfo", "-h", "-o", "%D %t") == f"{len(self.nodes)} idle"

        wait_until(are_idle, f"idle nodes; see {self._folder}")


def _adopt_orphans() -> None:
    """Makes a daemon adopt the job steps that leave it by forking twice, so that they are killed with it."""
    if ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError("prctl failed")


def signal_all(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@contextlib.contextmanager
def private_slurm(folder: Path, nodes: Sequence[str]) -> Iterator[Cluster]:
    """Points SLURM's commands at the cluster, and afterwards ends its jobs and daemons."""
    os.environ["PATH"] += os.pathsep + "/usr/sbin"
    if missing := [name for name in _PROGRAMS if not shutil.which(name)]:
        sys.exit(f"error: {missing[0]} was not found; run `apt-get install slurmctld slurmd slurm-client munge`")
    for name in [name for name in os.environ if name.startswith(("SLURM", "SBATCH", "SQUEUE", "SCANCEL"))]:
        del os.environ[name]
    os.environ["SLURM_CONF"] = str(_configure(folder, nodes))
    munge = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed", "log")]
    with contextlib.ExitStack() as stack:
        cluster = Cluster(folder, nodes, stack)
        cluster.start("munged", "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *munge)
        wait_until((folder / "munge.socket").exists, f"munged; see {folder}", 30)
        cluster.start("slurmctld", "slurmctld", "-D", "-c")
        for node in nodes:
            cluster.boot(node)
        cluster.wait_for_idle_nodes()
        stack.callback(_cancel_jobs)
        yield cluster


def _configure(folder: Path, nodes: Sequence[str]) -> Path:
    for name in ("state", *nodes):
        (folder / name).mkdir(parents=True)
    (folder / "munge.key").touch(mode=0o600)
    (folder / "munge.key").write_bytes(secrets.token_bytes(128))
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(len(nodes) + 1)]
        port, *ports = [server.getsockname()[1] for server in servers]
    host = socket.gethostname().split(".")[0]
    lines = "\n".join(
        f"NodeName={node} NodeHostname={host} NodeAddr=127.0.0.1 Port={own} CPUs=4 Gres=gpu:2"
        for node, own in zip(nodes, ports, strict=True)
    )
    # SLURM hands out any device file as a GPU.
    (folder / "gres.conf").write_text("Name=gpu File=/dev/zero\nName=gpu File=/dev/full\n")
    path = folder / "slurm.conf"
    path.write_text(_CONFIG.format(host=host, port=port, user=getpass.getuser(), folder=folder, nodes=lines))
    return path


def _cancel_jobs() -> None:
    if jobs := output_of("squeue", "-h", "-o", "%A").split():
        output_of("scancel", *jobs)
    wait_until(lambda: not output_of("squeue", "-h"), "the jobs to end", 120)


def _stop(daemon: subprocess.Popen[bytes]) -> None:
    if daemon.poll() is not None:
        return
    with contextlib.suppress(psutil.NoSuchProcess):
        family = [psutil.Process(daemon.pid), *psutil.Process(daemon.pid).children(recursive=True)]
        daemon.terminate()
        for survivor in psutil.wait_procs(family, timeout=15)[1]:
            survivor.kill()
