"""Wraps cuDNN's fused attention as a `Backend`, by two routes that work on every supported torch.

`FRONTEND` calls the packed kernel through nvidia-cudnn-frontend, and has sliding windows. `OPERATOR` needs only
PyTorch. It gives long documents to PyTorch's 4-D operator, and short ones to FlashAttention 2.

PyTorch's own packed operator is not used. Before torch 2.14 its backward writes past a buffer, and since then it takes
documents x heads x longest x width in fp32, which is tens of gigabytes for a pack with many documents.

cuDNN compiles a plan for each shape, in about a second. Both routes pad their calls to a few shapes.
"""

import functools
import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from megatron_pp.device.accelerator import to_device
from megatron_pp.errors import MegatronPPError
from megatron_pp.kernels.attention.backend import Backend, Spans, add_sinks, common_widths, padded
from megatron_pp.kernels.attention.bounded_workspace import (
    MOST_DOCUMENTS,
    MOST_WORKSPACE_BYTES,
    Piece,
    Workspace,
    bounded,
    by_documents,
    by_heads,
)
from megatron_pp.kernels.attention.flash_attention import FLASH2
from megatron_pp.utils import torch_internals

PLANNED_DOCUMENTS = 16, 64, MOST_DOCUMENTS
"""The document counts for which the packed kernel has a plan. A call is padded with empty documents."""
LONG_DOCUMENT = 2048
"""The length from which a document keeps a GPU busy in a call of its own."""

_SHORTEST_PLAN = 256  # PyTorch keeps lengths of up to 128 away from these kernels
_LENGTHS_IN_AN_OCTAVE = 4
_ALIGNMENT = 8  # elements, or 16 bytes


def cudnn_workspace(heads: int, groups: int, key_dim: int, value_dim: int) -> Workspace:
    """Estimates the workspace of cuDNN's backward.

    It sums the queries' gradient in fp32. With grouped-query attention, each head has its own gradients of k and v.
    """
    return Workspace(4 * heads * (key_dim + 1 + (key_dim + value_dim if groups < heads else 0)))


class Operand(NamedTuple):
    """The memory layout of a [tokens, heads, width] tensor."""

    heads: int
    width: int
    token_stride: int
    head_stride: int
    dtype: torch.dtype


class Call(NamedTuple):
    """The key of a plan of the packed kernel: all that the plan depends on, except the number of documents."""

    device: torch.device
    tokens: int
    window: int
    has_sinks: bool
    operands: tuple[Operand, ...]
    """The layouts of q, k, v, the output and the log-sum-exp.

    A backward adds those of the gradients of the output, q, k and v.
    """


