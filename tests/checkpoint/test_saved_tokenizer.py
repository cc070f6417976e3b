"""A checkpoint is self-contained: it has its tokenizer, chat template and stop tokens."""

import json
import shutil

import pytest
import transformers

from megatron_pp import PackedModel, cli
from tests.data.test_corpus import open_corpus
from tests.data.test_loader_state import train_and_record
from tests.data.test_text import save_tokenizer
from tests.helpers import curve, error_of, run, tiny_experiment, tiny_model, train, write_dataset
from tests.references import save_reference
from tests.sft.test_chat import PROMPT, each, save_jsonl


@pytest.fixture(autouse=True)
def in_a_folder_with_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text("a b c " * 100)


def experiment(folder, *overrides, data="a.txt"):
    return tiny_experiment(data, folder, "num_layers=4", "global_batch_size=2", "exit_at_iter=1", *overrides)


def ids_trained_on(exp):
    return {token for step in train_and_record(exp) for sample in step for token in sample} - {0}


def reordered(folder):
    """The same words under other ids."""
    path = folder / "tokenizer.json"
    save_tokenizer(folder)
    content = json.loads(path.read_text())
    content["model"]["vocab"] |= {"a": 5, "c": 3}
    path.write_text(json.dumps(content))
    return folder


def exported(source):
    cli.main(["export", str(source), "exported"])
    return transformers.AutoTokenizer.from_pretrained("exported"), transformers.AutoConfig.from_pretrained("exported")


@pytest.mark.parametrize("way", ["copied", "linked", "saved again"])
def test_init_from_reads_text_with_the_tokenizer_of_the_weights(tmp_path, way):
    if way == "linked":
        for folder in ("parent", "scratch/disk"):
            (tmp_path / folder).mkdir(parents=True)
        (tmp_path / "parent" / "checkpoints").symlink_to(tmp_path / "scratch" / "disk")
    run(experiment("parent", f"tokenizer={save_tokenizer(tmp_path / 'words')}"))
    shutil.rmtree("words")
    if way == "copied":
        shutil.copytree("parent/checkpoints/step_1", "copy")
    if way == "saved again":
        (model := PackedModel(tiny_model())).load_checkpoint("parent", weights_only=True)
        model.save_checkpoint("copy")
    if way != "linked":
        shutil.rmtree("parent")
    assert ids_trained_on(experiment("child", f"init_from={'parent' if way == 'linked' else 'copy'}")) == {3, 4, 5}
    assert exported("child")[0]("c a").input_ids == [0, 5, 3]


def test_weights_that_record_no_tokenizer_never_get_bytes_unasked():
    PackedModel(tiny_model(vocab_size=300)).save_checkpoint("bare")
    settings = "init_from=bare", "vocab_size=300"
    assert "records no tokenizer, so text would be read as bytes" in error_of(train, experiment("run", *settings))
    assert ids_trained_on(experiment("run", *settings, "tokenizer=bytes")) == set(b"abc ")


def test_the_export_has_the_tokenizer_that_was_trained_on_last(tmp_path):
    run(experiment("run", f"tokenizer={save_tokenizer(tmp_path / 'first')}"))
    run(experiment("run", f"tokenizer={reordered(tmp_path / 'second')}", "exit_at_iter=2", "allow_new_vocabulary=true"))
    assert exported("run")[0]("c a").input_ids == [0, 3, 5]
    shutil.rmtree("exported")
    assert exported("run/checkpoints/step_1")[0]("c a").input_ids == [0, 5, 3]


def test_our_data_is_refused_under_another_tokenizer_and_data_that_records_none_is_not(tmp_path):
    first, second = save_tokenizer(tmp_path / "first"), str(reordered(tmp_path / "second"))
    for name, tokenizer in (("ours", first), ("other", second)):
        cli.main(["preprocess", "a.txt", "--tokenizer", tokenizer, "--output", name, "--workers=1"])
    assert "ours.bin was tokenized with" in error_of(lambda: open_corpus("ours", tokenizer=second))
    assert "has another vocabulary" in error_of(open_corpus, "ours", "other")
    assert "has another vocabulary" in error_of(open_corpus, "ours", "a.txt")
    run(experiment("parent", f"tokenizer={second}"))
    assert "has another vocabulary" in error_of(train, experiment("child", "init_from=parent", data="ours"))

    tuned = transformers.AutoTokenizer.from_pretrained(first)
    tuned.add_special_tokens({"pad_token": "<pad>"})
    tuned.save_pretrained("tuned")
    assert open_corpus("ours", tokenizer="tuned").train_tokens == 302
    write_dataset("ours", [[1, 2, 3]])  # another tool writes over it, and leaves our record
    assert open_corpus("ours", tokenizer=second).train_tokens == 3


@pytest.mark.parametrize("output_dir", ["run", "None"])
def test_a_run_resumes_after_its_pretrained_folder_is_gone(tmp_path, output_dir):
    save_reference(tmp_path / "base")
    save_tokenizer(tmp_path / "base")
    settings = f"pretrained={tmp_path / 'base'}", "exit_at_iter=3"
    unbroken = run(experiment("unbroken", *settings))
    train(experiment("", *settings, "exit_at_iter=1", f"output_dir={output_dir}"))
    shutil.rmtree("base")
    train(experiment("", *settings, f"output_dir={output_dir}"))
    (metrics,) = (tmp_path / ("run" if output_dir == "run" else "runs")).rglob("metrics.jsonl")
    assert curve(map(json.loads, metrics.read_text().splitlines())) == curve(unbroken)
    assert exported(metrics.parent)[0]("c a").input_ids == [0, 5, 3]


@pytest.mark.parametrize("is_preprocessed", [False, True])
def test_the_export_stops_at_what_training_ended_responses_with(tmp_path, is_preprocessed):
    save_reference(tmp_path / "base")
    transformers.GenerationConfig(eos_token_id=1, do_sample=True, temperature=0.6).save_pretrained("base")
    tokenizer = transformers.AutoTokenizer.from_pretrained(save_tokenizer(tmp_path / "base"))
    tokenizer.add_special_tokens({"extra_special_tokens": ["<end>"]})
    tokenizer.chat_template = each("{{ m.content }}<end>") + PROMPT.replace("<assistant>", "")
    tokenizer.save_pretrained("base")
    data = save_jsonl(tmp_path / "a.jsonl", [{"prompt": "a", "response": "b c"}] * 9)
    if is_preprocessed:
        cli.main(["preprocess", str(data), "--tokenizer=base", f"--output={(data := tmp_path / 'chats')}"])
    run(experiment("run", "pretrained=base", data=data))
    theirs, config = exported("run")
    generation = transformers.GenerationConfig.from_pretrained("exported")
    assert theirs.chat_template == tokenizer.chat_template and generation.temperature == 0.6
    assert generation.eos_token_id == config.eos_token_id == [theirs.convert_tokens_to_ids("<end>"), 1]


def test_a_note_that_names_a_file_in_latin_1_does_not_stop_a_save(tmp_path, latin_1_name):
    (tmp_path / latin_1_name).touch()
    words = save_tokenizer(tmp_path / "words")
    cli.main(["preprocess", "*.txt", "--tokenizer", str(words), "--output", "tokens"])
    shutil.rmtree(words)  # so that the checkpoint keeps the record, in place of the tokenizer
    run(experiment("run", "num_layers=1", "val_fraction=0", "eval_interval=0", data="tokens"))
    (record,) = json.loads((tmp_path / "run/checkpoints/step_1/token_data/records.json").read_text())
    assert record["tokenizer"] == str(words)
