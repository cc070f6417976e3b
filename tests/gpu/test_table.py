"""Every kernel of the table that this card can run, on more shapes than a race tries."""

import time

import pytest
import torch

from megatron_pp import CompileConfig, MegatronPPModelConfig, MoEConfig, OptimConfig, PackedModel, load_recipe
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.kernels.device import use_expandable_segments
from megatron_pp.kernels.problem import DeltaSizes, Problem
from megatron_pp.kernels.table import TABLE
from megatron_pp.kernels.table.measure import try_kernel, why_not
from megatron_pp.model.compiler import Compiler
from megatron_pp.parallel.stage_split import Workload
from megatron_pp.tuning.choice import choose_kernels
from megatron_pp.tuning.shapes import shapes_of

pytestmark = pytest.mark.gpu

KERNELS = [(operation, name) for operation, entry in TABLE.items() for name in entry.kernels]
MODELS = {
    "aligned": {"vocab_size": 1024, "head_dim": 128},
    "ragged": {"vocab_size": 5003, "head_dim": 64, "sliding_window": 70, "fp32_residual_connection": True},
}
# Each size costs fla minutes of tuning, so both models have the same.
DELTA_SIZES = DeltaSizes(key_heads=2, value_heads=6, key_dim=128, value_dim=48, conv_width=4)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("operation", "name"), KERNELS)
def test_a_kernel_equals_its_reference(card, operation, name, model):
    moe = MoEConfig(num_experts=6, ffn_hidden_size=80)
    cfg = MegatronPPModelConfig(hidden_size=256, num_query_groups=2, moe=moe, z_loss_coeff=1e-4, **MODELS[model])
    cfg = cfg.resolved()
    shapes = shapes_of(cfg, Workload(seq_len=777, micro_batches=1, micro_batch_size=2), Mesh.alone(card))
    shapes = shapes._replace(delta_rules=(DELTA_SIZES,))
    problem = Problem(shapes, card, lambda function: Compiler(CompileConfig(), card).compile(function))
    if reason := why_not(operation, name, problem):
        pytest.skip(reason.split(";")[0])
    assert try_kernel(operation, name, problem).fault is None


@pytest.mark.parametrize("recipe", ["llama3_8b", "qwen3_30b_a3b"])
def test_the_race_of_a_large_recipe_drops_nothing_and_is_remembered(real_card, recipe, tmp_path, caplog):
    exp, mesh = load_recipe(recipe), Mesh.alone(real_card)
    cfg = exp.model_cfg.resolved()
    problem = Problem(shapes_of(cfg, Workload(exp.data_cfg.seq_len, 1), mesh), real_card, None)
    started = time.monotonic()
    first = choose_kernels(cfg, OptimConfig(), problem, mesh, tmp_path).names
    print(f"{recipe}: {first} in {time.monotonic() - started:.1f} s")
    assert "dropped" not in caplog.text
    assert choose_kernels(cfg, OptimConfig(), problem, mesh, tmp_path).names == first


def test_expandable_segments_can_be_turned_on_in_a_running_process(real_card, monkeypatch):
    for variable in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        monkeypatch.delenv(variable, raising=False)
    use_expandable_segments(real_card)
    torch.cuda.empty_cache()
    model = PackedModel(MegatronPPModelConfig(vocab_size=100_000, compile=None))
    assert any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot()), model
