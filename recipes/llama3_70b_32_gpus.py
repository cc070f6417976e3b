"""Trains the architecture of Llama 3 70B on 32 GPUs of 80 GB, with FSDP (ZeRO-3) and no model parallelism.

megatron-pp plan recipes/llama3_70b_32_gpus.py --gpus 32 --gpu h100
"""

import llama3_70b

from megatron_pp import Experiment, ParallelConfig, lm_trainer


def experiment() -> Experiment:
    exp = llama3_70b.experiment()
    exp.model_cfg.parallel = ParallelConfig(zero=3)
    exp.model_cfg.recompute = "full"
    exp.trainer_cfg.global_batch_size = 256
    return exp


if __name__ == "__main__":
    lm_trainer.main(experiment())
