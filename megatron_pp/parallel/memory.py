"""Bytes of tensors on a rank, found by replaying its part of the schedule. The counts are those of compiled blocks."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch

from megatron_pp.config.dtypes import to_dtype
from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.kernels.cross_entropy import chunk_tokens
from megatron_pp.kernels.matmul import compute_dtype
from megatron_pp.model.costs import CostSetting, ModuleCost
from megatron_pp.model.rotary import rotary_width
from megatron_pp.outline import layers_in
from megatron_pp.parallel.inventory import Inventory, Kind
from megatron_pp.parallel.order_search import Footprint
from megatron_pp.parallel.programs import Program, Receive, Send, rank_programs
from megatron_pp.parallel.schedules import Timeline
from megatron_pp.parallel.workload import Workload

SENDS_HELD = 2
"""The sent tensors that the runner may still hold while an action runs."""


class RankMemory(NamedTuple):
    """At the moment when their sum is highest."""

    weights: float
    gradients: float
    optimizer: float
    activations: float
    logits: float


class _Bytes(NamedTuple):
    """Of a layer or stage, for one micro-batch."""

    kept: float
    """From the forward until the backward."""
    pairs: float
    """From an input gradient until the weight gradient that was put off."""
    working: float
    """On top of what is kept, while a backward runs."""


class MemoryModel:
    def __init__(
        self,
        cfg: MegatronPPModelConfig,
        inventory: Inventory,
        workload: Workload,
        halves: Sequence[range],
        ranks: Sequence[int],
        is_cpu: bool = False,
    ) -> None:
        """`halves` and `ranks` are each stage's."""
        self._cfg, self._ranks, self._is_cpu, parallel = cfg, ranks, is_cpu, cfg.parallel
        self._stage_ranks = workload.data_ranks * parallel.tp * parallel.cp
        self.weights = [inventory.of_rank(halves, ranks, rank, parallel.tp) for rank in range(parallel.pp)]
        dtype = to_dtype(cfg.params_dtype)
        self._element = dtype.itemsize
        self._multiplied = compute_dtype(torch.empty(0, dtype=dtype)).itemsize if is_cpu else dtype.itemsize
        self._residual = 4 if cfg.fp32_residual_connection else dtype.itemsize
        self._tokens = max(1, workload.micro_batch_size * workload.seq_len // (parallel.tp * parallel.cp))
        self.stream = self._tokens * cfg.hidden_size * self._residual
        self._rotation = self._tokens * cfg.parallel.tp * rotary_width(cfg) * 4 * (1 + bool(cfg.sliding_rope_theta))
        outline, setting = inventory.outline, CostSetting.of(cfg, workload.seq_len, self._multiplied)
        per_layer, per_half = outline.per_layer(setting, self._layer), outline.halved.per_layer(setting, self._layer)
        layers = [
            [per_layer[number] if half is None else per_half[2 * number + half] for number, half in layers_in(own)]
            for own in halves
        ]
        layers[-1] += per_layer[cfg.num_layers :]  # those of multi-token prediction
        self._stages = [self._stage(own, is_last=stage == len(layers) - 1) for stage, own in enumerate(layers)]
        self._layer_counts = [len(own) for own in layers]

    def _layer(self, layer: ModuleCost) -> _Bytes:
        cfg, is_trained, everything = self._cfg, self._cfg.lora is None, layer.kept_bytes
        stream = cfg.hidden_size * self._residual
        kept = {"none": everything, "selective": everything - layer.selective_bytes, "full": stream}[cfg.recompute]
        # A dense block's backward hands all its linears' operands over at once. Otherwise the MLP's gradients peak.
        is_dense = not layer.routed_bytes
        passing = layer.deferred_bytes if is_trained and is_dense else 2 * layer.selective_bytes + layer.routed_bytes
        working = self._tokens * (everything - kept + passing) + layer.scratch_bytes
        return _Bytes(self._tokens * kept, self._tokens * layer.deferred_bytes * is_trained, working)

    def _stage(self, layers: list[_Bytes], is_last: bool) -> _Bytes:
        kept = sum(layer.kept for layer in layers) + self._rotation * bool(layers)
        if is_last:  # the final norm runs uncompiled, in fp32; the fused loss keeps the gradient of its gathered input
            losses = 1 + len(self._cfg.mtp_layers)
            kept += losses * self._tokens * self._cfg.hidden_size * (8 + self._element * self._cfg.parallel.tp)
        return _Bytes(kept, sum(layer.pairs for layer in layers), max((layer.working for layer in layers), default=0))

    def _logits(self) -> tuple[float, float, float]:
        """Bytes that always exist, that a micro-batch keeps until its backward, and that pass within an action."""
        cfg = self._cfg
        if cfg.value_head:
            return 0, 0, 0
        width, tokens = -(-cfg.sizes.vocab // cfg.parallel.tp), self._tokens * cfg.parallel.tp
        if not cfg.fused_loss:
            upcast = cfg.fp32_output and self._element < 4
            return 0, tokens * width * (4 if upcast else self._element), tokens * width * self._element * upcast
        chunk = min(tokens, chunk_tokens(width, torch.device("cpu" if self._is_cpu else "cuda"))) * width
        return (chunk * self._multiplied, 0, 0) if self._is_cpu else (0, 0, chunk * self._element)

    def _state(self, weights: Counter[Kind]) -> tuple[float, float, float]:
        parallel, has_master = self._cfg.parallel, self._element < 4
        held = {kind: count / kind.parts(parallel) for kind, count in weights.items()}
        sharded = sum((kind.moments + has_master) * count for kind, count in weights.items() if kind.is_trained)
        trained = sum(count for kind, count in held.items() if kind.is_trained)
        fp8_copies = 2 * self._cfg.fp8 * sum(count for kind, count in held.items() if kind.takes_fp8)
        return sum(held.values()) * self._element + fp8_copies, 4 * trained, 4 * sharded / self._stage_ranks

    def least(self, in_flight: int) -> float:
        """For the first rank, with this many micro-batches under way."""
        return sum(self._state(self.weights[0])) + in_flight * self._stages[0].kept

    def footprints(self) -> tuple[Footprint, ...]:
        """What `replay` counts, but for the streams that wait between stages."""
        found = []
        for stage, (kept, pairs, working) in enumerate(self._stages):
            _, logits, passing = self._logits() if stage == len(self._stages) - 1 else (0, 0, 0)
            put_off, whole = self._logits_put_off(logits), max(working, passing + self.stream)
            split = max(whole, pairs - kept + put_off - logits + self._ending_a_split(stage))
            found.append(Footprint(kept + logits, pairs + put_off, whole, split))
        return tuple(found)

    def room(self, limit: float) -> tuple[float, ...]:
        """What a limit leaves each rank for its footprints."""
        always = [self._logits()[0] * (rank == self._ranks[-1]) for rank in range(len(self.weights))]
        sending = SENDS_HELD * self.stream
        return tuple(limit - sum(self._state(held)) - always[rank] - sending for rank, held in enumerate(self.weights))

    def replay(self, timeline: Timeline) -> list[RankMemory]:
        return [self._of_rank(rank, program) for rank, program in enumerate(rank_programs(timeline, self._ranks))]

    def _ending_a_split(self, stage: int) -> float:
        """On top of a stage's pairs, while the input gradient is in the stage's first layer."""
        (kept, pairs, working), layers = self._stages[stage], self._layer_counts[stage]
        return (kept - pairs) / layers + working + self.stream if layers else 0

    def _of_rank(self, rank: int, program: Program) -> RankMemory:
        ranks, last = self._ranks, len(self._ranks) - 1
        always, per_micro_batch, passing = self._logits() if ranks[last] == rank else (0, 0, 0)
        held, logits, sending, peak = 0.0, always, 0, (0.0, 0.0)
        for step in program:
            if isinstance(step, Receive):
                held += self.stream
                continue
            if isinstance(step, Send):
                held, sending = held - self.stream, min(sending + 1, SENDS_HELD)
                continue
            stage, is_last, result = self._stages[step.stage], step.stage == last, step.result
            arrived = self.stream * (step.kind != "W" and step.stage != (0 if step.kind == "F" else last))
            moments = []
            if step.kind == "F":
                held, logits = held + stage.kept - arrived, logits + per_micro_batch * is_last
                moments.append((held + self.stream, logits + passing * is_last))
            elif step.kind == "W":
                held, logits = held - stage.pairs, logits - self._logits_put_off(per_micro_batch) * is_last
            else:
                moments.append((held, logits + passing * is_last))
                logits -= (per_micro_batch - self._logits_put_off(per_micro_batch) * (step.kind == "I")) * is_last
                moments.append((held + stage.working, logits))
                held += stage.pairs * (step.kind == "I") - stage.kept - arrived
                if step.kind == "I":
                    moments.append((held + self._ending_a_split(step.stage), logits))
            peak = max([peak, *((own + sending * self.stream, theirs) for own, theirs in moments)], key=sum)
            if result and 0 <= result.to_stage <= last:
                held += self.stream
        return RankMemory(*self._state(self.weights[rank]), *peak)

    def _logits_put_off(self, kept: float) -> float:
        """Without the fused loss, a head's weight gradient waits on the gradient of its logits."""
        is_upcast = self._cfg.fp32_output and self._element < 4
        return 0 if self._cfg.lora else kept / (2 if is_upcast else 1)
