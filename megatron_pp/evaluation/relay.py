"""Lets rank 0 alone run lm-eval, while the other ranks join each call that it makes of the model.

So a task's files are fetched and its prompts built once, and a fault in a task is met by one rank only.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from megatron_pp.evaluation.progress import Progress
from megatron_pp.evaluation.token_model import TokenModel

Requests = TypeVar("Requests")
Result = TypeVar("Result")


class Relay:
    """Broadcasts each model call from rank 0 to the other ranks, so that all of them make it together."""

    def __init__(self, model: TokenModel, progress: Progress) -> None:
        self._model = model
        self._mesh = model.mesh
        self._progress = progress
        self._failure_in_model: Exception | None = None

    def lead(self, work: Callable[[], Result]) -> Result | None:
        """Runs `work` on rank 0 and returns its result there, while the other ranks serve each call of `ask`.

        Every rank calls it. If `work` fails, all ranks raise.
        """
        result = None
        failure = None
        self._progress.wait_for("lm-eval")
        if self._mesh.rank == 0:
            try:
                result = work()
            except Exception as error:
                failure = error
            if self._failure_in_model:  # the others have it too, or are stuck in a pass and would not hear of it
                raise self._failure_in_model
            self._mesh.broadcast_object(None)
        else:
            call: Any
            while call := self._mesh.broadcast_object(None):
                self._answer(*call)
        self._mesh.raise_on_all_ranks(failure)
        return result

    def ask(self, method: Callable[[TokenModel, Requests], Result], requests: Requests) -> Result:
        """Makes all ranks call a method of the model, and returns its result. Only rank 0 calls this."""
        try:
            self._mesh.broadcast_object((method, requests))
            return self._answer(method, requests)
        except Exception as error:
            self._failure_in_model = error
            raise

    def _answer(self, method: Callable[[TokenModel, Requests], Result], requests: Requests) -> Result:
        answers = method(self._model, requests)
        self._progress.wait_for("lm-eval")  # which may take long to load or judge a task
        return answers
