"""The distributed optimizer (ZeRO): fp32 master weights and optimizer state, sharded over data-parallel ranks.

Parameters lie in flat buckets, and each rank owns one shard of each bucket. By the time of a step, the gradients have
been reduce-scattered to their owners. A step then does this:

1. It sums the gradients of a tied embedding over the pipeline stages that hold it.
2. It computes the global gradient norm, and skips the update if that is not finite.
3. It clips the gradient and updates this rank's shards, with AdamW, Muon or a plug-in's rule.
4. It rounds the master weights into the model's weights, and starts their all-gather.

Under `offload=optimizer`, the state stays in host memory and is updated there; see optimizer_offloading.py.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.config.optim import OptimConfig
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.kernels.optimizer.update import Flats, Settings, Update, measure
from megatron_pp.model.modules.described import Declaration
from megatron_pp.optim.layer_norms import LayerNorms, measuring
from megatron_pp.optim.lr_schedule import schedule_of
from megatron_pp.optim.muon import Muon
from megatron_pp.optim.optimizer_offloading import OnDevice, OnHost, require_host_room, spans_in
from megatron_pp.optim.plug_in_optimizer import PlugInOptimizer
from megatron_pp.optim.plug_in_rule import Compile
from megatron_pp.optim.whole_matrices import is_updated_whole
from megatron_pp.parallel.zero.buckets import Bucket, gather_weights
from megatron_pp.parallel.zero.data_parallel import DataParallel

MASTER, MUON_MOMENTUM = "master", "momentum"


class StepResult(NamedTuple):
    """The outcome of one optimizer step, which is the same on every rank."""

    success: bool
    """False if the gradient was not finite, or there were no targets. Then nothing changed, not even the schedule."""
    grad_norm: float
    """The gradient norm of the whole model, before clipping."""
    num_zeros: int
    """The number of gradient elements in the whole model that are exactly zero."""


def state_names(cfg: OptimConfig, declaration: Declaration) -> list[str]:
    """Returns the checkpoint names of the state that is kept for a parameter, besides its master weights."""
    if cfg.optimizer:
        return [f"{cfg.optimizer.tag}.{name}" for name in cfg.optimizer.state]
    return [MUON_MOMENTUM] if is_updated_whole(cfg, declaration) else ["exp_avg", "exp_avg_sq"]


class DistributedOptimizer:
    """Holds this rank's shards of the master weights and the optimizer state, and updates them."""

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
        self._kernel: Update | None = kernels["update"].first if "update" in kernels else None
        """The AdamW kernel, or None with a plug-in optimizer."""
        self.updates = 0
        self.schedule = schedule_of(cfg)
        self.layer_norms: LayerNorms | None = None
        """While this is set, each step measures the gradient and the update of every layer into it."""
        self.own_squares = torch.zeros((), device="cpu")
        """This rank's part of the last step's squared gradient norm."""
        buckets = data_parallel.buckets
        self._is_offloaded = model.offloads("optimizer")
        if self._is_offloaded and mesh.device.type != "meta":
            with mesh.sync_errors():
                require_host_room(sum(self._state_bytes(bucket) for bucket in buckets))
        self._placement = OnHost(mesh.device, buckets) if self._is_offloaded else OnDevice(mesh.device)
        self.state = [self._initial_state(bucket) for bucket in buckets]
        """For each bucket, fp32 tensors the size of its shard. On the device, fp32 weights are their own master."""
        self._plug_in = PlugInOptimizer(cfg, buckets, mesh, self._placement, compile) if cfg.optimizer else None
        for_muon = [bucket for bucket, state in zip(buckets, self.state, strict=True) if MUON_MOMENTUM in state]
        self._muon = Muon(cfg, model, for_muon, mesh, self._placement) if for_muon else None

    def _state_bytes(self, bucket: Bucket) -> int:
        """Returns the size of a shard's master weights and state together."""
        return (1 + len(state_names(self.cfg, bucket.slots[0].declaration))) * bucket.own_grads.nbytes

    def _initial_state(self, bucket: Bucket) -> dict[str, Tensor]:
        weights = bucket.own_weights
        names = state_names(self.cfg, bucket.slots[0].declaration)
        state = {name: self._placement.new_state(len(weights)) for name in names}
        if weights.dtype != torch.float32 or self._is_offloaded:
            state[MASTER] = self._placement.new_state(len(weights)).copy_(weights)
        return state

    @property
    def next_lr(self) -> float:
        return self.schedule(self.updates + 1)

    @property
    def masters(self) -> dict[Bucket, Tensor]:
        """Returns the fp32 master weights of each bucket's shard."""
        states = zip(self._data_parallel.buckets, self.state, strict=True)
        return {bucket: state.get(MASTER, bucket.own_weights) for bucket, state in states}

    def move_state(self, device: torch.device) -> None:
        """Moves the state to `device`. Under `offload=optimizer` it stays on the host."""
        device = self._placement.device if self._is_offloaded else device
        self.state = [{name: tensor.to(device) for name, tensor in state.items()} for state in self.state]

    @torch.no_grad()
    def step(self, had_targets: bool) -> StepResult:
        """Clips the gradient and updates the weights, or skips the update. Either way it clears the gradients.

        A zero gradient without targets skips it, since momentum and weight decay would still move the weights. A
        caller's loss may give a gradient without targets, and that is applied.
        """
        self._data_parallel.sum_tied_gradients()
        norm, zeros = self._measure_gradients()
        if norms := self.layer_norms:
            norms.add_gradients(self._data_parallel.buckets)
        success = math.isfinite(norm) and (had_targets or norm > 0)
        if success:
            limit = self.cfg.clip_grad or math.inf
            self._update(divisor=norm / limit if norm > limit else None, norms=norms)
            gather_weights(self._data_parallel.buckets)
            self.updates += 1
            self._data_parallel.has_gradients = False
        else:
            self._data_parallel.zero_gradients()
        return StepResult(success, norm, zeros)

    def _measure_gradients(self) -> tuple[float, int]:
        """Returns the norm of the whole model's gradient, and the number of its elements that are zero."""
        counted = [bucket for bucket in self._data_parallel.buckets if not bucket.is_replica]
        totals = torch.zeros(2, dtype=torch.float64, device=self._mesh.device)
        # With offloading, the kernel was chosen for the host, and the gradients are on the device.
        measured = self._kernel.measure if self._kernel and not self._is_offloaded else measure
        for bucket in counted:
            totals += measured(bucket.own_grads)
        # The second total counts the elements that are not zero. Taking away all elements leaves minus the zeros.
        totals[1] -= sum(piece.in_shard.stop - piece.in_shard.start for bucket in counted for piece in bucket.pieces())
        self.own_squares = totals[0].clone()
        squares, minus_zeros = self._mesh.sum(totals).tolist()
        return math.sqrt(squares), -int(minus_zeros)

    def _update(self, divisor: float | None, norms: LayerNorms | None) -> None:
        """Updates the master weights, rounds them into the model's weights, and zeroes the gradients."""
        states = dict(zip(self._data_parallel.buckets, self.state, strict=True))
        masters = self.masters
        for_muon = [bucket for bucket, state in states.items() if MUON_MOMENTUM in state]
        for_adamw = [bucket for bucket, state in states.items() if not self._plug_in and MUON_MOMENTUM not in state]
        self._adamw(
            {bucket: states[bucket] for bucket in for_adamw}, [masters[bucket] for bucket in for_adamw], divisor, norms
        )
        if self._plug_in:
            shards = {
                bucket: [masters[bucket], *(state[name] for name in state if name != MASTER)]
                for bucket, state in states.items()
            }
            self._plug_in.step(shards, self.next_lr, self.updates + 1, divisor, norms)
        if self._muon:
            momenta = [states[bucket][MUON_MOMENTUM] for bucket in for_muon]
            self._muon.step([masters[bucket] for bucket in for_muon], momenta, self.next_lr, divisor, norms)
        cleared_by_the_kernel = set() if self._is_offloaded else set(for_adamw)
        for bucket in states:
            if bucket in cleared_by_the_kernel:
                bucket.zero_other_grads()
            else:
                bucket.grads.zero_()

    def _adamw(
        self,
        states: dict[Bucket, dict[str, Tensor]],
        masters: list[Tensor],
        divisor: float | None,
        norms: LayerNorms | None,
    ) -> None:
        cfg = self.cfg
        buckets = list(states)
        settings = Settings(self.updates + 1, self.next_lr, (cfg.adam_beta1, cfg.adam_beta2), cfg.adam_eps, divisor)

        def update(number: int, window: slice, grads: Tensor) -> Tensor | None:
            assert self._kernel is not None
            state = states[buckets[number]]
            weights = buckets[number].own_weights
            master, mean, square = (flat[window] for flat in (masters[number], state["exp_avg"], state["exp_avg_sq"]))
            rounded = weights if MASTER in state and not self._is_offloaded else None
            spans = spans_in(buckets[number], window, cfg)
            self._kernel.step(Flats(master, grads, mean, square, rounded), spans, settings)
            return master if self._is_offloaded else None

        model_weights = [bucket.own_weights for bucket in buckets]
        self._placement.run(measuring(norms, update, buckets, masters), buckets, model_weights)
