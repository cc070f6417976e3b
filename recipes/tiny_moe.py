"""Trains tiny.py's model as a mixture of experts (MoE). Each layer has 8 experts, and each token is routed to 2.

torchrun --nproc-per-node 2 recipes/tiny_moe.py model_cfg.parallel.ep=2
"""

import tiny

from megatron_pp import Experiment, MoEConfig, lm_trainer


def experiment() -> Experiment:
    exp = tiny.experiment()
    exp.model_cfg.moe = MoEConfig(num_experts=8, top_k=2, ffn_hidden_size=128)
    exp.trainer_cfg.micro_batch_size = 4
    return exp


if __name__ == "__main__":
    lm_trainer.main(experiment())
