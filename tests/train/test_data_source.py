import itertools
import json
import re
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

from megatron_pp import DataConfig, DataPlugIn, DataSource, Experiment, cli, lm_trainer
from tests.helpers import PP2, VOCAB, assert_same_curve, error_of, recording_batches, run, train
from tests.train.plug_ins import Counting, CrossEntropy, Metric, Unseeded, counting, plugged_experiment

GIVEN = {}


@dataclass
class Given(DataPlugIn, tag="test_given"):
    def build(self, seq_len, seed, tokenizer):
        return GIVEN["build"](tokenizer)


@pytest.fixture
def batches():
    """Gives a list of every micro-batch that is trained on."""
    with recording_batches(list) as seen:
        yield seen


def numbers_in(batches):
    return [number for batch in batches for number in batch["number"].tolist()]


def test_each_epoch_has_every_sample_once_in_a_new_order_across_resumes_and_batch_sizes(tmp_path, batches):
    for steps, size in ((3, 4), (7, 7)):
        train(
            plugged_experiment(
                tmp_path, f"train_iters={steps}", f"global_batch_size={size}", f"micro_batch_size={size}"
            )
        )
    first, second = numbers_in(batches)[:20], numbers_in(batches)[20:]
    assert sorted(first) == sorted(second) == list(range(20)) and sorted(first) != first != second


def test_an_endless_source_is_read_in_order_and_short_samples_are_padded(tmp_path, batches, monkeypatch):
    def sample(number):
        return {"input_ids": np.array([5, 6, number], np.uint16), "reward": [0.5, 1, 2], "number": number}

    monkeypatch.setitem(GIVEN, "build", lambda _: DataSource(sample))
    train(plugged_experiment(tmp_path, "micro_batch_size=2", source=Given()))
    assert numbers_in(batches) == list(range(12))
    assert {key: value[1].tolist() for key, value in batches[1].items()} == {
        "input_ids": [5, 6, 3] + [0] * 9,
        "targets": [6, 3] + [-100] * 10,
        "document_ids": [0] * 3 + [-1] * 9,
        "reward": [0.5, 1, 2] + [0] * 9,
        "number": 3,
    }


def test_the_validation_loss_is_the_mean_over_the_validation_samples(tmp_path):
    model = lm_trainer.train(exp := plugged_experiment(tmp_path, "eval_iters=2"))  # the five samples take two batches
    expected = model.evaluate([torch.tensor([counting(number)["input_ids"]]) for number in range(100, 105)]).loss
    assert run(exp)[-1]["val_loss"] == pytest.approx(expected, rel=1e-5)


def test_a_source_matches_one_process_and_resumes_in_another_layout(tmp_path, ranks):
    settings = "num_layers=2", "train_iters=6", "eval_interval=3", "eval_iters=2"
    expected = run(plugged_experiment(tmp_path / "one", *settings, "micro_batch_size=4"))
    run(plugged_experiment(tmp_path / "two", *settings, "exit_at_iter=3"), ranks, 2)
    assert_same_curve(run(plugged_experiment(tmp_path / "two", *settings, PP2), ranks, 2), expected)


def test_a_changed_source_needs_permission_and_another_seq_len_is_no_change(tmp_path, caplog):
    longer = plugged_experiment(tmp_path, "train_iters=1")
    longer.data_cfg.seq_len = 16
    train(longer)
    train(plugged_experiment(tmp_path, "train_iters=2"))
    error = error_of(train, plugged_experiment(tmp_path, source=Counting(count=30)))
    assert "(test_counting) are not what they were" in error and "data_cfg.allow_changed_data=true" in error
    permitted = plugged_experiment(tmp_path, source=Counting(stride=2))
    permitted.data_cfg.allow_changed_data = True
    with caplog.at_level("INFO"):
        assert len(run(permitted)) == 3
    assert "changed: data_cfg.source.stride 1 -> 2" in caplog.text
    on_paths = replace(plugged_experiment(tmp_path), data_cfg=DataConfig())
    assert "trained on data_cfg.source, so it cannot be resumed on data_cfg.paths" in error_of(train, on_paths)


def test_a_run_starts_from_one_whose_plug_ins_are_not_loaded(tmp_path, monkeypatch):
    parent = plugged_experiment(tmp_path / "parent", "train_iters=1", loss=CrossEntropy())
    parent.trainer_cfg.callbacks = [Metric()]
    train(parent)
    for plug_in in (CrossEntropy, Metric):
        monkeypatch.delitem(plug_in.registered, plug_in.tag)
    assert len(run(plugged_experiment(tmp_path / "child", f"checkpoint_cfg.init_from={tmp_path / 'parent'}"))) == 3


