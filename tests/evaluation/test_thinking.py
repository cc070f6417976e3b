"""`eval --apply-chat-template` on models that reason before they answer."""

import json

import pytest
import transformers
import yaml

from megatron_pp.data.tokenize.tokenizer import load_tokenizer
from megatron_pp.evaluation.chat_prompts import ChatPrompts
from megatron_pp.evaluation.token_model import answer_in
from tests.evaluation.runs import refusal, write_records
from tests.evaluation.test_tasks import answers, assert_same_results, by_lm_eval, results_of
from tests.helpers import run, tiny_experiment

TURNS = "{% for m in messages %}{{ m.content }}{% endfor %}"
SWITCHED = TURNS + "{{ '<think>' }}{{ '</think>' if enable_thinking is false }}"
CHANNELS = "{% for m in messages %}{{ '<|channel|>final<|message|>' if m.role == 'assistant' }}{{ m.content }}"
CHANNELS += "{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
REASONED = "q<think>a.b</think> yes.no"


def tokenizer_with(template, folder, special=()):
    folder.mkdir(exist_ok=True)
    load_tokenizer("bytes").save(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"additional_special_tokens": list(special)})
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return tokenizer


@pytest.mark.parametrize(
    ("template", "closed", "thinking"),
    [
        (SWITCHED, "q<think></think>", "q<think>"),
        (TURNS + "{{ '<think>\n\n</think>\n\n' if enable_thinking is false }}", "q<think>\n\n</think>\n\n", "q"),
        (TURNS + "{{ '</think>' if thinking is false else '<think>' }}", "q</think>", "q<think>"),
        (TURNS + "{{ '<think>\n' }}", "q<think>\n\n</think>\n\n", "q<think>\n"),
        (TURNS + "<think>", "q<think></think>", "q<think>"),
        (CHANNELS, "q<|start|>assistant<|channel|>final<|message|>", "q<|start|>assistant"),
    ],
)
def test_each_kind_of_template_is_closed_unless_the_model_is_to_think(tmp_path, template, closed, thinking):
    tokenizer, turns = tokenizer_with(template, tmp_path), [{"role": "user", "content": "q"}]
    assert [ChatPrompts(tokenizer, it).render(turns, True) for it in (False, True)] == [closed, thinking]


def test_the_end_of_the_reasoning_may_be_a_special_token(tmp_path):
    theirs = tokenizer_with(SWITCHED, tmp_path, special=["</think>", "<stop>"])
    ids, ours = theirs.encode("why</think>\n\nyes<stop>"), load_tokenizer(str(tmp_path))
    assert [answer_in(it, "</think>", ours) for it in (ids, ids[:3])] == ["yes", None]


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """A run that knows one line of reasoning by heart, and the folder of two tasks."""
    folder = tmp_path_factory.mktemp("thinker")
    tokenizer_with(SWITCHED, folder / "tokenizer")
    text = write_records(folder / "text.jsonl", [{"text": REASONED}] * 40)
    model = "model_cfg.num_layers=1", "model_cfg.vocab_size=None", f"tokenizer={folder}/tokenizer", "seq_len=54"
    training = "train_iters=60", "lr=0.02", "micro_batch_size=4", "global_batch_size=4", "val_fraction=0"
    run(tiny_experiment(text, folder / "run", *model, *training))
    files = {
        "data_files": {"test": str(write_records(folder / "docs.jsonl", [{"a": "yes"}]))},
        "cache_dir": str(folder),
    }
    common = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    common |= {"doc_to_text": "q", "doc_to_target": "a"}
    writing = {"generation_kwargs": {"until": ["."], "max_gen_toks": 5}, "metric_list": [{"metric": "exact_match"}]}
    for name, task in {
        "pick": {"output_type": "multiple_choice", "doc_to_choice": ["yes", "no"]},
        "say": writing,
    }.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name, **common, **task}))
    return folder / "run", folder


def test_answers_are_scored_as_lm_eval_scores_them_with_thinking_off(thinker, tmp_path):
    names = ["pick", "say"]
    expected = by_lm_eval(*thinker, names, {"enable_thinking": False}, apply_chat_template=True)
    assert expected["samples"]["pick"][0]["arguments"][0][0] == "q<think></think>"
    assert_same_results(results_of(*thinker, tmp_path, names, "--apply-chat-template"), expected)


def test_with_thinking_only_what_follows_the_reasoning_is_the_answer(thinker, tmp_path, capsys):
    flags = "--apply-chat-template", "--enable-thinking"
    assert answers(results_of(*thinker, tmp_path, ["say"], *flags, "--max-new-tokens=30"), "say") == ["yes"]
    assert json.loads((tmp_path / "scores.json").read_text())["tasks"]["enable_thinking"] is True
    assert answers(results_of(*thinker, tmp_path, ["say"], *flags), "say") == [""]
    assert "1 of 1 texts end before their reasoning does" in capsys.readouterr().err


def test_thinking_is_refused_where_it_has_no_place(thinker, tmp_path):
    def error(task, *flags):
        arguments = thinker[0], "--include-path", thinker[1], "--tasks", task, "--enable-thinking", *flags
        return refusal(tmp_path / "scores.json", *arguments)

    tokenizer_with(TURNS, tmp_path / "plain")
    assert "has no effect without --apply-chat-template" in error("say")
    assert "no place to think" in error("pick", "--apply-chat-template")
    assert "needs a chat template with <think>" in error(
        "say", "--apply-chat-template", f"--tokenizer={tmp_path}/plain"
    )
