"""Nothing that a record holds is dropped, or added twice, without a word."""

import functools
import json

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from megatron_pp import cli
from megatron_pp.data.chat import Chat
from megatron_pp.data.chat_turns import Turns, render
from megatron_pp.data.notes import Notes
from megatron_pp.data.tokenizer import load_tokenizer
from tests.data.test_chat import (
    PROMPT,
    TURN,
    TWO_TURNS,
    each,
    save_jsonl,
    shown,
    tokenizer_with,
    tokens_and_masks,
    turns,
)
from tests.data.test_corpus import open_corpus
from tests.data.test_readers import save_parquet
from tests.data.test_text import documents_in, save_tokenizer
from tests.helpers import error_of

TOOLS = [{"name": "add"}]
SYSTEM = {"role": "system", "content": "s"}
WITH_CALLS = each(
    "<{{ m.role }}>{{ m.content }}{% for call in m.tool_calls %}[{{ call.function.name }} "
    "{{ call.function.arguments | tojson }}]{% endfor %}{{ eos_token }}"
)


def test_a_named_template_in_a_file_of_its_own_is_used_and_saved(tmp_path):
    folder = tmp_path / "tokenizer"
    reference = transformers.AutoTokenizer.from_pretrained(tokenizer_with(folder, ""))
    reference.chat_template = {"default": each(TURN), "tool_use": "{{ tools | tojson }}" + each(TURN)}
    reference.save_pretrained(folder)
    path = save_jsonl(tmp_path / "a.jsonl", [{"messages": TWO_TURNS, "tools": TOOLS}])
    open_corpus(path, tokenizer=str(folder), seq_len=64).tokenizer.save(tmp_path / "saved")
    for name in (folder, tmp_path / "saved"):
        assert documents_in(path, tokenizer=str(name)) == [reference.apply_chat_template(TWO_TURNS, TOOLS).input_ids]


@pytest.mark.parametrize(
    "response",
    [
        [{"from": "function_call", "value": '{"name": "add", "arguments": {"x": 1}}'}],
        [{"role": "assistant", "function_call": {"name": "add", "arguments": '{"x": 1}'}}],
        [
            {"role": "assistant", "content": ""},
            {"role": "tool_call", "content": '{"name": "add", "parameters": {"x": 1}}'},
        ],
    ],
)
def test_a_function_call_in_any_dialect_is_the_templates_tool_call(tmp_path, response):
    messages = [*turns("q"), *response, {"from": "observation", "value": "2"}, {"from": "gpt", "value": "a"}]
    path = save_jsonl(tmp_path / "a.jsonl", [{"conversations": messages}])
    assert shown(path, tokenizer=tokenizer_with(tmp_path / "tokenizer", WITH_CALLS + PROMPT)) == [
        '<user>q$<assistant>«[add {"x": 1}]$»<tool>2$<assistant>«a$»'
    ]


@pytest.mark.parametrize(
    "flag",
    [
        {"weight": 0},
        {"loss": False},
        {"train": "false"},
        {"Trainable": 0},
        {"masked": True},
        {"step_loss_mask": 0},
        {"loss_mask": 0},
    ],
)
def test_each_field_that_says_what_to_train_is_followed(tmp_path, flag):
    path = save_jsonl(tmp_path / "a.jsonl", [{"messages": [TWO_TURNS[0], TWO_TURNS[1] | flag, *TWO_TURNS[2:]]}])
    assert shown(path) == ["User:\nq\n\nAssistant:\na$User:\nr\n\nAssistant:\n«b$»"]


@pytest.mark.parametrize(
    ("field", "message"), [({"weight": 0.5}, "use 1 or true"), ({"train_detail": [1]}, "a part of")]
)
def test_one_that_cannot_be_followed_is_refused(tmp_path, field, message):
    path = save_jsonl(tmp_path / "a.jsonl", [{"messages": [TWO_TURNS[0], TWO_TURNS[1] | field]}])
    assert message in error_of(open_corpus, path)


