"""Calls attention on tensors that have no values, and finds the workspace of its largest call to a library."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_pp.kernels.attention import cudnn_attention
from megatron_pp.kernels.attention.backend import Backend, Spans
from megatron_pp.kernels.attention.bounded_workspace import WorkspaceOf, bounded
from megatron_pp.kernels.attention.flash_attention import load_flash4
from megatron_pp.kernels.attention.registry import backend_named
from megatron_pp.kernels.problem import BACKWARD, FORWARD, AttentionShape


def call_flash4(name: str, shape: AttentionShape, direction: str, lengths: list[int]) -> int:
    """Has the library compile the named kernel. Returns the largest workspace that a call allocated."""
    library, workspaces = load_flash4(), []
    entry = "_flash_attn_fwd" if direction == FORWARD else "_flash_attn_bwd"
    original = getattr(library, entry)

    def counted(*args: Any, **kwargs: Any) -> Sequence[Tensor | None]:
        with _Allocations() as allocations:
            results = original(*args, **kwargs)
        workspaces.append(allocations.peak - sum(each.nbytes for each in results if each is not None))
        return results

    counted.__dict__ = original.__dict__  # the library keeps its compiled kernels there
    with mock.patch.object(library, entry, counted), FakeTensorMode():
        _call(backend_named(name), shape, direction, lengths, torch.device("cuda", 0))
    return max(workspaces)


def validate_cudnn(shape: AttentionShape, direction: str, lengths: list[int], target: int) -> None:
    """Has cuDNN's frontend validate the graph of each call, which is as far as it gets without a GPU."""

    def plan(call: cudnn_attention.Call, documents: int) -> Any:
        cudnn_attention.packed_graph(call, documents, sm_version=target)
        return mock.Mock()

    cudnn_attention.plans_for.cache_clear()
    with mock.patch.object(cudnn_attention, "Plan", plan):
        _call(cudnn_attention.FRONTEND, shape, direction, lengths, torch.device("meta"))


def workspace_by_formula(formula: WorkspaceOf, shape: AttentionShape, lengths: list[int]) -> int:
    """Splits a backward into the calls that such a library would get, and returns their largest workspace."""
    workspaces = []

    def backward(_grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Sequence[Tensor]:
        per_token, per_document = formula(q.shape[1], k.shape[1], q.shape[2], v.shape[2])
        workspaces.append(per_token * rest[-1].capacity + per_document * (rest[-1].documents + 1))
        return q, k, v

    _call(bounded(Backend(mock.Mock(), backward), formula), shape, BACKWARD, lengths, torch.device("meta"))
    return max(workspaces)


def _call(backend: Backend, shape: AttentionShape, direction: str, lengths: list[int], device: torch.device) -> None:
    bounds = [0, *itertools.accumulate(lengths)]
    tokens = bounds[-1]

    def empty(*sizes: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.empty(sizes, dtype=dtype, device=device)

    spans = Spans(empty(len(bounds), dtype=torch.int32), bounds, shape.window or 0, tokens)
    q, k = empty(tokens, shape.heads, shape.key_dim), empty(tokens, shape.query_groups, shape.key_dim)
    v = empty(tokens, 2 * shape.query_groups, shape.value_dim)[:, : shape.query_groups]  # as a fused projection's view
    sinks = empty(shape.heads, dtype=torch.float32) if shape.has_sinks else None
    if direction == FORWARD:
        backend.forward(q, k, v, sinks, spans)
    else:
        sinks = sinks if backend.differentiates_sinks else None
        out, lse = empty(tokens, shape.heads, shape.value_dim), empty(shape.heads, tokens, dtype=torch.float32)
        backend.backward(torch.empty_like(out), q, k, v, sinks, out, lse, spans)


class _Allocations(TorchDispatchMode):
    """Follows the bytes of the tensors that are made inside it, and keeps their peak."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = self._live = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and op._schema.returns[0].alias_info is None:
            self._add(result.nbytes)
            weakref.finalize(result.untyped_storage(), self._add, -result.nbytes)
        return result

    def _add(self, count: int) -> None:
        self._live += count
        self.peak = max(self.peak, self._live)
