"""Saves a distributed checkpoint atomically, and asynchronously if asked.

A save has three stages:

1. Rank 0 creates a temporary folder beside the target.
2. Every rank writes its own chunks there, and reports their places and checksums to rank 0.
3. Rank 0 adds the index, the assets and the manifest, and renames the folder.

So a checkpoint appears under its name only when it is complete, and a failure on any rank is raised on all.

An asynchronous (background) save first copies the chunks into host buffers, and training waits only for that copy. A
thread then runs the three stages. The ranks communicate through the job's key-value store, since a collective in that
thread could interleave with those of training.
"""

import functools
import logging
import shutil
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor

from megatron_pp.checkpoint.distributed_checkpoint import METADATA_FILE, Written, write_chunks, write_index
from megatron_pp.checkpoint.manifest import Manifest, describe_file
from megatron_pp.device.accelerator import host_buffer_like, synchronize
from megatron_pp.distributed.mesh import FirstValue, Mesh, portable, shared_failure
from megatron_pp.distributed.store_channel import StoreChannel
from megatron_pp.errors import CheckpointError, ConfigError, ErrorRecord, MegatronPPError
from megatron_pp.parallel.zero.state_chunks import WEIGHTS, Chunk
from megatron_pp.storage.faults import is_transient
from megatron_pp.storage.files import TEMPORARY_SUFFIX, hidden_temporary_path, is_free, publish_folder, write_synced
from megatron_pp.storage.retry import retried
from megatron_pp.utils.liveness import ProgressCounter, limited

logger = logging.getLogger(__name__)


class Part(msgspec.Struct, tag=True):
    """One rank's share of a checkpoint, once it is on disk."""

    written: Written
    files: dict[str, dict[str, Any]]
    groups: set[str]


class _Failure(msgspec.Struct, tag=True):
    """An error of a save, in the form in which it is sent to the other ranks."""

    rank: int
    error: ErrorRecord
    from_all: bool = False
    """Whether every rank has failed."""


def write_part(temporary: Path, chunks: Sequence[Chunk], rank: int) -> Part:
    """Writes one rank's chunks into the temporary folder, and computes the checksums of its files."""
    written = write_chunks(temporary, chunks, rank)
    described = {name: describe_file(temporary / name) for name in written}
    return Part(written, described, {chunk.group for chunk in chunks})


def complete(temporary: Path, parts: Sequence[Part], manifest: Manifest, files: Mapping[str, bytes]) -> None:
    """Completes a checkpoint with the index of the parts, the other `files`, and last the manifest."""
    write_index(temporary, [part.written for part in parts])
    for name, content in files.items():
        (temporary / name).parent.mkdir(parents=True, exist_ok=True)
        write_synced(temporary / name, content)
    manifest.groups = sorted({group for part in parts for group in part.groups})
    manifest.files = {name: facts for part in parts for name, facts in part.files.items()}
    manifest.files |= {name: describe_file(temporary / name) for name in (METADATA_FILE, *files)}
    manifest.write(temporary)


