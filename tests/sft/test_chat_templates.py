"""A template gets what transformers would give it, and every response is trained up to the token that ends its turn."""

import datetime
import itertools
import json

import pytest

from megatron_pp import cli, read_preference_pairs
from megatron_pp.config import data as data_config
from megatron_pp.data.tokenize.tokenizer import load_tokenizer
from tests.data.test_corpus import open_corpus
from tests.data.test_readers import save_parquet
from tests.helpers import error_of, run, tiny_experiment
from tests.sft.published_templates import save_byte_tokenizer
from tests.sft.test_chat import TWO_TURNS, each, save_jsonl, tokens_and_masks, turns

CALLS = "{% for call in m.tool_calls or [] %}[{{ call.function.name }} ARGUMENTS]{% endfor %}"
CLOSED = "{{ bos_token }}" + each("<|{{ m.role }}|>{{ m.content }}EXTRA<|end|>")
CLOSED += "{{ '<|assistant|>' if add_generation_prompt }}"
PLAIN = CLOSED.replace("EXTRA", "")
OPEN = PLAIN.replace("<|end|>", CALLS.replace("ARGUMENTS", "{{ call.function.arguments | tojson }}"))
CHANNELS = each(
    "{% if m.role != 'assistant' %}<|user|>{{ m.content }}<|end|>{% else %}<|assistant|>{% generation %}"
    "{% set is_last = loop.last and not add_generation_prompt %}"
    "{{ m.thinking + '<|end|>' if m.thinking and is_last }}{{ m.content }}{{ eos_token if is_last else '<|end|>' }}"
    "{% endgeneration %}{% endif %}"
)
SPEAKERS = "{# <|user|> <|assistant|> <|tool|> <|environment|> #}"


def calling(arguments):
    call = {"type": "function", "function": {"name": "add", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


class Chats:
    """Tokenizes records with a template of the test's own."""

    def __init__(self, folder, template):
        self.folder = folder
        self.tokenizer = str(folder / "tokenizer")
        self.theirs = save_byte_tokenizer(self.tokenizer, template and SPEAKERS + template, "<s>", ["</s>"])

    def shown(self, record, save=save_jsonl, **settings):
        """Returns each document as text, with «the targets» marked."""
        self.path = save(self.folder / ("a.jsonl" if save is save_jsonl else "a.parquet"), [record])
        return [self.marked(*it) for it in tokens_and_masks(self.path, tokenizer=self.tokenizer, **settings)]

    def marked(self, ids, mask):
        runs = itertools.groupby(zip(ids, mask, strict=True), lambda pair: pair[1])
        return "".join(("«{}»" if on else "{}").format(self.theirs.decode([it for it, _ in run])) for on, run in runs)

    def stops(self):
        stop_ids = open_corpus(self.path, tokenizer=self.tokenizer, seq_len=256).chat_format.stop_ids
        return set(self.theirs.convert_ids_to_tokens(list(stop_ids)))


def test_a_turn_that_the_next_speaker_ends_is_trained_up_to_that_mark(tmp_path):
    chats = Chats(tmp_path, OPEN)
    messages = [*turns("q"), calling({"x": 1}), {"role": "tool", "content": "2"}, *TWO_TURNS[1:]]
    assert chats.shown({"messages": messages}) == [
        '<s><|user|>q<|assistant|>«[add {"x": 1}]<|tool|>»2<|assistant|>«a<|user|>»r<|assistant|>«b<|user|>»'
    ]
    assert chats.stops() == {"<|user|>", "<|tool|>"}


def test_the_token_that_closes_reasoning_and_earlier_turns_is_no_stop(tmp_path):
    chats = Chats(tmp_path, CHANNELS)
    assert chats.shown({"messages": [*TWO_TURNS[:3], TWO_TURNS[3] | {"thinking": "hm"}]}) == [
        "<|user|>q<|end|><|assistant|>«a</s>»",
        "<|user|>q<|end|><|assistant|>a<|end|><|user|>r<|end|><|assistant|>«hm<|end|>b</s>»",
    ]
    assert chats.stops() == {"</s>"}


def test_a_generation_prompt_that_always_follows_is_neither_target_nor_stop(tmp_path):
    chats = Chats(tmp_path, PLAIN.replace(" if add_generation_prompt", ""))
    assert chats.shown({"messages": turns("q", "a")}) == ["<s><|user|>q<|end|><|assistant|>«a<|end|>»<|assistant|>"]
    assert chats.stops() == {"<|end|>"}


def test_the_space_between_a_prompt_and_its_answer_is_trained_on(tmp_path):
    chats = Chats(tmp_path, each("{{ '[' + m.content + ']' if m.role == 'user' else ' ' + m.content + eos_token }}"))
    assert chats.shown({"messages": TWO_TURNS}) == ["[q]« a</s>»[r]« b</s>»"]


def test_a_rendered_prompt_is_known_by_marks_that_are_no_tokens_too(tmp_path):
    turn = "{{ '[Q] ' + m.content + ' [/Q]' if m.role == 'user' else m.content + eos_token }}"
    chats = Chats(tmp_path, "{{ bos_token }}" + each(turn))
    for prompt in ("q", "[Q] q [/Q]", "<s>[Q] q [/Q]"):
        assert chats.shown({"prompt": prompt, "response": "a"}) == ["<s>[Q] q [/Q]«a</s>»"]


def test_a_generation_block_that_leaves_reasoning_untrained_is_refused(tmp_path):
    template = each("<|{{ m.role }}|>{{ m.thinking }}{% generation %}{{ m.content }}<|end|>{% endgeneration %}")
    chats, record = Chats(tmp_path, template), {"messages": [*turns("q"), TWO_TURNS[1] | {"thinking": "hm"}]}
    assert "reasoning from its generation block" in error_of(chats.shown, record)
    assert chats.shown(record, allow_dropping=["reasoning"]) == ["<|user|>q<|end|><|assistant|>hm«a<|end|>»"]


@pytest.mark.parametrize(
    ("expression", "arguments", "expected"),
    [
        ("'' + call.function.arguments", '{"x":1}', '{"x":1}'),
        ("'' + call.function.arguments", {"x": 1}, '{"x": 1}'),
        ("call.function.arguments", {"x": "é"}, '{"x": "é"}'),
        ("call.function.arguments | tojson", '{"x":1}', '{"x": 1}'),
        ("call.function.arguments | tojson", "", "{}"),
        ("call.function.arguments.values() | join", '{"x":1}', "1"),
        ("call.function.arguments.values() | join if call.function.arguments is mapping", '{"x":"y"}', "y"),
    ],
)
def test_tool_arguments_stay_as_they_are_unless_the_template_needs_the_other_form(
    tmp_path, expression, arguments, expected
):
    chats = Chats(tmp_path, CLOSED.replace("EXTRA", CALLS.replace("ARGUMENTS", "{{ " + expression + " }}")))
    (document,) = chats.shown({"messages": [*turns("q"), calling(arguments)]})
    assert document.endswith(f"«[add {expected}]<|end|>»")


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("m.content | map(attribute='text') | join('+')", "a+b"),
        ("m.content", "ab"),
        ("'' + m.content", "ab"),
        ("m.content if m.content is string", "ab"),
    ],
)
def test_parts_of_a_content_are_joined_only_for_a_template_that_cannot_take_them(tmp_path, expression, expected):
    parts = [{"type": "text", "text": text} for text in "ab"]
    (document,) = Chats(tmp_path, PLAIN.replace("m.content", expression)).shown({"messages": turns(parts, parts)})
    assert document == f"<s><|user|>{expected}<|end|><|assistant|>«{expected}<|end|>»"


