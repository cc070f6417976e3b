"""Checks the numerics of training: each kernel against its reference, and a few compiled bf16 steps against fp32.

Every rank runs these checks by itself, with no collectives.
"""

import functools
import math
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from megatron_pp.autotune.choice import advice_on_libraries
from megatron_pp.autotune.measure import seconds_of_a_call, try_kernel, why_not
from megatron_pp.autotune.shapes import shapes_of
from megatron_pp.autotune.table import TABLE
from megatron_pp.autotune.table.rows import Tier
from megatron_pp.autotune.tasks import find_tasks
from megatron_pp.config.compile import CompileConfig, fill_from_level
from megatron_pp.config.kernels import KernelsConfig
from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.config.moe import MoEConfig
from megatron_pp.config.optim import OptimConfig
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.doctor.finding import Finding
from megatron_pp.kernels.problem import DeltaSizes, Problem
from megatron_pp.model.torch_compile import Compiler
from megatron_pp.packed_model import PackedModel
from megatron_pp.parallel.partition.pipeline_stages import Workload

_STEPS = 6
_LOSS_TOLERANCE = 0.02
_NORM_TOLERANCE = 0.05


def _model_for_kernels(device: torch.device) -> tuple[MegatronPPModelConfig, Workload]:
    """Returns a model whose shapes the kernels are tried on. On a GPU it is large enough for realistic speeds."""
    width, head_dim, seq_len = (128, 32, 256) if device.type == "cpu" else (2048, 128, 4096)
    cfg = MegatronPPModelConfig(
        num_layers=2,
        hidden_size=width,
        ffn_hidden_size=3 * width,
        num_attention_heads=width // head_dim,
        num_query_groups=2,
        vocab_size=16 * width + 1,
        moe=MoEConfig(num_experts=16, top_k=4, ffn_hidden_size=3 * width // 8, num_dense_layers=1),
    )
    return cfg.resolved(), Workload(seq_len, micro_batches=1)


def kernels(device: torch.device) -> Iterator[Finding]:
    """Runs the correctness check of every kernel that this device can use, and reports its time and its error."""
    cfg, workload = _model_for_kernels(device)
    is_cpu = device.type == "cpu"
    settings = fill_from_level(cfg.compile, cfg.default_compile_level)
    assert settings is not None
    shapes = shapes_of(cfg, workload, Mesh.alone(device))
    heads, _, width, *_ = shapes.attentions[0]
    shapes = shapes._replace(delta_rules=(DeltaSizes(heads // 2, heads, width, width, conv_width=4),))
    problem = Problem(shapes, device, lambda function: Compiler(settings, device).compile(function))
    operations = [name for name, entry in TABLE.items() if entry.problems(problem) and not (is_cpu and "fp8" in name)]
    for operation in operations:
        yield from _kernels_of(operation, problem)
    if advice := advice_on_libraries(find_tasks(operations, problem, {}, True, Mesh.alone(device))):
        yield Finding("warning", advice)


def _kernels_of(operation: str, problem: Problem) -> Iterator[Finding]:
    """Tries the first candidate of each kernel that can run."""
    device = problem.device
    rows = TABLE[operation].kernels
    is_cpu = device.type == "cpu"
    timer = functools.partial(seconds_of_a_call, device)
    reasons = {name: why_not(operation, name, problem) for name in rows}
    names = [name for name, reason in reasons.items() if reason is None]
    names = [name for name in names if not is_cpu or rows[name].tier_on(device) is not Tier.ON_REQUEST]
    outcomes = {name: try_kernel(operation, name, problem, timer) for name in names}
    correct = {name: outcome for name, outcome in outcomes.items() if outcome.fault is None}
    timed = [
        f"{name} {1e3 * outcome.seconds:.3g} ms, error {outcome.error:.0e}"
        for name, outcome in correct.items()
        if outcome.seconds > 0
    ]
    if timed:
        yield Finding("ok", f"{operation}: {'; '.join(timed)}")
    for name, outcome in outcomes.items():
        if outcome.fault:
            is_fatal = not correct and not operation.startswith("fp8")  # only model_cfg.fp8 needs those
            effect = "training will leave it out" if correct else "no other is left"
            advice = f"{effect}, so reinstall its library, or try another release of torch"
            yield Finding("FAILED" if is_fatal else "warning", f"{operation}={name}: {outcome.fault}; {advice}")
    for name, reason in reasons.items():
        if reason and not is_cpu and name not in ("tiled", "native"):
            yield Finding("note", f"{operation}={name} is not tried: {reason}")


def steps(device: torch.device) -> Iterator[Finding]:
    """Trains a tiny model in compiled bf16 and in eager fp32, and reports if the two differ or the first recompiles."""
    cfg = MegatronPPModelConfig(
        num_layers=2, hidden_size=128, num_attention_heads=2, num_query_groups=1, vocab_size=257
    )
    if device.type != "cpu":  # on a CPU, compiling experts too would double the wait
        cfg.moe = MoEConfig(num_experts=4, ffn_hidden_size=64, num_dense_layers=1)
    fp32_losses, fp32_norms, _ = _train(replace(cfg, params_dtype="float32", compile=None), device)
    losses, norms, graphs = _train(replace(cfg, compile=CompileConfig(fullgraph=True)), device)
    error = max(abs(loss / wanted - 1) for loss, wanted in zip(losses, fp32_losses, strict=True))
    summary = f"{_STEPS} compiled bf16 steps took the loss from {losses[0]:.3f} to {losses[-1]:.3f}"
    advice = "delete Inductor's cache and try again, or train with model_cfg.compile=None"
    if not (error <= _LOSS_TOLERANCE and math.isclose(norms[0], fp32_norms[0], rel_tol=_NORM_TOLERANCE)):
        contrast = (
            f"fp32 reached {fp32_losses[-1]:.3f}, and the first gradient norm is {norms[0]:.3g} for {fp32_norms[0]:.3g}"
        )
        yield Finding("FAILED", f"{summary}, but {contrast}; {advice}")
    elif graphs[-1] != graphs[0]:
        yield Finding("warning", f"{summary}, but compiled again after the first; try another release of torch")
    else:
        yield Finding("ok", f"{summary}, within {error:.2%} of fp32")


def _train(cfg: MegatronPPModelConfig, device: torch.device) -> tuple[list[float], list[float], list[int]]:
    """Returns the loss, gradient norm and count of compiled graphs after each step.

    The documents count upwards, and their lengths change from step to step, which must not cause a recompilation.
    """
    positions = torch.arange(256).view(2, -1)
    losses, norms, graphs = [], [], []
    with tempfile.TemporaryDirectory() as folder:
        workload = Workload(seq_len=128, micro_batches=1, micro_batch_size=2)
        cfg = replace(cfg, kernels=KernelsConfig(tuning_seconds=0))
        model = PackedModel(
            cfg, OptimConfig(lr=2e-3), mesh=Mesh.alone(device), workload=workload, run_folder=Path(folder)
        )
    for step in range(_STEPS):
        batch = {"input_ids": (positions + step) % 64, "document_ids": positions // (20 + 13 * step)}
        losses.append(model.forward_backward([batch]).loss)
        norms.append(model.optimizer_step().grad_norm)
        graphs.append(model.compiled_graphs)
    return losses, norms, graphs
