"""Starts the ranks of one node and waits for them, for the SLURM script and for scripts/torchrun.sh.

It stands in for torchrun, whose rendezvous listens on every address with no password, and unpickles what it finds
there. This launcher listens on nothing. Launchers of several nodes need only agree on where rank 0 will host the job's
store, so the first node's writes that into a file which the others read.
"""

import argparse
import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from megatron_pp.distributed.process import RESTART_COUNT_VARIABLE
from megatron_pp.errors import ConfigError
from megatron_pp.launch.closed_pipes import ignoring_closed_pipes
from megatron_pp.launch.error_reporting import reporting_errors
from megatron_pp.storage.retry import retried

_PASSED_ON = signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1
_POLL_SECONDS = 0.05
_SECONDS_TO_END = 30  # for the other ranks, once one has failed
_SECONDS_FOR_THE_FIRST_NODE = 1800


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--nproc-per-node", type=int, required=True)
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--node-rank", type=int, default=0)
    parser.add_argument("--node-name", help="as SLURM knows it")
    parser.add_argument("--address-file", type=Path, help="an empty file that all nodes see")
    parser.add_argument("--restart-count", type=int, default=0, help="how often the job has been started before")
    parser.add_argument("--max-restarts", type=int, default=0, help="after failures, in a job of one node")
    args, for_the_ranks = parser.parse_known_args()
    if args.nproc_per_node < 1 or args.max_restarts < 0:
        parser.error("there must be at least 1 rank on a node, and at least 0 restarts")
    ranks = _Ranks([sys.executable, "-u", "-m", "megatron_pp", *for_the_ranks])
    with reporting_errors(), ignoring_closed_pipes(), _address_of_the_store(args) as (host, port):
        ranks.pass_signals_on()
        for restart in range(args.max_restarts + 1):
            if restart:
                print(f"restart {restart} of {args.max_restarts}", file=sys.stderr, flush=True)
            shared = {"MASTER_ADDR": host, "MASTER_PORT": port, RESTART_COUNT_VARIABLE: args.restart_count + restart}
            status = ranks.run([shared | _place(args, local_rank) for local_rank in range(args.nproc_per_node)])
            if status == 0 or ranks.is_signalled:
                break
    sys.exit(status)


def _place(args: argparse.Namespace, local_rank: int) -> dict[str, object]:
    """Returns a rank's place in the job, in the variables that torchrun would set."""
    variables = {
        "RANK": args.node_rank * args.nproc_per_node + local_rank,
        "WORLD_SIZE": args.nodes * args.nproc_per_node,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": args.nproc_per_node,
        "GROUP_RANK": args.node_rank,
        "GROUP_WORLD_SIZE": args.nodes,
    }
    if args.node_name:  # a wrapper may have cleared the environment
        variables["SLURMD_NODENAME"] = args.node_name
    return variables


@contextlib.contextmanager
def _address_of_the_store(args: argparse.Namespace) -> Iterator[tuple[str, int]]:
    """On the first node, the kernel picks the port, and a socket that never listens keeps other jobs from taking it."""
    if args.node_rank:
        with _explaining_a_missing(args.address_file):
            address = _read_address(args.address_file)
        yield address
        return
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # so that rank 0 can listen on the same port
        holder.bind(("127.0.0.1" if args.nodes == 1 else "", 0))
        host, port = "127.0.0.1" if args.nodes == 1 else socket.gethostname(), holder.getsockname()[1]
        if file := args.address_file:
            with _explaining_a_missing(file):
                retried(lambda: file.write_text(f"{host} {port}\n"))
        yield host, port


def _read_address(file: Path) -> tuple[str, int]:
    """The file exists from the start, since NFS would remember for a minute that it did not."""
    deadline = time.monotonic() + _SECONDS_FOR_THE_FIRST_NODE
    while not (line := retried(file.read_text)).endswith("\n"):
        if time.monotonic() > deadline:
            sys.exit(f"error: the job's first node has not started in {_SECONDS_FOR_THE_FIRST_NODE} s; see its log")
        time.sleep(4 * _POLL_SECONDS)
    host, port = line.split()
    return host, int(port)


@contextlib.contextmanager
def _explaining_a_missing(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(
            f"cannot use the log folder {file.parent}: {error.strerror}",
            advice="every node must see it, so mount it if the job runs in a container",
        ) from error


class _Ranks:
    """The processes of this node's ranks."""

    def __init__(self, command: Sequence[str]) -> None:
        self._command = command
        self._processes: list[subprocess.Popen[bytes]] = []
        self.is_signalled = False
        """Whether the launcher was told to stop, so that it must not start the ranks again."""

    def pass_signals_on(self) -> None:
        """A signal that is ignored stays so, as SIGHUP is under nohup."""
        for number in _PASSED_ON:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._pass_on)

    def _pass_on(self, number: int, _frame: object) -> None:
        self.is_signalled = True
        for process in self._processes:
            process.send_signal(number)

    def run(self, variables_of_ranks: Sequence[Mapping[str, object]]) -> int:
        """Returns 0 when all ranks have succeeded, which may take as long as a save does, or 1 when one has failed."""
        self._processes = []
        try:
            for variables in variables_of_ranks:
                if self.is_signalled:
                    return 1
                environment = os.environ | {name: str(value) for name, value in variables.items()}
                self._processes.append(subprocess.Popen(self._command, env=environment))
            while not any(statuses := [process.poll() for process in self._processes]):
                if None not in statuses:
                    return 0
                time.sleep(_POLL_SECONDS)
        finally:
            self._end_the_rest()
        for variables, status in zip(variables_of_ranks, statuses, strict=True):
            if status and status < 0:  # such a rank has said nothing itself
                print(f"rank {variables['RANK']} was ended by signal {-status}", file=sys.stderr, flush=True)
        return 1

    def _end_the_rest(self) -> None:
        deadline = time.monotonic() + _SECONDS_TO_END
        for process in self._processes:
            process.terminate()
        for process in self._processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(deadline - time.monotonic())
            process.kill()
            # A rank that is stuck in its GPU's driver outlives even SIGKILL, and must not hold the job up.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(deadline + _SECONDS_TO_END - time.monotonic())


if __name__ == "__main__":
    main()
