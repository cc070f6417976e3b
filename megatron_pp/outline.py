"""A whole model on the meta device: all that can be known of it without memory or a layout."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

import torch
from torch import Tensor

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.families.build import build_decoder
from megatron_pp.families.registry import family_of
from megatron_pp.families.weight_names import WeightNames
from megatron_pp.lora.inject import inject_lora
from megatron_pp.lora.targets import Targets
from megatron_pp.model.block import Layer
from megatron_pp.model.costs import CostSetting, ModuleCost
from megatron_pp.model.decoder import Decoder
from megatron_pp.model.described import declarations_of
from megatron_pp.model.stacked import Stacked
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
        self.trained = {name for name, parameter in self.decoder.named_parameters() if parameter.requires_grad}
        self.declarations = declarations_of(self.decoder)
        self._costs: dict[CostSetting, dict[int, ModuleCost]] = {}

    def count(self, names: Iterable[str]) -> int:
        """The elements of these parameters."""
        return sum(math.prod(self.shapes[name]) for name in names)

    def stage(self, layers: Iterable[int] | None = None, is_first: bool = True, is_last: bool = True) -> Decoder:
        """A new stage with its adapters, on the default device."""
        stage = build_decoder(self.cfg, layers, is_first, is_last)
        if self.targets:
            inject_lora(stage, self.targets)
        return stage

    def stored_tensors(self, name: str) -> list[Stacked]:
        """The tensors of Hugging Face files that one parameter stacks."""
        return self.names.tensors(name, self.shapes[name], self.declarations[name])

    def under_stored_names(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Views of whole parameters, as Hugging Face files cut and name them."""
        return {part.name: part.of(tensor) for name, tensor in weights.items() for part in self.stored_tensors(name)}

    @functools.cached_property
    def _first_of_kind(self) -> list[int]:
        firsts: dict[object, int] = {}
        return [firsts.setdefault(layer.kind(), number) for number, layer in self.decoder.blocks()]

    @functools.cached_property
    def distinct_layers(self) -> dict[int, Layer]:
        """The first layer of each kind, by its number."""
        return {number: layer for number, layer in self.decoder.blocks() if self._first_of_kind[number] == number}

    def per_layer(self, setting: CostSetting, convert: Callable[[ModuleCost], Result]) -> list[Result]:
        """What `convert` makes of each layer's cost. It is called once for each kind of layer."""
        if setting not in self._costs:
            of_part = functools.partial(cost_of, cfg=self.cfg, setting=setting)
            self._costs[setting] = {
                first: layer.cost(setting, of_part) for first, layer in self.distinct_layers.items()
            }
        converted = {first: convert(cost) for first, cost in self._costs[setting].items()}
        return [converted[first] for first in self._first_of_kind]


def _shapes_of(model: Decoder) -> Shapes:
    return {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
