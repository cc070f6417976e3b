"""Ranks that a layout leaves out. They quit the process group, and wait on the job's store for the others to end."""

import contextlib
import json
import threading
import time
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist

from megatron_pp.errors import TrainingError

_POLL_SECONDS = 0.1
_TELLING_SECONDS = 5


class IdleRanks:
    """Every rank builds one, and the process group is then that of the first `working`. Rank 0 hosts the store."""

    def __init__(self, working: int, timeout: timedelta) -> None:
        assert dist.group.WORLD is not None
        rank, backend, store = dist.get_rank(), dist.get_backend(), dist.group.WORLD.get_group_store()
        self.is_idle, self._count = rank >= working, dist.get_world_size() - working
        self._hosting = store  # the server ends with the last reference to this
        # A connection of its own, since a call that waits blocks the one that it is made on.
        self._store = dist.PrefixStore("megatron_pp/idle", store.clone())  # type: ignore[attr-defined]
        dist.destroy_process_group()
        if not self.is_idle:
            own = dist.PrefixStore("megatron_pp/working", store)
            dist.init_process_group(backend, timeout=timeout, store=own, rank=rank, world_size=working)
        self._is_host, self._ended = rank == 0, threading.Event()
        self._listener: threading.Thread | None = None
        self._failure = "rank 0 died, froze or was cut off; see the log of its node"
        """What an idle rank reports, until rank 0 says otherwise. Empty if all went well."""
        self._stop_reason = self._polls_unanswered = 0

    def listen(self, on_stop: Callable[[int], None]) -> None:
        """On working ranks. From now until `announce`, rank 0 hears of the requests to stop that idle ranks get."""

        def poll() -> None:
            while not self._ended.wait(_POLL_SECONDS):
                if self._store.check(["stop"]):
                    on_stop(int(self._store.get("stop")))

        if self._is_host:
            self._listener = threading.Thread(target=poll, name="idle ranks", daemon=True)
            self._listener.start()

    def announce(self, failure: str | None) -> None:
        """On working ranks, at their end. Rank 0 stays a moment, for the idle ranks to hear it."""
        if not self._is_host:
            return
        self._ended.set()
        if self._listener:
            self._listener.join()
        self._store.set("outcome", json.dumps(failure or ""))
        deadline = time.monotonic() + _TELLING_SECONDS
        while self._store.add("told", 0) < self._count and time.monotonic() < deadline:
            time.sleep(0.02)

    def wait(self, own_stop_reason: Callable[[], int], silence: float) -> None:
        """On an idle rank, until the others end. Raises if they fail, or if rank 0 is silent for `silence` seconds."""
        threading.Thread(target=self._ask_until_the_end, name="idle rank", daemon=True).start()
        # Polls are counted, and not seconds, so that time for which the whole job was suspended is no silence.
        while not self._ended.wait(_POLL_SECONDS) and self._polls_unanswered * _POLL_SECONDS < silence:
            self._polls_unanswered += 1
            self._stop_reason = int(own_stop_reason())
        if self._failure:
            raise TrainingError(
                f"this rank was idle, and the working ranks failed: {self._failure}",
                is_transient=True,  # whether a restart can help is for those to say
            )

    def _ask_until_the_end(self) -> None:
        """In a thread, since a call to a frozen or vanished host may never return."""
        with contextlib.suppress(dist.DistError):
            while not self._store.check(["outcome"]):
                self._polls_unanswered = 0
                if self._stop_reason:
                    self._store.set("stop", str(self._stop_reason))
                time.sleep(_POLL_SECONDS)
            self._failure = json.loads(self._store.get("outcome"))
            self._store.add("told", 1)
        self._ended.set()