def test_a_child_does_not_replay_its_parents_samples(tmp_path, batches, monkeypatch):
    def numbers_of(name, *overrides, **source):
        batches.clear()
        train(plugged_experiment(tmp_path / name, *overrides, **source))
        return numbers_in(batches)

    child = f"init_from={tmp_path / 'parent'}"
    parent, unbroken = numbers_of("parent"), numbers_of("unbroken", child)
    assert numbers_of("resumed", child, "exit_at_iter=1") + numbers_of("resumed", child) == unbroken != parent

    monkeypatch.setitem(GIVEN, "build", lambda _: DataSource(lambda n: {"input_ids": [1, 2], "number": n}))
    assert numbers_of("endless", source=Given()) == list(range(12))
    assert numbers_of("next", f"init_from={tmp_path / 'endless'}", source=Given()) == list(range(12, 24))


def test_the_sources_tokenizer_serves_generate_and_export(tmp_path, monkeypatch, capsys):
    def build(tokenizer):
        return DataSource([{"input_ids": ids} for ids in tokenizer.encode(["abcabcabcabc"])], tokenizer=tokenizer)

    monkeypatch.setitem(GIVEN, "build", build)
    settings = "model_cfg.vocab_size=None", "train_iters=20", "global_batch_size=1", "optim_cfg.lr=0.02"
    train(plugged_experiment(tmp_path / "run", *settings, "micro_batch_size=1", source=Given()))
    capsys.readouterr()
    cli.main(["generate", str(tmp_path / "run"), "--prompt=abca", "--max-new-tokens=4", "--temperature=0"])
    assert capsys.readouterr().out.strip() == "abcabcab"
    cli.main(["export", str(tmp_path / "run"), str(tmp_path / "out")])
    assert json.loads((tmp_path / "out" / "config.json").read_text())["vocab_size"] == 256
    assert (tmp_path / "out" / "tokenizer.json").exists()


GOOD, COUNTER = {"input_ids": [1, 2]}, itertools.count()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([GOOD], "returned list; return a megatron_pp.DataSource"),
        (DataSource(iter([GOOD])), "a resume cannot enter in the middle"),
        (DataSource([]), "has no training samples"),
        (DataSource([GOOD], lambda _: GOOD), "validation of data_cfg.source (test_given) is a function"),
        (DataSource([GOOD], vocab_size=VOCAB + 1), "beyond model_cfg.vocab_size=64"),
        (DataSource([GOOD], tokenizer="gpt2"), "name yours in data_cfg.tokenizer"),
        (DataSource([GOOD, {"text": "a"}]), "train sample 1 of data_cfg.source (test_given): it has the keys ['text']"),
        (DataSource([{"input_ids": [1] * 13}]), "1 to data_cfg.seq_len=12 tokens"),
        (DataSource([{"input_ids": [1, VOCAB]}]), "holds token id 64"),
        (DataSource([{"input_ids": [1.5, 2]}]), "input_ids must be integers"),
        (DataSource([GOOD | {"targets": [1]}]), "one number for each of the 2 tokens"),
        (DataSource([GOOD | {"labels": [1, 2]}]), "pass targets instead"),
        (DataSource([GOOD | {"name": "a"}]), "name is not made of numbers"),
        (DataSource([GOOD, GOOD | {"reward": 1.0}]), "give every sample the same keys"),
        (DataSource(lambda _: counting(next(COUNTER))), "gives other samples when asked again"),
    ],
)
def test_a_bad_source_is_explained_before_the_first_step(tmp_path, monkeypatch, source, message):
    monkeypatch.setitem(GIVEN, "build", lambda _: source)
    assert message in error_of(train, plugged_experiment(tmp_path, source=Given()))
    assert not (tmp_path / "config.yaml").exists()


def test_a_fault_on_one_rank_ends_all_without_the_watchdog(tmp_path, ranks):
    source = Counting(count=None, fails_on_rank_1_from=18)
    exp = plugged_experiment(tmp_path, "train_iters=9", "heartbeat_timeout=None", source=source)
    for message in ranks.run(2, error_of, train, exp):
        assert re.fullmatch(r"on rank 1: train sample 18 of .* at .*plug_ins.py, line \d+: KeyError: .*", message)
    for message in ranks.run(2, error_of, train, plugged_experiment(tmp_path, source=Unseeded())):
        assert "gives other samples on another rank" in message


@pytest.mark.parametrize("setting", [{"paths": ["a"]}, {"val_fraction": 0.5}, {"prompt_key": "q"}])
def test_keys_for_files_are_refused_beside_a_source(setting):
    exp = Experiment(data_cfg=DataConfig(source=Counting(), **setting))
    assert f"data_cfg.{next(iter(setting))} has no effect, since data_cfg.source" in error_of(exp.resolved)
