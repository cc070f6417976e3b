"""Lists the kernels of the AdamW update, with their correctness check."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from megatron_pp.autotune.table import requirements
from megatron_pp.autotune.table.correctness_checks import Case, RandomTensors, Results
from megatron_pp.autotune.table.rows import Kernel, Operation, Tier, each, ready
from megatron_pp.kernels import apex
from megatron_pp.kernels.optimizer import adamw
from megatron_pp.kernels.optimizer.update import Flats, Settings, Span, Update, in_passes
from megatron_pp.kernels.problem import Problem

_UPDATED_ELEMENTS = 1 << 22


def _cases(problem: Problem) -> Iterator[Case]:
    # The settings are large, so that a kernel that ignores any one of them fails.
    lr = 0.5
    betas = (0.8, 0.9)
    eps = 0.1
    decay = 0.3
    divisor = 2.0
    number = 3  # of the step
    timed_elements = _UPDATED_ELEMENTS if problem.device.type == "cpu" else 8 * _UPDATED_ELEMENTS  # beyond the cache
    elements = problem.shape or timed_elements  # a caller that times nothing may ask for fewer
    master, grad, first, second = state = RandomTensors(problem)(4, elements, dtype=torch.float32)
    second.square_()
    grad[::3] = 0
    state[:, 1003:1024] = 0  # padding
    spans = [Span(slice(0, 1003), decay), Span(slice(1024, 5120), 0.0), Span(slice(5120, elements), decay)]
    settings = Settings(number, lr, betas, eps, divisor)
    dtype = problem.shapes.dtype

    def prepare(kernel: Update) -> Callable[[], Results]:
        flats = Flats._make([*state.clone(), None if dtype == torch.float32 else master.to(dtype)])
        is_checked = False

        def run() -> Results:
            nonlocal is_checked
            squares, nonzeros = kernel.measure(flats.grads)
            kernel.step(flats, spans, settings)
            if is_checked:  # the comparison below is not part of the kernel's time
                return {}
            is_checked = True
            weights = flats.master if flats.weights is None else flats.weights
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


def _triton(_: Problem) -> Update:
    from megatron_pp.kernels.optimizer import triton_update

    return triton_update.UPDATE


UPDATE = Operation(
    lambda _: each([None]),
    _cases,
    {
        "triton": Kernel(_triton, (requirements.triton,)),
        "torch": Kernel(ready(in_passes(adamw.adamw_step))),
        "apex": Kernel(
            ready(in_passes(apex.adamw_step)), (requirements.from_check(apex.require_adam),), Tier.ON_REQUEST
        ),
        "plain": Kernel(ready(in_passes(adamw.plain_adamw_step)), tier=Tier.FALLBACK),
    },
    tolerance=1e-4,
)
