"""Lists the attention kernels, with their correctness check. Each layer kind's forward and backward are tuned apart."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from megatron_pp.autotune.table import requirements
from megatron_pp.autotune.table.correctness_checks import MOST_TOKENS, Case, RandomTensors, Results, with_gradients
from megatron_pp.autotune.table.libraries import CUDNN_FRONTEND, FLASH3, FLASH4
from megatron_pp.autotune.table.requirements import AMPERE, BLACKWELL, HOPPER
from megatron_pp.autotune.table.rows import Kernel, Operation, Tier, each, ready
from megatron_pp.device.accelerator import capability
from megatron_pp.kernels.attention.backend import common_widths, gradient_of_sinks
from megatron_pp.kernels.attention.packed_attention import AttentionKernel, Documents
from megatron_pp.kernels.attention.registry import backend_named
from megatron_pp.kernels.problem import BACKWARD, FORWARD, AttentionShape, Problem

_MOST_SCORES = 1 << 27  # attention scores that the reference holds at a time
_MOST_QUERIES = 512  # at a time; fewer of them waste less on the keys of other documents
_BLACKWELL_GEFORCE = (12, 0)


def packs(seq_len: int) -> Iterator[tuple[list[int], float]]:
    """Yields the lengths of a row's documents in each kind of pack, and how much the pack's time counts."""

    def row(*lengths: Iterable[int]) -> list[int]:
        ends = itertools.takewhile(lambda end: end < seq_len, itertools.accumulate(itertools.chain(*lengths)))
        return [end - start for start, end in itertools.pairwise([0, *ends, seq_len])]

    yield row([seq_len * 5 // 8 + 1, 1, 3, 130]), 0.5  # long documents, and some that end inside a kernel's tile
    yield row([seq_len // 2 + 1], itertools.cycle([1, 2, 1])), 0.0  # the most workspace, and the emptiest grids
    yield row(itertools.cycle([700, 2300, 150, 1100, 450, 1500])), 0.5  # as in web text
    yield row(itertools.repeat(seq_len // 40 + 1)), 0.0  # as in finetuning
    yield [seq_len], 0.0


def _cases(problem: Problem) -> Iterator[Case]:
    """Yields a case for each kind of pack. A CPU's kernels treat all packs alike and are not timed, so they get two."""
    seq_len = min(problem.shapes.seq_len, MOST_TOKENS)
    batch = min(problem.shapes.batch, MOST_TOKENS // seq_len)
    for lengths, weight in itertools.islice(packs(seq_len), 2 if problem.device.type == "cpu" else None):
        yield _case(problem, lengths * batch, weight)


def _case(problem: Problem, lengths: list[int], weight: float) -> Case:
    """Returns the case for one pack.

    A backward is given the reference's output and log-sum-exp, so that it is correct after any correct forward.
    """
    shape: AttentionShape = problem.shape
    randn = RandomTensors(problem)
    tokens = sum(lengths)
    documents = Documents.find(torch.repeat_interleave(torch.tensor(lengths))[None], problem.device)
    spans = documents.spans(shape.window or 0)
    q, k = randn(tokens, shape.heads, shape.key_dim), randn(tokens, shape.query_groups, shape.key_dim)
    v = randn(tokens, 2 * shape.query_groups, shape.value_dim)[:, : shape.query_groups]  # as a fused projection's view
    sinks = randn(shape.heads, dtype=torch.float32) + 2 if shape.has_sinks else None
    inputs = {"queries": q, "keys": k, "values": v} | ({} if sinks is None else {"sinks": sinks})

    if problem.direction == FORWARD:
        exact = _exact(inputs, None, lengths, shape.window)

        def prepare_forward(kernel: AttentionKernel) -> Callable[[], Results]:
            forward = backend_named(kernel.forward).forward
            return lambda: dict(zip(exact, forward(q, k, v, sinks, spans), strict=True))

        return Case(prepare_forward, lambda: exact, weight)

    grad = randn(tokens, shape.heads, shape.value_dim)
    if sinks is not None:  # or the terms of a sink's gradient could cancel, and leave only their rounding errors
        grad += v.repeat_interleave(shape.heads // shape.query_groups, dim=1)
    exact = _exact(inputs, grad, lengths, shape.window)
    out, lse = exact.pop("output").to(q.dtype), exact.pop("log-sum-exp")

    def prepare_backward(kernel: AttentionKernel) -> Callable[[], Results]:
        backend = backend_named(kernel.backward)
        own_sinks = sinks if backend.differentiates_sinks else None
        # In a run the compiler fuses this into one short pass, so its eager time must not count.
        rest = [] if sinks is own_sinks or sinks is None else [gradient_of_sinks(sinks, grad, out, lse)]
        run = functools.partial(backend.backward, grad, q, k, v, own_sinks, out, lse, spans)
        return lambda: dict(zip(exact, (*run(), *rest), strict=True))

    return Case(prepare_backward, lambda: exact, weight)


def _exact(inputs: Results, grad: Tensor | None, lengths: list[int], window: int | None) -> Results:
    """Returns attention in fp32, and with `grad` its gradients. A few queries go at a time, to bound the memory."""
    q, _, v, *_ = inputs.values()
    out = q.new_empty((*q.shape[:2], v.shape[2]), dtype=torch.float32)
    lse = q.new_empty((q.shape[1], len(q)), dtype=torch.float32)
    wanted = {} if grad is None else inputs
    grads = {name: torch.zeros_like(tensor, dtype=torch.float32) for name, tensor in wanted.items()}
    sizes = torch.tensor(lengths)
    places = torch.arange(len(q))
    first_keys = torch.repeat_interleave(sizes.cumsum(0) - sizes, sizes).maximum(places - (window or len(q)) + 1)
    step = max(1, min(_MOST_QUERIES, _MOST_SCORES // (q.shape[1] * (max(lengths) + _MOST_QUERIES))))
    for first in range(0, len(q), step):
        queries = slice(first, min(first + step, len(q)))
        keys = slice(int(first_keys[first]), queries.stop)
        at = places[keys].to(q.device)
        is_masked = (at < first_keys[queries, None].to(q.device)) | (at > at[first - keys.start :, None])
        rows = {"queries": queries, "keys": keys, "values": keys, "sinks": slice(None)}
        part = {name: tensor[rows[name]].float() for name, tensor in inputs.items()}
        out[queries], lse[:, queries] = _attend(is_masked, *part.values())
        if grad is not None:
            found = with_gradients(functools.partial(_attend_only, is_masked), part, grad[queries])
            for name, total in grads.items():
                total[rows[name]] += found[f"gradient of {name}"]
    return {"output": out, "log-sum-exp": lse} | {f"gradient of {name}": total for name, total in grads.items()}


def _attend(is_masked: Tensor, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> tuple[Tensor, Tensor]:
    scores = torch.einsum("qgrd,kgd->grqk", q.unflatten(1, (k.shape[1], -1)), k) / q.shape[-1] ** 0.5
    scores = scores.masked_fill(is_masked, -torch.inf)
    lse = scores.logsumexp(-1)
    if sinks is not None:
        lse = torch.logaddexp(lse, sinks.view(k.shape[1], -1, 1))
    return torch.einsum("grqk,kgd->qgrd", (scores - lse[..., None]).exp(), v).flatten(1, 2), lse.flatten(0, 1)


def _attend_only(*arguments: Tensor) -> Tensor:
    return _attend(*arguments)[0]


def _narrow_enough(problem: Problem) -> str | None:
    fits = all(width % 8 == 0 and width <= 256 for width in (problem.shape.key_dim, problem.shape.value_dim))
    return None if fits else "it needs a head_dim that is a multiple of 8, up to 256"


def _padded_key_dim(problem: Problem) -> int:
    return common_widths(problem.shape.key_dim, problem.shape.value_dim)[0]


def _flash4_on_geforce(problem: Problem) -> str | None:
    is_lacking = capability(problem.device) >= _BLACKWELL_GEFORCE and problem.direction == BACKWARD
    return "its backward has no sinks on this GPU" if is_lacking and problem.shape.has_sinks else None


def _flash4_settings(problem: Problem) -> list[str]:
    """Lists FlashAttention 4's `pack_gqa` settings for the problem, with the likely fastest first.

    Heads that share keys can share a tile, which suits short documents. In a backward, only Blackwell has that.
    """
    shape: AttentionShape = problem.shape
    heads_per_group = shape.heads // shape.query_groups
    off, on, pairs = "pack_gqa=off", "pack_gqa=on", "pack_gqa=2"
    if heads_per_group == 1:
        return [off]
    if problem.direction == FORWARD:
        return [on, off] if 128 % heads_per_group == 0 else [off, on]  # otherwise shared tiles load without TMA
    if not BLACKWELL <= capability(problem.device) < _BLACKWELL_GEFORCE or shape.has_sinks:
        return [off]
    if _padded_key_dim(problem) == 256:
        return [on, off, pairs] if heads_per_group > 2 and heads_per_group % 2 == 0 else [on, off]
    if heads_per_group % 4 == 0:
        return [off, on, pairs]
    return [off, on] if heads_per_group % 2 == 0 else [off]


def _recent_cudnn(_: Problem) -> str | None:
    # Before that, the packed backward on Hopper read workspace that it had not cleared.
    return None if (torch.backends.cudnn.version() or 0) >= 91800 else "it needs cuDNN 9.18 or newer"


def _cudnn_has_the_width(problem: Problem) -> str | None:
    """Rules out the backward of the widest heads on Blackwell.

    cuDNN 9.23 added it, but by another algorithm, whose workspace our estimate does not cover.
    """
    is_lacking = capability(problem.device) >= BLACKWELL and problem.direction == BACKWARD
    return "its backward has no head_dim of 256 on Blackwell" if is_lacking and _padded_key_dim(problem) > 192 else None


def _cudnn_settings(_: Problem) -> list[str]:
    """Returns the route to cuDNN: the frontend if it is installed, and otherwise PyTorch's operator.

    The operator comes second because it builds a plan whenever a document of a new length needs one.
    """
    return ["operator" if CUDNN_FRONTEND.why_missing() else "frontend"]


class _CudnnRow(Kernel):
    """The row of cuDNN, which still runs without its frontend, more slowly, in layers with no sliding window."""

    def why_not(self, problem: Problem) -> str | None:
        return None if self.lacks_only_its_library(problem) and not problem.shape.window else super().why_not(problem)


def _named(name: str) -> Callable[..., AttentionKernel]:
    def make(_: Problem, *setting: str) -> AttentionKernel:
        label = " ".join([name, *setting])
        return AttentionKernel(label, label)

    return make


_FLASH_LIKE = requirements.bf16, _narrow_enough

ATTENTION = Operation(
    lambda shapes: each(shapes.attentions, FORWARD, BACKWARD),
    _cases,
    {
        "flash4": Kernel(
            _named("flash4"),
            (requirements.gpu(HOPPER), *_FLASH_LIKE, _flash4_on_geforce),
            settings=_flash4_settings,
            library=FLASH4,
        ),
        "flash3": Kernel(_named("flash3"), (requirements.gpu(HOPPER, BLACKWELL), *_FLASH_LIKE), library=FLASH3),
        "cudnn": _CudnnRow(
            _named("cudnn"),
            (requirements.gpu(HOPPER, (11, 0)), *_FLASH_LIKE, _cudnn_has_the_width, _recent_cudnn),
            settings=_cudnn_settings,
            library=CUDNN_FRONTEND,
        ),
        "flash2": Kernel(_named("flash2"), (requirements.gpu(AMPERE), *_FLASH_LIKE)),
        "native": requirements.native(AttentionKernel("native", "native"), requirements.no_amx),
        "tiled": Kernel(ready(AttentionKernel("tiled", "tiled")), (requirements.cpu,)),
        "masked": Kernel(ready(AttentionKernel("masked", "masked")), tier=Tier.FALLBACK),
    },
)
