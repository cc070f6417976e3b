"""Skipped steps, edits at a resume, milestones and branches, on small runs."""

import errno
import logging
import shutil

import numpy as np
import pytest

from megatron_pp import Callback, Experiment, lm_trainer
from megatron_pp.checkpoint import saver
from tests.helpers import (
    PP2,
    VOCAB,
    assert_same_curve,
    curve,
    error_of,
    read_metrics,
    recording_batches,
    run,
    tiny_experiment,
    train,
    write_dataset,
)
from tests.parallel.test_nccl_order import assert_runs_under_nccl_rules
from tests.train import plug_ins

RAMP = "batch_ramp=[{batch_size: 2, until_step: 2}, {batch_size: 4, until_step: 6}]"
TWO_LAYERS = "num_layers=2"  # one for each stage of a pipeline


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    documents = np.random.RandomState(1).randint(VOCAB, size=(40, 30))
    return write_dataset(tmp_path_factory.mktemp("data") / "random", documents)


def small(dataset, folder, *overrides):
    return tiny_experiment(dataset, folder, "num_layers=1", *overrides)


def steps_in(folder, name="checkpoints"):
    return sorted(int(path.name.removeprefix("step_")) for path in folder.glob(f"{name}/step_*"))


def test_a_skipped_step_leaves_the_model_alone_and_every_other_step_its_data(dataset, tmp_path, ranks):
    common = TWO_LAYERS, "global_batch_size=4", "eval_interval=1"
    settings = *common, "skip_steps=[1,4-6]", "max_skipped_steps=2"
    with recording_batches() as batches:
        plain = run(small(dataset, tmp_path / "plain", *common))
        skipping = run(small(dataset, tmp_path / "skipping", *settings))
    ids = [[batch["input_ids"].tolist() for batch in step] for step in batches]
    assert ids[10:] == [ids[step - 1] for step in (2, 3, 7, 8, 9, 10)]
    assert [line["step"] for line in skipping if line.get("skipped") and line["loss"] is None] == [1, 4, 5, 6]
    assert len({line["val_loss"] for line in skipping[2:6]}) == 1
    assert [(it["tokens"], it["lr"]) for it in skipping[6:]] == [(it["tokens"], it["lr"]) for it in plain[6:]]
    run(small(dataset, tmp_path / "broken", *settings, "exit_at_iter=5"), ranks, 2)
    broken = run(small(dataset, tmp_path / "broken", *settings, PP2), ranks, 2)
    assert_same_curve(
        *([{k: v for k, v in it.items() if v} | {"lr": it["lr"]} for it in lines] for lines in (broken, skipping))
    )


def test_a_budget_in_tokens_holds_when_the_batch_changes_at_a_resume(dataset, tmp_path):
    unbroken = run(small(dataset, tmp_path / "unbroken", "train_tokens=1280", "warmup_iters=0"))
    run(small(dataset, tmp_path / "run", "train_tokens=1280", "warmup_iters=0", "exit_at_iter=4"))
    saved = Experiment.from_yaml(tmp_path / "run/config.yaml")
    saved.trainer_cfg.global_batch_size, saved.trainer_cfg.exit_at_iter = 4, None
    metrics = run(saved)
    assert len(metrics) == 16 and metrics[-1]["tokens"] == 1280 and "val_loss" in metrics[-1]
    assert [line["lr"] for line in metrics[5::2]] == pytest.approx([line["lr"] for line in unbroken[4:]])


@pytest.fixture(scope="module")
def stopped(tmp_path_factory, dataset, other):
    """The settings of a run, and its folder after step 4: within its ramp, and in its second phase."""
    phases = f"phases=[{{start_step: 3, paths: [{dataset}, {other}], weights: [1, 2]}}, {{start_step: 8, seq_len: 8}}]"
    settings, folder = (RAMP, phases, "skip_steps=[2,9]"), tmp_path_factory.mktemp("stopped")
    run(small(dataset, folder, *settings, "exit_at_iter=4"))
    return settings, folder


