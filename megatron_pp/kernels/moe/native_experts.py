"""Runs the experts' grouped GEMMs on a CPU through the C++ kernel, native/gemm.cpp.

The kernel gathers tokens as it loads them, and adds each row's result straight to its token.
"""

from dataclasses import replace

import torch
from torch import Tensor

from megatron_pp.kernels.moe.grouped_gemm import SecondMatmul, gathering
from megatron_pp.kernels.moe.routes import Groups
from megatron_pp.kernels.native import gemm


def multiply_groups(
    x: Tensor, weight: Tensor, groups: Groups, transposed: bool, second: SecondMatmul | None = None
) -> Tensor:
    def multiply(left: Tensor, right: Tensor, adds: bool, index: Tensor | None) -> None:
        matrices = right.mT if transposed else right
        out_index = groups.backwards().tokens_to_gather()
        gemm.multiply_groups(left, matrices, groups.ends, out, adds, left_index=index, out_index=out_index)

    shape = groups.result_count(x), weight.shape[1 if transposed else 2]
    out = x.new_zeros(shape, dtype=torch.float32) if groups.gives_tokens else x.new_empty(shape)
    x = x if transposed else groups.in_weight_order(x)
    multiply(x, weight, groups.gives_tokens, groups.tokens_to_gather())
    if second is not None:
        multiply(*second, True, None)
    return (groups.in_result_order(out) if transposed else out).to(x.dtype)


# The weight gradient is PyTorch's, which needs padded groups to be fast on a CPU with bf16 instructions.
MATMULS = replace(gathering(multiply_groups), takes_any_count=False)
