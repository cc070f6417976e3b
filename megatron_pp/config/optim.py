"""Configures the optimizer and its learning-rate schedule."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

from megatron_pp.config.schema.amounts import Tokens
from megatron_pp.config.schema.dtypes import DTypeName
from megatron_pp.config.schema.keys import Count, Fraction, Natural, NonNegative, Positive, checked, one_of
from megatron_pp.config.schema.limits import Iterations
from megatron_pp.config.schema.origins import Section
from megatron_pp.config.schema.plugins import PlugIn, require_plug_ins
from megatron_pp.errors import ConfigError

if TYPE_CHECKING:
    from torch import Tensor

_SCHEDULE_KEYS = ("lr", "min_lr", "warmup_iters", "decay_style", "decay_iters", "wsd_decay_iters")
SCHEDULE_KEYS_IN_TOKENS = {f"{name}_tokens": f"{name}_iters" for name in ("warmup", "decay", "wsd_decay")}
"""This maps each key in tokens to the key in steps that the trainer works out from it."""
_OPTIMIZER_KEYS = ("adam_beta1", "adam_beta2", "adam_eps", "muon_momentum", "muon_steps", "muon_scale", "muon_dtype")

UpdateRule = Callable[["Tensor", "Tensor", dict[str, "Tensor"], "Tensor", float, "Tensor"], None]
"""An update rule is called as `rule(weight, grad, state, lr, weight_decay, step)`."""


@dataclass
class OptimizerPlugIn(PlugIn):
    """Supplies the rule that updates the weights. Sharding, clipping, offloading and saving stay as they are."""

    state: ClassVar[tuple[str, ...]] = ()
    """The names of the fp32 tensors that the rule keeps for each weight, in its shape. They start at zero."""
    whole_matrices: ClassVar[bool] = False
    """Whether the rule gets each matrix inside a block unsharded and in two dimensions, as Muon does."""
    reads: ClassVar[tuple[str, ...]] = ()
    """The adam_ and muon_ keys that `build` uses. Setting another is refused, as it would have no effect."""

    def build(self, cfg: "OptimConfig") -> UpdateRule:
        """Returns `rule(weight, grad, state, lr, weight_decay, step)`, which updates `weight` and `state` in place.

        The tensors are a flat fp32 shard of one parameter that may begin and end anywhere, so the rule must be
        element-wise. `grad` is already clipped. `lr` and `step`, which counts from 1, are scalar tensors.
        `weight_decay` is 0.0 for a parameter that does not decay.
        """
        raise NotImplementedError


@dataclass
class SchedulePlugIn(PlugIn):
    """Supplies the learning rate of every update, the warm-up included."""

    reads: ClassVar[tuple[str, ...]] = ("lr",)
    """The built-in schedule's keys that `build` uses. Setting another is refused, as it would have no effect."""

    def build(self, cfg: "OptimConfig") -> Callable[[int], float]:
        """Returns the learning rate as a pure function of the update's number, which counts from 1."""
        raise NotImplementedError


