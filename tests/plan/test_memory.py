"""The planner's memory and headroom, and its advice after an OOM.

The expected bytes are worked out here from the models' sizes, or measured.
"""

import re
import shlex

import pytest
import torch
import torch.distributed as dist

from megatron_pp import Callback, PackedModel, ParallelConfig, lm_trainer
from megatron_pp.config.overrides.apply import apply_overrides
from megatron_pp.device.tensor_memory import tensor_memory
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.kernels.linear import matmul
from megatron_pp.outline import Outline
from megatron_pp.parallel.cost_model.activation_memory import Activations
from megatron_pp.parallel.cost_model.headroom import communicators
from megatron_pp.parallel.cost_model.workload import Workload, workload_of
from megatron_pp.plan.estimate import Estimate
from megatron_pp.plan.hardware_lookup import hardware_named
from megatron_pp.plan.oom_advice import what_fits
from tests.helpers import BF16, error_of, run, tiny_experiment, tiny_model
from tests.plan.helpers import (
    FFN,
    H100,
    HIDDEN,
    KEY_VALUE,
    LAYERS,
    MEASURED_PEAK_BYTES,
    MEASURED_RUN,
    PARAMETERS,
    PARAMETERS_OF_70B,
    SEQ_LEN,
    plan,
    printed,
)


@pytest.mark.parametrize(("zero", "unsharded", "sharded"), [(1, 2 + 4, 12), (2, 2, 4 + 12), (3, 0, 2 + 4 + 12)])
def test_each_zero_stage_shards_its_part_of_the_18_bytes_of_a_parameter(zero, unsharded, sharded):
    """A bf16 weight has 2 bytes and its fp32 gradient 4. The master weight and Adam's two moments have 12."""
    on_8, on_64 = (plan("llama3_8b", gpus, "tp=1", f"zero={zero}", f"global_batch_size={gpus}") for gpus in (8, 64))
    assert on_8.peak_memory - on_64.peak_memory == pytest.approx(sharded * PARAMETERS * (1 / 8 - 1 / 64), rel=0.001)
    (memory,) = on_64.memory
    beyond_its_state = memory.weights + memory.gradients + memory.optimizer - (unsharded + sharded / 64) * PARAMETERS
    assert -1 <= beyond_its_state <= (0 if zero == 1 else 0.1 * (2 + 4) * PARAMETERS) + 1  # for a few unsharded layers


# The values that a layer keeps for each token: the inputs of its two norms, the queries, keys, values and output of
# attention, and the gate and up projections.
OF_ATTENTION, OF_THE_MLP = 2 * HIDDEN + 2 * KEY_VALUE, 2 * FFN
KEPT_VALUES = {"none": 2 * HIDDEN + OF_ATTENTION + OF_THE_MLP, "selective": 2 * HIDDEN + OF_ATTENTION, "full": HIDDEN}


@pytest.mark.parametrize(
    ("recompute", "tp", "cp"), [("none", 1, 1), ("selective", 1, 1), ("full", 1, 1), ("none", 2, 1), ("full", 2, 2)]
)
def test_each_layer_adds_the_activations_that_its_backward_needs(recompute, tp, cp):
    settings = f"recompute={recompute}", f"tp={tp}", f"cp={cp}", "global_batch_size=1"
    fewer, more = (plan("llama3_8b", tp * cp, *settings, f"num_layers={count}").memory[0] for count in (4, 8))
    expected = 4 * SEQ_LEN * KEPT_VALUES[recompute] * 2 / (tp * cp)
    assert more.activations - fewer.activations == pytest.approx(expected, rel=0.01)


def test_a_stage_holds_the_activations_of_its_micro_batches_in_flight():
    """Under 1F1B, stage n of four has 4 - n of them. Under GPipe, each stage has all."""
    one_f_one_b, gpipe = (
        plan(
            "llama3_8b",
            4,
            f"parallel={{pp: 4, tp: 1, schedule: {name}, layer_split: [8, 8, 8, 8]}}",
            "global_batch_size=8",
        )
        for name in ("1f1b", "gpipe")
    )
    of_a_micro_batch = LAYERS / 4 * SEQ_LEN * KEPT_VALUES["none"] * 2
    for found, in_flight in (one_f_one_b, [4, 3, 2, 1]), (gpipe, [8, 8, 8, 8]):
        # The temporary tensors of one layer's backward come on top.
        assert [int(rank.activations / of_a_micro_batch) for rank in found.memory] == in_flight