class Saver:
    """Saves checkpoints, one at a time. Every rank calls each method."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._channel: StoreChannel[Any, _Failure | None] = StoreChannel(mesh, Part | _Failure | None, _Failure | None)
        self._host_copies: list[Tensor] = []
        self._running: Future[None] | None = None
        self._background_progress = ProgressCounter()

    def save(
        self,
        folder: Path,
        chunks: Sequence[Chunk],
        manifest: Manifest,
        files: Mapping[str, bytes],
        background: bool,
        then: Callable[[], None] | None,
    ) -> None:
        """Saves every rank's chunks to `folder`, after waiting for any earlier save.

        Rank 0 adds its `files`, and calls `then` once the checkpoint has its final name.
        """
        self.wait()
        if not background:
            with limited("the save of a checkpoint"):
                self._write(folder, chunks, manifest, files, then)
            return
        executor = ThreadPoolExecutor(1, "checkpoint")
        snapshot = self._snapshot(chunks)

        def write() -> None:
            with self._background_progress.counting():
                self._write(folder, snapshot, manifest, files, then)

        self._running = executor.submit(write)
        self._error_logger = weakref.finalize(self, _log_unawaited_error, self._running)
        executor.shutdown(wait=False)

    def preflight(self, root: Path, chunks: Sequence[Chunk], manifest: Manifest, background: bool) -> None:
        """Saves one number from each rank under `root`, and removes it, so that a fault shows before the first step."""
        mesh = self._mesh
        folder = hidden_temporary_path(root / "trial")
        with mesh.sync_errors():
            if background:
                self._allocate_host_copies(chunks)
        number = Chunk(WEIGHTS, "trial", (mesh.world_size,), (mesh.rank,), torch.zeros(1))
        remove = functools.partial(shutil.rmtree, folder, ignore_errors=True)
        self.save(folder, [number], manifest, {}, background=False, then=remove)

    def wait(self) -> None:
        """Returns when the running save is on disk, or raises its error."""
        running, self._running = self._running, None
        if running is not None:
            self._error_logger.detach()
            self._background_progress.result_of(running)

    def poll(self) -> None:
        """Does the same as `wait`, but only if the save has already ended on every rank."""
        if self._running is not None and not any(self._mesh.all_reduce_max(not self._running.done())):
            self.wait()

    def _allocate_host_copies(self, chunks: Sequence[Chunk]) -> None:
        """Allocates a host buffer for each chunk, once: allocating and pinning would be most of each save's stall."""
        try:
            self._host_copies = self._host_copies or [
                host_buffer_like(chunk.values, self._mesh.device) for chunk in chunks
            ]
        except RuntimeError as error:
            gigabytes = sum(chunk.values.nbytes for chunk in chunks) / 1e9
            raise ConfigError(
                f"rank {self._mesh.rank} cannot get {gigabytes:.1f} GB of host memory for a background save",
                advice="give the job more, or set checkpoint_cfg.background=false",
            ) from error

    def _snapshot(self, chunks: Sequence[Chunk]) -> list[Chunk]:
        """Returns copies of the chunks in host memory, which later optimizer steps do not change."""
        self._allocate_host_copies(chunks)
        for copy, chunk in zip(self._host_copies, chunks, strict=True):
            copy.copy_(chunk.values, non_blocking=True)
        synchronize(self._mesh.device)
        return [chunk._replace(values=copy) for copy, chunk in zip(self._host_copies, chunks, strict=True)]

    def _write(
        self,
        folder: Path,
        chunks: Sequence[Chunk],
        manifest: Manifest,
        files: Mapping[str, bytes],
        then: Callable[[], None] | None,
    ) -> None:
        temporary = folder.with_name(folder.name + TEMPORARY_SUFFIX)

        def prepare() -> None:
            if not is_free(folder):
                raise CheckpointError(f"{folder} already exists", advice="save under a new name, or delete it first")
            shutil.rmtree(temporary, ignore_errors=True)
            temporary.mkdir(parents=True)

        def publish(parts: list[Part]) -> None:
            _require_visible(temporary, parts)
            complete(temporary, parts, manifest, files)
            publish_folder(temporary, folder)

        def finish(parts: list[Part]) -> None:
            retried(lambda: publish(parts))
            if then is not None:
                then()

        self._run_stage(folder, lambda: None, lambda _: retried(prepare))
        try:
            self._run_stage(folder, lambda: retried(lambda: write_part(temporary, chunks, self._mesh.rank)), finish)
        finally:
            if self._mesh.rank == 0:
                shutil.rmtree(temporary, ignore_errors=True)

    def _run_stage(self, folder: Path, on_each: Callable[[], Any], on_rank_0: Callable[[list[Any]], None]) -> None:
        """Runs `on_each` on every rank, and then `on_rank_0` with all results. A failure anywhere is raised on all."""
        own_error: Exception | None = None

        def attempt(action: Callable[[], Any]) -> Any:
            nonlocal own_error
            try:
                return action()
            except OSError as error:
                failure: MegatronPPError = CheckpointError(
                    f"cannot save {folder}: {error.strerror or error}",
                    advice="earlier checkpoints are intact, so free space or fix the folder, and run again",
                    is_transient=is_transient(error),
                )
            except MegatronPPError as error:
                failure = portable(error)
            # Such as a callback's error, which this rank raises unchanged after it has answered.
            except Exception as error:
                own_error = error
                failure = CheckpointError(f"saving {folder} raised {error!r}")
            record = ErrorRecord.of(failure)
            record.problem = record.problem.encode(errors="backslashreplace").decode()  # a path need not be UTF-8
            return _Failure(self._mesh.rank, record)

        def answer(reports: list[Any]) -> _Failure | None:
            failures = [report for report in reports if isinstance(report, _Failure)]
            if not failures and (own_failure := attempt(lambda: on_rank_0(reports))):
                failures = [own_failure]
            return msgspec.structs.replace(failures[0], from_all=len(failures) == len(reports)) if failures else None

        try:
            failure = self._channel.ask_rank_0(attempt(on_each), answer)
        except dist.DistError as error:
            raise CheckpointError(
                f"cannot save {folder}, as a rank did not answer ({str(error).splitlines()[0]})",
                advice="earlier checkpoints are intact, so run again",
            ) from error
        if failure:
            raise own_error or shared_failure(FirstValue(failure.rank, failure.error.to_error(), failure.from_all))


def _log_unawaited_error(save: Future[None]) -> None:
    """Logs the error of a background save, for a program that ends or drops its model without waiting for it."""

    def report(done: Future[None]) -> None:
        if error := done.exception():
            logger.warning("%s", error)

    save.add_done_callback(report)


def _require_visible(temporary: Path, parts: list[Part]) -> None:
    """Raises CheckpointError unless rank 0 sees the files of every rank."""
    for rank, part in enumerate(parts):
        if not all((temporary / name).exists() for name in part.files):
            raise CheckpointError(
                f"rank 0 does not see what rank {rank} wrote to {temporary}",
                advice="save to a folder on a file system that all nodes share",
            )
