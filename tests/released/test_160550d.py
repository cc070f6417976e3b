"""What commit 160550d stored still opens. Never write these files again: they stand for what users have on disk."""

import contextlib
import hashlib
import json
import logging
import os
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from megatron_pp import Experiment, LoRAConfig, PackedModel, cli, lm_trainer
from megatron_pp.checkpoint.manifest import Manifest
from megatron_pp.config.overrides.apply import apply_overrides
from megatron_pp.config.overrides.short_keys import full_key
from megatron_pp.config.schema.keys import flatten
from tests.data.test_text import documents_in
from tests.helpers import assert_same_curve, error_of, read_metrics, recording_batches
from tests.sft.test_chat import tokens_and_masks

STORED = Path(__file__).parent / "160550d"


@pytest.fixture
def enter(tmp_path, monkeypatch):
    return lambda name: monkeypatch.chdir(shutil.copytree(STORED / name, tmp_path / name))


def lines_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def batches_in(folder, *changes):
    """Continues the stored run, and returns this rank's rows of each step."""
    with contextlib.chdir(folder), recording_batches() as steps:
        lm_trainer.train(apply_overrides(Experiment.from_yaml("run/config.yaml"), ["exit_at_iter=None", *changes]))
    return [{key: torch.cat([batch[key] for batch in step]).tolist() for key in step[0]} for step in steps]


def test_a_run_saved_in_the_middle_of_a_blend_continues_on_the_samples_that_it_would_have_seen(enter):
    enter("blend")
    found = batches_in(".", "exit_at_iter=9")
    os.rename("shards/part1.bin", "shards/part2.bin")
    os.rename("shards/part1.idx", "shards/part2.idx")
    found += batches_in(".")
    assert found == lines_of("batches.jsonl")[5:]
    assert_same_curve(read_metrics("run"), lines_of("unbroken.jsonl"))


def test_a_new_run_sees_the_samples_that_it_saw_there(enter, monkeypatch):
    """Its chats are longer than its sequences. That release cut them, which only its own runs still do."""
    monkeypatch.setattr("megatron_pp.data.loader.blended_dataset.handling_of_long_chats", lambda *_: "cut")
    enter("blend")
    assert batches_in(".", "output_dir=new") == lines_of("batches.jsonl")
    assert_same_curve(read_metrics("new"), lines_of("unbroken.jsonl"))


def test_that_run_can_be_reweighted_at_its_first_resume(enter):
    enter("blend")

    def of_shards(steps):  # the text and the chats are ASCII
        return [tuple(row) for step in steps for row in step["input_ids"] if any(127 < token < 255 for token in row)]

    after = of_shards(batches_in(".", "weights=8,1,1", "exit_at_iter=7"))
    assert len(after) >= 9 and not set(after) & set(of_shards(lines_of("batches.jsonl")[:5]))


def test_a_checkpoint_finds_the_tokenizer_that_stood_beside_it_and_then_carries_it(enter):
    enter("text")
    shutil.rmtree("tokenizer")
    batches_in(".", "train_iters=2")
    shutil.move("run/checkpoints/step_2", "copied")
    for source in ("run", "copied"):
        cli.main(["export", source, f"{source}.hf"])
        tokenizer = transformers.AutoTokenizer.from_pretrained(f"{source}.hf")
        assert tokenizer("a c").input_ids == [0, 3, 5] and "assistant" in tokenizer.chat_template
        assert transformers.AutoConfig.from_pretrained(f"{source}.hf").eos_token_id == 1


def test_a_loss_mask(enter):
    enter("text")
    found = tokens_and_masks("masked")
    assert [[token for token, is_target in zip(*it, strict=True) if is_target] for it in found] == [[5, 1], [3, 3, 1]]
    assert found == tokens_and_masks("chats.jsonl", tokenizer="tokenizer")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("plain", [[0, 3, 4, 5, 1], [0, 5, 5, 3, 4, 1]]),
        ("doubled", [[0, 3, 4, 1], [0, 5, 1]]),
        ("chats", [[6, 3, 4, 1, 7, 5, 1], [6, 4, 1, 7, 3, 3, 1]]),
    ],
)
def test_a_token_cache_of_version_1_is_left_alone_and_its_text_is_tokenized_again(enter, caplog, name, expected):
    enter("text")
    caplog.set_level(logging.INFO)
    # An entry's name comes from its file's path and time, so the stored one gets the name that it would have here.
    file, vocabulary = Path(f"{name}.jsonl").resolve(), hashlib.sha256(Path("tokenizer/tokenizer.json").read_bytes())
    key = [1, [[str(file), file.stat().st_size, file.stat().st_mtime_ns]], "text", f"{vocabulary.hexdigest()}:1"]
    (stored,) = Path("cache").glob(f"{name}*")
    entry = stored.with_name(stored.name.replace(name, hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]))
    tokens = (stored.rename(entry) / "tokens.bin").read_bytes()
    assert documents_in(file, tokenizer="tokenizer", cache_dir="cache") == expected
    assert "tokenizing" in caplog.text and (entry / "tokens.bin").read_bytes() == tokens


def test_an_adapter_and_a_checkpoint_with_a_frozen_base():
    (expected,) = load_file(STORED / "lora" / "logits.safetensors").values()
    checkpoint = STORED / "lora" / "checkpoints" / "step_3"
    resumed = PackedModel(cfg := Manifest.read(checkpoint).saved_model_cfg(), init_weights=False)
    resumed.load_checkpoint(checkpoint)
    cfg.lora = LoRAConfig(adapter=str(STORED / "lora" / "adapter"))
    for model in (resumed, PackedModel(cfg)):
        torch.testing.assert_close(model.forward([torch.arange(12)[None]])[0], expected)


def test_a_config_file():
    expected, found = (
        flatten(values)
        for values in (
            json.loads((STORED / "config.json").read_text()),
            asdict(Experiment.from_yaml(STORED / "config.yaml")),
        )
    )
    assert expected.pop("model_cfg.norm_backend") == expected.pop("optim_cfg.backend") == "torch"
    assert found["model_cfg.kernels.norm"] == found["model_cfg.kernels.update"] == "auto"
    assert len(expected) > 100 and {key: found[key] for key in expected} == expected


def test_each_short_override_keeps_its_meaning_where_its_section_is_on():
    meanings = json.loads((STORED / "short_overrides.json").read_text())
    exp = apply_overrides(Experiment(), ["moe=on", "lora=on", "rope_scaling=on"])
    assert "several keys" in error_of(full_key, exp, "z_loss_coeff=1") and meanings.pop("z_loss_coeff")
    assert "model_cfg.kernels.norm" in error_of(full_key, exp, "norm_backend=apex") and meanings.pop("norm_backend")
    assert {short: full_key(exp, f"{short}=1") for short in meanings} == meanings
