"""Every hot operation, and the kernels that can perform it. A new kernel is one row here."""

import enum
import functools
import importlib.machinery
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from megatron_pp.errors import ConfigError
from megatron_pp.kernels import (
    adamw,
    apex,
    attention,
    delta_rule,
    delta_trial,
    flash,
    fp8,
    grouped,
    matmul,
    norm,
    softmax,
    trials,
    update,
)
from megatron_pp.kernels import transformer_engine as engine
from megatron_pp.kernels.device import capability
from megatron_pp.kernels.native import experts as native_experts
from megatron_pp.kernels.native import library as native_library
from megatron_pp.kernels.native import linear as native_linear
from megatron_pp.kernels.native import softmax as native_softmax
from megatron_pp.kernels.native import update as native_update
from megatron_pp.kernels.native.activation import activate
from megatron_pp.kernels.problem import Problem
from megatron_pp.kernels.products import Products

Need = Callable[[Problem], str | None]
"""Says why a kernel cannot run, if it cannot."""


class Tier(enum.IntEnum):
    """Tiers are tried in order. In the first with a kernel that passes its trial, the fastest such kernel wins."""

    PREFERRED = enum.auto()
    CONTENDER = enum.auto()
    FALLBACK = enum.auto()
    ON_REQUEST = enum.auto()


class Kernel(NamedTuple):
    make: Callable[[Problem], Any]
    """Returns what the layers call. Optional libraries are imported no sooner than this."""
    needs: tuple[Need, ...] = ()
    tier: Tier = Tier.CONTENDER
    cpu_tier: Tier | None = None
    """Replaces `tier` on a CPU. There a tier has one kernel that can run, so that results never depend on timing."""

    def why_not(self, problem: Problem) -> str | None:
        return next(filter(None, (need(problem) for need in self.needs)), None)

    def tier_on(self, device: torch.device) -> Tier:
        return self.cpu_tier if self.cpu_tier and device.type == "cpu" else self.tier


class Operation(NamedTuple):
    trial: Callable[[Problem], Iterator[trials.Case]]
    kernels: dict[str, Kernel]
    """The kernels by name, with the likely fastest first."""
    tolerance: float | None = None
    """The highest `race.worst_error` that a kernel may have. None takes the default for the run's precision."""


def _ready(form: Any) -> Callable[[Problem], Any]:
    return lambda _: form


def _cpu(problem: Problem) -> str | None:
    return None if problem.device.type == "cpu" else "it is for CPUs"


def _gpu(least: tuple[int, int], below: tuple[int, int] = (99, 0)) -> Need:
    def need(problem: Problem) -> str | None:
        if problem.device.type == "cpu":
            return "it needs a GPU, and this run is on the CPU"
        found = capability(problem.device)
        return None if least <= found < below else f"it does not run on compute capability {found[0]}.{found[1]}"

    return need


def _bf16(problem: Problem) -> str | None:
    return None if problem.shapes.dtype == torch.bfloat16 else "it needs params_dtype=bfloat16"


def _heads_up_to(widest: int) -> Need:
    def need(problem: Problem) -> str | None:
        widths = problem.shapes.head_dim, problem.shapes.value_dim or problem.shapes.head_dim
        fits = all(width % 8 == 0 and width <= widest for width in widths)
        return None if fits else f"it needs a head_dim that is a multiple of 8, up to {widest}"

    return need


def _delta_keys_up_to(widest: int) -> Need:
    def need(problem: Problem) -> str | None:
        fits = all(sizes.key_dim <= widest for sizes in problem.shapes.delta_rules)
        return None if fits else f"it needs a linear_attention.key_head_dim up to {widest}"

    return need


def _no_window(problem: Problem) -> str | None:
    return "it has no sliding window" if problem.shapes.window else None


def _cudnn(_: Problem) -> str | None:
    # Earlier backwards take `head_dim` for the longest document, and write past their buffer (PyTorch PR 186142).
    if torch.__version__ < "2.14":
        return "it needs torch 2.14 or newer"
    is_recent = (torch.backends.cudnn.version() or 0) >= 91800  # the least for which PyTorch itself uses it
    return None if is_recent else "it needs cuDNN 9.18 or newer"


