"""The experts' products on a CPU. They read tokens where those lie, and add each row's result straight to its token."""

import torch
from torch import Tensor

from megatron_pp.kernels.native import products
from megatron_pp.kernels.routes import Groups


def multiply_groups(x: Tensor, weight: Tensor, groups: Groups, transposed: bool) -> Tensor:
    matrices, index = weight.mT if transposed else weight, groups.tokens if groups.takes_tokens else None
    shape = groups.result_count(x), matrices.shape[2]
    if not groups.gives_tokens:
        return products.multiply_groups(x, matrices, groups.ends, x.new_empty(shape), left_index=index)
    sums = x.new_zeros(shape, dtype=torch.float32)
    products.multiply_groups(x, matrices, groups.ends, sums, adds=True, left_index=index, out_index=groups.tokens)
    return sums.to(x.dtype)


def add_group_products(total: Tensor, grad: Tensor, x: Tensor, groups: Groups) -> None:
    grad_index, x_index = (groups.tokens if is_used else None for is_used in (groups.gives_tokens, groups.takes_tokens))
    products.add_group_products(total, grad, x, groups.ends, grad_index=grad_index, x_index=x_index)
