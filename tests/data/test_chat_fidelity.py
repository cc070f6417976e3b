"""Nothing that a record holds is dropped, or added twice, without a word."""

import json

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from megatron_pp import cli
from megatron_pp.data.chat import Chat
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
    "flag", [{"weight": 0}, {"loss": False}, {"train": "false"}, {"Trainable": 0}, {"masked": True}]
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


@pytest.mark.parametrize(
    ("record", "note"),
    [
        ({"messages": [SYSTEM, *TWO_TURNS]}, "leaves out the content of a message from 'system'"),
        ({"messages": TWO_TURNS, "tools": TOOLS}, "leaves out the tools"),
        ({"messages": [*turns("q"), TWO_TURNS[1] | {"reasoning_content": "hm"}]}, "leaves out the reasoning_content"),
        ({"messages": TWO_TURNS[:3]}, "messages after the last response are left out"),
        ({"messages": [TWO_TURNS[0] | {"weight": 1}, TWO_TURNS[1]]}, "only responses are trained on"),
        ({"prompt": "q", "completion": "bad", "label": False}, "'label' is false"),
    ],
)
def test_what_is_left_out_is_counted_also_from_the_cache_and_after_preprocessing(tmp_path, caplog, record, note):
    path = save_jsonl(tmp_path / "a.jsonl", [record, {"messages": TWO_TURNS}, record])
    tokenizer = tokenizer_with(tmp_path / "tokenizer", each("{% if m.role != 'system' %}" + TURN + "{% endif %}"))
    cli.main(["preprocess", str(path), "--tokenizer", tokenizer, f"--output={tmp_path / 'out'}", "--workers=1"])
    for source in (path, path, tmp_path / "out"):
        caplog.clear()
        tokens_and_masks(source, tokenizer=tokenizer)
        (warning,) = caplog.messages
        assert note in warning and warning.endswith("(2 times)")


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
        (each(TURN.replace("m.content", "m.content * 2")), False),
    ],
)
def test_the_short_cut_for_plain_conversations_changes_nothing(tmp_path, template, has_pattern):
    ours = load_tokenizer(tokenizer_with(tmp_path, template)).chat_template
    contents = st.lists(st.sampled_from(["a", " ", "\n", "</think>", "<user>"]), max_size=3).map("".join)

    @given(st.lists(contents, min_size=4, max_size=4), st.sampled_from([[3], [1, 3]]))
    def compare(texts, responses):
        chat = Chat(turns(*texts), responses, {}, "", [])
        assert ours.render(chat, Notes()) == ours._turn_by_turn(chat, ours._text(chat, chat.messages), Notes())

    compare()
    assert bool(ours._pattern(Chat(TWO_TURNS, [1, 3], {}, "", []))) == has_pattern
