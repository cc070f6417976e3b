import json

import pytest
import torch
import transformers

from megatron_pp import cli
from megatron_pp.data.tokenize.tokenizer import load_tokenizer
from tests.helpers import command, run, tiny_experiment
from tests.references import load_reference, save_reference

VERSE = "héllo wörld, "


@pytest.fixture(scope="module")
def verse_run(tmp_path_factory):
    """A run that has learned one line by heart, as bytes."""
    folder = tmp_path_factory.mktemp("verse")
    (folder / "verse.txt").write_text(VERSE * 200, encoding="utf-8")
    model = "model_cfg.vocab_size=None", "model_cfg.num_layers=1", "model_cfg.qk_norm=true", "data_cfg.seq_len=47"
    training = "trainer_cfg.train_iters=80", "trainer_cfg.micro_batch_size=8", "optim_cfg.lr=0.02"
    run(tiny_experiment(folder / "verse.txt", folder / "run", *model, *training))
    return str(folder / "run")


def output_of(capsys, *arguments):
    capsys.readouterr()
    cli.main([str(argument) for argument in arguments])
    return capsys.readouterr().out


def test_generate_shows_what_the_run_learned(verse_run):
    done = command("-m", "megatron_pp", "generate", verse_run, "--prompt=hé", "--max-new-tokens=27", "--temperature=0")
    assert (done.stdout, done.stderr) == (VERSE * 2 + "\n", "")


def test_sampling_follows_its_seed_temperature_and_top_k(verse_run, capsys):
    def sample(*options):
        return output_of(
            capsys, "generate", verse_run, "--prompt=hé", "--max-new-tokens=12", "--temperature=5", *options
        )

    assert sample("--seed=1") == sample("--seed=1") != sample("--seed=2")
    assert sample("--top-k=1") == VERSE + "\n"


@pytest.mark.parametrize("family", ["qwen3", "mistral-window", "mixtral"])
def test_greedy_generation_matches_transformers(tmp_path, dataset, capsys, family):
    reference = save_reference(tmp_path / "source", family)
    run(
        tiny_experiment(
            dataset, tmp_path / "run", f"model_cfg.pretrained={tmp_path / 'source'}", "trainer_cfg.train_iters=0"
        )
    )
    expected = reference.generate(torch.tensor([[5, 9, 11]]), max_new_tokens=20, do_sample=False, eos_token_id=None)
    text = output_of(capsys, "generate", tmp_path / "run", "--prompt=5 9 11", "--max-new-tokens=20", "--temperature=0")
    assert [int(word) for word in text.split()] == expected[0].tolist()


def test_an_export_of_a_bytes_run_generates_text_in_transformers(verse_run, tmp_path):
    cli.main(["export", f"{verse_run}/checkpoints/step_80", str(tmp_path)])
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    sample = "".join(map(chr, range(0x180))) + " 世界 🙂"
    assert tokenizer(sample).input_ids == list(sample.encode()) and tokenizer.eos_token_id == 255
    ids = load_reference(tmp_path).generate(tokenizer("hé", return_tensors="pt").input_ids, max_new_tokens=12)
    assert tokenizer.decode(ids[0]) == VERSE


def test_a_tokenizer_with_other_ids_than_the_runs_is_refused(verse_run, tmp_path, capsys):
    load_tokenizer("bytes").save(tmp_path)
    arguments = "generate", verse_run, "--prompt=hé", "--max-new-tokens=3", "--temperature=0", f"--tokenizer={tmp_path}"
    assert output_of(capsys, *arguments) == "héllo\n"
    rules = json.loads((file := tmp_path / "tokenizer.json").read_text())
    rules["model"]["vocab"] |= {"l": ord("o"), "o": ord("l")}
    file.write_text(json.dumps(rules))
    with pytest.raises(SystemExit):
        cli.main(arguments)
    assert "'l' was id 108 and would be id 111" in capsys.readouterr().err
    assert output_of(capsys, *arguments, "--allow-new-vocabulary") == "héool\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["export", "{tmp}/absent", "{tmp}/out"], "absent does not exist"),
        (["export", "{run}", "{run}"], "already exists and is not empty"),
        (["export", "{run}", "{run}/config.yaml/out"], "cannot write"),
        (["export", "{run}", "{tmp}/out", "--max-shard-size=big"], "is not a size"),
        (["export", "{run}", "{tmp}/out", f"--max-shard-size={'9' * 400}GB"], "is not a size"),
        (["generate", "{run}", "--max-new-tokens=1000000000"], "it must be from 1 to 16,777,216"),
        (["generate", "{tmp}"], "holds no checkpoint"),
        (["generate", "{run}", "--temperature=-1"], "--temperature=-1.0 is out of range"),
    ],
)
def test_bad_arguments_exit_with_a_message(verse_run, tmp_path, capsys, arguments, message):
    with pytest.raises(SystemExit) as exit_info:
        cli.main([argument.format(run=verse_run, tmp=tmp_path) for argument in arguments])
    assert exit_info.value.code and message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
