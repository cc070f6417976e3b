"""MoE load balancing: sums the routers' statistics over the job at each step, and updates their selection biases."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.model.decoder import Decoder
from megatron_pp.model.moe.layer import MoE


class RouterStats(NamedTuple):
    """The routers' statistics over the global batch, which are the same on every rank.

    The losses are means over the layers, before their coefficients.
    """

    aux_loss: float
    """The auxiliary load-balancing loss, which is 1 when the load is even."""
    z_loss: float
    load: Tensor
    """The number of tokens, without padding, that each expert got. Its shape is [MoE layers, experts]."""


class RouterBalance:
    """Collects this rank's router statistics, and does auxiliary-loss-free balancing if `bias_update_rate` is set."""

    def __init__(self, stages: Sequence[Decoder], cfg: MegatronPPModelConfig, mesh: Mesh) -> None:
        assert cfg.moe is not None
        self._cfg = cfg.moe
        self._mesh = mesh
        first = cfg.moe.num_dense_layers
        self._num_layers = cfg.mtp_layers.stop - first
        blocks = [numbered for stage in stages for numbered in stage.blocks()]
        self._moes = {layer - first: part for layer, block in blocks for part in block.parts() if isinstance(part, MoE)}

    def finish_step(self, updated: bool) -> RouterStats:
        """Returns the step's statistics, and updates the biases if the weights were `updated`.

        All ranks must call it.
        """
        totals = torch.zeros(self._num_layers, 2 + self._cfg.num_experts, dtype=torch.float64, device=self._mesh.device)
        for row, moe in self._moes.items():
            if moe.tally is not None:
                totals[row] = moe.tally
        self.forget()
        losses, load = self._mesh.sum(totals).split([2, self._cfg.num_experts], dim=1)
        if updated and self._cfg.bias_update_rate:
            direction = (load.mean(1, keepdim=True) - load).sign().float()
            for row, moe in self._moes.items():
                moe.router.selection_bias.add_(direction[row], alpha=self._cfg.bias_update_rate)
        aux_loss, z_loss = losses.mean(0).tolist()
        return RouterStats(aux_loss, z_loss, load.long().cpu())

    def forget(self) -> None:
        """Discards the statistics that have been collected since the last step."""
        for moe in self._moes.values():
            moe.tally = None
