"""Repeats an action that all ranks take together, while its storage fails in a way that may pass."""

import logging
import math
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from megatron_pp.errors import MegatronPPError
from megatron_pp.storage.retry import Retry
from megatron_pp.train.state.job import Job

logger = logging.getLogger(__name__)

Result = TypeVar("Result")


def retried_together(
    action: Callable[[], Result], job: Job, task: str, minutes: float, kind: type[MegatronPPError] = MegatronPPError
) -> Result:
    """Every rank calls it, and `action` must fail on all ranks or on none.

    A transient error of this `kind` is raised only after `minutes`.
    """
    deadline, is_spent = time.monotonic() + 60 * minutes, threading.Event()

    def attempt() -> Result:
        job.watchdog.expect(task, is_slow=True)
        try:
            return action()
        except MegatronPPError as error:
            # The ranks' clocks differ, so they agree on which try is the last.
            may_repeat = isinstance(error, kind) and error.on_every_rank
            if not may_repeat or any(job.mesh.highest(time.monotonic() >= deadline)):
                is_spent.set()
            raise
        except OSError:
            is_spent.set()  # only this rank knows of it
            raise

    def warn(error: BaseException) -> None:
        if job.mesh.rank == 0 and isinstance(error, MegatronPPError) and not is_spent.is_set():
            logger.warning("%s; %s is tried again for up to %g minutes", error.problem, task, minutes)

    return Retry(math.inf, warn, cancelled=is_spent)(attempt)