@dataclass(kw_only=True)
class OptimConfig(Section):
    """The optimizer is AdamW or Muon on fp32 master weights. Its learning rate warms up linearly and then decays."""

    # Optimizer
    name: Literal["adamw", "muon"] = "adamw"
    """The optimizer: adamw or muon. Muon updates the matrices inside blocks, except routers, and leaves the rest to
    AdamW."""
    weight_decay: NonNegative = 0.1
    """The decoupled weight decay of matrices. Norm weights and biases have none."""
    decay_embedding: bool = True
    """Whether weight decay applies to the embedding, and to a head that is tied to it."""
    clip_grad: NonNegative | None = 1.0
    """The largest global gradient norm, for gradient clipping. 0 or None turns clipping off."""

    # Learning-rate schedule
    lr: NonNegative = 3e-4
    """The peak learning rate."""
    min_lr: NonNegative | None = None
    """The learning rate at the end of the decay. Unset is a tenth of lr."""
    warmup_iters: Natural = 0
    """The number of warm-up steps, over which the learning rate climbs linearly to lr."""
    warmup_tokens: Tokens | None = None
    """The warm-up in tokens, in place of warmup_iters: it ends with the step that reaches this many. It needs the
    trainer."""
    decay_style: Literal["cosine", "wsd", "constant"] = "cosine"
    """The learning-rate schedule after the warm-up: cosine, wsd (warmup-stable-decay, which holds and then falls
    linearly) or constant."""
    decay_iters: Count | None = None
    """The step at which the learning rate reaches min_lr. Unset is the run's last step, or no decay without the
    trainer."""
    decay_tokens: Tokens | None = None
    """The end of the decay in tokens, in place of decay_iters: the step that reaches this many has min_lr. It needs the
    trainer."""
    wsd_decay_iters: Count | None = None
    """The number of steps in the final decay of the wsd schedule. Unset is a fifth of decay_iters."""
    wsd_decay_tokens: Tokens | None = None
    """The final decay in tokens, in place of wsd_decay_iters, rounded up to whole steps. It needs the trainer."""

    # AdamW
    adam_beta1: Fraction = 0.9
    """The decay rate of AdamW's first moment."""
    adam_beta2: Fraction = 0.95
    """The decay rate of AdamW's second moment."""
    adam_eps: Positive = 1e-8
    """AdamW's epsilon, which is added to the square root of the second moment."""

    # Muon
    muon_momentum: Fraction = 0.95
    """The decay rate of Muon's Nesterov momentum."""
    muon_steps: Iterations = 5
    """The number of Newton-Schulz iterations in Muon's orthogonalisation."""
    muon_scale: Literal["match_rms_adamw", "original"] = "match_rms_adamw"
    """How Muon scales its update: match_rms_adamw lets AdamW's lr carry over, and original scales by sqrt(max(1, rows /
    columns))."""
    muon_dtype: DTypeName | None = None
    """The precision of Muon's orthogonalisation. Unset is model_cfg.params_dtype."""

    # Plug-ins
    optimizer: OptimizerPlugIn | None = None
    """A plug-in that supplies a custom optimizer, in place of AdamW and Muon."""
    schedule: SchedulePlugIn | None = None
    """A plug-in that supplies a custom learning-rate schedule, in place of the warm-up and the decay."""

    def resolved(self) -> "OptimConfig":
        """Returns a validated copy, or raises ConfigError."""
        cfg = checked(OptimConfig, self, "optim_cfg")
        require_plug_ins(cfg, "optim_cfg")
        for key, in_steps in SCHEDULE_KEYS_IN_TOKENS.items():
            if getattr(cfg, key):
                raise ConfigError(
                    f"optim_cfg.{key} needs lm_trainer, which knows each step's tokens", advice=f"use {in_steps}"
                )
        if cfg.schedule:
            cfg._refuse_unread("schedule", _SCHEDULE_KEYS)
        if cfg.optimizer:
            cfg._validate_optimizer(cfg.optimizer)
        for key, default in vars(OptimConfig()).items():
            if key.startswith("muon_") and cfg.name != "muon" and not cfg.optimizer and getattr(cfg, key) != default:
                raise ConfigError(f"optim_cfg.{key} needs optim_cfg.name=muon, not {cfg.name}")
        if cfg.min_lr is not None and cfg.min_lr > cfg.lr:
            raise ConfigError(f"optim_cfg.min_lr={cfg.min_lr} is above lr={cfg.lr}", advice="lower it or unset it")
        if cfg.wsd_decay_iters is not None and cfg.decay_style != "wsd" and not cfg.schedule:
            raise ConfigError(f"optim_cfg.wsd_decay_iters needs decay_style=wsd, not {cfg.decay_style}")
        if cfg.decay_style == "constant" and (cfg.min_lr is not None or cfg.decay_iters is not None):
            raise ConfigError("optim_cfg.decay_style=constant never decays", advice="unset min_lr and decay_iters")
        if cfg.wsd_decay_iters and cfg.decay_iters and cfg.wsd_decay_iters > cfg.decay_iters:
            raise ConfigError(
                f"optim_cfg.wsd_decay_iters={cfg.wsd_decay_iters} is longer than the whole schedule ({cfg.decay_iters} "
                "updates)",
                advice="shorten it",
            )
        return cfg

    def _validate_optimizer(self, plug_in: OptimizerPlugIn) -> None:
        if self.name != OptimConfig.name:
            raise ConfigError(
                f"optim_cfg.name={self.name} has no effect with optim_cfg.optimizer={plug_in.tag}",
                advice=f"leave it at {OptimConfig.name}, or unset the plug-in",
            )
        self._refuse_unread("optimizer", _OPTIMIZER_KEYS)
        names = plug_in.state
        are_words = isinstance(names, tuple | list) and all(isinstance(n, str) and n.isidentifier() for n in names)
        if not are_words or len(set(names)) < len(names):
            raise ConfigError(
                f"optim_cfg.optimizer: {type(plug_in).__name__}.state is {names!r}",
                advice="make it a tuple of different names, such as ('momentum',)",
            )

    def _refuse_unread(self, slot: str, replaced: tuple[str, ...]) -> None:
        """Raises ConfigError if one of the built-in keys `replaced` is set, but the plug-in at `slot` ignores it."""
        plug_in, defaults = getattr(self, slot), OptimConfig()
        name = type(plug_in).__name__
        if not isinstance(plug_in.reads, tuple | list) or any(key not in replaced for key in plug_in.reads):
            raise ConfigError(
                f"optim_cfg.{slot}: {name}.reads is {plug_in.reads!r}", advice=f"make it a tuple of {one_of(replaced)}"
            )
        for key in replaced:
            if key not in plug_in.reads and getattr(self, key) != getattr(defaults, key):
                raise ConfigError(
                    f"optim_cfg.{key}={getattr(self, key)} has no effect with optim_cfg.{slot}={plug_in.tag}",
                    advice=f"leave it at {getattr(defaults, key)}, or add {key!r} to {name}.reads if its build() uses "
                    "it",
                )
