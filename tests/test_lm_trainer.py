import logging
import math
import threading

import pytest
import torch
import torch.distributed as dist

from megatron_pp import DataError, Experiment, Float16Module, PackedModel, TrainingError
from megatron_pp.data.loader.blended_dataset import Corpus
from megatron_pp.model.block import Block
from tests.helpers import BF16, PP2, VOCAB, curve, error_of, read_metrics, run, tiny_experiment, train

SMALL = "num_layers=1", "micro_batch_size=4"


def test_a_run_learns_and_leaves_its_metrics_and_resolved_config(tmp_path, dataset):
    overrides = BF16, "model_cfg.vocab_size=None", "trainer_cfg.train_iters=40", "trainer_cfg.micro_batch_size=8"
    metrics = run(tiny_experiment(dataset, tmp_path, *overrides, "optim_cfg.lr=0.01", "num_layers=1"))
    keys = {"step", "loss", "grad_norm", "lr", "tokens", "tokens_per_s", "mfu", "peak_memory_bytes", "compiled_graphs"}
    assert set(metrics[0]) == keys and set(metrics[4]) == keys | {"val_loss"}
    assert [(line["step"], line["tokens"]) for line in metrics] == [(step, step * 128) for step in range(1, 41)]
    assert [metrics[index]["lr"] for index in (0, 1, -1)] == pytest.approx([0.005, 0.01, 0.001])
    assert all(0 < line["mfu"] < 1 and line["peak_memory_bytes"] > 10**8 for line in metrics)
    assert metrics[0]["loss"] > math.log(VOCAB) - 0.2 and metrics[-1]["val_loss"] < 2.5
    saved = Experiment.from_yaml(tmp_path / "config.yaml")
    assert (saved.model_cfg.vocab_size, saved.model_cfg.head_dim) == (VOCAB, 8)
    saved.trainer_cfg.output_dir = str(tmp_path / "again")
    assert curve(run(saved)) == curve(metrics)


@pytest.mark.parametrize(
    ("overrides", "dtype", "logged"),
    [
        (["model_cfg.fused_loss=false"], torch.float32, "; float32 logits"),
        (["model_cfg.fused_loss=false", "model_cfg.fp32_output=false"], torch.bfloat16, "; bfloat16 logits"),
        (["model_cfg.fp32_residual_connection=true"], None, "fp32 residual; fused head and loss"),
    ],
)
def test_precision_settings_reach_the_stage_and_the_log(tmp_path, dataset, caplog, overrides, dtype, logged):
    logits, residual = set(), set()

    def observe(module, _args, output):
        if isinstance(module, Float16Module):
            logits.add(output.dtype if output.ndim == 3 else None)
        elif isinstance(module, Block):
            residual.add(output.dtype)

    caplog.set_level(logging.INFO)
    with torch.nn.modules.module.register_module_forward_hook(observe):
        run(tiny_experiment(dataset, tmp_path, *SMALL, BF16, "trainer_cfg.train_iters=1", *overrides))
    assert (logits, residual) == ({dtype}, {torch.bfloat16 if dtype else torch.float32})
    assert logged in caplog.text


@pytest.mark.parametrize(
    ("override", "logged", "evaluated"),
    [
        ("trainer_cfg.eval_interval=5", [3, 5, 6, 7], [5, 7]),
        ("trainer_cfg.eval_interval=0", [3, 6, 7], []),
        ("data_cfg.val_fraction=0", [3, 6, 7], []),
    ],
)
def test_intervals_decide_which_steps_are_logged_and_evaluated(tmp_path, dataset, override, logged, evaluated):
    metrics = run(
        tiny_experiment(dataset, tmp_path, *SMALL, "trainer_cfg.train_iters=7", "trainer_cfg.log_interval=3", override)
    )
    assert [line["step"] for line in metrics] == logged
    assert [line["step"] for line in metrics if "val_loss" in line] == evaluated


def test_the_seed_changes_training_and_eval_iters_only_evaluation(tmp_path, dataset):
    base, reseeded, longer = (
        run(tiny_experiment(dataset, tmp_path / str(index), *SMALL, "trainer_cfg.train_iters=1", *overrides))[0]
        for index, overrides in enumerate([[], ["trainer_cfg.seed=1"], ["trainer_cfg.eval_iters=2"]])
    )
    assert reseeded["loss"] != base["loss"] == longer["loss"]
    assert longer["val_loss"] != base["val_loss"]


def test_non_finite_steps_are_skipped_until_too_many_come_in_a_row(tmp_path, dataset, monkeypatch):
    real, poisoned = PackedModel.forward_backward, iter([False, True, True, False, True, True, True])

    def sometimes_nan(model, batch):
        return real(model, batch, loss_fn=(lambda logits, _: logits.sum() * torch.nan) if next(poisoned) else None)

    monkeypatch.setattr(PackedModel, "forward_backward", sometimes_nan)
    with pytest.raises(TrainingError, match="3 steps in a row, up to step 7"):
        train(tiny_experiment(dataset, tmp_path, *SMALL, "trainer_cfg.max_skipped_steps=3"))
    metrics = read_metrics(tmp_path)
    assert [line["step"] for line in metrics if line.get("skipped") and line["loss"] is None] == [2, 3, 5, 6, 7]
    assert metrics[1]["lr"] == metrics[3]["lr"] and math.isfinite(metrics[4]["val_loss"])


def error_when_rank_1_lacks_the_data(exp):
    if dist.get_rank() == 1:
        exp.data_cfg.paths = ["not/mounted/here"]
    return error_of(train, exp)


def test_a_fault_on_one_rank_stops_all(tmp_path, dataset, ranks):
    for message in ranks.run(2, error_when_rank_1_lacks_the_data, tiny_experiment(dataset, tmp_path, PP2)):
        assert message.startswith("on rank 1: data_cfg.paths: not/mounted/here does not exist")


def test_cpu_threads_sets_the_thread_count(tmp_path, dataset):
    try:
        run(tiny_experiment(dataset, tmp_path, "trainer_cfg.train_iters=0", "trainer_cfg.cpu_threads=3"))
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(1)


def test_the_next_batch_is_read_during_the_step_and_its_fault_waits_for_its_own(tmp_path, dataset, monkeypatch):
    read, step, was_asked = Corpus.train_batch, PackedModel.optimizer_step, threading.Semaphore(0)

    def read_until_the_third(corpus, consumed, *sizes):
        if consumed:
            was_asked.release()
        if consumed == 16:
            raise DataError("a bad token")
        return read(corpus, consumed, *sizes)

    def step_once_the_next_is_asked_for(model):
        assert was_asked.acquire(timeout=60)
        return step(model)

    monkeypatch.setattr(Corpus, "train_batch", read_until_the_third)
    monkeypatch.setattr(PackedModel, "optimizer_step", step_once_the_next_is_asked_for)
    assert error_of(train, tiny_experiment(dataset, tmp_path / "on")) == "a bad token"
    assert len(read_metrics(tmp_path / "on")) == 2
