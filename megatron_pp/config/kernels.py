"""Configures which kernel runs each performance-critical operation."""

from dataclasses import dataclass

from megatron_pp.config.schema.identity import same_curve
from megatron_pp.config.schema.keys import NonNegative
from megatron_pp.config.schema.origins import Section

AUTO = "auto"


@dataclass(kw_only=True)
class KernelsConfig(Section):
    """Each key selects the kernel of one operation.

    A kernel's name pins that kernel, which must then pass its correctness check. auto lets autotuning take the fastest
    correct kernel at each shape.
    """

    # Attention
    attention: str = same_curve(AUTO)
    """The attention kernel: on a GPU flash4, flash3, cudnn or flash2; on a CPU native or tiled; anywhere masked."""
    delta_rule: str = same_curve(AUTO)
    """The kernel of linear attention (the gated delta rule) and its convolution: on a GPU fla; on a CPU native;
    anywhere chunked."""

    # Dense matmuls
    linear: str = same_curve(AUTO)
    """The GEMM for the forward pass and the input gradient of linear layers, adapters and the head. torch is the only
    kernel."""
    weight_gradient: str = same_curve(AUTO)
    """The kernel that accumulates a linear layer's weight gradient in fp32: addmm or rounded."""
    fp8_linear: str = same_curve(AUTO)
    """The FP8 GEMM of dense linear layers, when fp8 is on: torch or transformer_engine."""

    # Experts
    grouped: str = same_curve(AUTO)
    """The grouped GEMM of routed experts and their adapters: quack, triton, native, grouped_mm or loop."""
    grouped_weight_gradient: str = same_curve(AUTO)
    """The kernel that accumulates the weight gradients of routed experts in fp32: quack, triton, grouped_mm or loop."""
    fused_experts: str = same_curve(AUTO)
    """The kernel that fuses SwiGLU and its derivative into the experts' two GEMMs: quack, triton or plain."""
    fp8_grouped: str = AUTO
    """The FP8 grouped GEMM of routed experts, when fp8 is on: torch or triton, or bf16 to keep the experts out of
    FP8."""

    # Norm, loss and optimizer
    norm: str = same_curve(AUTO)
    """The RMSNorm kernel: torch, apex or plain."""
    loss: str = same_curve(AUTO)
    """The softmax kernel of the cross-entropy loss: triton, compiled or eager."""
    update: str = same_curve(AUTO)
    """The AdamW kernel: triton, torch, apex or plain."""

    # Autotuning
    tuning_seconds: NonNegative = same_curve(60.0)
    """The most seconds that autotuning adds to a first start on GPUs. With 0, each operation takes its first correct
    kernel."""
