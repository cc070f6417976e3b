"""Multi-token prediction."""

from dataclasses import dataclass

from megatron_pp.config.schema.keys import Positive
from megatron_pp.config.schema.limits import Layers
from megatron_pp.config.schema.origins import Section


@dataclass(kw_only=True)
class MTPConfig(Section):
    """Extra layers after the last, each of which predicts one token further ahead. They run only in training."""

    num_layers: Layers = 1
    """Tokens that are predicted beyond the next one."""
    loss_coeff: Positive = 0.1
    """Weight of the mean of these layers' losses."""
