"""The shapes, dtypes and device of a run, at which its kernels are checked, timed and chosen."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

FORWARD, BACKWARD, WEIGHT_GRADIENT = "forward", "backward", "weight gradient"
"""The directions of an operation. A matmul's `BACKWARD` gives the gradient of its input."""
WHOLE = ""
"""Stands for the direction of an operation that one kernel must perform in all its directions."""


class AttentionShape(NamedTuple):
    """The heads that one rank's attention kernel is given in one kind of layer."""

    heads: int
    query_groups: int
    key_dim: int
    value_dim: int
    window: int | None = None
    has_sinks: bool = False


class DeltaSizes(NamedTuple):
    """The sizes of the gated delta rule."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    @property
    def channels(self) -> int:
        """The features of q, k and v together."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


class GroupedShape(NamedTuple):
    """One grouped matmul of the experts or their adapters. The flags are those of the forward's `Groups`."""

    outputs: int
    inputs: int
    takes_tokens: bool = False
    gives_tokens: bool = False
    interleaves: bool = False
    rank: int = 0
    """The stacked rank of the adapters whose term the kernel adds to its own, or 0."""


class FusedExpertsShape(NamedTuple):
    """The experts' matmul that has the activation, or its derivative, in its epilogue."""

    hidden: int
    ffn: int
    has_bias: bool = False
    limit: float | None = None
    """The limit of gpt-oss's clamped SwiGLU."""
    rank: int = 0
    """As in `GroupedShape`."""


class Shapes(NamedTuple):
    """The sizes of one micro-batch's operations on one rank. They are the same on every rank of a job."""

    dtype: torch.dtype
    hidden_state_dtype: torch.dtype
    """The dtype of the residual stream."""
    batch: int
    seq_len: int
    """The length that attention sees: the whole sequence, even where ranks split it elsewhere."""
    attentions: tuple[AttentionShape, ...]
    tokens: int
    """Rows that a dense linear multiplies."""
    norm_widths: tuple[int, ...]
    linears: tuple[tuple[int, int], ...]
    """The (output width, input width) of each linear in a block."""
    trained_linears: tuple[tuple[int, int], ...]
    """The shapes of the matrices that get a gradient: those linears, or under LoRA their adapters."""
    vocab: int
    splits_vocab: bool
    experts: int
    top_k: int
    expert_rows: int
    expert_linears: tuple[tuple[int, int], ...]
    grouped: tuple[tuple[GroupedShape, str], ...]
    """Each grouped matmul that is not in `fused_experts`, with its direction."""
    fused_experts: tuple[tuple[FusedExpertsShape, str], ...]
    """Empty if the experts' activation is a pass of its own."""
    fp8_linears: tuple[tuple[int, int], ...]
    """Those of `linears` that multiply in FP8 if the run does."""
    delta_rules: tuple[DeltaSizes, ...]
    """Empty in a model without linear attention."""
    has_z_loss: bool = False
    fp8_recipe: str | None = None


class Problem(NamedTuple):
    """A run's shapes on its device. The autotuner narrows it to one `shape` and `direction` of one operation."""

    shapes: Shapes
    device: torch.device
    compile: Callable[[Callable[..., Any]], Callable[..., Any]] | None
    """Compiles a function as the run would. None where the run does not generate code."""
    shape: Any = None
    direction: str = WHOLE
