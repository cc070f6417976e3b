"""The products of tensor parallelism, each fused with its transfers: a rank multiplies one part while others travel.

A column-split linear gathers the sequence and multiplies, and a row-split one multiplies and sums. Each is the other's
backward. Tensors over the whole sequence are [peer, that peer's tokens, features].
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_pp.kernels import fp8, matmul, transformer_engine
from megatron_pp.kernels.collectives import Peers, fill_a_wait, group_of, rank_in, start_shift, sum_parts
from megatron_pp.kernels.linear import Taps
from megatron_pp.kernels.native import linear as native
from megatron_pp.kernels.products import Products

_KERNELS: tuple[Any, ...] = (matmul, native, fp8, transformer_engine)
"""A custom op cannot be handed a function, so it gets the number of the module that has the two products."""


def kernel_number(products: Products) -> int | None:
    """None for products that the ops here cannot call."""
    for number, module in enumerate(_KERNELS):
        if products.project is module.project and products.input_gradient is module.input_gradient:
            return number
    return None


def column_linear(
    x: Tensor, weight: Tensor, taps: Taps | None, kernel: int, converted: tuple[Tensor, ...], peers: Peers
) -> Tensor:
    """[batch, seq / peers, in] -> [batch, seq, out / peers]"""
    setting = _Setting(len(x), peers.size, kernel)
    y = _Column.apply(x.flatten(0, 1), *(taps or (None, None)), weight.detach(), peers.handle, setting, *converted)
    return y.unflatten(0, (len(x), -1))


def row_linear(
    x: Tensor, weight: Tensor, taps: Taps | None, kernel: int, converted: tuple[Tensor, ...], peers: Peers
) -> Tensor:
    """[batch, seq, in / peers] -> [batch, seq / peers, out]"""
    setting = _Setting(len(x), peers.size, kernel)
    y = _Row.apply(x.flatten(0, 1), *(taps or (None, None)), weight.detach(), peers.handle, setting, *converted)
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


def _keep(ctx: Any, x: Tensor, tap: Tensor | None, setting: _Setting, *operands: Tensor) -> None:
    ctx.save_for_backward(None if tap is None else x, *operands)
    ctx.setting = setting


def _gradients(grad_x: Tensor, x: Tensor | None, grad: Tensor, converted: int) -> tuple[Tensor | None, ...]:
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
        y, _ = _stack_and_multiply(x, weight, list(converted), handle, setting.peers, setting.kernel, True)
        return setting.by_row(y)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, handle, *converted), setting = ctx.saved_tensors, ctx.setting
        grad_x = _sum_own_products(setting.by_peer(grad), weight, converted, handle, setting.kernel, False)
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
        return _sum_own_products(setting.by_peer(x), weight, list(converted), handle, setting.kernel, True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, handle, *converted), setting = ctx.saved_tensors, ctx.setting
        grad_x, whole = _stack_and_multiply(grad, weight, converted, handle, setting.peers, setting.kernel, False)
        return _gradients(setting.by_row(grad_x), x, setting.by_row(whole), len(converted))


def _multiply(
    x: Tensor, weight: Tensor, converted: list[Tensor], kernel: int, is_forward: bool, out: Tensor | None = None
) -> Tensor:
    module = _KERNELS[kernel]
    if out is not None and module in (matmul, native):  # these two can save a copy
        return module.project(x, weight if is_forward else weight.T, out)
    product = (module.project if is_forward else module.input_gradient)(x, weight, *converted)
    return product if out is None else out.copy_(product)


@torch.library.custom_op("megatron_pp::stack_and_multiply", mutates_args=())
def _stack_and_multiply(
    own: Tensor, weight: Tensor, converted: list[Tensor], handle: Tensor, size: int, kernel: int, is_forward: bool
) -> tuple[Tensor, Tensor]:
    """Returns the products of all peers' parts, and those parts."""
    group = group_of(handle)
    rank = rank_in(group)
    products, parts = _allocate_stacks(own, weight, converted, handle, size, kernel, is_forward)
    parts[rank] = own
    arrivals = [start_shift(parts[rank], step, group, parts[rank - step]) for step in range(1, size)]
    _multiply(parts[rank], weight, converted, kernel, is_forward, products[rank])
    fill_a_wait()
    for step, arrival in enumerate(arrivals, 1):
        _multiply(arrival.finish(), weight, converted, kernel, is_forward, products[rank - step])
    return products, parts


@torch.library.custom_op("megatron_pp::sum_own_products", mutates_args=())
def _sum_own_products(
    parts: Tensor, weight: Tensor, converted: list[Tensor], handle: Tensor, kernel: int, is_forward: bool
) -> Tensor:
    """Returns the sum over all peers of their products for this rank's tokens."""
    group, size = group_of(handle), len(parts)
    rank = rank_in(group)
    total = _allocate_sum(parts, weight, converted, handle, kernel, is_forward)
    shares = total.new_empty(size, *total.shape)  # by how many ranks back each comes from
    arrivals = []
    for step in range(1, size):
        product = _multiply(parts[(rank + step) % size], weight, converted, kernel, is_forward)
        arrivals.append(start_shift(product, step, group, shares[step]))
    _multiply(parts[rank], weight, converted, kernel, is_forward, shares[0])
    fill_a_wait()
    for arrival in arrivals:
        arrival.finish()
    return sum_parts(shares, total)


def _allocate_stacks(
    own: Tensor, weight: Tensor, converted: list[Tensor], handle: Tensor, size: int, kernel: int, is_forward: bool
) -> tuple[Tensor, Tensor]:
    width = weight.shape[0 if is_forward else 1]
    return weight.new_empty(size, own.shape[0], width), own.new_empty(size, *own.shape)


def _allocate_sum(
    parts: Tensor, weight: Tensor, converted: list[Tensor], handle: Tensor, kernel: int, is_forward: bool
) -> Tensor:
    return weight.new_empty(parts.shape[1], weight.shape[0 if is_forward else 1])


_stack_and_multiply.register_fake(_allocate_stacks)
_sum_own_products.register_fake(_allocate_sum)
