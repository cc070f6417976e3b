"""Trains tiny.py with a custom block in every other layer: a gated short convolution, then a squared-ReLU MLP.

python recipes/custom_block.py model_cfg.block.kernel_size=8
torchrun --nproc-per-node 2 recipes/custom_block.py model_cfg.parallel.tp=2
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

import megatron_pp as mpp


class ConvolutionBlock(mpp.DescribedModule):
    """A pre-norm residual block that mixes tokens with a causal depthwise convolution in place of attention."""

    # Tensor parallelism works: between a column-parallel and a row-parallel linear, each rank has some channels of
    # the whole sequence, and the convolution never mixes channels.
    SUPPORTS = ("tp",)

    def __init__(self, width: int, ffn: int, kernel_size: int, eps: float) -> None:
        super().__init__()
        self.mix_norm = mpp.RMSNorm(width, eps)
        self.mlp_norm = mpp.RMSNorm(width, eps)
        self.value_and_gate = mpp.Linear(width, (width, width), split="columns")
        self.filters = nn.Parameter(torch.randn(kernel_size, width) / kernel_size**0.5)
        self.declare("filters", split_dim=1, decays=False)
        self.mixed = mpp.Linear(width, width, split="rows", start="residual")
        self.up = mpp.Linear(width, ffn, split="columns")
        self.down = mpp.Linear(ffn, width, split="rows", start="residual")

    def forward(self, hidden: Tensor, pack: mpp.Pack) -> Tensor:
        value, gate = self.value_and_gate.parts(self.value_and_gate(self.mix_norm(hidden), pack.seeds(1)))
        hidden = hidden + self.mixed(self.convolve(value, pack) * nn.functional.silu(gate), pack.seeds(2))
        return hidden + self.down(self.up(self.mlp_norm(hidden), pack.seeds(3)).relu().square(), pack.seeds(4))

    def convolve(self, value: Tensor, pack: mpp.Pack) -> Tensor:
        """Convolves each channel of [batch, seq, channels] over the last few tokens of the same document."""
        length = value.shape[1]
        total = torch.zeros_like(value)
        for shift, weights in enumerate(self.filters):
            earlier = nn.functional.pad(value, (0, 0, shift, 0))[:, :length]
            earlier_document_ids = nn.functional.pad(pack.document_ids, (shift, 0), value=-1)[:, :length]
            total = total + earlier * weights * (earlier_document_ids == pack.document_ids)[..., None]
        return total


@dataclass
class Convolution(mpp.BlockPlugIn, tag="convolution"):
    """The plug-in for `model_cfg.block`, which decides which layers get a ConvolutionBlock."""

    kernel_size: int = 4
    """The number of tokens that a convolution sees."""
    every: int = 2
    """One layer in this many is a convolution block. The others keep attention."""

    def build(self, cfg: mpp.MegatronPPModelConfig, layer: int) -> nn.Module | None:
        if min(self.kernel_size, self.every) < 1:
            raise mpp.ConfigError(f"model_cfg.block is {self}; make kernel_size and every 1 or more")
        if layer % self.every:
            return None
        return ConvolutionBlock(cfg.hidden_size, cfg.ffn_hidden_size, self.kernel_size, cfg.norm_eps)


def experiment() -> mpp.Experiment:
    exp = mpp.load_recipe("tiny")
    exp.model_cfg.block = Convolution()
    return exp


if __name__ == "__main__":
    mpp.lm_trainer.main(experiment())
