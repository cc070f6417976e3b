import logging
import shutil

import pytest
import torch
from safetensors.torch import load_file

from megatron_pp import Experiment, PackedModel, cli, lm_trainer
from tests.helpers import (
    BF16,
    INTERLEAVED,
    PP2,
    ROOT,
    assert_same_curve,
    command,
    curve,
    error_of,
    read_metrics,
    recording_batches,
    run,
    tiny_experiment,
    train,
    weights_of,
)

MODEL = "tie_embeddings=true", "hidden_dropout=0.1", "qkv_bias=true", "train_iters=8", "micro_batch_size=4"
INTERLEAVED_PP2 = PP2, INTERLEAVED, "micro_batch_size=2"
SMALL = "num_layers=1", "micro_batch_size=4"
STOP_AT_4 = "trainer_cfg.exit_at_iter=4"


def saved_steps(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


def loaded_weights(folder):
    model = PackedModel(Experiment.from_yaml(folder / "config.yaml").model_cfg, init_weights=False)
    model.load_checkpoint(folder)
    return weights_of(model)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, dataset):
    return run(tiny_experiment(dataset, tmp_path_factory.mktemp("unbroken"), *MODEL))


@pytest.fixture(scope="module")
def stopped_under_pp2(tmp_path_factory, dataset, ranks):
    folder = tmp_path_factory.mktemp("stopped")
    run(tiny_experiment(dataset, folder, *MODEL, PP2, STOP_AT_4), ranks, 2)
    return folder


@pytest.mark.parametrize(("world_size", "layout"), [(1, SMALL), (1, [*SMALL, BF16]), (4, [*INTERLEAVED_PP2, BF16])])
def test_resume_in_the_same_layout_is_bit_for_bit(tmp_path, dataset, ranks, world_size, layout):
    def job(name, *overrides):
        return run(
            tiny_experiment(dataset, tmp_path / name, *MODEL, "train_iters=5", *layout, *overrides), ranks, world_size
        )

    assert len(job("resumed", "exit_at_iter=2")) == 2
    assert curve(job("resumed")) == curve(job("unbroken"))
    resumed, unbroken = (tmp_path / name / "checkpoints" / "step_5" for name in ("resumed", "unbroken"))
    shards = [path.name for path in unbroken.glob("*.distcp")]
    assert len(shards) == world_size  # weights, master weights and moments, down to the last byte
    assert all((resumed / name).read_bytes() == (unbroken / name).read_bytes() for name in shards)


@pytest.mark.parametrize(
    ("world_size", "layout"),
    [(2, []), (1, []), (4, [*INTERLEAVED_PP2, "model_cfg.parallel.grad_bucket_size=999"])],
    ids=["dp2", "one-process", "interleaved-pp2-dp2"],
)
def test_resume_under_another_layout_continues_the_curve(
    tmp_path, dataset, ranks, unbroken, stopped_under_pp2, world_size, layout
):
    shutil.copytree(stopped_under_pp2, tmp_path, dirs_exist_ok=True)
    run(tiny_experiment(dataset, tmp_path, *MODEL, *layout, "trainer_cfg.exit_at_iter=7"), ranks, world_size)
    # The last step runs in one process, to show that this layout's own checkpoint is complete too.
    assert_same_curve(run(tiny_experiment(dataset, tmp_path, *MODEL)), unbroken)


def test_another_global_batch_continues_with_the_next_unseen_sample(tmp_path, dataset):
    with recording_batches(lambda step: (row for batch in step for row in batch["input_ids"].tolist())) as seen:
        run(tiny_experiment(dataset, tmp_path / "a", *SMALL, "trainer_cfg.exit_at_iter=2"))
        metrics = run(tiny_experiment(dataset, tmp_path / "a", *SMALL, STOP_AT_4, "trainer_cfg.global_batch_size=12"))
        run(tiny_experiment(dataset, tmp_path / "b", *SMALL, "trainer_cfg.exit_at_iter=5"))
    assert len(seen) == 80 and seen[:40] == seen[40:]
    assert metrics[-1]["tokens"] == 40 * 16


def test_a_new_learning_rate_is_used_and_logged(tmp_path, dataset, unbroken, stopped_under_pp2, caplog):
    caplog.set_level(logging.INFO)
    shutil.copytree(stopped_under_pp2, tmp_path, dirs_exist_ok=True)
    metrics = run(tiny_experiment(dataset, tmp_path, *MODEL, "optim_cfg.lr=0.03"))
    assert metrics[4]["lr"] == pytest.approx(10 * unbroken[4]["lr"])
    assert metrics[5]["loss"] != pytest.approx(unbroken[5]["loss"], rel=1e-3)
    assert "changed: optim_cfg.lr 0.003 -> 0.03" in caplog.text


