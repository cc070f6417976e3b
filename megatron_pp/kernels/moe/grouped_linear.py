"""Implements one linear layer of the routed experts with its LoRA adapters, on the kernels of grouped_gemm.py.

The adapters are stacked as in linear/lora.py. Their term is the `SecondMatmul` of the frozen matmul, in both
directions, so it needs no tensor of its own, and each token's rows are summed once.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_pp.kernels.linear.gradient_accumulation import MainGrad
from megatron_pp.kernels.linear.lora import Columns, stack_a, stack_b
from megatron_pp.kernels.linear.matmul import compute_dtype
from megatron_pp.kernels.moe.grouped_gemm import GROUPED_MM, GroupedMatmuls, SecondMatmul, with_second_matmul
from megatron_pp.kernels.moe.routes import Groups


class Matrices(NamedTuple):
    """A weight of [experts, outputs, inputs], with its kernels and the place for its gradient."""

    weight: Tensor
    matmuls: GroupedMatmuls = GROUPED_MM
    converted: tuple[Tensor, ...] = ()
    main_grad: MainGrad | None = None

    def gradient(self, grad: Tensor, x: Tensor, groups: Groups) -> Tensor | None:
        """Adds the weight's gradient to `main_grad`, or returns it for autograd if there is no `main_grad`."""

        def add(total: Tensor, grad: Tensor, x: Tensor) -> None:
            if groups.row_count(x):  # without rows it is still a contribution, which the gradient's reduction counts
                self.matmuls.add_weight_gradient(total, grad, x, groups)

        return self.accumulate(add, grad, x)

    def accumulate(self, add: Any, *operands: Tensor) -> Tensor | None:
        """Does what `gradient` does, for a gradient that `add(total, *operands)` computes."""
        if self.main_grad:
            self.main_grad.contribute(add, *operands)
        elif self.weight.requires_grad:
            total = torch.zeros_like(self.weight, dtype=torch.float32)
            add(total, *operands)
            return total
        return None


class GroupedAdapters(NamedTuple):
    """The LoRA adapters of one linear. Without `a`, the caller computes and scales the rows that `b` multiplies."""

    a: tuple[Matrices, ...]
    b: tuple[Matrices, ...]
    columns: Columns
    scale: float


