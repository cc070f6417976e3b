"""A trial of each operation: random inputs at the run's shapes, and reference results from plain fp32 PyTorch.

A trial yields a `Case` for each shape. The cases are made one at a time, since together they might not fit.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_pp.kernels.attention import Documents
from megatron_pp.kernels.collectives import Peers
from megatron_pp.kernels.cross_entropy import chunk_tokens, spare_rows
from megatron_pp.kernels.matmul import compute_dtype
from megatron_pp.kernels.problem import Problem
from megatron_pp.kernels.products import Products
from megatron_pp.kernels.routes import Groups
from megatron_pp.kernels.softmax import Softmax
from megatron_pp.kernels.update import Flats, Settings, Span, Update
from megatron_pp.kernels.z_loss import ZLoss

Results = dict[str, Tensor]

MOST_TOKENS = 32_768
"""Longer micro-batches are tried at this length, so that the references take seconds."""

_MOST_SCORES = 1 << 27  # attention scores that the reference holds at a time
_UPDATED_ELEMENTS = 1 << 22


class Case(NamedTuple):
    prepare: Callable[[Any], Callable[[], Results]]
    """Returns a function that runs the given kernel, on fresh copies of the tensors that the kernel overwrites.

    The function's first call is checked against `exact`, and later ones are timed.
    """
    exact: Callable[[], Results]


class Dice:
    """Draws random tensors that are the same for every kernel and rank, and leaves the global generator alone."""

    def __init__(self, problem: Problem) -> None:
        self._device, self._dtype = problem.device, problem.shapes.dtype
        self._generator = None if problem.device.type == "meta" else torch.Generator(problem.device).manual_seed(0)

    def __call__(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self._device, dtype=dtype or self._dtype)


def with_gradients(function: Callable[..., Tensor], inputs: Results, grad: Tensor) -> Results:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs.values()]
    with torch.enable_grad():
        output = function(*leaves)
        grads = torch.autograd.grad(output, leaves, grad.to(output.dtype))
    return {"output": output.detach()} | {f"gradient of {name}": g for name, g in zip(inputs, grads, strict=True)}


def ragged_documents(batch: int, seq_len: int, device: torch.device) -> tuple[list[tuple[int, int]], Documents]:
    """Every row has two long documents, and between them some that end inside a kernel's tile. Returns their spans."""
    cuts = [cut for cut in itertools.accumulate([seq_len * 5 // 8 + 1, 1, 3, 130]) if cut < seq_len]
    spans = list(itertools.pairwise([0, *cuts, seq_len]))
    ids = torch.repeat_interleave(torch.tensor([end - start for start, end in spans])).expand(batch, -1)
    return spans, Documents.find(ids, device)


def attention(problem: Problem) -> Iterator[Case]:
    shapes, dice = problem.shapes, Dice(problem)
    seq_len = min(shapes.seq_len, MOST_TOKENS)
    batch = min(shapes.batch, MOST_TOKENS // seq_len)
    (spans, documents), window = ragged_documents(batch, seq_len, problem.device), shapes.window
    value_dim = shapes.value_dim or shapes.head_dim
    heads = {
        "queries": (shapes.heads, shapes.head_dim),
        "keys": (shapes.query_groups, shapes.head_dim),
        "values": (shapes.query_groups, value_dim),
    }
    inputs = {name: dice(batch, seq_len, *sizes) for name, sizes in heads.items()}
    grad = dice(batch, seq_len, shapes.heads, value_dim)

    def prepare(attend: Callable[..., Tensor]) -> Callable[[], Results]:
        return lambda: with_gradients(lambda *qkv: attend(*qkv, documents, window), inputs, grad)

    yield Case(prepare, lambda: _exact_attention(inputs, grad, spans, window))


def _exact_attention(inputs: Results, grad: Tensor, spans: Sequence[tuple[int, int]], window: int | None) -> Results:
    """Attention and its gradients in fp32, a few queries at a time so that memory is not quadratic in the length."""
    q, k, v = inputs.values()
    whole = {"output": grad} | {f"gradient of {name}": tensor for name, tensor in inputs.items()}
    totals = {name: torch.zeros_like(tensor, dtype=torch.float32) for name, tensor in whole.items()}
    step = max(1, _MOST_SCORES // q.shape[:3].numel())
    for start, end in spans:
        for first in range(start, end, step):
            queries = slice(first, min(first + step, end))
            keys = slice(max(start, first - window + 1) if window else start, queries.stop)
            part = {"queries": q[:, queries].float(), "keys": k[:, keys].float(), "values": v[:, keys].float()}
            found = with_gradients(functools.partial(_attend_to_last, window), part, grad[:, queries])
            for (name, values), span in zip(found.items(), (queries, queries, keys, keys), strict=True):
                totals[name][:, span] += values
    return totals


def _attend_to_last(window: int | None, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal attention in which the queries stand at the last positions of the keys."""
    scores = torch.einsum("bqgrd,bkgd->bgrqk", q.unflatten(2, (k.shape[2], -1)), k) / q.shape[-1] ** 0.5
    places = torch.arange(k.shape[1], device=k.device)
    distance = places[-q.shape[1] :, None] - places
    chances = scores.masked_fill((distance < 0) | (distance >= (window or len(places))), -torch.inf).softmax(-1)
    return torch.einsum("bgrqk,bkgd->bqgrd", chances, v).flatten(2, 3)


def _converted(products: Products, weight: Tensor) -> tuple[Tensor, ...]:
    return products.convert(weight) if products.convert else ()


def _operands(problem: Problem, rows: int, weight_shape: Sequence[int]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns an input, a weight, an output gradient, and an fp32 total of the weight gradient's magnitude."""
    dice, (*groups, outputs, inputs) = Dice(problem), weight_shape
    total = dice(*weight_shape, dtype=torch.float32).mul_((rows / (groups or [1])[0]) ** 0.5)
    return dice(rows, inputs), dice(*weight_shape), dice(rows, outputs), total


def _linear_case(problem: Problem, shape: tuple[int, int]) -> Case:
    x, weight, grad, before = _operands(problem, min(problem.shapes.tokens, MOST_TOKENS), shape)

    def prepare(products: Products) -> Callable[[], Results]:
        converted, total = _converted(products, weight), before.clone()

        def run() -> Results:
            products.add_weight_gradient(total, grad, x)
            output, of_input = (
                products.project(x, weight, *converted),
                products.input_gradient(grad, weight, *converted),
            )
            return {"output": output, "gradient of the input": of_input, "gradient of the weight": total}

        return run

    def exact() -> Results:
        return {
            "output": x.float() @ weight.float().T,
            "gradient of the input": grad.float() @ weight.float(),
            "gradient of the weight": before + grad.float().T @ x.float(),
        }

    return Case(prepare, exact)


def linear(problem: Problem) -> Iterator[Case]:
    return (_linear_case(problem, shape) for shape in problem.shapes.linears)


def fp8_linear(problem: Problem) -> Iterator[Case]:
    return (_linear_case(problem, shape) for shape in problem.shapes.fp8_linears)


def _weight_gradient_case(problem: Problem, shape: tuple[int, int]) -> Case:
    x, _, grad, before = _operands(problem, min(problem.shapes.tokens, MOST_TOKENS), shape)
    return Case(
        functools.partial(_adding_to, before, grad, x),
        lambda: {"gradient of the weight": before + grad.float().T @ x.float()},
    )


def _adding_to(before: Tensor, *operands_and_kernel: Any) -> Callable[[], Results]:
    *operands, add = operands_and_kernel
    total = before.clone()

    def run() -> Results:
        add(total, *operands)
        return {"gradient of the weight": total}

    return run


def weight_gradient(problem: Problem) -> Iterator[Case]:
    return (_weight_gradient_case(problem, shape) for shape in problem.shapes.trained_linears)


def _uneven_groups(problem: Problem, shape: tuple[int, int]) -> tuple[list[int], Groups]:
    """Returns each expert's row count, and the groups of a matrix of this shape.

    Of three or more experts, one gets one row and one none. Each side that has the stream's width is by token.
    """
    shapes, device = problem.shapes, problem.device
    tokens = min(shapes.expert_rows // shapes.top_k, MOST_TOKENS)
    rows, shares = tokens * shapes.top_k, [2 + expert % 3 for expert in range(shapes.experts)]
    ends = [rows * upto // sum(shares) for upto in itertools.accumulate(shares)]
    if shapes.experts >= 3:
        ends[0] = ends[1] = 1
    counts = [end - start for start, end in itertools.pairwise([0, *ends])]
    choices = torch.randperm(rows, generator=torch.Generator().manual_seed(0), device="cpu")
    routes = (choices // shapes.top_k).to(device), choices.argsort().view(tokens, -1).to(device)
    gives, takes = (size == shapes.norm_widths[0] for size in shape)
    return counts, Groups(torch.tensor(ends, dtype=torch.int32, device=device), *routes, takes, gives)


def _grouped_operands(problem: Problem, groups: Groups, shape: tuple[int, int]) -> tuple[Tensor, ...]:
    assert groups.tokens is not None
    x, weight, grad, before = _operands(problem, len(groups.tokens), (len(groups.ends), *shape))
    x, grad = x[: groups.backwards().result_count(x)], grad[: groups.result_count(grad)]
    return x.to(compute_dtype(weight)), weight, grad.to(compute_dtype(weight)), before


def _grouped_case(problem: Problem, shape: tuple[int, int]) -> Case:
    counts, groups = _uneven_groups(problem, shape)
    x, weight, grad, _ = _grouped_operands(problem, groups, shape)

    def prepare(products: Products) -> Callable[[], Results]:
        converted = _converted(products, weight)
        return lambda: {
            "output": products.project(x, weight, groups, *converted),
            "gradient of the input": products.input_gradient(grad, weight, groups.backwards(), *converted),
        }

    def one_by_one(left: Tensor, matrices: Tensor, groups: Groups) -> Tensor:
        parts = zip(groups.rows_of(left).split(counts), matrices, strict=True)
        rows = torch.cat([part.float() @ each.float() for part, each in parts])
        return rows[groups.places].sum(1) if groups.gives_tokens else rows

    def exact() -> Results:
        output, of_input = one_by_one(x, weight.mT, groups), one_by_one(grad, weight, groups.backwards())
        return {"output": output, "gradient of the input": of_input}

    return Case(prepare, exact)


def grouped(problem: Problem) -> Iterator[Case]:
    shapes = dict.fromkeys(problem.shapes.expert_linears + problem.shapes.trained_expert_linears)
    return (_grouped_case(problem, shape) for shape in shapes)


def fp8_grouped(problem: Problem) -> Iterator[Case]:
    return (_grouped_case(problem, shape) for shape in problem.shapes.expert_linears)


def _grouped_weight_gradient_case(problem: Problem, shape: tuple[int, int]) -> Case:
    counts, groups = _uneven_groups(problem, shape)
    x, _, grad, before = _grouped_operands(problem, groups, shape)

    def exact() -> Results:
        total, factors = before.clone(), (groups.backwards().rows_of(grad), groups.rows_of(x))
        for matrix, grads, values in zip(total, *(factor.split(counts) for factor in factors), strict=True):
            matrix += grads.float().T @ values.float()
        return {"gradient of the weight": total}

    return Case(functools.partial(_adding_to, before, grad, x, groups), exact)


def grouped_weight_gradient(problem: Problem) -> Iterator[Case]:
    return (_grouped_weight_gradient_case(problem, shape) for shape in problem.shapes.trained_expert_linears)


def _norm_case(problem: Problem, width: int, dtype: torch.dtype) -> Case:
    dice, tokens, eps = Dice(problem), min(problem.shapes.tokens, MOST_TOKENS), 0.5  # a wrong eps must show
    inputs, grad = {"the input": dice(tokens, width, dtype=dtype), "the weight": dice(width)}, dice(tokens, width)

    def plain(x: Tensor, weight: Tensor) -> Tensor:
        return weight * x / (x.square().mean(-1, keepdim=True) + eps).sqrt()

    return Case(
        lambda kernel: lambda: with_gradients(lambda x, weight: kernel(x, weight, eps), inputs, grad),
        lambda: with_gradients(plain, {name: tensor.float() for name, tensor in inputs.items()}, grad),
    )


def norm(problem: Problem) -> Iterator[Case]:
    hidden, *of_heads = problem.shapes.norm_widths
    yield _norm_case(problem, hidden, problem.shapes.stream_dtype)
    yield from (_norm_case(problem, width, problem.shapes.dtype) for width in of_heads)


def _loss_case(problem: Problem, has_z_loss: bool) -> Case:
    shapes, dice, vocab = problem.shapes, Dice(problem), problem.shapes.vocab
    tokens = min(shapes.tokens, chunk_tokens(vocab, problem.device))
    padded = dice(tokens, vocab + spare_rows(vocab)).mul_(4)  # so that some probabilities are large enough to count
    places = torch.arange(tokens, device=problem.device)
    targets, weights = (vocab - 1 - 7919 * places) % vocab, (places % 5 != 1) / 2
    z_weights = (places % 3) / 32  # large, so that a kernel that ignores them or mixes them up with `weights` fails

    def prepare(softmax: Softmax) -> Callable[[], Results]:
        step = (softmax._replace(unsplit=None) if shapes.splits_vocab else softmax).step
        logits, alone, total = padded.clone()[:, :vocab], Peers(), weights.new_zeros(())
        z_loss = ZLoss(z_weights, total) if has_z_loss else None
        return lambda: {
            "loss": step(logits, targets, weights, alone, 0, z_loss),
            "z-loss": total,
            "gradient of the logits": logits,
        }

    def plain(logits: Tensor) -> Tensor:
        cross_entropy = (torch.nn.functional.cross_entropy(logits, targets, reduction="none") * weights).sum()
        z_loss = (logits.logsumexp(1).square() * z_weights).sum() if has_z_loss else weights.new_zeros(())
        return torch.stack([cross_entropy, z_loss])

    def exact() -> Results:
        values, gradient = with_gradients(plain, {"": padded[:, :vocab].float()}, weights.new_ones(2)).values()
        return {"loss": values[0], "z-loss": values[1], "gradient of the logits": gradient}

    return Case(prepare, exact)


def loss(problem: Problem) -> Iterator[Case]:
    yield _loss_case(problem, has_z_loss=False)  # an evaluation never has one
    if problem.shapes.has_z_loss:
        yield _loss_case(problem, has_z_loss=True)


def update(problem: Problem) -> Iterator[Case]:
    # The settings are large, so that a kernel that ignores any one of them fails.
    lr, betas, eps, decay, divisor, number = 0.5, (0.8, 0.9), 0.1, 0.3, 2.0, 3
    elements = _UPDATED_ELEMENTS if problem.device.type == "cpu" else 8 * _UPDATED_ELEMENTS  # beyond a card's cache
    master, grad, first, second = state = Dice(problem)(4, elements, dtype=torch.float32)
    second.square_()
    grad[::3] = 0
    state[:, 1003:1024] = 0  # padding
    spans = [Span(slice(0, 1003), decay), Span(slice(1024, 5120), 0.0), Span(slice(5120, elements), decay)]
    settings, dtype = Settings(number, lr, betas, eps, divisor), problem.shapes.dtype

    def prepare(kernel: Update) -> Callable[[], Results]:
        flats = Flats._make([*state.clone(), None if dtype == torch.float32 else master.to(dtype)])
        is_checked = False

        def run() -> Results:
            nonlocal is_checked
            squares, nonzeros = kernel.measure(flats.grads)
            kernel.step(flats, spans, settings)
            if is_checked:  # the comparison below is not part of the kernel's time
                return {}
            is_checked, weights = True, flats.master if flats.weights is None else flats.weights
            return {
                "weights": flats.master,
                "first moment": flats.mean,
                "second moment": flats.square,
                "count of weights that are badly rounded": _count_badly_rounded(weights, flats.master),
                "count of gradients that are not zeroed": flats.grads.count_nonzero().float(),
                "sum of squared gradients": squares,
                "count of gradients": nonzeros,
            }

        return run

    def exact() -> Results:
        mean = betas[0] * first + (1 - betas[0]) * grad / divisor
        square = betas[1] * second + (1 - betas[1]) * (grad / divisor) ** 2
        change = mean / (1 - betas[0] ** number) / ((square / (1 - betas[1] ** number)).sqrt() + eps)
        decayed = master * (1 - lr * decay)
        decayed[spans[1].elements] = master[spans[1].elements]
        return {
            "weights": decayed - lr * change,
            "first moment": mean,
            "second moment": square,
            "count of weights that are badly rounded": master.new_zeros(()),
            "count of gradients that are not zeroed": master.new_zeros(()),
            "sum of squared gradients": grad.double().square().sum(),
            "count of gradients": (grad != 0).sum().double(),
        }

    yield Case(prepare, exact)


def _count_badly_rounded(weights: Tensor, master: Tensor) -> Tensor:
    return (weights != master.to(weights.dtype)).sum().float()
