"""The background thread on rank 0 that uploads to the mirror, retries through outages, and tracks its progress."""

import contextlib
import functools
import logging
import math
import threading
import time

from megatron_pp.checkpoint.remote.node_uploads import NodeUploads
from megatron_pp.errors import CheckpointError, MegatronPPError
from megatron_pp.storage.faults import is_transient
from megatron_pp.storage.retry import Retry
from megatron_pp.train.mirror.sync import MirrorSync

logger = logging.getLogger(__name__)

_FRUITLESS_TRIES = 3  # after so many failures with no file arriving, moving bytes no longer count as progress


class Uploader:
    """Runs a pass of `MirrorSync` on its own thread, once at the start and then whenever it is asked to.

    It retries through any outage. After a permanent error, it waits until it is asked again.
    """

    def __init__(self, sync: MirrorSync, uploads: NodeUploads) -> None:
        self.sync = sync
        self._uploads = uploads
        self.fault: MegatronPPError | None = None
        """The error of the last pass, or None if it worked."""
        self._changed = threading.Condition()
        self._closed = threading.Event()
        self._last_request = 1
        self._last_answered = 0
        self._failures = 0
        self._files_at_last_failure = 0
        self._progress = uploads.progress()
        self._progressed_at = time.monotonic()
        self._thread = threading.Thread(target=self._work, name="mirror", daemon=True)
        self._thread.start()

    def ask(self) -> None:
        """Requests another pass. Requests that come during a pass are all answered by the next one."""
        with self._changed:
            self._last_request += 1
            self._changed.notify_all()

    def ask_for_the_last_time(self) -> None:
        """Requests the job's last pass, and restarts the clock of `seconds_without_progress`."""
        self._failures = 0
        self._progressed_at = time.monotonic()
        self.ask()

    def wait(self, seconds: float) -> bool:
        """Waits up to `seconds` for the pass that was last requested, and returns whether it has ended."""
        with self._changed:
            return self._changed.wait_for(lambda: self._last_answered == self._last_request, seconds)

    def seconds_without_progress(self) -> float:
        """Returns how long it has been since a file arrived or, unless uploads keep failing, since a byte moved."""
        before, now = self._progress, self._uploads.progress()
        is_moving = now.bytes_moved > before.bytes_moved and self._failures < _FRUITLESS_TRIES
        if is_moving or now.files_arrived > before.files_arrived:
            self._progressed_at = time.monotonic()
        self._progress = now
        return time.monotonic() - self._progressed_at

    def close(self) -> None:
        with self._changed:
            self._closed.set()
            self._changed.notify_all()
        # This gives the thread time to remove the hard links that pin a checkpoint. If it hangs on a store, it is left.
        self._thread.join(1)

    def _work(self) -> None:
        retry = Retry(math.inf, cancelled=self._closed)
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed.is_set() or self._last_answered != self._last_request)
            if self._closed.is_set():
                return
            request = self._last_request
            with contextlib.suppress(Exception):  # whatever it is, `fault` has it, and training goes on
                retry(functools.partial(self._make_a_pass, request))
            with self._changed:
                self._last_answered = request
                self._changed.notify_all()

    def _make_a_pass(self, request: int) -> None:
        try:
            self.sync.make_a_pass(is_outdated=lambda: self._last_request != request)
        except Exception as error:
            self._note_failure(error)
            raise
        if self.fault:
            logger.info("%s works again", self.sync.store)
        self.fault = None
        self._failures = 0

    def _note_failure(self, error: Exception) -> None:
        fault = error if isinstance(error, MegatronPPError) else CheckpointError(f"the upload raised {error!r}")
        if self.fault is None and not self._closed.is_set():
            when = "until it works" if is_transient(error) else "at each checkpoint"
            logger.warning("%s; training goes on, and the mirror is tried again %s", fault.problem, when)
        files = self._uploads.progress().files_arrived
        self._failures = 1 if files > self._files_at_last_failure else self._failures + 1
        self.fault = fault
        self._files_at_last_failure = files
