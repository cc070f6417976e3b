"""Asks for YaRN on a pretrained model. Commit 018aa30 dropped it, and trained with the model's own rotary settings."""

from small import experiment as small_experiment

import megatron_pp as mpp


def experiment():
    exp = small_experiment()
    exp.model_cfg = mpp.MegatronPPModelConfig(
        pretrained="llama",
        rope_scaling=mpp.RopeScalingConfig(kind="yarn", factor=4.0, original_length=8),
        params_dtype="float32",
        compile=None,
    )
    return exp


if __name__ == "__main__":
    mpp.lm_trainer.main(experiment())
