"""The store through which the ranks of a job find each other. Rank 0 always hosts it, on as few addresses as it can.

A store has no password, and PyTorch's listens on every address. Which address a job needs cannot be read from its
variables: MASTER_ADDR may be a name that means 127.0.1.1 on rank 0's node, or a NAT's address, and nothing need say
whether there are other nodes at all. So a roll call comes first:

1. Rank 0 listens on the job's port with a plain socket, and every other rank connects and says its number.
2. Rank 0 looks at which of its addresses the ranks of other nodes have reached, and closes that socket.
3. It starts the store on the same port of that address, or of loopback if there is no other node, and tells the ranks.
"""

import contextlib
import datetime
import errno
import os
import re
import selectors
import socket
import struct
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
import psutil
import torch.distributed as dist

from megatron_pp.distributed.sockets import EVERY_ADDRESS, LOOPBACK, Route, listen, numeric_host
from megatron_pp.errors import ConfigError
from megatron_pp.storage.retry import retried

_PATIENCE = datetime.timedelta(minutes=30)
_PATIENCE_WITH_TORCHRUN = datetime.timedelta(minutes=2)
_CONNECT_SECONDS = 60
_POLL_SECONDS = 0.02

_GREETING = struct.Struct("!11sIH")
"""The package's name, the rank, and the port that it calls from."""
_NAME = b"megatron_pp"
_WELCOME = b"+"


class _Arrival(NamedTuple):
    """A rank that has answered the roll call."""

    connection: socket.socket
    reached: str | None
    """The address of rank 0's node at which it arrived. None if the rank is on that node too."""


class _Directions(msgspec.Struct):
    """Rank 0's answer to a rank."""

    host: str | None
    """Where the store is. None stands for the address that the rank has called."""
    is_one_node: bool


def store_at(host: str, port: int, rank: int, world_size: int, is_one_node: bool) -> dist.Store:
    """`is_one_node` says that all ranks are known to share a node. The roll call then stays on loopback too."""
    with _explaining_failures(rank, f"{host}:{port}"):
        if rank:
            return _join(LOOPBACK if is_one_node else host, port, rank, world_size)
        return _host(listen(LOOPBACK if is_one_node else EVERY_ADDRESS, port), world_size, lambda: None)


def store_beside_torchruns(host: str, port: int, rank: int, world_size: int, is_one_node: bool) -> dist.Store:
    """Starts a second store on rank 0, whose port the other ranks learn through torchrun's store at `host:port`.

    torchrun's own store will not do. It dies with torchrun, when the ranks still need a store to save a checkpoint,
    and after a restart it still holds the addresses of the old workers.
    """
    theirs = dist.PrefixStore("megatron_pp", _torchruns_store(host, port))
    with _explaining_failures(rank, host):
        if rank:
            # Each rank asks under a new ticket number, so it cannot read a port that was published before a restart.
            own_port = int(theirs.get(f"port/{theirs.add('tickets', 1)}"))
            return _join(LOOPBACK if is_one_node else host, own_port, rank, world_size)
        listener, answered = listen(LOOPBACK if is_one_node else EVERY_ADDRESS), 0

        def answer_tickets() -> None:
            nonlocal answered
            for _ in range(theirs.add("tickets", 0) - answered):
                answered += 1
                theirs.set(f"port/{answered}", str(listener.getsockname()[1]))

        return _host(listener, world_size, answer_tickets)


def serve_store(listener: socket.socket, world_size: int | None = None) -> dist.TCPStore:
    """Starts a store that takes over a socket from `listen`. With a `world_size`, it waits for the other ranks."""
    host, port = numeric_host(listener.getsockname()), listener.getsockname()[1]
    return dist.TCPStore(
        LOOPBACK if host in ("::", "0.0.0.0") else host,
        port,
        world_size,
        is_master=True,
        timeout=_PATIENCE,
        master_listen_fd=listener.detach(),
    )


def _host(listener: socket.socket, world_size: int, while_waiting: Callable[[], None]) -> dist.Store:
    """Rank 0's side."""
    port = listener.getsockname()[1]
    with contextlib.ExitStack() as connections:
        with listener:
            arrivals = _call_the_roll(listener, world_size, while_waiting, connections)
        reached = {arrival.reached for arrival in arrivals if arrival.reached}
        address = next(iter(reached)) if len(reached) == 1 else LOOPBACK
        listener = listen(EVERY_ADDRESS if len(reached) > 1 else address, port)
        for arrival in arrivals:
            directions = _Directions(None if arrival.reached else address, is_one_node=not reached)
            arrival.connection.sendall(msgspec.json.encode(directions))
    if not reached:
        _keep_collectives_on_loopback()
    return serve_store(listener, world_size)


