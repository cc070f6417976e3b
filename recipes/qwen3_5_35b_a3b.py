"""Pretrains the architecture of Qwen3.5-35B-A3B's text model from scratch, on 32 or more GPUs of 80 GB.

megatron-pp plan recipes/qwen3_5_35b_a3b.py --gpus 32 --gpu h100
"""

import qwen3_30b_a3b

from megatron_pp import Experiment, LinearAttentionConfig, MegatronPPModelConfig, MoEConfig, ParallelConfig, lm_trainer


def experiment() -> Experiment:
    exp = qwen3_30b_a3b.experiment()
    exp.model_cfg = MegatronPPModelConfig(
        family="qwen3_5_moe",
        num_layers=40,
        hidden_size=2048,
        num_attention_heads=16,
        num_query_groups=2,
        head_dim=256,
        vocab_size=248_320,
        norm_eps=1e-6,
        rope_theta=1e7,
        linear_attention=LinearAttentionConfig(num_key_heads=16, num_value_heads=32),
        moe=MoEConfig(num_experts=256, top_k=8, ffn_hidden_size=512, aux_loss_coeff=0.001),
        parallel=ParallelConfig(pp=4, ep=8),
    )
    exp.data_cfg.tokenizer = "Qwen/Qwen3.5-35B-A3B"
    return exp


if __name__ == "__main__":
    lm_trainer.main(experiment())
