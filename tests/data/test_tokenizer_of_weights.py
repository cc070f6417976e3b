"""Trained weights are never fed ids that meant other tokens to them, and preprocessed data brings its tokenizer."""

import contextlib
import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest
import tokenizers
import torch
import transformers

from megatron_pp import DataConfig, DataPlugIn, DataSource, LoRAConfig, PackedModel, cli
from megatron_pp.checkpoint.manifest import Manifest
from megatron_pp.data.tokenize.tokenizer import load_tokenizer
from megatron_pp.data.tokenize.vocabulary import changed_meaning
from tests.data.test_loader_state import train_and_record
from tests.helpers import error_of, tiny_experiment, tiny_model, train, write_dataset

WORDS = ["</s>", "?", "a", "b", "c"]
SWAPPED = ["</s>", "?", "c", "b", "a"]
ADDED = ["<user>", "<assistant>", "<|reserved_0|>"]
PERMIT = "allow_new_vocabulary=true"
OFFLINE = "huggingface_hub.constants.HF_HUB_OFFLINE"


def save(folder, words=WORDS, added=ADDED, end="</s>", template=None):
    """Saves a word-level tokenizer, in which a token's id is its index in `words` and then `added`."""
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "?"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    core.add_special_tokens(added)
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=end, chat_template=template)
    wrapped.save_pretrained(folder)
    return str(folder)


@pytest.fixture(autouse=True)
def in_a_folder_with_text(monkeypatch):
    monkeypatch.setattr(OFFLINE, True)
    Path("a.txt").write_text("a b " * 100)
    save("words")
    save("swapped", SWAPPED)


def experiment(folder, *overrides, data="a.txt", vocab_size=None):
    sizes = "num_layers=1", "global_batch_size=2", "exit_at_iter=1", "eval_interval=0"
    exp = tiny_experiment(data, folder, *sizes, *overrides)
    exp.model_cfg.vocab_size = vocab_size
    return exp


def ids_trained_on(exp):
    return {token for step in train_and_record(exp) for sample in step for token in sample} - {0}


def save_model(folder):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, **sizes)).save_pretrained(folder)
    return folder


def save_adapter(folder, base):
    PackedModel(tiny_model(pretrained=base, lora=LoRAConfig(rank=2))).save_adapter(folder)
    return folder


def preprocess(tokenizer, output, data="a.txt"):
    cli.main(["preprocess", data, f"--tokenizer={tokenizer}", f"--output={output}", "--workers=1"])
    return output


