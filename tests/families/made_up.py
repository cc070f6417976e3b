"""A family from outside the package, in one file: Llama's attention, and an ungated MLP with a learned slope."""

from typing import ClassVar

import torch
from torch import nn

import megatron_pp as mpp


class LeakyMLP(mpp.DescribedModule):
    SUPPORTS = ("tp", "cp", "cache")

    def __init__(self, width, ffn):
        super().__init__()
        self.up = mpp.Linear(width, ffn, bias=True, split="columns")
        self.slopes = nn.Parameter(torch.empty(ffn))
        self.declare("slopes", start=0.25, split_dim=0)
        self.down = mpp.Linear(ffn, width, split="rows", start="residual")

    def forward(self, x):
        y = self.up(x)
        return self.down(y.where(y > 0, y * self.slopes))


class Otter(mpp.Family, name="otter"):
    settings: ClassVar = {"qk_norm": False, "qkv_bias": False, "sliding_window": None}
    config_names: ClassVar = {**mpp.Family.config_names, "ffn_hidden_size": "river_width"}
    layer_names: ClassVar = {
        **mpp.Family.layer_names,
        "mlp": ("river",),
        "mlp.up": ("river.source",),
        "mlp.down": ("river.mouth",),
    }

    def mlp(self, cfg, layer):
        return LeakyMLP(cfg.hidden_size, cfg.ffn_hidden_size)