def test_the_planned_peak_is_near_that_of_a_run_on_an_h100():
    assert plan("llama3_8b", 1, *MEASURED_RUN).peak_memory == pytest.approx(MEASURED_PEAK_BYTES, rel=0.05)


@pytest.mark.parametrize(
    ("recipe", "gpus", "bytes_a_parameter"),
    [("llama3_70b_32_gpus", 32, 18), ("llama3_70b_16_gpus", 16, 6), ("llama3_70b_lora", 8, 2)],
)
def test_a_70b_fits_few_gpus_with_fsdp_alone(recipe, gpus, bytes_a_parameter):
    found = plan(recipe, gpus)
    assert found.fits and found.dp == gpus and found.exp.data_cfg.seq_len == 8192
    layer_inputs = 80 * 8192 * 8192 * 2
    assert bytes_a_parameter * PARAMETERS_OF_70B / gpus + layer_inputs < found.peak_memory < 80e9 / 1.08
    assert not plan(recipe, gpus, "zero=2").fits


def test_offloading_moves_bytes_to_the_host_and_costs_time():
    plain, optimizer, both = (
        plan("llama3_70b_32_gpus", 32, "background=false", f"offload={offload}")
        for offload in ("None", "optimizer", "optimizer,activations")
    )
    assert plain.host_memory == 0
    assert plain.peak_memory - optimizer.peak_memory == pytest.approx(12 * PARAMETERS_OF_70B / 32)
    assert optimizer.host_memory == pytest.approx(8 * 12 * PARAMETERS_OF_70B / 32, rel=0.02)
    assert both.host_memory - optimizer.host_memory == pytest.approx(8 * 80 * 8192 * 8192 * 2, rel=0.03)
    assert both.peak_memory < optimizer.peak_memory - 9e9
    assert plain.speed.step < optimizer.speed.step <= both.speed.step


def test_a_small_host_does_not_fit(capsys):
    text = printed(capsys, "llama3_70b_16_gpus", "--gpus", "16", "--host-memory-gb", "512")
    assert "memory: fits" in text and "host: DOES NOT FIT" in text


def test_hsdp_takes_more_memory_and_less_time_between_slow_nodes():
    slow = H100._replace(between_nodes=1e9)
    whole, by_node = (
        plan("llama3_8b", 64, "tp=1", "zero=3", f"zero_ranks={ranks}", hardware=slow) for ranks in (None, 8)
    )
    assert by_node.peak_memory - whole.peak_memory == pytest.approx(18 * PARAMETERS * (1 / 8 - 1 / 64), rel=0.01)
    assert by_node.speed.step < 0.5 * whole.speed.step


def test_the_search_finds_sharding_and_offloading_where_nothing_else_fits(capsys):
    text = printed(capsys, "llama3_8b", "--gpus", "2", "--memory-gb", "40", "global_batch_size=4", "--search")
    pasted = shlex.split(text.split("overrides to paste:\n1. ")[1].splitlines()[0])
    found = plan("llama3_8b", 2, "global_batch_size=4", *pasted, hardware=H100._replace(memory=40e9))
    assert found.fits and found.exp.model_cfg.offloads("optimizer")
    assert re.search(r"dp=2, .*zero [23], offload optimizer", text)


def test_a_plan_that_fits_leaves_its_headroom_free():
    """The manual promises 8% for the allocator, 0.3 GB for each NCCL communicator, and 1 GB for workspaces.

    Under data parallelism alone a rank has three: the default group, one for small collectives, and one for gradients.
    """
    job = "llama3_8b", 8, "tp=1", "global_batch_size=8", "num_layers=4"
    just_enough = 1.08 * plan(*job).peak_memory + 3 * 0.3e9 + 1e9
    for margin in (1e6, -1e6):
        assert plan(*job, hardware=H100._replace(memory=just_enough + margin)).fits == (margin > 0)


def groups_made(parallel):
    with pytest.MonkeyPatch.context() as patch:
        made, real = [], dist.new_subgroups_by_enumeration
        patch.setattr(dist, "new_subgroups_by_enumeration", lambda *a, **k: made.append(a) or real(*a, **k))
        Mesh(parallel)
    return len(made)