def test_a_run_resumes_in_another_precision(tmp_path, dataset, unbroken, stopped_under_pp2):
    shutil.copytree(stopped_under_pp2, tmp_path, dirs_exist_ok=True)
    run(tiny_experiment(dataset, tmp_path, *MODEL, BF16, "trainer_cfg.exit_at_iter=6"))
    metrics = run(tiny_experiment(dataset, tmp_path, *MODEL))
    assert [line["loss"] for line in metrics] == pytest.approx([line["loss"] for line in unbroken], rel=2e-3)


def test_steps_after_the_checkpoint_and_a_torn_line_are_not_logged_twice(tmp_path, dataset, unbroken):
    run(tiny_experiment(dataset, tmp_path, *MODEL, "checkpoint_cfg.interval=3", "trainer_cfg.exit_at_iter=5"))
    (tmp_path / "checkpoints" / "step_5").rename(tmp_path / "checkpoints" / "step_5.partial")  # killed mid-save
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 6, "lo')
    assert curve(run(tiny_experiment(dataset, tmp_path, *MODEL))) == curve(unbroken)
    assert saved_steps(tmp_path) == ["step_3", "step_8"]


@pytest.mark.parametrize(
    ("overrides", "steps"),
    [
        (["interval=2", "keep=2"], [4, 5]),
        (["interval=2", "keep=None", "background=false"], [2, 4, 5]),
        (["interval=0"], [5]),
    ],
)
def test_interval_and_keep_decide_what_stays(tmp_path, dataset, overrides, steps):
    run(tiny_experiment(dataset, tmp_path, *SMALL, "train_iters=5", *(f"checkpoint_cfg.{o}" for o in overrides)))
    assert saved_steps(tmp_path) == [f"step_{step}" for step in steps]


def test_a_finished_run_is_left_as_it_is(tmp_path, dataset, caplog):
    caplog.set_level(logging.INFO)
    exp = tiny_experiment(dataset, tmp_path, *SMALL, "trainer_cfg.train_iters=2")
    assert run(exp) == run(exp)
    assert "nothing is left to train" in caplog.text


def test_init_from_takes_only_the_weights_and_is_not_needed_again(tmp_path, dataset):
    parent, child = tmp_path / "parent", tmp_path / "child"
    run(tiny_experiment(dataset, parent, "exit_at_iter=1", "model_cfg.vocab_size=80"))
    settings = f"checkpoint_cfg.init_from={parent}", "model_cfg.vocab_size=None", "model_cfg.rope_scaling.factor=2"
    run(tiny_experiment(dataset, child, *settings, "trainer_cfg.exit_at_iter=0"))
    torch.testing.assert_close(loaded_weights(child), loaded_weights(parent), atol=0, rtol=0)
    assert "num_layers is 4 there and 2 here" in error_of(
        train, tiny_experiment(dataset, tmp_path / "other", *settings, "model_cfg.num_layers=2")
    )
    shutil.rmtree(parent)
    (first,) = run(tiny_experiment(dataset, child, *settings, "trainer_cfg.exit_at_iter=1"))
    assert (first["step"], first["tokens"], first["lr"]) == (1, 128, 0.0015)
    assert "parent does not exist" in error_of(train, tiny_experiment(dataset, tmp_path / "late", *settings))


@pytest.mark.long
def test_a_job_killed_at_random_moments_ends_on_the_unbroken_curve():
    done = command(ROOT / "benchmarks/kill_and_resume.py", "--kills=5")
    assert done.returncode == 0 and "bit for bit" in done.stdout, done.stdout + done.stderr


def test_a_run_saved_in_format_version_1_still_resumes_and_exports(tmp_path, monkeypatch):
    # Written by pp=2 with dp=2 in bf16. Never regenerate it: it stands for what users have on disk.
    shutil.copytree(ROOT / "tests" / "checkpoint" / "format_v1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    cli.main(["export", "run", "exported"])
    torch.testing.assert_close(load_file("exported/model.safetensors"), load_file("step_3.safetensors"), atol=0, rtol=0)

    continuation = ["model_cfg.parallel.pp=1", "model_cfg.params_dtype=float32", "trainer_cfg.exit_at_iter=None"]
    lm_trainer.main(Experiment.from_yaml("run/config.yaml"), continuation)
    assert_same_curve(read_metrics("run"), read_metrics("continued_in_fp32"))


def test_a_run_starts_from_a_checkpoint_that_is_older_than_experts_and_lora(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests" / "checkpoint" / "format_v1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    child = ["pp=1", "init_from=run", "output_dir=child", "train_iters=0"]
    lm_trainer.main(Experiment.from_yaml("run/config.yaml"), child)
    cli.main(["export", "child", "exported"])
    torch.testing.assert_close(load_file("exported/model.safetensors"), load_file("step_3.safetensors"), atol=0, rtol=0)
