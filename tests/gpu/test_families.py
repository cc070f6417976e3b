"""The newer families on one GPU, against the CPU."""

import pytest

from tests.families.models import MODELS
from tests.gpu.compare import COMPILED, assert_similar_curve, cpu_curve
from tests.helpers import BF16, assert_same_curve

pytestmark = pytest.mark.gpu

# Widths that the GPU's own kernels take.
WIDER = {
    "qwen3_5_moe": ("linear_attention={key_head_dim: 32, value_head_dim: 32}",),
    "deepseek_v3": ("head_dim=24", "latent_attention={rotary_head_dim: 8, value_head_dim: 16}"),
}


@pytest.mark.parametrize("name", MODELS)
def test_fp32_training_with_mtp_equals_the_cpus(on_gpus, ranks, dataset, tmp_path, name):
    model = *MODELS[name], "mtp=true", "train_iters=4"
    assert_same_curve(on_gpus(1, *model), cpu_curve(ranks, dataset, tmp_path, *model))


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gpt_oss", "deepseek_v3", "gemma3", "olmo2"])
def test_compiled_bf16_training_follows_the_cpus_and_adds_no_graph(on_gpus, ranks, dataset, tmp_path, name):
    model = *MODELS[name], *WIDER.get(name, ()), "num_layers=2", "eval_interval=0"
    found = on_gpus(1, *model, BF16, COMPILED)
    assert_similar_curve(found, cpu_curve(ranks, dataset, tmp_path, *model))
    assert len({line["compiled_graphs"] for line in found}) == 1 and found[0]["compiled_graphs"] > 0
