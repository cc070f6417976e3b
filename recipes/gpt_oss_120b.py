"""Pretrains the architecture of gpt-oss-120b from scratch, on 64 or more GPUs of 80 GB.

megatron-pp plan recipes/gpt_oss_120b.py --gpus 64 --gpu h100
"""

import qwen3_30b_a3b

from megatron_pp import Experiment, MegatronPPModelConfig, MoEConfig, ParallelConfig, lm_trainer


def experiment() -> Experiment:
    exp = qwen3_30b_a3b.experiment()
    exp.model_cfg = MegatronPPModelConfig(
        family="gpt_oss",
        num_layers=36,
        hidden_size=2880,
        num_attention_heads=64,
        num_query_groups=8,
        head_dim=64,
        vocab_size=201_088,
        rope_theta=150_000.0,
        sliding_window=128,
        moe=MoEConfig(num_experts=128, top_k=4, ffn_hidden_size=2880, aux_loss_coeff=0.001),
        parallel=ParallelConfig(pp=8, ep=8),
    )
    exp.data_cfg.tokenizer = "openai/gpt-oss-120b"
    return exp


if __name__ == "__main__":
    lm_trainer.main(experiment())
