"""The silent data corruption check in whole runs."""

import math
import os
import re
from dataclasses import dataclass

import pytest

from megatron_pp import Loss, LossPlugIn
from tests.families.models import MODELS
from tests.fault_tolerance.fault_injection import (
    OVERRIDES_FOR,
    FaultyKernel,
    FlipsAWeight,
    Overflows,
    SumsInAnyOrder,
    fault_found,
    warnings_and_fault,
)
from tests.helpers import BF16, PP2, curve, read_metrics, run, tiny_experiment
from tests.jobs import saved_steps
from tests.long import long_except

SHORT = "train_iters=6", "global_batch_size=4", "eval_iters=1", "hidden_dropout=0.1", "monitor_cfg.tensorboard=false"
MOE = "model_cfg.moe={num_experts: 4, ffn_hidden_size: 20, bias_update_rate: 0.01}"
FAILED = "failed the silent data corruption (SDC) check"
LAYOUTS = {
    "dp": (2, ()),
    "pp": (2, (PP2,)),
    "tp": (2, ("parallel.tp=2",)),
    "cp": (2, ("parallel.cp=2",)),
    "ep": (2, (MOE, "parallel.ep=2")),
    "zero3": (2, ("parallel.zero=3",)),
    "dp3": (3, ("global_batch_size=3", "micro_batch_size=1")),
    "pp-dp": (4, (PP2,)),
}


def checked(dataset, folder, *overrides):
    return tiny_experiment(dataset, folder, *SHORT, "replay_interval=2", *overrides)


def fault_on(ranks, layout, dataset, folder, callback, *overrides):
    """Returns the fault that all ranks report."""
    count, settings = LAYOUTS[layout]
    first, *others = ranks.run(count, fault_found, checked(dataset, folder, *settings, *overrides), callback)
    assert others == [first] * (count - 1)
    return first


@pytest.mark.parametrize("layout", long_except(LAYOUTS, "pp"))
def test_a_rank_that_keeps_flipping_an_exponent_bit_is_named_at_the_next_check(tmp_path, dataset, ranks, layout):
    fault = FaultyKernel(1, "linear input gradient", exponent_bits=[0])
    message, nodes = fault_on(ranks, layout, dataset, tmp_path, fault)
    assert message.startswith(f"at step 4, rank 1 on node node1 {FAILED}") and nodes == ("node1",)


def test_a_kernel_that_is_wrong_on_every_rank_stops_the_job_and_excludes_no_node(tmp_path, dataset, ranks):
    message, nodes = fault_on(ranks, "dp", dataset, tmp_path, FaultyKernel(None, "norm"))
    assert message.startswith(f"at step 4, every rank {FAILED}") and "model_cfg.kernels.norm" in message
    assert nodes == ()


@pytest.mark.parametrize(
    ("layout", "name", "place", "more"),
    long_except(
        [
            ("dp", "mlp.down", 0, ()),
            ("dp", "embedding", -1, ()),
            ("dp", "final_norm", 0, (BF16,)),
            ("dp", "mlp.down", 0, ("lora.rank=2",)),
            ("dp3", "mlp.down", 0, ()),
            ("tp", "final_norm", 0, ()),
            ("cp", "mlp.down", 0, ()),
            ("ep", "router", 0, ()),
            ("pp", "weight", 0, ("tie_embeddings=true", "schedule=1f1b")),
        ],
        ("dp", "mlp.down", 0, ()),
        ("tp", "final_norm", 0, ()),
    ),
)
def test_one_flip_in_a_replica_of_a_weight_is_caught_at_the_next_check_though_updates_overwrite_it(
    tmp_path, dataset, ranks, layout, name, place, more
):
    name = "embedding" if layout == "pp" else name
    flip = FlipsAWeight(1, step=4, name=name, place=place)
    message, nodes = fault_on(ranks, layout, dataset, tmp_path, flip, "replay_interval=3", *more)
    assert message.startswith(f"at step 6, rank 1 on node node1 {FAILED}: its replica of") and nodes == ("node1",)


def test_the_last_checked_checkpoint_outlives_keep_and_the_run_goes_on_from_it(tmp_path, dataset):
    settings = "train_iters=8", "replay_interval=4", "checkpoint_cfg.interval=1", "checkpoint_cfg.keep=1"
    exp = checked(dataset, tmp_path / "run", *settings)
    assert fault_found(exp, FaultyKernel(0, "linear forward", since=4))[0].startswith("at step 8")
    assert sorted(os.listdir(tmp_path / "run/checkpoints")) == ["step_4", "step_7.suspect"]
    assert curve(run(exp)) == curve(run(checked(dataset, tmp_path / "unbroken", *settings, "replay_interval=None")))


def test_a_fault_before_the_first_check_leaves_the_start_to_go_on_from(tmp_path, dataset):
    exp = checked(dataset, tmp_path, "replay_interval=100", "checkpoint_cfg.interval=2", "checkpoint_cfg.keep=1")
    assert fault_found(exp, FaultyKernel(0, "linear forward"))[0].startswith("at step 6") and saved_steps(tmp_path) == [
        0
    ]


