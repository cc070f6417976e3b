"""Keeps this job's entry in the run's starts.json. No fault of that file ever stops a run."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator
from typing import Literal, Self

from megatron_pp.checkpoint.step_folders import DAMAGED_SUFFIX
from megatron_pp.distributed.process import node_name
from megatron_pp.errors import CheckpointError, MegatronPPError
from megatron_pp.storage.files import EARLIER_SUFFIX, quarantine
from megatron_pp.storage.versioned_json import write_record
from megatron_pp.train.callbacks.base import Run
from megatron_pp.train.state.goodput import (
    LAST_WORDS_FILE,
    STARTS_FILE,
    StartRecord,
    Starts,
    Stretch,
    goodput_of,
    read_starts,
)
from megatron_pp.train.state.job import Job
from megatron_pp.utils.urls import without_credentials

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_WRITES = 10
_LONGEST_ENDING = 300


class GoodputRecorder:
    """Every rank has one, and rank 0's clock counts."""

    def __init__(self, run: Run, job: Job, is_resume: bool) -> None:
        self._run, self._job, self._is_resume = run, job, is_resume
        self._path, self._keeps_the_file = job.folder.path / STARTS_FILE, job.mesh.rank == 0
        nodes, began, now = sorted(set(job.mesh.gather_object(node_name()))), job.folder.opened_at, time.time()
        self._own = StartRecord(began, now, _layout_of(run), nodes, [], {"starting": now - began})
        self._record, self._written_at, self._has_warned = Starts(), 0.0, False
        self._lock = threading.Lock()  # the watchdog's thread writes too
        self.begin_stretch()

    def __enter__(self) -> Self:
        if self._keeps_the_file:
            with contextlib.suppress(OSError):
                self._take_over_the_file()
        self._record.starts.append(self._own)
        self.write()
        self._job.watchdog.on_abort = self._leave_last_words
        return self

    def _take_over_the_file(self) -> None:
        try:
            record = read_starts(self._path.parent)
        except CheckpointError as error:
            logger.warning("%s; it is set aside, and the accounts begin again", error.problem)
            return quarantine(self._path, DAMAGED_SUFFIX)
        # A job that ended before the run's first checkpoint leaves nothing to resume, but it did take time.
        if self._is_resume or not any(start.ending == "finished" for start in record.starts):
            self._record = record
        else:
            quarantine(self._path, EARLIER_SUFFIX)
        (self._path.parent / LAST_WORDS_FILE).unlink(missing_ok=True)

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is not None and self._own.ending is None:
            self.end(str(error) if isinstance(error, MegatronPPError) else repr(error))

    def end(self, why: str) -> None:
        self._own.ending = _first_line(why)
        self.write()

    def summary(self) -> str:
        count = len(self._record.starts)
        starts = "1 start" if count == 1 else f"{count} starts"
        return f"time over {starts}: {goodput_of(self._record.starts).shares()}"

    def begin_stretch(self) -> None:
        self._own.stretches.append(Stretch(self._run.step, self._run.step))

    @contextlib.contextmanager
    def spending(self, use: Literal["training", "evaluating", "saving", "rolling back"]) -> Iterator[None]:
        """A step or an evaluation in which a graph is compiled counts whole as compiling."""
        own, began, graphs = self._own, time.monotonic(), self._run.model.compiled_graphs
        yield
        seconds, compiled = time.monotonic() - began, self._run.model.compiled_graphs > graphs
        if use == "training":
            own.stretches[-1].last_step = self._run.step
        if use == "training" and not compiled:
            own.stretches[-1].seconds += seconds
        else:
            name = "compiling" if compiled else use
            own.seconds[name] = own.seconds.get(name, 0) + seconds
        if time.monotonic() - self._written_at > _SECONDS_BETWEEN_WRITES:
            self.write()

    def write(self) -> None:
        with self._lock:
            self._own.last_seen, self._written_at = time.time(), time.monotonic()
            try:
                if self._keeps_the_file:
                    write_record(self._path, self._record)
            except OSError as error:
                if not self._has_warned:
                    logger.warning("cannot write %s (%s); training goes on", self._path, error.strerror)
                self._has_warned = True

    def _leave_last_words(self, verdict: str, speaks_for_its_node: bool) -> None:
        if self._keeps_the_file:
            self.end(verdict)
        elif speaks_for_its_node:
            with contextlib.suppress(OSError):
                (self._path.parent / LAST_WORDS_FILE).write_text(_first_line(verdict), errors="replace")


def _first_line(text: str) -> str:
    return without_credentials(text).partition("\n")[0].removesuffix(":")[:_LONGEST_ENDING]


def _layout_of(run: Run) -> str:
    mesh, cfg = run.model.mesh, run.experiment.model_cfg
    settings = {key: getattr(mesh, key) for key in ("dp", "pp", "tp", "cp", "ep", "zero")}
    settings |= {"micro_batch_size": run.experiment.trainer_cfg.micro_batch_size, "recompute": cfg.recompute}
    settings |= {"offload": ",".join(cfg.offload)} if cfg.offload else {}
    ranks = "1 rank" if mesh.world_size == 1 else f"{mesh.world_size} ranks"
    return f"{ranks}: " + " ".join(f"{key}={value}" for key, value in settings.items())
