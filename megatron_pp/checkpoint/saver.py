"""Writes a checkpoint, in the background if asked. It appears under its name only when whole."""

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
    """An error of a save, on its way to the other ranks."""

    rank: int
    error: ErrorRecord
    from_all: bool = False
    """Whether every rank had one."""


def write_part(draft: Path, chunks: Sequence[Chunk], rank: int) -> Part:
    written = write_chunks(draft, chunks, rank)
    described = {name: describe_file(draft / name) for name in written}
    return Part(written, described, {chunk.group for chunk in chunks})


def complete(draft: Path, parts: Sequence[Part], manifest: Manifest, files: Mapping[str, bytes]) -> None:
    """Adds the index of the parts, the other `files`, and last the manifest."""
    write_index(draft, [part.written for part in parts])
    for name, content in files.items():
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        write_synced(draft / name, content)
    manifest.groups = sorted({group for part in parts for group in part.groups})
    manifest.files = {name: facts for part in parts for name, facts in part.files.items()}
    manifest.files |= {name: describe_file(draft / name) for name in (METADATA_FILE, *files)}
    manifest.write(draft)


class Saver:
    """One save runs at a time. Every rank calls each method."""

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
        """Rank 0 adds its `files`, and runs `then` once the checkpoint is published."""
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
        self._unheard = weakref.finalize(self, _report_unheard, self._running)
        executor.shutdown(wait=False)

    def preflight(self, root: Path, chunks: Sequence[Chunk], manifest: Manifest, background: bool) -> None:
        """Saves one number from each rank under `root`, and removes it. So a fault shows before the first step."""
        mesh, folder = self._mesh, hidden_temporary_path(root / "trial")
        with mesh.sync_errors():
            if background:
                self._allocate_host_copies(chunks)
        number = Chunk(WEIGHTS, "trial", (mesh.world_size,), (mesh.rank,), torch.zeros(1))
        self.save(folder, [number], manifest, {}, background=False, then=functools.partial(shutil.rmtree, folder, True))

    def wait(self) -> None:
        """Returns when the running save is on disk, or raises its error."""
        running, self._running = self._running, None
        if running is not None:
            self._unheard.detach()
            self._background_progress.result_of(running)

    def poll(self) -> None:
        """As `wait`, but only if the save has already ended on every rank."""
        if self._running is not None and not any(self._mesh.all_reduce_max(not self._running.done())):
            self.wait()

    def _allocate_host_copies(self, chunks: Sequence[Chunk]) -> None:
        """Kept between saves: allocating and pinning would be most of the stall."""
        try:
            self._host_copies = self._host_copies or [host_buffer_like(c.values, self._mesh.device) for c in chunks]
        except RuntimeError as error:
            raise ConfigError(
                f"rank {self._mesh.rank} cannot get {sum(c.values.nbytes for c in chunks) / 1e9:.1f} GB of host memory "
                "for a background save",
                advice="give the job more, or set checkpoint_cfg.background=false",
            ) from error

    def _snapshot(self, chunks: Sequence[Chunk]) -> list[Chunk]:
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
        draft = folder.with_name(folder.name + TEMPORARY_SUFFIX)

        def prepare() -> None:
            if not is_free(folder):
                raise CheckpointError(f"{folder} already exists", advice="save under a new name, or delete it first")
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)

        def publish(parts: list[Part]) -> None:
            _require_visible(draft, parts)
            complete(draft, parts, manifest, files)
            publish_folder(draft, folder)

        def finish(parts: list[Part]) -> None:
            retried(lambda: publish(parts))
            if then is not None:
                then()

        self._together(folder, lambda: None, lambda _: retried(prepare))
        try:
            self._together(folder, lambda: retried(lambda: write_part(draft, chunks, self._mesh.rank)), finish)
        finally:
            if self._mesh.rank == 0:
                shutil.rmtree(draft, ignore_errors=True)

    def _together(self, folder: Path, on_each: Callable[[], Any], on_first: Callable[[list[Any]], None]) -> None:
        """Rank 0 gets what each rank made. A failure on any rank is raised on all."""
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
            except Exception as error:  # such as a callback's: this rank raises it as it is, but must first answer
                own_error = error
                failure = CheckpointError(f"saving {folder} raised {error!r}")
            record = ErrorRecord.of(failure)
            record.problem = record.problem.encode(errors="backslashreplace").decode()  # a path need not be UTF-8
            return _Failure(self._mesh.rank, record)

        def answer(reports: list[Any]) -> _Failure | None:
            failures = [report for report in reports if isinstance(report, _Failure)]
            if not failures and (own_failure := attempt(lambda: on_first(reports))):
                failures = [own_failure]
            return msgspec.structs.replace(failures[0], from_all=len(failures) == len(reports)) if failures else None

        try:
            failure = self._channel.ask_first(attempt(on_each), answer)
        except dist.DistError as error:
            raise CheckpointError(
                f"cannot save {folder}, as a rank did not answer ({str(error).splitlines()[0]})",
                advice="earlier checkpoints are intact, so run again",
            ) from error
        if failure:
            raise own_error or shared_failure(FirstValue(failure.rank, failure.error.to_error(), failure.from_all))


def _report_unheard(save: Future[None]) -> None:
    """For a program that ends, or drops its model, without waiting for a background save."""

    def report(done: Future[None]) -> None:
        if error := done.exception():
            logger.warning("%s", error)

    save.add_done_callback(report)


def _require_visible(draft: Path, parts: list[Part]) -> None:
    for rank, part in enumerate(parts):
        if not all((draft / name).exists() for name in part.files):
            raise CheckpointError(
                f"rank 0 does not see what rank {rank} wrote to {draft}",
                advice="save to a folder on a file system that all nodes share",
            )
