import os
import re
from dataclasses import dataclass

import pytest

from megatron_pp import Loss, LossPlugIn
from tests.families.models import MODELS
from tests.helpers import BF16, PP2, curve, read_metrics, run, tiny_experiment
from tests.jobs import saved_steps
from tests.long import long_except
from tests.train.faulty_cards import (
    PRODUCTS,
    Flipping,
    FlipsAWeight,
    Overflows,
    SumsInAnyOrder,
    fault_found,
    warnings_and_fault,
)

SHORT = "train_iters=6", "global_batch_size=4", "eval_iters=1", "hidden_dropout=0.1", "monitor_cfg.tensorboard=false"
MOE = "model_cfg.moe={num_experts: 4, ffn_hidden_size: 20, bias_update_rate: 0.01}"
LAYOUTS = {
    "dp": (2, ()),
    "pp": (2, (PP2,)),
    "tp": (2, ("parallel.tp=2",)),
    "cp": (2, ("parallel.cp=2",)),
    "ep": (2, (MOE, "parallel.ep=2")),
    "zero3": (2, ("parallel.zero=3",)),
    "dp3": (3, ("global_batch_size=3",)),
    "pp-dp": (4, (PP2,)),
}


def checked(dataset, folder, *overrides):
    return tiny_experiment(dataset, folder, *SHORT, "replay_interval=2", *overrides)


def fault_on(ranks, layout, dataset, folder, callback, *overrides):
    """What every rank must agree on."""
    count, settings = LAYOUTS[layout]
    first, *others = ranks.run(count, fault_found, checked(dataset, folder, *settings, *overrides), callback)
    assert others == [first] * (count - 1)
    return first


@pytest.mark.parametrize(
    ("layout", "what"),
    long_except(
        [(layout, what) for layout in LAYOUTS for what in (*PRODUCTS, "gradient")],
        *[("dp", "project"), ("pp", "add_weight_gradient"), ("tp", "input_gradient"), ("ep", "gradient")],
    ),
)
def test_a_rank_that_keeps_flipping_an_exponent_bit_is_named_at_the_next_check(tmp_path, dataset, ranks, layout, what):
    bit = 4 if what == "gradient" else 0  # outside a product, the lowest bits may hide in the rounding
    message, nodes = fault_on(ranks, layout, dataset, tmp_path, Flipping(1, what, bit), "hidden_dropout=0")
    assert message.startswith("at step 4, rank 1 on node node1 computes wrongly") and nodes == ("node1",)


@pytest.mark.parametrize("what", long_except([*PRODUCTS, "gradient"], "project"))
def test_one_process_finds_its_own_fault_in_bf16(tmp_path, dataset, what):
    message, _ = fault_found(checked(dataset, tmp_path, BF16), Flipping(0, what, exponent_bit=5))
    assert message.startswith("at step 4, rank 0 on node node0 computes wrongly")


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
def test_one_flip_in_a_copy_of_a_weight_is_caught_at_the_next_check_though_updates_overwrite_it(
    tmp_path, dataset, ranks, layout, name, place, more
):
    name = "embedding" if layout == "pp" else name
    flipping = FlipsAWeight(1, step=4, name=name, place=place)
    message, nodes = fault_on(ranks, layout, dataset, tmp_path, flipping, "replay_interval=3", *more)
    assert message.startswith("at step 6, rank 1 on node node1 computes wrongly: its copy of") and nodes == ("node1",)


def test_the_last_checked_checkpoint_outlives_keep_and_the_run_goes_on_from_it(tmp_path, dataset):
    settings = "train_iters=8", "replay_interval=4", "checkpoint_cfg.interval=1", "checkpoint_cfg.keep=1"
    exp = checked(dataset, tmp_path / "run", *settings)
    assert fault_found(exp, Flipping(0, "project", since=4))[0].startswith("at step 8")
    assert sorted(os.listdir(tmp_path / "run/checkpoints")) == ["step_4", "step_7.suspect"]
    assert curve(run(exp)) == curve(run(checked(dataset, tmp_path / "unbroken", *settings, "replay_interval=None")))


def test_a_fault_before_the_first_check_leaves_the_start_to_go_on_from(tmp_path, dataset):
    exp = checked(dataset, tmp_path, "replay_interval=100", "checkpoint_cfg.interval=2", "checkpoint_cfg.keep=1")
    assert fault_found(exp, Flipping(0, "project"))[0].startswith("at step 6") and saved_steps(tmp_path) == [0]


