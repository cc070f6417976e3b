import json
import math
import shutil
from dataclasses import dataclass

import pytest
import torch

from megatron_pp import Loss, LossPlugIn, PackedModel, SchedulePlugIn, cli
from megatron_pp.checkpoint.manifest import Manifest
from tests.evaluation.runs import evaluate, refusal, scores_of, train_on_text, write_records, write_text
from tests.helpers import tiny_model

TEXTS = ["the cat likes rosé", "ab", "the owl likes bones and the dog likes mice. " * 3]


@pytest.fixture(scope="module")
def campaign(tmp_path_factory):
    """A run whose second phase, from step 3, has other sources and a longer length. Its evaluations see a part."""
    folder = tmp_path_factory.mktemp("campaign")
    sets = {name: write_text(folder / f"{name}.jsonl", size) for name, size in (("a", 150), ("b", 170), ("web", 40))}
    phases = f"phases=[{{start_step: 3, paths: [{sets['a']}, {sets['b']}], weights: [1, 3], seq_len: 24}}]"
    evaluation = f"validation.web={sets['web']}", "val_fraction=0.2", "eval_interval=2", "eval_iters=1"
    saving = "train_iters=4", "checkpoint_cfg.interval=1", "checkpoint_cfg.keep=None"
    return train_on_text(folder, "seq_len=16", phases, *evaluation, *saving)


