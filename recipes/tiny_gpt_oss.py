"""Trains a tiny gpt-oss, with attention sinks, a sliding window in every other layer, and experts with biases.

The data and the schedule are those of tiny.py.

torchrun --nproc-per-node 4 recipes/tiny_gpt_oss.py model_cfg.parallel.tp=2 model_cfg.parallel.cp=2
"""

import tiny

from megatron_pp import Experiment, MegatronPPModelConfig, MoEConfig, lm_trainer


def experiment() -> Experiment:
    exp = tiny.experiment()
    exp.model_cfg = MegatronPPModelConfig(
        family="gpt_oss",
        num_layers=4,
        hidden_size=128,
        num_attention_heads=4,
        num_query_groups=2,
        sliding_window=32,
        moe=MoEConfig(num_experts=8, top_k=2, ffn_hidden_size=128),
    )
    exp.trainer_cfg.micro_batch_size = 4
    return exp


if __name__ == "__main__":
    lm_trainer.main(experiment())
