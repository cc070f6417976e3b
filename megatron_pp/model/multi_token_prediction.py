"""Multi-token prediction (DeepSeek-V3, arXiv 2412.19437).

Prediction layer k, from 1, takes the state of position t and the token at t + k, and predicts the token after that.
It shares the model's embedding and head.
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


class Ahead(NamedTuple):
    """What the prediction layers need of one micro-batch."""

    input_ids: Tensor
    """[layer, batch, seq], like the targets."""
    targets: Tensor
    scales: Tensor
    """[layer]: what each one's summed loss is multiplied by."""
    total: Tensor
    """The scaled losses are added to this."""
    target_rows: list[Tensor | None]
    """For each layer, what `rows_with_targets` makes of its targets."""


class PredictionLayer(Layer):
    """Its output is normalised, ready for the head and for the next such layer."""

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
        if torch.is_grad_enabled():  # no other pass runs it
            self.layer.warm_up(hidden, pack)

    def cost(self, setting: CostSetting, cost_of: PartCost) -> ModuleCost:
        joining = ModuleCost(
            multiplications=2 * self.width**2,
            kept_bytes=2 * self.width * setting.element_bytes,
            moves=8 * self.width,
            deferred_bytes=3 * self.width * setting.element_bytes,
        )
        return self.layer.cost(setting, cost_of) + joining
