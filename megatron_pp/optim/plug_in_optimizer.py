"""Applies a plug-in optimizer's rule to a rank's shards: to flat pieces, or to whole matrices if it asks for them."""

import itertools
from collections.abc import Mapping, Sequence

from torch import Tensor

from megatron_pp.config.optim import OptimConfig
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.optim.layer_norms import LayerNorms, measuring
from megatron_pp.optim.optimizer_offloading import OnDevice, spans_in
from megatron_pp.optim.plug_in_rule import Compile, PlugInRule, Scalars
from megatron_pp.optim.whole_matrices import WholeMatrices, is_updated_whole
from megatron_pp.parallel.zero.buckets import Bucket


class PlugInOptimizer:
    """Updates every bucket with the rule of `optim_cfg.optimizer`."""

    def __init__(
        self, cfg: OptimConfig, buckets: Sequence[Bucket], mesh: Mesh, placement: OnDevice, compile: Compile | None
    ) -> None:
        assert cfg.optimizer is not None
        self._cfg, self._placement = cfg, placement
        self._device = mesh.device
        self._whole = [bucket for bucket in buckets if is_updated_whole(cfg, bucket.slots[0].declaration)]
        self._flat = [bucket for bucket in buckets if bucket not in self._whole]
        spans = (spans_in(bucket, window, cfg) for bucket in self._flat for window in placement.windows(bucket))
        with mesh.sync_errors():
            self._rule = PlugInRule(cfg, placement.device, compile)
            self._rule.warm_up((elements.stop - elements.start, decay) for elements, decay in itertools.chain(*spans))
        self._matrices = WholeMatrices(self._whole, mesh, 2 + len(cfg.optimizer.state)) if self._whole else None

    def step(
        self,
        shards: Mapping[Bucket, Sequence[Tensor]],
        lr: float,
        update: int,
        divisor: float | None,
        norms: LayerNorms | None,
    ) -> None:
        """Updates the weights. For each bucket, `shards` holds the master weights and then the state.

        Whole matrices are always updated on the device, wherever the state is.
        """
        for_pieces = Scalars.of(lr, update, divisor, self._placement.device)
        for_matrices = Scalars.of(lr, update, divisor, self._device)

        def update_pieces(number: int, window: slice, grads: Tensor) -> Tensor:
            flats = [*(shard[window] for shard in shards[self._flat[number]]), grads]
            for elements, weight_decay in spans_in(self._flat[number], window, self._cfg):
                self._rule.update_piece([flat[elements] for flat in flats], weight_decay, for_pieces)
            return flats[0]

        def update_matrices(stacks: list[Tensor], decays: bool) -> None:
            for tensors in zip(*stacks, strict=True):
                self._rule.update_matrix(tensors, self._cfg.weight_decay if decays else 0.0, for_matrices)

        work = measuring(norms, update_pieces, self._flat, [shards[bucket][0] for bucket in self._flat])
        self._placement.run(work, self._flat, [bucket.own_weights for bucket in self._flat])
        if self._matrices:
            written = list(zip(*(shards[bucket] for bucket in self._whole), strict=True))
            read = [[bucket.own_grads for bucket in self._whole]]
            self._matrices.apply(update_matrices, written, read, norms.add_change if norms else None)
            for bucket in self._whole:
                bucket.own_weights.copy_(shards[bucket][0])
