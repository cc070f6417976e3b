"""For a batch script: hosts torchrun's rendezvous on a port that the kernel picks, and prints HOST:PORT.

The port is held from the moment it is chosen, so no other job can take it. The server ends with its parent.
"""

import os
import signal
import socket
import time

import torch.distributed as dist

from megatron_pp.distributed.open_files import make_room_for

if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGUSR1):  # the job still needs it while it saves
        signal.signal(number, signal.SIG_IGN)
    parent = os.getppid()
    make_room_for(int(os.environ.get("SLURM_JOB_NUM_NODES", 1)), must_fit=False)  # each node's torchrun connects
    store = dist.TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
    print(f"{socket.gethostname()}:{store.port}", flush=True)
    while os.getppid() == parent:
        time.sleep(0.5)
