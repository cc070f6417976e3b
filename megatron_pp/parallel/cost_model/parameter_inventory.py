"""The parameters of each part of a model, by how they are split and trained."""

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
    split: str
    is_trained: bool
    moments: int
    """Optimizer tensors besides the master weights, if it is trained."""
    takes_fp8: bool
    whole_tensors: int = 0
    """The tensors that the optimizer puts together for each of its matrices, if it needs them whole."""
    matrix: tuple[int, int] = (0, 0)
    """The shape of the largest of those."""

    def parts(self, parallel: ParallelConfig) -> int:
        return {"tensor": parallel.tp, "expert": parallel.ep}.get(self.split, 1)


class Inventory:
    """It does not depend on the layout, so a search takes it once."""

    def __init__(
        self,
        outline: Outline,
        moments_of: Callable[[Declaration], int] = lambda _: 2,
        whole_tensors_of: Callable[[Declaration], int] = lambda _: 0,
    ) -> None:
        """By default the optimizer is AdamW."""
        self.outline, cfg = outline, outline.cfg
        self._sizes = cfg.sizes
        self._parts: defaultdict[int | str, Counter[Kind]] = defaultdict(Counter)
        """By the number of a half layer, or by the name of a module outside the layers."""
        for name, declaration in outline.declarations.items():
            split = "expert" if name in outline.of_experts else "none" if declaration.split_dim is None else "tensor"
            is_trained = name in outline.trained
            moments = is_trained * moments_of(declaration)
            takes_fp8 = declaration.role in ("matrix", "expert_matrix") and not declaration.is_adapter
            shape, whole = outline.shapes[name], is_trained * whole_tensors_of(declaration)
            matrix = (max(rows.height for rows in declaration.projections(shape[-2])), shape[-1]) if whole else (0, 0)
            self._parts[_part_of(name)][Kind(split, is_trained, moments, takes_fp8, whole, matrix)] += math.prod(shape)
        self.everything = sum(self._parts.values(), Counter[Kind]())

    def total(self, only_trained: bool = False) -> int:
        return sum(count for kind, count in self.everything.items() if kind.is_trained or not only_trained)

    def of_unit(self, unit: FSDPUnit, tp: int) -> Counter[Kind]:
        """Whole counts, before any tensor or expert split, with the rows that pad each rank's vocabulary."""
        counts: Counter[Kind] = Counter()
        for part in [unit] if isinstance(unit, str) else unit:
            counts.update(self._parts[part])
        if unit in ("embedding", "head"):
            counts.update(dict.fromkeys(counts, tp * spare_rows(-(-self._sizes.vocab // tp)) * self._sizes.hidden))
        return counts


def _part_of(parameter: str) -> int | str:
    module, *inside = parameter.split(".")
    return 2 * int(inside[0]) + inside[1].startswith("mlp") if module == "layers" else module
