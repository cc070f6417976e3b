"""Trains a tiny Qwen3.5 with experts. It has three Gated DeltaNet layers, and then one layer of gated attention.

The data and the schedule are those of tiny.py.

torchrun --nproc-per-node 4 recipes/tiny_qwen3_5.py model_cfg.parallel.tp=2 model_cfg.parallel.cp=2
"""

import tiny

from megatron_pp import Experiment, LinearAttentionConfig, MegatronPPModelConfig, MoEConfig, lm_trainer


def experiment() -> Experiment:
    exp = tiny.experiment()
    exp.model_cfg = MegatronPPModelConfig(
        family="qwen3_5_moe",
        num_layers=4,
        hidden_size=128,
        num_attention_heads=4,
        num_query_groups=1,
        linear_attention=LinearAttentionConfig(num_key_heads=2, num_value_heads=4, key_head_dim=32, value_head_dim=32),
        moe=MoEConfig(num_experts=8, top_k=2, ffn_hidden_size=96),
    )
    exp.trainer_cfg.micro_batch_size = 4
    return exp


if __name__ == "__main__":
    lm_trainer.main(experiment())
