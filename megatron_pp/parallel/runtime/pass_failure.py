"""Carries a rank through the rest of a pass after an exception, so that no other rank is left waiting for it."""

import contextlib
import math
import time
import traceback
from collections.abc import Callable, Iterator

import torch.distributed as dist

from megatron_pp.distributed.mesh import Mesh
from megatron_pp.errors import TrainingError
from megatron_pp.utils.seeds import derive_seed

MEETING_SECONDS = 10.0


class PassFailure:
    """One for each model. After a failure the stages and data ranks keep their exchanges, with zeros for results."""

    def __init__(self, mesh: Mesh, explained: Callable[[Exception], Exception]) -> None:
        """`explained` gives the form of an error in which all ranks should hear of it."""
        self._mesh, self._explained = mesh, explained
        self._error: Exception | None = None
        self.has_stopped = False
        """Whether this rank computes nothing more in this pass."""
        self._is_in_step = True

    def __bool__(self) -> bool:
        return self._error is not None

    def require_in_step(self) -> None:
        if not self._is_in_step:
            raise TrainingError(
                "an earlier call broke off on this rank while others waited for it, so the ranks are out of step",
                advice="start the job again from its last checkpoint",
                on_every_rank=False,
                is_transient=True,
            )

    @contextlib.contextmanager
    def one_pass(self) -> Iterator[None]:
        """Its body ends with `raise_on_all` if any rank has failed."""
        self._is_in_step = self._mesh.world_size == 1
        try:
            yield
            self._is_in_step = True
        finally:
            self._error, self.has_stopped = None, False

    def note(self, error: Exception) -> None:
        """For a failure that this rank can compute past."""
        if self._mesh.world_size == 1:
            raise error
        if self._error is None:
            self._error = self._explained(error)

    @contextlib.contextmanager
    def stopping_at_one(self, work: object) -> Iterator[None]:
        """`work` tells this piece of the pass from the others, alike on all ranks of a stage."""
        try:
            yield
        except Exception as error:
            if self._mesh.world_size == 1 or not self._layer_peers_failed_too(work, error):
                raise
            traceback.clear_frames(error.__traceback__)  # they hold activations, and memory may be what ran out
            self.note(error)
            self.has_stopped = True

    def raise_on_all(self, error: Exception | None = None) -> None:
        """`error` is one that all ranks found alike."""
        self._is_in_step = True
        self._mesh.raise_on_all_ranks(self._error, as_it_is=True)
        if error is not None:
            raise error

    def _layer_peers_failed_too(self, work: object, error: Exception) -> bool:
        """Tensor, context and expert ranks meet inside every layer. They stay in step only if all leave at one line."""
        size = math.lcm(self._mesh.sequence.size, self._mesh.ep)
        if size == 1:
            return True
        assert dist.group.WORLD is not None
        store, lines = dist.group.WORLD.get_group_store(), [line for _, line in traceback.walk_tb(error.__traceback__)]
        key = f"megatron_pp/failed/{self._mesh.rank // size}/{derive_seed(repr(work), *lines)}"
        complete, deadline = -(-store.add(key, 1) // size) * size, time.monotonic() + MEETING_SECONDS
        while store.add(key, 0) < complete:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
        return True
