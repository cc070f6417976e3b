"""`parallel.auto`: what the planner chooses, and runs under it."""

import json
import logging
import os
import signal

import psutil
import pytest
import torch

from megatron_pp import Callback, ConfigError, Experiment, PackedModel, ParallelConfig, cli, lm_trainer
from megatron_pp.config.overrides.apply import apply_overrides
from megatron_pp.errors import OutOfMemoryError
from tests.helpers import PP2, assert_same_curve, read_metrics, run, tiny_experiment, tiny_model
from tests.jobs import run_ranks, saved_steps
from tests.long import long_case, long_except

AUTO = "model_cfg.parallel.auto=true"
SMALL = "hidden_dropout=0.1", "eval_interval=3", "train_iters=6"
HEARTBEATS = "heartbeat_timeout=60"
MOE = "model_cfg.moe={num_experts: 4, ffn_hidden_size: 20, bias_update_rate: 0.01}"
WIDE = "hidden_size=128", "seq_len=64", "model_cfg.ffn_hidden_size=512"  # so that every rank is worth having


def small(dataset, folder, *overrides):
    exp = tiny_experiment(dataset, folder, *SMALL)
    if AUTO in overrides:
        exp.trainer_cfg.micro_batch_size = 1  # any other size in a recipe is a pin
    return apply_overrides(exp, overrides)


def layouts_of(folder):
    starts = json.loads((folder / "starts.json").read_text())["starts"]
    return [start["layout"] for start in starts]


class StopsAfter(Callback):
    def __init__(self, steps):
        self.steps = steps

    def on_step(self, run):
        self.steps -= 1
        if not self.steps:
            run.stop()


def test_one_command_on_four_then_three_then_two_ranks_gives_one_processs_curve(tmp_path, dataset):
    exp = small(dataset, tmp_path / "run", AUTO, *WIDE)
    for count in (4, 3, 2):
        statuses, logs = run_ranks(exp, [StopsAfter(2)], count)
        assert statuses == [0] * count, logs
        assert f"auto, for {count} x CPU: dp=" in logs[0] and "the fastest that fits: about " in logs[0]
    assert [layout.split(":")[0] for layout in layouts_of(tmp_path / "run")] == ["4 ranks", "3 ranks", "2 ranks"]
    alone = run(small(dataset, tmp_path / "alone", *WIDE))
    assert_same_curve(read_metrics(tmp_path / "run"), alone)


UNEQUAL = {
    "dp3": (3, 8, "parallel.pp=1", "parallel.tp=1"),
    "short-micro-batch": (3, 7, "parallel.pp=1", "parallel.tp=1", "micro_batch_size=2", "parallel.zero=3"),
    "empty-share": (3, 2, "parallel.pp=1", "parallel.tp=1", "parallel.zero=2"),
    "interleaved": (4, 7, PP2, "parallel.tp=1", "schedule=interleaved", "micro_batch_size=1"),
    "dualpipe": (4, 5, PP2, "parallel.tp=1", "schedule=dualpipe_v"),
    "experts": (4, 7, "parallel.pp=1", "parallel.tp=1", "parallel.ep=2"),
    "tensor": (4, 3, "parallel.pp=1", "parallel.tp=2"),
    "compiled": (3, 7, "parallel.pp=1", "parallel.tp=1", "micro_batch_size=2", "compile={backend: aot_eager}"),
    "ramp": (3, 8, "parallel.pp=1", "parallel.tp=1", "compile={backend: aot_eager}"),
}


@pytest.mark.parametrize("name", long_except(UNEQUAL, "short-micro-batch", "experts"))
def test_unequal_shares_of_a_batch_give_one_processs_curve(tmp_path, dataset, ranks, name):
    count, batch, *pins = UNEQUAL[name]
    shared = [f"global_batch_size={batch}", *[MOE] * (name == "experts")]
    shared += ["batch_ramp=[{batch_size: 1, until_step: 3}]"] * (name == "ramp")
    found = run(small(dataset, tmp_path / "run", AUTO, *shared, *pins), ranks, count)
    micro_batch_size = 1 if name == "ramp" else batch
    assert_same_curve(found, run(small(dataset, tmp_path / "alone", *shared, f"micro_batch_size={micro_batch_size}")))
    assert layouts_of(tmp_path / "run")[0].startswith(f"{count} ranks")
    assert len({line.get("compiled_graphs") for line in found[2:]}) == 1


def test_a_rank_that_the_pins_leave_over_waits_and_passes_a_stop_on(tmp_path, dataset):
    exp = small(dataset, tmp_path / "run", AUTO, PP2, HEARTBEATS, "train_iters=100000")
    statuses, logs = run_ranks(exp, [SignalsTheIdleRank()], 3)
    assert statuses == [0, 0, 0], logs
    assert "rank 2 is idle: no layout on all keeps the pins" in logs[0] and "pinned: pp=2" in logs[0]
    assert "got SIGTERM" in logs[0] and saved_steps(tmp_path / "run")


class SignalsTheIdleRank(Callback):
    def on_step(self, run):
        if (run.step, run.rank) == (1, 0):
            for sibling in psutil.Process().parent().children():
                if any(file.path == f"{run.output_dir}.2.log" for file in sibling.open_files()):
                    sibling.terminate()


class Fails(Callback):
    def __init__(self, how):
        self.how = how

    def on_step(self, run):
        if run.rank == 0 and self.how == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        elif run.rank == 0:
            raise KeyError("oops")


