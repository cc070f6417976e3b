"""Shares the upload of a checkpoint among the nodes, so that each sends the shards that its own ranks wrote.

Rank 0 decides what to upload. For each other node it leaves a task in the job's key-value store, where a thread of that
node's first rank finds it, sends the files, and leaves a reply. No collective is used, so training never waits for any
of it.

A node that has never reached the mirror says so in its reply, and rank 0 sends its files. The mirror may be a disk of
rank 0's node, or that node may be the only one with credentials or a route.
"""

import collections
import contextlib
import itertools
import logging
import threading
from collections.abc import Callable, Collection
from concurrent.futures import wait
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch.distributed as dist

from megatron_pp.checkpoint.manifest import rank_of_file
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.distributed.process import current_place, node_name
from megatron_pp.distributed.store_channel import connect_to_job_store
from megatron_pp.errors import ErrorRecord, StoreDownError, StoreError
from megatron_pp.storage.store import Store, for_each_file
from megatron_pp.utils.background import in_background

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
_BYTES_KEY, _FILES_KEY, _CANCELLED_KEY = "bytes", "files", "cancelled"


class Progress(NamedTuple):
    """The bytes and files that all nodes together have uploaded. Both counts only grow."""

    bytes_moved: int
    files_arrived: int


class _Task(msgspec.Struct):
    """The files that one node is to upload."""

    upload: int
    """The number of this upload among those of the job."""
    source: str
    folder: str
    files: list[str]
    witness: str
    """A file that rank 0 has just written to the mirror. A node that sees it reaches the same mirror."""


class _Reply(msgspec.Struct):
    """A node's answer to a task. Both fields are None if its files have arrived."""

    outage: ErrorRecord | None = None
    """The transient error that interrupted the upload."""
    obstacle: str | None = None
    """The reason why rank 0 must send this node's files."""


