"""lm-eval's own Hugging Face model, on an export, gives the expected values."""

import json
import sys
from unittest import mock

import pytest
import tokenizers
import torch
import yaml

from megatron_pp import PackedModel, cli
from megatron_pp.evaluation.chosen_logits import read_chosen_logits
from megatron_pp.evaluation.request_packing import fill_rows
from megatron_pp.utils import torch_internals
from tests.evaluation.runs import ANIMALS, evaluate, refusal, scores_of, train_on_text, write_records, write_text
from tests.helpers import random_batch, tiny_model

TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}: {{ m.content }}\n{% endfor %}a:"
PROMPT = {"doc_to_text": "{{before}}the {{animal}} likes", "doc_to_target": "food"}
WRITING = PROMPT | {"output_type": "generate_until", "metric_list": [{"metric": "exact_match"}]}
TASKS = {
    "choice": PROMPT | {"output_type": "multiple_choice", "doc_to_choice": list(ANIMALS.values())},
    # Its answers differ only in their last byte, and share one pass.
    "letter": PROMPT | {"output_type": "multiple_choice", "doc_to_choice": list("mbr"), "doc_to_target": "{{food[0]}}"},
    "no_context": {
        "output_type": "loglikelihood",
        "doc_to_text": "",
        "doc_to_target": "the {{animal}}",
        "metric_list": [{"metric": "acc"}],
    },
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{before}}{{food}}"},
    "write": WRITING | {"generation_kwargs": {"until": ["."], "max_gen_toks": 7}},
    "write_to_the_end": WRITING | {"generation_kwargs": {"until": ["never"], "max_gen_toks": 10}},
}
OTHER_TASKS = {
    "sampled": WRITING
    | {"repeats": 3, "generation_kwargs": {"do_sample": True, "temperature": 3, "top_p": 0.9, "max_gen_toks": 4}},
    "beams": WRITING | {"generation_kwargs": {"num_beams": 4}},
    "long": WRITING | {"generation_kwargs": {"max_gen_toks": 48}},
    "no_examples": TASKS["choice"] | {"num_fewshot": 0},
    "typo": TASKS["choice"] | {"doc_to_text": "{{animol}}"},
}
COMPILED = "compile.backend=eager"


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    befores = "", "the bee likes rosé.\nthe cat likes milk.\n" * 4  # the second is longer than a sequence
    records = [{"before": before, "animal": it, "food": food} for before in befores for it, food in ANIMALS.items()]
    files = {"data_files": {"test": str(write_records(folder / "docs.jsonl", records))}, "cache_dir": str(folder)}
    for name, task in (TASKS | OTHER_TASKS).items():
        config = {"task": name, "dataset_path": "json", "dataset_kwargs": files, "test_split": "test", **task}
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(config))
    group = {"group": "both", "task": ["choice", "letter"], "aggregate_metric_list": [{"metric": "acc"}]}
    (folder / "both.yaml").write_text(yaml.safe_dump(group))
    with_examples = group | {"group": "with_examples", "task": [{"task": "choice", "num_fewshot": 1}]}
    (folder / "with_examples.yaml").write_text(yaml.safe_dump(with_examples))
    (folder / "nested.yaml").write_text(yaml.safe_dump({"group": "nested", "task": ["both", "with_examples"]}))
    return folder


@pytest.fixture(scope="module")
def byte_run(tmp_path_factory):
    return train_on_text(tmp_path_factory.mktemp("bytes"), "train_iters=50", "eval_interval=0")[0]


@pytest.fixture(scope="module")
def lora_run(tmp_path_factory):
    """Returns a LoRA run of a model with experts, whose tokenizer merges bytes, adds a BOS and has a chat template."""
    folder, tuned = tmp_path_factory.mktemp("bos"), tmp_path_factory.mktemp("lora")
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    texts = [json.loads(line)["text"] for line in write_text(folder / "text.jsonl").read_text().splitlines()]
    tokenizer.train_from_iterator(texts, vocab_size=267, special_tokens=["<s>", "</s>"], show_progress=False)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": TEMPLATE}))
    model = "moe.num_experts=4", "tie_embeddings=true", "eval_interval=0", f"tokenizer={folder}/tokenizer.json"
    base, _ = train_on_text(folder, *model, "train_iters=30")
    return train_on_text(tuned, *model, "train_iters=4", "lora.rank=2", f"init_from={base}")[0]


