"""Describes the shapes, dtypes and device of a run, at which the autotuner checks and times its kernels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

FORWARD, BACKWARD, WEIGHT_GRADIENT = "forward", "backward", "weight gradient"
"""The directions of an operation. A matmul's `BACKWARD` gives the gradient of its input."""
WHOLE = ""
"""The direction of an operation whose forward and backward must come from the same kernel."""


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
        """Returns the number of features of q, k and v together."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


class GroupedShape(NamedTuple):
    """The shape of one grouped GEMM of the experts or their adapters.

    The flags are those of the forward's `Groups`; see moe/routes.py.
    """

    outputs: int
    inputs: int
    takes_tokens: bool = False
    gives_tokens: bool = False
    interleaves: bool = False
    rank: int = 0
    """The total rank of the LoRA adapters whose matmul the kernel adds to its own, or 0 if there are none."""


class FusedExpertsShape(NamedTuple):
    """The shape of an experts' GEMM that has the activation, or its derivative, fused into its epilogue."""

    hidden: int
    ffn: int
    has_bias: bool = False
    limit: float | None = None
    """The limit of gpt-oss's clamped SwiGLU."""
    rank: int = 0
    """The total rank of the LoRA adapters, as in `GroupedShape`."""


class Shapes(NamedTuple):
    """The sizes of one micro-batch's operations on one rank. They are the same on every rank of a job."""

    dtype: torch.dtype
    hidden_state_dtype: torch.dtype
    """The dtype of the hidden states between layers."""
    batch: int
    seq_len: int
    """The length that attention sees, which is the whole sequence even under sequence or context parallelism."""
    attentions: tuple[AttentionShape, ...]
    tokens: int
    """The number of rows that a dense linear multiplies."""
    norm_widths: tuple[int, ...]
    linears: tuple[tuple[int, int], ...]
    """The (output width, input width) of each linear in a block."""
    trained_linears: tuple[tuple[int, int], ...]
    """The shapes of the matrices that get a gradient: those linears, or under LoRA their adapters."""
    vocab: int
    """The size of this rank's shard of the vocabulary."""
    splits_vocab: bool
    """Whether tensor parallelism shards the vocabulary."""
    experts: int
    """The number of routed experts on this rank."""
    top_k: int
    expert_rows: int
    """The number of rows that a grouped GEMM multiplies: one for each token and chosen expert."""
    expert_linears: tuple[tuple[int, int], ...]
    grouped: tuple[tuple[GroupedShape, str], ...]
    """The shape and direction of each grouped GEMM that is not in `fused_experts`."""
    fused_experts: tuple[tuple[FusedExpertsShape, str], ...]
    """The shape and direction of each GEMM with a fused activation. It is empty if the activation runs separately."""
    fp8_linears: tuple[tuple[int, int], ...]
    """The shapes among `linears` that multiply in FP8 if the run uses FP8."""
    delta_rules: tuple[DeltaSizes, ...]
    """The sizes of each kind of linear-attention layer, if the model has any."""
    has_z_loss: bool = False
    fp8_recipe: str | None = None


class Problem(NamedTuple):
    """A run's shapes on its device. The autotuner narrows it to one `shape` and `direction` of one operation."""

    shapes: Shapes
    device: torch.device
    compile: Callable[[Callable[..., Any]], Callable[..., Any]] | None
    """A function that compiles its argument as the run would, or None if the run generates no code."""
    shape: Any = None
    direction: str = WHOLE
