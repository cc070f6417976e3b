"""Assigns to each module of a stage the kernels that autotuning chose for its shapes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megatron_pp.kernels.attention.packed_attention import AttentionKernel
from megatron_pp.kernels.delta_rule.gated_delta_rule import DeltaKernel
from megatron_pp.kernels.linear import matmul
from megatron_pp.kernels.linear.matmul import Matmuls
from megatron_pp.kernels.moe import grouped_gemm
from megatron_pp.kernels.moe.fused_experts import FusedKernel
from megatron_pp.kernels.problem import BACKWARD, FORWARD, WEIGHT_GRADIENT
from megatron_pp.kernels.selection import Winners
from megatron_pp.model.decoder import Decoder
from megatron_pp.model.mixers.attention_core import AttentionCore
from megatron_pp.model.mixers.delta_core import DeltaCore
from megatron_pp.model.modules.layers import Linear, RMSNorm
from megatron_pp.model.moe.expert_matmuls import ByDirection, fused_matmuls, grouped_matmuls
from megatron_pp.model.moe.experts import Experts


def use_kernels(stage: Decoder, kernels: Mapping[str, Winners], tp: int, cp: int) -> None:
    """Sets the kernels of every module in `stage`. `kernels` maps each operation to autotuning's choices.

    LoRA adapters, the head and linears without `takes_fp8` never multiply in FP8.
    """
    inside_layers = set(stage.layers.modules())
    for module in stage.modules():
        if isinstance(module, Linear):
            shape = tuple(module.weight.shape)
            module.matmuls = _dense_matmuls(kernels, shape)
            if "fp8_linear" in kernels and module.takes_fp8 and module in inside_layers and not module.is_adapter:
                module.matmuls = kernels["fp8_linear"].of(shape)
        elif isinstance(module, Experts):
            _use_expert_kernels(module, kernels)
        elif isinstance(module, RMSNorm):
            module.kernel = kernels["norm"].of(len(module.weight))
        elif isinstance(module, AttentionCore):
            forward, backward = (kernels["attention"].of(module.shape_on(tp, cp), each) for each in (FORWARD, BACKWARD))
            module.kernel = AttentionKernel(forward.forward, backward.backward)
        elif isinstance(module, DeltaCore):
            sizes = module.sizes_of_rank(tp, cp)
            forward, backward = (kernels["delta_rule"].of(sizes, each) for each in (FORWARD, BACKWARD))
            module.kernel = DeltaKernel(forward.forward, backward.backward)
    if stage.has_head:
        stage.cross_entropy.softmax = kernels["loss"].first
        stage.cross_entropy.matmuls = stage.head.matmuls


def _dense_matmuls(kernels: Mapping[str, Winners], shape: tuple[int, ...]) -> Matmuls:
    matmuls = kernels["linear"].of(shape) if "linear" in kernels else matmul.MATMULS
    if "weight_gradient" not in kernels:
        return matmuls
    return replace(matmuls, add_weight_gradient=kernels["weight_gradient"].of(shape))


def _use_expert_kernels(experts: Experts, kernels: Mapping[str, Winners]) -> None:
    if is_fused := "fused_experts" in kernels:
        forward, backward = (kernels["fused_experts"].of(shape, each) for each, shape in fused_matmuls(experts).items())
        experts.fused_kernel = FusedKernel(forward.activate, backward.differentiate)
    for linear, shapes in grouped_matmuls(experts, is_fused, "fp8_grouped" in kernels).items():
        linear.matmuls = _grouped_matmuls(kernels, shapes)
        in_fp8 = "fp8_grouped" in kernels and not linear.is_adapter
        if in_fp8 and (fp8 := kernels["fp8_grouped"].of(tuple(linear.weight.shape[1:]))):
            linear.matmuls = fp8


def _grouped_matmuls(kernels: Mapping[str, Winners], shapes: ByDirection) -> grouped_gemm.GroupedMatmuls:
    """Combines the kernels chosen for one linear's directions. A direction that it never runs gets PyTorch's."""

    def winner(operation: str, direction: str, unused: Any) -> Any:
        is_tuned = direction in shapes and operation in kernels
        return kernels[operation].of(shapes[direction], direction) if is_tuned else unused

    forward, backward = (winner("grouped", direction, grouped_gemm.GROUPED_MM) for direction in (FORWARD, BACKWARD))
    add = winner("grouped_weight_gradient", WEIGHT_GRADIENT, grouped_gemm.GROUPED_MM.add_weight_gradient)
    return replace(forward, input_gradient=backward.input_gradient, add_weight_gradient=add)
