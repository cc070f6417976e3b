"""What the kernels of one run are asked to do."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class Shapes(NamedTuple):
    """For one micro-batch on one rank. Every rank of a job has the same."""

    dtype: torch.dtype
    stream_dtype: torch.dtype
    batch: int
    seq_len: int
    """Of what attention sees, which is whole sequences."""
    heads: int
    query_groups: int
    head_dim: int
    window: int | None
    tokens: int
    """Rows that a dense linear multiplies."""
    norm_widths: tuple[int, ...]
    linears: tuple[tuple[int, int], ...]
    """Outputs and inputs of each linear in a block."""
    trained_linears: tuple[tuple[int, int], ...]
    """Those with a weight gradient: the same, or their adapters."""
    vocab: int
    splits_vocab: bool
    experts: int
    expert_rows: int
    expert_linears: tuple[tuple[int, int], ...]
    trained_expert_linears: tuple[tuple[int, int], ...]


class Problem(NamedTuple):
    shapes: Shapes
    device: torch.device
    compile: Callable[[Callable[..., Any]], Callable[..., Any]] | None
    """None where the run does not generate code."""
