"""Which form of each hot operation runs."""

from dataclasses import dataclass

from megatron_pp.config.schema.identity import same_curve
from megatron_pp.config.schema.keys import NonNegative
from megatron_pp.config.schema.origins import Section

AUTO = "auto"


@dataclass(kw_only=True)
class KernelsConfig(Section):
    """A name pins that kernel, which must then pass its check. auto takes the fastest right one at each shape."""

    # Attention
    attention: str = same_curve(AUTO)
    """On a GPU flash4, flash3, cudnn or flash2; on a CPU native or tiled; anywhere masked."""
    delta_rule: str = same_curve(AUTO)
    """Linear attention and its convolution: on a GPU fla; on a CPU native; anywhere chunked."""

    # Dense matmuls
    linear: str = same_curve(AUTO)
    """The forward and the input's gradient of linears, adapters and the head: torch is the only kernel."""
    weight_gradient: str = same_curve(AUTO)
    """Adds a linear's weight gradient to fp32: addmm or rounded."""
    fp8_linear: str = same_curve(AUTO)
    """With fp8, the dense linears: torch or transformer_engine."""

    # Experts
    grouped: str = same_curve(AUTO)
    """Matmuls of routed experts and their adapters: quack, triton, native, grouped_mm or loop."""
    grouped_weight_gradient: str = same_curve(AUTO)
    """Adds the weight gradients of routed experts to fp32: quack, triton, grouped_mm or loop."""
    fused_experts: str = same_curve(AUTO)
    """The experts' two matmuls that also do SwiGLU and its derivative: quack, triton or plain."""
    fp8_grouped: str = AUTO
    """With fp8, the routed experts: torch, triton, or bf16 to leave them out."""

    # Norm, loss and optimizer
    norm: str = same_curve(AUTO)
    """RMSNorm: torch, apex or plain."""
    loss: str = same_curve(AUTO)
    """The softmax of cross-entropy: triton, compiled or eager."""
    update: str = same_curve(AUTO)
    """AdamW: triton, torch, apex or plain."""

    # Autotuning
    tuning_seconds: NonNegative = same_curve(60.0)
    """The most that autotuning adds to a first start on GPUs. With 0, each operation takes its first right kernel."""