EDITS_OF_THE_PAST = {
    "skip_steps=[2,3,9]": "skip_steps has step 3, which the checkpoint of step 4 has trained on",
    "skip_steps=9": "skip_steps lacks step 2",
    "batch_ramp.0.batch_size=1": "now gives step 1 a batch of 1, and it ran with 2",
    "batch_ramp.0.until_step=3": "now gives step 3 a batch of 2, and it ran with 4",
    "batch_ramp.1.until_step=3": "now gives step 4 a batch of 8",
    "batch_ramp=None": "now gives step 1 a batch of 8",
    "phases.0.start_step=4": "had changed the data at step 3, and now it would at step 4",
    "phases.1.start_step=4": "now it would at steps 3, 4",
    "phases=None": "now it would at no step",
    "phases.0.weights=[1,3]": "phases.0.weights was [1.0, 2.0]",
    "phases.0.seq_len=32": "phases.0.seq_len was 16",
    "seq_len=32": "data_cfg.seq_len was 16",
    "paths=OTHER": "data_cfg.paths was",
}


@pytest.mark.parametrize(("edit", "message"), EDITS_OF_THE_PAST.items())
def test_an_edit_of_what_has_run_is_refused_and_changes_nothing(edit, message, stopped, dataset, other):
    settings, folder = stopped
    before = (folder / "config.yaml").read_text()
    assert message in error_of(train, small(dataset, folder, *settings, edit.replace("OTHER", str(other))))
    assert (folder / "config.yaml").read_text() == before and steps_in(folder) == [4]


def test_an_edit_of_what_is_to_come_gives_the_run_that_had_it_from_the_start(stopped, dataset, other, tmp_path):
    settings, _ = stopped
    for suffix in (".bin", ".idx"):
        shutil.copy(f"{other}{suffix}", tmp_path / f"moved{suffix}")
    new = write_dataset(tmp_path / "new", [np.arange(500) % VOCAB])
    edits = ["batch_ramp.1.until_step=4", "phases.1.start_step=5", f"phases.1.paths={new}", "skip_steps=[2,7]"]
    edits += [f"phases.0.paths=[{dataset},{tmp_path}/moved]", "phases.0.weights=[2,4]", "decay_style=constant"]
    run(small(dataset, tmp_path / "resumed", *settings, "decay_style=constant", "exit_at_iter=4"))
    resumed = run(small(dataset, tmp_path / "resumed", *settings, *edits))
    assert curve(resumed) == curve(run(small(dataset, tmp_path / "fresh", *settings, *edits)))


def test_a_stop_after_every_step_leaves_the_curve_bit_for_bit(stopped, dataset, tmp_path):
    settings = *stopped[0], "train_tokens=850", "warmup_tokens=100", "hidden_dropout=0.1"
    unbroken = run(small(dataset, tmp_path / "unbroken", *settings))
    for line in unbroken:
        broken = run(small(dataset, tmp_path / "broken", *settings, f"exit_at_iter={line['step']}"))
    assert len(unbroken) == 14 and curve(broken) == curve(unbroken)


def test_a_layout_need_only_suit_the_stages_and_phases_of_its_own_job(dataset, other, tmp_path, ranks):
    ramp, phases = (
        "batch_ramp=[{batch_size: 1, until_step: 2}]",
        "[{start_step: 3, seq_len: 8}, {start_step: 5, seq_len: 9}]",
    )
    settings = ramp, f"phases={phases}", "seq_len=15", "train_iters=6", f"validation.all={other}", "eval_interval=2"
    settings += "global_batch_size=4", "micro_batch_size=1"
    unbroken = run(small(dataset, tmp_path / "unbroken", *settings))
    run(small(dataset, tmp_path / "run", *settings, "exit_at_iter=2"))
    refusals = ranks.run(4, error_of, train, small(dataset, tmp_path / "run", *settings, "cp=2"))
    assert "data_cfg.phases.1.seq_len=9 does not split" in refusals[0]
    run(small(dataset, tmp_path / "run", *settings, "cp=2", "exit_at_iter=4"), ranks, 4)
    broken = run(small(dataset, tmp_path / "run", *settings), ranks, 2)
    assert_same_curve(broken, unbroken)
    assert broken[3]["val_loss/all"] == pytest.approx(unbroken[3]["val_loss/all"], rel=1e-4)


def test_a_job_that_stops_before_a_phase_need_not_have_memory_for_it(dataset, tmp_path, ranks):
    settings = "phases=[{start_step: 3, seq_len: 1024}]", TWO_LAYERS, PP2, "memory_limit_gb=0.001"
    assert "memory_limit_gb" in ranks.run(2, error_of, train, small(dataset, tmp_path, *settings))[0]
    assert len(run(small(dataset, tmp_path, *settings, "exit_at_iter=2"), ranks, 2)) == 2


