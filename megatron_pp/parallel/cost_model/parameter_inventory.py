"""Counts the parameters of each part of a model, by how they are sharded and trained."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

from megatron_pp.config.parallel import ParallelConfig
from megatron_pp.kernels.loss.cross_entropy import spare_rows
from megatron_pp.model.modules.described import Declaration
from megatron_pp.outline import Outline
from megatron_pp.parallel.schedule.fsdp_units import FSDPUnit


class Kind(NamedTuple):
    """The properties of a parameter that decide how much memory each of its elements takes."""

    split: str
    """The parallelism that shards it: `tensor`, `expert` or `none`."""
    is_trained: bool
    moments: int
    """The number of its optimizer tensors besides the master weights, or 0 if it is frozen."""
    takes_fp8: bool
    whole_tensors: int = 0
    """The number of tensors that the optimizer assembles for each matrix, if it needs whole ones as Muon does."""
    matrix: tuple[int, int] = (0, 0)
    """The shape of the largest matrix that the optimizer assembles."""

    def parts(self, parallel: ParallelConfig) -> int:
        """Returns the number of shards that tensor or expert parallelism makes of it."""
        return {"tensor": parallel.tp, "expert": parallel.ep}.get(self.split, 1)


class Inventory:
    """The number of a model's parameters of each kind. It does not depend on the layout, so a search makes it once."""

    def __init__(
        self,
        outline: Outline,
        moments_of: Callable[[Declaration], int] = lambda _: 2,
        whole_tensors_of: Callable[[Declaration], int] = lambda _: 0,
    ) -> None:
        """Counts the parameters. The two functions describe the optimizer, which is AdamW by default."""
        self.outline = outline
        self._sizes = outline.cfg.sizes
        self._parts: defaultdict[int | str, Counter[Kind]] = defaultdict(Counter)
        """The counts by the number of a sublayer, or by the name of a module outside the layers."""
        for name, declaration in outline.declarations.items():
            split = "none" if declaration.split_dim is None else "tensor"
            if name in outline.of_experts:
                split = "expert"
            is_trained = name in outline.trained
            moments = moments_of(declaration) if is_trained else 0
            takes_fp8 = declaration.role in ("matrix", "expert_matrix") and not declaration.is_adapter
            shape = outline.shapes[name]
            whole = whole_tensors_of(declaration) if is_trained else 0
            matrix = (max(rows.height for rows in declaration.projections(shape[-2])), shape[-1]) if whole else (0, 0)
            self._parts[_part_of(name)][Kind(split, is_trained, moments, takes_fp8, whole, matrix)] += math.prod(shape)
        self.everything = sum(self._parts.values(), Counter[Kind]())

    def total(self, only_trained: bool = False) -> int:
        return sum(count for kind, count in self.everything.items() if kind.is_trained or not only_trained)

    def of_unit(self, unit: FSDPUnit, tp: int) -> Counter[Kind]:
        """Returns an FSDP unit's counts before any sharding, with the rows that pad each rank's vocabulary."""
        counts: Counter[Kind] = Counter()
        for part in [unit] if isinstance(unit, str) else unit:
            counts.update(self._parts[part])
        if unit in ("embedding", "head"):
            padding_rows = tp * spare_rows(-(-self._sizes.vocab // tp))
            counts.update(dict.fromkeys(counts, padding_rows * self._sizes.hidden))
        return counts


def _part_of(parameter: str) -> int | str:
    """Returns the number of a parameter's sublayer, or the name of its module if that is outside the layers."""
    module, *inside = parameter.split(".")
    if module != "layers":
        return module
    mixer = 2 * int(inside[0])
    return mixer + 1 if inside[1].startswith("mlp") else mixer
