"""Lists the kernels of the softmax of cross-entropy, with their correctness check."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from megatron_pp.autotune.table import requirements
from megatron_pp.autotune.table.correctness_checks import Case, RandomTensors, Results, with_gradients
from megatron_pp.autotune.table.rows import Kernel, Operation, Tier, each, ready
from megatron_pp.distributed.collectives import Peers
from megatron_pp.kernels.loss.cross_entropy import chunk_tokens, spare_rows
from megatron_pp.kernels.loss.softmax import EAGER, Softmax, statistics, to_gradient
from megatron_pp.kernels.loss.z_loss import ZLoss
from megatron_pp.kernels.problem import Problem


def _loss_case(problem: Problem, has_z_loss: bool) -> Case:
    shapes = problem.shapes
    vocab = shapes.vocab
    randn = RandomTensors(problem)
    tokens = min(shapes.tokens, chunk_tokens(vocab, problem.device))
    padded = randn(tokens, vocab + spare_rows(vocab)).mul_(4)  # so that some probabilities are large enough to count
    places = torch.arange(tokens, device=problem.device)
    targets = (vocab - 1 - 7919 * places) % vocab
    weights = (places % 5 != 1) / 2
    z_weights = (places % 3) / 32  # large, so that a kernel that ignores them or mixes them up with `weights` fails

    def prepare(softmax: Softmax) -> Callable[[], Results]:
        step = (softmax._replace(unsplit=None) if shapes.splits_vocab else softmax).step
        logits = padded.clone()[:, :vocab]
        alone = Peers()
        total = weights.new_zeros(())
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


def _cases(problem: Problem) -> Iterator[Case]:
    yield _loss_case(problem, has_z_loss=False)  # an evaluation never has one
    if problem.shapes.has_z_loss:
        yield _loss_case(problem, has_z_loss=True)


def _triton(_: Problem) -> Softmax:
    from megatron_pp.kernels.loss import triton_softmax

    return Softmax(triton_softmax.softmax_statistics, triton_softmax.softmax_gradient)


def _compiled(problem: Problem) -> Softmax:
    assert problem.compile is not None
    return Softmax(problem.compile(statistics), problem.compile(to_gradient))


LOSS = Operation(
    lambda shapes: each([shapes.vocab]),
    _cases,
    {
        "triton": Kernel(_triton, (requirements.triton,)),
        # It moves as many bytes as "triton", and timing it would add a compilation to every first start.
        "compiled": Kernel(_compiled, (requirements.compiler,), Tier.FALLBACK, cpu_tier=Tier.ON_REQUEST),
        "eager": Kernel(ready(EAGER), tier=Tier.FALLBACK, cpu_tier=Tier.PREFERRED),
    },
)