def test_whether_a_job_reaches_a_phase_in_tokens_depends_on_the_batches_that_ran(dataset, tmp_path, ranks):
    def resumed_with(before, after, start_tokens):
        folder, phases = tmp_path / str(before), f"phases=[{{start_tokens: {start_tokens}, seq_len: 1024}}]"
        run(small(dataset, folder, phases, TWO_LAYERS, f"global_batch_size={before}", "exit_at_iter=2"))
        settings = phases, TWO_LAYERS, f"global_batch_size={after}", "exit_at_iter=4", PP2, "memory_limit_gb=0.001"
        return small(dataset, folder, *settings)

    # Step 4 begins after 896 tokens, not the 384 of three steps of 8; and then after 448, not the 768 of three of 16.
    assert "memory_limit_gb" in ranks.run(2, error_of, train, resumed_with(24, 8, start_tokens=800))[0]
    assert run(resumed_with(6, 16, start_tokens=700), ranks, 2)[-1]["tokens"] == 704


def test_a_campaign_keeps_to_the_order_of_nccl(stopped, dataset, tmp_path, ranks):
    named = write_dataset(tmp_path / "named", np.random.RandomState(2).randint(VOCAB, size=(40, 30)))
    settings, _ = stopped
    watched = f"validation.named={named}", "tokenizer=bytes", "layer_stats_interval=3", TWO_LAYERS
    run(small(dataset, tmp_path / "parent", *settings, *watched, "exit_at_iter=4"))
    exp = small(dataset, tmp_path / "branch", *settings, *watched, f"branch_from={tmp_path}/parent", PP2)
    assert_runs_under_nccl_rules(ranks, exp)


def test_the_files_of_a_phase_that_has_ended_may_be_gone(dataset, tmp_path, caplog):
    first = write_dataset(tmp_path / "first", [np.arange(2000) % VOCAB])
    settings = f"phases=[{{start_step: 4, paths: [{dataset}]}}]", "train_iters=6"
    unbroken = run(small(first, tmp_path / "unbroken", *settings))
    run(small(first, tmp_path / "run", *settings, "exit_at_iter=3"))
    (tmp_path / "first.bin").unlink()
    with caplog.at_level(logging.INFO):
        assert curve(run(small(first, tmp_path / "run", *settings))) == curve(unbroken)
    assert f"{first}: 0.20 epochs by step 6, 384 tokens" in caplog.text and "WARNING" not in caplog.text


def test_a_shorter_phase_is_not_padded_and_a_pipeline_compiles_once_for_each_length(dataset, tmp_path, ranks):
    phases = "phases=[{start_step: 4, seq_len: 8}, {start_step: 6, seq_len: 16}]"
    settings = RAMP, phases, "eval_interval=0", "train_iters=7", TWO_LAYERS
    exp = small(dataset, tmp_path / "compiled", *settings, PP2, "compile.backend=aot_eager")
    assert ranks.run(2, lengths_and_warnings, exp) == [([16, 16, 16, 8, 8, 16, 16], [])] * 2
    metrics = read_metrics(tmp_path / "compiled")
    assert [line["compiled_graphs"] / metrics[0]["compiled_graphs"] for line in metrics] == [1, 1, 1, 2, 2, 2, 2]
    assert_same_curve(metrics, run(small(dataset, tmp_path / "plain", *settings)))


def lengths_and_warnings(exp):
    class Watch(Callback, logging.Handler):
        def on_step(self, run):
            lengths.append(run.model._passes._shape[1])

        def emit(self, record):
            warnings.append(record.getMessage())

    lengths, warnings, watch, logger = [], [], Watch(logging.WARNING), logging.getLogger("megatron_pp")
    logger.addHandler(watch)
    try:
        lm_trainer.train(exp, callbacks=[watch])
    finally:
        logger.removeHandler(watch)
    return lengths, warnings


def test_milestones_are_saved_between_intervals_and_outlast_their_key(dataset, tmp_path):
    settings = "interval=2", "keep=1", "lora.rank=2", "train_iters=14", "global_batch_size=2"
    run(small(dataset, tmp_path, *settings, "keep_every=3", "exit_at_iter=8"))
    assert steps_in(tmp_path) == steps_in(tmp_path, "adapters") == [3, 6, 8]
    run(small(dataset, tmp_path, *settings, "keep_every=8", "exit_at_iter=11"))
    run(small(dataset, tmp_path, *settings))
    assert steps_in(tmp_path) == [3, 6, 8, 14]


