"""Nothing that a record holds is dropped, or added twice, without a word."""

import functools
import json

import pyarrow
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from megatron_pp import cli
from megatron_pp.data.formats.notes import Notes
from megatron_pp.data.readers.chat import Chat
from megatron_pp.data.sft.response_spans import Turns, render
from megatron_pp.data.tokenize.tokenizer import load_tokenizer
from tests.data.test_corpus import open_corpus
from tests.data.test_readers import save_parquet
from tests.data.test_text import documents_in, save_tokenizer
from tests.helpers import error_of
from tests.sft.test_chat import (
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
        ({"messages": TWO_TURNS, "response": "final"}, "response", "'response' looks like a response"),
        ({"messages": TWO_TURNS[:3], "Answer": "final"}, "answer", "'Answer' looks like a response"),
        ({"messages": TWO_TURNS, "reasoning": "Let me see."}, "reasoning", "'reasoning' looks like reasoning"),
        ({"messages": TWO_TURNS, "context": "The text."}, "context", "looks like a part of the prompt"),
        ({"messages": TWO_TURNS, "images": ["cat.jpg"]}, "images", "'images' is not text"),
        ({"question": "q", "answer": "a", "image_url": "cat.jpg"}, "image_url", "'image_url' is not text"),
        ({"Question": "q", "Complex_CoT": "Let me see.", "Response": "a"}, "complex_cot", "looks like reasoning"),
        ({"question": "q", "choices": ["x", "y"], "answer": "B"}, "choices", "looks like a part of the prompt"),
        ({"prompt": turns("q"), "input": "2, 2", "completion": "a"}, "input", "looks like a part of the prompt"),
        ({"prompt": "q", "completion": "a", "label": 0}, "label", "may mark a bad response"),
    ],
)
def test_dropped_content_is_refused_by_name_and_counted_once_it_is_allowed(tmp_path, caplog, record, name, note):
    tokenizer = tokenizer_with(tmp_path / "tokenizer", LOSSY)
    for path in (save_jsonl(tmp_path / "a.jsonl", [record] * 2), save_parquet(tmp_path / "a.parquet", [record] * 2)):
        caplog.clear()
        open_corpus(path, tokenizer=tokenizer, seq_len=256, allow_dropping=[name])
        (warning,) = (it for it in caplog.messages if "after the last response" not in it)
        assert note in warning and warning.endswith("(2 times)")
        error = error_of(functools.partial(open_corpus, path, tokenizer=tokenizer, allow_dropping=["other"]))
        assert note in error and f"data_cfg.allow_dropping=[other,{name}]" in error


@pytest.mark.parametrize(
    ("record", "note"),
    [
        ({"messages": [SYSTEM, *TWO_TURNS]}, "leaves out a message from 'system'"),
        ({"messages": TWO_TURNS[:3]}, "messages after the last response are left out"),
        ({"prompt": "q", "completion": "bad", "label": False}, "'label' is false"),
        ({"messages": turns("q", "bad"), "kto_tag": False}, "'kto_tag' or 'label' is false"),
        ({"messages": turns("q", " ")}, "a response is empty"),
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


def test_what_no_response_needs_is_not_dropped_content(tmp_path, caplog):
    earlier = THINKS | {"weight": 0, "id": "m1", "tokens": 3}
    asked = [it | {"step_loss_mask": 1, "name": "Ann"} for it in turns("q", "r", roles=["user"])]
    record = {"messages": [asked[0], earlier, asked[1], TWO_TURNS[3]], "glossary": "g", "weight": 1, "reasoning": "on"}
    found = shown(save_jsonl(tmp_path / "a.jsonl", [record]), tokenizer=tokenizer_with(tmp_path / "tokenizer", LOSSY))
    assert found == ["<user>q$<assistant>a$<user>r$<assistant>«b$»"] and not caplog.messages


def test_a_copy_of_a_message_or_a_reference_answer_beside_a_chat_is_not_dropped_content(tmp_path, caplog):
    beside = {
        "instruction": "Why? ",
        "response": "So.",
        "solution": "other",
        "images": [],
        "reasoning_type": "deduction",
    }
    path = save_jsonl(tmp_path / "a.jsonl", [{"messages": turns("why?", "So."), "label": 3, **beside}])
    assert shown(path, tokenizer=tokenizer_with(tmp_path / "tokenizer", LOSSY)) == ["<user>why?$<assistant>«So.$»"]
    assert not caplog.messages


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("q", "«a$»<user>r$<assistant>«b$»"),
        ("r", "a$<user>r$<assistant>«b$»"),
        (TWO_TURNS[:3], "a$<user>r$<assistant>«b$»"),
    ],
)
def test_a_response_that_is_the_whole_conversation_does_not_repeat_its_prompt(tmp_path, prompt, expected):
    path = save_jsonl(tmp_path / "a.jsonl", [{"prompt": prompt, "chosen": turns("q", "a", "r", "b")}])
    found = shown(path, tokenizer=tokenizer_with(tmp_path / "tokenizer", LOSSY), response_key="chosen")
    assert found == [f"<user>q$<assistant>{expected}"]


