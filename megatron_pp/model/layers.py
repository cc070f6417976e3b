"""Layers that hold parameters. They allocate without initialising; see initialize.py."""

import torch
from torch import Tensor, nn

from megatron_pp.kernels import matmul
from megatron_pp.kernels.cross_entropy import with_spare_rows
from megatron_pp.kernels.dropout import dropout
from megatron_pp.kernels.grouped import GROUPED_MM, grouped_linear
from megatron_pp.kernels.linear import Taps, embedding, linear
from megatron_pp.kernels.norm import rms_norm


class Linear(nn.Module):
    def __init__(self, in_features: int, out_features: int, bias: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(out_features, in_features))
        self.bias = nn.Parameter(torch.empty(out_features)) if bias else None
        self.taps: Taps | None = None  # set before a forward by whoever collects the weight gradient
        self.products = matmul.PRODUCTS
        self.converted: tuple[Tensor, ...] = ()  # set during a pass, if the products convert the weight
        self.spare_rows = 0  # of zeros after the weight in memory, which align a head's products
        self.lora: nn.Module | None = None

    def forward(self, x: Tensor, seeds: Tensor | None = None) -> Tensor:
        """`seeds` are for an adapter's dropout."""
        y = self.product(x)
        if self.bias is not None:
            y = y + self.bias
        return y if self.lora is None else self.lora(x, y, seeds)

    def product(self, x: Tensor) -> Tensor:
        whole, weight = self.gathered(x), with_spare_rows(self.weight, self.spare_rows)
        y = linear(whole.flatten(0, -2), weight, self.taps, x.flatten(0, -2), self.products, self.converted)
        if self.spare_rows:
            y = y[:, : len(self.weight)].contiguous()
        return y.unflatten(0, whole.shape[:-1])

    def gathered(self, x: Tensor) -> Tensor:
        """The rows that the weight multiplies. Tensor parallelism overrides this, `product` and `tap_rows`."""
        return x

    def tap_rows(self, tokens: int) -> tuple[int, int]:
        """Of the input's tap and the output's, in a block that is given `tokens`."""
        return tokens, tokens


class GroupedLinear(nn.Module):
    """One linear for each expert, over rows sorted by expert."""

    def __init__(self, experts: int, in_features: int, out_features: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(experts, out_features, in_features))
        self.products = GROUPED_MM
        self.converted: tuple[Tensor, ...] = ()
        self.lora: nn.Module | None = None

    def forward(self, rows: Tensor, ends: Tensor, seeds: Tensor | None = None) -> Tensor:
        y = grouped_linear(rows, self.weight, ends, self.products, self.converted)
        return y if self.lora is None else self.lora(rows, y, seeds, ends)


class Embedding(nn.Module):
    def __init__(self, vocab_size: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(vocab_size, width))

    def forward(self, ids: Tensor) -> Tensor:
        return embedding(ids, self.weight)


class Dropout(nn.Module):
    def __init__(self, probability: float) -> None:
        super().__init__()
        self.probability = probability
        self.seq_part = self.width_part = 0  # which run of the sequence and of the features this rank has

    def forward(self, x: Tensor, seeds: Tensor | None) -> Tensor:
        if not self.probability:
            return x
        return dropout(x, self.probability, seeds, self.seq_part, self.width_part)


class RMSNorm(nn.Module):
    """Statistics in fp32; the result in the weight's dtype."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))
        self.eps = eps
        self.kernel = rms_norm

    def forward(self, x: Tensor) -> Tensor:
        return self.kernel(x, self.weight, self.eps)
