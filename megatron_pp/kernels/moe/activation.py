"""Implements the routed experts' SwiGLU activations, multiplied by the router's gate for each row.

Each takes [rows, 2 * width] and returns [rows, width]. Applying the gate before the experts' last matmul gives the same
result as applying it after, and that matmul's output then need not be saved.
"""

from torch import Tensor
from torch.nn.functional import silu

CLAMPED_SWIGLU_SLOPE = 1.702  # x * sigmoid(1.702 x) is close to GELU


def gated_swiglu(gate_up: Tensor, gates: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return (silu(gate) * up * gates[:, None]).to(gate_up.dtype)


def gated_clamped_swiglu(gate_up: Tensor, gates: Tensor, limit: float) -> Tensor:
    """Applies the clamped SwiGLU of gpt-oss, whose gate and up features are interleaved."""
    gate, up = gate_up.unflatten(-1, (-1, 2)).unbind(-1)
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return (gate * (CLAMPED_SWIGLU_SLOPE * gate).sigmoid() * (up + 1) * gates[:, None]).to(gate_up.dtype)
