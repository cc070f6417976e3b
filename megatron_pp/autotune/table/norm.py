"""Lists the RMSNorm kernels, with their correctness check."""

from collections.abc import Iterator

from torch import Tensor

from megatron_pp.autotune.table import requirements
from megatron_pp.autotune.table.correctness_checks import MOST_TOKENS, Case, RandomTensors, with_gradients
from megatron_pp.autotune.table.rows import Kernel, Operation, Tier, each, ready
from megatron_pp.kernels import apex, norm
from megatron_pp.kernels.problem import Problem


def _cases(problem: Problem) -> Iterator[Case]:
    shapes, width = problem.shapes, problem.shape
    dtype = shapes.hidden_state_dtype if width == shapes.norm_widths[0] else shapes.dtype
    randn = RandomTensors(problem)
    tokens = min(shapes.tokens, MOST_TOKENS)
    eps = 0.5  # large, so that a kernel that ignores it fails
    inputs = {"the input": randn(tokens, width, dtype=dtype), "the weight": randn(width)}
    grad = randn(tokens, width)

    def plain(x: Tensor, weight: Tensor) -> Tensor:
        return weight * x / (x.square().mean(-1, keepdim=True) + eps).sqrt()

    yield Case(
        lambda kernel: lambda: with_gradients(lambda x, weight: kernel(x, weight, eps), inputs, grad),
        lambda: with_gradients(plain, {name: tensor.float() for name, tensor in inputs.items()}, grad),
    )


# Apex runs only on request: alone, a norm's time does not show what the compiler gains by fusing PyTorch's.
NORM = Operation(
    lambda shapes: each(shapes.norm_widths),
    _cases,
    {
        "torch": Kernel(ready(norm.rms_norm)),
        "apex": Kernel(ready(apex.rms_norm), (requirements.from_check(apex.require_norm),), Tier.ON_REQUEST),
        "plain": Kernel(ready(norm.plain_rms_norm), tier=Tier.FALLBACK),
    },
)
