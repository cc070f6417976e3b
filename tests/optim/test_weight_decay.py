"""`optim_cfg.decay_embedding=false` exempts the embedding from weight decay."""

from dataclasses import dataclass, replace

import pytest
import torch

from megatron_pp import LoRAConfig, MTPConfig, OptimConfig, OptimizerPlugIn, PackedModel, ParallelConfig
from tests.helpers import error_of, random_batch, tiny_model, weights_of

LR, DECAY = 0.1, 0.5


@dataclass
class DecayedDescent(OptimizerPlugIn, tag="decayed_descent"):
    def build(self, cfg):
        return lambda weight, grad, state, lr, weight_decay, step: weight.sub_(lr * (grad + weight_decay * weight))


OPTIMIZERS = [{}, {"name": "muon"}, {"optimizer": DecayedDescent()}]


def assert_only_the_embedding_is_exempt(cfg):
    """With no gradient, an update is the decay alone."""
    for optimizer in OPTIMIZERS:
        for decay_embedding in (True, False):
            model = PackedModel(
                cfg, OptimConfig(lr=LR, weight_decay=DECAY, decay_embedding=decay_embedding, **optimizer)
            )
            before = weights_of(model)
            model.forward_backward([random_batch(0)])
            for bucket in model._data_parallel.buckets:
                bucket.grads.zero_()
            assert model.optimizer_step().success
            for name, weight in model.named_parameters():
                decays = weight.requires_grad and weight.ndim > 1 and (decay_embedding or name != "embedding.weight")
                torch.testing.assert_close(weight.detach(), before[name] * (1 - LR * DECAY * decays), msg=name)


@pytest.mark.parametrize(
    "model", [{}, {"tie_embeddings": True}, {"lora": LoRAConfig(rank=2, modules_to_save=["embed_tokens"])}], ids=str
)
def test_the_embedding_is_exempt_and_an_untied_head_is_not(model):
    assert_only_the_embedding_is_exempt(tiny_model(num_layers=1, **model))


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ({"tie_embeddings": True, "offload": ["optimizer"]}, {"pp": 2, "zero": 3}),
        ({"mtp": MTPConfig()}, {"pp": 2, "tp": 2}),
    ],
    ids=["tied-zero3-offload", "mtp-tp"],
)
def test_the_embeddings_copy_on_the_last_stage_is_exempt_too(ranks, model, layout):
    cfg = tiny_model(num_layers=2, parallel=ParallelConfig(**layout), **model)
    ranks.run(4, assert_only_the_embedding_is_exempt, cfg)


def test_the_key_is_refused_where_nothing_would_decay_the_embedding():
    exempt = OptimConfig(decay_embedding=False)
    assert "no effect with weight_decay=0" in error_of(PackedModel, tiny_model(), replace(exempt, weight_decay=0))
    assert "lora freezes the embedding" in error_of(PackedModel, tiny_model(lora=LoRAConfig(rank=2)), exempt)
