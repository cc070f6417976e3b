"""The NaN check (`check_nan`), which finds the first place in the model whose output is not finite."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_pp.distributed.mesh import Mesh
from megatron_pp.errors import NotFiniteError
from megatron_pp.model.decoder import Decoder


class NanCheck:
    """Forward hooks that flag the embedding, each layer and the head if its output is not finite.

    The flags stay on the device until the pass ends, so no micro-batch waits for them and all ranks stop together.
    """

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
        """Returns the error for the first flagged place on any rank, or None.

        All ranks must call it, and get the same.
        """
        failed = self._mesh.max(self._failed).tolist()
        if not any(failed):
            return None
        return NotFiniteError(
            f"the output of {self._places[failed.index(1)]} is not finite",
            advice="lower optim_cfg.lr, or set model_cfg.check_nan=false to skip such steps",
        )
