"""The layers that hold parameters. They allocate without initialising; see initialize.py."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, Protocol

import torch
from torch import Tensor, nn

from megatron_pp.errors import ConfigError
from megatron_pp.kernels.dropout import dropout
from megatron_pp.kernels.linear import matmul
from megatron_pp.kernels.linear.deferred_gradients import WeightGradientHooks, embedding, linear
from megatron_pp.kernels.linear.gradient_accumulation import MainGrad
from megatron_pp.kernels.linear.matmul import Matmuls
from megatron_pp.kernels.loss.cross_entropy import with_spare_rows
from megatron_pp.kernels.moe.grouped_gemm import GROUPED_MM, GroupedMatmuls
from megatron_pp.kernels.moe.grouped_linear import ExpertLinear, GroupedAdapters, Matrices, grouped_linear
from megatron_pp.kernels.moe.routes import Groups
from megatron_pp.kernels.norm import rms_norm
from megatron_pp.model.modules.described import EVERY_FEATURE, DescribedModule, Draw, Role

# The places where a mixer needs what other tensor ranks have. On one device these do nothing.
#
# parallel/model_parallel/tensor_parallel.py replaces them.


class FeatureSum(nn.Module):
    """Turns a sum over this rank's features into one over all."""

    def forward(self, partial: Tensor) -> Tensor:
        return partial


class WholeSequence(nn.Module):
    """Turns this rank's run of the sequence into the tokens that a column-split linear puts out."""

    def forward(self, run: Tensor) -> Tensor:
        return run


