"""Connects the ranks in a tree of heartbeat sockets under rank 0, which work even while every collective is stuck.

They are plain sockets because a TCPStore blocks when its host freezes, and says nothing when a client dies.
"""

import contextlib
import json
import os
import secrets
import selectors
import socket
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from megatron_pp.distributed.mesh import Mesh
from megatron_pp.distributed.sockets import EVERY_ADDRESS, LOOPBACK, Route, listen, route_to
from megatron_pp.errors import ConfigError
from megatron_pp.fault_tolerance.watchdog.heartbeat_process import HEARTBEAT_BYTE

Message = dict[str, Any]

_MAX_CHILDREN = 64  # so that no rank's work grows with the job
_CONNECT_SECONDS = 60
_GOODBYE_SECONDS = 2


def parent_of(rank: int) -> int | None:
    """Returns the rank above `rank` in the tree, or None for rank 0."""
    return (rank - 1) // _MAX_CHILDREN if rank else None


def children_of(rank: int, world_size: int) -> range:
    return range(rank * _MAX_CHILDREN + 1, min((rank + 1) * _MAX_CHILDREN + 1, world_size))


class _Peer:
    """The socket to a parent or a child, with the bytes that are yet to be parsed or sent."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.received = b""
        self.unsent = b""


class HeartbeatSockets:
    """This rank's sockets to its parent and its children. Iterating over it gives their ranks.

    A message is one line of JSON. After `connect`, no call blocks for longer than it is told to.
    """

    def __init__(self) -> None:
        self._peers: dict[int, _Peer] = {}
        self._selector = selectors.DefaultSelector()
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._selector.register(self._wakeup_reader, selectors.EVENT_READ)

    def __iter__(self) -> Iterator[int]:
        return iter(list(self._peers))

    def __len__(self) -> int:
        return len(self._peers)

    def descriptors(self) -> list[int]:
        return [peer.connection.fileno() for peer in self._peers.values()]

    def connect(self, mesh: Mesh, nodes: Sequence[str]) -> None:
        """Connects this rank to its parent and its children. Every rank calls it, with the node of each rank.

        A parent listens only until its children have come, and they must show a password that rank 0 has broadcast.
        """
        parent, children = parent_of(mesh.rank), children_of(mesh.rank, mesh.world_size)
        first_host = os.environ.get("MASTER_ADDR") or socket.gethostname()
        first_host, password = mesh.broadcast_object((first_host, secrets.token_hex(16).encode()))
        routes: list[Route] = []
        if len(set(nodes)) > 1:
            with mesh.sync_errors(), _explaining_socket_errors():
                route = route_to(first_host)
            routes = mesh.gather(route)
        with contextlib.ExitStack() as closing:
            endpoint = None
            with mesh.sync_errors(), _explaining_socket_errors():
                if children:
                    address = _address_for_children(mesh.rank, nodes, routes)
                    server = closing.enter_context(listen(address))
                    server.settimeout(_CONNECT_SECONDS)
                    endpoint = first_host if address == EVERY_ADDRESS else address, server.getsockname()[1]
            endpoints: list[Any] = mesh.gather(endpoint)
            with mesh.sync_errors(), _explaining_socket_errors():
                if parent is not None:
                    connection = socket.create_connection(endpoints[parent], _CONNECT_SECONDS)
                    connection.sendall(password + mesh.rank.to_bytes(4))
                    self._add(parent, connection)
                while not all(child in self._peers for child in children):
                    self._accept_child(server.accept()[0], password)

    def _accept_child(self, connection: socket.socket, password: bytes) -> None:
        connection.settimeout(_CONNECT_SECONDS)
        greeting = b""
        with contextlib.suppress(OSError):
            greeting = connection.recv(len(password) + 4, socket.MSG_WAITALL)
        if greeting[:-4] == password:
            self._add(int.from_bytes(greeting[-4:]), connection)
        else:
            connection.close()

    def _add(self, rank: int, connection: socket.socket) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._peers[rank] = _Peer(connection)
        self._selector.register(connection, selectors.EVENT_READ, rank)

    def send(self, message: Message, to: Iterable[int | None] | None = None, may_drop: bool = False) -> None:
        """Sends `message` to all connected ranks, or to those in `to`.

        With `may_drop`, it skips a rank that has not yet read the last message.
        """
        line = json.dumps(message).encode() + b"\n"
        ranks = self if to is None else to
        for peer in [self._peers[rank] for rank in ranks if rank in self._peers]:
            if not (may_drop and peer.unsent):
                peer.unsent += line
            with contextlib.suppress(OSError):  # a broken socket shows in `receive`
                peer.unsent = peer.unsent[peer.connection.send(peer.unsent) :]

    def receive(self, seconds: float) -> list[tuple[int, Message | None]]:
        """Waits up to `seconds` for a message or for `wake`, and returns (rank, message) for all that arrived.

        The message is None if that socket has closed, and empty for a byte from the rank's heartbeat process.
        """
        arrived: list[tuple[int, Message | None]] = []
        for key, _ in self._selector.select(seconds):
            if (rank := key.data) is None:
                self._wakeup_reader.recv(64)
                continue
            peer = self._peers[rank]
            try:
                data = peer.connection.recv(1 << 16)
            except BlockingIOError:
                continue
            except OSError:
                data = b""
            *lines, peer.received = (peer.received + data.replace(HEARTBEAT_BYTE, b"")).split(b"\n")
            if HEARTBEAT_BYTE in data:
                arrived.append((rank, {}))
            arrived += [(rank, json.loads(line)) for line in lines]
            if not data:
                self.drop(rank)
                arrived.append((rank, None))
        return arrived

    def wake(self) -> None:
        """Ends the wait in `receive`. It is the only method that another thread may call."""
        self._wakeup_writer.send(b"!")

    def drop(self, rank: int) -> None:
        """Closes the socket to `rank`, if there is one."""
        if peer := self._peers.pop(rank, None):
            self._selector.unregister(peer.connection)
            with contextlib.suppress(OSError):  # the heartbeat process has the socket open too
                peer.connection.shutdown(socket.SHUT_RDWR)
            peer.connection.close()

    def close(self) -> None:
        """Closes all sockets. It lets the other ends hang up first, or the last message might be discarded."""
        deadline = time.monotonic() + _GOODBYE_SECONDS
        for peer in self._peers.values():
            with contextlib.suppress(OSError):
                peer.connection.shutdown(socket.SHUT_WR)
        while self._peers and (left := deadline - time.monotonic()) > 0:
            self.receive(left)
        for rank in self:
            self.drop(rank)
        for resource in (self._selector, self._wakeup_reader, self._wakeup_writer):
            resource.close()


def _address_for_children(rank: int, nodes: Sequence[str], routes: Sequence[Route]) -> str:
    """Returns the address on which `rank` listens. `routes` has each rank's `Route` to the first node."""
    remote_children = [child for child in children_of(rank, len(nodes)) if nodes[child] != nodes[rank]]
    if not remote_children:
        return LOOPBACK
    if nodes[rank] != nodes[0]:
        return routes[rank].source
    # Only the other nodes know this one's address: here, its name may well mean 127.0.1.1.
    address, *others = {routes[child].destination for child in remote_children}
    with contextlib.suppress(OSError):
        if not others and route_to(address).stays_on_this_node:
            return address
    return EVERY_ADDRESS  # they come through a NAT, or over several networks


@contextlib.contextmanager
def _explaining_socket_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(
            f"cannot connect the ranks' heartbeats: {error.strerror or error}",
            advice="set MASTER_ADDR to an address of the first node, raise `ulimit -n`, "
            "or do without them with trainer_cfg.heartbeat_timeout=None",
        ) from error
