"""Computes the lines of metrics.jsonl: the losses, throughput, model FLOPs utilization (MFU) and peak memory."""

import math
from typing import Any, NamedTuple

import torch

from megatron_pp.config.schema.dtypes import to_dtype
from megatron_pp.device.accelerator import peak_memory_bytes
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.kernels.linear.peak_flops import peak_flops
from megatron_pp.packed_model import PackedModel, internals_of
from megatron_pp.parallel.cost_model.flops import FlopCount


class StepOutcome(NamedTuple):
    """The result of one training step."""

    loss: float
    grad_norm: float
    lr: float
    was_applied: bool
    """Whether the optimizer updated the weights."""
    ran_forward_backward: bool = True
    """Whether the forward and backward passes ran. They do not in a step that `skip_steps` or a rollback skips."""


class Metrics:
    """Accumulates tokens, FLOPs and time between logged steps.

    Every rank has one and calls each method, since some figures are the maximum over the ranks.
    """

    def __init__(self, exp: Experiment, model: PackedModel) -> None:
        self._model = model
        mesh = model.mesh
        device_peak_flops = peak_flops(mesh.device, to_dtype(exp.model_cfg.params_dtype))
        self._job_peak_flops = mesh.sum(torch.tensor(device_peak_flops, dtype=torch.float64, device=mesh.device)).item()
        lengths = {phase.seq_len for phase in exp.data_cfg.by_phase()}
        outline = internals_of(model).rank_model.outline
        self._flop_counts = {seq_len: FlopCount(exp.model_cfg, seq_len, outline) for seq_len in lengths}
        self._reset()

    def _reset(self) -> None:
        self._tokens = 0
        self._seconds = 0.0
        self._flops = 0

    def count_step(self, seconds: float, sequences: int, seq_len: int) -> None:
        self._tokens += sequences * seq_len
        self._seconds += seconds
        self._flops += self._flop_counts[seq_len].of(*internals_of(self._model).passes.last_size)

    def line(self, step: int, outcome: StepOutcome, tokens: int, scores: dict[str, float]) -> dict[str, Any]:
        """Returns a step's line of metrics. Throughput and MFU cover the training steps since the previous line."""
        mesh = self._model.mesh
        seconds = self._seconds or math.inf
        memory, graphs = map(int, mesh.all_reduce_max(peak_memory_bytes(mesh.device), self._model.compiled_graphs))
        line = {
            "step": step,
            "loss": outcome.loss,
            "grad_norm": outcome.grad_norm,
            "lr": outcome.lr,
            "tokens": tokens,
            "tokens_per_s": self._tokens / seconds,
            "mfu": self._flops / seconds / self._job_peak_flops,
            "peak_memory_bytes": memory,
            "compiled_graphs": graphs,
        }
        self._reset()
        if outcome.ran_forward_backward:
            line |= self._auxiliary_losses()
        line |= scores
        if not outcome.was_applied:
            line["skipped"] = True
        return line

    def _auxiliary_losses(self) -> dict[str, float]:
        """Returns the auxiliary losses and the experts' relative load, for a model that has them."""
        model = self._model
        found: dict[str, float] = {}
        if stats := model.router_stats:
            relative_load = stats.load / stats.load.float().mean(1, keepdim=True).clamp(min=1e-9)
            found |= {"aux_loss": stats.aux_loss, "z_loss": stats.z_loss}
            found |= {"expert_load_max": relative_load.max().item(), "expert_load_min": relative_load.min().item()}
        others = {"mtp_loss": model.mtp_loss, "output_z_loss": model.output_z_loss}
        return found | {key: value for key, value in others.items() if value is not None}
