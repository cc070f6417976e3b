"""Logs metrics to TensorBoard and Weights & Biases (wandb). Only rank 0 has these callbacks."""

import contextlib
import importlib.util
import logging
import os
import secrets
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal, Self

from megatron_pp.config.monitor import MonitorConfig
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.errors import ConfigError
from megatron_pp.storage.files import write_atomically
from megatron_pp.train.callbacks.base import Callback, Run
from megatron_pp.utils.urls import argument_without_credentials, without_credentials

logger = logging.getLogger(__name__)

_SECONDS_TO_FINISH = 60


def metric_loggers(cfg: MonitorConfig, mesh: Mesh) -> list[Callback]:
    """Returns the loggers that `cfg` turns on, which is none on ranks other than 0. Every rank calls it."""

    def build() -> list[Callback]:
        writers: list[Callback] = []
        if cfg.tensorboard:
            writers.append(TensorBoard())
        if cfg.wandb_project:
            writers.append(WeightsAndBiases(cfg.wandb_project))
        return writers

    return mesh.run_on_rank_0(build) or []


class TensorBoard(Callback):
    """Writes the metrics to the run's tensorboard/ folder.

    After a storage fault, training continues and the writer is opened again: 1 logged line later, then 10, then 100.
    """

    _writer: Any = None
    _faults = 0
    _lines_to_wait = 0

    def __enter__(self) -> Self:
        return self

    def on_start(self, run: Run) -> None:
        # The purge hides what an earlier job logged after the checkpoint that this one resumes from.
        self._open(run, purge_step=run.step + 1)

    def on_rollback(self, run: Run) -> None:
        self.__exit__()
        self.on_start(run)

    def _open(self, run: Run, purge_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter  # the import is slow, and most commands never need it

        with self._pausing_at_a_fault():
            self._writer = SummaryWriter(str(run.output_dir / "tensorboard"), purge_step=purge_step, flush_secs=10)

    def on_log(self, run: Run, metrics: dict[str, Any]) -> None:
        self._lines_to_wait -= 1
        if self._writer is None and self._lines_to_wait <= 0:
            self._open(run, purge_step=run.step)
        with self._pausing_at_a_fault():
            for key, value in metrics.items():
                if self._writer and key != "step":
                    self._writer.add_scalar(key, float(value), run.step)

    def on_checkpoint(self, run: Run, folder: Path) -> None:
        with self._pausing_at_a_fault():
            if writer := self._writer:  # these steps never run again, so a kill must not lose them
                writer.flush()

    def __exit__(self, *_: object) -> None:
        with self._pausing_at_a_fault():
            if self._writer:
                self._writer.close()

    @contextlib.contextmanager
    def _pausing_at_a_fault(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._writer = None
            self._lines_to_wait = 10**self._faults
            self._faults += 1
            logger.warning("cannot write TensorBoard's curves (%s); training goes on, and tries again later", error)


class WeightsAndBiases(Callback):
    """Logs the metrics to Weights & Biases.

    Only a wrong setting at a run's first step ends the job. If the service is down at the start, the job logs offline.
    """

    _run: Any = None

    def __init__(self, project: str) -> None:
        if importlib.util.find_spec("wandb") is None:
            raise ConfigError(
                f"monitor_cfg.wandb_project={project} needs the wandb package", advice="run `pip install wandb`"
            )
        self._project = project

    def __enter__(self) -> Self:
        return self

    def on_start(self, run: Run) -> None:
        import wandb

        try:
            self._open(run)
        except Exception as error:  # wandb and its service process raise errors of many kinds
            is_misconfigured = isinstance(
                error, wandb.errors.UsageError | wandb.errors.AuthenticationError | ValueError
            )
            if is_misconfigured and run.step == 0:
                raise ConfigError(
                    f"cannot start monitor_cfg.wandb_project={self._project}: {error}",
                    advice="run `wandb login`, or set WANDB_MODE=offline",
                ) from error
            logger.warning(
                "cannot reach Weights & Biases (%s); this job logs to %s, which `wandb sync --append` uploads",
                error,
                run.output_dir / "wandb",
            )
            with self._giving_up_at_a_fault():
                wandb.teardown()  # the failed start keeps the run's id in use
                self._open(run, mode="offline")

    def _open(self, run: Run, mode: Literal["offline"] | None = None) -> None:
        import wandb

        id_file = run.output_dir / "wandb_run_id"
        if run.step == 0 or not id_file.exists():
            write_atomically(id_file, secrets.token_hex(8))
        # Without a timeout, an outage of the service would hold up the end of the job.
        os.environ.setdefault("WANDB_FINISH_TIMEOUT", str(_SECONDS_TO_FINISH))
        with _hiding_credentials_in_argv():
            self._run = wandb.init(
                project=self._project,
                name=run.output_dir.absolute().name,
                id=id_file.read_text().strip(),
                resume="allow",
                dir=run.output_dir,
                config=without_credentials(asdict(run.experiment)),
                mode=mode,
            )
        # The x axis is the metric "step", since wandb drops a value whose built-in step is not new, as after a resume.
        self._run.define_metric("*", step_metric="step")

    def on_log(self, run: Run, metrics: dict[str, Any]) -> None:
        with self._giving_up_at_a_fault():
            if self._run:
                self._run.log(dict(metrics))

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        with self._giving_up_at_a_fault():
            if self._run:
                self._run.finish(exit_code=int(error is not None))

    @contextlib.contextmanager
    def _giving_up_at_a_fault(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._run = None
            logger.warning("cannot log to Weights & Biases (%s); this job's metrics are in metrics.jsonl", error)


@contextlib.contextmanager
def _hiding_credentials_in_argv() -> Iterator[None]:
    """Removes the credentials of URLs from `sys.argv` while the body runs, since wandb records the command line."""
    typed = sys.argv
    sys.argv = [argument_without_credentials(argument) for argument in typed]
    try:
        yield
    finally:
        sys.argv = typed
