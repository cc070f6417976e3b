"""Maps each of a model's parameters to its Hugging Face tensors, in the family's files and in an adapter's."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from torch.nn import ModuleDict

from megatron_pp.families.family import Family
from megatron_pp.model.decoder import Decoder
from megatron_pp.model.mixers.attention import Attention
from megatron_pp.model.mixers.gated_delta_net import GatedDeltaNet
from megatron_pp.model.modules.described import Declaration
from megatron_pp.model.modules.layers import GroupedLinear, Projection
from megatron_pp.model.moe.router import Router
from megatron_pp.model.shard import Stacked, unstack


class InStack(NamedTuple):
    """The place of one expert's projection in a tensor that stacks all of a layer's experts."""

    name: str
    expert: int
    place: int
    """Its index among the projections whose rows the stack concatenates."""
    projections: int
    """The number of those projections."""


class WeightNames:
    """The Hugging Face names of a model's modules, as a loaded transformers model has them.

    One name stands for all of a layer's experts. A module that the family does not know, such as a plug-in's, keeps our
    name after the layer's prefix.
    """

    def __init__(self, model: Decoder, family: Family) -> None:
        """Takes a `model` with all of its layers, and no adapters."""
        self.family = family
        self._mtp_layers = model.mtp_layers
        self.embedding = family.outer_names["embedding"]
        self.head = family.outer_names["head"]
        self.modules: dict[str, dict[str, tuple[int, ...]]] = {}
        """The Hugging Face modules in each of our modules that has parameters, with the fused widths of each."""
        self.unknown: list[str] = []
        """Our modules that the family has no name for."""
        self.projections: dict[str, tuple[int, int]] = {}
        """The Hugging Face linears in the layers, with the output and input features of each."""
        self.savable_modules = [family.outer_names[name] for name, _ in model.named_children() if name != "layers"]
        """The other Hugging Face modules with parameters, which an adapter can only train and save in full."""
        self.in_experts: set[str] = set()
        self.routers: set[str] = set()
        for ours, module in model.named_modules():
            if next(module.parameters(recurse=False), None) is None:
                continue
            theirs = self.modules[ours] = self._translate(
                model, ours, module.widths if isinstance(module, Projection) else ()
            )
            if ours in family.outer_names:
                continue
            if isinstance(module, Projection):
                self.projections |= {name: (sum(widths), module.in_features) for name, widths in theirs.items()}
            elif not isinstance(module, Attention | GatedDeltaNet):  # peft would save all that is inside these too
                self.savable_modules += theirs
            if isinstance(module, Router):
                self.routers.update(theirs)
            elif isinstance(module, GroupedLinear):
                self.in_experts.update(theirs)

    def _translate(self, model: Decoder, ours: str, widths: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        """Returns the Hugging Face modules that our module fuses, with the `widths` that each of them takes."""
        if ours in self.family.outer_names:
            return {self.family.outer_names[ours]: widths}
        prefix, inner = self._in_layer(ours)
        if not inner:  # it is an MTP layer's own module, outside its block
            return {prefix: widths}
        first, dot, rest = inner.partition(".")
        marks = model.get_submodule(ours.removesuffix(dot + rest)).named_parameters(recurse=False)
        keys = [*(f"{first}:{mark}{dot}{rest}" for mark, _ in marks), inner]
        names = next((self.family.layer_names[key] for key in keys if key in self.family.layer_names), ())
        if len(names) > 1 and len(names) == len(widths):
            pairs = list(zip(names, widths, strict=True))
            return {prefix + name: tuple(width for each, width in pairs if each == name) for name in names}
        if len(names) != 1:
            self.unknown.append(ours)
        return {prefix + (names[0] if len(names) == 1 else inner): widths}

    def _in_layer(self, ours: str) -> tuple[str, str]:
        """Returns the Hugging Face prefix of a module's layer, and our name for the module within the block."""
        _, number, inner = ours.split(".", 2)
        if int(number) not in self._mtp_layers:
            return self.family.layer_prefix.format(number), inner
        part, _, inner = inner.partition(".")
        first = self._mtp_layers.start
        return self.family.mtp_prefixes(first, int(number) - first)[part], inner

    def selection_bias(self, name: str, shape: Sequence[int]) -> Stacked:
        """Returns the stored tensor of a router's selection bias, for a family that has a `selection_bias_name`."""
        (router,) = self.modules[name.rpartition(".")[0]]
        return Stacked(f"{router}.{self.family.selection_bias_name}", (0,), tuple(shape), None)

    def tensors(self, name: str, shape: Sequence[int], declaration: Declaration) -> list[Stacked]:
        """Returns the stored Hugging Face tensors that one of our parameters fuses or stacks."""
        module, _, kind = name.rpartition(".")
        if declaration.is_adapter:
            adapter, _, side = module.rpartition(".")
            rows = {f"{self._adapted_by(adapter)}.{side}.{kind}": 0}
        else:
            rows = {f"{theirs}.{kind}": sum(widths) for theirs, widths in self.modules[module].items()}
        has_experts = declaration.role == "expert_matrix" or not self.in_experts.isdisjoint(
            self.modules.get(module, ())
        )
        return [part._replace(name=self._stored(part)) for part in unstack(shape, has_experts, rows)]

    def stack_of(self, name: str) -> InStack | None:
        """Returns where an expert's tensor is in the stacks of transformers 5, or None if it is not an expert's."""
        found = re.fullmatch(r"(.*\.experts)\.(\d+)\.(\w+)\.(weight|bias)", self.family.loaded_name(name))
        if found is None:
            return None
        experts, expert, projection, kind = found.groups()
        for stack, projections in self.family.stacked_experts.items():
            if projection in projections:
                stored = f"{experts}.{stack}_bias" if kind == "bias" else f"{experts}.{stack}"
                return InStack(stored, int(expert), projections.index(projection), len(projections))
        return None

    def _adapted_by(self, adapter: str) -> str:
        """Returns the Hugging Face module that one of our adapters belongs to.

        `<linear>.lora.<projection>` adapts that projection. An adapter that bypasses the experts is a module of its
        own.
        """
        linear, found, projection = adapter.rpartition(".lora.")
        if not found:
            return "".join(self._in_layer(adapter))
        return next(theirs for theirs in self.modules[linear] if adapter_key(theirs) == projection)

    def _stored(self, part: Stacked) -> str:
        return self.family.stored_name(
            part.name if part.expert is None else self.family.of_expert(part.name, part.expert)
        )


def adapter_key(projection: str) -> str:
    """Returns the key of a projection's adapter among those of its linear.

    It is the last word of the projection's name, with an underscore if that would clash with a module's attribute.
    """
    word = projection.rpartition(".")[2]
    return f"{word}_" if hasattr(ModuleDict, word) or word in ("training", "widths") else word
