"""Applies a plug-in's rule to a rank's shards: piece by piece, or to whole matrices if it asks for them."""

from collections.abc import Sequence

from torch import Tensor

from megatron_pp.config.optim import OptimConfig
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.optim.plug_in_rule import Compile, PlugInRule, Scalars
from megatron_pp.optim.whole_matrices import WholeMatrices, is_updated_whole
from megatron_pp.parallel.buckets import Bucket


class PlugInOptimizer:
    def __init__(self, cfg: OptimConfig, buckets: Sequence[Bucket], mesh: Mesh, compile: Compile | None) -> None:
        assert cfg.optimizer is not None
        self._weight_decay, self._buckets, self._device = cfg.weight_decay, buckets, mesh.device
        self._whole = [n for n, bucket in enumerate(buckets) if is_updated_whole(cfg, bucket.slots[0].declaration)]
        self._pieces = [
            (number, piece.in_shard, cfg.weight_decay * piece.slot.declaration.decays)
            for number, bucket in enumerate(buckets)
            if number not in self._whole
            for piece in bucket.pieces()
        ]
        with mesh.failing_together():
            self._rule = PlugInRule(cfg, mesh.device, compile)
            self._rule.warm_up((span.stop - span.start, weight_decay) for _, span, weight_decay in self._pieces)
        whole = [buckets[number] for number in self._whole]
        self._matrices = WholeMatrices(whole, mesh, 2 + len(cfg.optimizer.state)) if whole else None

    def step(self, shards: Sequence[Sequence[Tensor]], lr: float, update: int, divisor: float | None) -> None:
        """`shards` holds, for each bucket, the master weights and then the state."""
        scalars = Scalars.of(lr, update, divisor, self._device)
        grads = [bucket.grads[bucket.shard] for bucket in self._buckets]
        for number, span, weight_decay in self._pieces:
            self._rule.update_piece([flat[span] for flat in (*shards[number], grads[number])], weight_decay, scalars)

        def update_matrices(stacks: list[Tensor], decays: bool) -> None:
            for tensors in zip(*stacks, strict=True):
                self._rule.update_matrix(tensors, self._weight_decay * decays, scalars)

        if self._matrices:
            written = list(zip(*(shards[number] for number in self._whole), strict=True))
            self._matrices.apply(update_matrices, written, read=[[grads[number] for number in self._whole]])
