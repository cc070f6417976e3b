"""Stand-ins for the GPU libraries' attention. Each computes on the CPU what its arguments ask for, by a plain softmax.

Each also notes the workspace that the library would take for those arguments. The names of the arguments and the sizes
of the buffers are from each library's source, which is named beside them. With meta tensors they only take notes.
"""

import enum
import functools
import itertools
import sys
from types import SimpleNamespace

import torch

from megatron_pp.kernels.attention import cudnn_attention, flash_attention


def _up(number, multiple):
    return -(-number // multiple) * multiple


def _scores(q, k, window, scale=None):
    """Returns one document's masked scores, as [heads, query, key]."""
    scores = torch.einsum("qhd,khd->hqk", q.float(), k.float().repeat_interleave(q.shape[1] // k.shape[1], 1))
    distance = torch.arange(len(q))[:, None] - torch.arange(len(q))
    hidden = (distance < 0) | (distance >= (window or len(q)))
    return (scores * (scale or q.shape[2] ** -0.5)).masked_fill(hidden, -torch.inf)


def _forward(q, k, v, window, sinks=None, scale=None):
    scores = _scores(q, k, window, scale)
    lse = (scores.exp().sum(2) + (0 if sinks is None else sinks.exp()[:, None])).log()
    values = v.float().repeat_interleave(q.shape[1] // k.shape[1], 1)
    return torch.einsum("hqk,khd->qhd", (scores - lse[..., None]).exp(), values).to(q.dtype), lse


def _backward(grad, q, k, v, out, lse, window, scale=None):
    """Like the libraries, it trusts the given output and log-sum-exp."""
    leaves = [each.detach().float() for each in (q, k, v)]

    def surrogate(q, k, v):
        weights = (_scores(q, k, window, scale) - lse[..., None]).exp()
        grad_weights = torch.einsum("qhd,khd->hqk", grad.float(), v.repeat_interleave(q.shape[1] // k.shape[1], 1))
        return (weights * (grad_weights - (grad.float() * out).sum(2).T[..., None])).sum()

    with torch._C._ForceDispatchKeyGuard(*_KEYS), torch.enable_grad():  # a custom op runs below autograd
        grads = torch.autograd.grad(surrogate(*(each.requires_grad_() for each in leaves)), leaves)
    return [each.to(q.dtype) for each in grads]


_KEYS = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()


def _documents(q, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, window_size_left=-1, window_size_right=0):
    """Checks FlashAttention's arguments, and returns each document's tokens and the window."""
    assert cu_seqlens_q is cu_seqlens_k and cu_seqlens_q.dtype == torch.int32 and window_size_right == 0
    starts = cu_seqlens_q.tolist()
    assert starts[0] == 0 and starts[-1] == len(q)
    assert max_seqlen_q == max_seqlen_k >= cu_seqlens_q.diff().max() and cu_seqlens_q.diff().min() > 0
    return [slice(*pair) for pair in itertools.pairwise(starts)], window_size_left + 1


def _packed_forward(q, k, v, sinks=None, **masking):
    if q.is_meta:
        return q.new_empty(*q.shape[:2], v.shape[2]), q.new_empty(q.shape[1], len(q), dtype=torch.float32)
    documents, window = _documents(q, **masking)
    outs, lses = zip(*(_forward(q[rows], k[rows], v[rows], window, sinks) for rows in documents), strict=True)
    return torch.cat(outs), torch.cat(lses, dim=1)


def _packed_backward(grad, q, k, v, out, lse, **masking):
    assert lse.is_contiguous() and lse.shape == (q.shape[1], len(q))
    if q.is_meta:
        return [each.new_empty(each.shape) for each in (q, k, v)]
    documents, window = _documents(q, **masking)
    parts = (_backward(*(each[rows] for each in (grad, q, k, v, out)), lse[:, rows], window) for rows in documents)
    return [torch.cat(each) for each in zip(*parts, strict=True)]


def _named(starts, other_starts, longest, other_longest):
    return {
        "cu_seqlens_q": starts,
        "cu_seqlens_k": other_starts,
        "max_seqlen_q": longest,
        "max_seqlen_k": other_longest,
    }


class Libraries:
    """Puts the stand-ins in the libraries' place. The notes are what the tests read."""

    def __init__(self, monkeypatch, frontend_version="1.35.1"):
        self.workspaces = []
        """The bytes of each backward call."""
        self.plans = set()
        """All that cuDNN would have compiled, and all that FlashAttention 4's choice of a kernel would have read."""
        self.sinks_given = 0
        self.frontend_version = frontend_version
        aten = {
            "_flash_attention_forward": self._flash2_forward,
            "_flash_attention_backward": self._flash2_backward,
            "_scaled_dot_product_cudnn_attention": self._operator_forward,
            "_scaled_dot_product_cudnn_attention_backward": self._operator_backward,
        }
        for name, function in aten.items():
            monkeypatch.setattr(torch.ops.aten, name, function)
        for module in ("flash_attn_3", "flash_attn_3._C"):
            monkeypatch.setitem(sys.modules, module, SimpleNamespace())
        flash3 = SimpleNamespace(fwd=self._flash3_forward, bwd=self._flash3_backward)
        monkeypatch.setitem(vars(torch.ops), "flash_attn_3", flash3)
        flash4 = SimpleNamespace(
            _flash_attn_fwd=self._flash4_forward, _flash_attn_bwd=self._flash4_backward, _get_device_arch=lambda: 90
        )
        monkeypatch.setattr(flash_attention, "load_flash4", lambda: flash4)
        frontend = SimpleNamespace(
            __version__=frontend_version,
            pygraph=lambda **_: _Graph(self),
            set_stream=lambda handle, stream: None,
            data_type=enum.Enum("data_type", "BFLOAT16 FLOAT"),
            heur_mode=enum.Enum("heur_mode", "A FALLBACK"),
        )
        frontend.create_handle = object
        monkeypatch.setitem(sys.modules, "cudnn", frontend)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=0))
        for name in ("plans_for", "_handle_of"):  # with caches of their own, which end with the test
            cached = getattr(cudnn_attention, name)
            monkeypatch.setattr(cudnn_attention, name, functools.cache(cached.__wrapped__))

    def _flash2_forward(self, q, k, v, *lengths_and_flags, **window):
        assert lengths_and_flags[4:] == (0.0, True, False) and q.shape[2] == v.shape[2]
        return _packed_forward(q, k, v, **_named(*lengths_and_flags[:4]), **window)

    def _flash2_backward(self, grad, q, k, v, out, lse, *lengths_and_flags, **window):
        """`mha_varlen_bwd` in csrc/flash_attn/flash_api.cpp has softmax_d, dq_accum, dk_expanded and dv_expanded."""
        assert lengths_and_flags[4:6] == (0.0, True)
        (tokens, heads, width), documents = q.shape, len(lengths_and_flags[0]) - 1
        sums = 4 * (tokens + 128 * documents) * heads * (1 + _up(width, 32 if width <= 128 else 64))
        self.workspaces.append(sums + 2 * q.nbytes * (k.shape[1] != heads))
        return _packed_backward(grad, q, k, v, out, lse, **_named(*lengths_and_flags[:4]), **window)

    def _flash3_forward(self, q, k, v, is_causal, num_splits, **masking):
        assert is_causal and num_splits == 1
        return *_packed_forward(q, k, v, **masking), None, None

    def _flash3_backward(self, grad, q, k, v, out, lse, *results, is_causal, **masking):
        """`mha_bwd` in hopper/flash_api.cpp has softmax_d, softmax_lse_log2, dq_accum, dk_accum and dv_accum."""
        (tokens, heads, _), groups, documents = q.shape, k.shape[1], len(masking["cu_seqlens_q"]) - 1
        width = next(each for each in (64, 96, 128, 192, 256) if each >= max(q.shape[2], v.shape[2]))
        tiles = 128 if width <= 64 else 64, 128 if width <= 128 else 96 if width <= 192 else 80
        queries, keys = (_up(tokens + documents * tile, tile) for tile in tiles)
        self.workspaces.append(4 * (heads * queries * (2 + width) + 2 * groups * keys * width * (groups != heads)))
        assert is_causal
        for result, values in zip(results, _packed_backward(grad, q, k, v, out, lse, **masking), strict=True):
            result.copy_(values)

    def _flash4_forward(self, q, k, v, causal, return_lse, learnable_sink, pack_gqa, **masking):
        assert causal and return_lse and masking.pop("disable_scheduler_metadata")
        self._note_flash4("forward", q, v, learnable_sink, masking)
        return *_packed_forward(q, k, v, learnable_sink, **masking), None, None, None

    def _flash4_backward(self, q, k, v, out, grad, lse, causal, learnable_sink, config, **masking):
        """`_flash_attn_bwd` in flash_attn/cute/interface.py, with Blackwell's tiles, which are the larger."""
        assert causal
        self._note_flash4("backward", q, v, learnable_sink, masking)
        (tokens, heads, key_dim), (_, groups, value_dim), starts = q.shape, v.shape, len(masking["cu_seqlens_q"])
        tile = 64 if key_dim == 256 else 128
        cluster = tile * (2 if key_dim >= 128 else 1)
        queries, keys = ((tokens + starts * rows - 1) // rows * rows for rows in (128, cluster))
        sums = 4 * (heads * queries * (2 + key_dim) + groups * keys * (key_dim + value_dim) * (groups != heads))
        self.workspaces.append(sums + ((tokens // tile + 2 * starts - 1) * heads * 2 + 8) * 7 * 128)
        grads = _packed_backward(grad, q, k, v, out, lse, **masking)
        if learnable_sink is None:
            return grads
        return *grads, -((learnable_sink[:, None] - lse).exp().T[..., None] * grad * out).sum((0, 2))

    def _note_flash4(self, direction, q, v, sinks, masking):
        assert (q.shape[2], v.shape[2]) in ((192, 128), (256, 256)) or max(q.shape[2], v.shape[2]) <= 128
        self.sinks_given += sinks is not None
        self.plans.add((direction, q.shape[1:], masking["max_seqlen_q"], len(masking["cu_seqlens_q"]) - 1 > 256))

    def _operator_forward(self, q, k, v, bias, with_lse, is_causal):
        assert bias is None and with_lse and is_causal and q.ndim == 4
        self.plans.add(("forward", q.shape, q.stride(), k.stride(), v.stride()))
        if q.is_meta:
            return q.new_empty(*q.shape[:3], v.shape[3]), q.new_empty(*q.shape[:3], 1, dtype=torch.float32)
        rows = zip(*(each.transpose(1, 2) for each in (q, k, v)), strict=True)
        out, lse = map(torch.stack, zip(*(_forward(*row, window=0) for row in rows), strict=True))
        return out.transpose(1, 2), lse[..., None]

    def _operator_backward(self, grad, q, k, v, out, lse, _seed, _offset, *rest):
        assert rest == (None, None, None, q.shape[2], q.shape[2], 0.0, True)
        assert lse.shape == (*q.shape[:3], 1) and lse.is_contiguous()
        assert grad.transpose(1, 2).is_contiguous() and out.transpose(1, 2).is_contiguous()
        self.plans.add(("backward", q.shape, q.stride(), k.stride(), v.stride()))
        self.workspaces.append(_cudnn_workspace(len(q) * q.shape[2], q.shape[1], k.shape[1], q.shape[3], v.shape[3]))
        if q.is_meta:
            return [torch.empty_like(each) for each in (q, k, v)]
        rows = zip(*(each.transpose(1, 2) for each in (grad, q, k, v, out)), lse[..., 0], strict=True)
        return [torch.stack(each).transpose(1, 2) for each in zip(*(_backward(*row, 0) for row in rows), strict=True)]


def _cudnn_workspace(rows, heads, groups, key_dim, value_dim):
    """cudnn_frontend/node/scaled_dot_product_flash_attention.h: softmax_sum, dQ_accum, dK_fullhead, dV_fullhead."""
    return 4 * rows * heads * (1 + key_dim + (key_dim + value_dim) * (groups != heads))


class _Tensor:
    """A tensor of a cuDNN graph. Each `set_x` of the frontend sets the attribute `x`, and returns the tensor."""

    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __getattr__(self, name):
        if not name.startswith("set_"):
            raise AttributeError(name)
        return lambda value: setattr(self, name.removeprefix("set_"), value) or self


class _Graph:
    """It reads its buffers as cuDNN does: by their addresses, and the strides and offsets that were declared."""

    def __init__(self, libraries):
        self._libraries, self.tensor = libraries, _Tensor
        for step in ("validate", "build_operation_graph", "create_execution_plans", "check_support"):
            setattr(self, step, lambda *_: None)
        self.deselect_workspace_greater_than = lambda _: None

    def sdpa(self, q, k, v, generate_stats, sink_token=None, **options):
        assert generate_stats and (sink_token is None or self._libraries.frontend_version != "1.18.0")
        self._inputs, self._outputs = [q, k, v], [_Tensor(), _Tensor()]
        self._options, self._sinks = options, sink_token
        return self._outputs

    def sdpa_backward(self, q, k, v, o, dO, stats, **options):
        assert stats.stride[1:] == [1, stats.dim[1], 1], "release 1.18 sizes its workspace by the stride of a token"
        self._inputs, self._outputs = [dO, q, k, v, o, stats], [_Tensor(), _Tensor(), _Tensor()]
        self._options, self._sinks = options, None
        return self._outputs

    def build_plans(self):
        self._libraries.plans.add(self)

    def get_workspace_size(self):
        if len(self._outputs) == 2:
            return 0
        (documents, heads, longest, key_dim), (_, groups, _, value_dim) = self._inputs[1].dim, self._inputs[3].dim
        rows = self._options.get("max_total_seq_len_q") if key_dim % 16 == value_dim % 16 == 0 else None
        return _cudnn_workspace(rows or documents * longest, heads, groups, key_dim, value_dim)

    def execute(self, buffers, workspace, handle):
        options = self._options
        assert options["use_padding_mask"] and options["diagonal_band_right_bound"] == 0
        assert len(workspace) >= self.get_workspace_size() and all(each.output for each in self._outputs)
        if len(self._outputs) == 3:
            self._libraries.workspaces.append(len(workspace))
            assert {len(buffers[each.uid]) for each in self._inputs} == {options["max_total_seq_len_kv"]}
        self._libraries.sinks_given += self._sinks is not None
        if workspace.is_meta:
            return

        def column(tensor):
            buffer = buffers[tensor.uid]
            assert buffer.dtype == tensor.data_type and list(buffer.shape) == tensor.dim and buffer.is_contiguous()
            assert buffer.data_ptr() % 16 == 0
            return buffer.flatten()

        def document(tensor, number, length):
            buffer, (_, heads, longest, width) = buffers[tensor.uid], tensor.dim
            assert buffer.dtype == tensor.data_type and length <= longest
            offset = buffer.storage_offset() + int(column(tensor.ragged_offset)[number])
            return buffer.as_strided((length, heads, width), (tensor.stride[2], tensor.stride[1], 1), offset)

        lengths = column(options["seq_len_q"]).tolist()
        assert lengths == column(options["seq_len_kv"]).tolist() and min(lengths) >= 0
        window, scale = options["diagonal_band_left_bound"], options["attn_scale"]
        for number, length in ((number, length) for number, length in enumerate(lengths) if length):
            inputs = [document(each, number, length) for each in self._inputs]
            if len(self._outputs) == 2:
                out, lse = _forward(*inputs, window, self._sinks and column(self._sinks), scale)
                results = out, lse.T[..., None]
            else:
                results = _backward(*inputs[:5], inputs[5][..., 0].T, window, scale)
            for tensor, values in zip(self._outputs, results, strict=True):
                document(tensor, number, length).copy_(values)