CLEAN = {
    "tp-pp": (4, (PP2, "parallel.tp=2", "tie_embeddings=true", BF16)),
    "ep": (2, (MOE, "parallel.ep=2", BF16)),
    "cp": (2, ("parallel.cp=2", "recompute=full")),
    "sublayers": (2, (PP2, "schedule=zbv", "layer_split=[0.5,1,2,0.5]", "mtp=true")),
    "zero3": (2, ("parallel.zero=3", "offload=optimizer,activations", BF16)),
    "zero2": (4, ("parallel.zero=2", "zero_ranks=2", "optim_cfg.name=muon", "micro_batch_size=1")),
    "lora": (2, (MOE, "bias_update_rate=0", "lora.rank=2", "lora.dropout=0.1")),
    "upper-lora": (2, (PP2, "lora.target_modules=[layers.3.mlp.up_proj]", "compile={backend: aot_eager}")),
    "compiled": (2, (PP2, "compile={backend: aot_eager}", BF16)),
    "native": (2, (MOE, "model_cfg.compile=true", BF16)),
    "fp8": (2, (*OVERRIDES_FOR["fp8_grouped"], "parallel.zero=3")),
    "compiled-tp": (2, ("parallel.tp=2", "compile={backend: aot_eager}")),
    "compiled-ep": (2, (MOE, "parallel.ep=2", "compile={backend: aot_eager}")),
    **{name: (2, (*model, "parallel.tp=2", BF16)) for name, model in MODELS.items()},
    **{f"{name}-cp": (2, (*MODELS[name], "parallel.cp=2")) for name in ("qwen3_next", "gpt_oss", "deepseek_v3")},
}


@pytest.mark.parametrize("name", long_except(CLEAN, "tp-pp", "ep"))
def test_checks_of_healthy_ranks_pass_and_change_no_bit_and_no_graph(tmp_path, dataset, ranks, name):
    count, settings = CLEAN[name]
    exp = checked(dataset, tmp_path / "checked", *settings, "train_iters=3")
    for warnings, fault in ranks.run(count, warnings_and_fault, exp):
        assert fault is None and not [line for line in warnings if re.search("SDC|corruption", line)]
    with_checks = read_metrics(tmp_path / "checked")
    without = run(
        checked(dataset, tmp_path / "plain", *settings, "train_iters=3", "replay_interval=None"), ranks, count
    )
    assert curve(with_checks) == curve(without)
    assert [line.get("compiled_graphs") for line in with_checks] == [line.get("compiled_graphs") for line in without]


@pytest.mark.parametrize("precision", long_except([BF16, "params_dtype=float32"], BF16))
def test_sums_in_another_order_on_each_rank_raise_no_alarm(tmp_path, dataset, ranks, precision):
    exp = checked(dataset, tmp_path, precision, "replay_interval=1", "train_iters=3")
    assert ranks.run(2, warnings_and_fault, exp, SumsInAnyOrder()) == [([], None)] * 2


@pytest.mark.parametrize("more", long_except([PP2, f"{PP2} check_nan=true", "parallel.zero=3"], PP2))
def test_a_step_that_is_finite_when_run_again_is_a_transient_fault_and_leaves_no_trace(tmp_path, dataset, ranks, more):
    more = *more.split(), "replay_interval=100"
    exp = checked(dataset, tmp_path / "run", *more)
    ((warning,), fault), _ = ranks.run(2, warnings_and_fault, exp, Overflows(1, steps=[3]))
    assert fault is None and re.match(r"a transient fault in the forward of stage \d, on rank 1 on node node1", warning)
    assert curve(read_metrics(tmp_path / "run")) == curve(run(checked(dataset, tmp_path / "clean", *more), ranks, 2))


def test_a_rank_that_keeps_having_transient_faults_is_named(tmp_path, dataset, ranks):
    message, nodes = fault_on(ranks, "dp", dataset, tmp_path, Overflows(1, steps=[2, 3, 5]), "replay_interval=100")
    assert "steps 2, 3, 5 were not finite there, but were finite when retried" in message and nodes == ("node1",)


class InfiniteResults(FaultyKernel):
    def corrupt(self, tensor):
        tensor.data.fill_(math.inf)


def test_a_kernel_that_makes_a_step_non_finite_every_time_is_named_at_once(tmp_path, dataset, ranks):
    fault = InfiniteResults(1, "attention forward", since=1)
    message, _ = fault_on(ranks, "pp", dataset, tmp_path, fault, "replay_interval=100")
    assert message.startswith(f"at step 3, rank 1 on node node1 {FAILED}")


def test_bad_data_is_told_from_hardware_and_its_step_is_skipped_as_ever(tmp_path, dataset):
    def exp(name, *overrides):
        return checked(dataset, tmp_path / name, "trainer_cfg.loss=test_poisoned", "max_skipped_steps=9", *overrides)

    warnings, fault = warnings_and_fault(exp("checked"))
    assert fault is None and any("the likely cause is that step's data" in line for line in warnings)
    lines = read_metrics(tmp_path / "checked")
    assert 0 < sum(bool(line.get("skipped")) for line in lines) < len(lines)
    assert str(curve(lines)) == str(curve(run(exp("unchecked", "replay_interval=None"))))


@dataclass
class Poisoned(LossPlugIn, tag="test_poisoned"):
    """Not finite for one in seven sequences, which their tokens decide."""

    def build(self, frozen_reference):
        def loss(logprobs, batch):
            return -logprobs.sum() / (batch["input_ids"].sum() % 7 != 0)

        return Loss(logprob_loss_fn=loss)
