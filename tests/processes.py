"""Watches and ends the processes that a test started."""

import contextlib

import psutil


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def kill_with_descendants(process):
    """A killed process stops none of its children: torchrun's workers, or megatron-core's checkpoint queue server."""
    family = [process]
    with contextlib.suppress(psutil.NoSuchProcess):
        family += process.children(recursive=True)
    for member in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
