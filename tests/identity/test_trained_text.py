"""Text that a run trains on is recognised after it was preprocessed or appended to, and so is a set that changed."""

import json
from pathlib import Path

import pytest

from megatron_pp import cli
from tests.helpers import error_of, tiny_experiment, train


def write_text(path, word, mode="w"):
    Path(path).parent.mkdir(exist_ok=True)
    with open(path, mode) as file:
        file.writelines(json.dumps({"text": f"{word} {number} " * 3}) + "\n" for number in range(30))


def experiment(paths, *overrides):
    small = "num_layers=1", "vocab_size=None", "train_iters=1", "tokenizer=bytes"
    return tiny_experiment(paths, "run", *small, *overrides)


def test_a_file_that_went_into_a_token_file_is_refused_for_validation_and_the_other_way_round():
    write_text("set/a.jsonl", "a")
    write_text("set/b.jsonl", "b")
    write_text("other.jsonl", "c")
    cli.main(["preprocess", "set", "--tokenizer=bytes", "--output=tokens", "--workers=1"])
    assert "also trained on" in error_of(train, experiment("tokens", "validation.v=set/a.jsonl"))
    assert "also trained on" in error_of(train, experiment("set/b.jsonl", "validation.v=tokens"))
    train(experiment("tokens", "validation.v=other.jsonl"))


def test_eval_marks_a_trained_file_that_has_grown_and_refuses_a_named_set_that_has_changed(capsys):
    write_text("a.jsonl", "a")
    write_text("v.jsonl", "v")
    train(experiment("a.jsonl", "validation.v=v.jsonl"))
    cli.main(["eval", "run"])
    write_text("v.jsonl", "w")
    with pytest.raises(SystemExit):
        cli.main(["eval", "run"])
    assert "data_cfg.validation.v is not what it was" in capsys.readouterr().err
    write_text("a.jsonl", "b", mode="a")
    cli.main(["eval", "run", "--data", "a.jsonl", "--output", "scores.json"])
    (score,) = json.loads(Path("scores.json").read_text())["losses"].values()
    assert score["trained_on"]
