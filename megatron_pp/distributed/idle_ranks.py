"""Parks the ranks that an automatic layout does not use.

They leave the process group, and poll the job's store until the working ranks have ended. Two things go through the
store: a stop signal that an idle rank gets is passed to rank 0, and rank 0 tells the idle ranks how the run ended.
"""

import contextlib
import json
import threading
import time
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist

from megatron_pp.errors import TrainingError

_POLL_SECONDS = 0.1
_SECONDS_TO_READ_OUTCOME = 5


class IdleRanks:
    """The connection between the working ranks and the idle ones, through the store that rank 0 hosts.

    Every rank builds one, which shrinks the default process group to the first `working` ranks.
    """

    def __init__(self, working: int, timeout: timedelta) -> None:
        assert dist.group.WORLD is not None
        rank = dist.get_rank()
        backend = dist.get_backend()
        store = dist.group.WORLD.get_group_store()
        self.is_idle = rank >= working
        self._idle_count = dist.get_world_size() - working
        self._job_store = store  # the server ends with the last reference to this
        # This gets a connection of its own, since a call that waits blocks its whole connection.
        self._store = dist.PrefixStore("megatron_pp/idle", store.clone())  # type: ignore[attr-defined]
        dist.destroy_process_group()
        if not self.is_idle:
            own = dist.PrefixStore("megatron_pp/working", store)
            dist.init_process_group(backend, timeout=timeout, store=own, rank=rank, world_size=working)
        self._is_host = rank == 0
        self._ended = threading.Event()
        self._listener: threading.Thread | None = None
        self._failure = "rank 0 died, froze or was cut off; see the log of its node"
        """An idle rank reports this until rank 0 sends the outcome. It is then empty if all went well."""
        self._stop_reason = self._polls_unanswered = 0

    def listen(self, on_stop: Callable[[int], None]) -> None:
        """Makes rank 0 call `on_stop` when an idle rank is asked to stop, until `announce`. Working ranks call it."""

        def poll() -> None:
            while not self._ended.wait(_POLL_SECONDS):
                if self._store.check(["stop"]):
                    on_stop(int(self._store.get("stop")))

        if self._is_host:
            self._listener = threading.Thread(target=poll, name="idle ranks", daemon=True)
            self._listener.start()

    def announce(self, failure: str | None) -> None:
        """Tells the idle ranks how the run ended, and lets them read it. Working ranks call it at their end."""
        if not self._is_host:
            return
        self._ended.set()
        if self._listener:
            self._listener.join()
        self._store.set("outcome", json.dumps(failure or ""))
        deadline = time.monotonic() + _SECONDS_TO_READ_OUTCOME
        while self._store.add("told", 0) < self._idle_count and time.monotonic() < deadline:
            time.sleep(0.02)

    def wait(self, own_stop_reason: Callable[[], int], heartbeat_timeout: float) -> None:
        """Waits on an idle rank until the working ranks have ended.

        Raises TrainingError if they failed, or if rank 0 does not answer for `heartbeat_timeout` seconds.
        """
        threading.Thread(target=self._poll_until_the_end, name="idle rank", daemon=True).start()
        # This counts polls and not seconds, so that a suspension of the whole job does not look like a dead rank 0.
        while not self._ended.wait(_POLL_SECONDS) and self._polls_unanswered * _POLL_SECONDS < heartbeat_timeout:
            self._polls_unanswered += 1
            self._stop_reason = int(own_stop_reason())
        if self._failure:
            raise TrainingError(
                f"this rank was idle, and the working ranks failed: {self._failure}",
                is_transient=True,  # the working ranks decide whether a restart can help
            )

    def _poll_until_the_end(self) -> None:
        """Polls the store for the outcome. It runs in a thread, since a call to a frozen host may never return."""
        with contextlib.suppress(dist.DistError):
            while not self._store.check(["outcome"]):
                self._polls_unanswered = 0
                if self._stop_reason:
                    self._store.set("stop", str(self._stop_reason))
                time.sleep(_POLL_SECONDS)
            self._failure = json.loads(self._store.get("outcome"))
            self._store.add("told", 1)
        self._ended.set()
