"""A job is one launch of a run.

This module opens a job's resources, and retries work that all its ranks do together.
"""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from megatron_pp.distributed.mesh import Mesh
from megatron_pp.distributed.process_group import tune_process
from megatron_pp.errors import MegatronPPError
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.fault_tolerance.signals import StopRequests
from megatron_pp.fault_tolerance.watchdog.watchdog import Watchdog, collective_timeout
from megatron_pp.storage.retry import Retry
from megatron_pp.train.state.branching import require_apart_from_parent
from megatron_pp.train.state.run_folder import RunFolder

logger = logging.getLogger(__name__)

Result = TypeVar("Result")


class Job(NamedTuple):
    """What a job owns: its process groups, its locked run folder, its requests to stop, and its watchdog."""

    mesh: Mesh
    folder: RunFolder
    stop: StopRequests
    watchdog: Watchdog


@contextlib.contextmanager
def open_job(exp: Experiment) -> Iterator[Job]:
    """Connects the ranks, starts the watchdog, and locks the run's folder.

    If the ranks have agreed to stop early, leaving the context raises, as `lm_trainer.train` describes.
    """
    cfg = exp.trainer_cfg
    assert cfg.output_dir is not None
    require_apart_from_parent(exp)
    with StopRequests(cfg.exit_after_minutes) as stop:
        mesh = Mesh(exp.model_cfg.parallel, timeout=collective_timeout(cfg))
        tune_process(mesh.device, cfg.cpu_threads)
        with Watchdog(cfg, mesh) as watchdog, RunFolder(cfg.output_dir, mesh) as folder:
            yield Job(mesh, folder, stop, watchdog)


def retry_on_all_ranks(
    action: Callable[[], Result], job: Job, task: str, minutes: float, kind: type[MegatronPPError] = MegatronPPError
) -> Result:
    """Runs `action`, and retries it for up to `minutes` while it raises a transient error of type `kind`.

    Every rank calls it, and `action` must fail on all ranks or on none. `task` names the action in messages.
    """
    deadline = time.monotonic() + 60 * minutes
    given_up = threading.Event()

    def attempt() -> Result:
        job.watchdog.expect(task, is_slow=True)
        try:
            return action()
        except MegatronPPError as error:
            # The ranks' clocks differ, so they agree on which try is the last.
            may_repeat = isinstance(error, kind) and error.on_every_rank
            if not may_repeat or any(job.mesh.all_reduce_max(time.monotonic() >= deadline)):
                given_up.set()
            raise
        except OSError:
            given_up.set()  # the other ranks do not know of this error, so they would not join a retry
            raise

    def warn(error: BaseException) -> None:
        if job.mesh.rank == 0 and isinstance(error, MegatronPPError) and not given_up.is_set():
            logger.warning("%s; %s is tried again for up to %g minutes", error.problem, task, minutes)

    return Retry(math.inf, warn, cancelled=given_up)(attempt)
