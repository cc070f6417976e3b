"""The Muon optimizer over sharded state.

Each rank applies Nesterov momentum to its own shards. Then each matrix's update is assembled on one rank,
orthogonalised there with Newton-Schulz iterations, and sent back to the shards; see whole_matrices.py.
"""

from collections.abc import Sequence

from torch import Tensor

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.config.optim import OptimConfig
from megatron_pp.config.schema.dtypes import to_dtype
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.kernels.optimizer.newton_schulz import orthogonalize
from megatron_pp.optim.layer_norms import LayerNorms, measuring
from megatron_pp.optim.optimizer_offloading import OnDevice
from megatron_pp.optim.weight_decay import weight_decay_of
from megatron_pp.optim.whole_matrices import WholeMatrices
from megatron_pp.parallel.zero.buckets import Bucket


class Muon:
    """Updates the buckets that hold matrices. AdamW updates the others."""

    def __init__(
        self, cfg: OptimConfig, model: MegatronPPModelConfig, buckets: Sequence[Bucket], mesh: Mesh, placement: OnDevice
    ) -> None:
        self._cfg, self._buckets, self._placement = cfg, buckets, placement
        self._matrices = WholeMatrices(buckets, mesh)
        self._dtype = to_dtype(cfg.muon_dtype or model.params_dtype)

    def step(
        self,
        masters: Sequence[Tensor],
        momenta: Sequence[Tensor],
        lr: float,
        divisor: float | None,
        norms: LayerNorms | None,
    ) -> None:
        """Updates the weights, overwriting the gradients. It orthogonalises on the device, wherever the state is."""
        buckets = self._buckets
        beta = self._cfg.muon_momentum

        def add_momentum(number: int, window: slice, grads: Tensor) -> Tensor:
            if divisor is not None:
                grads.div_(divisor)
            return grads.lerp_(momenta[number][window].lerp_(grads, 1 - beta), beta)  # Nesterov

        def descend(number: int, window: slice, update: Tensor) -> Tensor:
            weight_decay = weight_decay_of(self._cfg, buckets[number].slots[0])
            return masters[number][window].mul_(1 - lr * weight_decay).add_(update, alpha=-lr)

        updates = [bucket.own_grads for bucket in buckets]
        self._placement.run(add_momentum, buckets, updates)
        self._matrices.apply(self._orthogonalize, [updates])
        model_weights = [bucket.own_weights for bucket in buckets]
        self._placement.run(measuring(norms, descend, buckets, masters), buckets, model_weights)

    def _orthogonalize(self, stacks: list[Tensor], _decays: bool) -> None:
        cfg = self._cfg
        (matrices,) = stacks
        rows, columns = matrices.shape[1:]
        matches_adamw = cfg.muon_scale == "match_rms_adamw"
        scale = 0.2 * max(rows, columns) ** 0.5 if matches_adamw else max(1, rows / columns) ** 0.5
        matrices.copy_(orthogonalize(matrices, cfg.muon_steps, self._dtype)).mul_(scale)
