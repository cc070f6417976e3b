"""Hands a stage's layers the kernels that were chosen for them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megatron_pp.kernels import grouped, matmul
from megatron_pp.kernels.products import Products
from megatron_pp.model.attention_core import AttentionCore
from megatron_pp.model.decoder import Decoder
from megatron_pp.model.delta_core import DeltaCore
from megatron_pp.model.layers import GroupedLinear, Linear, RMSNorm


def use_kernels(stage: Decoder, kernels: Mapping[str, Any]) -> None:
    """`kernels` is by operation. Adapters, the head and linears without `takes_fp8` never multiply in FP8."""
    dense = kernels.get("linear", matmul.PRODUCTS)
    dense = replace(dense, add_weight_gradient=kernels.get("weight_gradient", dense.add_weight_gradient))
    routed = kernels.get("grouped", grouped.GROUPED_MM)
    routed = replace(routed, add_weight_gradient=kernels.get("grouped_weight_gradient", routed.add_weight_gradient))
    in_blocks = {
        Linear: _adding_with(kernels.get("fp8_linear") or dense, matmul.PRODUCTS, dense.add_weight_gradient),
        GroupedLinear: _adding_with(
            kernels.get("fp8_grouped") or routed, grouped.GROUPED_MM, routed.add_weight_gradient
        ),
    }
    of_layers = set(stage.layers.modules())
    for module in stage.modules():
        if isinstance(module, Linear):
            takes_fp8 = module.takes_fp8 and module in of_layers and not module.is_adapter
            module.products = in_blocks[Linear] if takes_fp8 else dense
        elif isinstance(module, GroupedLinear):
            module.products = routed if module.is_adapter else in_blocks[GroupedLinear]
        elif isinstance(module, RMSNorm):
            module.kernel = kernels["norm"]
        elif isinstance(module, AttentionCore):
            module.kernel = kernels["attention"]
        elif isinstance(module, DeltaCore):
            module.kernel = kernels["delta_rule"]
    if stage.has_head:
        stage.cross_entropy.softmax = kernels["loss"]
        stage.cross_entropy.products = dense


def _adding_with(products: Products, usual: Products, chosen: Any) -> Products:
    """Puts the chosen weight gradient in place of the usual one. Products with one of their own keep that."""
    is_usual = products.add_weight_gradient is usual.add_weight_gradient
    return replace(products, add_weight_gradient=chosen) if chosen and is_usual else products