@pytest.mark.parametrize("layout", [{}, {"pp": 2, "tp": 2}, {"cp": 2, "ep": 4, "zero": 3, "zero_ranks": 2}], ids=str)
def test_the_headroom_counts_the_groups_that_a_rank_makes(ranks, layout):
    parallel = ParallelConfig(**layout)
    default_group, pipeline_neighbours = 1, parallel.pp - 1
    assert ranks.run(4, groups_made, parallel)[0] + default_group + pipeline_neighbours == communicators(parallel, 4)


def measured_peak(exp):
    workload = workload_of(exp, dist.get_world_size())
    with tensor_memory(torch.device("cpu")) as memory:
        model = PackedModel(exp.model_cfg, exp.optim_cfg, workload=workload)
        micro_batch = torch.zeros(workload.micro_batch_size, workload.seq_len, dtype=torch.int64)
        model.forward_backward([micro_batch] * workload.micro_batches)
        model.optimizer_step()
    return memory.peak


def test_the_plan_of_a_sharded_run_is_near_its_measured_peak(ranks):
    sizes = "hidden_size=256", "model_cfg.ffn_hidden_size=512", "num_layers=6", "seq_len=8", "global_batch_size=4"
    exp = tiny_experiment("unread", "unwritten", *sizes, "zero=3", "offload=optimizer").resolved(2)
    planned = Estimate(exp, 2, hardware_named("cpu", 2)).peak_memory
    assert ranks.run(2, measured_peak, exp) == [pytest.approx(planned, rel=0.05)] * 2


def test_the_advice_for_a_layout_that_does_not_fit_is_one_that_does():
    overrides = ["model_cfg.parallel={pp: 1, tp: 1, cp: 1}", "global_batch_size=32"]
    advice = what_fits(plan("llama3_70b", 32, *overrides).exp, 32, H100)
    found = plan("llama3_70b", 32, *overrides, *advice.rpartition("GB: ")[2].split())
    assert found.fits and found.dp == 32 and found.exp.model_cfg.parallel.zero == 3
    assert "No layout on 2 ranks" in what_fits(plan("llama3_70b", 2, *overrides).exp, 2, H100)


class RunsOutOfMemory(Callback):
    def on_start(self, run):
        for stage in run.model.stages.values():
            if "3" in stage.module.layers:
                stage.module.layers["3"].register_forward_hook(lambda *_: torch.empty(2**60, dtype=torch.uint8))


def oom_message(exp):
    return error_of(lambda: lm_trainer.train(exp, callbacks=[RunsOutOfMemory()]))


@pytest.mark.parametrize("pp", [1, 2])
def test_an_oom_error_gives_overrides_that_train_in_less_memory(pp, ranks, dataset, tmp_path):
    """Every rank knows them, since any may be the one that reports."""
    sizes = "train_iters=1", "seq_len=64", "micro_batch_size=4"
    exp = tiny_experiment(dataset, tmp_path, BF16, *sizes, f"pp={pp}", "schedule=1f1b")
    for message in ranks.run(pp, oom_message, exp):
        before, after, overrides = re.search(r"needs (\S+) GB.*took the rest.*need (\S+) GB: (.*)", message).groups()
        assert f"rank {pp - 1} ran out of memory in stage {pp - 1}" in message and float(after) <= 0.81 * float(before)
    advised = apply_overrides(exp, overrides.split())
    assert len(run(advised, ranks, pp)) == 1
    measured_before, measured_after = (max(ranks.run(pp, measured_peak, each.resolved(pp))) for each in (exp, advised))
    assert measured_after < 0.85 * measured_before


def test_a_cpu_without_bf16_instructions_holds_a_matmul_in_fp32(monkeypatch):
    def planned(has_bf16):
        monkeypatch.setattr(matmul, "CPU_MULTIPLIES_BF16", has_bf16)
        cfg = tiny_model(params_dtype="bfloat16").resolved()
        return Activations(cfg, Outline(cfg), Workload(16, 1), is_cpu=True).of(range(2)).backward

    weight, grad = torch.ones(2 * 48, 32).bfloat16(), torch.ones(16, 2 * 48).bfloat16()  # of the gate and up projection
    added = planned(has_bf16=False) - planned(has_bf16=True)
    monkeypatch.setattr(matmul, "CPU_MULTIPLIES_BF16", False)
    with tensor_memory(torch.device("cpu")) as memory:
        matmul.input_gradient(grad, weight)
    assert added == memory.peak
