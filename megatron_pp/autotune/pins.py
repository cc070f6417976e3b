"""Finds the operations that a model performs, and the kernels that `model_cfg.kernels` pins for them."""

from typing import NamedTuple

from megatron_pp.autotune.table import TABLE
from megatron_pp.config.kernels import AUTO
from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.config.optim import OptimConfig
from megatron_pp.config.schema.keys import one_of
from megatron_pp.errors import ConfigError
from megatron_pp.kernels.problem import WEIGHT_GRADIENT, Shapes
from megatron_pp.migrations import kernels as kernel_migrations

_ONLY_IN_TRAINING = ("weight_gradient", "grouped_weight_gradient", "update")


class Pin(NamedTuple):
    """A kernel that the user has chosen for an operation, in place of autotuning."""

    kernel: str
    key: str
    """The setting that asks for it."""


def pins_of(cfg: MegatronPPModelConfig, optim_cfg: OptimConfig | None) -> dict[str, Pin]:
    """Returns the pins by operation. Raises ConfigError for one that names no kernel or can have no effect."""
    pins = {}
    for operation, entry in TABLE.items():
        name = getattr(cfg.kernels, operation)
        key = f"model_cfg.kernels.{operation}"
        names = [AUTO, *entry.kernels]
        if (operation, name.lower()) in kernel_migrations.REMOVED_KERNELS:
            raise ConfigError(
                f"{key}={name} names a kernel that has been removed", advice=f"drop the pin, or use {one_of(names)}"
            )
        if name.lower() not in names:
            raise ConfigError(f"{key}={name} is not a kernel", advice=f"use {one_of(names)}")
        if name.lower() != AUTO:
            pins[operation] = Pin(name.lower(), key)
    if optim_cfg and optim_cfg.optimizer and (update := pins.get("update")):
        raise ConfigError(
            f"{update.key}={update.kernel} has no effect with optim_cfg.optimizer={optim_cfg.optimizer.tag}",
            advice=f"set it to {AUTO}",
        )
    return pins


def operations_of(cfg: MegatronPPModelConfig, shapes: Shapes, pins: dict[str, Pin], trains: bool) -> list[str]:
    """Lists the operations that the model performs, and adds to `pins` any that another one implies.

    A frozen model ignores the pins that are about training, so that it can share a config with a trained one.
    """
    trains_experts = any(direction == WEIGHT_GRADIENT for _, direction in shapes.grouped)
    # For each operation, this is what the model would need in order to perform it, or False if it does.
    lacks = {
        "attention": not shapes.attentions and "layers with attention",
        "delta_rule": not shapes.delta_rules and "layers of linear attention",
        "fused_experts": not shapes.fused_experts and "experts that are not in FP8, and whose adapters have no dropout",
        "grouped": not cfg.moe and "experts",
        "weight_gradient": not shapes.trained_linears and "a linear that is trained",
        "grouped_weight_gradient": not trains_experts and "experts that are trained",
        "fp8_linear": not cfg.fp8 and "model_cfg.fp8=true",
        "fp8_grouped": not (cfg.fp8 and cfg.moe) and "experts and model_cfg.fp8=true",
    }
    for operation, pin in pins.items():
        if lack := lacks.get(operation):
            raise ConfigError(
                f"{pin.key}={pin.kernel} would have no effect, as it needs {lack}", advice=f"set it to {AUTO}"
            )
    if shapes.fused_experts and "grouped" in pins:  # that pin is for all the experts' matmuls
        pins.setdefault("fused_experts", pins["grouped"])
    return [name for name in TABLE if not lacks.get(name) and (trains or name not in _ONLY_IN_TRAINING)]
