"""Bytes of tensors on a rank, found by replaying its part of the schedule. The counts are those of compiled blocks."""

from collections import Counter
from typing import NamedTuple

import torch

from megatron_pp.config.dtypes import to_dtype
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.kernels.cross_entropy import chunk_tokens
from megatron_pp.kernels.matmul import compute_dtype
from megatron_pp.model.costs import CostSetting, ModuleCost
from megatron_pp.outline import Outline
from megatron_pp.parallel.pipeline import SENDS_IN_FLIGHT
from megatron_pp.parallel.programs import Program, Receive, Send
from megatron_pp.parallel.stage_split import Layout
from megatron_pp.plan.weights import Kind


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
    def __init__(self, exp: Experiment, outline: Outline, layout: Layout, stage_ranks: int, is_cpu: bool) -> None:
        self._cfg = cfg = exp.model_cfg
        self._layout, self._stage_ranks, self._is_cpu = layout, stage_ranks, is_cpu
        dtype = to_dtype(cfg.params_dtype)
        self._element = dtype.itemsize
        self._multiplied = compute_dtype(torch.empty(0, dtype=dtype)).itemsize if is_cpu else dtype.itemsize
        self._residual = 4 if cfg.fp32_residual_connection else dtype.itemsize
        self._tokens = exp.trainer_cfg.micro_batch_size * exp.data_cfg.seq_len // (cfg.parallel.tp * cfg.parallel.cp)
        self.stream = self._tokens * cfg.hidden_size * self._residual
        self._rotation = self._tokens * cfg.parallel.tp * cfg.sizes.head_dim * 4
        per_layer = outline.per_layer(CostSetting.of(cfg, exp.data_cfg.seq_len, self._multiplied), self._layer)
        self._stages = [
            self._stage(per_layer[layers.start : layers.stop], is_last=stage == len(layout.layers) - 1)
            for stage, layers in enumerate(layout.layers)
        ]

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
            kept += self._tokens * self._cfg.hidden_size * (8 + self._element * self._cfg.parallel.tp)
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

    def least(self, weights: Counter[Kind], micro_batches: int) -> float:
        """For the first rank, which under every schedule holds its first stage's activations pp times over."""
        return sum(self._state(weights)) + min(micro_batches, self._cfg.parallel.pp) * self._stages[0].kept

    def of_rank(self, rank: int, weights: Counter[Kind], program: Program) -> RankMemory:
        ranks, last = self._layout.ranks, len(self._layout.ranks) - 1
        always, per_micro_batch, passing = self._logits() if ranks[last] == rank else (0, 0, 0)
        held, logits, sending, peak = 0.0, always, 0, (0.0, 0.0)
        for step in program:
            if isinstance(step, Receive):
                held += self.stream
                continue
            if isinstance(step, Send):
                held, sending = held - self.stream, min(sending + 1, SENDS_IN_FLIGHT - 1)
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
                if step.kind == "I" and (layers := len(self._layout.layers[step.stage])):
                    moments.append((held + (stage.kept - stage.pairs) / layers + stage.working + self.stream, logits))
            peak = max([peak, *((own + sending * self.stream, theirs) for own, theirs in moments)], key=sum)
            if result and 0 <= result.to_stage <= last:
                held += self.stream
        return RankMemory(*self._state(weights), *peak)

    def _logits_put_off(self, kept: float) -> float:
        """Without the fused loss, a head's weight gradient waits on the gradient of its logits."""
        is_upcast = self._cfg.fp32_output and self._element < 4
        return 0 if self._cfg.lora else kept / (2 if is_upcast else 1)