class ExpertLinear(NamedTuple):
    """One linear of the routed experts, with a method for each step of its forward and backward.

    All methods take the `Groups` of the forward. `inner` is the low-rank activations between the adapters' A and B
    matrices, and `grad_inner` is their gradient. Both are None without adapters.
    """

    base: Matrices
    adapters: GroupedAdapters | None = None

    @property
    def weights(self) -> list[Tensor]:
        """Lists the weights in the order of `gradients`: the B matrices, the A matrices, and the base weight."""
        adapter_weights = self.adapters.b + self.adapters.a if self.adapters else ()
        return [matrices.weight for matrices in (*adapter_weights, self.base)]

    def inner(self, x: Tensor, groups: Groups) -> Tensor | None:
        """Returns the scaled rows `x @ A.T`, or None without adapters."""
        if self.adapters is None:
            return None
        project = self.adapters.a[0].matmuls.project
        by_row = groups._replace(gives_tokens=False, interleaves=False)
        return project(x, self._stacked_a(), by_row).mul_(self.adapters.scale)

    def grad_inner(self, grad: Tensor, groups: Groups) -> Tensor | None:
        """Returns the scaled rows `grad @ B`, or None without adapters."""
        if self.adapters is None:
            return None
        by_row = groups._replace(takes_tokens=False).backwards()
        return self.adapters.b[0].matmuls.input_gradient(grad, self._stacked_b(), by_row).mul_(self.adapters.scale)

    def forward_term(self, inner: Tensor | None) -> SecondMatmul | None:
        return None if inner is None else (inner, self._stacked_b())

    def backward_term(self, grad_inner: Tensor | None) -> SecondMatmul | None:
        return (grad_inner, self._stacked_a()) if self.adapters and self.adapters.a and grad_inner is not None else None

    def output(self, x: Tensor, groups: Groups, inner: Tensor | None) -> Tensor:
        return self._multiply(x, groups, self.forward_term(inner), is_forward=True)

    def input_gradient(self, grad: Tensor, groups: Groups, grad_inner: Tensor | None) -> Tensor:
        return self._multiply(grad, groups.backwards(), self.backward_term(grad_inner), is_forward=False)

    def gradients(
        self, grad: Tensor, x: Tensor | None, groups: Groups, inner: Tensor | None, grad_inner: Tensor | None
    ) -> list[Tensor | None]:
        """Computes the gradient of each of `weights`. `x` may be None if only B matrices are trained."""
        found = []
        if self.adapters and inner is not None and grad_inner is not None:
            found += self._gradients_of_b(self.adapters, grad, inner, groups._replace(takes_tokens=False))
            by_row = groups._replace(gives_tokens=False, interleaves=False)
            parts = grad_inner.chunk(len(self.adapters.b), 1)
            if x is not None:
                found += [a.gradient(part, x, by_row) for a, part in zip(self.adapters.a, parts, strict=False)]
        return [*found, None if x is None else self.base.gradient(grad, x, groups)]

    def _gradients_of_b(
        self, adapters: GroupedAdapters, grad: Tensor, inner: Tensor, groups: Groups
    ) -> list[Tensor | None]:
        rank = inner.shape[1] // len(adapters.b)
        blocks = [
            (slice(*span), slice(index * rank, (index + 1) * rank)) for index, span in enumerate(adapters.columns)
        ]
        if not groups.interleaves:
            return [
                b.gradient(grad[:, features], inner[:, ranks], groups)
                for b, (features, ranks) in zip(adapters.b, blocks, strict=True)
            ]

        # The projections' features are interleaved. So one matmul computes all the gradients, and each B takes its
        # block.
        @functools.cache
        def stacked_gradient() -> Tensor:
            total = grad.new_zeros(len(groups.ends), grad.shape[1], inner.shape[1], dtype=torch.float32)
            adapters.b[0].matmuls.add_weight_gradient(total, grad, inner, groups)
            return total

        def add(features: slice, ranks: slice, total: Tensor) -> None:
            total.add_(stacked_gradient()[:, features, ranks])

        return [b.accumulate(functools.partial(add, *block)) for b, block in zip(adapters.b, blocks, strict=True)]

    def _multiply(self, x: Tensor, groups: Groups, second: SecondMatmul | None, is_forward: bool) -> Tensor:
        weight, matmuls, converted, _ = self.base
        multiply = matmuls.project if is_forward else matmuls.input_gradient
        if self.adapters is None or second is None:
            return multiply(x, weight, groups, *converted)
        if not matmuls.takes_second:
            thin = self.adapters.b[0].matmuls.project if is_forward else self.adapters.a[0].matmuls.input_gradient
            multiply = with_second_matmul(multiply, is_forward, thin)
        return multiply(x, weight, groups, *converted, second=second)

    def _stacked_a(self) -> Tensor:
        assert self.adapters is not None
        return stack_a([a.weight for a in self.adapters.a])

    def _stacked_b(self) -> Tensor:
        assert self.adapters is not None
        return stack_b([b.weight for b in self.adapters.b], self.adapters.columns, self.base.weight.shape[1])


class _GroupedLinear(torch.autograd.Function):
    """The autograd function of an `ExpertLinear`. If a rank's experts get no rows at all, it calls no kernel."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, inner: Tensor | None, groups: Groups, linear: ExpertLinear, *_: Tensor) -> Tensor:
        base, adapters = linear
        ctx.groups = groups
        ctx.inputs = x.shape
        ctx.has_rows = groups.row_count(x) > 0
        ctx.linear = linear._replace(base=base._replace(converted=()))
        if adapters and inner is None:
            rank = sum(a.weight.shape[1] for a in adapters.a)
            inner = linear.inner(x, groups) if ctx.has_rows else x.new_zeros(0, rank)
        needs_x = base.weight.requires_grad or (adapters and adapters.a)
        ctx.save_for_backward(x if needs_x else None, inner, *base.converted)
        if not ctx.has_rows:
            return x.new_zeros(groups.result_count(x), base.weight.shape[1])
        return linear.output(x, groups, inner)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, inner, *converted = ctx.saved_tensors
        groups = ctx.groups
        linear = ctx.linear._replace(base=ctx.linear.base._replace(converted=tuple(converted)))
        grad_inner = linear.grad_inner(grad, groups) if ctx.has_rows else inner
        grad_x = None
        if ctx.needs_input_grad[0]:
            grad_x = linear.input_gradient(grad, groups, grad_inner) if ctx.has_rows else grad.new_zeros(ctx.inputs)
        weight_grads = linear.gradients(grad, x, groups, inner, grad_inner)
        return grad_x, grad_inner if ctx.needs_input_grad[1] else None, None, None, *weight_grads


def grouped_linear(x: Tensor, linear: ExpertLinear, groups: Groups, inner: Tensor | None = None) -> Tensor:
    """Multiplies the rows of group g by `weight[g].T`, and adds the adapters' term.

    The result is in `compute_dtype`, which spares a CPU without bf16 a conversion at each matmul.
    """
    return _GroupedLinear.apply(x.to(compute_dtype(linear.base.weight)), inner, groups, linear, *linear.weights)
