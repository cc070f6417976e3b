"""Notes what the checks need to know of the training passes: their shape, and where values stop being finite."""

import functools
from typing import Any, Self

import torch
from torch import Tensor

from megatron_pp.distributed.mesh import Mesh
from megatron_pp.model.pack import Pack
from megatron_pp.parallel.rank_model import RankModel


class PassWatch:
    """Its hooks are outside the compiled graphs, change no value, and never wait for the card."""

    def __init__(self, model: RankModel, mesh: Mesh) -> None:
        self._model, self._mesh = model, mesh
        self.pack: Pack | None = None
        """Of the last training pass in which this rank had a micro-batch."""
        self._stages = len(model.layout.ranks)
        self._sums: list[tuple[int, Tensor]] = []
        """Of what each stage handed on. Places count up through the stages' forwards, and on through the backwards."""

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

    def forget(self) -> None:
        self._sums.clear()

    def first_non_finite(self) -> dict[int, str]:
        """The ranks on which such values arose since `forget`, and where. Every rank calls it."""
        own = min((place for place, total in self._sums if not total.isfinite()), default=None)
        places = self._mesh.gather((self._mesh.dp_rank, own))
        first: dict[int, int] = {}  # in each pipeline, as its later places only inherit them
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

    def _after_forward(self, stage: int, _module: Any, args: tuple[Tensor, Pack], output: Tensor) -> None:
        if torch.is_grad_enabled():  # not an evaluation
            self.pack = args[1]
            self._note(stage, output)

    def _before_layers(self, stage: int, _module: Any, args: tuple[Tensor, ...]) -> None:
        if args[0].requires_grad:
            args[0].register_hook(functools.partial(self._note, 2 * self._stages - 1 - stage))

    def _note(self, place: int, values: Tensor) -> None:
        self._sums.append((place, values.detach().sum()))
