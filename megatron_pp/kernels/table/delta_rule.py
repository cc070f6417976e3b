"""The kernels of the gated delta rule, and their trial, whose reference takes one token of one document at a time."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from megatron_pp.kernels.delta_chunks import UNIT_LENGTH_EPS
from megatron_pp.kernels.delta_rule import convolved_rule, default_rule, native_rule
from megatron_pp.kernels.problem import Problem
from megatron_pp.kernels.table import needs
from megatron_pp.kernels.table.libraries import FLA
from megatron_pp.kernels.table.rows import Kernel, Operation, each, ready
from megatron_pp.kernels.table.trials import Case, Dice, Results, ragged_documents, with_gradients

# The reference loops over a row, so longer sequences are tried as several rows.
_LONGEST_ROW, _MOST_TOKENS = 2048, 8192
_RECOMPUTED_TOKENS = 32  # autograd would otherwise keep states for every token


def _trial(problem: Problem) -> Iterator[Case]:
    shapes, sizes, dice = problem.shapes, problem.shape, Dice(problem)
    seq_len = min(shapes.seq_len, _LONGEST_ROW)
    rows = min(shapes.batch * shapes.seq_len, _MOST_TOKENS) // seq_len, seq_len
    spans, documents = ragged_documents(*rows, problem.device)
    # The first head remembers hundreds of tokens, and the last hardly one.
    rates = torch.logspace(-2.5, 1.2, sizes.value_heads, device=problem.device)
    a, b = dice(2, *rows, sizes.value_heads, dtype=torch.float32)
    inputs = {
        "queries": dice(*rows, sizes.key_heads, sizes.key_dim),
        "keys": dice(*rows, sizes.key_heads, sizes.key_dim),
        "values": dice(*rows, sizes.value_heads, sizes.value_dim),
        "decays": -rates * functional.softplus(a),
        "write strengths": b.sigmoid(),
        "filters": dice(sizes.channels, sizes.conv_width),
    }
    grad = dice(*inputs["values"].shape)

    def prepare(rule: Callable[..., Tensor]) -> Callable[[], Results]:
        return lambda: with_gradients(lambda *tensors: rule(*tensors, documents), inputs, grad)

    def each_alone(*tensors: Tensor) -> Tensor:
        *by_token, filters = tensors
        return torch.cat([plain_rule(filters, *(x[:, start:end] for x in by_token)) for start, end in spans], dim=1)

    in_fp32 = {name: tensor.float() for name, tensor in inputs.items()}
    yield Case(prepare, lambda: with_gradients(each_alone, in_fp32, grad))


def plain_rule(filters: Tensor, *by_token: Tensor) -> Tensor:
    """What a kernel computes from q, k, v, log_decay and beta, where each row is one document."""
    *qkv, log_decay, beta = by_token
    features = functional.pad(torch.cat([x.flatten(2) for x in qkv], dim=2), (0, 0, filters.shape[1] - 1, 0))
    features = functional.silu((features.unfold(1, filters.shape[1], 1) * filters).sum(-1))
    parts = features.split([x.shape[2] * x.shape[3] for x in qkv], dim=2)
    q, k, v = (part.view(x.shape) for part, x in zip(parts, qkv, strict=True))
    q, k = (x / (x.square().sum(-1, keepdim=True) + UNIT_LENGTH_EPS).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], dim=2) for x in (q / q.shape[-1] ** 0.5, k))
    state, outputs = v.new_zeros(len(v), *k.shape[2:], v.shape[3]), []
    for tokens in zip(*(x.split(_RECOMPUTED_TOKENS, dim=1) for x in (q, k, v, log_decay.exp(), beta)), strict=True):
        state, output = checkpoint(_token_by_token, state, *tokens, use_reentrant=False, preserve_rng_state=False)
        outputs.append(output)
    return torch.cat(outputs, dim=1)


def _token_by_token(state: Tensor, *by_token: Tensor) -> tuple[Tensor, Tensor]:
    outputs = []
    for q, k, v, decay, beta in zip(*(x.unbind(1) for x in by_token), strict=True):
        state = decay[..., None, None] * state  # [batch, heads, key_dim, value_dim]
        correction = beta[..., None] * (v - (k[..., None] * state).sum(-2))
        state = state + k[..., None] * correction[..., None, :]
        outputs.append((q[..., None] * state).sum(-2))
    return state, torch.stack(outputs, dim=1)


def _keys_fit_fla(problem: Problem) -> str | None:
    return None if problem.shape.key_dim <= 256 else "it needs a linear_attention.key_head_dim up to 256"


DELTA_RULE = Operation(
    lambda shapes: each(shapes.delta_rules),
    _trial,
    {
        "fla": Kernel(
            ready(functools.partial(convolved_rule, "fla")), (needs.triton, needs.bf16, _keys_fit_fla), library=FLA
        ),
        "native": needs.native(native_rule),
        "chunked": Kernel(ready(default_rule)),
    },
)