def test_the_nulls_that_a_table_fills_into_calls_are_not_trained_on(tmp_path):
    def calling(**arguments):
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        return {"messages": [*turns("q"), {"role": "assistant", "content": "", "tool_calls": [call]}]}

    records, tokenizer = [calling(x=1), calling(y="z")], tokenizer_with(tmp_path / "tokenizer", LOSSY)
    filled = save_jsonl(tmp_path / "filled.jsonl", pyarrow.Table.from_pylist(records).to_pylist())
    assert '"y": null' in filled.read_text()
    clean = save_jsonl(tmp_path / "clean.jsonl", records)
    assert shown(filled, tokenizer=tokenizer) == shown(clean, tokenizer=tokenizer)
    assert '"y": null' in shown(save_jsonl(tmp_path / "meant.jsonl", [calling(y=None)]), tokenizer=tokenizer)[0]


def test_a_bare_function_gets_a_type_only_if_the_template_needs_one(tmp_path):
    path = save_jsonl(tmp_path / "a.jsonl", [{"messages": turns("q", "a"), "tools": '[{"name": "add"}]'}])
    for folder, name in (("typed", "tools[0].function.name"), ("bare", "tools[0].name")):
        tokenizer = tokenizer_with(tmp_path / folder, "{{ " + name + " if tools }}" + LOSSY)
        assert shown(path, tokenizer=tokenizer) == ["add<user>q$<assistant>«a$»"]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": turns("q"), "completion": "final"}, "set data_cfg.prompt_key and data_cfg.response_key"),
        ({"messages": [*turns("q"), TWO_TURNS[1] | {"weight": 0}]}, "a loss flag leaves no assistant message"),
        ({"messages": str(TWO_TURNS)}, "printed as Python"),
        ({"messages": {"0": TWO_TURNS}}, "orient='records'"),
        ({"data": [{"messages": TWO_TURNS}]}, "'data' seems to hold the records"),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, "is a preference pair"),
    ],
)
def test_a_record_of_another_shape_is_refused_by_its_cause(tmp_path, record, cause):
    assert cause in error_of(documents_in, save_jsonl(tmp_path / "a.jsonl", [record]))


@pytest.mark.parametrize(("first", "second"), [(LOSSY, None), (LOSSY, "-" + LOSSY), (None, LOSSY)])
def test_preprocessed_chats_are_refused_under_another_template(tmp_path, caplog, first, second):
    made_with, other = (
        tokenizer_with(tmp_path / name, template) if template else "bytes"
        for name, template in (("first", first), ("second", second))
    )
    path, out = save_jsonl(tmp_path / "a.jsonl", [{"messages": TWO_TURNS}] * 4), tmp_path / "out"
    cli.main(["preprocess", str(path), f"--tokenizer={made_with}", f"--output={out}", "--workers=1"])
    open_corpus(out, tokenizer=made_with, seq_len=64)
    error = error_of(functools.partial(open_corpus, out, tokenizer=other, seq_len=64))
    assert f"set data_cfg.tokenizer={made_with}" in error
    open_corpus(out, tokenizer=other, seq_len=64, allow_dropping=["template"])
    assert any("its export, lacks" in message for message in caplog.messages)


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
def test_the_fast_path_for_plain_conversations_changes_nothing(tmp_path, template, has_pattern):
    ours = load_tokenizer(tokenizer_with(tmp_path, template)).chat_template
    contents = st.lists(st.sampled_from(["a", " ", "\n", "</think>", "<user>"]), max_size=3).map("".join)

    @given(st.lists(contents, min_size=4, max_size=4), st.sampled_from([[3], [1, 3]]))
    def compare(texts, responses):
        chat = Chat(turns(*texts), responses, {}, "", [])
        assert render(ours, chat, Notes()) == Turns(ours, chat).one_by_one(ours.text(chat, chat.messages), Notes())

    compare()
    assert bool(Turns(ours, Chat(TWO_TURNS, [1, 3], {}, "", [])).pattern()) == has_pattern