def tokens_of_export(run):
    cli.main(["export", run, f"{run}.hf"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(f"{run}.hf")
    return tokenizer.convert_ids_to_tokens(range(len(tokenizer)))


@dataclass
class Letters(DataPlugIn, tag="letters_through_the_tokenizer"):
    def build(self, seq_len, seed, tokenizer):
        return DataSource([{"input_ids": tokenizer.encode(["a b a b"])[0]}] * 8, tokenizer=tokenizer)


def on_the_plug_in(exp):
    exp.data_cfg = DataConfig(source=Letters(), seq_len=16, tokenizer=exp.data_cfg.tokenizer)
    return exp


def weights_that_learnt_words(way):
    """Returns the overrides with which the folder `run` starts from such weights."""
    if way == "pretrained":
        return [f"pretrained={save(save_model('base'))}"]
    if way == "adapter":
        return ["pretrained=base", f"model_cfg.lora.adapter={save(save_adapter('adapter', save_model('base')))}"]
    train(experiment("run" if way == "resume" else "parent", "tokenizer=words"))
    return ["exit_at_iter=2"] if way == "resume" else ["exit_at_iter=2", f"{way}=parent"]


@pytest.mark.parametrize("way", ["pretrained", "adapter", "init_from", "branch_from", "resume"])
def test_another_vocabulary_is_refused_until_it_is_asked_for(way):
    start = weights_that_learnt_words(way)
    message = error_of(train, experiment("run", *start, "tokenizer=swapped"))
    assert "'a' was id 2 and would be id 4" in message and f"model_cfg.{PERMIT}" in message
    assert "has another vocabulary" in error_of(train, experiment("run", *start, "tokenizer=bytes"))
    assert "has another vocabulary" in error_of(train, experiment("run", *start, data=preprocess("swapped", "tokens")))
    assert ids_trained_on(experiment("run", *start, "tokenizer=swapped", PERMIT)) == {4, 3}
    # From here on the new vocabulary is that of the weights.
    assert ids_trained_on(experiment("run", *start, "tokenizer=swapped", "exit_at_iter=3")) == {4, 3}


@pytest.mark.parametrize("way", ["pretrained", "adapter", "init_from"])
def test_a_plug_in_gets_the_tokenizer_of_the_weights_and_no_other(way):
    start = weights_that_learnt_words(way)
    assert "another vocabulary" in error_of(train, on_the_plug_in(experiment("run", *start, "tokenizer=swapped")))
    assert ids_trained_on(on_the_plug_in(experiment("run", *start))) == {2, 3}


def test_a_resume_notices_that_the_tokenizer_in_its_folder_was_replaced():
    train(experiment("run", "tokenizer=words"))
    save("words", SWAPPED)
    assert "another vocabulary" in error_of(train, experiment("run", "tokenizer=words", "exit_at_iter=2"))


def test_a_tuned_tokenizer_needs_no_permission():
    start = weights_that_learnt_words("pretrained")
    save("tuned", added=[*ADDED, "<end>"], end="<end>", template="{{ messages }}")
    train(experiment("run", *start, "tokenizer=tuned"))
    assert tokens_of_export("run") == [*WORDS, *ADDED, "<end>"]


def test_an_adapter_with_only_a_tokenizers_settings_takes_the_bases():
    start = weights_that_learnt_words("adapter")
    os.remove("adapter/tokenizer.json")
    save("base", SWAPPED)
    assert ids_trained_on(experiment("run", *start)) == {4, 3}


def test_weights_whose_tokenizer_cannot_be_loaded_train_with_a_named_one(caplog):
    start = weights_that_learnt_words("pretrained")
    Path("base/tokenizer.json").write_text("{}")
    assert ids_trained_on(experiment("run", *start, "tokenizer=words")) == {2, 3}
    assert "cannot be compared" in caplog.text


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"added": [*ADDED, "<pad>"]}, None),
        ({"added": []}, None),
        ({"end": "<assistant>"}, None),
        ({"words": ["<eos>", *WORDS[1:]], "end": "<eos>"}, None),
        ({"added": ["<user>", "<assistant>", "<tool>"]}, None),
        ({"added": ["<assistant>", "<user>"]}, "'<user>' was id 5 and would be id 6"),
        ({"added": ["<tool>"]}, "id 5 was '<user>' and would be '<tool>'"),
        ({"words": [*WORDS, "d"]}, "'<user>' was id 5 and would be id 6"),
        ({"words": [*WORDS[:-1], "d"]}, "id 4 was 'c' and would be 'd'"),
        ({"words": WORDS[:-1], "added": []}, "id 4 was 'c' and would be unused"),
    ],
)
def test_which_changes_of_a_tokenizer_change_what_an_id_means(changes, expected):
    assert changed_meaning(load_tokenizer("words"), load_tokenizer(save("changed", **changes))) == expected


def test_bytes_are_the_vocabulary_of_their_own_export():
    train(experiment("parent"))
    cli.main(["export", "parent", "exported"])
    assert ids_trained_on(experiment("run", "pretrained=exported", "tokenizer=bytes")) == set(b"ab ")


@pytest.mark.parametrize("key", ["pretrained", "init_from"])
def test_weights_with_no_tokenizer_need_a_named_one_for_text_and_none_for_token_files(key):
    if key == "pretrained":
        save_model("bare")
    else:  # as many rows as bytes have prove nothing
        PackedModel(tiny_model(vocab_size=256, num_layers=1)).save_checkpoint("bare")
    for exp in (experiment("run", f"{key}=bare"), on_the_plug_in(experiment("run", f"{key}=bare"))):
        assert "records no tokenizer, so text would be read as bytes" in error_of(train, exp)
    assert ids_trained_on(experiment("run", f"{key}=bare", "tokenizer=bytes")) == set(b"ab ")
    assert ids_trained_on(experiment("ids", f"{key}=bare", data=write_dataset("plain", [[7, 9] * 50]))) == {7, 9}


@pytest.mark.parametrize("way", ["prefix", "folder", "URL", "from another folder", "moved"])
def test_a_run_takes_the_tokenizer_that_its_data_was_preprocessed_with(way, monkeypatch, tmp_path):
    data = preprocess("words", "data/tokens")
    if way == "from another folder":
        data = os.path.abspath(data)
        monkeypatch.chdir(tmp_path)
    elif way == "moved":
        monkeypatch.chdir(Path.cwd().rename(tmp_path / "moved"))
    else:
        data = {"prefix": data, "folder": "data", "URL": Path(data).absolute().as_uri()}[way]
    train(experiment("run", data=data))
    assert tokens_of_export("run") == [*WORDS, *ADDED]
    assert transformers.AutoConfig.from_pretrained("run.hf").vocab_size == 8