class OwnGroups(nn.Module):
    """Turns this rank's share of the key and value features into the whole heads that its queries attend to."""

    def __init__(self, groups: int) -> None:
        super().__init__()
        self.groups = groups

    def forward(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return k, v


LinearSplit = Literal["columns", "rows"]


class Adapters(Protocol):
    """The LoRA adapters of one linear; see lora/modules.py."""

    def __call__(self, x: Tensor, y: Tensor, seeds: Tensor | None) -> Tensor: ...

    def of_experts(self, with_a: bool = True) -> GroupedAdapters: ...

    def dropped_inner(self, x: Tensor, seeds: Tensor | None, groups: Groups) -> Tensor | None: ...


class DirectGradient(DescribedModule):
    """A layer whose weight gradient bypasses autograd, and adds straight into fp32."""

    weight: nn.Parameter

    def __init__(self) -> None:
        super().__init__()
        self.main_grad: MainGrad | None = None
        """Where that gradient goes, while the weight is being trained."""


class Projection(DirectGradient):
    """What `Linear` and `GroupedLinear` have in common. The sizes are those before any split."""

    def __init__(self, in_features: int, out_features: int | Sequence[int], matmuls: Matmuls) -> None:
        super().__init__()
        self.widths = (out_features,) if isinstance(out_features, int) else tuple(out_features)
        """The output features of each projection that is fused in this one."""
        self.in_features, self.out_features = in_features, sum(self.widths)
        self.matmuls = matmuls
        self.converted: tuple[Tensor, ...] = ()
        """The weight as the products want it, such as in FP8. It is there only during a pass."""
        self.lora: Adapters | None = None

    @property
    def is_adapter(self) -> bool:
        return self.declarations["weight"].is_adapter

    @property
    def turns(self) -> tuple[tuple[int, ...], ...]:
        """For each of `widths`: the features that each projection in it has in one turn; see `interleave`."""
        return self.declarations["weight"].interleaved or tuple((width,) for width in self.widths)

    def interleave(self, *turn: int, part: int = 0) -> None:
        """Declares that `widths[part]` holds several projections, which take turns with these counts of features.

        Files, adapters and `tp` see one matrix there, as the family publishes it. Muon takes each projection alone.
        """
        turns = (*self.turns[:part], turn, *self.turns[part + 1 :])
        self.declarations["weight"] = replace(self.declarations["weight"], interleaved=turns)


class Linear(Projection):
    """Takes [batch, seq, in_features], once in each forward of its block.

    Under tensor parallelism, `split="columns"` takes this rank's run of the sequence and gives its share of the
    features for the whole sequence. `split="rows"` goes the other way.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int | Sequence[int],
        bias: bool = False,
        *,
        split: LinearSplit | None = None,
        start: Draw | float | None = "normal",
        role: Role = "matrix",
        takes_fp8: bool = True,
    ) -> None:
        super().__init__(in_features, out_features, matmul.MATMULS)
        if split not in (None, "columns", "rows"):
            raise ConfigError(f"Linear has split={split!r}", advice="use columns, rows or None")
        self.split, self.takes_fp8 = split, takes_fp8
        self.weight = nn.Parameter(torch.empty(self.out_features, in_features))
        self.bias = nn.Parameter(torch.empty(self.out_features)) if bias else None
        split_dim = None if split is None else 0 if split == "columns" else 1
        self.declare("weight", role=role, start=start, split_dim=split_dim, fused=self.widths)
        if bias:
            self.declare("bias", start=0.0, split_dim=0 if split == "columns" else None, fused=self.widths)
        self.defers_weight_gradient = True
        """Whether its weight gradient leaves the backward through taps; see kernels/linear/deferred_gradients.py."""
        self.gradient_hooks: WeightGradientHooks | None = None
        """Set before a forward by whoever collects the weight gradient."""
        self.spare_rows = 0
        """Rows of zeros that follow the weight in memory, and align a head's products."""

    def forward(self, x: Tensor, seeds: Tensor | None = None) -> Tensor:
        """`seeds` are for an adapter's dropout."""
        y = self.product(x)
        if self.lora is not None:
            y = self.lora(x, y, seeds)
        return y if self.bias is None else y + self.bias

    def parts(self, y: Tensor) -> tuple[Tensor, ...]:
        """Cuts an output into those of the fused projections."""
        return split_in_proportion(y, self.widths)

    def product(self, x: Tensor) -> Tensor:
        whole, weight = self.gathered(x), with_spare_rows(self.weight, self.spare_rows)
        y = linear(whole.flatten(0, -2), weight, self.gradient_hooks, x.flatten(0, -2), self.matmuls, self.converted)
        if self.spare_rows:
            y = y[:, : len(self.weight)].contiguous()
        return y.unflatten(0, whole.shape[:-1])

    def gathered(self, x: Tensor) -> Tensor:
        """Returns the tokens that the weight multiplies. Tensor parallelism overrides the methods from `product` on."""
        return x

    def summed(self, y: Tensor) -> Tensor:
        """Returns the output, from this rank's product of its share of the input features."""
        return y

    def hook_rows(self, tokens: int) -> tuple[int, int]:
        """Returns the row counts of the input tap and the output tap, in a block that is given `tokens`."""
        return tokens, tokens

    def queue_weight_gradient(self, grad: Tensor, x: Tensor, batch: int) -> None:
        """Takes what its taps got from the backward of `batch` sequences."""
        assert self.main_grad is not None
        self.main_grad.contribute(self.add_weight_gradient, grad, x)

    def add_weight_gradient(self, total: Tensor, grad: Tensor, x: Tensor) -> None:
        self.matmuls.add_weight_gradient(with_spare_rows(total, self.spare_rows), grad, x)


def split_in_proportion(y: Tensor, widths: Sequence[int]) -> tuple[Tensor, ...]:
    """Cuts the last dimension, of which a tensor rank has the same share of each width."""
    return y.split([width * y.shape[-1] // sum(widths) for width in widths], dim=-1)


class GroupedLinear(Projection):
    """One linear for each expert. Its owner adds the bias, since a row's share of that depends on its gate."""

    matmuls: GroupedMatmuls

    def __init__(
        self,
        experts: int,
        in_features: int,
        out_features: int | Sequence[int],
        bias: bool = False,
        *,
        start: Draw | float = "normal",
    ) -> None:
        super().__init__(in_features, out_features, GROUPED_MM)
        self.experts = experts
        self.weight = nn.Parameter(torch.empty(experts, self.out_features, in_features))
        self.declare("weight", role="expert_matrix", start=start, fused=self.widths)
        self.bias = nn.Parameter(torch.empty(experts, self.out_features)) if bias else None
        if bias:
            self.declare("bias", start=0.0, decays=False)

    def forward(self, x: Tensor, groups: Groups, seeds: Tensor | None = None) -> Tensor:
        inner = None if self.lora is None else self.lora.dropped_inner(x, seeds, groups)
        return grouped_linear(x, self.with_adapters(with_a=inner is None), groups, inner)

    @property
    def matrices(self) -> Matrices:
        return Matrices(self.weight, self.matmuls, self.converted, self.main_grad)

    def with_adapters(self, with_a: bool = True) -> ExpertLinear:
        return ExpertLinear(self.matrices, None if self.lora is None else self.lora.of_experts(with_a))


class Embedding(DirectGradient):
    def __init__(self, vocab_size: int, width: int) -> None:
        super().__init__()
        self.vocab_size = vocab_size
        self.weight = nn.Parameter(torch.empty(vocab_size, width))
        self.declare("weight", role="embedding", start="normal", split_dim=0)

    def forward(self, ids: Tensor) -> Tensor:
        return embedding(ids, self.weight, self.main_grad)


class ValueHead(DescribedModule):
    """One number for each token, in fp32. It starts at zero, so that an untrained critic adds no noise."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(1, width))
        self.declare("weight", start=0.0)

    def forward(self, x: Tensor) -> Tensor:
        return x.float() @ self.weight[0].float()  # [batch, seq]


class Dropout(nn.Module):
    """Its mask depends on where an element is in the whole batch, so it must know which part this rank has."""

    def __init__(self, probability: float, has_split_features: bool = False) -> None:
        """`has_split_features` is for a place between a column-split and a row-split linear."""
        super().__init__()
        self.probability, self.has_split_features = probability, has_split_features
        self.seq_part = self.width_part = 0

    def forward(self, x: Tensor, seeds: Tensor | None) -> Tensor:
        if not self.probability:
            return x
        return dropout(x, self.probability, seeds, self.seq_part, self.width_part)


class RMSNorm(DescribedModule):
    """Statistics in fp32; the result in the weight's dtype."""

    SUPPORTS = EVERY_FEATURE

    def __init__(self, width: int, eps: float, *, zero_centred: bool = False) -> None:
        """A zero-centred norm multiplies by one plus its weight."""
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))
        self.declare("weight", start=0.0 if zero_centred else 1.0)
        self.eps, self.zero_centred = eps, zero_centred
        self.kernel = rms_norm

    def forward(self, x: Tensor) -> Tensor:
        if self.zero_centred:  # bf16 would round a small weight away beside the one
            return self.kernel(x.float(), 1 + self.weight.float(), self.eps).to(self.weight.dtype)
        return self.kernel(x, self.weight, self.eps)


class ProjectionNorm(DescribedModule):
    """An RMSNorm over all the output features of a column-split linear."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))
        self.declare("weight", start=1.0, split_dim=0)
        self.width, self.eps, self.over_features = width, eps, FeatureSum()

    def forward(self, x: Tensor) -> Tensor:
        x = x.float()
        mean_square = self.over_features(x.square().sum(-1, keepdim=True)) / self.width
        return (x * (mean_square + self.eps).rsqrt() * self.weight).to(self.weight.dtype)
