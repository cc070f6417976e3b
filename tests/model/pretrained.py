"""Configs of pretrained models that are compared with transformers, whose loss has no balance term."""

from megatron_pp import MoEConfig
from tests.helpers import tiny_model


def without_balancing(folder, **changes):
    return tiny_model(pretrained=str(folder), moe=MoEConfig(aux_loss_coeff=0, bias_update_rate=0), **changes)
