"""The compile-only check passes its short cases, fails on each kind of fault, and counts what it should."""

import json
import os
import signal

import pytest
import torch
import triton
import triton.language as tl

from gpu_compile_check import report
from gpu_compile_check.__main__ import STORED, main
from gpu_compile_check.binaries import catching_launches
from gpu_compile_check.counters import StepCounters
from gpu_compile_check.fake_gpu import CountingMode
from gpu_compile_check.steps import READ_BACKS, SHORT_CASES, count_case, count_step
from gpu_compile_check.targets import passes_on_each
from megatron_pp import CompileConfig
from megatron_pp.kernels.moe import triton_experts
from megatron_pp.kernels.moe.routes import Groups
from tests.helpers import tiny_model


def faults_with(hook, **changes):
    """Returns the faults of a tiny model, with `hook` after its MLP."""

    def alter(model):
        model.stages[0].module.layers["0"].mlp.register_forward_hook(hook)

    counters = count_step(tiny_model(num_layers=1, params_dtype="bfloat16", **changes), 64, alter)
    return list(report.faults_of(counters, built=[]))


def test_a_graph_break_is_a_fault():
    (fault,) = faults_with(lambda *_: torch._dynamo.graph_break(), compile=CompileConfig())
    assert fault.startswith("graph break")


@pytest.mark.parametrize(
    "read",
    [lambda y: y.sum().item(), lambda y: y.tolist(), lambda y: y.cpu(), lambda y: bool(y.any()), lambda y: y[y > 0]],
    ids=["item", "tolist", "cpu", "bool", "mask"],
)
def test_a_read_back_that_is_not_listed_is_a_fault(read):
    def peek(_module, _args, output):
        read(output.detach())

    (fault,) = faults_with(peek)
    assert fault.startswith("read-back in test_faults.")


@triton.jit
def holds_too_much(x, SIZE: tl.constexpr):
    values = tl.load(x + tl.arange(0, SIZE))
    tl.store(x + tl.arange(0, SIZE), values / tl.sum(values))


@pytest.mark.parametrize(("size", "faults"), [(1024, 0), (8192, 2)])
def test_a_spill_in_a_kernel_of_ours_is_a_fault(size, faults):
    counters = StepCounters(lambda _: 1)
    with catching_launches(counters.add_own_kernel):
        holds_too_much[(1,)](torch.empty(size, device="meta"), size, num_warps=1)
    found = list(report.faults_of(counters, report.build_all(counters)))
    assert len(found) == faults and all(fault.startswith("spill: holds_too_much") for fault in found)


def test_eager_operators_and_our_kernels_are_counted():
    counters, x = StepCounters(lambda _: 1), torch.empty(100, 64, dtype=torch.bfloat16, device="meta")
    total, ends = torch.empty(2, 64, 64, device="meta"), torch.empty(2, dtype=torch.int32, device="meta")
    with CountingMode(counters), catching_launches(counters.add_own_kernel):
        x.view(-1).float()
        x.T @ x
        triton_experts.add_grouped_weight_gradient(total, x, x, Groups(ends))
    assert [(launch.kind, launch.bytes) for launch in counters.launches["rest"]] == [
        ("other", 6400 * (2 + 4)),
        ("matmul", 2 * 6400 * 2 + 4096 * 2),
        ("matmul", 2 * 8192 * 4 + 2 * 6400 * 2 + 8),
    ]


@pytest.mark.parametrize("case", SHORT_CASES)
def test_a_case_of_the_short_check_passes(monkeypatch, case):
    monkeypatch.setattr("sys.argv", ["gpu_compile_check", case])
    with pytest.raises(SystemExit, match="False"):
        main()


@pytest.mark.parametrize(
    ("on_the_first", "passes"),
    [(lambda: True, True), (lambda: False, False), (lambda: os.kill(os.getpid(), signal.SIGKILL), False)],
    ids=["passes", "fails", "crashes"],
)
def test_the_builds_pass_only_if_they_do_for_every_target(on_the_first, passes):
    assert passes_on_each([90, 100], lambda target: target == 100 or on_the_first()) == passes


def test_the_dense_block_moves_15_percent_fewer_bytes_than_the_stored_count():
    counts = report.counts_of(count_case("llama")[0])
    now, then = (
        {kind: sum(each[part][kind] for part in report.BLOCK_PARTS) for kind in ("matmul", "attention", "other")}
        for each in (counts, json.loads(STORED.read_text())["cases"]["llama"])
    )
    assert now["other"] <= 0.85 * then["other"]
    # Nothing was moved in there, but that both directions of attention get the host's copy of the documents' starts.
    assert (now["matmul"], now["attention"]) == (then["matmul"], then["attention"] + 2 * 8193 * 4)


@pytest.mark.parametrize(
    ("case", "most_megabytes", "most_launches"),
    [("llama-lora", 4600, 65), ("qwen", 1300, 72), ("qwen-lora", 2173, 108)],
)
def test_adapters_and_experts_move_little_outside_their_matmuls(case, most_megabytes, most_launches):
    counts = report.counts_of(count_case(case)[0])
    assert sum(counts[part]["other"] for part in report.BLOCK_PARTS) <= most_megabytes * 1e6
    assert sum(counts[part]["launches"] for part in report.BLOCK_PARTS) <= most_launches


def test_a_fault_fails_the_command(monkeypatch, capsys):
    monkeypatch.delitem(READ_BACKS, "forward_backward.loss")
    monkeypatch.setattr("sys.argv", ["gpu_compile_check", "llama", "--no-build"])
    with pytest.raises(SystemExit, match="True"):
        main()
    assert "error: llama: read-back in forward_backward.loss" in capsys.readouterr().out
