"""Trains a tiny DeepSeek-V3, with multi-head latent attention and group-limited expert routing.

The data and the schedule are those of tiny.py. Add model_cfg.mtp=true for multi-token prediction.

torchrun --nproc-per-node 4 recipes/tiny_deepseek_v3.py model_cfg.parallel.tp=2 model_cfg.parallel.cp=2
"""

import tiny

from megatron_pp import Experiment, LatentAttentionConfig, MegatronPPModelConfig, MoEConfig, lm_trainer


def experiment() -> Experiment:
    exp = tiny.experiment()
    exp.model_cfg = MegatronPPModelConfig(
        family="deepseek_v3",
        num_layers=4,
        hidden_size=128,
        num_attention_heads=4,
        head_dim=48,
        latent_attention=LatentAttentionConfig(query_rank=64, key_value_rank=32, rotary_head_dim=16, value_head_dim=32),
        moe=MoEConfig(
            num_experts=16,
            top_k=4,
            ffn_hidden_size=64,
            num_shared_experts=1,
            num_dense_layers=1,
            num_groups=4,
            top_groups=2,
            routing_scale=2.5,
            aux_loss_coeff=1e-3,
        ),
    )
    exp.trainer_cfg.micro_batch_size = 4
    return exp


if __name__ == "__main__":
    lm_trainer.main(experiment())
