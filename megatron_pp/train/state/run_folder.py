"""A run's folder, which `trainer_cfg.output_dir` names. Rank 0 locks it, and writes its config and metrics."""

import contextlib
import json
import logging
import math
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

from megatron_pp.checkpoint.removal import tidy
from megatron_pp.checkpoint.step_folders import (
    ADAPTERS_FOLDER,
    BROADCASTS_FOLDER,
    CHECKPOINTS_FOLDER,
    DAMAGED_SUFFIX,
    DOWNLOADS_FOLDER,
)
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.errors import ConfigError
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.experiment.moved_run import (
    CONFIG_FILE,
    RESOLVED_CONFIG_FILE,
    has_config_of_the_user,
    is_run,
    write_config,
)
from megatron_pp.storage.files import EARLIER_SUFFIX, quarantine, write_atomically
from megatron_pp.storage.retry import retried
from megatron_pp.train.state.folder_lock import FolderLock

logger = logging.getLogger(__name__)

METRICS_FILE = "metrics.jsonl"

_FOLDERS_THAT_A_RUN_CLEARS = (CHECKPOINTS_FOLDER, ADAPTERS_FOLDER, BROADCASTS_FOLDER, DOWNLOADS_FOLDER)


def require_outside_other_runs(path: Path, key: str) -> None:
    """Raises ConfigError if `path` is inside a folder whose contents another run deletes or renames.

    `key` is the setting that names `path`. A run that is already there may continue.
    """
    path = path.expanduser()
    if is_run(path):
        return
    # Either the path or a run's `checkpoints` may be a link.
    for place in Path(os.path.abspath(path)), Path(os.path.realpath(path)):
        for folder in (place, *place.parents):
            if folder.name in _FOLDERS_THAT_A_RUN_CLEARS and is_run(folder.parent):
                raise ConfigError(
                    f"{key}={path} is in {folder}, where the run in {folder.parent} deletes what it no longer needs",
                    advice="choose a folder outside it",
                )


class RunFolder:
    """A run's folder, which is locked while this context is entered. Every rank has one."""

    def __init__(self, path: str, mesh: Mesh) -> None:
        self.path = Path(path).expanduser()
        self._mesh = mesh
        self.checkpoints = self.path / CHECKPOINTS_FOLDER
        self._metrics = self.path / METRICS_FILE
        self._unwritten: list[bytes] = []
        self._size_before_failure: int | None = None
        self._lock = FolderLock(self.path)
        self._keeps_config_file = False
        self.opened_at = time.time()

    def __enter__(self) -> Self:
        self.write_on_rank_0(self._open)
        return self

    def _open(self) -> None:
        require_outside_other_runs(self.path, "trainer_cfg.output_dir")
        retried(self._take_lock)
        # This is decided now, before any files are restored from a mirror.
        self._keeps_config_file = has_config_of_the_user(self.path)

    def __exit__(self, *_: object) -> None:
        try:
            if self._unwritten:
                retried(self._append_metrics)
        except OSError as error:
            logger.warning("%s lacks its last %d lines (%s)", self._metrics, len(self._unwritten), error.strerror)
        self._lock.release()

    def _take_lock(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock.acquire()

    def begin(self, exp: Experiment, resumed_step: int | None) -> None:
        """Prepares the folder for training after `resumed_step`, or for a new run if that is None. Every rank calls it.

        It writes the config, and clears away the checkpoints, adapters and metrics of later steps. It is called only
        once the run is sure to start, so that a job which is refused changes nothing here.
        """

        def begin_with_retries() -> None:
            retried(lambda: self._begin(exp, resumed_step))

        self.write_on_rank_0(begin_with_retries)

    def _begin(self, exp: Experiment, resumed_step: int | None) -> None:
        if self._unwritten:  # lines that a full disk held back must not arrive after those of a rollback
            self._append_metrics()
        is_new = resumed_step is None
        step = -1 if resumed_step is None else resumed_step
        tidy(self.checkpoints, step, keep_as=DAMAGED_SUFFIX)  # the search passed over any later one as damaged
        for name in (ADAPTERS_FOLDER, BROADCASTS_FOLDER):
            tidy(self.path / name, step, keep_as=EARLIER_SUFFIX if is_new else None)
        if is_new and self._metrics.exists() and self._metrics.stat().st_size:
            quarantine(self._metrics, EARLIER_SUFFIX)
        write_config(self.path, exp.to_yaml(), str(exp.trainer_cfg.output_dir), self._keeps_config_file)
        if self._keeps_config_file:
            logger.info(
                "%s is yours, and stays as it is; the resolved config is in %s",
                self.path / CONFIG_FILE,
                self.path / RESOLVED_CONFIG_FILE,
            )
        write_atomically(self._metrics, "".join(self._lines_up_to(step)))

    def _lines_up_to(self, step: int) -> Iterator[str]:
        """Yields the lines of metrics up to `step`, since later steps will run again.

        It drops a line that a kill tore.
        """
        text = self._metrics.read_text(errors="replace") if self._metrics.exists() else ""
        for line in text.splitlines():
            with contextlib.suppress(ValueError, KeyError, TypeError):
                if json.loads(line)["step"] <= step:
                    yield line + "\n"

    def log(self, line: dict[str, Any]) -> None:
        """Appends a line to metrics.jsonl. If that fails, the line is written along with the next one."""
        if self._mesh.rank == 0:
            self._lock.require_held()
            # JSON has no NaN, and strict readers refuse Python's spelling of it.
            finite = {key: value if math.isfinite(value) else None for key, value in line.items()}
            self._unwritten.append(json.dumps(finite).encode() + b"\n")
            try:
                self._append_metrics()
            except OSError as error:
                if len(self._unwritten) == 1:
                    logger.warning(
                        "cannot write %s (%s); training goes on, and tries again", self._metrics, error.strerror
                    )

    def _append_metrics(self) -> None:
        with self._metrics.open("ab") as file:
            if self._size_before_failure is None:
                self._size_before_failure = file.tell()
            elif file.tell() > self._size_before_failure:  # the failed write left a partial line
                file.truncate(self._size_before_failure)
            file.write(b"".join(self._unwritten))
        self._size_before_failure = None
        self._unwritten = []

    def write_on_rank_0(self, action: Callable[[], object]) -> None:
        """Runs `action`, which changes this folder, on rank 0 while the other ranks wait. Every rank calls it.

        If it fails, all ranks raise. An OSError becomes a ConfigError that names the folder.
        """

        def write() -> None:
            try:
                action()
            except OSError as error:
                raise ConfigError(
                    f"cannot write to trainer_cfg.output_dir={self.path}: {error.strerror or error}",
                    advice="free space or choose another folder",
                ) from error

        self._mesh.run_on_rank_0(write)
