"""For a batch script: hosts torchrun's rendezvous on a port that the kernel picks, and tells its HOST:PORT.

The port is held from the moment it is chosen, so no other job can take it. The address goes to the file that the
argument names, since a container may print things of its own, or is printed if there is none. The server ends when
that file is removed, or with its parent.
"""

import os
import signal
import socket
import sys
import time
from pathlib import Path

import torch.distributed as dist

from megatron_pp.distributed.open_files import make_room_for
from megatron_pp.storage.files import write_atomically


def serve(file: Path | None) -> None:
    for number in (signal.SIGTERM, signal.SIGUSR1):  # the job still needs it while it saves
        signal.signal(number, signal.SIG_IGN)
    parent = os.getppid()
    make_room_for(int(os.environ.get("SLURM_JOB_NUM_NODES", 1)), must_fit=False)  # each node's torchrun connects
    store = dist.TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
    address = f"{socket.gethostname()}:{store.port}"
    if file is None:
        print(address, flush=True)
    else:
        _publish(address, file)
    while os.getppid() == parent and not (file and _is_gone(file)):
        time.sleep(0.5)


def _publish(address: str, file: Path) -> None:
    try:
        write_atomically(file, address)
    except OSError as error:
        sys.exit(f"error: cannot write to {file.parent}: {error.strerror}; mount it if the job runs in a container")


def _is_gone(file: Path) -> bool:
    try:
        file.stat()
    except OSError as error:  # a passing fault of the file system must not end the job
        return isinstance(error, FileNotFoundError)
    return False


if __name__ == "__main__":
    serve(Path(sys.argv[1]) if sys.argv[1:] else None)
