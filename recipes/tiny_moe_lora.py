"""Fine-tunes tiny_moe.py's model with LoRA.

By default the base model is random. Name a trained one with checkpoint_cfg.init_from:

python recipes/tiny_moe_lora.py checkpoint_cfg.init_from=RUN_DIR model_cfg.lora.moe_lora_mode=perft_e
"""

import tiny_moe

from megatron_pp import Experiment, LoRAConfig, lm_trainer


def experiment() -> Experiment:
    exp = tiny_moe.experiment()
    exp.model_cfg.lora = LoRAConfig(rank=8, alpha=16)
    exp.optim_cfg.weight_decay = 0.0
    exp.trainer_cfg.train_iters = 100
    return exp


if __name__ == "__main__":
    lm_trainer.main(experiment())