def test_a_response_is_trained_after_the_system_prompt_that_it_will_be_given(tmp_path, caplog):
    only_until_answered = each(
        "{% if m.role == 'user' %}[{{ messages[0].content + ' ' if loop.last }}{{ m.content }}]"
        "{% elif m.role == 'assistant' %} {{ m.content }}{{ eos_token }}{% endif %}"
    )
    path = save_jsonl(tmp_path / "a.jsonl", [{"messages": [SYSTEM, *TWO_TURNS]}])
    found = shown(path, tokenizer=tokenizer_with(tmp_path / "tokenizer", only_until_answered))
    assert found == ["[s q]« a$»", "[q] a$[s r]« b$»"] and "leaves out" not in caplog.text


def test_a_records_own_template_variables_are_passed(tmp_path):
    path = save_jsonl(tmp_path / "a.jsonl", [{"messages": turns("q", "a"), "chat_template_kwargs": {"effort": "low"}}])
    tokenizer = tokenizer_with(tmp_path / "tokenizer", "{{ effort }}" + each(TURN) + PROMPT)
    assert shown(path, tokenizer=tokenizer) == ["low<user>q$\n<assistant>«a$»\n"]


TEXT_PART, THINKING_PART = {"type": "text", "text": "a"}, {"type": "thinking", "thinking": "hm"}
THINKS = TWO_TURNS[1] | {"reasoning_content": "hm"}
TWO_CALLS = {"role": "assistant", "tool_calls": [{"name": "add", "arguments": {"x": x}} for x in (1, 2)]}
LOSSY = each(
    "{% if m.role != 'system' %}<{{ m.role }}>{{ (m.content or '').split('</think>')[-1] }}"
    "{{ m.tool_calls[0] | tojson if m.tool_calls }}{{ eos_token }}{% endif %}"
)


@pytest.mark.parametrize(
    ("record", "name", "note"),
    [
        ({"messages": [SYSTEM, *TWO_TURNS]}, "system", "leaves out a message from 'system'"),
        ({"messages": TWO_TURNS, "tools": TOOLS}, "tools", "leaves out the tools"),
        ({"messages": TWO_TURNS, "documents": [{"text": "d"}]}, "documents", "leaves out the documents"),
        ({"messages": [*turns("q"), THINKS]}, "reasoning", "leaves out a response's reasoning"),
        ({"messages": [*turns("q"), THINKS, *TWO_TURNS[2:]]}, "reasoning", "leaves out a response's reasoning"),
        ({"messages": turns("q", "<think>4</think>4")}, "reasoning", "leaves out a response's reasoning"),
        ({"messages": turns([TEXT_PART], [THINKING_PART, TEXT_PART])}, "reasoning", "response's reasoning"),
        ({"question": "q", "reasoning": "Let me see.", "answer": "a"}, "reasoning", "response's reasoning"),
        ({"messages": [*turns("q"), TWO_CALLS]}, "tool_calls", "leaves out a tool call"),
        ({"messages": [*turns("q"), TWO_TURNS[1] | {"refusal": "no"}]}, "refusal", "the 'refusal' of a message"),
        ({"messages": [TWO_TURNS[0] | {"files": [{"text": "f"}]}, TWO_TURNS[1]]}, "files", "message from 'user'"),
        ({"messages": [TWO_TURNS[0] | {"weight": 1}, TWO_TURNS[1]]}, "weight", "only responses are trained on"),
        ({"messages": [*turns("q"), TWO_TURNS[1] | {"computeLoss": 0}]}, "computeloss", "looks like a loss flag"),
        ({"messages": [*turns("q"), TWO_TURNS[1] | {"mask": True}]}, "mask", "looks like a loss flag"),
        ({"messages": TWO_TURNS, "loss_mask": [0, 0, 0, 1]}, "loss_mask", "looks like a loss flag"),
        ({"messages": TWO_TURNS, "sample_weight": 0.5}, "sample_weight", "looks like a loss flag"),
        ({"messages": TWO_TURNS, "text": "A title"}, "messages", "both 'text' and 'messages'"),
    ],
)
def test_a_loss_is_refused_by_name_and_counted_once_it_is_allowed(tmp_path, caplog, record, name, note):
    tokenizer = tokenizer_with(tmp_path / "tokenizer", LOSSY)
    for path in (save_jsonl(tmp_path / "a.jsonl", [record] * 2), save_parquet(tmp_path / "a.parquet", [record] * 2)):
        caplog.clear()
        open_corpus(path, tokenizer=tokenizer, seq_len=256, allow_dropping=[name])
        (warning,) = caplog.messages
        assert note in warning and warning.endswith("(2 times)")
        error = error_of(functools.partial(open_corpus, path, tokenizer=tokenizer, allow_dropping=["other"]))
        assert note in error and f"data_cfg.allow_dropping=[other,{name}]" in error