def by_lm_eval(run, tasks, names, of_the_model=None, **options):
    from lm_eval import evaluator
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    if not (export := run.with_name("export")).exists():
        cli.main(["export", str(run), str(export), "--allow-wrong-serving"])  # SGLang ties no Mixtral's head
    manager = TaskManager(include_path=tasks, include_defaults=False)
    # The second patch spares the seconds in which it lists this machine's packages.
    with mock.patch("datasets.config.HF_HUB_OFFLINE", True), mock.patch.object(evaluator, "add_env_info"):
        model = HFLM(str(export), device="cpu", **of_the_model or {})
        return evaluator.simple_evaluate(model, tasks=names, task_manager=manager, **options)


def flattened(value):
    return [leaf for item in value for leaf in flattened(item)] if isinstance(value, list | tuple) else [value]


def answers(results, name):
    return flattened([sample["resps"] for sample in results["samples"][name]])


def near(value):
    return pytest.approx(value, rel=1e-4, abs=1e-4) if isinstance(value, float) else value


def assert_same_results(found, expected):
    assert found["results"].keys() == expected["results"].keys()
    for name, scores in expected["results"].items():
        assert found["results"][name] == {key: near(value) for key, value in scores.items()}
    for name in expected["samples"]:
        assert answers(found, name) == list(map(near, answers(expected, name)))


def results_of(run, tasks, tmp_path, names, *more, **job):
    arguments = run, "--tasks", ",".join(names), "--include-path", tasks, "--log-samples", *more
    return scores_of(tmp_path, *arguments, **job)["tasks"]


def test_scores_are_those_of_the_export_alone_and_in_parallel_with_no_second_graph(byte_run, tasks, tmp_path, ranks):
    names = ["both", *list(TASKS)[2:]]
    expected = by_lm_eval(byte_run, tasks, names)
    # The model has learnt enough for greedy and other answers, and for each way in which a text can end.
    assert {True, False} <= set(answers(expected, "choice")[1::2])
    assert " milk" in answers(expected, "write") and any("\n" in it for it in answers(expected, "write_to_the_end"))
    assert_same_results(results_of(byte_run, tasks, tmp_path, names), expected)

    arguments = byte_run, "--tasks", ",".join(names), "--include-path", tasks, "--log-samples"
    on_ranks = ranks.run(4, graphs_and_output, tmp_path / "split.json", *arguments, "pp=2", "tp=2", COMPILED)
    assert_same_results(json.loads((tmp_path / "split.json").read_text())["tasks"], expected)
    assert [graphs for graphs, _ in on_ranks] == [1] * 4
    rows = [line.split() for line in on_ranks[0][1].splitlines()]
    assert ["choice", "0", "8", "acc", f"{expected['results']['choice']['acc,none']:.4f}"] in [row[:5] for row in rows]
    assert [printed for _, printed in on_ranks[1:]] == [""] * 3


def graphs_and_output(*arguments):
    with mock.patch.object(torch_internals, "compile_graph", wraps=torch_internals.compile_graph) as compiling:
        printed = evaluate(*arguments)
    return compiling.call_count, printed


def test_scores_of_an_adapter_on_experts_with_a_bos_are_those_of_the_export(lora_run, tasks, tmp_path, ranks):
    expected = by_lm_eval(lora_run, tasks, list(TASKS))
    assert_same_results(results_of(lora_run, tasks, tmp_path, TASKS, COMPILED), expected)
    layout = "cp=2", "ep=4", "zero=3", "micro_batch_size=3"
    assert_same_results(results_of(lora_run, tasks, tmp_path, TASKS, *layout, ranks=ranks, world_size=4), expected)


def test_examples_a_limit_and_a_chat_template_act_as_in_lm_eval(lora_run, tasks, tmp_path):
    names = ["choice", "write"]
    expected = by_lm_eval(lora_run, tasks, names, num_fewshot=1, limit=3, apply_chat_template=True)
    assert expected["samples"]["write"][0]["arguments"][0][0].count("u: ") == 2
    # Its rows begin shorter than the requests, and grow to the length that the run had.
    flags = "--num-fewshot=1", "--limit=3", "--apply-chat-template", "seq_len=8"
    assert_same_results(results_of(lora_run, tasks, tmp_path, names, *flags), expected)


