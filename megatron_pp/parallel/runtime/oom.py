"""Turns an out-of-memory (OOM) error into one that names the pipeline stage and the settings that would help."""

import torch

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.errors import MegatronPPError, OutOfMemoryError


def is_failed_allocation(error: Exception) -> bool:
    """Returns whether this is PyTorch's own OOM error, on a GPU or a CPU."""
    is_allocation = isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)
    return is_allocation and isinstance(error, RuntimeError) and not isinstance(error, MegatronPPError)


def explained(
    error: Exception, cfg: MegatronPPModelConfig, rank: int, stages: list[int], running: int | None
) -> Exception:
    """Returns an `OutOfMemoryError` with advice for a failed allocation, and any other error as it is.

    `running` is the stage whose forward or backward was running, if any.
    """
    if not is_failed_allocation(error):
        return error
    if running is None:
        noun = "stages" if len(stages) > 1 else "stage"
        place = f"for the weights and optimizer of {noun} {', '.join(map(str, stages))}"
        advice = _for_weights(cfg)
    else:
        place = f"in stage {running}"
        advice = _for_activations(cfg)
    ours = OutOfMemoryError(
        f"rank {rank} ran out of memory {place}",
        advice=f"{', or '.join(advice)}. `megatron-pp plan RECIPE --gpus N --gpu NAME --search` lists layouts that fit",
    )
    ours.__cause__ = error
    return ours


def _for_weights(cfg: MegatronPPModelConfig) -> list[str]:
    advice = [
        "raise model_cfg.parallel.pp, ep or tp" if cfg.moe else "raise model_cfg.parallel.pp or tp",
        "add data-parallel ranks, which shard the optimizer",
    ]
    if cfg.parallel.zero < 3:
        advice.append("set model_cfg.parallel.zero=3, so that they shard the weights too")
    if not cfg.offloads("optimizer"):
        advice.append("set model_cfg.offload=optimizer")
    if cfg.params_dtype == "float32":
        advice.append("set model_cfg.params_dtype=bfloat16")
    return advice


def _for_activations(cfg: MegatronPPModelConfig) -> list[str]:
    advice = []
    if not cfg.fused_loss:
        advice.append("set model_cfg.fused_loss=true")
    if cfg.parallel.schedule != "1f1b" and cfg.parallel.pp > 1:
        advice.append("set model_cfg.parallel.schedule=1f1b")
    if cfg.recompute == "none":
        advice.append("set model_cfg.recompute=selective or full")
    elif cfg.recompute == "selective":
        advice.append("set model_cfg.recompute=full")
    advice.append("lower trainer_cfg.micro_batch_size")
    if not cfg.offloads("activations"):
        advice.append("set model_cfg.offload=activations")
    advice.append("raise model_cfg.parallel.tp or cp")
    return advice
