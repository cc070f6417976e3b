"""What the planner says of sharded and offloaded state, of its headroom, and after memory has run out."""

import re
import shlex

import pytest
import torch
import torch.distributed as dist

from megatron_pp import Callback, PackedModel, ParallelConfig, lm_trainer
from megatron_pp.config.overrides import apply_overrides
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.kernels.tensor_memory import tensor_memory
from megatron_pp.launch.recipes import load_recipe
from megatron_pp.parallel.headroom import communicators
from megatron_pp.parallel.workload import workload_of
from megatron_pp.plan.advice import what_fits
from megatron_pp.plan.estimate import Estimate
from megatron_pp.plan.hardware_lookup import hardware_named
from tests.helpers import BF16, error_of, run, tiny_experiment
from tests.plan.test_planner import H100, printed

WEIGHTS = 70_553_706_496


def plan(recipe, gpus, *overrides, hardware=H100):
    exp = apply_overrides(load_recipe(recipe), ["model_cfg.pretrained=None", *overrides])
    return Estimate(exp.resolved(gpus), gpus, hardware)


@pytest.mark.parametrize(
    ("recipe", "gpus", "bytes_a_parameter"),
    [("llama3_70b_32_gpus", 32, 18), ("llama3_70b_16_gpus", 16, 6), ("llama3_70b_lora", 8, 2)],
)
def test_a_70b_fits_few_cards_with_no_other_split(recipe, gpus, bytes_a_parameter):
    found = plan(recipe, gpus)
    assert found.fits and found.dp == gpus and found.exp.data_cfg.seq_len == 8192
    layer_inputs = 80 * 8192 * 8192 * 2
    assert found.peak_memory > bytes_a_parameter * WEIGHTS / gpus + layer_inputs
    assert not plan(recipe, gpus, "zero=2").fits


def test_offloading_moves_bytes_to_the_host_and_costs_time():
    plain, optimizer, both = (
        plan("llama3_70b_32_gpus", 32, "background=false", f"offload={offload}")
        for offload in ("None", "optimizer", "optimizer,activations")
    )
    assert plain.host_memory == 0
    assert plain.peak_memory - optimizer.peak_memory == pytest.approx(12 * WEIGHTS / 32)
    assert optimizer.host_memory == pytest.approx(8 * 12 * WEIGHTS / 32, rel=0.02)
    assert both.host_memory - optimizer.host_memory == pytest.approx(8 * 80 * 8192 * 8192 * 2, rel=0.03)
    assert both.peak_memory < optimizer.peak_memory - 9e9
    assert plain.speed.step < optimizer.speed.step <= both.speed.step


def test_a_small_host_does_not_fit(capsys):
    text = printed(capsys, "llama3_70b_16_gpus", "--gpus", "16", "--host-memory-gb", "512")
    assert "memory: fits" in text and "host: DOES NOT FIT" in text


def test_copies_take_more_memory_and_less_time_between_slow_nodes():
    slow = H100._replace(between_nodes=1e9)
    whole, by_node = (
        plan("llama3_8b", 64, "tp=1", "zero=3", f"zero_ranks={ranks}", hardware=slow) for ranks in (None, 8)
    )
    assert by_node.peak_memory - whole.peak_memory == pytest.approx(18 * 8.03e9 * (1 / 8 - 1 / 64), rel=0.01)
    assert by_node.speed.step < 0.5 * whole.speed.step


def test_the_search_finds_sharding_and_offloading_where_nothing_else_fits(capsys):
    text = printed(capsys, "llama3_8b", "--gpus", "2", "--memory-gb", "40", "global_batch_size=4", "--search")
    pasted = shlex.split(text.split("overrides to paste:\n1. ")[1].splitlines()[0])
    found = plan("llama3_8b", 2, "global_batch_size=4", *pasted, hardware=H100._replace(memory=40e9))
    assert found.fits and found.exp.model_cfg.offloads("optimizer")
    assert re.search(r"dp=2, .*zero [23], offload optimizer", text)


def test_a_plan_that_fits_leaves_its_headroom_free():
    found = plan("llama3_70b_32_gpus", 32)
    just_enough = found.peak_memory + found.headroom.on_top_of(found.peak_memory)
    assert just_enough > 1.08 * found.peak_memory + 1e9
    for margin in (1e6, -1e6):
        assert plan("llama3_70b_32_gpus", 32, hardware=H100._replace(memory=just_enough + margin)).fits == (margin > 0)


def groups_made(parallel):
    with pytest.MonkeyPatch.context() as patch:
        made, real = [], dist.new_subgroups_by_enumeration
        patch.setattr(dist, "new_subgroups_by_enumeration", lambda *a, **k: made.append(a) or real(*a, **k))
        Mesh(parallel)
    return len(made)


@pytest.mark.parametrize("layout", [{}, {"pp": 2, "tp": 2}, {"cp": 2, "ep": 4, "zero": 3, "zero_ranks": 2}], ids=str)
def test_the_headroom_counts_the_groups_that_a_rank_makes(ranks, layout):
    parallel = ParallelConfig(**layout)
    whole_job, pairs = 1, parallel.pp - 1
    assert ranks.run(4, groups_made, parallel)[0] + whole_job + pairs == communicators(parallel, 4)


def measured_peak(exp):
    workload = workload_of(exp, dist.get_world_size())
    with tensor_memory(torch.device("cpu")) as memory:
        model = PackedModel(exp.model_cfg, exp.optim_cfg, workload=workload)
        model.forward_backward([torch.zeros(1, workload.seq_len, dtype=torch.int64)] * workload.micro_batches)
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


class RunsOut(Callback):
    def on_start(self, run):
        for stage in run.model.stages.values():
            if "3" in stage.module.layers:
                stage.module.layers["3"].register_forward_hook(lambda *_: torch.empty(2**60, dtype=torch.uint8))


def message_of_running_out(exp):
    return error_of(lambda: lm_trainer.train(exp, callbacks=[RunsOut()]))


@pytest.mark.parametrize("pp", [1, 2])
def test_a_run_that_runs_out_of_memory_is_given_overrides_that_train_in_less(pp, ranks, dataset, tmp_path):
    """Every rank knows them, since any may be the one that reports."""
    sizes = "train_iters=1", "seq_len=64", "micro_batch_size=4"
    exp = tiny_experiment(dataset, tmp_path, BF16, *sizes, f"pp={pp}", "schedule=1f1b")
    for message in ranks.run(pp, message_of_running_out, exp):
        before, after, overrides = re.search(r"needs (\S+) GB.*took the rest.*need (\S+) GB: (.*)", message).groups()
        assert f"rank {pp - 1} ran out of memory in stage {pp - 1}" in message and float(after) <= 0.81 * float(before)
    assert len(run(apply_overrides(exp, overrides.split()), ranks, pp)) == 1
