"""Implements the linear layers of tensor parallelism, with their communication overlapped with their matmuls.

Under sequence parallelism, each rank holds a shard of the tokens between the linears:

- A column-parallel linear all-gathers the tokens, and then multiplies. Here a rank multiplies its own shard while
  the other shards are being sent, and then each of those as it arrives.
- A row-parallel linear multiplies, and then reduce-scatters. Here a rank sends each peer's partial result as soon as
  it is computed, and computes its own last.

Each of the two is the other's backward. A tensor over the whole sequence is [peer, that peer's tokens, features].

In FP8, a rank casts its own tokens, and the FP8 values and their scales are all-gathered. Sums stay in bf16. The casts
are outside the custom ops, so that the compiler fuses them with the operations that produce their input.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_pp.distributed.collectives import (
    Peers,
    group_of,
    run_overlapped_work,
    start_all_gather_stacked,
    start_ring_shift,
    sum_parts,
)
from megatron_pp.kernels.fp8 import linear, transformer_engine
from megatron_pp.kernels.fp8.casts import restore
from megatron_pp.kernels.fp8.layout import Scaled
from megatron_pp.kernels.linear import matmul
from megatron_pp.kernels.linear.deferred_gradients import WeightGradientHooks
from megatron_pp.kernels.linear.matmul import Matmuls

_MODULES: tuple[Any, ...] = (matmul, transformer_engine)
_KERNELS: tuple[Any, ...] = (*_MODULES, *linear.RECIPES)
"""The matmul modules and FP8 recipes. A custom op cannot take a function, so it takes an index into these."""


def kernel_number(matmuls: Matmuls) -> int | None:
    """Returns the index by which the custom ops call these matmuls, or None if they cannot call them."""
    if recipe := linear.recipe_of(matmuls):
        return _KERNELS.index(recipe)
    for number, module in enumerate(_MODULES):
        if matmuls.project is module.project and matmuls.input_gradient is module.input_gradient:
            return number
    return None


def _recipe(kernel: int) -> str | None:
    return _KERNELS[kernel] if kernel >= len(_MODULES) else None


def column_linear(
    x: Tensor,
    weight: Tensor,
    gradient_hooks: WeightGradientHooks | None,
    kernel: int,
    converted: tuple[Tensor, ...],
    peers: Peers,
) -> Tensor:
    """Applies a column-parallel linear: [batch, seq / peers, in] -> [batch, seq, out / peers]."""
    return _parallel_linear(_ColumnParallelLinear, x, weight, gradient_hooks, kernel, converted, peers)


def row_linear(
    x: Tensor,
    weight: Tensor,
    gradient_hooks: WeightGradientHooks | None,
    kernel: int,
    converted: tuple[Tensor, ...],
    peers: Peers,
) -> Tensor:
    """Applies a row-parallel linear: [batch, seq, in / peers] -> [batch, seq / peers, out]."""
    return _parallel_linear(_RowParallelLinear, x, weight, gradient_hooks, kernel, converted, peers)


def _parallel_linear(
    function: type[torch.autograd.Function],
    x: Tensor,
    weight: Tensor,
    gradient_hooks: WeightGradientHooks | None,
    kernel: int,
    converted: tuple[Tensor, ...],
    peers: Peers,
) -> Tensor:
    """Applies the autograd function of either kind of linear, which takes the batch's tokens as rows."""
    parallel = _ParallelMatmul(len(x), peers.size, kernel)
    hooks = gradient_hooks or (None, None)
    y = function.apply(x.flatten(0, 1), *hooks, weight.detach(), peers.handle, parallel, *converted)
    return y.unflatten(0, (len(x), -1))