def test_the_next_save_stands_in_for_a_milestone_that_could_not_be_written(dataset, tmp_path, monkeypatch):
    def full_at_step_4(folder, *args):
        if folder.name.startswith("step_4"):
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(folder, *args)

    write = saver.write_chunks
    monkeypatch.setattr(saver, "write_chunks", full_at_step_4)
    monkeypatch.setattr(saver, "retried", lambda action: action())
    run(small(dataset, tmp_path, "interval=1", "keep=1", "keep_every=4", "train_iters=7", "background=false"))
    assert steps_in(tmp_path) == [5, 7]


@pytest.mark.parametrize(
    "settings",
    [
        ("lora.rank=2", "lora.dropout=0.1", "params_dtype=bf16"),
        ("name=muon", "moe.num_experts=4", "hidden_dropout=0.1"),
    ],
    ids=["lora", "muon"],
)
def test_a_branch_in_the_same_layout_is_its_parent_bit_for_bit_after_that_is_deleted(settings, dataset, tmp_path):
    settings = (*settings, "train_iters=6", "keep_every=2", "global_batch_size=4")
    parent = run(small(dataset, tmp_path / "parent", *settings))
    branch = *settings, f"branch_from={tmp_path}/parent/checkpoints/step_2"
    run(small(dataset, tmp_path / "branch", *branch, "exit_at_iter=3"))
    shutil.rmtree(tmp_path / "parent")
    assert curve(run(small(dataset, tmp_path / "branch", *branch))) == curve(parent[2:])


def test_a_branch_takes_over_its_parents_frozen_reference_and_plug_in_data(tmp_path):
    def experiment(name, *overrides):
        loss = plug_ins.CrossEntropy(has_reference=True)
        return plug_ins.plugged_experiment(tmp_path / name, "train_iters=4", "keep_every=2", *overrides, loss=loss)

    parent = run(experiment("parent"))
    assert curve(run(experiment("branch", f"branch_from={tmp_path}/parent/checkpoints/step_2"))) == curve(parent[2:])
    theirs, ours = (tmp_path / name / "checkpoints/reference/__0_0.distcp" for name in ("parent", "branch"))
    assert ours.read_bytes() == theirs.read_bytes()


def test_a_branch_may_drop_its_parents_past_and_keeps_the_rate(stopped, dataset, other, tmp_path):
    settings, folder = stopped
    kept = run(small(dataset, tmp_path / "kept", *settings, f"branch_from={folder}", "exit_at_iter=6"))
    as_it_stands = f"paths=[{dataset},{other}]", "weights=[1,2]", "phases=[{start_step: 8, seq_len: 8}]"
    changes = *as_it_stands, RAMP, "skip_steps=9", f"branch_from={folder}"
    run(small(dataset, tmp_path / "dropped", *changes, "exit_at_iter=5"))
    assert curve(run(small(dataset, tmp_path / "dropped", *changes, "exit_at_iter=6"))) == curve(kept)


BAD_BRANCHES = {
    "output_dir=PARENT": "which a branch never writes to",
    "output_dir=PARENT/annealed": "which a branch never writes to",
    "train_tokens=100 phases=None skip_steps=None batch_ramp=None": "leaves the branch nothing to train",
    "exit_at_iter=4": "exit_at_iter=4 leaves the branch nothing to train",
    "init_from=PARENT": "both give the starting weights",
    "seed=1": "another seed would repeat and skip samples",
    "hidden_size=64": "holds another architecture",
    "name=muon": "holds the state of optim_cfg.name=adamw",
    "skip_steps=[2,3]": "go back to a checkpoint before it",
    "phases.0.weights=[1,3]": "phases.0.weights was",
}


@pytest.mark.parametrize(("edits", "message"), BAD_BRANCHES.items())
def test_a_branch_that_cannot_be_one_is_refused(edits, message, stopped, dataset, tmp_path):
    settings, folder = stopped
    before, edits = sorted(folder.rglob("*")), edits.replace("PARENT", str(folder)).split()
    exp = small(dataset, tmp_path, *settings, f"branch_from={folder}/checkpoints/step_4", *edits)
    assert message in error_of(train, exp) and sorted(folder.rglob("*")) == before and not steps_in(tmp_path)


def test_a_branch_does_not_resume_another_run_that_is_in_its_folder(stopped, dataset, tmp_path):
    settings, folder = stopped
    shutil.copytree(folder, tmp_path / "taken")
    exp = small(dataset, tmp_path / "taken", *settings, f"branch_from={folder}")
    assert "holds a run that is no branch" in error_of(train, exp)
