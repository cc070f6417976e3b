"""Lists the kernels of the experts' grouped GEMMs, with their correctness checks. kernels/moe/ implements them."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from megatron_pp.autotune.table import requirements
from megatron_pp.autotune.table.correctness_checks import MOST_TOKENS, Case, RandomTensors, Results, with_gradients
from megatron_pp.autotune.table.libraries import QUACK
from megatron_pp.autotune.table.linear import adding_to, converted_by, matmul_operands
from megatron_pp.autotune.table.rows import Kernel, Need, Operation, Tier, ready
from megatron_pp.device.accelerator import capability
from megatron_pp.kernels.cute_dsl import load_cute_dsl
from megatron_pp.kernels.linear.matmul import compute_dtype
from megatron_pp.kernels.moe import fused_experts, grouped_gemm, native_experts, tilings
from megatron_pp.kernels.moe.activation import CLAMPED_SWIGLU_SLOPE
from megatron_pp.kernels.moe.fused_experts import FusedKernel
from megatron_pp.kernels.moe.grouped_gemm import GroupedMatmuls, SecondMatmul
from megatron_pp.kernels.moe.routes import Groups
from megatron_pp.kernels.moe.tilings import QuackTile, Tiling
from megatron_pp.kernels.problem import FORWARD, WEIGHT_GRADIENT, FusedExpertsShape, GroupedShape, Problem

_QUACK_MULTIPLE = 8  # its loads want strides of 16 bytes
_QUACK_LEAST_WIDTH = 128


class _Operands:
    """The random operands of one grouped GEMM with uneven experts. Of three or more, one gets one row and one none."""

    def __init__(self, problem: Problem, shape: GroupedShape) -> None:
        shapes = problem.shapes
        device = problem.device
        self._randn = RandomTensors(problem, seed=1)
        tokens = min(shapes.expert_rows // shapes.top_k, MOST_TOKENS)
        rows = tokens * shapes.top_k
        shares = [2 + expert % 3 for expert in range(shapes.experts)]
        ends = [rows * upto // sum(shares) for upto in itertools.accumulate(shares)]
        if shapes.experts >= 3:
            ends[0] = ends[1] = 1
        self.counts = [end - start for start, end in itertools.pairwise([0, *ends])]
        choices = torch.randperm(rows, generator=torch.Generator().manual_seed(0), device="cpu")
        routes = (choices // shapes.top_k).to(device), choices.argsort().view(tokens, -1).to(device)
        flags = shape.takes_tokens, shape.gives_tokens, shape.interleaves
        self.groups = Groups(torch.tensor(ends, dtype=torch.int32, device=device), *routes, *flags)

        x, self.weight, grad, self.total = matmul_operands(problem, rows, (shapes.experts, *shape[:2]))
        self.weight /= (shape.inputs if problem.direction == FORWARD else shape.outputs) ** 0.5
        self.x = x[: tokens if shape.takes_tokens else rows].to(compute_dtype(x))
        self.grad = grad[: tokens if shape.gives_tokens else rows].to(compute_dtype(x))
        self.second: SecondMatmul | None = None
        if shape.rank:
            matrix = (shape.outputs, shape.rank) if problem.direction == FORWARD else (shape.rank, shape.inputs)
            self.second = self.rows(shape.rank), self._randn(shapes.experts, *matrix) / shape.rank**0.5

    def rows(self, width: int) -> Tensor:
        return self._randn(sum(self.counts), width).to(self.x.dtype)

    def exact_output(self) -> Tensor:
        """Returns the forward's rows in fp32, with their features in the order of the weight's rows."""
        second = self._by_expert(self.second[0], self.second[1].mT) if self.second else 0
        return self._by_expert(self.groups.rows_of(self.x), self.weight.mT) + second

    def exact_input_gradient(self) -> Tensor:
        return self._by_expert(self.grad_rows(), self.weight) + (self._by_expert(*self.second) if self.second else 0)

    def grad_rows(self) -> Tensor:
        return self.groups.backwards().rows_of(self.groups.in_weight_order(self.grad))

    def _by_expert(self, rows: Tensor, matrices: Tensor) -> Tensor:
        parts = zip(rows.split(self.counts), matrices, strict=True)
        return torch.cat([part.float() @ matrix.float() for part, matrix in parts])


def grouped_cases(problem: Problem) -> Iterator[Case]:
    """Yields the case of a grouped GEMM's forward or input gradient."""
    operands = _Operands(problem, problem.shape)
    is_forward = problem.direction == FORWARD
    groups = operands.groups if is_forward else operands.groups.backwards()
    name, left = ("output", operands.x) if is_forward else ("gradient of the input", operands.grad)
    second = {"second": operands.second} if operands.second else {}

    def prepare(matmuls: GroupedMatmuls) -> Callable[[], Results]:
        multiply = matmuls.project if is_forward else matmuls.input_gradient
        converted = converted_by(matmuls, operands.weight)
        return lambda: {name: multiply(left, operands.weight, groups, *converted, **second)}

    def exact() -> Results:
        rows = groups.in_result_order(operands.exact_output()) if is_forward else operands.exact_input_gradient()
        return {name: rows[groups.places].sum(1) if groups.gives_tokens else rows}

    yield Case(prepare, exact)


