"""Defines the kernel table, which lists every hot operation and the kernels that can perform it.

Each operation has a module here, with its rows and its correctness check. A new kernel is one row.
"""

from megatron_pp.autotune.table import attention, delta_rule, experts, fp8, linear, loss, norm, update
from megatron_pp.autotune.table.rows import Operation

TABLE: dict[str, Operation] = {
    "attention": attention.ATTENTION,
    "delta_rule": delta_rule.DELTA_RULE,
    "linear": linear.LINEAR,
    "fused_experts": experts.FUSED_EXPERTS,
    "grouped": experts.GROUPED,
    "weight_gradient": linear.WEIGHT_GRADIENTS,
    "grouped_weight_gradient": experts.GROUPED_WEIGHT_GRADIENTS,
    "fp8_linear": fp8.FP8_LINEAR,
    "fp8_grouped": fp8.FP8_GROUPED,
    "norm": norm.NORM,
    "loss": loss.LOSS,
    "update": update.UPDATE,
}
