"""The thread of rank 0 that brings the mirror up to date, and what it knows of its progress."""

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
    """Makes a pass on its own thread whenever it is asked to.

    It tries again through any outage. After a permanent error, it waits until it is asked again.
    """

    def __init__(self, sync: MirrorSync, uploads: NodeUploads) -> None:
        self.sync, self._uploads = sync, uploads
        self.fault: MegatronPPError | None = None
        """The error of the last pass."""
        self._changed, self._closed = threading.Condition(), threading.Event()
        self._asked, self._answered = 1, 0
        self._failures, self._files_at_last_failure = 0, 0
        self._progress, self._progressed_at = uploads.progress(), time.monotonic()
        self._thread = threading.Thread(target=self._work, name="mirror", daemon=True)
        self._thread.start()

    def ask(self) -> None:
        with self._changed:
            self._asked += 1
            self._changed.notify_all()

    def ask_for_the_last_time(self) -> None:
        self._failures, self._progressed_at = 0, time.monotonic()
        self.ask()

    def wait(self, seconds: float) -> bool:
        """Returns whether the pass that was last asked for has ended."""
        with self._changed:
            return self._changed.wait_for(lambda: self._answered == self._asked, seconds)

    def seconds_without_progress(self) -> float:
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
        self._thread.join(1)  # for it to drop its links. A call to a frozen store is left behind

    def _work(self) -> None:
        retry = Retry(math.inf, cancelled=self._closed)
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed.is_set() or self._answered != self._asked)
            if self._closed.is_set():
                return
            asked = self._asked
            with contextlib.suppress(Exception):  # whatever it is, `fault` has it, and training goes on
                retry(functools.partial(self._make_a_pass, asked))
            with self._changed:
                self._answered = asked
                self._changed.notify_all()

    def _make_a_pass(self, asked: int) -> None:
        try:
            self.sync.make_a_pass(is_outdated=lambda: self._asked != asked)
        except Exception as error:
            self._note_failure(error)
            raise
        if self.fault:
            logger.info("%s works again", self.sync.store)
        self.fault, self._failures = None, 0

    def _note_failure(self, error: Exception) -> None:
        fault = error if isinstance(error, MegatronPPError) else CheckpointError(f"the upload raised {error!r}")
        if self.fault is None and not self._closed.is_set():
            when = "until it works" if is_transient(error) else "at each checkpoint"
            logger.warning("%s; training goes on, and the mirror is tried again %s", fault.problem, when)
        files = self._uploads.progress().files_arrived
        self._failures = 1 if files > self._files_at_last_failure else self._failures + 1
        self.fault, self._files_at_last_failure = fault, files
