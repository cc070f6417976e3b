"""Reports an evaluation's progress: always to the watchdog, and now and then to the terminal."""

import logging
import time

from megatron_pp.fault_tolerance.watchdog.watchdog import Watchdog

logger = logging.getLogger(__name__)

_QUIET_SECONDS = 30


class Progress:
    def __init__(self, watchdog: Watchdog) -> None:
        self._watchdog = watchdog
        self._reported_at = time.monotonic()
        self._lengths_met: set[int | None] = {None}

    def begin(self, work: str, share_done: float, seq_len: int | None = None) -> None:
        """Starts the clock of `step_timeout`. The first pass at a `seq_len` may compile, and gets longer."""
        self._watchdog.expect(work, is_slow=seq_len not in self._lengths_met)
        self._lengths_met.add(seq_len)
        if time.monotonic() - self._reported_at > _QUIET_SECONDS:
            self._reported_at = time.monotonic()
            logger.info("%s: %.0f%%", work, 100 * share_done)

    def wait_for(self, what: str) -> None:
        """Stops the clock of `step_timeout`, while this rank waits for `what`."""
        self._watchdog.relax(f"the wait for {what}")
