"""A whole model on the meta device: all that can be known of it without memory or a layout."""

import copy
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar, cast

import torch
from torch import Tensor

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.families.build import build_decoder, build_layer, decoder_of
from megatron_pp.families.registry import family_of
from megatron_pp.families.weight_names import WeightNames
from megatron_pp.lora.inject import inject_lora
from megatron_pp.lora.targets import Targets
from megatron_pp.model.block import Block, Layer
from megatron_pp.model.decoder import TIED_WEIGHT, Decoder
from megatron_pp.model.modules.described import CostSetting, ModuleCost, declarations_of
from megatron_pp.model.modules.layers import GroupedLinear
from megatron_pp.model.moe.router import Router
from megatron_pp.model.shard import Stacked
from megatron_pp.model.tracing import cost_of

Result = TypeVar("Result")
Shapes = dict[str, tuple[int, ...]]


class Outline:
    def __init__(self, cfg: MegatronPPModelConfig) -> None:
        """`cfg` is resolved, with its vocabulary size set."""
        self.cfg = cfg
        with torch.device("meta"):
            self.decoder = build_decoder(cfg)
            self.names = WeightNames(self.decoder, family_of(cfg))
            self.base_shapes = _shapes_of(self.decoder)
            """The parameters of the model without adapters."""
            self.targets = Targets(cfg, self.names) if cfg.lora else None
            of_the_adapter = inject_lora(self.decoder, self.targets) if self.targets else set()
        self.shapes = _shapes_of(self.decoder)
        self.adapter_shapes = {name: shape for name, shape in self.shapes.items() if name in of_the_adapter}
        """With LoRA, the parameters that an adapter's file holds: all that train, and its frozen modules."""
        if self.names.family.selection_bias_name:  # peft saves a module with its buffers
            self.adapter_shapes |= {
                name: shape
                for name, shape in self.selection_biases.items()
                if f"{name.rpartition('.')[0]}.weight" in of_the_adapter
            }
        self.trained = {name for name, parameter in self.decoder.named_parameters() if parameter.requires_grad}
        self.lowest_trained_layer = _lowest_trained_layer(self.trained, cfg)
        """The layers below this one need no backward. It is -1 if the embedding is trained."""
        self.declarations = declarations_of(self.decoder)
        self._layers: list[Layer | None] = [layer for _, layer in self.decoder.blocks()]
        self._first_of_kind = _first_of_each_kind(self._layers)
        self._costs: dict[CostSetting, dict[int, ModuleCost]] = {}

    def count(self, names: Iterable[str]) -> int:
        """The elements of these parameters."""
        return sum(math.prod(self.shapes[name]) for name in names)

    @functools.cached_property
    def of_experts(self) -> set[str]:
        """The parameters that have a part for each routed expert."""
        grouped = {name for name, module in self.decoder.named_modules() if isinstance(module, GroupedLinear)}
        return {name for name in self.shapes if name.rpartition(".")[0] in grouped}

    @functools.cached_property
    def selection_biases(self) -> Shapes:
        """The routers' buffers."""
        routers = ((name, module) for name, module in self.decoder.named_modules() if isinstance(module, Router))
        return {f"{name}.selection_bias": tuple(router.selection_bias.shape) for name, router in routers}

    @functools.cached_property
    def file_shapes(self) -> Shapes:
        """The parameters without adapters, and the buffers, that the family's files have a place for."""
        family, cfg = self.names.family, self.cfg
        shapes = self.base_shapes | (self.selection_biases if family.selection_bias_name else {})
        left_out = set(cfg.mtp_layers) - set(family.stored_mtp_layers(cfg))
        return {name: shape for name, shape in shapes.items() if layer_of(name) not in left_out}

    def predicts_ahead(self, name: str) -> bool:
        """Whether a parameter or buffer is in a layer of multi-token prediction."""
        return layer_of(name) in self.cfg.mtp_layers

    def stage(self, layers: Iterable[int] | None = None, is_first: bool = True, is_last: bool = True) -> Decoder:
        """A new stage with its adapters, on the default device."""
        return self._with_adapters(build_decoder(self.cfg, layers, is_first, is_last))

    def stage_of_sublayers(self, sublayers: range, is_first: bool, is_last: bool) -> Decoder:
        """As `stage`. Layer n has the halves 2n, its mixer, and 2n + 1, its MLP."""
        layers = {}
        for number, half in layers_in(sublayers):
            layer = build_layer(self.cfg, number)
            layers[number] = layer if half is None else cast(Block, layer).sublayers(self.cfg)[half]
        return self._with_adapters(decoder_of(self.cfg, layers, is_first, is_last))

    def _with_adapters(self, stage: Decoder) -> Decoder:
        if self.targets:
            inject_lora(stage, self.targets)
        stage.lowest_trained_layer = self.lowest_trained_layer
        return stage

    def stored_tensors(self, name: str) -> list[Stacked]:
        """The tensors of Hugging Face files that one parameter stacks, or that a selection bias is."""
        if name in self.selection_biases:
            return [self.names.selection_bias(name, self.selection_biases[name])]
        return self.names.tensors(name, self.shapes[name], self.declarations[name])

    def under_stored_names(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Views of whole parameters, as Hugging Face files cut and name them."""
        return {part.name: part.of(tensor) for name, tensor in weights.items() for part in self.stored_tensors(name)}

    def can_cut(self, number: int) -> bool:
        """Whether a stage may end inside this layer."""
        return isinstance(self._layers[number], Block)

    @functools.cached_property
    def halved(self) -> "Outline":
        """An outline whose `per_layer` counts halves. A layer that cannot be cut is all in its first."""
        with torch.device("meta"):
            of_kind = {
                first: layer.sublayers(self.cfg) or (layer, None) for first, layer in self.distinct_layers.items()
            }
        halved = copy.copy(self)
        halved._layers = [half for first in self._first_of_kind for half in of_kind[first]]
        halved._first_of_kind = [2 * first + half for first in self._first_of_kind for half in (0, 1)]
        halved._costs = {}
        return halved

    @functools.cached_property
    def distinct_layers(self) -> dict[int, Layer]:
        """The first layer of each kind, by its number."""
        return {number: layer for number, layer in self.decoder.blocks() if self._first_of_kind[number] == number}

    def per_layer(self, setting: CostSetting, convert: Callable[[ModuleCost], Result]) -> list[Result]:
        """What `convert` makes of each layer's cost. It is called once for each kind of layer."""
        if setting not in self._costs:
            of_part = functools.partial(cost_of, cfg=self.cfg, setting=setting)
            self._costs[setting] = {
                first: layer.cost(setting, of_part) if (layer := self._layers[first]) else ModuleCost()
                for first in dict.fromkeys(self._first_of_kind)
            }
        converted = {first: convert(cost) for first, cost in self._costs[setting].items()}
        return [converted[first] for first in self._first_of_kind]

    @property
    def has_backward(self) -> list[bool]:
        """Whether the backward reaches each of the layers, or halves, that `per_layer` lists."""
        per_layer = len(self._layers) // len(self.decoder.layers)
        return [index // per_layer >= self.lowest_trained_layer for index in range(len(self._layers))]


def layer_of(name: str) -> int | None:
    """The number of the layer that a parameter or buffer is in."""
    module, _, inside = name.partition(".")
    return int(inside.partition(".")[0]) if module == "layers" else None


def _lowest_trained_layer(trained: set[str], cfg: MegatronPPModelConfig) -> int:
    """Returns `num_layers` if only weights above the model's own layers are trained."""
    if TIED_WEIGHT in trained:
        return -1
    return min([cfg.num_layers, *(layer for name in trained if (layer := layer_of(name)) is not None)])


def layers_in(sublayers: range) -> Iterator[tuple[int, int | None]]:
    """Each layer's number, and which half of it is there, or None for both."""
    for number in range(sublayers.start // 2, (sublayers.stop + 1) // 2) if sublayers else ():
        has_first, has_second = 2 * number in sublayers, 2 * number + 1 in sublayers
        yield number, None if has_first and has_second else int(has_second)


def _first_of_each_kind(layers: Iterable[Layer | None]) -> list[int]:
    firsts: dict[object, int] = {}
    return [firsts.setdefault(layer and layer.kind(), number) for number, layer in enumerate(layers)]


def _shapes_of(model: Decoder) -> Shapes:
    return {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
