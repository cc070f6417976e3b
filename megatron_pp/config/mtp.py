"""Configures multi-token prediction (MTP)."""

from dataclasses import dataclass

from megatron_pp.config.schema.keys import Positive
from megatron_pp.config.schema.limits import Layers
from megatron_pp.config.schema.origins import Section


@dataclass(kw_only=True)
class MTPConfig(Section):
    """Adds layers after the last, each of which predicts one token further ahead. They run only in training."""

    num_layers: Layers = 1
    """The number of MTP layers, which is the number of tokens that are predicted beyond the next one."""
    loss_coeff: Positive = 0.1
    """The weight of the mean of the MTP layers' losses."""
