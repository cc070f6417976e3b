"""Opens listening sockets on one address, and finds which address that should be."""

import ipaddress
import socket
from typing import Any, NamedTuple

LOOPBACK = "127.0.0.1"
EVERY_ADDRESS = ""

_BACKLOG = 65_535  # all ranks may connect at once; the kernel lowers this to its own limit


class Route(NamedTuple):
    """The numeric addresses at the two ends of a connection."""

    source: str
    destination: str

    @property
    def stays_on_this_node(self) -> bool:
        return self.source == self.destination or is_loopback(self.destination)


def route_to(host: str) -> Route:
    """Returns the route that a connection to `host` would take. It sends nothing. Raises OSError."""
    family, kind, _, _, destination = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(destination)
        return Route(numeric_host(probe.getsockname()), numeric_host(probe.getpeername()))


def listen(address: str, port: int = 0) -> socket.socket:
    """Listens on one of this node's addresses, or on `EVERY_ADDRESS`. With port 0, the kernel picks a port."""
    if address == EVERY_ADDRESS:
        has_ipv6 = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if has_ipv6 else socket.AF_INET
        return socket.create_server((address, port), family=family, backlog=_BACKLOG, dualstack_ipv6=has_ipv6)
    family, _, _, _, endpoint = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0]
    return socket.create_server(endpoint, family=family, backlog=_BACKLOG)


def numeric_host(endpoint: Any) -> str:
    """Returns the address in a result of `getsockname` or `getpeername`, as IPv4 if an IPv6 socket only wraps that."""
    host, _ = socket.getnameinfo(endpoint, socket.NI_NUMERICHOST | socket.NI_NUMERICSERV)
    return host.removeprefix("::ffff:") if "." in host else host


def is_loopback(host: str) -> bool:
    """Returns whether `host` is a numeric loopback address. A name never is, as other nodes may resolve it too."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
