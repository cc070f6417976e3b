"""Finds the optimizer state in a Megatron checkpoint, and whether it is Adam's and stored by parameter."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from megatron_pp.checkpoint.megatron.folder import MegatronFolder
from megatron_pp.checkpoint.megatron.inert_pickle import whole_number
from megatron_pp.config.schema.keys import one_of

MOMENTS = ("exp_avg", "exp_avg_sq")

_MASTERS = ("param", "fp32_param")  # the master weights' names in the distributed optimizer, and in the others
# Experts and dense layers may each have an optimizer, in a chain.
_OF_OPTIMIZER = re.compile(r"(?:chained_\d+\.)*optimizer\.(?:state\.(?P<kind>\w+)\.(?P<weight>.+)|.*)")


class OptimizerState:
    """The optimizer's tensors in a Megatron checkpoint. A kind of state is a name such as `exp_avg`."""

    def __init__(self, folder: MegatronFolder) -> None:
        self._folder = folder
        found = [match for key in folder.keys if (match := _OF_OPTIMIZER.fullmatch(key))]
        self.keys = {match[0] for match in found}
        self._by_kind: dict[str, dict[str, str]] = defaultdict(dict)
        for match in found:
            # The distributed optimizer may also hold a step for each weight.
            if match["kind"] not in (None, "step") and match[0] in folder.shapes:
                self._by_kind[match["kind"]][match["weight"]] = match[0]

    def key_of(self, kind: str, weight: str) -> str | None:
        """Returns the key of one kind of state for a weight, if that is stored in the weight's shape."""
        key = self._by_kind.get(kind, {}).get(weight)
        shapes = self._folder.shapes
        return key if key and shapes[key] == shapes[weight] else None

    def master_of(self, weight: str) -> str | None:
        return next(filter(None, (self.key_of(kind, weight) for kind in _MASTERS)), None)

    def obstacle(self, weights: Iterable[str]) -> str | None:
        """Returns why the Adam moments of these weights cannot be imported, or None if they can."""
        if not self.keys:
            return "it holds no optimizer state"
        if others := sorted(self._by_kind.keys() - {*MOMENTS, *_MASTERS}):
            return f"its optimizer is not Adam alone, as it keeps {one_of(others, 'and')}"
        if not self._by_kind:
            return (
                "its optimizer state is stored by rank and bucket, not by parameter. To bring it along, resume in "
                "Megatron-LM with --dist-ckpt-optim-fully-reshardable, save once, and import that"
            )
        lacking = (f"{kind} for {weight}" for weight in weights for kind in MOMENTS if not self.key_of(kind, weight))
        return next((f"it has no {what}, as if that was frozen" for what in lacking), None)

    def steps(self) -> set[int]:
        """Returns the step of each Adam optimizer. After skipped iterations it is lower than the run's iteration."""
        return set(_steps_in(self._folder.common.get("optimizer")))


def _steps_in(state: Any) -> Iterator[int]:
    """Yields every step count in `state`, at any depth, since each of Megatron's optimizers nests it differently."""
    if not isinstance(state, dict | list):
        return
    for key, value in state.items() if isinstance(state, dict) else enumerate(state):
        if key not in ("step", "common_step"):
            yield from _steps_in(value)
        elif step := whole_number(value):
            yield step
