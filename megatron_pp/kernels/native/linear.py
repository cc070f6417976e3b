"""A linear layer's three products. They read bf16 as it is, even on a CPU without bf16 instructions."""

import torch
from torch import Tensor

from megatron_pp.kernels.matmul import in_place_operator
from megatron_pp.kernels.native.products import multiply
from megatron_pp.kernels.products import Products

_OPERATOR = "megatron_pp::native_product"


def _allocate(left: Tensor, right: Tensor) -> Tensor:
    return right.new_empty(left.shape[0], right.shape[1])


def _multiply(left: Tensor, right: Tensor) -> Tensor:
    return multiply(left, right, _allocate(left, right))


# Not a `custom_op`, whose wrappers take as long as a small product. `kernels/linear.py` supplies the backward.
torch.library.define(_OPERATOR, "(Tensor left, Tensor right) -> Tensor")
torch.library.impl(_OPERATOR, "cpu", _multiply)
torch.library.register_fake(_OPERATOR, _allocate)
_product = torch.ops.megatron_pp.native_product.default


def project(x: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
    return _product(x, weight.T) if out is None else multiply(x, weight.T, out)


def input_gradient(grad: Tensor, weight: Tensor) -> Tensor:
    return _product(grad, weight)


def add_weight_gradient(total: Tensor, grad: Tensor, x: Tensor) -> None:
    multiply(grad.T, x, total, adds=True)


def _multiply_into(out: Tensor, left: Tensor, right: Tensor, scale: float, adds: bool) -> None:
    if adds:
        multiply(left if scale == 1 else left * scale, right, out, adds=True)
    else:
        multiply(left, right, out).mul_(scale)


PRODUCTS = Products(
    project, input_gradient, add_weight_gradient, multiply_into=in_place_operator("native_addmm_", _multiply_into)
)
