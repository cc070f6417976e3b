"""The parameters of each part of a model, by how they are split and trained."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from megatron_pp.config.parallel import ParallelConfig
from megatron_pp.kernels.cross_entropy import spare_rows
from megatron_pp.model.described import Declaration
from megatron_pp.outline import Outline


class Kind(NamedTuple):
    split: str
    is_trained: bool
    moments: int
    """Optimizer tensors besides the master weights, if it is trained."""
    takes_fp8: bool

    def parts(self, parallel: ParallelConfig) -> int:
        return {"tensor": parallel.tp, "expert": parallel.ep}.get(self.split, 1)


class Inventory:
    """It does not depend on the layout, so a search takes it once."""

    def __init__(self, outline: Outline, moments_of: Callable[[Declaration], int] = lambda _: 2) -> None:
        """By default the optimizer is AdamW."""
        self.outline, cfg = outline, outline.cfg
        self._head = "value_head" if cfg.value_head else "embedding" if cfg.tie_embeddings else "head"
        self._sizes = cfg.sizes
        self._parts: defaultdict[int | str, Counter[Kind]] = defaultdict(Counter)
        """By the number of a half layer, or by the name of a module outside the layers."""
        for name, declaration in outline.declarations.items():
            split = "expert" if name in outline.of_experts else "none" if declaration.split_dim is None else "tensor"
            is_trained = name in outline.trained
            moments = is_trained * moments_of(declaration)
            takes_fp8 = declaration.role in ("matrix", "expert_matrix") and not declaration.is_adapter
            self._parts[_part_of(name)][Kind(split, is_trained, moments, takes_fp8)] += math.prod(outline.shapes[name])

    def total(self, only_trained: bool = False) -> int:
        counts = (item for part in self._parts.values() for item in part.items())
        return sum(count for kind, count in counts if kind.is_trained or not only_trained)

    def of_rank(self, halves: Sequence[range], ranks: Sequence[int], pp_rank: int, tp: int) -> Counter[Kind]:
        """Whole counts, before any tensor or expert split, with the rows that pad each rank's vocabulary."""
        parts: list[int | str] = [half for stage, rank in enumerate(ranks) if rank == pp_rank for half in halves[stage]]
        if ranks[0] == pp_rank:
            parts.append("embedding")
        if ranks[-1] == pp_rank:
            mtp = self.outline.cfg.mtp_layers
            parts += ["final_norm", self._head, *["embedding"] * bool(mtp), *range(2 * mtp.start, 2 * mtp.stop)]
        counts: Counter[Kind] = Counter()
        for part in dict.fromkeys(parts):
            counts.update(self._parts[part])
            if part in ("embedding", "head"):
                spare = tp * spare_rows(-(-self._sizes.vocab // tp)) * self._sizes.hidden
                counts.update(dict.fromkeys(self._parts[part], spare))
        return counts


def _part_of(parameter: str) -> int | str:
    module, *inside = parameter.split(".")
    return 2 * int(inside[0]) + inside[1].startswith("mlp") if module == "layers" else module
