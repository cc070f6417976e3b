"""Starts the ranks of one node and waits for them, for the SLURM script and for scripts/torchrun.sh.

It replaces torchrun, whose rendezvous listens on every address with no password, and unpickles what it finds there.
This launcher listens on nothing. The launchers of several nodes need only agree on where rank 0 will host the job's
store, so the first node's launcher writes that address into a file which the others read.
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

_FORWARDED_SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1
_POLL_SECONDS = 0.05
_SECONDS_TO_END = 30  # the other ranks get this long to end, once one has failed
_SECONDS_FOR_THE_FIRST_NODE = 1800


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--nproc-per-node", type=int, required=True)
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--node-rank", type=int, default=0)
    parser.add_argument("--node-name", help="this node's name, as SLURM knows it")
    parser.add_argument("--address-file", type=Path, help="an empty file that all nodes see")
    parser.add_argument("--restart-count", type=int, default=0, help="how often the job has been started before")
    parser.add_argument("--max-restarts", type=int, default=0, help="restarts after failures, in a job of one node")
    args, rank_arguments = parser.parse_known_args()
    if args.nproc_per_node < 1 or args.max_restarts < 0:
        parser.error("there must be at least 1 rank on a node, and at least 0 restarts")
    ranks = _Ranks([sys.executable, "-u", "-m", "megatron_pp", *rank_arguments])
    with reporting_errors(), ignoring_closed_pipes(), _address_of_the_store(args) as (host, port):
        ranks.forward_signals()
        for restart in range(args.max_restarts + 1):
            if restart:
                print(f"restart {restart} of {args.max_restarts}", file=sys.stderr, flush=True)
            shared = {"MASTER_ADDR": host, "MASTER_PORT": port, RESTART_COUNT_VARIABLE: args.restart_count + restart}
            status = ranks.run(
                [shared | _rank_variables(args, local_rank) for local_rank in range(args.nproc_per_node)]
            )
            if status == 0 or ranks.is_signalled:
                break
    sys.exit(status)


def _rank_variables(args: argparse.Namespace, local_rank: int) -> dict[str, object]:
    """Returns the environment variables that tell a rank its place in the job, as torchrun would set them."""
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
    """Yields the host and port on which rank 0 will host the job's store.

    The first node lets the kernel pick a port, and reserves it with a socket that never listens. The other nodes read
    it from the address file.
    """
    if args.node_rank:
        with _explaining_file_errors(args.address_file):
            address = _read_address(args.address_file)
        yield address
        return
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # so that rank 0 can listen on the same port
        holder.bind(("127.0.0.1" if args.nodes == 1 else "", 0))
        host = "127.0.0.1" if args.nodes == 1 else socket.gethostname()
        port = holder.getsockname()[1]
        if file := args.address_file:
            with _explaining_file_errors(file):
                retried(lambda: file.write_text(f"{host} {port}\n"))
        yield host, port


def _read_address(file: Path) -> tuple[str, int]:
    """Waits until the first node has written its host and port into `file`, and returns them.

    The file must exist from the start, since NFS would remember for a minute that it did not.
    """
    deadline = time.monotonic() + _SECONDS_FOR_THE_FIRST_NODE
    while not (line := retried(file.read_text)).endswith("\n"):
        if time.monotonic() > deadline:
            sys.exit(f"error: the job's first node has not started in {_SECONDS_FOR_THE_FIRST_NODE} s; see its log")
        time.sleep(4 * _POLL_SECONDS)
    host, port = line.split()
    return host, int(port)


@contextlib.contextmanager
def _explaining_file_errors(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(
            f"cannot use the log folder {file.parent}: {error.strerror}",
            advice="every node must see it, so mount it if the job runs in a container",
        ) from error


class _Ranks:
    """A handle on the processes of this node's ranks."""

    def __init__(self, command: Sequence[str]) -> None:
        self._command = command
        self._processes: list[subprocess.Popen[bytes]] = []
        self.is_signalled = False
        """This is set once the launcher was told to stop, so that it must not start the ranks again."""

    def forward_signals(self) -> None:
        """Forwards stop signals to the ranks. A signal that is ignored stays so, as SIGHUP does under nohup."""
        for number in _FORWARDED_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._forward)

    def _forward(self, number: int, _frame: object) -> None:
        self.is_signalled = True
        for process in self._processes:
            process.send_signal(number)

    def run(self, variables_of_ranks: Sequence[Mapping[str, object]]) -> int:
        """Runs one rank for each set of variables. Returns 0 when all have succeeded, or 1 when one has failed.

        A rank that has succeeded does not hurry the others, which may still be saving a checkpoint.
        """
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
            self._end_remaining_ranks()
        for variables, status in zip(variables_of_ranks, statuses, strict=True):
            if status and status < 0:  # such a rank has said nothing itself
                print(f"rank {variables['RANK']} was ended by signal {-status}", file=sys.stderr, flush=True)
        return 1

    def _end_remaining_ranks(self) -> None:
        """Sends SIGTERM to the ranks that still run, and SIGKILL to those that do not end in time."""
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
