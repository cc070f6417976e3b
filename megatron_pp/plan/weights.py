"""The parameters of each part of a model, by how they are split and trained."""

import re
from collections import Counter
from typing import NamedTuple

import torch

from megatron_pp.config.parallel import ParallelConfig
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.kernels.cross_entropy import spare_rows
from megatron_pp.lora.inject import inject_lora, is_adapter
from megatron_pp.model.decoder import Decoder
from megatron_pp.optim.muon import takes_muon
from megatron_pp.parallel.stage_split import Layout

_TENSOR_SPLIT = re.compile(
    r"((embedding|head|qkv|out|gate_up|down)|(qkv|gate_up)\.lora\.\w+\.lora_B|(out|down)\.lora\.\w+\.lora_A)\.\w+$"
)


class Kind(NamedTuple):
    split: str
    moments: int
    """Optimizer tensors besides the master weights; 0 if frozen."""
    takes_fp8: bool

    def parts(self, parallel: ParallelConfig) -> int:
        return {"tensor": parallel.tp, "expert": parallel.ep}.get(self.split, 1)


class Inventory:
    """It does not depend on the layout, so a search takes it once."""

    def __init__(self, exp: Experiment) -> None:
        cfg = exp.model_cfg
        with torch.device("meta"):
            model = Decoder(cfg)
            if cfg.lora:
                inject_lora(model, cfg)
        self._is_tied, self._sizes = cfg.tie_embeddings, cfg.sizes
        self._parts: dict[str, Counter[Kind]] = {"head": Counter()}
        for name, parameter in model.named_parameters():
            split = "expert" if parameter.ndim == 3 else "tensor" if _TENSOR_SPLIT.search(name) else "none"
            moments = parameter.requires_grad * (1 if takes_muon(exp.optim_cfg, name) else 2)
            part = name.split(".")[name.startswith("layers.")]
            takes_fp8 = name.startswith("layers.") and split != "none" and parameter.ndim > 1 and not is_adapter(name)
            self._parts.setdefault(part, Counter())[Kind(split, moments, takes_fp8)] += parameter.numel()

    def total(self, only_trained: bool = False) -> int:
        counts = (item for part in self._parts.values() for item in part.items())
        return sum(count for kind, count in counts if kind.moments or not only_trained)

    def of_rank(self, layout: Layout, pp_rank: int, tp: int) -> Counter[Kind]:
        """Whole counts, before any tensor or expert split, with the rows that pad each rank's vocabulary."""
        parts = {str(layer) for stage in layout.stages_of(pp_rank) for layer in layout.layers[stage]}
        if layout.ranks[0] == pp_rank:
            parts.add("embedding")
        if layout.ranks[-1] == pp_rank:
            parts |= {"final_norm", "embedding" if self._is_tied else "head"}
        counts: Counter[Kind] = Counter()
        for part in parts:
            counts.update(self._parts[part])
            if part in ("embedding", "head"):
                spare = tp * spare_rows(-(-self._sizes.vocab // tp)) * self._sizes.hidden
                counts.update(dict.fromkeys(self._parts[part], spare))
        return counts
