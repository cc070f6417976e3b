"""Runs the rendezvous: it starts the TCPStore through which the ranks find each other, on as few addresses as it can.

Rank 0 always hosts the store. A store has no password, and PyTorch's listens on every address. Which address a job
needs cannot be read from its variables: MASTER_ADDR may be a name that means 127.0.1.1 on rank 0's node, or a NAT's
address, and nothing need say whether there are other nodes at all. So a handshake comes first:

1. Rank 0 listens on the job's port with a plain socket, and every other rank connects and sends its rank.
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
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import psutil
import torch.distributed as dist

from megatron_pp.distributed.sockets import EVERY_ADDRESS, LOOPBACK, Route, listen, numeric_host
from megatron_pp.errors import ConfigError
from megatron_pp.storage.retry import retried

_TIMEOUT = datetime.timedelta(minutes=30)
_TORCHRUN_STORE_TIMEOUT = datetime.timedelta(minutes=2)
_CONNECT_SECONDS = 60
_POLL_SECONDS = 0.02

_GREETING = struct.Struct("!11sIH")
"""A rank's first message has the package's name, its rank, and the port that it connects from."""
_NAME = b"megatron_pp"
_WELCOME = b"+"


class _Arrival(NamedTuple):
    """A rank that has connected to rank 0 for the handshake."""

    connection: socket.socket
    reached: str | None
    """The address of rank 0's node at which it arrived. It is None if the rank is on that node too."""


class _StoreAddress(msgspec.Struct):
    """The answer in which rank 0 tells a rank where the store is."""

    host: str | None
    """The store's host. None stands for the address that the rank has connected to."""
    is_one_node: bool


def store_at(host: str, port: int, rank: int, world_size: int, is_one_node: bool) -> dist.Store:
    """Returns the job's store, after a handshake with rank 0 at `host:port`. Every rank calls it.

    `is_one_node` says that all ranks are known to share a node. The handshake then stays on loopback too.
    """
    with _explaining_failures(rank, f"{host}:{port}"):
        if rank:
            return _join(LOOPBACK if is_one_node else host, port, rank, world_size)
        return _host(listen(LOOPBACK if is_one_node else EVERY_ADDRESS, port), world_size, lambda: None)


def store_beside_torchruns(host: str, port: int, rank: int, world_size: int, is_one_node: bool) -> dist.Store:
    """Starts a second store on rank 0, whose port the other ranks learn through torchrun's store at `host:port`.

    torchrun's own store will not do. It dies with torchrun, when the ranks still need a store to save a checkpoint,
    and after a restart it still holds the addresses of the old workers.
    """
    torchruns_store = dist.PrefixStore("megatron_pp", _torchruns_store(host, port))
    with _explaining_failures(rank, host):
        if rank:
            # Each rank asks under a new ticket number, so it cannot read a port that was published before a restart.
            own_port = int(torchruns_store.get(f"port/{torchruns_store.add('tickets', 1)}"))
            return _join(LOOPBACK if is_one_node else host, own_port, rank, world_size)
        listener = listen(LOOPBACK if is_one_node else EVERY_ADDRESS)
        answered = 0

        def answer_tickets() -> None:
            nonlocal answered
            for _ in range(torchruns_store.add("tickets", 0) - answered):
                answered += 1
                torchruns_store.set(f"port/{answered}", str(listener.getsockname()[1]))

        return _host(listener, world_size, answer_tickets)


def serve_store(listener: socket.socket, world_size: int | None = None) -> dist.TCPStore:
    """Starts a store that takes over a socket from `listen`. With a `world_size`, it waits for the other ranks."""
    host, port = numeric_host(listener.getsockname()), listener.getsockname()[1]
    return dist.TCPStore(
        LOOPBACK if host in ("::", "0.0.0.0") else host,
        port,
        world_size,
        is_master=True,
        timeout=_TIMEOUT,
        master_listen_fd=listener.detach(),
    )


