"""Runs RMSNorm and AdamW through the fused kernels of NVIDIA's Apex. It is written against Apex commit 6424da3."""

import importlib
import importlib.util
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from megatron_pp.errors import ConfigError

_BUILD = (
    "build it in a clone of NVIDIA/apex with `APEX_CPP_EXT=1 APEX_CUDA_EXT=1 pip install --no-build-isolation .` "
    "(not from PyPI)"
)
_DECOUPLED_DECAY = _CORRECT_BIAS = 1


def require_norm(device: torch.device) -> None:
    """Raises ConfigError unless Apex's fused RMSNorm can run on this device."""
    _require("fused_layer_norm_cuda", device)


def require_adam(device: torch.device) -> None:
    """Raises ConfigError unless Apex's fused Adam can run on this device."""
    _require("amp_C", device)


def _require(extension: str, device: torch.device) -> None:
    needs = "it needs NVIDIA's Apex and a GPU"
    spec = importlib.util.find_spec("apex")
    if spec is None:
        raise ConfigError(f"{needs}, and Apex is not installed", advice=_BUILD)
    # PyPI's `apex` is an unrelated package. It is told apart by its files, so that none of its code runs.
    if not any(Path(folder, "multi_tensor_apply").is_dir() for folder in spec.submodule_search_locations or ()):
        where = spec.origin or next(iter(spec.submodule_search_locations or ()), "an unknown place")
        raise ConfigError(f"{needs}, and the `apex` at {where} is not NVIDIA's", advice=f"remove it and {_BUILD}")
    if device.type != "cuda":
        raise ConfigError(f"{needs}, and this run is on the CPU")
    try:
        importlib.import_module(extension)
        importlib.import_module("apex.normalization.fused_layer_norm")  # here, not first inside a compiled block
    except ImportError as error:
        raise ConfigError(f"{needs}, and its CUDA extensions do not load ({error})", advice=_BUILD) from error


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Applies RMSNorm with statistics in fp32, and returns the result in the weight's dtype."""
    from apex.normalization.fused_layer_norm import fused_rms_norm_affine

    # Apex's function for mixed dtypes is not a custom op, so it would cause a graph break.
    dtype = torch.promote_types(x.dtype, weight.dtype)
    return fused_rms_norm_affine(x.to(dtype), weight.to(dtype), list(weight.shape), eps).to(weight.dtype)


def adamw_step(
    masters: Sequence[Tensor],
    grads: Sequence[Tensor],
    exp_avgs: Sequence[Tensor],
    exp_avg_sqs: Sequence[Tensor],
    *,
    update: int,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    divisor: float | None,
) -> None:
    """Takes one AdamW step on contiguous fp32 tensors.

    `update` counts steps from 1. `grads` are divided by `divisor` in place.
    """
    import amp_C
    from apex.multi_tensor_apply import multi_tensor_applier

    # Apex refuses empty lists, and skips its last launch if the last tensor is empty.
    lists = [[tensor for tensor in each if tensor.numel()] for each in (grads, masters, exp_avgs, exp_avg_sqs)]
    if not lists[0]:
        return
    overflow = lists[0][0].new_zeros(1, dtype=torch.int32)
    if divisor is not None:
        multi_tensor_applier(amp_C.multi_tensor_scale, overflow, [lists[0], lists[0]], 1 / divisor)
    multi_tensor_applier(
        amp_C.multi_tensor_adam, overflow, lists, lr, *betas, eps, update, _DECOUPLED_DECAY, _CORRECT_BIAS, weight_decay
    )
