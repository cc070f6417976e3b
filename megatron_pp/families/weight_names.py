"""Where each of a model's parameters is in its family's files, and in an adapter's."""

from collections.abc import Sequence

from torch.nn import ModuleDict

from megatron_pp.families.family import Family
from megatron_pp.model.decoder import Decoder
from megatron_pp.model.described import Declaration
from megatron_pp.model.layers import GroupedLinear, Projection
from megatron_pp.model.moe import Router
from megatron_pp.model.stacked import Stacked, unstack


class WeightNames:
    """Their names are those of a loaded transformers model, and one name stands for all of a layer's experts.

    A module that the family does not know, such as a plug-in's, keeps our name after the layer's prefix.
    """

    def __init__(self, model: Decoder, family: Family) -> None:
        """`model` is whole, and has no adapters."""
        self.family = family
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
            theirs = self.modules[ours] = self._translate(ours, module.widths if isinstance(module, Projection) else ())
            if ours in family.outer_names:
                continue
            if isinstance(module, Projection):
                self.projections |= {name: (sum(widths), module.in_features) for name, widths in theirs.items()}
            else:
                self.whole_modules += theirs
            if isinstance(module, GroupedLinear | Router):
                (self.routers if isinstance(module, Router) else self.in_experts).update(theirs)

    def _translate(self, ours: str, widths: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        if ours in self.family.outer_names:
            return {self.family.outer_names[ours]: widths}
        prefix, inner = self._in_layer(ours)
        names = self.family.layer_names.get(inner, ())
        if len(names) > 1 and len(names) == len(widths):
            return {prefix + name: (width,) for name, width in zip(names, widths, strict=True)}
        if len(names) != 1:
            self.unknown.append(ours)
        return {prefix + (names[0] if len(names) == 1 else inner): widths}

    def _in_layer(self, ours: str) -> tuple[str, str]:
        _, number, inner = ours.split(".", 2)
        return self.family.layer_prefix.format(number), inner

    def tensors(self, name: str, shape: Sequence[int], declaration: Declaration) -> list[Stacked]:
        """The tensors of their files that one of our parameters stacks."""
        module, _, kind = name.rpartition(".")
        if declaration.is_adapter:
            adapter, _, side = module.rpartition(".")
            rows = {f"{self._adapted_by(adapter)}.{side}.{kind}": 0}
        else:
            rows = {f"{theirs}.{kind}": sum(widths) for theirs, widths in self.modules[module].items()}
        return [
            part._replace(name=self._stored(part)) for part in unstack(shape, declaration.role == "expert_matrix", rows)
        ]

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
