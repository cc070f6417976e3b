"""The lines of metrics.jsonl."""

from typing import Any

import torch

from megatron_pp.config.dtypes import to_dtype
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.kernels.device import peak_memory_bytes
from megatron_pp.kernels.peak_flops import peak_flops
from megatron_pp.packed_model import PackedModel
from megatron_pp.parallel.flops import FlopCount


class Metrics:
    """Every rank calls it, since some figures are the highest over ranks."""

    def __init__(self, exp: Experiment, model: PackedModel) -> None:
        self._model, mesh = model, model.mesh
        self._step_tokens = exp.trainer_cfg.global_batch_size * exp.data_cfg.seq_len
        device_peak_flops = peak_flops(mesh.device, to_dtype(exp.model_cfg.params_dtype))
        self._job_peak_flops = mesh.sum(torch.tensor(device_peak_flops, dtype=torch.float64, device=mesh.device)).item()
        self._flop_count = FlopCount(exp.model_cfg, exp.data_cfg.seq_len)
        self._steps, self._seconds, self._flops = 0, 0.0, 0

    def count_step(self, seconds: float) -> None:
        self._steps += 1
        self._seconds += seconds
        self._flops += self._flop_count.of(*self._model.last_pass)

    def line(
        self, step: int, loss: float, grad_norm: float, lr: float, tokens: int, val_loss: float | None, updated: bool
    ) -> dict[str, Any]:
        """Speed covers the training steps since the previous line."""
        mesh = self._model.mesh
        memory, graphs = map(int, mesh.highest(peak_memory_bytes(mesh.device), self._model.compiled_graphs))
        tokens_per_s = self._steps * self._step_tokens / self._seconds
        mfu = self._flops / self._seconds / self._job_peak_flops
        self._steps, self._seconds, self._flops = 0, 0.0, 0
        line = {
            "step": step,
            "loss": loss,
            "grad_norm": grad_norm,
            "lr": lr,
            "tokens": tokens,
            "tokens_per_s": tokens_per_s,
            "mfu": mfu,
            "peak_memory_bytes": memory,
            "compiled_graphs": graphs,
        }
        if stats := self._model.router_stats:
            relative_load = stats.load / stats.load.float().mean(1, keepdim=True).clamp(min=1e-9)
            line |= {"aux_loss": stats.aux_loss, "z_loss": stats.z_loss}
            line |= {"expert_load_max": relative_load.max().item(), "expert_load_min": relative_load.min().item()}
        if self._model.mtp_loss is not None:
            line["mtp_loss"] = self._model.mtp_loss
        if val_loss is not None:
            line["val_loss"] = val_loss
        if not updated:
            line["skipped"] = True
        return line
