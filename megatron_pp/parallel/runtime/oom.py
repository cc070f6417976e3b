"""Turns a failed allocation into an error that names the stage and the settings that would help."""

import torch

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.errors import MegatronPPError, OutOfMemoryError


def is_failed_allocation(error: Exception) -> bool:
    """As PyTorch raises one, on a GPU or a CPU."""
    is_allocation = isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)
    return is_allocation and isinstance(error, RuntimeError) and not isinstance(error, MegatronPPError)


def explained(
    error: Exception, cfg: MegatronPPModelConfig, rank: int, stages: list[int], running: int | None
) -> Exception:
    """Any other error is returned as it is. `running` is the stage whose forward or backward is under way, if any."""
    if not is_failed_allocation(error):
        return error
    if running is None:
        place = f"for the weights and optimizer of stage{'s' * (len(stages) > 1)} {', '.join(map(str, stages))}"
        advice = _for_weights(cfg)
    else:
        place, advice = f"in stage {running}", _for_activations(cfg)
    ours = OutOfMemoryError(
        f"rank {rank} ran out of memory {place}",
        advice=f"{', or '.join(advice)}. `megatron-pp plan RECIPE --gpus N --gpu NAME --search` lists layouts that fit",
    )
    ours.__cause__ = error
    return ours


def _for_weights(cfg: MegatronPPModelConfig) -> list[str]:
    advice = [f"raise model_cfg.parallel.pp{', ep' * bool(cfg.moe)} or tp", "add data ranks, which share the optimizer"]
    advice += ["set model_cfg.parallel.zero=3, so that they share the weights too"] * (cfg.parallel.zero < 3)
    advice += ["set model_cfg.offload=optimizer"] * (not cfg.offloads("optimizer"))
    return advice + ["set model_cfg.params_dtype=bfloat16"] * (cfg.params_dtype == "float32")


def _for_activations(cfg: MegatronPPModelConfig) -> list[str]:
    return [
        *["set model_cfg.fused_loss=true"] * (not cfg.fused_loss),
        *["set model_cfg.parallel.schedule=1f1b"] * (cfg.parallel.schedule != "1f1b" and cfg.parallel.pp > 1),
        *{"none": ["set model_cfg.recompute=selective or full"], "selective": ["set model_cfg.recompute=full"]}.get(
            cfg.recompute, []
        ),
        "lower trainer_cfg.micro_batch_size",
        *["set model_cfg.offload=activations"] * (not cfg.offloads("activations")),
        "raise model_cfg.parallel.tp or cp",
    ]
