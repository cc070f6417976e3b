"""Fine-tunes the published Qwen3-30B-A3B with LoRA, on a multiple of 8 GPUs.

python recipes/qwen3_30b_a3b_lora.py --dry-run 'data_cfg.paths=[YOUR_FILE.jsonl]'
"""

import qwen3_30b_a3b

from megatron_pp import CheckpointConfig, Experiment, LoRAConfig, OptimConfig, ParallelConfig, TrainerConfig, lm_trainer


def experiment() -> Experiment:
    exp = qwen3_30b_a3b.experiment()
    exp.model_cfg.pretrained = qwen3_30b_a3b.NAME
    exp.model_cfg.lora = LoRAConfig(rank=16, alpha=32)
    exp.model_cfg.moe.aux_loss_coeff = 0.0  # the routers are frozen
    exp.model_cfg.parallel = ParallelConfig(ep=8)
    exp.data_cfg.paths = ["data/finetuning.jsonl"]
    exp.data_cfg.seq_len = 2048
    exp.optim_cfg = OptimConfig(lr=1e-4, warmup_iters=20, weight_decay=0.0)
    exp.trainer_cfg = TrainerConfig(train_iters=1000, global_batch_size=64)
    exp.checkpoint_cfg = CheckpointConfig(interval=100)
    return exp


if __name__ == "__main__":
    lm_trainer.main(experiment())
