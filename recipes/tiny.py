"""Trains a small dense model on Python's own source code, in a few minutes on two CPU cores.

python recipes/tiny.py
torchrun --nproc-per-node 2 recipes/tiny.py model_cfg.parallel.pp=2
"""

from megatron_pp import (
    CheckpointConfig,
    DataConfig,
    Experiment,
    MegatronPPModelConfig,
    OptimConfig,
    TrainerConfig,
    lm_trainer,
)


def experiment() -> Experiment:
    return Experiment(
        model_cfg=MegatronPPModelConfig(
            num_layers=4,
            hidden_size=128,
            num_attention_heads=4,
            num_query_groups=2,
            qk_norm=True,
        ),
        data_cfg=DataConfig(paths=["builtin:python"], seq_len=128),
        optim_cfg=OptimConfig(lr=3e-3, warmup_iters=20, decay_style="wsd"),
        trainer_cfg=TrainerConfig(train_iters=150, global_batch_size=16, micro_batch_size=2, eval_interval=50),
        checkpoint_cfg=CheckpointConfig(interval=50),
    )


if __name__ == "__main__":
    lm_trainer.main(experiment())
