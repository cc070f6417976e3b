"""The routed experts' activations. Each takes [rows, 2 * width] and a gate for each row, and gives [rows, width].

Gating before the experts' last product rather than after it is the same, and its output then need not be kept.
"""

from torch import Tensor
from torch.nn.functional import silu

CLAMPED_SWIGLU_SLOPE = 1.702  # x * sigmoid(1.702 x) is close to GELU


def gated_swiglu(gate_up: Tensor, gates: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return (silu(gate) * up * gates[:, None]).to(gate_up.dtype)


def gated_clamped_swiglu(gate_up: Tensor, gates: Tensor, limit: float) -> Tensor:
    """gpt-oss's. Its gate and up features alternate."""
    gate, up = gate_up.unflatten(-1, (-1, 2)).unbind(-1)
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return (gate * (CLAMPED_SWIGLU_SLOPE * gate).sigmoid() * (up + 1) * gates[:, None]).to(gate_up.dtype)
