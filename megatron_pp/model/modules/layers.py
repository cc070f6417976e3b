"""The basic layers: linears, the embedding, the value head, dropout and norms.

They allocate their parameters without initialising them; model/initialize.py does that. They are written for one
device, and parallel/model_parallel/tensor_parallel.py adapts them to tensor parallelism. It also replaces the three
identity modules at the end of this file, which mark where a mixer needs data from other tensor-parallel ranks.
"""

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

LinearSplit = Literal["columns", "rows"]


class Adapters(Protocol):
    """The interface of one linear's LoRA adapters, which lora/modules.py implements."""

    def __call__(self, x: Tensor, y: Tensor, seeds: Tensor | None) -> Tensor: ...

    def of_experts(self, with_a: bool = True) -> GroupedAdapters: ...

    def dropped_inner(self, x: Tensor, seeds: Tensor | None, groups: Groups) -> Tensor | None: ...


class DirectGradient(DescribedModule):
    """A layer whose weight gradient bypasses autograd, and is accumulated directly in an fp32 buffer."""

    weight: nn.Parameter

    def __init__(self) -> None:
        super().__init__()
        self.main_grad: MainGrad | None = None
        """That buffer, or None while the weight is not being trained."""


class Projection(DirectGradient):
    """The base of `Linear` and `GroupedLinear`. Its sizes are the whole model's, before any sharding."""

    def __init__(self, in_features: int, out_features: int | Sequence[int], matmuls: Matmuls) -> None:
        super().__init__()
        self.widths = (out_features,) if isinstance(out_features, int) else tuple(out_features)
        """The output features of each projection that is fused in this one."""
        self.in_features, self.out_features = in_features, sum(self.widths)
        self.matmuls = matmuls
        self.converted: tuple[Tensor, ...] = ()
        """The weight in the form that the matmuls need, such as FP8. It is set only during a pass."""
        self.lora: Adapters | None = None

    @property
    def is_adapter(self) -> bool:
        return self.declarations["weight"].is_adapter

    @property
    def cycles(self) -> tuple[tuple[int, ...], ...]:
        """Returns, for each of `widths`, the features of each projection in one cycle; see `interleave`."""
        return self.declarations["weight"].interleaved or tuple((width,) for width in self.widths)

    def interleave(self, *cycle: int, part: int = 0) -> None:
        """Declares that `widths[part]` interleaves several projections, whose feature counts repeat as in `cycle`.

        For example, `interleave(1, 1)` says that the rows of two projections alternate. Files, adapters and `tp` see
        one matrix there, as the family publishes it. Muon takes each projection alone.
        """
        cycles = (*self.cycles[:part], cycle, *self.cycles[part + 1 :])
        self.declarations["weight"] = replace(self.declarations["weight"], interleaved=cycles)


class Linear(Projection):
    """A linear layer on [batch, seq, in_features]. It must be called once in each forward of its block.

    Under tensor parallelism, `split="columns"` makes it column-parallel: it takes this rank's shard of the sequence,
    and returns its shard of the features for the whole sequence. `split="rows"` makes it row-parallel, which goes the
    other way.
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
        self.split = split
        self.takes_fp8 = takes_fp8
        self.weight = nn.Parameter(torch.empty(self.out_features, in_features))
        self.bias = nn.Parameter(torch.empty(self.out_features)) if bias else None
        split_dim = {None: None, "columns": 0, "rows": 1}[split]
        self.declare("weight", role=role, start=start, split_dim=split_dim, fused=self.widths)
        if bias:
            self.declare("bias", start=0.0, split_dim=0 if split == "columns" else None, fused=self.widths)
        self.defers_weight_gradient = True
        """Whether hooks take its weight gradient out of the backward; see kernels/linear/deferred_gradients.py."""
        self.gradient_hooks: WeightGradientHooks | None = None
        """Those hooks. Whoever collects the weight gradient sets them before each forward."""
        self.spare_rows = 0
        """The number of zero rows that follow the weight in memory, to align the matmuls of a head."""

    def forward(self, x: Tensor, seeds: Tensor | None = None) -> Tensor:
        """Returns the output, with any adapters' terms and the bias. `seeds` are for the adapters' dropout."""
        y = self.apply_weight(x)
        if self.lora is not None:
            y = self.lora(x, y, seeds)
        return y if self.bias is None else y + self.bias

    def parts(self, y: Tensor) -> tuple[Tensor, ...]:
        """Splits an output into the outputs of the fused projections."""
        return split_in_proportion(y, self.widths)

    def apply_weight(self, x: Tensor) -> Tensor:
        """Multiplies `x` by the weight. Tensor parallelism overrides this method and those below it."""
        whole = self.gathered(x)
        weight = with_spare_rows(self.weight, self.spare_rows)
        y = linear(whole.flatten(0, -2), weight, self.gradient_hooks, x.flatten(0, -2), self.matmuls, self.converted)
        if self.spare_rows:
            y = y[:, : len(self.weight)].contiguous()
        return y.unflatten(0, whole.shape[:-1])

    def gathered(self, x: Tensor) -> Tensor:
        """Returns the tokens that the weight multiplies. A column-parallel linear all-gathers them."""
        return x

    def summed(self, y: Tensor) -> Tensor:
        """Returns the output from this rank's partial one. A row-parallel linear reduce-scatters it."""
        return y

    def hook_rows(self, tokens: int) -> tuple[int, int]:
        """Returns the row counts of its input hook and its output hook, in a block that is given `tokens` tokens."""
        return tokens, tokens

    def queue_weight_gradient(self, grad: Tensor, x: Tensor, batch: int) -> None:
        """Queues the weight gradient of the `grad` and `x` that its hooks got in the backward of `batch` sequences."""
        assert self.main_grad is not None
        self.main_grad.contribute(self.add_weight_gradient, grad, x)

    def add_weight_gradient(self, total: Tensor, grad: Tensor, x: Tensor) -> None:
        self.matmuls.add_weight_gradient(with_spare_rows(total, self.spare_rows), grad, x)