@pytest.mark.parametrize("how", long_except(["dies", "raises"], "dies"))
def test_an_idle_rank_fails_with_the_working_ones(tmp_path, dataset, how):
    def alone_on_its_node(rank):
        return {"RANK": str(rank), "WORLD_SIZE": "3", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}

    statuses, logs = run_ranks(
        small(dataset, tmp_path / "run", AUTO, PP2, HEARTBEATS), [Fails(how)], 3, alone_on_its_node
    )
    assert statuses[1:] == [1, 1] and "this rank was idle, and the working ranks failed" in logs[2]


class RunsOutOfMemory(Callback):
    def on_start(self, run):
        def fail(*_):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

        for stage in run.model.stages.values():
            stage.register_forward_hook(fail)


def test_each_oom_makes_the_next_start_leaner_until_nothing_is(tmp_path, dataset, caplog):
    caplog.set_level(logging.INFO)
    exp = small(dataset, tmp_path / "run", AUTO, "seq_len=64")
    with pytest.raises(OutOfMemoryError, match="the next start looks for a leaner layout") as caught:
        lm_trainer.train(exp, callbacks=[RunsOutOfMemory()])
    assert caught.value.is_transient
    exp.trainer_cfg.exit_at_iter = 3
    assert_same_curve(run(exp), run(small(dataset, tmp_path / "alone", "seq_len=64", "exit_at_iter=3")))
    failed, chosen = json.loads((tmp_path / "run/layout.json").read_text())["choices"]
    assert chosen["peak_bytes"] <= 0.8 * failed["peak_bytes"] and "ran out of memory; deleting" in caplog.text

    exp.trainer_cfg.exit_at_iter = None
    with pytest.raises(ConfigError, match=r"add ranks or memory, or pin less.*delete .*layout\.json"):
        for _ in range(5):
            with pytest.raises(OutOfMemoryError):
                lm_trainer.train(exp, callbacks=[RunsOutOfMemory()])


def test_a_saved_config_plans_anew_and_keeps_its_pins_and_later_edits(tmp_path, dataset, ranks):
    run(small(dataset, tmp_path, AUTO, "recompute=full", "parallel.tp=1", "exit_at_iter=1"), ranks, 2)
    saved = Experiment.from_yaml(tmp_path / "config.yaml")
    assert saved.trainer_cfg.micro_batch_size == 4 and saved.model_cfg.parallel.pinned == ["tp", "recompute"]
    saved.trainer_cfg.exit_at_iter = 2
    run(saved)
    edited = Experiment.from_yaml(tmp_path / "config.yaml")
    edited.trainer_cfg.micro_batch_size, edited.trainer_cfg.exit_at_iter = 2, 3
    run(edited)
    sizes = [layout.partition("micro_batch_size=")[2] for layout in layouts_of(tmp_path)]
    assert sizes == ["4 recompute=full", "8 recompute=full", "2 recompute=full"]


def test_one_process_scores_a_run_whose_layout_was_chosen(tmp_path, dataset, ranks):
    trained = run(small(dataset, tmp_path / "run", AUTO, PP2, "train_iters=1"), ranks, 2)
    cli.main(["eval", str(tmp_path / "run"), "--output", str(tmp_path / "scores.json")])
    assert f"{trained[0]['val_loss']:.6f}"[:6] in (tmp_path / "scores.json").read_text()


def test_a_damaged_record_costs_a_warning(tmp_path, dataset, caplog):
    (tmp_path / "layout.json").write_text("{")
    assert len(run(small(dataset, tmp_path, AUTO, "train_iters=1"))) == 1 and "is planned anew" in caplog.text


@pytest.mark.parametrize(
    ("pins", "message"),
    [
        ([PP2], "keeps pp=2 .*takes at least 2; start more, or pin less"),
        (["micro_batch_size=16"], "global_batch_size=8 is less than a micro-batch"),
        (["memory_limit_gb=0.00001"], r"none fits model_cfg\.parallel\.memory_limit_gb=1e-05"),
    ],
)
def test_pins_that_allow_no_layout_are_named(tmp_path, dataset, pins, message):
    with pytest.raises(ConfigError, match=message):
        run(small(dataset, tmp_path / "run", AUTO, *pins))


def test_a_model_alone_cannot_choose():
    with pytest.raises(ConfigError, match="only the trainer knows"):
        PackedModel(tiny_model(parallel=ParallelConfig(auto=True)))


def plan_of(capsys, *arguments):
    cli.main(["plan", *arguments, AUTO])
    return capsys.readouterr().out


def test_a_rank_is_idle_only_where_that_is_faster(capsys):
    """With a ninth GPU, gradients would cross the network, and no rank's share of the batch would shrink."""
    fixed = "tiny", "--gpu=h100", "parallel.pp=1", "parallel.tp=1", "global_batch_size=16"
    seven, nine = (plan_of(capsys, *fixed, f"--gpus={count}").partition("\n\n")[0] for count in (7, 9))
    assert "data-parallel ranks take 3 or 2 of a step's 16 sequences" in seven and "idle" not in seven
    assert "rank 8 is idle: a step is faster without" in nine


@pytest.mark.parametrize("gpus", [8, *map(long_case, (24, 56, 63))])
def test_a_large_model_fits_any_number_of_gpus(capsys, gpus):
    plan = plan_of(capsys, "llama3_8b", "--gpu=h100", f"--gpus={gpus}", "parallel.pinned=[]")
    assert f"auto, for {gpus} x H100" in plan and "nothing is pinned" in plan and "memory: fits" in plan
