"""The one policy for retrying after a transient fault, with exponential backoff."""

import math
import threading
import time
from collections.abc import Callable
from typing import TypeVar

import tenacity

from megatron_pp.storage.faults import is_transient

Result = TypeVar("Result")


class Retry:
    """Repeats an action that fails with a transient error, until the outage has lasted for `seconds`.

    An outage begins with a failure, and ends with any success or a call of `note_progress`. Threads that share one
    `Retry` share its outage, and so does a later call: once the time is spent, each call gets one more try.
    """

    def __init__(
        self,
        seconds: float,
        on_outage: Callable[[BaseException], object] = lambda _: None,
        cancelled: threading.Event | None = None,
    ) -> None:
        """Calls `on_outage` with the first error of each outage. Setting `cancelled` ends all retries."""
        self.seconds = seconds
        self._on_outage = on_outage
        self._cancelled = cancelled or threading.Event()
        self._lock = threading.Lock()
        self._failing_since: float | None = None
        self._last_progress = -math.inf
        self._has_reported = False

    def __call__(self, action: Callable[[], Result]) -> Result:
        """Returns the result of `action`, or raises its last error. `action` must be safe to repeat from any point."""
        result = tenacity.Retrying(
            retry=tenacity.retry_if_exception(is_transient),
            after=self._note_failure,
            stop=lambda _: self.is_spent(),
            wait=tenacity.wait_exponential(0.05, max=min(5, self.seconds)) + tenacity.wait_random(0, 0.05),
            sleep=self._cancelled.wait,  # type: ignore[arg-type]
            reraise=True,
        )(action)
        self.note_progress()
        return result

    def note_progress(self) -> None:
        with self._lock:
            self._last_progress = time.monotonic()
            self._failing_since = None
            self._has_reported = False

    def note_silence(self, seconds: float) -> None:
        """Dates the outage back by `seconds`. Call it before failing on a stall, since the outage began with that."""
        with self._lock:
            self._failing_since = self._start_of_outage(seconds)

    def is_spent(self, silent_seconds: float = 0.0) -> bool:
        """Returns whether an attempt that failed now, after stalling for `silent_seconds`, would be the last."""
        start = self._start_of_outage(silent_seconds)
        return self._cancelled.is_set() or time.monotonic() - start >= self.seconds

    def _start_of_outage(self, silent_seconds: float) -> float:
        silent_since = max(time.monotonic() - silent_seconds, self._last_progress)
        return min(silent_since, self._failing_since or math.inf)

    def _note_failure(self, state: tenacity.RetryCallState) -> None:
        with self._lock:
            self._failing_since = self._start_of_outage(0.0)
            # This runs under the lock, so that no other thread gives up before the outage has been reported.
            if not self._has_reported and self.seconds and state.outcome and (error := state.outcome.exception()):
                self._on_outage(error)
            self._has_reported = True


def retried(action: Callable[[], Result], seconds: float = 2.0) -> Result:
    """Runs `action` under a `Retry` of its own."""
    return Retry(seconds)(action)
