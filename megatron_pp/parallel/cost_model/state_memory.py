"""Estimates the memory of weights, gradients and optimizer state on one rank, under each ZeRO level."""

import itertools
import math
from collections import Counter, defaultdict
from typing import NamedTuple

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.config.schema.dtypes import to_dtype
from megatron_pp.parallel.cost_model.parameter_inventory import Kind

WINDOW_ELEMENTS = 1 << 24
"""The number of elements that an offloaded optimizer copies at a time. It has four fp32 host buffers this large."""
WAVE_ELEMENTS = 1 << 26
"""The rough number of elements that a rank assembles at a time, for an optimizer that needs whole matrices."""


class Share(NamedTuple):
    """A rank's part of the parameters of one kind."""

    kind: Kind
    used: float
    """The number of elements that the rank computes with."""
    replicas: int
    """The number of ranks over which ZeRO shards their state."""

    @property
    def own(self) -> float:
        """Returns the number of elements in the rank's ZeRO shard."""
        return self.used / self.replicas


class StateBytes:
    """The bytes that a set of parameters takes on one rank: permanently, while in use, and during the update."""

    def __init__(self, cfg: MegatronPPModelConfig, stage_ranks: int, counts: Counter[Kind]) -> None:
        self._cfg = cfg
        self._element_bytes = to_dtype(cfg.params_dtype).itemsize
        self.shares = []
        for kind, count in counts.items():
            parts = kind.parts(cfg.parallel)
            self.shares.append(Share(kind, count / parts, cfg.parallel.ranks_of_a_replica(stage_ranks, parts) // parts))
        self.trained = [share for share in self.shares if share.kind.is_trained]

    @property
    def weights(self) -> float:
        """Returns the bytes of weights that the rank always holds."""
        return sum(
            share.own * self._element_bytes if self._is_gathered(share) else self._unsharded(share)
            for share in self.shares
        )

    @property
    def gathered(self) -> float:
        """Returns the bytes that FSDP's all-gather adds to `weights` while they are in use."""
        return sum(self._unsharded(share) for share in self.shares if self._is_gathered(share))

    @property
    def gradients(self) -> float:
        """Returns the bytes of fp32 gradients that the rank always holds."""
        return 4 * sum(share.used if self._cfg.parallel.zero == 1 else share.own for share in self.trained)

    @property
    def reduced(self) -> float:
        """Returns the bytes of gradients that are reduced over ranks.

        From `zero=2` up they come on top of `gradients` while they are computed.
        """
        return 4 * sum(share.used for share in self.trained if share.replicas > 1)

    @property
    def optimizer(self) -> float:
        """Returns the bytes of optimizer state and master weights, whether they are on the device or the host."""
        has_master = self._element_bytes < 4 or self._cfg.offloads("optimizer")
        return 4 * sum((share.kind.moments + int(has_master)) * share.own for share in self.trained)

    @property
    def staging(self) -> float:
        """Returns the bytes of the host's buffers for an offloaded update."""
        return 4 * 4 * min(WINDOW_ELEMENTS, self.gradients / 4) if self._cfg.offloads("optimizer") else 0

    @property
    def saved(self) -> float:
        """Returns the bytes that the rank writes into each checkpoint."""
        return self.optimizer + self._element_bytes * sum(share.own for share in self.trained)

    @property
    def updating(self) -> float:
        """Returns the temporary bytes of an optimizer that needs whole matrices, such as Muon.

        It holds one wave of assembled matrices, and works on all those of one shape at a time.
        """
        by_shape: defaultdict[tuple[int, int], float] = defaultdict(float)
        for share in (share for share in self.trained if share.kind.whole_tensors):
            by_shape[share.kind.matrix] += share.own
        if not by_shape:
            return 0
        tensors = max(share.kind.whole_tensors for share in self.trained)
        wave = min(sum(by_shape.values()), WAVE_ELEMENTS / tensors + max(map(math.prod, by_shape)))

        def working_bytes(shape: tuple[int, int], own: float) -> float:
            elements = min(wave, math.ceil(own / math.prod(shape)) * math.prod(shape))
            if tensors > 1:
                return elements * (4 * tensors)
            # Muon also holds its old and new Newton-Schulz iterate, and their Gram matrices.
            iterating = 6 + 2 * self._element_bytes + 3 * self._element_bytes * min(shape) / max(shape)
            return elements * (4 + iterating)

        return 4 * tensors * wave + max(4 * wave, *itertools.starmap(working_bytes, by_shape.items()))

    def _is_gathered(self, share: Share) -> bool:
        return self._cfg.parallel.zero == 3 and share.replicas > 1

    def _unsharded(self, share: Share) -> float:
        """Returns the weights' bytes when ZeRO does not shard them, with two FP8 copies of those that run in FP8.

        Only MXFP8 has enough scales to count: one byte for every 32 values.
        """
        cfg = self._cfg
        is_left_out = share.kind.split == "expert" and cfg.kernels.fp8_grouped.lower() == "bf16"
        if not cfg.fp8 or not share.kind.takes_fp8 or is_left_out:
            return share.used * self._element_bytes
        scales = 1 / 32 if cfg.fp8_recipe == "mxfp8" else 0
        return share.used * (self._element_bytes + 2 * (1 + scales))
