"""Chooses a model's FP8 scaling recipe, the same on all ranks, together with its kernels.

The recipe is the one that `model_cfg.fp8_recipe` names, else that of the run that is being continued. Either is
honoured or refused. With neither, it is the best that the GPU and the model's widths can take.
"""

import logging
from pathlib import Path

import torch

from megatron_pp.autotune.choice import Choice, choose_kernels
from megatron_pp.autotune.fp8_widths import Layers, experts_fit_no_recipe, require_fp8_widths, why_not_widths
from megatron_pp.config.model import FP8Recipe, MegatronPPModelConfig
from megatron_pp.config.optim import OptimConfig
from megatron_pp.device import fp8_support
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.errors import ConfigError
from megatron_pp.kernels.fp8.linear import RECIPES
from megatron_pp.kernels.problem import Problem

logger = logging.getLogger(__name__)


def choose_recipe_and_kernels(
    cfg: MegatronPPModelConfig,
    optim_cfg: OptimConfig | None,
    problem: Problem,
    layers: Layers,
    mesh: Mesh,
    run_folder: Path | None,
    kept: FP8Recipe | None,
) -> tuple[FP8Recipe | None, Choice]:
    """Returns the FP8 recipe, or None, and the kernels for it. Every rank must call it.

    `kept` is the recipe of the run that is being continued.
    """

    def choose(recipe: FP8Recipe | None) -> Choice:
        with_recipe = problem._replace(shapes=problem.shapes._replace(fp8_recipe=recipe))
        return choose_kernels(cfg, optim_cfg, with_recipe, mesh, run_folder)

    recipes = _candidates(cfg, kept, problem.device, layers, mesh)
    failure = None
    for recipe in recipes:
        try:
            choice = choose(recipe)
        except ConfigError as error:
            if recipe == recipes[-1]:
                raise
            failure = f"the {recipe} recipe does not work here, so FP8 scales by row: {error}"
        else:
            break
    if cfg.fp8_recipe and "bf16" in choice.names.get("fp8_grouped", "") and _has_fp8_experts(cfg):
        raise ConfigError(
            f"model_cfg.fp8_recipe={recipe} has no working kernel for the routed experts",
            advice="set model_cfg.kernels.fp8_grouped=bf16 to leave them out, or choose another recipe",
        )
    if failure and mesh.rank == 0:
        logger.warning("%s", failure)
    if recipe:
        logger.info("FP8 recipe: %s%s", recipe, ", emulated on the CPU" if mesh.device.type == "cpu" else "")
    return recipe, choice


def _candidates(
    cfg: MegatronPPModelConfig, kept: FP8Recipe | None, device: torch.device, layers: Layers, mesh: Mesh
) -> list[FP8Recipe | None]:
    """Returns the recipes to try in turn. None stands for a model in which nothing follows a recipe."""
    if not cfg.fp8:
        return [None]
    require_fp8_widths(cfg, layers)
    if _pinned(cfg, "fp8_linear") == "transformer_engine" and not _has_fp8_experts(cfg):
        if cfg.fp8_recipe:
            raise ConfigError(
                f"model_cfg.fp8_recipe={cfg.fp8_recipe} has no effect with kernels.fp8_linear=transformer_engine, "
                "which has one scale for each tensor",
                advice="drop one of the two",
            )
        return [None]
    if required := cfg.fp8_recipe or kept:
        with mesh.sync_errors():
            _require(required, cfg, device, layers)
        return [required]
    if device.type == "cpu" and _pinned(cfg, "fp8_linear") != "torch":
        return [None]  # emulation is slow, so it must be asked for; the table says how
    best = fp8_support.preferred_recipes(device)[0]
    reason = _why_not(best, cfg, device, layers, must_take_experts=False)
    if mesh.first_of(reason) or not _is_same_on_all_ranks(best, mesh):
        return ["row"]
    return list(fp8_support.preferred_recipes(device))


def _require(recipe: FP8Recipe, cfg: MegatronPPModelConfig, device: torch.device, layers: Layers) -> None:
    """Raises ConfigError if the GPU or the model's widths do not support a recipe that the run must use."""
    if not (reason := _why_not(recipe, cfg, device, layers, must_take_experts=cfg.fp8_recipe is not None)):
        return
    others = [each for each in fp8_support.preferred_recipes(device) if not _why_not(each, cfg, device, layers, True)]
    if others:
        fix = f"set model_cfg.fp8_recipe={others[0]}"
    else:
        fix = "change the widths, parallel.tp or the GPU, or unset fp8 and fp8_recipe"
    if cfg.fp8_recipe:
        raise ConfigError(f"model_cfg.fp8_recipe={recipe} cannot be honoured: {reason}", advice=fix)
    raise ConfigError(
        f"this run was trained with model_cfg.fp8_recipe={recipe}, and keeps it, but {reason}", advice=fix
    )


def _why_not(
    recipe: FP8Recipe, cfg: MegatronPPModelConfig, device: torch.device, layers: Layers, must_take_experts: bool
) -> str | None:
    """Returns the first reason why the recipe cannot be used, or None."""
    reasons = [fp8_support.why_no_matmul(recipe, device), why_not_widths(recipe, cfg, layers, must_take_experts)]
    if _has_fp8_experts(cfg) and (must_take_experts or not experts_fit_no_recipe(layers)):
        kernel_reasons = {
            "torch": fp8_support.why_no_grouped_matmul(recipe, device),
            "triton": fp8_support.why_no_triton_matmul(recipe),
        }
        if (pin := _pinned(cfg, "fp8_grouped")) in kernel_reasons:
            reasons.append(
                kernel_reasons[pin] and f"model_cfg.kernels.fp8_grouped={pin} is set, and {kernel_reasons[pin]}"
            )
        elif all(kernel_reasons.values()):
            reasons.append(kernel_reasons["torch"])
    return next(filter(None, reasons), None)


def _is_same_on_all_ranks(recipe: FP8Recipe, mesh: Mesh) -> bool:
    number = list(RECIPES).index(recipe)
    highest, negated_lowest = mesh.all_reduce_max(number, -number)
    return highest == -negated_lowest


def _has_fp8_experts(cfg: MegatronPPModelConfig) -> bool:
    return cfg.moe is not None and _pinned(cfg, "fp8_grouped") != "bf16"


def _pinned(cfg: MegatronPPModelConfig, operation: str) -> str:
    return str(getattr(cfg.kernels, operation)).lower()
