"""The shapes, dtypes and device of a run, at which its kernels are chosen, checked and timed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch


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


class Problem(NamedTuple):
    shapes: Shapes
    device: torch.device
    compile: Callable[[Callable[..., Any]], Callable[..., Any]] | None
    """Compiles a function as the run would. None where the run does not generate code."""
