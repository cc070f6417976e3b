"""Pretrains the architecture of DeepSeek-V3 from scratch, on 1024 or more GPUs of 80 GB.

megatron-pp plan recipes/deepseek_v3.py --gpus 1024 --gpu h100

The published model was also trained with multi-token prediction: model_cfg.mtp={num_layers: 1, loss_coeff: 0.3}.
"""

import qwen3_30b_a3b

from megatron_pp import Experiment, LatentAttentionConfig, MegatronPPModelConfig, MoEConfig, ParallelConfig, lm_trainer


def experiment() -> Experiment:
    exp = qwen3_30b_a3b.experiment()
    exp.model_cfg = MegatronPPModelConfig(
        family="deepseek_v3",
        num_layers=61,
        hidden_size=7168,
        ffn_hidden_size=18432,
        num_attention_heads=128,
        head_dim=192,
        vocab_size=129_280,
        norm_eps=1e-6,
        init_std=0.006,
        latent_attention=LatentAttentionConfig(query_rank=1536, key_value_rank=512),
        moe=MoEConfig(
            num_experts=256,
            top_k=8,
            ffn_hidden_size=2048,
            num_shared_experts=1,
            num_dense_layers=3,
            num_groups=8,
            top_groups=4,
            routing_scale=2.5,
            aux_loss_coeff=1e-4,
            bias_update_rate=1e-3,
        ),
        parallel=ParallelConfig(pp=4, tp=4, ep=64),
    )
    exp.data_cfg.tokenizer = "deepseek-ai/DeepSeek-V3"
    exp.optim_cfg.lr = 2.2e-4
    exp.trainer_cfg.global_batch_size = 8192
    return exp


if __name__ == "__main__":
    lm_trainer.main(experiment())
