"""The outline of a model: the whole model built on the meta device, where it takes no memory.

It answers every question that needs neither weights nor a layout: the parameters' names and shapes, which of them
train, their names in Hugging Face files, and what each layer costs. It also builds the pipeline stages.

A stage may end between a layer's two sublayers, so those are numbered too: layer n has the sublayers 2n, its mixer, and
2n + 1, its MLP.
"""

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
    """A whole model on the meta device, with any LoRA adapters."""

    def __init__(self, cfg: MegatronPPModelConfig) -> None:
        """Builds the outline of `cfg`, which must be resolved and have its vocabulary size set."""
        self.cfg = cfg
        with torch.device("meta"):
            self.decoder = build_decoder(cfg)
            self.names = WeightNames(self.decoder, family_of(cfg))
            self.base_shapes = _shapes_of(self.decoder)
            """The shapes of the model's parameters without adapters."""
            self.targets = Targets(cfg, self.names) if cfg.lora else None
            adapter_names = inject_lora(self.decoder, self.targets) if self.targets else set()
        self.shapes = _shapes_of(self.decoder)
        self.adapter_shapes = {name: shape for name, shape in self.shapes.items() if name in adapter_names}
        """With LoRA, the shapes of what an adapter's file holds: all that trains, and its frozen modules."""
        if self.names.family.selection_bias_name:  # peft saves a module with its buffers
            self.adapter_shapes |= {
                name: shape
                for name, shape in self.selection_biases.items()
                if f"{name.rpartition('.')[0]}.weight" in adapter_names
            }
        self.trained = {name for name, parameter in self.decoder.named_parameters() if parameter.requires_grad}
        self.lowest_trained_layer = _lowest_trained_layer(self.trained, cfg)
        """The layers below this one need no backward. It is -1 if the embedding is trained."""
        self.declarations = declarations_of(self.decoder)
        self._layers: list[Layer | None] = [layer for _, layer in self.decoder.blocks()]
        self._first_of_kind = _first_of_each_kind(self._layers)
        """For each of `_layers`, the index of the first one that is of the same kind."""
        self._costs: dict[CostSetting, dict[int, ModuleCost]] = {}

    def count(self, names: Iterable[str]) -> int:
        """Returns the total number of elements in these parameters."""
        return sum(math.prod(self.shapes[name]) for name in names)

    @functools.cached_property
    def of_experts(self) -> set[str]:
        """Returns the names of the parameters that have a part for each routed expert."""
        grouped = {name for name, module in self.decoder.named_modules() if isinstance(module, GroupedLinear)}
        return {name for name in self.shapes if name.rpartition(".")[0] in grouped}

    @functools.cached_property
    def selection_biases(self) -> Shapes:
        """Returns the shapes of the routers' selection biases, which are buffers."""
        routers = ((name, module) for name, module in self.decoder.named_modules() if isinstance(module, Router))
        return {f"{name}.selection_bias": tuple(router.selection_bias.shape) for name, router in routers}

    @functools.cached_property
    def file_shapes(self) -> Shapes:
        """Returns the shapes of the base parameters and the buffers that the family's Hugging Face files store."""
        family, cfg = self.names.family, self.cfg
        shapes = self.base_shapes | (self.selection_biases if family.selection_bias_name else {})
        left_out = set(cfg.mtp_layers) - set(family.stored_mtp_layers(cfg))
        return {name: shape for name, shape in shapes.items() if layer_of(name) not in left_out}

    def is_in_mtp_layer(self, name: str) -> bool:
        """Returns whether a parameter or buffer is in a multi-token prediction layer."""
        return layer_of(name) in self.cfg.mtp_layers

    def stage(self, layers: Iterable[int] | None = None, is_first: bool = True, is_last: bool = True) -> Decoder:
        """Builds a new pipeline stage of these layers, with its adapters, on the default device."""
        return self._with_adapters(build_decoder(self.cfg, layers, is_first, is_last))

    def stage_of_sublayers(self, sublayers: range, is_first: bool, is_last: bool) -> Decoder:
        """Builds a new stage as `stage` does, from a range of sublayers."""
        layers = {}
        for number, sublayer in layers_in(sublayers):
            layer = build_layer(self.cfg, number)
            layers[number] = layer if sublayer is None else cast(Block, layer).sublayers(self.cfg)[sublayer]
        return self._with_adapters(decoder_of(self.cfg, layers, is_first, is_last))

    def _with_adapters(self, stage: Decoder) -> Decoder:
        if self.targets:
            inject_lora(stage, self.targets)
        stage.lowest_trained_layer = self.lowest_trained_layer
        return stage

    def stored_tensors(self, name: str) -> list[Stacked]:
        """Returns the tensors in Hugging Face files that make up one parameter or selection bias."""
        if name in self.selection_biases:
            return [self.names.selection_bias(name, self.selection_biases[name])]
        return self.names.tensors(name, self.shapes[name], self.declarations[name])

    def under_stored_names(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns views of whole parameters, divided and named as in Hugging Face files."""
        return {part.name: part.of(tensor) for name, tensor in weights.items() for part in self.stored_tensors(name)}

    def can_end_stage_inside(self, number: int) -> bool:
        """Returns whether a stage may end between this layer's two sublayers."""
        return isinstance(self._layers[number], Block)

    @functools.cached_property
    def by_sublayer(self) -> "Outline":
        """Returns an outline whose `per_layer` lists sublayers. A layer that has none counts wholly as its first."""
        with torch.device("meta"):
            of_kind = {
                first: layer.sublayers(self.cfg) or (layer, None) for first, layer in self.distinct_layers.items()
            }
        outline = copy.copy(self)
        outline._layers = [sublayer for first in self._first_of_kind for sublayer in of_kind[first]]
        outline._first_of_kind = [2 * first + sublayer for first in self._first_of_kind for sublayer in (0, 1)]
        outline._costs = {}
        return outline

    @functools.cached_property
    def distinct_layers(self) -> dict[int, Layer]:
        """Returns the first layer of each kind, by its number."""
        return {number: layer for number, layer in self.decoder.blocks() if self._first_of_kind[number] == number}

    def per_layer(self, setting: CostSetting, convert: Callable[[ModuleCost], Result]) -> list[Result]:
        """Returns `convert(cost)` for each layer. `convert` is called only once for each kind of layer."""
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
        """Returns whether the backward reaches each of the layers, or sublayers, that `per_layer` lists."""
        per_layer = len(self._layers) // len(self.decoder.layers)
        return [index // per_layer >= self.lowest_trained_layer for index in range(len(self._layers))]


def layer_of(name: str) -> int | None:
    """Returns the number of the layer that holds a parameter or buffer, or None if no layer does."""
    module, _, inside = name.partition(".")
    return int(inside.partition(".")[0]) if module == "layers" else None


def _lowest_trained_layer(trained: set[str], cfg: MegatronPPModelConfig) -> int:
    """Returns the lowest layer with a trained weight: -1 for the embedding, `num_layers` for what is above them all."""
    if TIED_WEIGHT in trained:
        return -1
    return min([cfg.num_layers, *(layer for name in trained if (layer := layer_of(name)) is not None)])


def layers_in(sublayers: range) -> Iterator[tuple[int, int | None]]:
    """Yields each layer in a range of sublayers: its number, and which sublayer is there (0 or 1), or None for both."""
    if not sublayers:
        return
    for number in range(sublayers.start // 2, (sublayers.stop + 1) // 2):
        has_first, has_second = 2 * number in sublayers, 2 * number + 1 in sublayers
        yield number, None if has_first and has_second else int(has_second)


def _first_of_each_kind(layers: Iterable[Layer | None]) -> list[int]:
    firsts: dict[object, int] = {}
    return [firsts.setdefault(layer and layer.kind(), number) for number, layer in enumerate(layers)]


def _shapes_of(model: Decoder) -> Shapes:
    return {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