def grouped_weight_gradient_cases(problem: Problem) -> Iterator[Case]:
    """Yields the case of a grouped GEMM's weight gradient."""
    operands = _Operands(problem, problem.shape)

    def exact() -> Results:
        total = operands.total.clone()
        factors = operands.grad_rows(), operands.groups.rows_of(operands.x)
        for matrix, grads, values in zip(total, *(factor.split(operands.counts) for factor in factors), strict=True):
            matrix += grads.float().T @ values.float()
        return {"gradient of the weight": total}

    yield Case(adding_to(operands.total, operands.grad, operands.x, operands.groups), exact)


def _matmul_of(problem: Problem) -> GroupedShape:
    """Returns the shape of the problem's matmul, whether or not that has an epilogue."""
    if not isinstance(shape := problem.shape, FusedExpertsShape):
        return shape
    if problem.direction == FORWARD:
        return GroupedShape(
            2 * shape.ffn, shape.hidden, takes_tokens=True, interleaves=not shape.limit, rank=shape.rank
        )
    return GroupedShape(shape.hidden, shape.ffn, gives_tokens=True, rank=shape.rank)


def _exact_activation(pre: Tensor, limit: float | None) -> Tensor:
    gate, up = pre[:, 0::2], pre[:, 1::2]
    if not limit:
        return gate * gate.sigmoid() * up
    gate = gate.clamp(max=limit)
    return gate * (CLAMPED_SWIGLU_SLOPE * gate).sigmoid() * (up.clamp(-limit, limit) + 1)


def _fused_cases(problem: Problem) -> Iterator[Case]:
    operands = _Operands(problem, _matmul_of(problem))
    shape = problem.shape
    spread = 0.7 * (shape.limit or 2)  # so that a limit is often passed
    if problem.direction == FORWARD:
        yield _activation_case(operands, shape, spread)
    else:
        yield _derivative_case(operands, shape, spread)


def _activation_case(operands: _Operands, shape: FusedExpertsShape, spread: float) -> Case:
    x = operands.x = operands.x * spread
    groups = operands.groups
    limit = shape.limit
    bias = operands.weight[:, :, 0] * shape.hidden**0.5 if shape.has_bias else None

    def prepare(kernel: FusedKernel) -> Callable[[], Results]:
        run = functools.partial(kernel.activate, x, operands.weight, groups, operands.second, bias, limit)
        return lambda: dict(zip(("pre-activation", "activation"), run(), strict=True))

    def exact() -> Results:
        pre = operands.exact_output()
        if bias is not None:
            for rows, expert_bias in zip(pre.split(operands.counts), bias, strict=True):
                rows += expert_bias
        pre = groups.in_result_order(pre)
        return {"pre-activation": pre, "activation": _exact_activation(pre, limit)}

    return Case(prepare, exact)


def _derivative_case(operands: _Operands, shape: FusedExpertsShape, spread: float) -> Case:
    pre = operands.rows(2 * shape.ffn) * spread
    gates = operands.rows(1)[:, 0].float().sigmoid()
    limit = shape.limit
    if limit:  # at the limit itself, either side's slope is right
        pre = pre.where(pre.abs() != limit, 0)
    names = "gradient of the pre-activation", "gated activation", "gradient of the gates"

    def prepare(kernel: FusedKernel) -> Callable[[], Results]:
        arguments = operands.grad, operands.weight, operands.groups.backwards(), operands.second
        return lambda: dict(zip(names, kernel.differentiate(*arguments, pre, gates, limit), strict=True))

    def exact() -> Results:
        def gated(pre: Tensor, gates: Tensor) -> Tensor:
            return _exact_activation(pre, limit) * gates[:, None]

        inputs = {"the pre-activation": pre.float(), "the gates": gates}
        found = with_gradients(gated, inputs, operands.exact_input_gradient())
        return {"gated activation": found.pop("output"), **found}

    return Case(prepare, exact)


def _triton_tilings(problem: Problem) -> list[Tiling]:
    outputs, inputs, *_ = _matmul_of(problem)
    gpu = requirements.HOPPER if problem.device.type == "cpu" else capability(problem.device)  # a CPU interprets Triton
    if problem.direction == WEIGHT_GRADIENT:
        return tilings.fitting(tilings.WEIGHT_GRADIENTS, (outputs, inputs, None), gpu)
    if problem.direction == FORWARD:
        return tilings.fitting(tilings.MATMULS, (None, outputs, inputs), gpu)
    has_epilogue = isinstance(problem.shape, FusedExpertsShape)
    return tilings.fitting(tilings.DERIVATIVES if has_epilogue else tilings.MATMULS, (None, inputs, outputs), gpu)