def test_fields_and_roles_that_only_the_template_knows_reach_it(tmp_path):
    chats = Chats(tmp_path, CLOSED.replace("EXTRA", "{{ m.function_calls }}{{ '!' if m.role == 'judge' }}"))
    messages = [
        {"role": "user", "content": "q", "function_calls": None},
        {"role": "assistant", "content": None, "function_calls": "add(x=1)"},
        {"role": "environment", "content": "2"},
        {"role": "judge", "content": "good"},
        {"role": "assistant", "content": "a"},
    ]
    (document,) = chats.shown({"messages": messages})
    assert document.count("«") == 2 and "«add(x=1)<|end|>»" in document
    assert document.replace("«", "").replace("»", "") == chats.theirs.apply_chat_template(messages, tokenize=False)


@pytest.mark.parametrize("save", [save_jsonl, save_parquet])
@pytest.mark.parametrize("value", [False, "False"])
def test_a_column_that_the_template_reads_is_its_variable(tmp_path, save, value):
    default = "{% if enable_thinking is not defined %}{% set enable_thinking = true %}{% endif %}"
    chats = Chats(tmp_path, default + "{{ 'quick' if enable_thinking is false }}{{ effort }}" + PLAIN)
    record = {"messages": turns("q", "a"), "Enable_Thinking": value, "effort": "!", "padding": "unread"}
    assert chats.shown(record, save) == ["quick!<s><|user|>q<|end|><|assistant|>«a<|end|>»"]


DATED = (
    "\n{% macro day() %}{{ strftime_now('%d %b ' + '%Y, 100%%') if strftime_now is defined }}{% endmacro %}{{ day() }}"
    + PLAIN
)


def test_a_template_prints_todays_date_or_the_one_that_is_set(tmp_path):
    chats, messages = Chats(tmp_path, DATED), turns("q", "a")
    before = chats.theirs.apply_chat_template(messages, tokenize=False)
    (document,) = chats.shown({"messages": messages})
    after = chats.theirs.apply_chat_template(messages, tokenize=False)  # midnight may have passed
    assert document.replace("«", "").replace("»", "") in (before, after)
    assert chats.shown({"messages": messages}, template_date="2024-07-26")[0].startswith("26 Jul 2024, 100%<s>")
    assert "write it as 2026-01-31" in error_of(data_config.DataConfig(template_date="Monday").validate)


