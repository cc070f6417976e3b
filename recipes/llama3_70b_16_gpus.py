"""Trains the architecture of Llama 3 70B on 16 GPUs of 80 GB, with its optimizer state offloaded to host memory.

megatron-pp plan recipes/llama3_70b_16_gpus.py --gpus 16 --gpu h100
"""

import llama3_70b_32_gpus

from megatron_pp import Experiment, lm_trainer


def experiment() -> Experiment:
    exp = llama3_70b_32_gpus.experiment()
    exp.model_cfg.offload = ["optimizer"]
    return exp


if __name__ == "__main__":
    lm_trainer.main(experiment())
