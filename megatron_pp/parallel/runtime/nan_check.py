"""`check_nan`: finds the first place in the model whose output is not finite."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_pp.distributed.mesh import Mesh
from megatron_pp.errors import NotFiniteError
from megatron_pp.model.decoder import Decoder


class NanCheck:
    """Flags stay on the device until the pass ends, so no micro-batch waits and all ranks stop together."""

    def __init__(self, stages: Sequence[Decoder], num_layers: int, mesh: Mesh) -> None:
        self._mesh = mesh
        self._places = ["the embedding", *(f"layer {layer}" for layer in range(num_layers)), "the head"]
        self._failed = torch.zeros(len(self._places), dtype=torch.int32, device=mesh.device)
        for stage in stages:
            if stage.is_first:
                stage.embedding.register_forward_hook(functools.partial(self._record, 0))
            for layer, block in stage.blocks():
                block.register_forward_hook(functools.partial(self._record, 1 + layer))
            if stage.is_last:
                stage.register_forward_hook(functools.partial(self._record, -1))

    def _record(self, place: int, _module: Any, _args: Any, output: Tensor) -> None:
        self._failed[place] |= ~torch.stack(output.detach().aminmax()).isfinite().all()

    def forget(self) -> None:
        self._failed.zero_()

    def take_failure(self) -> NotFiniteError | None:
        """The same on every rank."""
        failed = self._mesh.max(self._failed).tolist()
        if not any(failed):
            return None
        return NotFiniteError(
            f"the output of {self._places[failed.index(1)]} is not finite",
            advice="lower optim_cfg.lr, or set model_cfg.check_nan=false to skip such steps",
        )
