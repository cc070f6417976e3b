"""Pretrains the architecture of Qwen3-30B-A3B from scratch, on a multiple of 32 GPUs.

python recipes/qwen3_30b_a3b.py --dry-run 'data_cfg.paths=[YOUR_PREFIX]'
"""

from megatron_pp import (
    CheckpointConfig,
    DataConfig,
    Experiment,
    MegatronPPModelConfig,
    MoEConfig,
    OptimConfig,
    ParallelConfig,
    TrainerConfig,
    lm_trainer,
)

NAME = "Qwen/Qwen3-30B-A3B"


def experiment() -> Experiment:
    return Experiment(
        model_cfg=MegatronPPModelConfig(
            num_layers=48,
            hidden_size=2048,
            ffn_hidden_size=6144,
            num_attention_heads=32,
            num_query_groups=4,
            head_dim=128,
            vocab_size=151_936,
            qk_norm=True,
            norm_eps=1e-6,
            rope_theta=1e6,
            moe=MoEConfig(num_experts=128, top_k=8, ffn_hidden_size=768, aux_loss_coeff=0.001),
            parallel=ParallelConfig(pp=4, ep=8),
        ),
        data_cfg=DataConfig(paths=["data/pretraining_text_document"], tokenizer=NAME, seq_len=4096),
        optim_cfg=OptimConfig(lr=3e-4, warmup_iters=2000, decay_style="wsd"),
        trainer_cfg=TrainerConfig(train_iters=100_000, global_batch_size=1024, eval_interval=1000),
        checkpoint_cfg=CheckpointConfig(interval=1000),
    )


if __name__ == "__main__":
    lm_trainer.main(experiment())