CLEAN = {
    "tp-pp": (4, (PP2, "parallel.tp=2", "tie_embeddings=true", BF16)),
    "ep": (2, (MOE, "parallel.ep=2", BF16)),
    "cp": (2, ("parallel.cp=2", "recompute=full")),
    "halves": (2, (PP2, "schedule=zbv", "layer_split=[0.5,1,2,0.5]", "mtp=true")),
    "zero3": (2, ("parallel.zero=3", "offload=optimizer,activations", BF16)),
    "zero2": (4, ("parallel.zero=2", "zero_ranks=2", "optim_cfg.name=muon")),
    "lora": (2, (MOE, "bias_update_rate=0", "lora.rank=2", "lora.dropout=0.1")),
    "upper-lora": (2, (PP2, "lora.target_modules=[layers.3.mlp.up_proj]", "compile={backend: aot_eager}")),
    "compiled": (2, (PP2, "compile={backend: aot_eager}", BF16)),
    "compiled-tp": (2, ("parallel.tp=2", "compile={backend: aot_eager}")),
    "compiled-ep": (2, (MOE, "parallel.ep=2", "compile={backend: aot_eager}")),
    **{name: (2, (*model, "parallel.tp=2", BF16)) for name, model in MODELS.items()},
    **{f"{name}-cp": (2, (*MODELS[name], "parallel.cp=2")) for name in ("qwen3_next", "gpt_oss", "deepseek_v3")},
}


@pytest.mark.parametrize("name", long_except(CLEAN, "tp-pp", "ep"))
def test_checks_of_sound_cards_pass_and_change_no_bit_and_no_graph(tmp_path, dataset, ranks, name):
    count, settings = CLEAN[name]
    with_checks, without = (
        run(
            checked(dataset, tmp_path / str(every), *settings, "train_iters=3", f"replay_interval={every}"),
            ranks,
            count,
        )
        for every in (1, None)
    )
    assert curve(with_checks) == curve(without)
    assert [line.get("compiled_graphs") for line in with_checks] == [line.get("compiled_graphs") for line in without]


@pytest.mark.parametrize("precision", long_except([BF16, "params_dtype=float32"], BF16))
def test_sums_in_another_order_on_each_rank_raise_no_alarm(tmp_path, dataset, ranks, precision):
    exp = checked(dataset, tmp_path, precision, "replay_interval=1")
    assert ranks.run(2, warnings_and_fault, exp, SumsInAnyOrder()) == [([], None)] * 2


@pytest.mark.parametrize("more", long_except([PP2, f"{PP2} check_nan=true", "parallel.zero=3"], PP2))
def test_a_step_that_is_finite_when_run_again_is_a_passing_fault_and_leaves_no_trace(tmp_path, dataset, ranks, more):
    more = *more.split(), "replay_interval=100"
    exp = checked(dataset, tmp_path / "run", *more)
    ((warning,), fault), _ = ranks.run(2, warnings_and_fault, exp, Overflows(1, steps=[3]))
    assert fault is None and re.match(r"a passing fault in the forward of stage \d, on rank 1 on node node1", warning)
    assert curve(read_metrics(tmp_path / "run")) == curve(run(checked(dataset, tmp_path / "clean", *more), ranks, 2))


def test_a_rank_that_keeps_having_passing_faults_is_named(tmp_path, dataset, ranks):
    message, nodes = fault_on(ranks, "dp", dataset, tmp_path, Overflows(1, steps=[2, 3, 5]), "replay_interval=100")
    assert "steps 2, 3, 5 were not finite there, and were when run again" in message and nodes == ("node1",)


def test_a_card_that_makes_a_step_non_finite_every_time_is_named_at_once(tmp_path, dataset, ranks):
    message, _ = fault_on(ranks, "pp", dataset, tmp_path, Overflows(1, steps=[3], times=1000), "replay_interval=100")
    assert message.startswith("at step 3, rank 1 on node node1 computes wrongly")


def test_bad_data_is_told_from_hardware_and_its_step_is_skipped_as_ever(tmp_path, dataset):
    def exp(name, *overrides):
        return checked(dataset, tmp_path / name, "trainer_cfg.loss=test_poisoned", "max_skipped_steps=9", *overrides)

    warnings, fault = warnings_and_fault(exp("checked"))
    assert fault is None and any("the cause is that step's data" in line for line in warnings)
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
