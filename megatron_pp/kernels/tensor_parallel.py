"""The products of tensor parallelism, each fused with its transfers: a rank multiplies one part while others travel.

A column-split linear gathers the sequence and multiplies, and a row-split one multiplies and sums. Each is the other's
backward. Tensors over the whole sequence are [peer, that peer's tokens, features].

In FP8 a rank casts its own tokens, and their values and scales are gathered. Sums stay in bf16. The casts come before
the ops here, so that the compiler fuses them with what makes their input.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_pp.distributed.collectives import Peers, fill_a_wait, group_of, start_shift, start_stack, sum_parts
from megatron_pp.kernels.fp8 import linear, transformer_engine
from megatron_pp.kernels.fp8.casts import restore
from megatron_pp.kernels.fp8.layout import Scaled
from megatron_pp.kernels.linear import matmul
from megatron_pp.kernels.linear.deferred_gradients import WeightGradientHooks
from megatron_pp.kernels.linear.matmul import Matmuls

_MODULES: tuple[Any, ...] = (matmul, transformer_engine)
_KERNELS: tuple[Any, ...] = (*_MODULES, *linear.RECIPES)
"""A custom op cannot be handed a function, so it gets the number of a module with the two products, or of a recipe."""


def kernel_number(matmuls: Matmuls) -> int | None:
    """None for products that the ops here cannot call."""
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
    """[batch, seq / peers, in] -> [batch, seq, out / peers]"""
    setting = _Setting(len(x), peers.size, kernel)
    y = _Column.apply(
        x.flatten(0, 1), *(gradient_hooks or (None, None)), weight.detach(), peers.handle, setting, *converted
    )
    return y.unflatten(0, (len(x), -1))


def row_linear(
    x: Tensor,
    weight: Tensor,
    gradient_hooks: WeightGradientHooks | None,
    kernel: int,
    converted: tuple[Tensor, ...],
    peers: Peers,
) -> Tensor:
    """[batch, seq, in / peers] -> [batch, seq / peers, out]"""
    setting = _Setting(len(x), peers.size, kernel)
    y = _Row.apply(
        x.flatten(0, 1), *(gradient_hooks or (None, None)), weight.detach(), peers.handle, setting, *converted
    )
    return y.unflatten(0, (len(x), -1))


class _Setting(NamedTuple):
    batch: int
    peers: int
    kernel: int

    def by_peer(self, rows: Tensor) -> Tensor:
        """[batch * seq, features] -> [peer, its tokens, features]. With one sequence it is a view, as is `by_row`."""
        return rows.unflatten(0, (self.batch, self.peers, -1)).transpose(0, 1).flatten(1, 2)

    def by_row(self, parts: Tensor) -> Tensor:
        return parts.unflatten(1, (self.batch, -1)).transpose(0, 1).flatten(0, 2)

    def operand(self, x: Tensor) -> list[Tensor]:
        """Returns x as the ops take it: alone, or as FP8 values and their scales."""
        recipe = _recipe(self.kernel)
        return [x] if recipe is None else list(linear.cast_input(recipe, x))

    def gather_and_multiply(
        self, own: Tensor, weight: Tensor, converted: list[Tensor], handle: Tensor, is_forward: bool
    ) -> tuple[Tensor, list[Tensor]]:
        """Returns the product for the whole sequence, and each peer's operand."""
        sizes = self.peers, own.shape[0], self.kernel
        matmuls, *operands = _stack_and_multiply(self.operand(own), weight, converted, handle, *sizes, is_forward)
        return self.by_row(matmuls), operands

    def multiply_and_sum(
        self, whole: Tensor, weight: Tensor, converted: list[Tensor], handle: Tensor, is_forward: bool
    ) -> Tensor:
        parts = self.by_peer(whole)
        return _sum_own_products(
            self.operand(parts), weight, converted, handle, parts.shape[1], self.kernel, is_forward
        )

    def restored(self, operands: list[Tensor], like: Tensor) -> Tensor:
        """Returns the whole sequence that the peers' operands stand for. `like` is this rank's part of it."""
        if (recipe := _recipe(self.kernel)) is None:
            return self.by_row(operands[0])
        parts = restore(Scaled(*operands), linear.RECIPES[recipe].activations)
        return self.by_row(parts[:, : like.shape[0]].to(like.dtype))


def _keep(ctx: Any, x: Tensor, tap: Tensor | None, setting: _Setting, *operands: Tensor) -> None:
    ctx.save_for_backward(None if tap is None else x, *operands)
    ctx.setting = setting


