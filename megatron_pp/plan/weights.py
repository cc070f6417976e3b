"""The parameters of each part of a model, by how they are split and trained."""

import math
from collections import Counter, defaultdict
from typing import NamedTuple

from megatron_pp.config.parallel import ParallelConfig
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.kernels.cross_entropy import spare_rows
from megatron_pp.optim.sharded_optimizer import state_names
from megatron_pp.outline import Outline
from megatron_pp.parallel.stage_split import Layout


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

    def __init__(self, exp: Experiment) -> None:
        cfg = exp.model_cfg
        self.outline = outline = Outline(cfg)
        self._head = "value_head" if cfg.value_head else "embedding" if cfg.tie_embeddings else "head"
        self._sizes = cfg.sizes
        self._parts: defaultdict[str, Counter[Kind]] = defaultdict(Counter)
        """By a layer's number, or by the name of a module outside the layers."""
        for name, declaration in outline.declarations.items():
            is_expert = declaration.role == "expert_matrix"
            split = "expert" if is_expert else "none" if declaration.split_dim is None else "tensor"
            is_trained = name in outline.trained
            moments = is_trained * len(state_names(exp.optim_cfg, declaration))
            takes_fp8 = (is_expert or declaration.role == "matrix") and not declaration.is_adapter
            part = name.split(".")[name.startswith("layers.")]
            self._parts[part][Kind(split, is_trained, moments, takes_fp8)] += math.prod(outline.shapes[name])

    def total(self, only_trained: bool = False) -> int:
        counts = (item for part in self._parts.values() for item in part.items())
        return sum(count for kind, count in counts if kind.is_trained or not only_trained)

    def of_rank(self, layout: Layout, pp_rank: int, tp: int) -> Counter[Kind]:
        """Whole counts, before any tensor or expert split, with the rows that pad each rank's vocabulary."""
        parts = {str(layer) for stage in layout.stages_of(pp_rank) for layer in layout.layers[stage]}
        if layout.ranks[0] == pp_rank:
            parts.add("embedding")
        if layout.ranks[-1] == pp_rank:
            parts |= {"final_norm", self._head}
        counts: Counter[Kind] = Counter()
        for part in parts:
            counts.update(self._parts[part])
            if part in ("embedding", "head"):
                spare = tp * spare_rows(-(-self._sizes.vocab // tp)) * self._sizes.hidden
                counts.update(dict.fromkeys(self._parts[part], spare))
        return counts