def test_text_beside_preprocessed_data_is_read_with_its_tokenizer():
    Path("c.txt").write_text("c " * 200)
    paths = f"paths=[c.txt,{preprocess('words', 'tokens')}]"
    assert ids_trained_on(experiment("run", paths, "exit_at_iter=2")) == {2, 3, 4}


def test_of_several_recorded_tokenizers_the_run_takes_one_that_knows_all_the_ids():
    Path("chat.txt").write_text("<user> a " * 100)
    first, second = preprocess(save("plain", added=[]), "first"), preprocess("words", "second", "chat.txt")
    train(experiment("run", f"paths=[{first},{second}]"))
    assert tokens_of_export("run") == [*WORDS, *ADDED]


def test_a_record_that_other_tokens_have_outlived_gives_no_tokenizer():
    write_dataset(preprocess("words", "tokens"), [[7, 9] * 50])
    train(experiment("run", data="tokens"))
    assert Manifest.read(Path("run/checkpoints/step_1")).tokenizer is None


def test_a_record_without_the_tokenizers_path_is_followed_by_its_name():
    record = Path(f"{preprocess('words', 'tokens')}.tokenizer")
    fields = json.loads(record.read_text())
    del fields["tokenizer_path"], fields["vocab_size"]
    record.write_text(json.dumps(fields))
    train(experiment("run", data="tokens"))
    assert tokens_of_export("run") == [*WORDS, *ADDED]


@pytest.mark.parametrize("fate", ["gone", "replaced"])
def test_weights_that_could_not_take_the_recorded_tokenizer_are_still_held_to_its_vocabulary(fate, caplog):
    data, other = preprocess("words", "tokens"), preprocess("swapped", "other")
    shutil.move("words", "elsewhere")
    if fate == "replaced":
        save("words", SWAPPED)
    train(experiment("run", data=data, vocab_size=8))
    assert "cannot be loaded or has changed" in caplog.text
    assert Manifest.read(Path("run/checkpoints/step_1")).tokenizer is None
    for folder, start in (("run", "exit_at_iter=2"), ("child", "init_from=run")):
        for exp in (experiment(folder, start, data=other), experiment(folder, start, "tokenizer=swapped")):
            assert "was trained on the tokens of words" in error_of(train, exp)
    assert ids_trained_on(experiment("child", "init_from=run", "tokenizer=elsewhere")) == {2, 3}
    assert ids_trained_on(experiment("other_child", "init_from=run", PERMIT, data=other)) == {4, 3}


def test_a_run_that_could_not_load_the_recorded_tokenizer_can_be_given_it_later(capsys):
    data = preprocess("words", "tokens")
    shutil.move("words", "elsewhere")
    train(experiment("run", data=data))
    os.remove("tokens.tokenizer")
    for name, message in ("swapped", "has another vocabulary"), ("./absent", "--tokenizer=./absent"):
        with pytest.raises(SystemExit):
            cli.main(["export", "run", "hf", f"--tokenizer={name}"])
        assert message in capsys.readouterr().err
    cli.main(["export", "run", "hf", "--tokenizer=elsewhere"])
    assert transformers.AutoConfig.from_pretrained("hf").vocab_size == 8
    assert transformers.AutoTokenizer.from_pretrained("hf").encode("a <assistant>") == [2, 6]
    capsys.readouterr()
    cli.main(["generate", "run", "--tokenizer=elsewhere", "--prompt=c a", "--max-new-tokens=1"])
    assert capsys.readouterr().out.startswith("c a")


def error_in_folder_of_rank(folders, exp):
    with contextlib.chdir(folders[torch.distributed.get_rank()]), mock.patch(OFFLINE, True):
        return error_of(train, exp)


def test_ranks_stop_together_if_only_some_can_load_the_recorded_tokenizer(ranks, tmp_path):
    data, here = os.path.abspath(preprocess("./words", "tokens")), Path.cwd()
    shutil.move("words", tmp_path / "words")
    exp = experiment(here / "run", "micro_batch_size=1", data=data)
    messages = ranks.run(2, error_in_folder_of_rank, [tmp_path, here], exp)
    assert all("words" in message and "rank 1" in message for message in messages)
