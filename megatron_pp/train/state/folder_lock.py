"""Keeps a second job out of a run's folder.

The lock is an `flock`, which the kernel drops when its process dies, so a killed job never delays its restart. Some
shared file systems have no `flock`, or one that only holds within a node. There the job takes a lease: a file that a
thread touches every few seconds. Another job takes it over at once if its holder was on the same node and is dead, and
otherwise after watching it stay untouched for its whole duration. No two clocks are compared.
"""

import contextlib
import errno
import fcntl
import logging
import os
import socket
from pathlib import Path
from typing import IO

from filelock import SoftFileLease, Timeout

from megatron_pp.distributed.elastic import is_restart
from megatron_pp.errors import FolderInUseError
from megatron_pp.storage.retry import Retry

logger = logging.getLogger(__name__)

LEASE_SECONDS = 30.0
_SECONDS_FOR_A_LOST_LOCK = 300  # a shared file system keeps the lock of a dead node until its own lease runs out
_POLL_SECONDS = 0.5
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL)
_MOUNTS = Path("/proc/self/mountinfo")
_OPTIONS_OF_LOCAL_LOCKS = {"localflock", "nolock", "local_lock=flock", "local_lock=all"}  # of Lustre and NFS


class FolderLock:
    """The lock on a run's folder, which rank 0 holds for the whole job."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: IO[str] | None = None
        self._lease: SoftFileLease | None = None

    def acquire(self) -> None:
        """Takes the lock. Raises FolderInUseError if another job holds it, or OSError if the storage fails."""
        file = self._file = (self._folder / ".lock").open("a+")
        try:
            if not self._flock(file) or _locks_are_local(self._folder):
                self._take_lease()
        except BaseException:
            self.release()
            raise
        with contextlib.suppress(OSError):  # it only serves the message that another job gets
            file.truncate(0)
            print(f"process {os.getpid()} on {socket.gethostname()}", end="", file=file, flush=True)

    def _flock(self, file: IO[str]) -> bool:
        """Takes the `flock`, and returns True. Returns False if the file system has no such lock."""
        timeout = _SECONDS_FOR_A_LOST_LOCK if is_restart() else 0

        def try_once() -> bool:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in _NO_FLOCK:
                    return False
                raise
            return True

        def log_the_wait(_: BaseException) -> None:
            logger.info("waiting up to %.0f s for the last start to let go of %s", timeout, file.name)

        try:
            return Retry(timeout, log_the_wait)(try_once)
        except BlockingIOError:
            raise self._in_use() from None

    def _take_lease(self) -> None:
        path = self._folder / ".lease"
        timeout = _SECONDS_FOR_A_LOST_LOCK if is_restart() else 1.5 * LEASE_SECONDS
        if path.exists():
            logger.info("waiting up to %.0f s to see whether the job that holds %s is alive", timeout, path)
        self._lease = SoftFileLease(path, lease_duration=LEASE_SECONDS, thread_local=False)
        try:
            self._lease.acquire(timeout, _POLL_SECONDS)
        except Timeout:
            raise self._in_use() from None

    def require_held(self) -> None:
        """Raises FolderInUseError if another job has taken over the lease. A lease that was only lost is taken again.

        A job can lose its lease if it is suspended for longer than the lease lasts.
        """
        if self._lease is None or (compromise := self._lease.compromise) is None:
            return
        if compromise.reason == "owner-changed":
            raise self._in_use()
        try:
            self._lease.release()
            self._lease.acquire(timeout=0)
        except Timeout:
            raise self._in_use() from None
        except OSError:  # the storage is still failing, and the next call tries again
            pass

    def release(self) -> None:
        if self._lease is not None:
            with contextlib.suppress(OSError):
                self._lease.release()
        if self._file is not None:
            with contextlib.suppress(OSError):
                self._file.close()
        self._file = self._lease = None

    def _in_use(self) -> FolderInUseError:
        holder = (self._folder / ".lock").read_text(errors="replace") or "just started"
        return FolderInUseError(
            f"trainer_cfg.output_dir={self._folder} is in use by another job ({holder})",
            advice="stop that job, or choose another folder",
        )


def _locks_are_local(folder: Path) -> bool:
    """Returns whether the folder is mounted so that an `flock` succeeds without other nodes seeing it."""
    device = folder.stat().st_dev
    with contextlib.suppress(OSError):
        for line in _MOUNTS.read_text(errors="replace").splitlines():
            fields = line.split()
            mounted_device, options = fields[2], fields[-1]
            if mounted_device == f"{os.major(device)}:{os.minor(device)}":
                return not _OPTIONS_OF_LOCAL_LOCKS.isdisjoint(options.split(","))
    return False