def files_of(folder):
    return {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


def assert_like_metrics(scores, line):
    found = scores["losses"]
    assert scores["step"] == line["step"] and list(found) == ["val_loss", "val_loss/web"]
    assert [found[name]["loss"] for name in found] == pytest.approx([line[name] for name in found], rel=1e-5)
    assert found["val_loss/web"]["bits_per_byte"] == pytest.approx(line["val_bpb/web"], rel=1e-5)


def test_it_repeats_the_runs_own_evaluation_of_each_phase_in_any_layout_and_writes_nothing(campaign, tmp_path, ranks):
    run, metrics = campaign
    before = files_of(run)
    assert_like_metrics(scores_of(tmp_path, run / "checkpoints" / "step_2"), metrics[1])
    assert_like_metrics(scores := scores_of(tmp_path, run), metrics[3])
    assert_like_metrics(scores_of(tmp_path, run, "pp=2", "micro_batch_size=3", ranks=ranks, world_size=4), metrics[3])
    assert scores["format_version"] == 1 and files_of(run) == before


def with_extra_of(source, checkpoint, copy, without=()):
    """Returns a copy of `checkpoint` that has the run's record from `source`."""
    manifest = Manifest.read(checkpoint)
    manifest.extra = {key: value for key, value in Manifest.read(source).extra.items() if key not in without}
    manifest.write(shutil.copytree(checkpoint, copy))
    return copy


def test_an_average_is_scored_on_the_sequences_of_its_latest_checkpoint(campaign, tmp_path):
    run, _ = campaign
    cli.main(["average", *(f"{run}/checkpoints/step_{step}" for step in (3, 4)), f"--output={tmp_path}/mean"])
    latest, mean = (scores_of(tmp_path, it)["losses"]["val_loss"] for it in (run, tmp_path / "mean"))
    assert (mean["targets"], mean["seq_len"]) == (latest["targets"], 24) and mean["loss"] != latest["loss"]
    # With the latest one's weights, but still without a training state, it gives the latest one's loss.
    same = with_extra_of(tmp_path / "mean", run / "checkpoints" / "step_4", tmp_path / "same")
    assert scores_of(tmp_path, same)["losses"]["val_loss"] == pytest.approx(latest)


@dataclass
class Jolt(SchedulePlugIn, tag="test_jolt"):
    """One update has a huge rate, so that the loss spikes and stays up."""

    reads = ("lr", "warmup_iters", "decay_style", "decay_iters")

    def build(self, cfg):
        return lambda update: 3.0 if update == 24 else cfg.lr


def test_an_average_is_scored_on_its_last_phase_after_a_rollback_and_without_earlier_files(tmp_path):
    phases = f"phases=[{{start_step: 34, paths: [{write_text(tmp_path / 'late.jsonl', 150)}], seq_len: 24}}]"
    spiking = "optim_cfg.schedule=test_jolt", "rollback_on_spike=true", "spike_steps=3", "checkpoint_cfg.interval=1"
    run, metrics = train_on_text(tmp_path, phases, *spiking, "train_iters=35", "eval_interval=35", "val_fraction=0.2")
    first, last = (run / "checkpoints" / f"step_{step}" for step in (34, 35))
    assert Manifest.read(last).updates < 34
    cli.main(["average", str(first), str(last), f"--output={tmp_path}/mean"])
    (tmp_path / "text.jsonl").unlink()
    # Both have the last step's weights. The second records no step, as averages of earlier releases do not.
    recorded = with_extra_of(tmp_path / "mean", last, tmp_path / "recorded")
    unrecorded = with_extra_of(tmp_path / "mean", last, tmp_path / "unrecorded", ("data", "latest_position"))

    def assert_has_the_last_steps_loss(folder):
        scores = scores_of(tmp_path, folder)
        assert (scores["step"], scores["losses"]["val_loss"]["seq_len"]) == (None, 24)
        assert scores["losses"]["val_loss"]["loss"] == pytest.approx(metrics[-1]["val_loss"], rel=1e-5)

    assert_has_the_last_steps_loss(unrecorded)
    shutil.rmtree(run)
    assert_has_the_last_steps_loss(recorded)
    assert "does not record its step" in refusal(tmp_path / "scores.json", unrecorded)


def test_trained_text_is_scored_only_when_it_is_named_and_is_then_marked(tmp_path, capsys):
    run, metrics = train_on_text(tmp_path, "train_iters=1", "val_fraction=0.2")
    text, other, output = tmp_path / "text.jsonl", write_text(tmp_path / "other.jsonl", 9), tmp_path / "scores.json"
    found = scores_of(tmp_path, run, f"--data=other={other}", f"--data=seen={text}", "--max-sequences=1")["losses"]
    assert [scores.get("trained_on") for scores in found.values()] == [None, True]
    assert "--data seen is scored as you asked, but the weights were trained on it" in capsys.readouterr().err
    assert "cannot change what the run held out" in refusal(output, run, "val_fraction=0.9")
    assert "trained on" in refusal(output, run, f"validation.seen={text}")
    moved = shutil.copy(text, tmp_path / "moved.jsonl")
    text.write_text("".join(reversed(text.read_text().splitlines(keepends=True))))
    assert "text.jsonl is not what it was at this step" in refusal(output, run)
    found = scores_of(tmp_path, run, f"paths={moved}", "val_fraction=0.9")["losses"]["val_loss"]
    assert found["loss"] == pytest.approx(metrics[-1]["val_loss"], rel=1e-5)


def test_an_average_is_not_scored_on_what_any_of_its_inputs_trained_on(tmp_path):
    runs = []
    for steps, share in enumerate((0.1, 0.5), start=1):
        (folder := tmp_path / str(share)).mkdir()
        runs.append(train_on_text(folder, f"train_iters={steps}", f"val_fraction={share}", "eval_iters=100")[0])
    cli.main(["average", *map(str, runs), f"--output={tmp_path}/mean"])
    less, more, mean = (scores_of(tmp_path, it)["losses"]["val_loss"]["targets"] for it in (*runs, tmp_path / "mean"))
    assert mean == less < more


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """A model, and a checkpoint of it that records no run and no tokenizer."""
    model, folder = PackedModel(tiny_model(num_layers=2, vocab_size=256)), tmp_path_factory.mktemp("bare") / "saved"
    model.save_checkpoint(folder)
    return model, folder


def test_all_of_the_named_data_is_scored(bare, tmp_path):
    model, folder = bare
    documents = [torch.tensor([[*text.encode(), 255]]) for text in TEXTS]
    total = -sum(float(logprobs.sum()) for logprobs in model.logprobs(documents))
    targets = sum(len(text.encode()) for text in TEXTS)
    file = write_records(tmp_path / "a=b.jsonl", [{"body": text} for text in TEXTS])
    arguments = folder, "--tokenizer=bytes", "text_key=body", "--data", file, f"--data=mine={file}"
    printed = evaluate(tmp_path / "scores.json", *arguments, "seq_len=256")
    expected = {"seq_len": 256, "targets": targets, "loss": total / targets, "perplexity": math.exp(total / targets)}
    expected["bits_per_byte"] = total / math.log(2) / (targets - len(TEXTS))  # the end token has no bytes
    found = json.loads((tmp_path / "scores.json").read_text())["losses"]
    assert found == {str(file): pytest.approx(expected, rel=1e-5), "mine": pytest.approx(expected, rel=1e-5)}
    assert f"{total / targets:.4f}" in printed
    assert scores_of(tmp_path, *arguments, "seq_len=7")["losses"]["mine"]["targets"] == targets
    assert 7 < scores_of(tmp_path, *arguments, "seq_len=7", "--max-sequences=2")["losses"]["mine"]["targets"] <= 14


@dataclass
class GainOverTheStart(LossPlugIn, tag="test_gain"):
    def build(self, frozen_reference):
        def add_reference(batches):
            return [it | {"before": before} for it, before in zip(batches, reference.logprobs(batches), strict=True)]

        reference = frozen_reference()
        return Loss(logprob_loss_fn=lambda now, batch: (batch["before"] - now).sum(), prepare=add_reference)


def test_a_runs_own_loss_is_repeated_with_its_frozen_reference(tmp_path):
    run, metrics = train_on_text(tmp_path, "trainer_cfg.loss=test_gain", "train_iters=2")
    found = scores_of(tmp_path, run)["losses"]["val_loss"]
    assert found["loss"] == pytest.approx(metrics[-1]["val_loss"], rel=1e-5) and found["perplexity"] is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["lr=1"], "`eval` has no use for optim_cfg.lr"),
        (["num_layers=1"], "`eval` has no use for model_cfg.num_layers"),
        (["zero=2"], "zero=2 shards gradients"),
        (["schedule=gpipe"], "has no effect without a pipeline"),
        (["pp=2"], "pp=2 does not divide 1 process"),
        (["--num-fewshot=0"], "--num-fewshot has no effect without --tasks"),
        ([], "records no run, so it has no data of its own"),
        (["--data=absent", "eval_iters=1"], "`eval` with --data has no use for trainer_cfg.eval_iters"),
        (["--data=absent"], "records no sequence length"),
        (["--data=absent", "seq_len=8"], "absent does not exist"),
        (["--data=absent", "seq_len=65536", "micro_batch_size=65536"], "beyond the 16,777,216 tokens"),
        (["--data=absent", "--max-sequences=0"], "--max-sequences=0 is out of range"),
        (["--tasks=any"], "records no tokenizer"),
        (["--tasks=any", "--tokenizer=bytes"], "give the model's with --max-length"),
    ],
)
def test_what_cannot_be_scored_is_one_error(bare, tmp_path, arguments, message):
    assert message in refusal(tmp_path / "scores.json", bare[1], *arguments)


def test_an_output_that_cannot_be_written_is_refused_first(bare, tmp_path):
    assert "is a folder" in refusal(tmp_path, bare[1], "--data=absent", "seq_len=8")
