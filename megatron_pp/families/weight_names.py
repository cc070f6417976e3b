"""Where each of a model's parameters is in its family's files, and in an adapter's."""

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
    name: str
    expert: int
    place: int
    """Among the projections whose rows the stack has one after another."""
    projections: int


class WeightNames:
    """Their names are those of a loaded transformers model, and one name stands for all of a layer's experts.

    A module that the family does not know, such as a plug-in's, keeps our name after the layer's prefix.
    """

    def __init__(self, model: Decoder, family: Family) -> None:
        """`model` is whole, and has no adapters."""
        self.family, self._mtp_layers = family, model.mtp_layers
        self.embedding, self.head = family.outer_names["embedding"], family.outer_names["head"]
        self.modules: dict[str, dict[str, tuple[int, ...]]] = {}
        """For each of our modules that has parameters: their modules, and the fused widths that each takes."""
        self.unknown: list[str] = []
        """Our modules that the family has no name for."""
        self.projections: dict[str, tuple[int, int]] = {}
        """Their linears in the layers, with the output and input features of each."""
        self.whole_modules = [family.outer_names[name] for name, _ in model.named_children() if name != "layers"]
        """Their other modules with parameters."""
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
                self.whole_modules += theirs
            if isinstance(module, GroupedLinear | Router):
                (self.routers if isinstance(module, Router) else self.in_experts).update(theirs)

    def _translate(self, model: Decoder, ours: str, widths: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        if ours in self.family.outer_names:
            return {self.family.outer_names[ours]: widths}
        prefix, inner = self._in_layer(ours)
        if not inner:  # a prediction layer's own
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
        """Their prefix, and our name within the block."""
        _, number, inner = ours.split(".", 2)
        if int(number) not in self._mtp_layers:
            return self.family.layer_prefix.format(number), inner
        part, _, inner = inner.partition(".")
        first = self._mtp_layers.start
        return self.family.mtp_prefixes(first, int(number) - first)[part], inner

    def selection_bias(self, name: str, shape: Sequence[int]) -> Stacked:
        """Where a router's buffer is in the files of a family that has a `selection_bias_name`."""
        (router,) = self.modules[name.rpartition(".")[0]]
        return Stacked(f"{router}.{self.family.selection_bias_name}", (0,), tuple(shape), None)

    def tensors(self, name: str, shape: Sequence[int], declaration: Declaration) -> list[Stacked]:
        """The tensors of their files that one of our parameters stacks."""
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
        """Where one expert's tensor is among those that transformers 5 stacks. None if it is not an expert's."""
        found = re.fullmatch(r"(.*\.experts)\.(\d+)\.(\w+)\.(weight|bias)", self.family.loaded_name(name))
        for stack, projections in self.family.stacked_experts.items():
            if found and found[3] in projections:
                stored = f"{found[1]}.{stack}{'_bias' * (found[4] == 'bias')}"
                return InStack(stored, int(found[2]), projections.index(found[3]), len(projections))
        return None

    def _adapted_by(self, adapter: str) -> str:
        """`<linear>.lora.<projection>` adapts that projection. A bypass around experts is a module of its own."""
        linear, found, projection = adapter.rpartition(".lora.")
        if not found:
            return "".join(self._in_layer(adapter))
        return next(theirs for theirs in self.modules[linear] if adapter_key(theirs) == projection)

    def _stored(self, part: Stacked) -> str:
        return self.family.stored_name(
            part.name if part.expert is None else self.family.of_expert(part.name, part.expert)
        )


def adapter_key(projection: str) -> str:
    """The name of a projection's adapter among those of its linear: its last word, unless `nn.ModuleDict` has that."""
    word = projection.rpartition(".")[2]
    return f"{word}_" if hasattr(ModuleDict, word) or word in ("training", "widths") else word
