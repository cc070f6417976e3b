"""Multi-token prediction (MTP; DeepSeek-V3, arXiv 2412.19437).

MTP layer k, counted from 1, takes the hidden state of position t and the token at t + k, and predicts the token after
that. It shares the model's embedding and head.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.model.block import Compile, DecoderStyle, Layer, PartCost
from megatron_pp.model.modules.described import CostSetting, ModuleCost
from megatron_pp.model.modules.layers import Linear
from megatron_pp.model.modules.pack import Pack


class MTPInputs(NamedTuple):
    """The inputs and targets of the MTP layers for one micro-batch."""

    input_ids: Tensor
    """The shifted token ids, of [layer, batch, seq]. The targets have the same shape."""
    targets: Tensor
    scales: Tensor
    """The factor on each layer's summed loss, of [layer]."""
    total: Tensor
    """The accumulator to which the scaled losses are added."""
    target_rows: list[Tensor | None]
    """For each layer, the rows that have a target, as `rows_with_targets` returns them."""


class PredictionLayer(Layer):
    """One MTP layer. It projects a hidden state and a later token's embedding into one, and runs a block on that.

    Its output is normalised, ready for the head and for the next MTP layer.
    """

    def __init__(self, cfg: MegatronPPModelConfig, style: DecoderStyle, layer: Layer) -> None:
        super().__init__(cfg)
        self.embedding_norm, self.hidden_norm = style.norm(cfg), style.norm(cfg)
        self.projection = Linear(2 * cfg.hidden_size, cfg.hidden_size)
        self.layer = layer
        self.final_norm = style.norm(cfg)
        self.fp32_residual = cfg.fp32_residual_connection
        self._join: Callable[..., Tensor] = PredictionLayer._join_inputs

    def forward(self, hidden: Tensor, pack: Pack, embedded: Tensor) -> Tensor:
        return self.final_norm(self.layer(self._join(self, hidden, embedded), pack))

    def _join_inputs(self, hidden: Tensor, embedded: Tensor) -> Tensor:
        joined = self.projection(torch.cat([self.embedding_norm(embedded), self.hidden_norm(hidden)], dim=-1))
        return joined.float() if self.fp32_residual else joined

    def parts(self) -> list[nn.Module]:
        return self.layer.parts()

    def compile_with(self, compile: Compile) -> None:
        self._join = compile(PredictionLayer._join_inputs)
        self.layer.compile_with(compile)

    def warm_up(self, hidden: Tensor, pack: Pack) -> None:
        if torch.is_grad_enabled():  # only training runs the MTP layers
            self.layer.warm_up(hidden, pack)

    def cost(self, setting: CostSetting, cost_of: PartCost) -> ModuleCost:
        joining = ModuleCost(
            multiplications=2 * self.width**2,
            kept_bytes=2 * self.width * setting.element_bytes,
            moves=8 * self.width,
            deferred_bytes=3 * self.width * setting.element_bytes,
        )
        return self.layer.cost(setting, cost_of) + joining
