"""Fine-tunes the published Llama 3 70B with LoRA on 8 GPUs of 80 GB. FSDP shards the frozen weights.

megatron-pp plan recipes/llama3_70b_lora.py --gpus 8 --gpu h100
"""

import llama3_70b_32_gpus

from megatron_pp import CheckpointConfig, Experiment, LoRAConfig, OptimConfig, TrainerConfig, lm_trainer


def experiment() -> Experiment:
    exp = llama3_70b_32_gpus.experiment()
    exp.model_cfg.pretrained = "meta-llama/Meta-Llama-3-70B"
    exp.model_cfg.lora = LoRAConfig(rank=16, alpha=32)
    exp.data_cfg.paths = ["data/finetuning.jsonl"]
    exp.optim_cfg = OptimConfig(lr=1e-4, warmup_iters=20, weight_decay=0.0)
    exp.trainer_cfg = TrainerConfig(train_iters=1000, global_batch_size=16)
    exp.checkpoint_cfg = CheckpointConfig(interval=100)
    return exp


if __name__ == "__main__":
    lm_trainer.main(experiment())