class _ParallelMatmul(NamedTuple):
    """The sizes and the kernel index of one call, with the steps that both kinds of linear share."""

    batch: int
    peers: int
    kernel: int

    def by_peer(self, rows: Tensor) -> Tensor:
        """Reorders [batch * seq, features] to [peer, its tokens, features]. With one sequence it returns a view."""
        return rows.unflatten(0, (self.batch, self.peers, -1)).transpose(0, 1).flatten(1, 2)

    def by_row(self, parts: Tensor) -> Tensor:
        """Does the inverse of `by_peer`. With one sequence it also returns a view."""
        return parts.unflatten(1, (self.batch, -1)).transpose(0, 1).flatten(0, 2)

    def operand(self, x: Tensor) -> list[Tensor]:
        """Returns x as the ops take it: alone, or as FP8 values and their scales."""
        recipe = _recipe(self.kernel)
        return [x] if recipe is None else list(linear.cast_input(recipe, x))

    def gather_and_multiply(
        self, own: Tensor, weight: Tensor, converted: list[Tensor], handle: Tensor, is_forward: bool
    ) -> tuple[Tensor, list[Tensor]]:
        """Returns the matmul's result for the whole sequence, and the all-gathered operands."""
        sizes = self.peers, own.shape[0], self.kernel
        outputs, *operands = _all_gather_and_multiply(self.operand(own), weight, converted, handle, *sizes, is_forward)
        return self.by_row(outputs), operands

    def multiply_and_sum(
        self, whole: Tensor, weight: Tensor, converted: list[Tensor], handle: Tensor, is_forward: bool
    ) -> Tensor:
        """Multiplies the whole sequence, and returns this rank's shard of the sum over all ranks."""
        parts = self.by_peer(whole)
        return _multiply_and_reduce_scatter(
            self.operand(parts), weight, converted, handle, parts.shape[1], self.kernel, is_forward
        )

    def restored(self, operands: list[Tensor], like: Tensor) -> Tensor:
        """Returns the all-gathered operands as one sequence, cast back from FP8. `like` is this rank's shard."""
        if (recipe := _recipe(self.kernel)) is None:
            return self.by_row(operands[0])
        parts = restore(Scaled(*operands), linear.RECIPES[recipe].activations)
        return self.by_row(parts[:, : like.shape[0]].to(like.dtype))


def _save_for_backward(
    ctx: Any, x: Tensor, input_hook: Tensor | None, parallel: _ParallelMatmul, *operands: Tensor
) -> None:
    ctx.save_for_backward(None if input_hook is None else x, *operands)
    ctx.parallel = parallel


def _gradients(grad_x: Tensor, x: Tensor | None, grad: Tensor | None, converted: int) -> tuple[Tensor | None, ...]:
    """Returns a backward's results. The hooks get the weight gradient's operands, unless the weight is frozen.

    linear/deferred_gradients.py explains the hooks.
    """
    hook_grads = (None, None) if x is None else (x, grad)
    return grad_x, *hook_grads, None, None, None, *[None] * converted


class _ColumnParallelLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        input_hook: Tensor | None,
        grad_hook: Tensor | None,
        weight: Tensor,
        handle: Tensor,
        parallel: _ParallelMatmul,
        *converted: Tensor,
    ) -> Tensor:
        _save_for_backward(ctx, x, input_hook, parallel, weight, handle, *converted)
        return parallel.gather_and_multiply(x, weight, list(converted), handle, True)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, handle, *converted = ctx.saved_tensors
        parallel = ctx.parallel
        grad_x = parallel.multiply_and_sum(grad, weight, converted, handle, False)
        return _gradients(grad_x, x, grad, len(converted))


