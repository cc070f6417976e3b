"""Builds a model's layers from what its family and its plug-ins supply."""

from collections.abc import Callable, Iterable

from torch import nn

from megatron_pp.config.model import LAYER_PLUG_INS, MegatronPPModelConfig
from megatron_pp.config.schema.user_code import explaining_user_errors
from megatron_pp.errors import ConfigError
from megatron_pp.families.registry import family_of
from megatron_pp.model.block import CustomLayer, DenseBlock, Layer, MoEBlock
from megatron_pp.model.decoder import Decoder
from megatron_pp.model.modules.plain_modules import with_our_linears
from megatron_pp.model.moe.layer import MoE
from megatron_pp.model.multi_token_prediction import PredictionLayer

Builder = Callable[[MegatronPPModelConfig, int], nn.Module | None]


def build_decoder(
    cfg: MegatronPPModelConfig, layers: Iterable[int] | None = None, is_first: bool = True, is_last: bool = True
) -> Decoder:
    """Builds the model, or one pipeline stage of it, on the default device, without adapters and uninitialised."""
    numbers = range(cfg.num_layers) if layers is None else layers
    return decoder_of(cfg, {number: build_layer(cfg, number) for number in numbers}, is_first, is_last)


def decoder_of(cfg: MegatronPPModelConfig, layers: dict[int, Layer], is_first: bool, is_last: bool) -> Decoder:
    """Wraps `layers` in a decoder. The last stage also gets the multi-token prediction layers."""
    mtp_layers = {number: build_layer(cfg, number) for number in (cfg.mtp_layers if is_last else ())}
    return Decoder(cfg, family_of(cfg).style, layers | mtp_layers, is_first, is_last)


def build_layer(cfg: MegatronPPModelConfig, number: int) -> Layer:
    """Builds one layer. A plug-in's module takes the place of the family's, wherever it returns one."""
    family = family_of(cfg)
    plugged = {
        key: module
        for key in LAYER_PLUG_INS
        if (plug_in := getattr(cfg, key)) and (module := _build(plug_in.build, cfg, number)) is not None
    }

    def part(key: str) -> nn.Module | None:
        return plugged[key] if key in plugged else _build(getattr(family, key), cfg, number)

    layer: Layer
    if (block := part("block")) is not None:
        if unused := sorted(plugged.keys() - {"block"}):
            raise ConfigError(
                f"layer {number} is a whole {type(block).__name__}, so it has no place for model_cfg.{unused[0]}",
                advice="have one of the two build None for that layer",
            )
        layer = CustomLayer(cfg, block)
    else:
        mixer, mlp = part("mixer"), part("mlp")
        if mixer is None or mlp is None:
            raise ConfigError(
                f"the family {family.name} gives layer {number} no mixer or no MLP", advice="return a module"
            )
        layer = (
            MoEBlock(cfg, family.style, mixer, mlp)
            if isinstance(mlp, MoE)
            else DenseBlock(cfg, family.style, mixer, mlp)
        )
    if cfg.has_experts(number) and not isinstance(layer, MoEBlock):
        raise ConfigError(
            f"model_cfg.moe puts experts in layer {number}, where {type(layer.parts()[-1]).__name__} takes their place",
            advice="build None for that layer, or raise moe.num_dense_layers",
        )
    return PredictionLayer(cfg, family.style, layer) if number in cfg.mtp_layers else layer


def _build(builder: Builder, cfg: MegatronPPModelConfig, number: int) -> nn.Module | None:
    """Calls a family's or a plug-in's builder, checks its result, and replaces its linears with ours."""
    name = builder.__qualname__
    with explaining_user_errors(f"{name} for layer {number}"):
        module = builder(cfg, number)
    if not isinstance(module, nn.Module | None):
        raise ConfigError(f"{name} returned a {type(module).__name__}", advice="return an nn.Module, or None")
    return None if module is None else with_our_linears(module)
