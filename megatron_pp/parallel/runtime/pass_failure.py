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
"""How long a failed rank waits for its tensor-, context- and expert-parallel peers to fail at the same line."""


class PassFailure:
    """The error, if any, that this rank has met in the current pass. Each model has one, which is true after an error.

    After a failure the rank still takes part in pipeline and data-parallel communication, with zeros for its results.
    At the end of the pass all ranks raise together.
    """

    def __init__(self, mesh: Mesh, explained: Callable[[Exception], Exception]) -> None:
        """Takes a function, `explained`, that turns an error into the form in which all ranks should raise it."""
        self._mesh = mesh
        self._explained = explained
        self._error: Exception | None = None
        self.has_stopped = False
        """Whether this rank computes nothing more in this pass."""
        self._is_in_step = True

    def __bool__(self) -> bool:
        return self._error is not None

    def require_in_step(self) -> None:
        """Raises if an earlier pass ended on this rank without the collectives that other ranks expected."""
        if not self._is_in_step:
            raise TrainingError(
                "an earlier call broke off on this rank while others waited for it, so the ranks are out of step",
                advice="start the job again from its last checkpoint",
                on_every_rank=False,
                is_transient=True,
            )

    @contextlib.contextmanager
    def one_pass(self) -> Iterator[None]:
        """Wraps a pass. The body must end by calling `raise_on_all` if any rank has failed."""
        self._is_in_step = self._mesh.world_size == 1
        try:
            yield
            self._is_in_step = True
        finally:
            self._error = None
            self.has_stopped = False

    def note(self, error: Exception) -> None:
        """Records an error after which this rank can go on computing. A job of one process raises it at once."""
        if self._mesh.world_size == 1:
            raise error
        if self._error is None:
            self._error = self._explained(error)

    @contextlib.contextmanager
    def stopping_on_error(self, work: object) -> Iterator[None]:
        """Records an error in the body and sets `has_stopped`, or raises it if the ranks cannot stay in step.

        `work` identifies this piece of the pass, and must be the same on all ranks of a stage.
        """
        try:
            yield
        except Exception as error:
            if self._mesh.world_size == 1 or not self._layer_peers_failed_too(work, error):
                raise
            traceback.clear_frames(error.__traceback__)  # they hold activations, and memory may be what ran out
            self.note(error)
            self.has_stopped = True

    def raise_on_all(self, error: Exception | None = None) -> None:
        """Raises on all ranks if any has recorded an error. Otherwise it raises `error`, which all must pass alike."""
        self._is_in_step = True
        self._mesh.raise_on_all_ranks(self._error, as_it_is=True)
        if error is not None:
            raise error

    def _layer_peers_failed_too(self, work: object, error: Exception) -> bool:
        """Returns whether the ranks that share this rank's layers all failed at the same line of the same work.

        Tensor-, context- and expert-parallel ranks communicate inside every layer, so only then are they still in step.
        """
        size = math.lcm(self._mesh.sequence.size, self._mesh.ep)
        if size == 1:
            return True
        assert dist.group.WORLD is not None
        store = dist.group.WORLD.get_group_store()
        lines = [line for _, line in traceback.walk_tb(error.__traceback__)]
        key = f"megatron_pp/failed/{self._mesh.rank // size}/{derive_seed(repr(work), *lines)}"
        # The key may have counted earlier failures, so all peers have come when it reaches the next multiple of `size`.
        complete = math.ceil(store.add(key, 1) / size) * size
        deadline = time.monotonic() + MEETING_SECONDS
        while store.add(key, 0) < complete:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
        return True