class _RowParallelLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        input_hook: Tensor | None,
        grad_hook: Tensor | None,
        weight: Tensor,
        handle: Tensor,
        parallel: _ParallelMatmul,
        *converted: Tensor,
    ) -> Tensor:
        _save_for_backward(ctx, x, input_hook, parallel, weight, handle, *converted)
        return parallel.multiply_and_sum(x, weight, list(converted), handle, True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, handle, *converted = ctx.saved_tensors
        parallel = ctx.parallel
        grad_x, operands = parallel.gather_and_multiply(grad, weight, converted, handle, False)
        return _gradients(grad_x, x, None if x is None else parallel.restored(operands, grad), len(converted))


def _multiply(
    operand: list[Tensor],
    weight: Tensor,
    converted: list[Tensor],
    rows: int,
    kernel: int,
    is_forward: bool,
    out: Tensor | None = None,
) -> Tensor:
    module = _KERNELS[kernel]
    if recipe := _recipe(kernel):
        result = linear.multiply(recipe, Scaled(*operand), linear.copy_for(converted, is_forward), rows, is_forward)
    elif out is not None and module is matmul:  # it can save a copy
        return module.project(operand[0], weight if is_forward else weight.T, out)
    else:
        result = (module.project if is_forward else module.input_gradient)(operand[0], weight, *converted)
    return result if out is None else out.copy_(result)


@torch.library.custom_op("megatron_pp::all_gather_and_multiply", mutates_args=())
def _all_gather_and_multiply(
    own: list[Tensor],
    weight: Tensor,
    converted: list[Tensor],
    handle: Tensor,
    size: int,
    rows: int,
    kernel: int,
    is_forward: bool,
) -> list[Tensor]:
    """All-gathers the operand while multiplying it. Returns the results by peer, then each all-gathered tensor."""
    group = group_of(handle)
    rank = dist.get_rank(group)
    outputs, parts = _allocate_stacks(own[:1], weight, converted, handle, size, rows, kernel, is_forward)
    parts[rank] = own[0]
    scale_all_gathers = [start_all_gather_stacked(scales, group) for scales in own[1:]]
    sent = parts.view(torch.uint8) if _recipe(kernel) else parts  # gloo has no FP8 type
    arrivals = [start_ring_shift(sent[rank], step, group, sent[rank - step]) for step in range(1, size)]
    _multiply([parts[rank], *own[1:]], weight, converted, rows, kernel, is_forward, outputs[rank])
    run_overlapped_work()
    stacks = [parts, *(gather.finish() for gather in scale_all_gathers)]
    for step, arrival in enumerate(arrivals, 1):
        arrival.finish()
        operand = [stack[rank - step] for stack in stacks]
        _multiply(operand, weight, converted, rows, kernel, is_forward, outputs[rank - step])
    return [outputs, *stacks]


@torch.library.custom_op("megatron_pp::multiply_and_reduce_scatter", mutates_args=())
def _multiply_and_reduce_scatter(
    stacks: list[Tensor],
    weight: Tensor,
    converted: list[Tensor],
    handle: Tensor,
    rows: int,
    kernel: int,
    is_forward: bool,
) -> Tensor:
    """Multiplies each peer's tokens while reduce-scattering the results. Returns the sum for this rank's tokens."""
    group, size = group_of(handle), len(stacks[0])
    rank = dist.get_rank(group)
    total = _allocate_sum(stacks, weight, converted, handle, rows, kernel, is_forward)
    shares = total.new_empty(size, *total.shape)  # shares[i] comes from the rank that is i places back
    arrivals = []
    for step in range(1, size):
        operand = [stack[(rank + step) % size] for stack in stacks]
        result = _multiply(operand, weight, converted, rows, kernel, is_forward)
        arrivals.append(start_ring_shift(result, step, group, shares[step]))
    _multiply([stack[rank] for stack in stacks], weight, converted, rows, kernel, is_forward, shares[0])
    run_overlapped_work()
    for arrival in arrivals:
        arrival.finish()
    return sum_parts(shares, total)


def _allocate_stacks(
    own: list[Tensor],
    weight: Tensor,
    converted: list[Tensor],
    handle: Tensor,
    size: int,
    rows: int,
    kernel: int,
    is_forward: bool,
) -> list[Tensor]:
    width = weight.shape[0 if is_forward else 1]
    return [weight.new_empty(size, rows, width), *(each.new_empty(size, *each.shape) for each in own)]


def _allocate_sum(
    stacks: list[Tensor],
    weight: Tensor,
    converted: list[Tensor],
    handle: Tensor,
    rows: int,
    kernel: int,
    is_forward: bool,
) -> Tensor:
    return weight.new_empty(rows, weight.shape[0 if is_forward else 1])


_all_gather_and_multiply.register_fake(_allocate_stacks)
_multiply_and_reduce_scatter.register_fake(_allocate_sum)