def _host(listener: socket.socket, world_size: int, while_waiting: Callable[[], None]) -> dist.Store:
    """Runs rank 0's side of the handshake, and then starts the store. It calls `while_waiting` between polls."""
    port = listener.getsockname()[1]
    with contextlib.ExitStack() as connections:
        with listener:
            arrivals = _await_ranks(listener, world_size, while_waiting, connections)
        reached = {arrival.reached for arrival in arrivals if arrival.reached}
        # If ranks came over several networks, the store listens on every address, and local ranks use loopback.
        address = next(iter(reached)) if len(reached) == 1 else LOOPBACK
        listener = listen(EVERY_ADDRESS if len(reached) > 1 else address, port)
        for arrival in arrivals:
            store_address = _StoreAddress(None if arrival.reached else address, is_one_node=not reached)
            arrival.connection.sendall(msgspec.json.encode(store_address))
    if not reached:
        _keep_collectives_on_loopback()
    return serve_store(listener, world_size)


def _await_ranks(
    listener: socket.socket, world_size: int, while_waiting: Callable[[], None], connections: contextlib.ExitStack
) -> list[_Arrival]:
    """Returns when all other ranks have arrived. A stray connection, such as a health check, holds nobody up."""
    arrivals: dict[int, _Arrival] = {}
    deadline = time.monotonic() + _TIMEOUT.total_seconds()
    with selectors.DefaultSelector() as selector:
        selector.register(listener, selectors.EVENT_READ)
        while len(arrivals) < world_size - 1:
            if time.monotonic() > deadline:
                raise ConfigError(
                    f"only {len(arrivals) + 1} of {world_size} ranks arrived in {_TIMEOUT}",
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
    """Returns the rank at the other end of `connection`, and where it arrived. Raises if that is not a rank."""
    name, rank, source_port = _GREETING.unpack(connection.recv(_GREETING.size))
    if name != _NAME or not 0 < rank < world_size:
        raise ConnectionError("the caller is not a rank of this job")
    source = connection.getpeername()
    route = Route(numeric_host(source), numeric_host(connection.getsockname()))
    # A proxy on this node makes a remote rank look local, but it connects from a port of its own.
    is_local = route.stays_on_this_node and source[1] == source_port
    return rank, _Arrival(connection, None if is_local else route.destination)


def _join(host: str, port: int, rank: int, world_size: int) -> dist.Store:
    """Runs the handshake on a rank other than 0, and then connects to the store."""
    with retried(lambda: _greet(host, port, rank), _TIMEOUT.total_seconds()) as connection:
        called = numeric_host(connection.getpeername())
        connection.settimeout(_TIMEOUT.total_seconds())
        with connection.makefile("rb") as stream:
            answer = stream.read()
    if not answer:
        raise ConfigError(f"rank 0 ended before all ranks had arrived at {host}:{port}", advice="see its log")
    store_address = msgspec.json.decode(answer, type=_StoreAddress)
    if store_address.is_one_node:
        _keep_collectives_on_loopback()
    return dist.TCPStore(store_address.host or called, port, world_size, timeout=_TIMEOUT)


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


def _has_loopback(addresses: Iterable[Any]) -> bool:
    return any(entry.address == LOOPBACK for entry in addresses)


def _keep_collectives_on_loopback() -> None:
    """Makes gloo and NCCL open their own listeners on loopback, unless the user chose an interface for them."""
    interfaces = psutil.net_if_addrs()
    name = next(name for name, addresses in interfaces.items() if _has_loopback(addresses))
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
    """Connects to torchrun's own store, with a short timeout.

    That store is up before the workers start. But once its node is lost, the torchruns of other nodes still name it.
    """
    try:
        store = dist.TCPStore(host, port, timeout=_TORCHRUN_STORE_TIMEOUT)
    except dist.DistError as error:
        raise ConfigError(
            f"torchrun's store at {host}:{port} does not answer",
            advice="to outlive the loss of a node, start every torchrun with TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1",
        ) from error
    store.set_timeout(_TIMEOUT)
    return store