@pytest.mark.parametrize(
    ("record", "note"),
    [
        ({"messages": [SYSTEM, *TWO_TURNS]}, "leaves out a message from 'system'"),
        ({"messages": TWO_TURNS[:3]}, "messages after the last response are left out"),
        ({"prompt": "q", "completion": "bad", "label": False}, "'label' is false"),
    ],
)
def test_what_is_left_out_is_counted_also_from_the_cache_and_after_preprocessing(tmp_path, caplog, record, note):
    path = save_jsonl(tmp_path / "a.jsonl", [record, {"messages": TWO_TURNS}, record])
    tokenizer = tokenizer_with(tmp_path / "tokenizer", LOSSY)
    options = "--tokenizer", tokenizer, f"--output={tmp_path / 'out'}", "--workers=1", "--allow-dropping=tools,system"
    cli.main(["preprocess", str(path), *options])
    for source in (path, path, tmp_path / "out"):
        caplog.clear()
        tokens_and_masks(source, tokenizer=tokenizer, allow_dropping=["system"])
        (warning,) = caplog.messages
        assert note in warning and warning.endswith("(2 times)")


def test_what_no_response_needs_is_no_loss(tmp_path, caplog):
    earlier = THINKS | {"weight": 0, "id": "m1", "tokens": 3}
    asked = [it | {"step_loss_mask": 1, "name": "Ann"} for it in turns("q", "r", roles=["user"])]
    record = {"messages": [asked[0], earlier, asked[1], TWO_TURNS[3]], "glossary": "g", "weight": 1, "reasoning": "on"}
    found = shown(save_jsonl(tmp_path / "a.jsonl", [record]), tokenizer=tokenizer_with(tmp_path / "tokenizer", LOSSY))
    assert found == ["<user>q$<assistant>a$<user>r$<assistant>«b$»"] and not caplog.messages


@pytest.mark.parametrize("text", ["a b", "<s> a b", "a b </s>", "<s>a b</s>\n"])
def test_a_text_gets_its_start_and_end_token_once(tmp_path, text):
    config = {"eos_token": "</s>", "bos_token": "<s>"}
    tokenizer = save_tokenizer(tmp_path / "tokenizer")
    (tmp_path / "tokenizer" / "tokenizer_config.json").write_text(json.dumps(config))
    assert documents_in(save_jsonl(tmp_path / "a.jsonl", [{"text": text}]), tokenizer=tokenizer) == [[0, 3, 4, 1]]


@pytest.mark.parametrize(
    ("template", "has_pattern"),
    [
        (each(TURN) + PROMPT, True),
        (each(TURN.replace("m.content", "m.content | trim")), True),
        (each(TURN.replace("m.content", "m.content.split('</think>')[-1] if not loop.last else m.content")), True),
        (each("{% generation %}" + TURN + "{% endgeneration %}"), True),
        (each("<{{ m.role }}>{{ m.content }}\n"), False),
        (each("{{ eos_token }}{{ m.role }}:{{ m.content }}"), True),
        (each(TURN.replace("m.content", "m.content * 2")), False),
    ],
)
def test_the_short_cut_for_plain_conversations_changes_nothing(tmp_path, template, has_pattern):
    ours = load_tokenizer(tokenizer_with(tmp_path, template)).chat_template
    contents = st.lists(st.sampled_from(["a", " ", "\n", "</think>", "<user>"]), max_size=3).map("".join)

    @given(st.lists(contents, min_size=4, max_size=4), st.sampled_from([[3], [1, 3]]))
    def compare(texts, responses):
        chat = Chat(turns(*texts), responses, {}, "", [])
        assert render(ours, chat, Notes()) == Turns(ours, chat).one_by_one(ours.text(chat, chat.messages), Notes())

    compare()
    assert bool(Turns(ours, Chat(TWO_TURNS, [1, 3], {}, "", [])).pattern()) == has_pattern
