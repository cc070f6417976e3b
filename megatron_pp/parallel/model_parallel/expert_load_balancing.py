"""Sums the routers' statistics over the job at each update, and moves their selection biases."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.model.decoder import Decoder
from megatron_pp.model.moe.layer import MoE


class RouterStats(NamedTuple):
    """Of the global batch, and the same on every rank. Losses are means over layers, before their coefficients."""

    aux_loss: float
    """1 when the load is even."""
    z_loss: float
    load: Tensor
    """[MoE layers, experts]: the real tokens that each expert got."""


class RouterBalance:
    def __init__(self, stages: Sequence[Decoder], cfg: MegatronPPModelConfig, mesh: Mesh) -> None:
        assert cfg.moe is not None
        self._cfg, self._mesh, first = cfg.moe, mesh, cfg.moe.num_dense_layers
        self._num_layers = cfg.mtp_layers.stop - first
        blocks = [numbered for stage in stages for numbered in stage.blocks()]
        self._moes = {layer - first: part for layer, block in blocks for part in block.parts() if isinstance(part, MoE)}

    def finish_step(self, updated: bool) -> RouterStats:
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
        for moe in self._moes.values():
            moe.tally = None