def _installed(module: str, package: str) -> Need:
    def need(_: Problem) -> str | None:
        # Looked for and not imported: a library that is there and does not load should fail its trial, with a warning.
        parent, _dot, child = module.partition(".")
        spec = importlib.util.find_spec(parent)
        if spec and child:
            spec = importlib.machinery.PathFinder.find_spec(child, spec.submodule_search_locations or [])
        return None if spec else f"it needs {package}, which is not installed"

    return need


def _library(require: Callable[[torch.device], None]) -> Need:
    def need(problem: Problem) -> str | None:
        try:
            require(problem.device)
        except ConfigError as error:
            return str(error)
        return None

    return need


def _compiler(problem: Problem) -> str | None:
    return None if problem.compile else "it needs model_cfg.compile, with the inductor backend"


def _no_amx(problem: Problem) -> str | None:
    uses_amx = problem.shapes.dtype == torch.bfloat16 and matmul.CPU_MULTIPLIES_BF16 and native_library.cpu_has_amx()
    return "PyTorch multiplies with this CPU's AMX units, and it does not" if uses_amx else None


def _native(form: Any, *needs: Need) -> Kernel:
    """One of our C++ kernels. A run that compiles nothing else does not compile these."""
    return Kernel(_ready(form), (_cpu, _compiler, lambda _: native_library.why_unavailable(), *needs), Tier.PREFERRED)


def _fp8_device(problem: Problem) -> str | None:
    if problem.device.type != "cpu":
        return _gpu(_ADA)(problem)
    return None if torch.__version__ >= "2.13" else "a CPU emulates it only from torch 2.13"


def _fp8_expert_widths(problem: Problem) -> str | None:
    fits = all(size % fp8.WIDTH_MULTIPLE == 0 for shape in problem.shapes.expert_linears for size in shape)
    return None if fits else f"it needs experts whose widths are multiples of {fp8.WIDTH_MULTIPLE}"


def _fused_attention(name: str, *needs: Need) -> Kernel:
    return Kernel(_ready(functools.partial(attention.fused_attention, name)), needs)


def _triton_weight_gradient(_: Problem) -> Callable[..., None]:
    from megatron_pp.kernels import triton_experts

    return triton_experts.add_group_products


def _triton_grouped(_: Problem) -> Products:
    from megatron_pp.kernels import triton_experts

    return grouped.gathering(triton_experts.multiply_groups)


def _triton_softmax(_: Problem) -> softmax.Softmax:
    from megatron_pp.kernels import triton_kernels

    return softmax.Softmax(triton_kernels.softmax_statistics, triton_kernels.softmax_gradient)


def _triton_update(_: Problem) -> update.Update:
    from megatron_pp.kernels import triton_update

    return triton_update.UPDATE


def _compiled_softmax(problem: Problem) -> softmax.Softmax:
    assert problem.compile is not None
    return softmax.Softmax(problem.compile(softmax.statistics), problem.compile(softmax.to_gradient))


_AMPERE, _ADA, _HOPPER, _BLACKWELL = (8, 0), (8, 9), (9, 0), (10, 0)
_TRITON = _gpu(_AMPERE), _installed("triton", "Triton")
_FP8_TOLERANCE = 0.08  # rounding costs 2.7% in E4M3 and 5.3% in E5M2, and a product has two such factors
_FP32_TOLERANCE = 1e-4