def _gradients(grad_x: Tensor, x: Tensor | None, grad: Tensor | None, converted: int) -> tuple[Tensor | None, ...]:
    """The taps get the two factors of the weight gradient; see linear.py. A frozen weight has none."""
    of_taps = (None, None) if x is None else (x, grad)
    return grad_x, *of_taps, None, None, None, *[None] * converted


class _Column(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        x_tap: Tensor | None,
        grad_tap: Tensor | None,
        weight: Tensor,
        handle: Tensor,
        setting: _Setting,
        *converted: Tensor,
    ) -> Tensor:
        _keep(ctx, x, x_tap, setting, weight, handle, *converted)
        return setting.gather_and_multiply(x, weight, list(converted), handle, True)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, handle, *converted), setting = ctx.saved_tensors, ctx.setting
        grad_x = setting.multiply_and_sum(grad, weight, converted, handle, False)
        return _gradients(grad_x, x, grad, len(converted))


class _Row(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        x_tap: Tensor | None,
        grad_tap: Tensor | None,
        weight: Tensor,
        handle: Tensor,
        setting: _Setting,
        *converted: Tensor,
    ) -> Tensor:
        _keep(ctx, x, x_tap, setting, weight, handle, *converted)
        return setting.multiply_and_sum(x, weight, list(converted), handle, True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, handle, *converted), setting = ctx.saved_tensors, ctx.setting
        grad_x, operands = setting.gather_and_multiply(grad, weight, converted, handle, False)
        return _gradients(grad_x, x, None if x is None else setting.restored(operands, grad), len(converted))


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
        product = linear.multiply(recipe, Scaled(*operand), linear.copy_for(converted, is_forward), rows, is_forward)
    elif out is not None and module is matmul:  # it can save a copy
        return module.project(operand[0], weight if is_forward else weight.T, out)
    else:
        product = (module.project if is_forward else module.input_gradient)(operand[0], weight, *converted)
    return product if out is None else out.copy_(product)


@torch.library.custom_op("megatron_pp::stack_and_multiply", mutates_args=())
def _stack_and_multiply(
    own: list[Tensor],
    weight: Tensor,
    converted: list[Tensor],
    handle: Tensor,
    size: int,
    rows: int,
    kernel: int,
    is_forward: bool,
) -> list[Tensor]:
    """Returns the products of all peers' operands, and then the stack of each tensor of those operands."""
    group = group_of(handle)
    rank = dist.get_rank(group)
    matmuls, parts = _allocate_stacks(own[:1], weight, converted, handle, size, rows, kernel, is_forward)
    parts[rank] = own[0]
    gathers_of_scales = [start_stack(scales, group) for scales in own[1:]]
    sent = parts.view(torch.uint8) if _recipe(kernel) else parts  # gloo has no FP8 type
    arrivals = [start_shift(sent[rank], step, group, sent[rank - step]) for step in range(1, size)]
    _multiply([parts[rank], *own[1:]], weight, converted, rows, kernel, is_forward, matmuls[rank])
    fill_a_wait()
    stacks = [parts, *(gather.finish() for gather in gathers_of_scales)]
    for step, arrival in enumerate(arrivals, 1):
        arrival.finish()
        operand = [stack[rank - step] for stack in stacks]
        _multiply(operand, weight, converted, rows, kernel, is_forward, matmuls[rank - step])
    return [matmuls, *stacks]


@torch.library.custom_op("megatron_pp::sum_own_products", mutates_args=())
def _sum_own_products(
    stacks: list[Tensor],
    weight: Tensor,
    converted: list[Tensor],
    handle: Tensor,
    rows: int,
    kernel: int,
    is_forward: bool,
) -> Tensor:
    """Returns the sum over all peers of their products for this rank's tokens."""
    group, size = group_of(handle), len(stacks[0])
    rank = dist.get_rank(group)
    total = _allocate_sum(stacks, weight, converted, handle, rows, kernel, is_forward)
    shares = total.new_empty(size, *total.shape)  # by how many ranks back each comes from
    arrivals = []
    for step in range(1, size):
        operand = [stack[(rank + step) % size] for stack in stacks]
        product = _multiply(operand, weight, converted, rows, kernel, is_forward)
        arrivals.append(start_shift(product, step, group, shares[step]))
    _multiply([stack[rank] for stack in stacks], weight, converted, rows, kernel, is_forward, shares[0])
    fill_a_wait()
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


_stack_and_multiply.register_fake(_allocate_stacks)
_sum_own_products.register_fake(_allocate_sum)
