"""Checks a model's widths against an FP8 recipe. It needs no GPU, so dry runs and the planner do it too."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.errors import ConfigError
from megatron_pp.kernels.fp8.linear import RECIPES, WIDTH_MULTIPLE
from megatron_pp.model.block import Layer
from megatron_pp.model.modules.layers import GroupedLinear, Linear

Layers = Mapping[int, Layer]
"""One unsharded layer of each kind, by its layer number."""


class _Width(NamedTuple):
    """The size of the inputs or outputs of one linear that multiplies in FP8."""

    module: str
    side: str
    size: int
    ranks: int
    """The number of tensor-parallel ranks that shard it."""
    is_padded: bool


def require_fp8_widths(cfg: MegatronPPModelConfig, layers: Layers) -> None:
    """Raises ConfigError if the model's widths do not fit its FP8 recipe.

    An unset recipe is checked as row-wise scaling, which it can fall back to, and may leave the experts in bf16.
    """
    if not cfg.fp8 or not (reason := why_not_widths(cfg.fp8_recipe or "row", cfg, layers, bool(cfg.fp8_recipe))):
        return
    setting = f"fp8_recipe={cfg.fp8_recipe}" if cfg.fp8_recipe else "fp8=true"
    others = [each for each in RECIPES if not why_not_widths(each, cfg, layers, must_take_experts=True)]
    if others:
        fix = f"set model_cfg.fp8_recipe={others[0]}"
    else:
        fix = "unset fp8 and fp8_recipe" if cfg.fp8_recipe else "unset fp8"
    raise ConfigError(f"model_cfg.{setting} cannot be honoured: {reason}", advice=f"change that width, or {fix}")


def why_not_widths(recipe: str, cfg: MegatronPPModelConfig, layers: Layers, must_take_experts: bool) -> str | None:
    """Returns the reason why the model's widths do not fit the recipe, or None.

    Unless `must_take_experts`, experts whose widths fit no recipe are left in bf16, and do not count.
    """
    tp = cfg.parallel.tp
    has_own_scales = cfg.kernels.fp8_linear.lower() == "transformer_engine"
    if reason := _first_misfit("row" if has_own_scales else recipe, _widths(layers, Linear, tp)):
        return reason
    if cfg.kernels.fp8_grouped.lower() == "bf16" or (not must_take_experts and experts_fit_no_recipe(layers)):
        return None
    reason = _first_misfit(recipe, _widths(layers, GroupedLinear, tp))
    return reason and f"{reason} (model_cfg.kernels.fp8_grouped=bf16 leaves the experts out)"


def experts_fit_no_recipe(layers: Layers) -> bool:
    return _first_misfit("row", _widths(layers, GroupedLinear, tp=1)) is not None


def _first_misfit(recipe: str, widths: Iterator[_Width]) -> str | None:
    for module, side, size, ranks, is_padded in widths:
        multiple = WIDTH_MULTIPLE if is_padded else RECIPES[recipe].width_multiple
        if size % (multiple * ranks):
            share = f", which is {size // ranks} on each rank of parallel.tp={ranks}" if ranks > 1 else ""
            return f"the {recipe} recipe needs multiples of {multiple}, and {module} has {size} {side}{share}"
    return None


def _widths(layers: Layers, kind: type[Linear | GroupedLinear], tp: int) -> Iterator[_Width]:
    for number, layer in layers.items():
        for name, module in layer.named_modules(prefix=f"layers.{number}"):
            if (
                not isinstance(module, kind)
                or module.is_adapter
                or (isinstance(module, Linear) and not module.takes_fp8)
            ):
                continue
            split = module.split if isinstance(module, Linear) else None
            yield _Width(name, "inputs", module.in_features, tp if split == "rows" else 1, is_padded=False)
            is_padded = isinstance(module, Linear) and split is None
            yield _Width(name, "outputs", module.out_features, tp if split == "columns" else 1, is_padded)
