"""Imitates two nodes with namespaces, which have no route to anything but each other. It needs no privileges."""

import contextlib
import ctypes
import os
import subprocess
import sys
from pathlib import Path

NETWORKS = {"near": ("10.1.0.{}/24", "fd01::{}/64"), "far": ("10.2.0.{}/24",)}
"""Each is a cable between the nodes, and an interface of that name on both. The first node is 1, and the second 2."""

_WAIT = "sh", "-c", "echo; read _"


def can_make_nodes():
    probe = "unshare -rnm sh -c 'ip link add name a0 type veth peer name b0 && mount --bind /etc/hosts /etc/hosts'"
    return sys.platform == "linux" and subprocess.run(probe, shell=True, capture_output=True).returncode == 0


@contextlib.contextmanager
def two_nodes(folder):
    """Yields the id of a process on each. The name `first` means 127.0.1.1 on that node itself, as on Debian."""
    with contextlib.ExitStack() as closing:

        def start(*command):
            holder = subprocess.Popen([*command, *_WAIT], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            closing.enter_context(holder).stdout.readline()
            return holder.pid

        first = start("unshare", "-rnm")
        second = start(*on_node(first), "unshare", "-nm")
        for name in NETWORKS:
            _run(first, f"ip link add name {name} type veth peer name {name} netns {second}")
        for number, (node, first_address) in enumerate([(first, "127.0.1.1"), (second, "10.1.0.1")], start=1):
            hosts = Path(folder, f"hosts{number}")
            hosts.write_text(f"127.0.0.1 localhost {os.uname().nodename}\n{first_address} first\n")
            _run(node, f"mount --bind {hosts} /etc/hosts && ip link set dev lo up")
            for name, addresses in NETWORKS.items():
                for address in addresses:
                    _run(
                        node, f"ip address add {address.format(number)} dev {name}{' nodad' if ':' in address else ''}"
                    )
                _run(node, f"ip link set dev {name} up")
        yield first, second


def on_node(node):
    """Returns the start of a command that runs the rest on that node."""
    return "nsenter", f"--target={node}", "--user", "--net", "--mount", "--preserve-credentials"


def enter(node):
    """Moves this process, which must have one thread, to that node."""
    libc, folder = ctypes.CDLL(None, use_errno=True), os.getcwd()
    for kind in ("user", "net", "mnt"):
        with open(f"/proc/{node}/ns/{kind}") as namespace:
            assert libc.setns(namespace.fileno(), 0) == 0, os.strerror(ctypes.get_errno())
    os.chdir(folder)


def _run(node, script):
    subprocess.run([*on_node(node), "sh", "-c", script], check=True)
