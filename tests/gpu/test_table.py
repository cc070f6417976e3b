"""Every candidate of the kernel table that this GPU can run, at each shape and direction of a few small models."""

import pytest
import torch

from megatron_pp import MegatronPPModelConfig, OptimConfig, PackedModel, load_recipe
from megatron_pp.autotune import measure
from megatron_pp.autotune.choice import choose_kernels
from megatron_pp.autotune.shapes import shapes_of
from megatron_pp.autotune.table import TABLE
from megatron_pp.device.accelerator import use_expandable_segments
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.kernels.problem import Problem
from megatron_pp.parallel.partition.pipeline_stages import Workload
from tests.gpu.table_cases import CASES, problems_of

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("operation", "name", "model"), CASES)
def test_each_candidate_of_a_kernel_equals_the_reference(device, operation, name, model):
    entry, problems = TABLE[operation], problems_of(operation, model, device)
    reasons = [entry.kernels[name].why_not(problem) for problem in problems]
    if all(reasons):
        pytest.skip(reasons[0].split(";")[0])
    faults = [
        f"{candidate} at {problem.shape} {problem.direction}: {fault}"
        for problem, reason in zip(problems, reasons, strict=True)
        for candidate in (() if reason else entry.candidates(name, problem))
        if (fault := measure.try_candidate(operation, candidate, problem).fault)
    ]
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("recipe", ["llama3_8b", "qwen3_30b_a3b"])
def test_tuning_a_large_recipe_finds_no_fault_and_is_remembered(gpu, recipe, tmp_path, caplog, monkeypatch):
    exp, mesh = load_recipe(recipe), Mesh.alone(gpu)
    cfg = exp.model_cfg.resolved()
    problem = Problem(shapes_of(cfg, Workload(exp.data_cfg.seq_len, 1), mesh), gpu, None)
    first = choose_kernels(cfg, OptimConfig(), problem, mesh, tmp_path).names
    # Dropping a right candidate for the size of its workspace is no fault.
    assert [line for line in caplog.messages if "dropped" in line and "of workspace" not in line] == []
    monkeypatch.setattr(measure, "try_candidate", lambda *tried: pytest.fail(f"{tried[:2]} was tried again"))
    assert choose_kernels(cfg, OptimConfig(), problem, mesh, tmp_path).names == first


def test_expandable_segments_can_be_turned_on_in_a_running_process(gpu, monkeypatch):
    for variable in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        monkeypatch.delenv(variable, raising=False)
    use_expandable_segments(gpu)
    torch.cuda.empty_cache()
    model = PackedModel(MegatronPPModelConfig(vocab_size=100_000, compile=None))
    assert any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot()), model