def _call_the_roll(
    listener: socket.socket, world_size: int, while_waiting: Callable[[], None], connections: contextlib.ExitStack
) -> list[_Arrival]:
    """Returns when all other ranks have arrived. A caller that is no rank, such as a health check, holds nobody up."""
    arrivals: dict[int, _Arrival] = {}
    deadline = time.monotonic() + _PATIENCE.total_seconds()
    with selectors.DefaultSelector() as selector:
        selector.register(listener, selectors.EVENT_READ)
        while len(arrivals) < world_size - 1:
            if time.monotonic() > deadline:
                raise ConfigError(
                    f"only {len(arrivals) + 1} of {world_size} ranks arrived in {_PATIENCE}",
                    advice="see the other nodes' logs",
                )
            while_waiting()
            for key, _ in selector.select(_POLL_SECONDS):
                if key.fileobj is listener:
                    connection = connections.enter_context(listener.accept()[0])
                    selector.register(connection, selectors.EVENT_READ, connection)
                    continue
                connection = key.data
                selector.unregister(connection)
                try:
                    rank, arrival = _read_greeting(connection, world_size)
                    connection.sendall(_WELCOME)
                    arrivals[rank] = arrival
                except (OSError, struct.error):
                    connection.close()
    return list(arrivals.values())


def _read_greeting(connection: socket.socket, world_size: int) -> tuple[int, _Arrival]:
    name, rank, source_port = _GREETING.unpack(connection.recv(_GREETING.size))
    if name != _NAME or not 0 < rank < world_size:
        raise ConnectionError("the caller is no rank of this job")
    source = connection.getpeername()
    route = Route(numeric_host(source), numeric_host(connection.getsockname()))
    # A proxy on this node makes a call from afar look local, but it calls from a port of its own.
    is_local = route.stays_on_this_node and source[1] == source_port
    return rank, _Arrival(connection, None if is_local else route.destination)


def _join(host: str, port: int, rank: int, world_size: int) -> dist.Store:
    """The side of every other rank."""
    with retried(lambda: _greet(host, port, rank), _PATIENCE.total_seconds()) as connection:
        called = numeric_host(connection.getpeername())
        connection.settimeout(_PATIENCE.total_seconds())
        with connection.makefile("rb") as stream:
            answer = stream.read()
    if not answer:
        raise ConfigError(f"rank 0 ended before all ranks had arrived at {host}:{port}", advice="see its log")
    directions = msgspec.json.decode(answer, type=_Directions)
    if directions.is_one_node:
        _keep_collectives_on_loopback()
    return dist.TCPStore(directions.host or called, port, world_size, timeout=_PATIENCE)


def _greet(host: str, port: int, rank: int) -> socket.socket:
    """Returns a connection on which rank 0 has welcomed this rank.

    Every failure is transient: rank 0's name may not resolve yet, and a proxy may take the call before it listens.
    """
    with contextlib.ExitStack() as closing:
        try:
            connection = closing.enter_context(socket.create_connection((host, port), _CONNECT_SECONDS))
            connection.sendall(_GREETING.pack(_NAME, rank, connection.getsockname()[1]))
            is_welcome = connection.recv(len(_WELCOME)) == _WELCOME
        except OSError as error:
            raise OSError(errno.EHOSTUNREACH, error.strerror or str(error)) from error
        if not is_welcome:
            raise OSError(errno.EHOSTUNREACH, "what listens there is not this job's rank 0")
        closing.pop_all()
    return connection


def _keep_collectives_on_loopback() -> None:
    """Gloo and NCCL open listeners of their own. An interface that the user chose for them stays."""
    interfaces = psutil.net_if_addrs()
    name = next(name for name, addresses in interfaces.items() if any(it.address == LOOPBACK for it in addresses))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
    for file in (os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"), "/etc/nccl.conf"):
        with contextlib.suppress(OSError):
            if re.search(rb"^NCCL_SOCKET_IFNAME=", Path(file).read_bytes(), re.MULTILINE):
                return  # a variable would override the file
    os.environ.setdefault("NCCL_SOCKET_IFNAME", name)


@contextlib.contextmanager
def _explaining_failures(rank: int, where: str) -> Iterator[None]:
    try:
        yield
    except (OSError, dist.DistError) as error:
        cause = getattr(error, "strerror", None) or str(error).splitlines()[0]
        raise ConfigError(
            f"rank {rank} cannot meet the others at {where}: {cause}",
            advice="set MASTER_PORT to a free port, or MASTER_ADDR to an address of the first node",
        ) from error


def _torchruns_store(host: str, port: int) -> dist.Store:
    """It is up before the workers start. But once its node is lost, other nodes' torchruns still name it."""
    try:
        store = dist.TCPStore(host, port, timeout=_PATIENCE_WITH_TORCHRUN)
    except dist.DistError as error:
        raise ConfigError(
            f"torchrun's store at {host}:{port} does not answer",
            advice="to outlive the loss of a node, start every torchrun with TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1",
        ) from error
    store.set_timeout(_PATIENCE)
    return store