def packed_graph(call: Call, documents: int, **target: Any) -> Any:
    """Returns the frontend's validated graph, for a `handle` or an `sm_version`.

    Its uids number the operands, then the offsets of each one's documents, then the lengths twice, then any sinks.
    """
    import cudnn

    graph = cudnn.pygraph(
        io_data_type=cudnn.data_type.BFLOAT16,
        intermediate_data_type=cudnn.data_type.FLOAT,
        compute_data_type=cudnn.data_type.FLOAT,
        **target,
    )
    uids, longest = itertools.count(1), max(_SHORTEST_PLAN, -(-call.tokens // 128) * 128)

    def column(length: int, dtype: torch.dtype) -> Any:
        return graph.tensor(dim=[length, 1, 1, 1], stride=[1, 1, 1, 1], data_type=dtype, uid=next(uids))

    layouts = [
        {
            "dim": [documents, heads, longest, width],
            "stride": [longest * token_stride, head_stride, token_stride, 1],
            "data_type": dtype,
            "uid": next(uids),
        }
        for heads, width, token_stride, head_stride, dtype in call.operands
    ]
    offsets = [column(documents + 1, torch.int64) for _ in layouts]
    options = {
        "attn_scale": call.operands[0].width ** -0.5,
        "use_padding_mask": True,
        "seq_len_q": column(documents, torch.int32),
        "seq_len_kv": column(documents, torch.int32),
        "diagonal_band_left_bound": call.window or None,
        "diagonal_band_right_bound": 0,
    }
    if call.has_sinks:
        heads = call.operands[0].heads
        options["sink_token"] = graph.tensor(
            dim=[1, heads, 1, 1], stride=[heads, 1, 1, 1], data_type=torch.float32, uid=next(uids)
        )
    names = ("q", "k", "v") if len(layouts) == 5 else ("q", "k", "v", "o", "stats", "dO")
    inputs = {name: graph.tensor(**layout) for name, layout in zip(names, layouts, strict=False)}
    if "dO" in inputs:  # without the totals, its sums would have room for `longest` tokens in every document
        totals = {"max_total_seq_len_q": call.tokens, "max_total_seq_len_kv": call.tokens}
        outputs = graph.sdpa_backward(**inputs, **totals, **options)
    else:
        outputs = graph.sdpa(**inputs, generate_stats=True, **options)
    for output, layout in zip(outputs, layouts[len(inputs) :], strict=True):
        output.set_output(True).set_dim(layout["dim"]).set_stride(layout["stride"]).set_uid(layout["uid"])
        output.set_data_type(layout["data_type"])
    for tensor, document_offsets in zip((*inputs.values(), *outputs), offsets, strict=True):
        tensor.set_ragged_offset(document_offsets)
    graph.validate()
    return graph


class Plan:
    """A compiled graph of the packed kernel in one direction. A tensor's uid is its place among `run`'s buffers."""

    def __init__(self, call: Call, documents: int) -> None:
        import cudnn

        self._handle, self._lock = _handle_of(call.device)
        self._documents, self._graph = documents, packed_graph(call, documents, handle=self._handle)
        self._graph.build_operation_graph()
        self._graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        self._graph.deselect_workspace_greater_than(MOST_WORKSPACE_BYTES)
        self._graph.check_support()
        self._graph.build_plans()
        self.workspace_bytes = self._graph.get_workspace_size()
        if self.workspace_bytes > MOST_WORKSPACE_BYTES:  # the filter above does not count the frontend's own share
            raise MegatronPPError(
                f"cuDNN asks for {self.workspace_bytes / 1e9:.1f} GB of workspace for attention over {call.tokens:,} "
                "tokens",
                advice="choose another kernel in model_cfg.kernels.attention",
            )
        self._token_strides = to_device(torch.tensor([[each.token_stride] for each in call.operands]), call.device)

    def run(self, operands: Sequence[Tensor], sinks: Tensor | None, spans: Spans) -> None:
        import cudnn

        # One start more than is read makes their count even, so that every row of the offsets is aligned.
        starts = pad(spans.starts, (0, self._documents + 1 - spans.documents), value=spans.bounds[-1])
        offsets = (self._token_strides * starts)[:, :-1, None, None, None]
        lengths = starts[:-1].diff().view(-1, 1, 1, 1)
        buffers = [*operands, *offsets, lengths, lengths, *([] if sinks is None else [sinks.clone().view(1, -1, 1, 1)])]
        workspace = starts.new_empty(max(1, self.workspace_bytes), dtype=torch.uint8)
        with self._lock:
            cudnn.set_stream(handle=self._handle, stream=torch.cuda.current_stream(starts.device).cuda_stream)
            self._graph.execute(dict(enumerate(buffers, start=1)), workspace, handle=self._handle)


@functools.cache
def _handle_of(_device: torch.device) -> tuple[Any, threading.Lock]:
    """Returns a handle for the current GPU, and its lock: forwards and backwards run on different threads."""
    import cudnn

    return cudnn.create_handle(), threading.Lock()


@functools.lru_cache(maxsize=64)
def plans_for(call: Call) -> dict[int, Plan]:
    """Builds the plans for every count of documents at once, so that no later pack has to wait for one."""
    return {documents: Plan(call, documents) for documents in PLANNED_DOCUMENTS}


def _run_packed(operands: Sequence[Tensor], sinks: Tensor | None, spans: Spans) -> None:
    layouts = tuple(
        Operand(each.size(1), each.size(2), each.stride(0), each.stride(1), each.dtype) for each in operands
    )
    plans = plans_for(Call(spans.starts.device, spans.capacity, spans.window, sinks is not None, layouts))
    plans[next(count for count in PLANNED_DOCUMENTS if count >= spans.documents)].run(operands, sinks, spans)


def _at_capacity(tensor: Tensor, spans: Spans) -> Tensor:
    """Pads a tensor to the pack's token count, since a plan may read that far, in a layout that cuDNN accepts.

    A piece of a pack is copied with its strides, so that it needs no plan of its own.
    """
    (tokens, heads, width), (token_stride, head_stride, last_stride) = tensor.shape, tensor.stride()
    is_ordered = last_stride == 1 and head_stride >= width and token_stride >= heads * head_stride
    is_aligned = not any(each % _ALIGNMENT for each in (token_stride, head_stride, int(tensor.storage_offset())))
    if is_ordered and is_aligned and tokens == spans.capacity:
        return tensor
    strides = tensor.stride() if is_ordered and is_aligned else (heads * width, width, 1)
    return _filled(tensor.new_empty_strided((spans.capacity, heads, width), strides), tensor)


def _filled(whole: Tensor, first_rows: Tensor) -> Tensor:
    whole[: len(first_rows)] = first_rows
    if len(first_rows) < len(whole):
        whole[len(first_rows) :] = 0
    return whole


def _frontend_takes_sinks() -> bool:
    import cudnn

    return tuple(map(int, cudnn.__version__.split(".")[:2])) >= (1, 21)


def _packed_forward(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, spans: Spans) -> tuple[Tensor, Tensor]:
    if sinks is not None and not _frontend_takes_sinks():
        return add_sinks(*_packed_forward(q, k, v, None, spans), sinks)
    out = q.new_empty((spans.capacity, q.shape[1], v.shape[2]))
    lse = q.new_empty((spans.capacity, q.shape[1], 1), dtype=torch.float32)
    _run_packed([*(_at_capacity(each, spans) for each in (q, k, v)), out, lse], sinks, spans)
    return _first_rows(out, len(q)), lse[: len(q), :, 0].T.contiguous()


def _packed_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, _sinks: None, out: Tensor, lse: Tensor, spans: Spans
) -> Sequence[Tensor]:
    # With the heads outermost, as we keep the log-sum-exp, release 1.18 would allocate too little workspace.
    by_token = _filled(lse.new_empty((spans.capacity, len(lse), 1)), lse.T[..., None])
    *inputs, grad = (_at_capacity(each, spans) for each in (q, k, v, out, grad))
    grads = [each.new_empty(each.shape) for each in inputs[:3]]
    _run_packed([*inputs, by_token, grad, *grads], None, spans)
    return [_first_rows(each, len(q)) for each in grads]


def _first_rows(tensor: Tensor, count: int) -> Tensor:
    """Returns the first rows as a copy. As views, the results of each piece would hold a whole pack's memory."""
    return tensor if len(tensor) == count else tensor[:count].clone()


FRONTEND = padded(bounded(Backend(_packed_forward, _packed_backward), cudnn_workspace), common_widths)


def _batched(spans: Spans, *tensors: Tensor) -> list[Tensor]:
    """Turns documents of one length into [documents, heads, planned length, width].

    A lone document is padded with zeros. They come last, so a causal mask hides them from all its queries.
    """
    length = spans.bounds[1]
    step = max(1, (1 << length.bit_length() - 1) // _LENGTHS_IN_AN_OCTAVE)
    padding = min(-length % step, spans.capacity - spans.bounds[-1])
    whole = (pad(each, (0, 0, 0, 0, 0, padding)) if padding else each for each in tensors)
    return [each.unflatten(0, (spans.documents, -1)).transpose(1, 2) for each in whole]


def _unbatched(tensor: Tensor, spans: Spans) -> Tensor:
    return tensor.transpose(1, 2).flatten(0, 1)[: spans.bounds[-1]]


def _dense_forward(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, spans: Spans) -> tuple[Tensor, Tensor]:
    out, lse = torch_internals.cudnn_attention_forward(*_batched(spans, q, k, v))
    return add_sinks(_unbatched(out, spans), _unbatched(lse, spans)[..., 0].T, sinks)


def _dense_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, _sinks: None, out: Tensor, lse: Tensor, spans: Spans
) -> Sequence[Tensor]:
    # PyTorch's key for a plan leaves out the strides of the output and its gradient, so these must never vary.
    grad, q, k, v, out, lse = _batched(spans, grad.contiguous(), q, k, v, out.contiguous(), lse.T[..., None])
    lse = lse.clone(memory_format=torch.contiguous_format)
    grads = torch_internals.cudnn_attention_backward(grad, q, k, v, out, lse)
    return [_unbatched(each, spans) for each in grads]


_DENSE = padded(by_heads(Backend(_dense_forward, _dense_backward), cudnn_workspace), common_widths)


def _long_and_short(_q: Tensor, _v: Tensor, spans: Spans) -> Iterator[Piece]:
    """Yields the pieces of a pack: long documents for the 4-D operator, and short ones for FlashAttention 2.

    A pack whose documents all have the same length goes to the 4-D operator in one call.
    """
    if spans.window:
        raise ValueError("PyTorch's cuDNN operator has no sliding window")
    lengths = [end - start for start, end in itertools.pairwise(spans.bounds)]
    if min(lengths) == max(lengths) >= _SHORTEST_PLAN:
        yield 0, len(lengths), _DENSE
        return
    first = 0
    for number, length in enumerate(lengths):
        if length >= LONG_DOCUMENT:
            if first < number:
                yield first, number, FLASH2
            yield number, number + 1, _DENSE
            first = number + 1
    if first < len(lengths):
        yield first, len(lengths), FLASH2


OPERATOR = by_documents(_long_and_short)
