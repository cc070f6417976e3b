"""Experts as one operation, as a GPU runs them, train the same model as separate passes in one process."""

import pytest

from tests.helpers import BF16, PP2, assert_same_curve, curve, run, tiny_experiment
from tests.long import long_except

FUSED = "kernels.fused_experts=plain"
SHORT = "train_iters=3", "eval_interval=3"
MOE = "num_layers=2", "model_cfg.moe={num_experts: 4, ffn_hidden_size: 20, aux_loss_coeff: 0.3}"
GPT_OSS = *MOE, "family=gpt_oss", "moe.swiglu_limit=0.3"
MODELS = {
    "whole": MOE,
    "lora": (*MOE, "lora.rank=3"),
    "lora-on-up": (*MOE, "lora.rank=3", "lora.target_modules=[up_proj]"),
    "bypass": (*MOE, "lora.rank=3", "lora.moe_lora_mode=perft_e"),
    "gpt-oss": GPT_OSS,
    "gpt-oss-lora": (*GPT_OSS, "lora.rank=3"),
}
LAYOUTS = {
    "alone": (1, ()),
    "ep-recompute": (2, ("parallel.ep=2", "recompute=selective")),
    "tp-compiled": (2, ("parallel.tp=2", "parallel.ep=2", "compile={backend: aot_eager, fullgraph: true}")),
    "zero-bubble": (2, (PP2, "schedule=zero_bubble", "replay_interval=2")),
    "zero3-offload": (2, ("parallel.zero=3", "offload=optimizer,activations")),
    "full-recompute": (1, ("recompute=full",)),
}


@pytest.mark.parametrize(
    ("model", "layout"),
    long_except(
        [(model, layout) for model in MODELS for layout in LAYOUTS],
        ("whole", "zero3-offload"),
        ("lora", "zero-bubble"),
        ("gpt-oss", "ep-recompute"),
    ),
)
def test_fused_experts_train_as_separate_passes_do(tmp_path, dataset, ranks, model, layout):
    world_size, settings = LAYOUTS[layout]
    fused = tiny_experiment(dataset, tmp_path / "fused", *SHORT, *MODELS[model], *settings, FUSED)
    expected = run(tiny_experiment(dataset, tmp_path / "separate", *SHORT, *MODELS[model]))
    assert_same_curve(run(fused, ranks, world_size), expected)


def test_a_fused_bf16_lora_run_resumes_bit_for_bit(tmp_path, dataset):
    def job(name, *more):
        return run(tiny_experiment(dataset, tmp_path / name, *SHORT, *MODELS["lora"], BF16, FUSED, *more))

    job("resumed", "exit_at_iter=2")
    assert curve(job("resumed")) == curve(job("unbroken"))
