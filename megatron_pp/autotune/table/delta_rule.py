"""Lists the kernels of the gated delta rule, with a correctness check against the token-by-token recurrence."""

import re
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from megatron_pp.autotune.table import libraries, requirements
from megatron_pp.autotune.table.attention import packs
from megatron_pp.autotune.table.correctness_checks import Case, RandomTensors, Results, with_gradients
from megatron_pp.autotune.table.rows import Fixable, Kernel, Operation, each, ready
from megatron_pp.device.accelerator import capability
from megatron_pp.kernels.attention.packed_attention import Documents
from megatron_pp.kernels.delta_rule.chunked import UNIT_LENGTH_EPS
from megatron_pp.kernels.delta_rule.gated_delta_rule import DeltaKernel, default_rule
from megatron_pp.kernels.problem import BACKWARD, FORWARD, Problem

# The reference loops over a row, so longer sequences are tried as several rows.
_LONGEST_ROW, _MOST_TOKENS = 2048, 8192
_RECOMPUTED_TOKENS = 32  # autograd would otherwise keep states for every token


def _cases(problem: Problem) -> Iterator[Case]:
    """Yields a pack of long documents, which is timed, and one of very many, which tests results and memory."""
    seq_len = min(problem.shapes.seq_len, _LONGEST_ROW)
    batch = min(problem.shapes.batch * problem.shapes.seq_len, _MOST_TOKENS) // seq_len
    for (lengths, _), weight in zip(packs(seq_len), (1.0, 0.0), strict=False):
        yield _case(problem, batch, lengths, weight)


def _case(problem: Problem, batch: int, lengths: list[int], weight: float) -> Case:
    sizes = problem.shape
    randn = RandomTensors(problem)
    rows = batch, sum(lengths)
    documents = Documents.find(torch.repeat_interleave(torch.tensor(lengths)).expand(batch, -1), problem.device)
    # The first head remembers hundreds of tokens, and the last hardly one.
    rates = torch.logspace(-2.5, 1.2, sizes.value_heads, device=problem.device)
    a, b = randn(2, *rows, sizes.value_heads, dtype=torch.float32)
    inputs = {
        "queries": randn(*rows, sizes.key_heads, sizes.key_dim),
        "keys": randn(*rows, sizes.key_heads, sizes.key_dim),
        "values": randn(*rows, sizes.value_heads, sizes.value_dim),
        "decays": -rates * functional.softplus(a),
        "write strengths": b.sigmoid(),
        "filters": randn(sizes.channels, sizes.conv_width),
    }
    in_fp32 = {name: tensor.float() for name, tensor in inputs.items()}

    def each_alone(*tensors: Tensor) -> Tensor:
        *by_token, filters = tensors
        by_document = zip(*(x.split(lengths, dim=1) for x in by_token), strict=True)
        return torch.cat([plain_rule(filters, *document) for document in by_document], dim=1)

    if problem.direction == FORWARD:
        return Case(
            lambda rule: lambda: {"output": rule(*inputs.values(), documents)},
            lambda: {"output": each_alone(*in_fp32.values())},
            weight,
        )

    grad = randn(*inputs["values"].shape)
    names = [f"gradient of {name}" for name in inputs]

    def prepare_backward(rule: Callable[..., Tensor]) -> Callable[[], Results]:
        leaves = [tensor.detach().requires_grad_() for tensor in inputs.values()]
        with torch.enable_grad():
            output = rule(*leaves, documents)
        return lambda: dict(zip(names, torch.autograd.grad(output, leaves, grad, retain_graph=True), strict=True))

    def exact_gradients() -> Results:
        return {name: tensor for name, tensor in with_gradients(each_alone, in_fp32, grad).items() if name in names}

    return Case(prepare_backward, exact_gradients, weight)


def plain_rule(filters: Tensor, *by_token: Tensor) -> Tensor:
    """Computes the reference output from q, k, v, log_decay and beta, where each row is one document."""
    *qkv, log_decay, beta = by_token
    features = functional.pad(torch.cat([x.flatten(2) for x in qkv], dim=2), (0, 0, filters.shape[1] - 1, 0))
    features = functional.silu((features.unfold(1, filters.shape[1], 1) * filters).sum(-1))
    parts = features.split([x.shape[2] * x.shape[3] for x in qkv], dim=2)
    q, k, v = (part.view(x.shape) for part, x in zip(parts, qkv, strict=True))
    q, k = (x / (x.square().sum(-1, keepdim=True) + UNIT_LENGTH_EPS).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], dim=2) for x in (q / q.shape[-1] ** 0.5, k))
    state = v.new_zeros(()).expand(len(v), *k.shape[2:], v.shape[3])  # a view, since autograd saves one per document
    outputs = []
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


def _triton_compiles_fla(problem: Problem) -> str | None:
    """Rules out the backward on Hopper with the Triton releases that miscompile it (issue 640 of fla).

    They miscompile a matmul of a transposed matmul's result. The library refuses them in one backward kernel. The
    kernel that we reach has the same matmul and no such guard. A correctness check would cover only the setting that
    the library's own tuning picks in that process.
    """
    if problem.direction != BACKWARD or capability(problem.device)[0] != requirements.HOPPER[0]:
        return None
    version = libraries.library_versions().get("triton", "")
    if not (3, 4) <= tuple(map(int, re.findall(r"\d+", version)[:3])) < (3, 7, 1):
        return None
    return Fixable(
        f"Triton {version} may compile its backward wrongly for Hopper; "
        "install a torch that brings Triton 3.7.1 or newer, such as 2.14"
    )


DELTA_RULE = Operation(
    lambda shapes: each(shapes.delta_rules, FORWARD, BACKWARD),
    _cases,
    {
        "fla": Kernel(
            ready(DeltaKernel("fla", "fla")),
            (requirements.triton, requirements.bf16, _keys_fit_fla, _triton_compiles_fla),
            library=libraries.FLA,
        ),
        "native": requirements.native(DeltaKernel("native", "native")),
        "chunked": Kernel(ready(default_rule)),
    },
)