class NodeUploads:
    """Uploads files from all nodes in parallel. Every rank builds and closes one. One thread of rank 0 calls `send`."""

    def __init__(self, store: Store, mesh: Mesh) -> None:
        self.store, self._rank = store, mesh.rank
        self._uploader_of = _first_ranks_of_nodes(mesh)
        self._job_store = connect_to_job_store(mesh) if any(self._uploader_of) else None
        self._closed = threading.Event()
        self._arrived: list[str] = []
        self._uploads = 0
        self._tasks_given: collections.Counter[int] = collections.Counter()
        self._unanswered: set[int] = set()
        self._has_reached_the_mirror = False
        self._has_warned_of_an_obstacle = False
        self._worker = in_background(self._serve) if mesh.rank and mesh.rank in self._uploader_of else None

    def close(self) -> None:
        self._closed.set()
        self.store.close()
        if self._worker:
            wait([self._worker], 1)

    def progress(self) -> Progress:
        """Returns the progress of all nodes. Any thread of rank 0 may call it."""
        moved = self.store.bytes_moved
        arrived = len(self._arrived)
        if self._job_store:
            moved += self._job_store.add(_BYTES_KEY, 0)
            arrived += self._job_store.add(_FILES_KEY, 0)
        return Progress(moved, arrived)

    def send(
        self, source: Path, folder: str, files: Collection[str], witness: str, is_wanted: Callable[[], bool]
    ) -> None:
        """Copies `files` from `source` to `folder` in the mirror. It returns early once `is_wanted` says no."""
        shares = collections.defaultdict(list)
        for file in sorted(files):
            shares[self._uploader_of[rank_of_file(file, len(self._uploader_of))]].append(file)
        self._uploads += 1
        own_files = shares.pop(0, [])
        for rank, share in shares.items():
            self._give(rank, _Task(self._uploads, str(source.absolute()), folder, share, witness))
        try:
            self._send_files(source, folder, own_files, is_wanted)
        finally:  # one node's failure lets the others finish, so that the next try has only its files left
            replies = self._await_replies(is_wanted)
        for rank, reply in replies.items():
            if reply.outage:
                raise reply.outage.to_error()
            if reply.obstacle:
                self._warn_of_an_obstacle(rank, reply.obstacle)
                self._send_files(source, folder, shares[rank], is_wanted)

    def settle(self) -> None:
        """Waits until no node still works on an upload that was given up."""
        self._await_replies(lambda: True)

    def _give(self, rank: int, task: _Task) -> None:
        assert self._job_store is not None
        self._tasks_given[rank] += 1
        self._unanswered.add(rank)
        self._job_store.set(_key("task", rank, self._tasks_given[rank]), msgspec.json.encode(task).decode())

    def _await_replies(self, is_wanted: Callable[[], bool]) -> dict[int, _Reply]:
        """Waits for each node's reply. If `is_wanted` turns false first, it cancels the upload and returns none."""
        if self._job_store is None or not self._unanswered:
            return {}
        keys = {rank: _key("reply", rank, self._tasks_given[rank]) for rank in self._unanswered}
        while not self._job_store.check(list(keys.values())):
            if not is_wanted():
                self._job_store.set(_CANCELLED_KEY, str(self._uploads))
                return {}
            if self._closed.wait(_POLL_SECONDS):
                raise StoreDownError(f"{self.store} was closed")
        self._unanswered.clear()
        return {rank: msgspec.json.decode(self._take(key), type=_Reply) for rank, key in keys.items()}

    def _take(self, key: str) -> bytes:
        assert self._job_store is not None
        content = self._job_store.get(key)
        self._job_store.delete_key(key)
        return content

    def _warn_of_an_obstacle(self, rank: int, obstacle: str) -> None:
        if not self._has_warned_of_an_obstacle:
            logger.warning("rank %d cannot upload its node's shards (%s), so rank 0 sends them", rank, obstacle)
        self._has_warned_of_an_obstacle = True

    def _send_files(self, source: Path, folder: str, files: list[str], is_wanted: Callable[[], bool]) -> None:
        def send(file: str) -> None:
            if is_wanted():
                self.store.upload(source / file, f"{folder}/{file}")
                self._arrived.append(file)

        for_each_file(send, files)

    def _serve(self) -> None:
        """Runs the tasks of this node, on its first rank. It polls, since a blocking call could not be interrupted."""
        assert self._job_store is not None
        with contextlib.suppress(dist.DistError):  # rank 0 has ended, and its store with it
            for number in itertools.count(1):
                while not self._job_store.check([_key("task", self._rank, number)]):
                    if self._closed.wait(_POLL_SECONDS):
                        return
                reply = self._run(msgspec.json.decode(self._take(_key("task", self._rank, number)), type=_Task))
                self._job_store.set(_key("reply", self._rank, number), msgspec.json.encode(reply).decode())

    def _run(self, task: _Task) -> _Reply:
        """Sends a task's files, and keeps rank 0's counts up to date meanwhile."""
        assert self._job_store is not None
        is_cancelled, is_done = False, False
        reported = Progress(self.store.bytes_moved, len(self._arrived))
        work = in_background(lambda: self._try(task, lambda: not is_cancelled))
        while not is_done:
            is_done = bool(wait([work], _POLL_SECONDS).done)
            now = Progress(self.store.bytes_moved, len(self._arrived))
            self._job_store.add(_BYTES_KEY, now.bytes_moved - reported.bytes_moved)
            self._job_store.add(_FILES_KEY, now.files_arrived - reported.files_arrived)
            is_cancelled = self._job_store.add(_CANCELLED_KEY, 0) >= task.upload
            reported = now
        return work.result()

    def _try(self, task: _Task, is_wanted: Callable[[], bool]) -> _Reply:
        """Uploads a task's files, and turns any error into a reply."""
        try:
            if not self._has_reached_the_mirror and self.store.read(task.witness) is None:
                return _Reply(obstacle=f"it does not see what rank 0 wrote to {self.store}")
            self._has_reached_the_mirror = True
            self._send_files(Path(task.source), task.folder, task.files, is_wanted)
        except StoreError as error:
            if error.is_transient and self._has_reached_the_mirror:
                return _Reply(outage=ErrorRecord.of(error))
            return _Reply(obstacle=error.problem)
        except Exception as error:  # rank 0 waits for a reply, and raises the error if it meets it too
            return _Reply(obstacle=str(error))
        return _Reply()


def _first_ranks_of_nodes(mesh: Mesh) -> list[int]:
    """Returns the first rank of each rank's node. Several launchers on one machine count as several nodes."""
    first_ranks = []
    latest: dict[str, int] = {}
    for rank, (node, local_rank) in enumerate(mesh.gather((node_name(), current_place().local_rank))):
        if local_rank == 0 or node not in latest:
            latest[node] = rank
        first_ranks.append(latest[node])
    return first_ranks


def _key(kind: str, rank: int, number: int) -> str:
    return f"{kind}/{rank}/{number}"
