"""Records how this job spends its time, for the run's goodput report. No fault of that record ever stops a run.

The record is the job's entry in starts.json. state/goodput.py defines that file, and computes the report from it.
"""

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
    ABORT_REASON_FILE,
    STARTS_FILE,
    StartRecord,
    Starts,
    Stretch,
    goodput_of,
    read_starts,
)
from megatron_pp.train.state.job import Job
from megatron_pp.utils.text import counted
from megatron_pp.utils.urls import without_credentials

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_WRITES = 10
_MAX_REASON_CHARACTERS = 300


class GoodputRecorder:
    """Times the activities of one job. Every rank has one, but only rank 0 writes its times to the file."""

    def __init__(self, run: Run, job: Job, is_resume: bool) -> None:
        self._run = run
        self._job = job
        self._is_resume = is_resume
        self._path = job.folder.path / STARTS_FILE
        self._writes_the_file = job.mesh.rank == 0
        nodes = sorted(set(job.mesh.gather_object(node_name())))
        began, now = job.folder.opened_at, time.time()
        self._this_start = StartRecord(
            began=began,
            last_seen=now,
            layout=_layout_of(run),
            nodes=nodes,
            stretches=[],
            seconds={"starting": now - began},
        )
        self._record = Starts()
        self._written_at = 0.0
        self._has_warned = False
        self._lock = threading.Lock()  # the watchdog's thread writes too
        self.begin_stretch()

    def __enter__(self) -> Self:
        if self._writes_the_file:
            with contextlib.suppress(OSError):
                self._load_earlier_starts()
        self._record.starts.append(self._this_start)
        self.write()
        self._job.watchdog.on_abort = self._record_abort_reason
        return self

    def _load_earlier_starts(self) -> None:
        """Continues the record of the run's earlier jobs, unless it is damaged or belongs to a finished run."""
        try:
            record = read_starts(self._path.parent)
        except CheckpointError as error:
            logger.warning("%s; it is quarantined, and the goodput report begins again", error.problem)
            return quarantine(self._path, DAMAGED_SUFFIX)
        # A job that ended before the run's first checkpoint leaves nothing to resume, but it did take time.
        if self._is_resume or not any(start.ending == "finished" for start in record.starts):
            self._record = record
        else:
            quarantine(self._path, EARLIER_SUFFIX)
        (self._path.parent / ABORT_REASON_FILE).unlink(missing_ok=True)

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is not None and self._this_start.ending is None:
            self.end(str(error) if isinstance(error, MegatronPPError) else repr(error))

    def end(self, why: str) -> None:
        """Records why the job ended."""
        self._this_start.ending = _first_line(why)
        self.write()

    def summary(self) -> str:
        """Returns the line of the log that says how the run's time was divided."""
        starts = counted(len(self._record.starts), "start")
        return f"time over {starts}: {goodput_of(self._record.starts).shares()}"

    def begin_stretch(self) -> None:
        """Begins a new sequence of consecutive steps, at the job's start or after a rollback."""
        self._this_start.stretches.append(Stretch(self._run.step, self._run.step))

    @contextlib.contextmanager
    def timing(self, activity: Literal["training", "evaluating", "saving", "rolling back"]) -> Iterator[None]:
        """Adds the time that the body takes to `activity`.

        A step or an evaluation in which a graph is compiled counts entirely as compiling.
        """
        this_start = self._this_start
        began = time.monotonic()
        graphs_before = self._run.model.compiled_graphs
        yield
        seconds = time.monotonic() - began
        compiled = self._run.model.compiled_graphs > graphs_before
        if activity == "training":
            this_start.stretches[-1].last_step = self._run.step
        if activity == "training" and not compiled:
            this_start.stretches[-1].seconds += seconds
        else:
            name = "compiling" if compiled else activity
            this_start.seconds[name] = this_start.seconds.get(name, 0) + seconds
        if time.monotonic() - self._written_at > _SECONDS_BETWEEN_WRITES:
            self.write()

    def write(self) -> None:
        with self._lock:
            self._this_start.last_seen = time.time()
            self._written_at = time.monotonic()
            try:
                if self._writes_the_file:
                    write_record(self._path, self._record)
            except OSError as error:
                if not self._has_warned:
                    logger.warning("cannot write %s (%s); training goes on", self._path, error.strerror)
                self._has_warned = True

    def _record_abort_reason(self, reason: str, reports_for_its_node: bool) -> None:
        """Records why the watchdog is aborting the job. Other ranks use a file of their own, in case rank 0 is dead."""
        if self._writes_the_file:
            self.end(reason)
        elif reports_for_its_node:
            with contextlib.suppress(OSError):
                (self._path.parent / ABORT_REASON_FILE).write_text(_first_line(reason), errors="replace")


def _first_line(text: str) -> str:
    return without_credentials(text).partition("\n")[0].removesuffix(":")[:_MAX_REASON_CHARACTERS]


def _layout_of(run: Run) -> str:
    mesh, cfg = run.model.mesh, run.experiment.model_cfg
    settings = {key: getattr(mesh, key) for key in ("dp", "pp", "tp", "cp", "ep", "zero")}
    settings |= {"micro_batch_size": run.experiment.trainer_cfg.micro_batch_size, "recompute": cfg.recompute}
    if cfg.offload:
        settings["offload"] = ",".join(cfg.offload)
    ranks = counted(mesh.world_size, "rank")
    return f"{ranks}: " + " ".join(f"{key}={value}" for key, value in settings.items())
