"""The shapes, dtypes and device of a run, at which its kernels are chosen, checked and timed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class DeltaSizes(NamedTuple):
    """Those of the gated delta rule."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    @property
    def channels(self) -> int:
        """The features of q, k and v together."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


class Shapes(NamedTuple):
    """The sizes of one micro-batch's operations on one rank. They are the same on every rank of a job."""

    dtype: torch.dtype
    stream_dtype: torch.dtype
    """The dtype of the residual stream."""
    batch: int
    seq_len: int
    """The length that attention sees: the whole sequence, even where ranks split it elsewhere."""
    heads: int
    query_groups: int
    head_dim: int
    window: int | None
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
    trained_expert_linears: tuple[tuple[int, int], ...]
    fp8_linears: tuple[tuple[int, int], ...]
    """Those of `linears` that multiply in FP8 if the run does."""
    delta_rules: tuple[DeltaSizes, ...]
    """Empty in a model without linear attention."""
    value_dim: int | None = None
    """The width of attention's values. None is `head_dim`."""
    has_z_loss: bool = False


class Problem(NamedTuple):
    shapes: Shapes
    device: torch.device
    compile: Callable[[Callable[..., Any]], Callable[..., Any]] | None
    """Compiles a function as the run would. None where the run does not generate code."""
