"""The lines of metrics.jsonl."""

import math
from typing import Any, NamedTuple

import torch

from megatron_pp.config.schema.dtypes import to_dtype
from megatron_pp.device.accelerator import peak_memory_bytes
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.kernels.linear.peak_flops import peak_flops
from megatron_pp.packed_model import PackedModel, internals_of
from megatron_pp.parallel.cost_model.flops import FlopCount


class Update(NamedTuple):
    loss: float
    grad_norm: float
    lr: float
    was_applied: bool
    had_a_pass: bool = True
    """False for one of `skip_steps`."""


class Metrics:
    """Every rank calls it, since some figures are the highest over ranks."""

    def __init__(self, exp: Experiment, model: PackedModel) -> None:
        self._model, mesh = model, model.mesh
        device_peak_flops = peak_flops(mesh.device, to_dtype(exp.model_cfg.params_dtype))
        self._job_peak_flops = mesh.sum(torch.tensor(device_peak_flops, dtype=torch.float64, device=mesh.device)).item()
        lengths = {phase.seq_len for phase in exp.data_cfg.by_phase()}
        self._flop_counts = {seq_len: FlopCount(exp.model_cfg, seq_len) for seq_len in lengths}
        self._tokens, self._seconds, self._flops = 0, 0.0, 0

    def count_step(self, seconds: float, sequences: int, seq_len: int) -> None:
        self._tokens += sequences * seq_len
        self._seconds += seconds
        self._flops += self._flop_counts[seq_len].of(*internals_of(self._model).passes.last_size)

    def line(self, step: int, update: Update, tokens: int, scores: dict[str, float]) -> dict[str, Any]:
        """Speed covers the training steps since the previous line."""
        mesh, seconds = self._model.mesh, self._seconds or math.inf
        memory, graphs = map(int, mesh.all_reduce_max(peak_memory_bytes(mesh.device), self._model.compiled_graphs))
        line = {
            "step": step,
            "loss": update.loss,
            "grad_norm": update.grad_norm,
            "lr": update.lr,
            "tokens": tokens,
            "tokens_per_s": self._tokens / seconds,
            "mfu": self._flops / seconds / self._job_peak_flops,
            "peak_memory_bytes": memory,
            "compiled_graphs": graphs,
        }
        self._tokens, self._seconds, self._flops = 0, 0.0, 0
        line |= self._side_losses() if update.had_a_pass else {}
        return line | scores | ({} if update.was_applied else {"skipped": True})

    def _side_losses(self) -> dict[str, float]:
        model, found = self._model, dict[str, float]()
        if stats := model.router_stats:
            relative_load = stats.load / stats.load.float().mean(1, keepdim=True).clamp(min=1e-9)
            found |= {"aux_loss": stats.aux_loss, "z_loss": stats.z_loss}
            found |= {"expert_load_max": relative_load.max().item(), "expert_load_min": relative_load.min().item()}
        others = {"mtp_loss": model.mtp_loss, "output_z_loss": model.output_z_loss}
        return found | {key: value for key, value in others.items() if value is not None}
