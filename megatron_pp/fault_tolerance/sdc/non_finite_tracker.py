"""Finds the rank and pipeline stage at which a training step's values first became NaN or infinite."""

import functools
from typing import Any, Self

import torch
from torch import Tensor

from megatron_pp.distributed.mesh import Mesh
from megatron_pp.parallel.runtime.rank_model import RankModel


class NonFiniteTracker:
    """Sums each stage's output and input gradient, from hooks that it holds while it is entered.

    The hooks are outside the compiled graphs, change no value, and never wait for the GPU.
    """

    def __init__(self, model: RankModel, mesh: Mesh) -> None:
        self._model, self._mesh = model, mesh
        self._stages = len(model.layout.ranks)
        self._sums: list[tuple[int, Tensor]] = []
        """Each sum with its place. Places count up through the stages' forwards, and on through their backwards."""

    def __enter__(self) -> Self:
        self._hooks = []
        for number, stage in self._model.stages.items():
            self._hooks.append(stage.register_forward_hook(functools.partial(self._after_forward, number)))
            for _, first in self._model.decoders[number].blocks()[:1]:
                self._hooks.append(first.register_forward_pre_hook(functools.partial(self._before_layers, number)))
        return self

    def __exit__(self, *_: object) -> None:
        for hook in self._hooks:
            hook.remove()

    def reset(self) -> None:
        self._sums.clear()

    def origins(self) -> dict[int, str]:
        """Returns the ranks on which non-finite values arose since `reset`, and where. Every rank calls it."""
        own = min((place for place, total in self._sums if not total.isfinite()), default=None)
        places = self._mesh.gather((self._mesh.dp_rank, own))
        first: dict[int, int] = {}  # the earliest place in each pipeline, as the later ones only inherit the values
        for pipeline, place in places:
            if place is not None:
                first[pipeline] = min(place, first.get(pipeline, place))
        return {
            rank: self._describe(place)
            for rank, (pipeline, place) in enumerate(places)
            if place is not None and place == first[pipeline]
        }

    def _describe(self, place: int) -> str:
        if place < self._stages:
            return f"the forward of stage {place}"
        return f"the backward of stage {2 * self._stages - 1 - place}"

    def _after_forward(self, stage: int, _module: Any, _args: Any, output: Tensor) -> None:
        if torch.is_grad_enabled():  # an evaluation is not tracked
            self._record(stage, output)

    def _before_layers(self, stage: int, _module: Any, args: tuple[Tensor, ...]) -> None:
        if args[0].requires_grad:
            args[0].register_hook(functools.partial(self._record, 2 * self._stages - 1 - stage))

    def _record(self, place: int, values: Tensor) -> None:
        self._sums.append((place, values.detach().sum()))
