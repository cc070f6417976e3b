"""Muon over sharded state: momentum on the shards, then each matrix's update orthogonalised whole."""

from collections.abc import Sequence

from torch import Tensor

from megatron_pp.config.dtypes import to_dtype
from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.config.optim import OptimConfig
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.kernels.newton_schulz import orthogonalize
from megatron_pp.optim.whole_matrices import WholeMatrices
from megatron_pp.parallel.buckets import Bucket


class Muon:
    def __init__(self, cfg: OptimConfig, model: MegatronPPModelConfig, buckets: Sequence[Bucket], mesh: Mesh) -> None:
        self._cfg, self._buckets, self._matrices = cfg, buckets, WholeMatrices(buckets, mesh)
        self._dtype = to_dtype(cfg.muon_dtype or model.params_dtype)

    def step(self, masters: Sequence[Tensor], momenta: Sequence[Tensor], lr: float, divisor: float | None) -> None:
        """Overwrites the gradients."""
        updates, beta = [bucket.grads[bucket.shard] for bucket in self._buckets], self._cfg.muon_momentum
        for update, momentum in zip(updates, momenta, strict=True):
            if divisor is not None:
                update.div_(divisor)
            update.lerp_(momentum.lerp_(update, 1 - beta), beta)  # Nesterov
        self._matrices.apply(self._orthogonalize, [updates])
        for bucket, master, update in zip(self._buckets, masters, updates, strict=True):
            weight_decay = self._cfg.weight_decay * bucket.slots[0].declaration.decays
            master.mul_(1 - lr * weight_decay).add_(update, alpha=-lr)

    def _orthogonalize(self, stacks: list[Tensor], _decays: bool) -> None:
        cfg, (matrices,) = self._cfg, stacks
        rows, columns = matrices.shape[1:]
        matches_adamw = cfg.muon_scale == "match_rms_adamw"
        scale = 0.2 * max(rows, columns) ** 0.5 if matches_adamw else max(1, rows / columns) ** 0.5
        matrices.copy_(orthogonalize(matrices, cfg.muon_steps, self._dtype)).mul_(scale)
