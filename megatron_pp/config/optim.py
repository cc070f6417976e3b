"""The optimizer and its learning-rate schedule."""

from dataclasses import dataclass
from typing import Literal

from megatron_pp.config.dtypes import DTypeName
from megatron_pp.config.schema import Count, Fraction, Natural, NonNegative, Positive, checked
from megatron_pp.errors import ConfigError


@dataclass
class OptimConfig:
    """AdamW or Muon on fp32 master weights, with linear warm-up and then decay."""

    name: Literal["adamw", "muon"] = "adamw"
    """muon takes the matrices inside blocks, except routers, and leaves the rest to AdamW."""
    lr: NonNegative = 3e-4
    """Peak learning rate."""
    min_lr: NonNegative | None = None
    """Learning rate after the decay. Unset is a tenth of lr."""
    warmup_iters: Natural = 0
    """Updates over which the rate climbs linearly to lr."""
    decay_style: Literal["cosine", "wsd", "constant"] = "cosine"
    """After warm-up: cosine, wsd (warmup-stable-decay: hold, then fall linearly) or constant."""
    decay_iters: Count | None = None
    """The update at which the rate reaches min_lr. Unset is train_iters, or no decay without the trainer."""
    wsd_decay_iters: Count | None = None
    """wsd: length of the final fall. Unset is a fifth of decay_iters."""
    weight_decay: NonNegative = 0.1
    """Decoupled weight decay on matrices. Norm weights and biases have none."""
    adam_beta1: Fraction = 0.9
    """Decay of the first moment."""
    adam_beta2: Fraction = 0.95
    """Decay of the second moment."""
    adam_eps: Positive = 1e-8
    """Added to the root of the second moment."""
    clip_grad: NonNegative | None = 1.0
    """Largest global gradient norm. 0 or None turns clipping off."""
    backend: Literal["torch", "apex"] = "torch"
    """Whose fused AdamW kernel runs. apex is model_cfg.kernels.update=apex, and needs NVIDIA's Apex and a GPU."""
    muon_momentum: Fraction = 0.95
    """muon: decay of its Nesterov momentum."""
    muon_steps: Count = 5
    """muon: Newton-Schulz iterations."""
    muon_scale: Literal["match_rms_adamw", "original"] = "match_rms_adamw"
    """muon: match_rms_adamw lets AdamW's lr carry over; original scales by sqrt(max(1, rows / columns))."""
    muon_dtype: DTypeName | None = None
    """muon: precision of the orthogonalisation. Unset is model_cfg.params_dtype."""

    def resolved(self) -> "OptimConfig":
        """A checked copy. Raises ConfigError."""
        cfg = checked(OptimConfig, self, "optim_cfg")
        for key, default in vars(OptimConfig()).items():
            if key.startswith("muon_") and cfg.name != "muon" and getattr(cfg, key) != default:
                raise ConfigError(f"optim_cfg.{key} needs optim_cfg.name=muon, not {cfg.name}")
        if cfg.min_lr is not None and cfg.min_lr > cfg.lr:
            raise ConfigError(f"optim_cfg.min_lr={cfg.min_lr} is above lr={cfg.lr}; lower it or unset it")
        if cfg.wsd_decay_iters is not None and cfg.decay_style != "wsd":
            raise ConfigError(f"optim_cfg.wsd_decay_iters needs decay_style=wsd, not {cfg.decay_style}")
        if cfg.decay_style == "constant" and (cfg.min_lr is not None or cfg.decay_iters is not None):
            raise ConfigError("optim_cfg.decay_style=constant never decays; unset min_lr and decay_iters")
        if cfg.wsd_decay_iters and cfg.decay_iters and cfg.wsd_decay_iters > cfg.decay_iters:
            raise ConfigError(
                f"optim_cfg.wsd_decay_iters={cfg.wsd_decay_iters} is longer than the whole schedule "
                f"({cfg.decay_iters} updates); shorten it"
            )
        return cfg
