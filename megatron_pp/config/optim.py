"""The optimizer and its learning-rate schedule."""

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
"""Each with the key that the trainer works out from it."""
_OPTIMIZER_KEYS = ("adam_beta1", "adam_beta2", "adam_eps", "muon_momentum", "muon_steps", "muon_scale", "muon_dtype")

UpdateRule = Callable[["Tensor", "Tensor", dict[str, "Tensor"], "Tensor", float, "Tensor"], None]
"""`rule(weight, grad, state, lr, weight_decay, step)`."""


@dataclass
class OptimizerPlugIn(PlugIn):
    """Supplies the rule that updates the weights. Sharding, clipping, offloading and saving stay as they are."""

    state: ClassVar[tuple[str, ...]] = ()
    """Names of the fp32 tensors that the rule keeps for each weight, in its shape. They start at zero."""
    whole_matrices: ClassVar[bool] = False
    """Give the rule each matrix inside a block whole and in two dimensions, as Muon gets them."""
    reads: ClassVar[tuple[str, ...]] = ()
    """The adam_ and muon_ keys that `build` uses. Setting another is refused, as it would have no effect."""

    def build(self, cfg: "OptimConfig") -> UpdateRule:
        """`rule(weight, grad, state, lr, weight_decay, step)`, which changes `weight` and `state`'s tensors in place.

        The tensors are a flat fp32 piece of one parameter, cut anywhere, so the rule must be element-wise. `grad` is
        clipped. `lr` and `step`, which counts from 1, are scalar tensors. `weight_decay` is 0.0 if it does not decay.
        """
        raise NotImplementedError


@dataclass
class SchedulePlugIn(PlugIn):
    """Supplies the learning rate of every update, the warm-up included."""

    reads: ClassVar[tuple[str, ...]] = ("lr",)
    """The built-in schedule's keys that `build` uses. Setting another is refused, as it would have no effect."""

    def build(self, cfg: "OptimConfig") -> Callable[[int], float]:
        """The rate as a pure function of the update's number, which counts from 1."""
        raise NotImplementedError


@dataclass(kw_only=True)
class OptimConfig(Section):
    """AdamW or Muon on fp32 master weights, with linear warm-up and then decay."""

    # Optimizer
    name: Literal["adamw", "muon"] = "adamw"
    """muon takes the matrices inside blocks, except routers, and leaves the rest to AdamW."""
    weight_decay: NonNegative = 0.1
    """Decoupled weight decay on matrices. Norm weights and biases have none."""
    decay_embedding: bool = True
    """Whether weight decay reaches the embedding, and a head that is tied to it."""
    clip_grad: NonNegative | None = 1.0
    """Largest global gradient norm. 0 or None turns clipping off."""

    # Learning-rate schedule
    lr: NonNegative = 3e-4
    """Peak learning rate."""
    min_lr: NonNegative | None = None
    """Learning rate after the decay. Unset is a tenth of lr."""
    warmup_iters: Natural = 0
    """Updates over which the rate climbs linearly to lr."""
    warmup_tokens: Tokens | None = None
    """In place of warmup_iters, for the trainer: the warm-up ends with the step that reaches this many tokens."""
    decay_style: Literal["cosine", "wsd", "constant"] = "cosine"
    """After warm-up: cosine, wsd (warmup-stable-decay: hold, then fall linearly) or constant."""
    decay_iters: Count | None = None
    """The update at which the rate reaches min_lr. Unset is the run's last, or no decay without the trainer."""
    decay_tokens: Tokens | None = None
    """In place of decay_iters, for the trainer: the rate reaches min_lr with the step that reaches this many tokens."""
    wsd_decay_iters: Count | None = None
    """wsd: length of the final fall. Unset is a fifth of decay_iters."""
    wsd_decay_tokens: Tokens | None = None
    """In place of wsd_decay_iters, for the trainer: the tokens of the final fall, rounded up to whole steps."""

    # AdamW
    adam_beta1: Fraction = 0.9
    """Decay of the first moment."""
    adam_beta2: Fraction = 0.95
    """Decay of the second moment."""
    adam_eps: Positive = 1e-8
    """Added to the root of the second moment."""

    # Muon
    muon_momentum: Fraction = 0.95
    """muon: decay of its Nesterov momentum."""
    muon_steps: Iterations = 5
    """muon: Newton-Schulz iterations."""
    muon_scale: Literal["match_rms_adamw", "original"] = "match_rms_adamw"
    """muon: match_rms_adamw lets AdamW's lr carry over; original scales by sqrt(max(1, rows / columns))."""
    muon_dtype: DTypeName | None = None
    """muon: precision of the orthogonalisation. Unset is model_cfg.params_dtype."""

    # Plug-ins
    optimizer: OptimizerPlugIn | None = None
    """A recipe's own update rule, in place of AdamW and Muon."""
    schedule: SchedulePlugIn | None = None
    """A recipe's own learning-rate schedule, in place of the warm-up and the decay."""

    def resolved(self) -> "OptimConfig":
        """A checked copy. Raises ConfigError."""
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
        """`replaced` are the keys of the built-in part that the plug-in at `slot` stands in for."""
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
