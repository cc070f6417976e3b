"""Runs a small process beside each rank that sends its heartbeats, even while its Python threads cannot run.

A healthy rank may hold the GIL for minutes: Inductor's launcher does, while a kernel launch waits behind NCCL. This
process shares the rank's heartbeat sockets, and writes a byte to each for as long as the rank is neither stopped nor
dead. It also keeps its own copy of the step timeout, and kills a rank that overruns it without ever releasing the GIL.

It is run as a file and imports nothing of the package, so that it starts at once and stays small.
"""

import contextlib
import math
import os
import select
import subprocess
import sys
import time
from collections.abc import Sequence

import psutil

HEARTBEAT_BYTE = b"\0"
"""This byte is a heartbeat. JSON never holds it, so a reader can strip it from anywhere in a line."""

_GRACE_SECONDS = 15  # lets the rank's own watchdog, whose message has the stacks, end an overdue task first


class HeartbeatProcess:
    """The rank's handle on its heartbeat process, which ends when this is closed or when the rank dies."""

    def __init__(self, sockets: Sequence[int], period: float, longest_tick: float, rank: str) -> None:
        arguments = [os.getpid(), rank, period, longest_tick, _GRACE_SECONDS, *sockets]
        command = [sys.executable, "-P", __file__, *map(str, arguments)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, pass_fds=sockets)
        assert self._process.stdin is not None
        self._pipe = self._process.stdin
        os.set_blocking(self._pipe.fileno(), False)

    def allow(self, task: str, seconds: float) -> None:
        """Gives `task` a timeout that needs no GIL. If `seconds` pass without progress, the rank is killed."""
        self._tell(f"{seconds} {task}")

    def restart_clock(self) -> None:
        """Reports progress, which restarts the current timeout."""
        self._tell("")

    def _tell(self, line: str) -> None:
        with contextlib.suppress(OSError):
            self._pipe.write(f"{line}\n".encode())

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._pipe.close()


def _send_heartbeats(
    pid: int, rank: str, period: float, longest_tick: float, grace: float, sockets: Sequence[int]
) -> None:
    """Sends a heartbeat every `period` seconds until the rank ends, and kills the rank if its task times out.

    Each line on standard input restarts the timeout. A line that is not empty also sets a new limit and task.
    """
    process = psutil.Process(pid)
    task = ""
    allowed = math.inf
    spent = 0.0
    ticked_at = time.monotonic()
    while os.getppid() == pid:
        if select.select([sys.stdin], [], [], period)[0]:
            if not (lines := os.read(sys.stdin.fileno(), 1 << 16).decode().splitlines()):
                return
            spent = 0.0
            for line in filter(None, lines):
                seconds, task = line.split(" ", 1)
                allowed = float(seconds)
        now = time.monotonic()
        elapsed = now - ticked_at
        if elapsed < period:
            continue
        ticked_at = now
        if process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            continue
        for descriptor in sockets:
            with contextlib.suppress(OSError):  # the rank's own thread deals with a full or closed socket
                os.write(descriptor, HEARTBEAT_BYTE)
        spent += min(elapsed, longest_tick)  # time for which the whole job was suspended does not count
        if spent > allowed + grace:
            message = (
                f"error: {rank} has made no progress during {task} in {allowed:g} s, and its Python threads cannot run "
                "to say where it is; if it is only slow, raise trainer_cfg.step_timeout"
            )
            with contextlib.suppress(OSError):  # the rank must be killed even if nobody reads the log any more
                print(message, file=sys.stderr, flush=True)
            process.kill()
            return


if __name__ == "__main__":
    with contextlib.suppress(psutil.NoSuchProcess):
        period, longest_tick, grace = map(float, sys.argv[3:6])
        _send_heartbeats(
            int(sys.argv[1]), sys.argv[2], period, longest_tick, grace, [int(descriptor) for descriptor in sys.argv[6:]]
        )
