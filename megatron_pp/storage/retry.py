"""Tells storage faults that may pass from those that last, and tries again after the first kind."""

import errno
import threading
import time
from collections.abc import Callable
from typing import TypeVar

import tenacity

from megatron_pp.errors import MegatronPPError

Result = TypeVar("Result")

_LASTING = {
    errno.EACCES,
    errno.EEXIST,
    errno.EFBIG,
    errno.EINVAL,
    errno.EISDIR,
    errno.ELOOP,
    errno.ENAMETOOLONG,
    errno.ENOENT,
    errno.ENOTDIR,
    errno.ENOTEMPTY,
    errno.EPERM,
}


def is_transient(error: BaseException | None) -> bool:
    """True of EIO, ESTALE, a full disk and the like, and of our own errors that such a fault caused."""
    if isinstance(error, MegatronPPError):
        return error.is_transient or is_transient(error.__cause__)
    return isinstance(error, OSError) and error.errno is not None and error.errno not in _LASTING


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
        """`on_outage` is called with the first error of each outage. Setting `cancelled` ends all retries."""
        self.seconds, self._on_outage = seconds, on_outage
        self._cancelled = cancelled or threading.Event()
        self._lock = threading.Lock()
        self._failing_since: float | None = None

    def __call__(self, action: Callable[[], Result]) -> Result:
        """`action` must be safe to repeat from any point. The error of its last try is raised."""
        result = tenacity.Retrying(
            retry=tenacity.retry_if_exception(is_transient),
            after=self._note_failure,
            stop=lambda _: self._is_spent(),
            wait=tenacity.wait_exponential(0.05, max=min(5, self.seconds)) + tenacity.wait_random(0, 0.05),
            sleep=self._cancelled.wait,  # type: ignore[arg-type]
            reraise=True,
        )(action)
        self.note_progress()
        return result

    def note_progress(self) -> None:
        self._failing_since = None

    def _note_failure(self, state: tenacity.RetryCallState) -> None:
        with self._lock:
            is_new = self._failing_since is None
            self._failing_since = self._failing_since or time.monotonic()
        if is_new and self.seconds and state.outcome and (error := state.outcome.exception()):
            self._on_outage(error)

    def _is_spent(self) -> bool:
        now = time.monotonic()
        return self._cancelled.is_set() or now - (self._failing_since or now) >= self.seconds


def retried(action: Callable[[], Result], seconds: float = 2.0) -> Result:
    """Runs `action` under a `Retry` of its own."""
    return Retry(seconds)(action)
