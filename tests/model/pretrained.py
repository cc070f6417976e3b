"""Configs of pretrained models that are compared with transformers, whose loss has no balance term."""

from megatron_pp import MoEConfig
from megatron_pp.experiment.model import resolve_model
from tests.helpers import tiny_model


def without_balancing(folder, **changes):
    has_experts = resolve_model(tiny_model(pretrained=str(folder))).moe is not None
    moe = MoEConfig(aux_loss_coeff=0, bias_update_rate=0) if has_experts else None
    return tiny_model(pretrained=str(folder), moe=moe, **changes)
