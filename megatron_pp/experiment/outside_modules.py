"""Checks, before the first step, that the modules of a family or a plug-in can honour the config."""

from torch import nn

from megatron_pp.errors import ConfigError
from megatron_pp.model.block import Block
from megatron_pp.model.modules.layers import Linear
from megatron_pp.model.tracing import trace
from megatron_pp.outline import Outline

_TRACED_TOKENS = 24


def require_sound_modules(outline: Outline) -> None:
    """Raises ConfigError if a setting would have no effect on the model's modules, or if layers share a parameter."""
    cfg = outline.cfg
    layers = outline.distinct_layers
    for layer in layers.values():
        for part in layer.user_parts():
            unseeded = trace(part, cfg, _TRACED_TOKENS).unseeded
            for name in sorted(unseeded) if cfg.lora and cfg.lora.dropout else ():
                if isinstance(linear := part.get_submodule(name), Linear) and linear.lora is not None:
                    raise ConfigError(
                        f"model_cfg.lora.dropout cannot reach the adapter of {type(part).__name__}.{name}, which is "
                        "called without seeds",
                        advice="pass it pack.seeds(n), or set the dropout to 0",
                    )
    if not any(isinstance(layer, Block) for layer in layers.values()):
        for setting, is_set in (("hidden_dropout", cfg.hidden_dropout), ("recompute", cfg.recompute == "selective")):
            if is_set:
                raise ConfigError(
                    f"model_cfg.{setting}={getattr(cfg, setting)} acts on a block's mixer and MLP, and every layer "
                    "here is one whole module",
                    advice="unset it, or supply model_cfg.mixer and mlp instead",
                )
    owners: dict[nn.Parameter, int] = {}
    for number, layer in outline.decoder.blocks():
        for name, parameter in layer.named_parameters():
            if owners.setdefault(parameter, number) != number:
                raise ConfigError(
                    f"layers {owners[parameter]} and {number} share {name}, and a pipeline may part them",
                    advice="build a new module for each layer",
                )
