"""Pretrains an 8B model with a 248k vocabulary on sequences of 128k tokens, on a multiple of 32 GPUs of 80 GB.

megatron-pp plan recipes/long_context.py --gpus 64 --gpu h100
"""

from dataclasses import replace

import llama3_8b

from megatron_pp import Experiment, ParallelConfig, lm_trainer


def experiment() -> Experiment:
    exp = llama3_8b.experiment()
    exp.model_cfg = replace(
        exp.model_cfg,
        vocab_size=248_320,
        rope_theta=8e6,
        fp32_output=False,  # if the model returns logits, as it does to a loss_fn, they stay in bf16
        recompute="selective",
        parallel=ParallelConfig(tp=2, cp=4),
    )
    exp.data_cfg.seq_len = 131_072
    exp.trainer_cfg.global_batch_size = 32
    return exp


if __name__ == "__main__":
    lm_trainer.main(experiment())