TABLE: dict[str, Operation] = {
    "attention": Operation(
        trials.attention,
        {
            "flash4": _fused_attention(
                "flash4", _gpu(_HOPPER), _bf16, _heads_up_to(256), _installed(flash.FLASH4_MODULE, "flash-attn-4")
            ),
            "flash3": _fused_attention(
                "flash3",
                *(_gpu(_HOPPER, _BLACKWELL), _bf16, _heads_up_to(256)),
                _installed(flash.FLASH3_MODULE, "FlashAttention 3"),
            ),
            "flash2": _fused_attention("flash2", _gpu(_AMPERE), _bf16, _heads_up_to(256)),
            "cudnn": _fused_attention("cudnn", _gpu(_HOPPER, (11, 0)), _bf16, _heads_up_to(128), _no_window, _cudnn),
            "native": _native(functools.partial(attention.fused_attention, "native"), _no_amx),
            "tiled": _fused_attention("tiled", _cpu),
            "masked": Kernel(_ready(attention.masked_attention), tier=Tier.FALLBACK),
        },
    ),
    "delta_rule": Operation(
        delta_trial.delta_rule,
        {
            "fla": Kernel(
                _ready(functools.partial(delta_rule.convolved_rule, "fla")),
                (*_TRITON, _bf16, _delta_keys_up_to(256), _installed("fla.ops", "fla-core")),
            ),
            "native": _native(delta_rule.native_rule),
            "chunked": Kernel(_ready(delta_rule.default_rule)),
        },
    ),
    "linear": Operation(
        trials.linear, {"native": _native(native_linear.PRODUCTS, _no_amx), "torch": Kernel(_ready(matmul.PRODUCTS))}
    ),
    "grouped": Operation(
        trials.grouped,
        {
            "triton": Kernel(_triton_grouped, (*_TRITON, _bf16)),
            "native": _native(grouped.gathering(native_experts.multiply_groups, activate), _no_amx),
            "grouped_mm": Kernel(_ready(grouped.GROUPED_MM)),
            "loop": Kernel(_ready(grouped.LOOP), tier=Tier.FALLBACK),
        },
    ),
    "weight_gradient": Operation(
        trials.weight_gradient,
        {
            "native": _native(native_linear.add_weight_gradient, _no_amx),
            "addmm": Kernel(_ready(matmul.add_weight_gradient)),
            "rounded": Kernel(_ready(matmul.add_rounded_weight_gradient), tier=Tier.FALLBACK),
        },
    ),
    "grouped_weight_gradient": Operation(
        trials.grouped_weight_gradient,
        {
            "triton": Kernel(_triton_weight_gradient, (*_TRITON, _bf16)),
            "native": _native(native_experts.add_group_products, _no_amx),
            "grouped_mm": Kernel(_ready(grouped.GROUPED_MM.add_weight_gradient)),
            "loop": Kernel(_ready(grouped.LOOP.add_weight_gradient), tier=Tier.FALLBACK),
        },
    ),
    "fp8_linear": Operation(
        trials.fp8_linear,
        {
            "torch": Kernel(
                _ready(Products(fp8.project, fp8.input_gradient, matmul.add_weight_gradient, fp8.convert)),
                (_fp8_device,),
                cpu_tier=Tier.ON_REQUEST,  # a CPU emulates it, slowly
            ),
            "transformer_engine": Kernel(_ready(engine.PRODUCTS), (_library(engine.require),)),
        },
        _FP8_TOLERANCE,
    ),
    "fp8_grouped": Operation(
        trials.fp8_grouped,
        {
            "torch": Kernel(_ready(grouped.FP8), (_gpu(_HOPPER, _BLACKWELL), _fp8_expert_widths)),
            "bf16": Kernel(_ready(None), tier=Tier.FALLBACK),  # None: the choice for `grouped` stays
        },
        _FP8_TOLERANCE,
    ),
    # Apex runs only on request: alone, a norm's time does not show what the compiler gains by fusing PyTorch's.
    "norm": Operation(
        trials.norm,
        {
            "torch": Kernel(_ready(norm.rms_norm)),
            "apex": Kernel(_ready(apex.rms_norm), (_library(apex.require_norm),), Tier.ON_REQUEST),
            "plain": Kernel(_ready(norm.plain_rms_norm), tier=Tier.FALLBACK),
        },
    ),
    "loss": Operation(
        trials.loss,
        {
            "triton": Kernel(_triton_softmax, _TRITON),
            "native": _native(native_softmax.SOFTMAX),
            # It moves as many bytes as "triton", and racing it would add a compilation to every first start.
            "compiled": Kernel(_compiled_softmax, (_compiler,), Tier.FALLBACK, cpu_tier=Tier.ON_REQUEST),
            "eager": Kernel(_ready(softmax.EAGER), tier=Tier.FALLBACK, cpu_tier=Tier.CONTENDER),
        },
    ),
    "update": Operation(
        trials.update,
        {
            "triton": Kernel(_triton_update, _TRITON),
            "native": _native(native_update.UPDATE),
            "torch": Kernel(_ready(update.in_passes(adamw.adamw_step))),
            "apex": Kernel(_ready(update.in_passes(apex.adamw_step)), (_library(apex.require_adam),), Tier.ON_REQUEST),
            "plain": Kernel(_ready(update.in_passes(adamw.plain_adamw_step)), tier=Tier.FALLBACK),
        },
        _FP32_TOLERANCE,
    ),
}
