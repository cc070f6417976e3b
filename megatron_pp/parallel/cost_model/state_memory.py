"""The bytes that a set of parameters takes on one rank: all the time, while it is in use, and during the update."""

import itertools
import math
from collections import Counter, defaultdict
from typing import NamedTuple

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.config.schema.dtypes import to_dtype
from megatron_pp.parallel.cost_model.parameter_inventory import Kind

WINDOW_ELEMENTS = 1 << 24
"""Of a shard, that an offloaded optimizer moves at a time. It has four fp32 buffers of this size on the host."""
WAVE_ELEMENTS = 1 << 26
"""About the most that a rank puts together at a time, for an optimizer that needs whole matrices."""


class Share(NamedTuple):
    """A rank's part of the parameters of one kind."""

    kind: Kind
    used: float
    """The elements that it computes with."""
    replicas: int
    """The ranks that shard their state."""

    @property
    def own(self) -> float:
        return self.used / self.replicas


class StateBytes:
    def __init__(self, cfg: MegatronPPModelConfig, stage_ranks: int, counts: Counter[Kind]) -> None:
        self._cfg, self._element = cfg, to_dtype(cfg.params_dtype).itemsize
        self.shares = []
        for kind, count in counts.items():
            parts = kind.parts(cfg.parallel)
            self.shares.append(Share(kind, count / parts, cfg.parallel.ranks_of_a_replica(stage_ranks, parts) // parts))
        self.trained = [share for share in self.shares if share.kind.is_trained]

    @property
    def weights(self) -> float:
        return sum(
            share.own * self._element if self._is_gathered(share) else self._whole(share) for share in self.shares
        )

    @property
    def gathered(self) -> float:
        """On top of `weights`, while they are in use."""
        return sum(self._whole(share) for share in self.shares if self._is_gathered(share))

    @property
    def gradients(self) -> float:
        return 4 * sum(share.used if self._cfg.parallel.zero == 1 else share.own for share in self.trained)

    @property
    def reduced(self) -> float:
        """The gradients that travel. From `zero=2` up they come on top of `gradients`, while they are made."""
        return 4 * sum(share.used for share in self.trained if share.replicas > 1)

    @property
    def optimizer(self) -> float:
        """Wherever it lies."""
        has_master = self._element < 4 or self._cfg.offloads("optimizer")
        return 4 * sum((share.kind.moments + has_master) * share.own for share in self.trained)

    @property
    def staging(self) -> float:
        """The host's buffers for an offloaded update."""
        return 4 * 4 * min(WINDOW_ELEMENTS, self.gradients / 4) * self._cfg.offloads("optimizer")

    @property
    def saved(self) -> float:
        """What the rank writes into each checkpoint."""
        return self.optimizer + self._element * sum(share.own for share in self.trained)

    @property
    def updating(self) -> float:
        """For an optimizer of whole matrices: one wave as it arrived, and its matrices of one shape as they change."""
        by_shape: defaultdict[tuple[int, int], float] = defaultdict(float)
        for share in (share for share in self.trained if share.kind.whole_tensors):
            by_shape[share.kind.matrix] += share.own
        if not by_shape:
            return 0
        tensors = max(share.kind.whole_tensors for share in self.trained)
        wave = min(sum(by_shape.values()), WAVE_ELEMENTS / tensors + max(map(math.prod, by_shape)))

        def changing(shape: tuple[int, int], own: float) -> float:
            elements = min(wave, math.ceil(own / math.prod(shape)) * math.prod(shape))
            # Muon's old and new iterate, and their square products.
            iterating = 6 + 2 * self._element + 3 * self._element * min(shape) / max(shape)
            return elements * (4 * tensors + iterating * (tensors == 1))

        return 4 * tensors * wave + max(4 * wave, *itertools.starmap(changing, by_shape.items()))

    def _is_gathered(self, share: Share) -> bool:
        return self._cfg.parallel.zero == 3 and share.replicas > 1

    def _whole(self, share: Share) -> float:
        """Returns the weights' bytes when ZeRO does not shard them, with two FP8 copies of those that run in FP8.

        Only MXFP8 has enough scales to count: one byte for every 32 values.
        """
        cfg = self._cfg
        is_left_out = share.kind.split == "expert" and cfg.kernels.fp8_grouped.lower() == "bf16"
        copies = 2 * (cfg.fp8 and share.kind.takes_fp8 and not is_left_out)
        return share.used * (self._element + copies * (1 + (cfg.fp8_recipe == "mxfp8") / 32))
