"""The attention kernels, and their trial. The forward and the backward of each kind of layer are tuned apart."""

import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from megatron_pp.kernels.attention import AttentionKernel
from megatron_pp.kernels.attention_forms import form_for
from megatron_pp.kernels.problem import BACKWARD, FORWARD, AttentionShape, Problem
from megatron_pp.kernels.table import needs
from megatron_pp.kernels.table.libraries import FLASH3, FLASH4, Library
from megatron_pp.kernels.table.needs import AMPERE, BLACKWELL, HOPPER
from megatron_pp.kernels.table.rows import Kernel, Need, Operation, Tier, each, ready
from megatron_pp.kernels.table.trials import MOST_TOKENS, Case, Dice, Results, ragged_documents, with_gradients

_MOST_SCORES = 1 << 27  # attention scores that the reference holds at a time
_GRADIENTS = "gradient of queries", "gradient of keys", "gradient of values"


def _trial(problem: Problem) -> Iterator[Case]:
    """A backward is given the reference's output and log-sum-exp, so that it is right after any right forward."""
    shapes, dice = problem.shapes, Dice(problem)
    shape: AttentionShape = problem.shape
    seq_len = min(shapes.seq_len, MOST_TOKENS)
    batch = min(shapes.batch, MOST_TOKENS // seq_len)
    spans, documents = ragged_documents(batch, seq_len, problem.device)
    heads = {
        "queries": (shape.heads, shape.key_dim),
        "keys": (shape.query_groups, shape.key_dim),
        "values": (shape.query_groups, shape.value_dim),
    }
    inputs = {name: dice(batch, seq_len, *sizes) for name, sizes in heads.items()}
    grad = dice(batch, seq_len, shape.heads, shape.value_dim)
    exact = {name: each.flatten(0, 1) for name, each in _exact_attention(inputs, grad, spans, shape.window).items()}
    exact["log-sum-exp"] = exact["log-sum-exp"].T.contiguous()
    qkv, (count, longest) = [each.flatten(0, 1) for each in inputs.values()], documents.extent.tolist()
    masking = documents.starts[: count + 1], longest, shape.window or 0
    names = ("output", "log-sum-exp") if problem.direction == FORWARD else _GRADIENTS

    def prepare(kernel: AttentionKernel) -> Callable[[], Results]:
        run: Callable[..., tuple[Tensor, ...]]
        if problem.direction == FORWARD:
            run = functools.partial(form_for(kernel.forward, shape.key_dim, shape.value_dim).forward, *qkv)
        else:
            backward = form_for(kernel.backward, shape.key_dim, shape.value_dim).backward
            of_forward = exact["output"].to(grad.dtype), exact["log-sum-exp"]
            run = functools.partial(backward, grad.flatten(0, 1), *qkv, *of_forward)
        return lambda: dict(zip(names, run(*masking), strict=True))

    yield Case(prepare, lambda: {name: exact[name] for name in names})


def _exact_attention(inputs: Results, grad: Tensor, spans: Sequence[tuple[int, int]], window: int | None) -> Results:
    """Attention and its gradients in fp32, a few queries at a time so that memory is not quadratic in the length."""
    q, k, v = inputs.values()
    whole = {"output": grad} | {f"gradient of {name}": tensor for name, tensor in inputs.items()}
    totals = {name: torch.zeros_like(tensor, dtype=torch.float32) for name, tensor in whole.items()}
    lse = q.new_empty(q.shape[:3], dtype=torch.float32)
    step = max(1, _MOST_SCORES // q.shape[:3].numel())
    for start, end in spans:
        for first in range(start, end, step):
            queries = slice(first, min(first + step, end))
            keys = slice(max(start, first - window + 1) if window else start, queries.stop)
            part = {"queries": q[:, queries].float(), "keys": k[:, keys].float(), "values": v[:, keys].float()}
            found = with_gradients(functools.partial(_attend_to_last, window), part, grad[:, queries])
            for (name, values), span in zip(found.items(), (queries, queries, keys, keys), strict=True):
                totals[name][:, span] += values
            lse[:, queries] = _scores(window, part["queries"], part["keys"]).logsumexp(-1).flatten(1, 2).mT
    return totals | {"log-sum-exp": lse}


def _scores(window: int | None, q: Tensor, k: Tensor) -> Tensor:
    """Returns causal scores, for queries that stand at the last positions of the keys."""
    scores = torch.einsum("bqgrd,bkgd->bgrqk", q.unflatten(2, (k.shape[2], -1)), k) / q.shape[-1] ** 0.5
    places = torch.arange(k.shape[1], device=k.device)
    distance = places[-q.shape[1] :, None] - places
    return scores.masked_fill((distance < 0) | (distance >= (window or len(places))), -torch.inf)


def _attend_to_last(window: int | None, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return torch.einsum("bgrqk,bkgd->bqgrd", _scores(window, q, k).softmax(-1), v).flatten(2, 3)


def _heads_up_to(widest: int) -> Need:
    def need(problem: Problem) -> str | None:
        fits = all(width % 8 == 0 and width <= widest for width in (problem.shape.key_dim, problem.shape.value_dim))
        return None if fits else f"it needs a head_dim that is a multiple of 8, up to {widest}"

    return need


def _no_window(problem: Problem) -> str | None:
    return "it has no sliding window" if problem.shape.window else None


def _cudnn(_: Problem) -> str | None:
    # Earlier backwards take `head_dim` for the longest document, and write past their buffer (PyTorch PR 186142).
    if torch.__version__ < "2.14":
        return "it needs torch 2.14 or newer"
    is_recent = (torch.backends.cudnn.version() or 0) >= 91800  # the least for which PyTorch itself uses it
    return None if is_recent else "it needs cuDNN 9.18 or newer"


def _row(name: str, *conditions: Need, library: Library | None = None) -> Kernel:
    return Kernel(ready(AttentionKernel(name, name)), conditions, library=library)


ATTENTION = Operation(
    lambda shapes: each(shapes.attentions, FORWARD, BACKWARD),
    _trial,
    {
        "flash4": _row("flash4", needs.gpu(HOPPER), needs.bf16, _heads_up_to(256), library=FLASH4),
        "flash3": _row("flash3", needs.gpu(HOPPER, BLACKWELL), needs.bf16, _heads_up_to(256), library=FLASH3),
        "flash2": _row("flash2", needs.gpu(AMPERE), needs.bf16, _heads_up_to(256)),
        "cudnn": _row("cudnn", needs.gpu(HOPPER, (11, 0)), needs.bf16, _heads_up_to(128), _no_window, _cudnn),
        "native": needs.native(AttentionKernel("native", "native"), needs.no_amx),
        "tiled": _row("tiled", needs.cpu),
        "masked": _row("masked")._replace(tier=Tier.FALLBACK),
    },
)