def test_sampled_texts_differ_from_each_other_and_not_between_layouts(byte_run, tasks, tmp_path, ranks):
    def texts(*layout, **job):
        return answers(results_of(byte_run, tasks, tmp_path, ["sampled"], "--limit=3", *layout, **job), "sampled")

    alone = texts()
    assert len(set(alone[:3])) == 3
    assert texts(ranks=ranks, world_size=2) == alone == texts("pp=2", "micro_batch_size=1", ranks=ranks, world_size=4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["beams"], "the task beams sets generation_kwargs.num_beams=4"),
        (["long"], "the task long writes up to 48 tokens"),
        (["choice", "--max-length=3"], "is longer than the 3 that the model is given"),
        (["typo"], "typo.yaml failed"),
        (["absent.yaml"], "cannot read the task file absent.yaml"),
        (["choice", "--include-path=absent"], "--include-path absent is not a folder"),
        (["choice", "--apply-chat-template"], "needs a tokenizer that has one"),
        (["choice", "--limit=1.5"], "--limit 1.5 is out of range"),
        (["choice", "--limit=1e300"], "--limit 1e+300 is out of range"),
        (["choice", "--num-fewshot=1000000000"], "it must be from 0 to 100,000"),
        (["choice", "--max-length=1000000000"], "it must be from 1 to 16,777,216"),
        (["write", "--max-new-tokens=1000000000"], "it must be from 1 to 16,777,216"),
        (["choice", "--max-new-tokens=5"], "--max-new-tokens has no effect on choice"),
        (["no_examples", "--num-fewshot=2"], "--num-fewshot has no effect on no_examples"),
        (["both,with_examples"], "choice has other settings in the group with_examples than in the group both"),
        (["with_examples,choice"], "choice has other settings in --tasks choice than in the group with_examples"),
        (["nested"], "choice has other settings in the group with_examples than in the group both"),
        (["choice", "text_key=body"], "`eval` with --tasks has no use for data_cfg.text_key"),
    ],
)
def test_a_task_that_cannot_be_scored_is_one_error(byte_run, tasks, tmp_path, arguments, message):
    error = refusal(tmp_path / "scores.json", byte_run, "--include-path", tasks, "--tasks", *arguments)
    assert message in error and error.count("\n") == 1


def test_a_task_that_is_named_twice_with_one_meaning_is_scored(byte_run, tasks, tmp_path):
    alone, twice = (results_of(byte_run, tasks, tmp_path, names) for names in (["both"], ["both", "choice"]))
    assert twice["results"] == alone["results"]


def test_an_unknown_task_and_a_broken_file_are_named(byte_run, tasks, tmp_path):
    from lm_eval.tasks import TaskManager

    arguments = tmp_path / "scores.json", byte_run, "--tasks", "choise", "--include-path", tasks
    manager = TaskManager(include_path=tasks, include_defaults=False)  # listing lm-eval's own takes ten seconds
    with mock.patch("megatron_pp.evaluation.tasks.TaskManager", return_value=manager):
        assert "names choise, which lm-eval does not know; did you mean choice?" in refusal(*arguments)
    (tmp_path / "broken.yaml").write_text("task: [choise")
    assert f"cannot read the task file {tmp_path}/broken.yaml" in refusal(*arguments, "--include-path", tmp_path)


def test_a_missing_lm_eval_is_named(byte_run, tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "megatron_pp.evaluation.tasks", raising=False)
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    assert "run `pip install 'lm-eval" in refusal(tmp_path / "scores.json", byte_run, "--tasks", "choice")


def test_a_fault_that_only_rank_0_meets_ends_all_ranks(byte_run, tasks, tmp_path, ranks):
    arguments = byte_run, "--include-path", tasks, "--tasks", "choice,beams", "pp=2"
    first, second = ranks.run(2, refusal, tmp_path / "scores.json", *arguments)
    assert "num_beams=4" in first and not second


def test_requests_fill_rows_without_a_gap_where_they_can():
    assert fill_rows([2, 5, 3, 8, 6], 8) == [[3], [4, 0], [1, 2]]


def test_the_head_sees_only_as_many_positions_as_the_fullest_row_wants():
    model, batch, seen = PackedModel(tiny_model(num_layers=1)), random_batch(0), []
    wanted = torch.zeros(2, 16, dtype=torch.bool)
    wanted[0, [3, 9, 15]] = wanted[1, 4] = True
    model.stages[0].module.head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[1]))
    (chosen,) = read_chosen_logits(model, [batch | {"wanted": wanted}], lambda logits, _: logits)
    torch.testing.assert_close(chosen, model.forward([batch])[0][wanted])
    assert seen == [3, 16]
