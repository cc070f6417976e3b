"""Decides which parameters get weight decay."""

from collections.abc import Collection

from megatron_pp.config.optim import OptimConfig
from megatron_pp.errors import ConfigError
from megatron_pp.model.decoder import TIED_WEIGHT
from megatron_pp.parallel.zero.buckets import Slot


def weight_decay_of(cfg: OptimConfig, slot: Slot) -> float:
    """Returns a parameter's weight decay. A tied head, and the last stage's embedding, count as the embedding."""
    is_exempt = slot.name == TIED_WEIGHT and not cfg.decay_embedding
    return cfg.weight_decay if slot.declaration.decays and not is_exempt else 0.0


def check_decay_embedding(cfg: OptimConfig, trained: Collection[str]) -> None:
    """Raises ConfigError if `decay_embedding=false` would have no effect. `trained` names all trained parameters."""
    if cfg.decay_embedding:
        return
    if not cfg.weight_decay:
        raise ConfigError(
            "optim_cfg.decay_embedding=false has no effect with weight_decay=0", advice="leave it at true"
        )
    if TIED_WEIGHT not in trained:
        raise ConfigError(
            "optim_cfg.decay_embedding=false has no effect, since model_cfg.lora freezes the embedding",
            advice="leave it at true, or train the embedding with model_cfg.lora.modules_to_save",
        )
