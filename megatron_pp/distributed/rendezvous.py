"""The store through which the ranks of a job find each other. Rank 0 always hosts it."""

import datetime
import time

import torch.distributed as dist

from megatron_pp.errors import ConfigError

_PATIENCE = datetime.timedelta(minutes=30)
_PATIENCE_WITH_TORCHRUN = datetime.timedelta(minutes=2)


def store_at(host: str, port: int, rank: int, world_size: int) -> dist.Store:
    try:
        return dist.TCPStore(host, port, world_size, is_master=rank == 0, timeout=_PATIENCE)
    except dist.DistError as error:
        raise ConfigError(
            f"rank {rank} cannot meet the others at {host}:{port}: {str(error).splitlines()[0]}; "
            "set MASTER_PORT to a free port, or MASTER_ADDR to an address of the first node"
        ) from error


def store_beside_torchruns(host: str, port: int, rank: int, world_size: int) -> dist.Store:
    """Starts a second store on rank 0, whose port the other ranks learn through torchrun's store at `host:port`.

    torchrun's own store will not do. It dies with torchrun, when the ranks still need a store to save a checkpoint,
    and after a restart it still holds the addresses of the old workers.
    """
    theirs = dist.PrefixStore("megatron_pp", _torchruns_store(host, port))
    if rank:
        # Each rank asks under a new ticket number, so it cannot read a port that was published before a restart.
        ours = dist.TCPStore(host, int(theirs.get(f"port/{theirs.add('tickets', 1)}")), timeout=_PATIENCE)
        ours.add("arrived", 1)
        return ours
    ours = dist.TCPStore(host, 0, is_master=True, timeout=_PATIENCE, wait_for_workers=False)
    answered, deadline = 0, time.monotonic() + _PATIENCE.total_seconds()
    while (arrived := 1 + ours.add("arrived", 0)) < world_size:
        if time.monotonic() > deadline:
            raise ConfigError(f"only {arrived} of {world_size} ranks arrived in {_PATIENCE}; see the other nodes' logs")
        for _ in range(theirs.add("tickets", 0) - answered):
            answered += 1
            theirs.set(f"port/{answered}", str(ours.port))
        time.sleep(0.02)
    return ours


def _torchruns_store(host: str, port: int) -> dist.Store:
    """It is up before the workers start. But once its node is lost, other nodes' torchruns still name it."""
    try:
        store = dist.TCPStore(host, port, timeout=_PATIENCE_WITH_TORCHRUN)
    except dist.DistError as error:
        raise ConfigError(
            f"torchrun's store at {host}:{port} does not answer; to outlive the loss of a node, start every torchrun "
            "with TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1"
        ) from error
    store.set_timeout(_PATIENCE)
    return store
