"""The optimizer, with master weights and state sharded over the ranks that hold the same weights (ZeRO-1)."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.config.optim import OptimConfig
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.kernels.update import Flats, Settings, Span, Update, measure
from megatron_pp.model.described import Declaration
from megatron_pp.optim.lr_schedule import schedule_of
from megatron_pp.optim.muon import Muon
from megatron_pp.optim.plug_in_optimizer import PlugInOptimizer
from megatron_pp.optim.plug_in_rule import Compile
from megatron_pp.optim.whole_matrices import is_updated_whole
from megatron_pp.parallel.buckets import Bucket, gather_weights
from megatron_pp.parallel.data_parallel import DataParallel

MASTER, MUON_MOMENTUM = "master", "momentum"


class StepResult(NamedTuple):
    """The same on every rank."""

    success: bool
    """False if the gradient was not finite, or there were no targets. Then nothing changed, not even the schedule."""
    grad_norm: float
    """Of the whole model, before clipping."""
    num_zeros: int
    """Gradient elements of the whole model that are exactly zero."""


def state_names(cfg: OptimConfig, declaration: Declaration) -> list[str]:
    """The tensors kept for a parameter besides its master weights, as checkpoints name them."""
    if cfg.optimizer:
        return [f"{cfg.optimizer.tag}.{name}" for name in cfg.optimizer.state]
    return [MUON_MOMENTUM] if is_updated_whole(cfg, declaration) else ["exp_avg", "exp_avg_sq"]


class ShardedOptimizer:
    def __init__(
        self,
        cfg: OptimConfig,
        model: MegatronPPModelConfig,
        data_parallel: DataParallel,
        mesh: Mesh,
        kernels: Mapping[str, Any],
        compile: Compile | None,
    ) -> None:
        self.cfg, self._data_parallel, self._mesh = cfg, data_parallel, mesh
        self._kernel: Update | None = kernels.get("update")
        """None with a plug-in optimizer."""
        self.updates, self._schedule = 0, schedule_of(cfg)
        self.state = [self._initial_state(bucket) for bucket in data_parallel.buckets]
        """For each bucket, fp32 tensors the size of its shard. fp32 weights are their own master."""
        buckets = data_parallel.buckets
        self._plug_in = PlugInOptimizer(cfg, buckets, mesh, compile) if cfg.optimizer else None
        for_muon = [bucket for bucket, state in zip(buckets, self.state, strict=True) if MUON_MOMENTUM in state]
        self._muon = Muon(cfg, model, for_muon, mesh) if for_muon else None

    def _initial_state(self, bucket: Bucket) -> dict[str, Tensor]:
        weights = bucket.weights[bucket.shard]
        names = state_names(self.cfg, bucket.slots[0].declaration)
        state = {name: torch.zeros_like(weights, dtype=torch.float32) for name in names}
        if weights.dtype != torch.float32:
            state[MASTER] = weights.float()
        return state

    @property
    def next_lr(self) -> float:
        return self._schedule(self.updates + 1)

    def move_state(self, device: torch.device) -> None:
        self.state = [{name: tensor.to(device) for name, tensor in state.items()} for state in self.state]

    @torch.no_grad()
    def step(self, had_targets: bool) -> StepResult:
        """Without targets, momentum and weight decay would still move the weights. A caller's loss may need none."""
        self._data_parallel.sum_tied_gradients()
        norm, zeros = self._measure_gradients()
        success = math.isfinite(norm) and (had_targets or norm > 0)
        if success:
            limit = self.cfg.clip_grad or math.inf
            self._update(divisor=norm / limit if norm > limit else None)
            gather_weights(self._data_parallel.buckets)
            self.updates += 1
            self._data_parallel.has_gradients = False
        else:
            self._data_parallel.zero_gradients()
        return StepResult(success, norm, zeros)

    def _measure_gradients(self) -> tuple[float, int]:
        counted = [bucket for bucket in self._data_parallel.buckets if not bucket.is_replica]
        totals = torch.zeros(2, dtype=torch.float64, device=self._mesh.device)
        for bucket in counted:
            totals += (self._kernel.measure if self._kernel else measure)(bucket.grads[bucket.shard])
        totals[1] -= sum(piece.in_shard.stop - piece.in_shard.start for bucket in counted for piece in bucket.pieces())
        squares, minus_zeros = self._mesh.sum(totals).tolist()
        return math.sqrt(squares), -int(minus_zeros)

    def _update(self, divisor: float | None) -> None:
        """Also rounds the master weights into the model's, and zeroes the gradients."""
        others = []
        for bucket, state in zip(self._data_parallel.buckets, self.state, strict=True):
            if self._plug_in or MUON_MOMENTUM in state:
                others.append((bucket, state.get(MASTER, bucket.weights[bucket.shard]), state))
            else:
                self._adamw(bucket, state, divisor)
        if self._plug_in:
            tensors = [[master, *(state[name] for name in state if name != MASTER)] for _, master, state in others]
            self._plug_in.step(tensors, self.next_lr, self.updates + 1, divisor)
        if self._muon:
            masters, momenta = [master for _, master, _ in others], [state[MUON_MOMENTUM] for *_, state in others]
            self._muon.step(masters, momenta, self.next_lr, divisor)
        for bucket, master, state in others:
            if MASTER in state:
                bucket.weights[bucket.shard].copy_(master)
            bucket.grads.zero_()

    def _adamw(self, bucket: Bucket, state: dict[str, Tensor], divisor: float | None) -> None:
        assert self._kernel is not None
        cfg, weights = self.cfg, bucket.weights[bucket.shard]
        master, rounded = (state[MASTER], weights) if MASTER in state else (weights, None)
        flats = Flats(master, bucket.grads[bucket.shard], state["exp_avg"], state["exp_avg_sq"], rounded)
        spans = [Span(piece.in_shard, cfg.weight_decay * piece.slot.declaration.decays) for piece in bucket.pieces()]
        betas = cfg.adam_beta1, cfg.adam_beta2
        self._kernel.step(flats, spans, Settings(self.updates + 1, self.next_lr, betas, cfg.adam_eps, divisor))
        bucket.grads[: bucket.shard.start].zero_()
        bucket.grads[bucket.shard.stop :].zero_()
