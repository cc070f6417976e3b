"""Hosts the rendezvous of elastic torchruns away from the nodes that train, and prints its HOST:PORT.

torchrun unpickles what it finds in this store, which has no password. So it listens on one address only.
The server ends when its parent process does.
"""

import argparse
import os
import socket
import sys
import time

from megatron_pp.distributed.rendezvous import serve_store
from megatron_pp.distributed.sockets import is_loopback, listen, numeric_host


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    text = "a name or address of this machine on the job's network (default: its host name)"
    parser.add_argument("host", nargs="?", help=text)
    chosen = parser.parse_args().host
    parent = os.getppid()
    host = chosen or socket.gethostname()
    advice = "give this machine's address on the job's network as the argument"
    if "/" in host:
        sys.exit(
            f"error: {host} is not a host name; if a batch script gave it, write that again with `megatron-pp slurm`"
        )
    try:
        listener = listen(host)
    except OSError as error:
        sys.exit(f"error: cannot listen on {host}: {error.strerror}; {advice}")
    address = numeric_host(listener.getsockname())  # a name may mean another address on the nodes
    if is_loopback(address) and not chosen:
        sys.exit(f"error: {host} means {address} here, which no other node can reach; {advice}")
    store = serve_store(listener)
    print(f"[{address}]:{store.port}" if ":" in address else f"{address}:{store.port}", flush=True)
    while os.getppid() == parent:
        time.sleep(0.5)


if __name__ == "__main__":
    main()
