"""The gated MLP, with a SwiGLU or a GeGLU activation."""

from torch import Tensor, nn

from megatron_pp.model.modules.described import EVERY_FEATURE, CostSetting, DescribedModule, ModuleCost
from megatron_pp.model.modules.layers import Linear
from megatron_pp.model.modules.pack import Pack


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return nn.functional.silu(gate) * up


def geglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return nn.functional.gelu(gate, approximate="tanh") * up


class SwiGLU(DescribedModule):
    """Computes `down(silu(gate(x)) * up(x))`, with the gate and up projections fused into one linear."""

    SUPPORTS = EVERY_FEATURE

    def __init__(self, hidden: int, ffn: int, ffn_name: str = "the width of a SwiGLU", *, gelu: bool = False) -> None:
        """Builds it. `ffn_name` is what an error calls `ffn`. `gelu` replaces SiLU with GELU's tanh approximation."""
        super().__init__()
        self.has_gelu = gelu
        self.gate_up = Linear(hidden, (ffn, ffn), split="columns")
        self.down = Linear(ffn, hidden, split="rows", start="residual")
        self.split_widths = {ffn_name: ffn}

    def forward(self, x: Tensor, pack: Pack) -> Tensor:
        activation = geglu if self.has_gelu else swiglu
        return self.down(activation(self.gate_up(x, pack.seeds(1))), pack.seeds(2))

    def cost(self, setting: CostSetting) -> ModuleCost:
        hidden, ffn = self.down.out_features, self.down.in_features
        return ModuleCost(
            multiplications=3 * hidden * ffn,
            kept_bytes=2 * ffn * setting.element_bytes,
            moves=3 * ffn,
            closing_multiplications=hidden * ffn,
        )