def test_a_run_keeps_its_date_and_data_shows_what_it_trains_on(tmp_path, monkeypatch, capsys):
    chats = Chats(tmp_path, DATED)
    path = save_jsonl(tmp_path / "a.jsonl", [{"messages": turns(f"q{n}", f"é{n}")} for n in range(8)])
    settings = f"tokenizer={chats.tokenizer}", "vocab_size=300", "seq_len=48", "val_fraction=0", "train_iters=2"
    settings += "num_layers=1", "micro_batch_size=8"

    settings += (f"validation.held={save_jsonl(tmp_path / 'held.jsonl', [{'messages': turns('r', 'b')}])}",)

    def on(day, folder, *more):
        today = type("date", (datetime.date,), {"today": staticmethod(lambda: datetime.date(2025, 3, day))})
        monkeypatch.setattr(data_config, "datetime", type("datetime", (), {"date": today}))
        return [line["loss"] for line in run(tiny_experiment(path, tmp_path / folder, *settings, *more))]

    on(1, "stopped", "exit_at_iter=1")
    assert on(1, "unbroken") == on(2, "stopped") != on(2, "later")
    for step in (1, 2):
        capsys.readouterr()
        cli.main(["data", str(tmp_path / "stopped"), f"--step={step}"])
        text = capsys.readouterr().out
        assert "those in ⟦⟧ are trained on\n01 Mar 2025, 100%<s><|user|>q" in text
        assert any(f"q{n}<|end|><|assistant|>⟦é{n}<|end|>⟧\n" in text for n in range(8))
    scored = f"--output={tmp_path / 'scores.json'}"
    monkeypatch.undo()
    cli.main(["eval", str(tmp_path / "stopped"), scored])  # it refuses a named set whose tokens have changed


def test_a_control_token_that_the_tokenizer_would_spell_out_is_refused(tmp_path):
    chats = Chats(tmp_path, PLAIN)
    if not hasattr(chats.theirs, "sanitize_control_tokens"):
        pytest.skip("this transformers encodes every control token as one")
    config = tmp_path / "tokenizer" / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"sanitize_control_tokens": True}))
    assert chats.shown({"messages": turns("q", "a")})
    assert "sanitize_control_tokens" in error_of(chats.shown, {"messages": turns("What is <|end|>?", "a")})


ASKED, CHOSEN, REJECTED = turns("q"), TWO_TURNS[1], TWO_TURNS[3]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "q", "chosen": "a", "rejected": "b"},
        {"Question": "q", "Chosen": "a", "Rejected": "b"},
        {"prompt": ASKED, "chosen": [CHOSEN], "rejected": [REJECTED]},
        {"chosen": [*ASKED, CHOSEN], "rejected": [*ASKED, REJECTED]},
        {"prompt": "q", "chosen": [*ASKED, CHOSEN], "rejected": [*ASKED, REJECTED], "messages": [*ASKED, CHOSEN]},
        {"conversations": [{"from": "human", "value": "q"}]}
        | {"chosen": {"from": "gpt", "value": "a"}, "rejected": {"from": "gpt", "value": "b"}},
        {"prompt": "<s><|user|>q<|end|><|assistant|>", "chosen": "a<|end|>", "rejected": "b"},
        {"prompt": "<|user|>q<|end|><|assistant|>", "chosen": "a", "rejected": "b</s>"},
    ],
)
@pytest.mark.parametrize("save", [save_jsonl, save_parquet])
def test_a_preference_pair_in_any_shape_gets_the_template_once(tmp_path, record, save):
    chats = Chats(tmp_path, PLAIN)
    path = save(tmp_path / ("a.jsonl" if save is save_jsonl else "a.parquet"), [record])
    ((_, *sides),), chat_format = read_preference_pairs(str(path), load_tokenizer(chats.tokenizer))
    for (document,), response in zip(sides, (CHOSEN, REJECTED), strict=True):
        ids = chats.theirs.apply_chat_template([*ASKED, response], return_dict=False)
        assert document == {"input_ids": ids[:-1], "targets": [-100] * (len(ids) - 3) + ids[-2:]}
    assert chat_format.stop_ids == {ids[-1]}


def test_a_rendered_preference_pair_keeps_one_start_and_end_token_without_a_template(tmp_path):
    chats = Chats(tmp_path, None)
    record = {"prompt": "<s>q ", "chosen": "a</s>", "rejected": "b"}
    ((_, (chosen,), _),), _ = read_preference_pairs([record], load_tokenizer(chats.tokenizer))
    assert chats.theirs.decode([*chosen["input_ids"], chosen["targets"][-1]]) == "<s>q a</s>"


def test_a_preference_pair_is_refused_for_dropped_content_as_other_chats_are(tmp_path):
    tokenizer = load_tokenizer(Chats(tmp_path, PLAIN).tokenizer)
    record = {"prompt": ASKED, "chosen": [CHOSEN | {"thinking": "hm"}], "rejected": [REJECTED]}
    assert "data_cfg.source.allow_dropping=[reasoning]" in error_of(read_preference_pairs, [record], tokenizer)
    assert len(read_preference_pairs([record], tokenizer, ["reasoning"])[0]) == 1