def split_in_proportion(y: Tensor, widths: Sequence[int]) -> tuple[Tensor, ...]:
    """Splits the last dimension in proportion to `widths`. A tensor-parallel rank has the same fraction of each."""
    return y.split([width * y.shape[-1] // sum(widths) for width in widths], dim=-1)


class GroupedLinear(Projection):
    """One linear for each expert, computed as a grouped GEMM.

    Its owner adds the bias, since a row's share of the bias depends on that row's gate.
    """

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
        """Returns its weights and its adapters' as the kernels take them. `with_a=False` leaves out the A matrices."""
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
    """A head that gives one fp32 number for each token. It starts at zero, so an untrained critic adds no noise."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(1, width))
        self.declare("weight", start=0.0)

    def forward(self, x: Tensor) -> Tensor:
        return x.float() @ self.weight[0].float()  # [batch, seq]


class Dropout(nn.Module):
    """Dropout whose mask is the same in every layout.

    The mask depends on an element's place in the whole batch, so `seq_part` and `width_part` say which shard of the
    sequence and of the features this rank has.
    """

    def __init__(self, probability: float, has_split_features: bool = False) -> None:
        """Builds it. Set `has_split_features` between a column-parallel and a row-parallel linear."""
        super().__init__()
        self.probability = probability
        self.has_split_features = has_split_features
        self.seq_part = self.width_part = 0

    def forward(self, x: Tensor, seeds: Tensor | None) -> Tensor:
        if not self.probability:
            return x
        return dropout(x, self.probability, seeds, self.seq_part, self.width_part)


class RMSNorm(DescribedModule):
    """Root-mean-square normalisation. Its statistics are in fp32, and its result is in the weight's dtype."""

    SUPPORTS = EVERY_FEATURE

    def __init__(self, width: int, eps: float, *, zero_centred: bool = False) -> None:
        """Builds it. A zero-centred norm multiplies by one plus its weight."""
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))
        self.declare("weight", start=0.0 if zero_centred else 1.0)
        self.eps = eps
        self.zero_centred = zero_centred
        self.kernel = rms_norm

    def forward(self, x: Tensor) -> Tensor:
        if self.zero_centred:  # in bf16, 1 + weight would round a small weight away
            return self.kernel(x.float(), 1 + self.weight.float(), self.eps).to(self.weight.dtype)
        return self.kernel(x, self.weight, self.eps)


class ProjectionNorm(DescribedModule):
    """An RMSNorm over all the output features of a column-parallel linear."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))
        self.declare("weight", start=1.0, split_dim=0)
        self.width = width
        self.eps = eps
        self.over_features = FeatureSum()

    def forward(self, x: Tensor) -> Tensor:
        x = x.float()
        mean_square = self.over_features(x.square().sum(-1, keepdim=True)) / self.width
        return (x * (mean_square + self.eps).rsqrt() * self.weight).to(self.weight.dtype)


class FeatureSum(nn.Module):
    """Turns a sum over this rank's features into one over all features. On one device it does nothing."""

    def forward(self, partial: Tensor) -> Tensor:
        return partial


class WholeSequence(nn.Module):
    """Turns this rank's sequence shard into the tokens of a column-parallel output. On one device it does nothing."""

    def forward(self, shard: Tensor) -> Tensor:
        return shard


class OwnGroups(nn.Module):
    """Turns this rank's shard of the key and value features into the whole heads that its queries attend to.

    On one device it does nothing.
    """

    def __init__(self, groups: int) -> None:
        super().__init__()
        self.groups = groups

    def forward(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return k, v
