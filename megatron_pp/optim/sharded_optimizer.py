"""The optimizer, with master weights and state sharded over the ranks that hold the same weights (ZeRO-1)."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.config.optim import OptimConfig
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.model.described import Declaration
from megatron_pp.optim.lr_schedule import schedule_of
from megatron_pp.optim.muon import Muon
from megatron_pp.optim.plug_in_optimizer import PlugInOptimizer
from megatron_pp.optim.plug_in_rule import Compile
from megatron_pp.optim.whole_matrices import is_updated_whole
from megatron_pp.parallel.buckets import ALIGNMENT, Bucket, gather_weights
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
        self.cfg, self._data_parallel, self._mesh, self._kernels = cfg, data_parallel, mesh, kernels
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
        self._data_parallel.zero_gradients()
        return StepResult(success, norm, zeros)

    def _measure_gradients(self) -> tuple[float, int]:
        totals = torch.zeros(2, dtype=torch.float64, device=self._mesh.device)
        for bucket in self._data_parallel.buckets:
            if not bucket.is_replica:
                grads = bucket.grads[bucket.shard]
                # Short rows first: one long fp32 sum would round differently for each way of sharding.
                totals[0] += torch.linalg.vector_norm(grads.view(-1, ALIGNMENT), dim=1).double().square().sum()
                unpadded = sum(piece.in_shard.stop - piece.in_shard.start for piece in bucket.pieces())
                totals[1] += unpadded - grads.count_nonzero()
        squares, zeros = self._mesh.sum(totals).tolist()
        return math.sqrt(squares), int(zeros)

    def _update(self, divisor: float | None) -> None:
        masters, momenta, for_plug_in = [], [], []
        for bucket, state in zip(self._data_parallel.buckets, self.state, strict=True):
            master = state.get(MASTER, bucket.weights[bucket.shard])
            if self._plug_in:
                for_plug_in.append([master, *(tensor for name, tensor in state.items() if name != MASTER)])
            elif MUON_MOMENTUM in state:
                masters.append(master)
                momenta.append(state[MUON_MOMENTUM])
            else:
                self._adamw(bucket, master, state, divisor)
        if self._plug_in:
            self._plug_in.step(for_plug_in, self.next_lr, self.updates + 1, divisor)
        if self._muon:
            self._muon.step(masters, momenta, self.next_lr, divisor)
        for bucket, state in zip(self._data_parallel.buckets, self.state, strict=True):
            if MASTER in state:
                bucket.weights[bucket.shard].copy_(state[MASTER])

    def _adamw(self, bucket: Bucket, master: Tensor, state: dict[str, Tensor], divisor: float | None) -> None:
        cfg, flats = self.cfg, (master, bucket.grads[bucket.shard], state["exp_avg"], state["exp_avg_sq"])
        for decays in (True, False):
            spans = [piece.in_shard for piece in bucket.pieces() if piece.slot.declaration.decays == decays]
            self._kernels["update"](
                *([flat[span] for span in spans] for flat in flats),
                update=self.updates + 1,
                lr=self.next_lr,
                betas=(cfg.adam_beta1, cfg.adam_beta2),
                eps=cfg.adam_eps,
                weight_decay=cfg.weight_decay if decays else 0.0,
                divisor=divisor,
            )