def _triton(make: Callable[[Callable[[str], Any]], Any]) -> Kernel:
    """Returns a row. `make` is given a function that looks up a kernel of triton_experts, with the tiling bound."""

    def with_tiling(_: Problem, tiling: Tiling) -> Any:
        from megatron_pp.kernels.moe import triton_experts

        return make(lambda name: functools.partial(getattr(triton_experts, name), tiling=tiling))

    return Kernel(with_tiling, (requirements.triton, requirements.bf16), settings=_triton_tilings)


def _quack_tiles(problem: Problem) -> list[QuackTile]:
    shape, generation = _matmul_of(problem), capability(problem.device)[0]
    gathers = shape.takes_tokens if problem.direction == FORWARD else shape.gives_tokens
    gathers |= problem.direction == WEIGHT_GRADIENT and shape.takes_tokens
    return [tile for tile in tilings.QUACK_TILES if tile.generation == generation and (gathers or not tile.tma_gather)]


def _quack_widths(problem: Problem) -> str | None:
    shape = _matmul_of(problem)
    if min(shape.outputs, shape.inputs) < _QUACK_LEAST_WIDTH:
        return f"its tiles are too large for an adapter's matrices, or for experts narrower than {_QUACK_LEAST_WIDTH}"
    sizes = shape.outputs // 2 if shape.interleaves else shape.outputs, shape.inputs, shape.rank
    fits = all(size % _QUACK_MULTIPLE == 0 for size in sizes)
    return None if fits else f"it needs widths and a LoRA rank that are multiples of {_QUACK_MULTIPLE}"


def _quack_epilogues(problem: Problem) -> str | None:
    shape = problem.shape
    if shape.rank and (shape.limit or problem.direction != FORWARD):
        return "it cannot add an adapter's term before this epilogue"
    return "its clamped SwiGLU needs experts with biases" if shape.limit and not shape.has_bias else None


def _quack(make: Callable[[Callable[[str], Any]], Any], *conditions: Need) -> Kernel:
    """Returns a row for quack_experts, as `_triton` does for triton_experts."""

    def with_tile(_: Problem, tile: QuackTile) -> Any:
        load_cute_dsl()
        from megatron_pp.kernels.moe import quack_experts

        return make(lambda name: functools.partial(getattr(quack_experts, name), tile=tile))

    conditions = requirements.gpu(requirements.HOPPER, (11, 0)), requirements.bf16, _quack_widths, *conditions
    return Kernel(with_tile, conditions, settings=_quack_tiles, library=QUACK)


def _fused_kernel(named: Callable[[str], Any]) -> FusedKernel:
    return FusedKernel(named("activate"), named("differentiate"))


def _grouped_matmuls(named: Callable[[str], Any]) -> GroupedMatmuls:
    return grouped_gemm.gathering(named("multiply_groups"))


def _weight_gradient(named: Callable[[str], Any]) -> Callable[..., None]:
    return named("add_grouped_weight_gradient")


FUSED_EXPERTS = Operation(
    lambda shapes: shapes.fused_experts,
    _fused_cases,
    {
        "quack": _quack(_fused_kernel, _quack_epilogues),
        "triton": _triton(_fused_kernel),
        "plain": Kernel(ready(fused_experts.PLAIN), tier=Tier.FALLBACK),
    },
)
GROUPED = Operation(
    lambda shapes: [(shape, direction) for shape, direction in shapes.grouped if direction != WEIGHT_GRADIENT],
    grouped_cases,
    {
        "quack": _quack(_grouped_matmuls),
        "triton": _triton(_grouped_matmuls),
        "native": requirements.native(native_experts.MATMULS, requirements.no_amx),
        "grouped_mm": Kernel(ready(grouped_gemm.GROUPED_MM)),
        "loop": Kernel(ready(grouped_gemm.LOOP), tier=Tier.FALLBACK),
    },
)
GROUPED_WEIGHT_GRADIENTS = Operation(
    lambda shapes: [(shape, direction) for shape, direction in shapes.grouped if direction == WEIGHT_GRADIENT],
    grouped_weight_gradient_cases,
    {
        "quack": _quack(_weight_gradient),
        "triton": _triton(_weight_gradient),
        "grouped_mm": Kernel(ready(grouped_gemm.GROUPED_MM.add_weight_gradient)),
        "loop": Kernel(ready(grouped_gemm.LOOP.add_weight_gradient), tier=Tier.FALLBACK),
    },
)
