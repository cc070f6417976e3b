"""Pretrains the architecture of Llama 3 405B from scratch, on 2,048 to 16,384 GPUs of 80 GB.

megatron-pp plan recipes/llama3_405b.py --gpus 16384 --gpu h100
"""

from dataclasses import replace

import llama3_8b

from megatron_pp import Experiment, ParallelConfig, lm_trainer


def experiment() -> Experiment:
    exp = llama3_8b.experiment()
    exp.model_cfg = replace(
        exp.model_cfg,
        num_layers=126,
        hidden_size=16384,
        ffn_hidden_size=53248,
        num_attention_heads=128,
        # The pipeline stages are nearly even, so a searched schedule would gain only 0.3%. Its sends would also wait
        # longer for their receives while the GPU computes.
        parallel=ParallelConfig(pp=16, tp=8, cp=4, schedule="zbv"),
    )
    exp.optim_cfg.lr = 8e-5
    exp.optim_cfg.warmup_iters = 8000
    exp.trainer_cfg.global_batch_size = 2048
    return exp


if __name__ == "__main__":
    lm_trainer.main(experiment())
