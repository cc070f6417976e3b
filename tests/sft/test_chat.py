import itertools
import json
import re

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from megatron_pp import DataConfig, DataError, PackedModel
from megatron_pp.data.loader.blended_dataset import Corpus, PlannedPhase
from megatron_pp.data.loader.loader_state import LoaderState
from megatron_pp.data.tokenize.tokenizer import ByteTokenizer, load_tokenizer
from megatron_pp.distributed.mesh import Mesh
from tests.data.test_corpus import open_corpus
from tests.data.test_readers import save_parquet
from tests.helpers import PP2, assert_same_curve, error_of, run, tiny_experiment

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
END = "<|endoftext|>"
TURN = "<{{ m.role }}>{{ m.content }}{{ eos_token }}\n"
PROMPT = "{% if add_generation_prompt %}<assistant>{% endif %}"


def turns(*contents, roles=("user", "assistant"), keys=("role", "content")):
    return [dict(zip(keys, turn, strict=True)) for turn in zip(itertools.cycle(roles), contents)]


def save_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def tokenizer_with(folder, template):
    folder.mkdir(exist_ok=True)
    ByteTokenizer().save(folder)
    (folder / "chat_template.jinja").write_text(template)
    return str(folder)


def each(turn):
    return "{% for m in messages %}" + turn + "{% endfor %}"


def tokens_and_masks(path, **settings):
    (stream,) = open_corpus(path, seq_len=4096, **settings).streams
    spans = itertools.pairwise(stream.document_starts(0, stream.num_documents + 1))
    return [(stream.read(*span).tolist(), stream.read_mask(*span).tolist()) for span in spans]


def shown(path, **settings):
    """Returns each document of byte tokens as text, with «the targets» marked and $ for the end token."""
    return [
        "".join(
            ("«{}»" if is_target else "{}").format(bytes(token for token, _ in run).replace(b"\xff", b"$").decode())
            for is_target, run in itertools.groupby(zip(*document, strict=True), lambda pair: pair[1])
        )
        for document in tokens_and_masks(path, **settings)
    ]


ONE_TURN = "User:\nq\n\nAssistant:\n«a$»"
TWO_TURNS = turns("q", "a", "r", "b")
CALL = {"type": "function", "function": {"name": "add", "arguments": '{"x": 1}'}}


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": "q ", "response": "a"}, "q «a$»"),
        ({"Prompt": "q", "COMPLETION": " a"}, "q« a$»"),
        ({"question": "1+1=", "answer": 2}, "1+1=«2$»"),
        ({"input": "q", "output": "a"}, "q«a$»"),
        ({"instruction": "q", "input": "", "output": "a"}, "q«a$»"),
        ({"instruction": "q", "input": "more", "output": "a"}, "q\n\nmore«a$»"),
        ({"system": "s", "prompt": "q", "response": "a"}, f"System:\ns\n\n{ONE_TURN}"),
        ({"history": [["p", "o"]], "query": "q", "response": "a"}, f"User:\np\n\nAssistant:\no${ONE_TURN}"),
        ({"messages": turns("q", "a", "unanswered"), "prompt": "q"}, ONE_TURN),
        ({"Messages": turns("q", "a", roles=("User", "ASSISTANT"), keys=("Role", "Content"))}, ONE_TURN),
        ({"conversations": turns("q", "a", roles=("human", "gpt"), keys=("from", "value"))}, ONE_TURN),
        ({"messages": json.dumps(turns("q", "a"))}, ONE_TURN),
        ({"messages": turns(*[[{"type": "text", "text": text}] for text in "qa"])}, ONE_TURN),
        ({"messages": TWO_TURNS}, f"{ONE_TURN}User:\nr\n\nAssistant:\n«b$»"),
        (
            {"prompt": TWO_TURNS[:3], "completion": TWO_TURNS[3:]},
            "User:\nq\n\nAssistant:\na$User:\nr\n\nAssistant:\n«b$»",
        ),
        ({"messages": [TWO_TURNS[3] | {"weight": 0}, *turns("q", "a")]}, f"Assistant:\nb${ONE_TURN}"),
        (
            {"messages": [*turns("q"), {"role": "assistant", "content": None, "tool_calls": [CALL]}]},
            'User:\nq\n\nAssistant:\n«{"name": "add", "arguments": {"x": 1}}$»',
        ),
    ],
)
def test_each_shape_trains_on_its_responses_only(tmp_path, record, expected):
    assert shown(save_jsonl(tmp_path / "a.jsonl", [record])) == [expected]
    assert shown(save_parquet(tmp_path / "a.parquet", [record])) == [expected]


def test_fields_can_be_named(tmp_path, caplog):
    record = {"text": "whole", "instruction": "q", "output": "a", "de": "Hund", "en": "dog", "chosen": turns("q", "a")}
    path = save_jsonl(tmp_path / "a.jsonl", [record])
    error = error_of(open_corpus, path)
    assert "both 'text' and 'output'" in error and "text_key to none" in error and "allow_dropping=[output]" in error
    assert open_corpus(path, allow_dropping=["output"]).train_tokens == len("whole$")
    assert "leaves the second out" in caplog.text
    assert shown(path, text_key=None) == ["q«a$»"]
    assert shown(path, text_key="chosen") == [ONE_TURN]
    assert shown(path, prompt_key="de", response_key="en") == ["Hund«dog$»"]
    assert shown(path, response_key="en") == ["q«dog$»"]
    assert "no field 'body'" in error_of(lambda: shown(path, text_key="body"))
    assert "text_key has no effect" in error_of(DataConfig(text_key="body", prompt_key="de").validate)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": turns("q")}, "line 2: no assistant message"),
        (
            {"messages": turns("q", "a", roles=("user", "Alice"))},
            "no assistant message to train on among 'user', 'alice'",
        ),
        ({"messages": turns(*"qarb", roles=("user", "asistant", "user", "gpt"))}, "message 2: unknown role 'asistant'"),
        ({"messages": turns([{"type": "image"}], "a")}, "message 1: has a part that is not text"),
        ({"messages": turns("q", None)}, "message 2: its 'content' is missing or null"),
        ({"messages": ["q", "a"]}, "not a list of messages"),
        ({"messages": turns(*"a" * 4098)}, "more than 4,096 messages"),
        ({"prompt": "q", "response": None}, "'response' is null"),
        ({"prompt": "q", "answer": "a", "solution": "b"}, "could both be meant; set data_cfg.response_key"),
    ],
)
def test_a_bad_chat_is_named_with_its_line(tmp_path, record, message):
    assert message in error_of(open_corpus, save_jsonl(tmp_path / "a.jsonl", [{"text": "a"}, record]))


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (each(TURN) + PROMPT, ["<user>q$\n<assistant>«a$»\n<user>r$\n<assistant>«b$»\n"]),
        pytest.param(
            each("<{{ m.role }}>{{ '(think)' if loop.last and m.role != 'user' }}{{ m.content }}{{ eos_token }}")
            + PROMPT,
            ["<user>q$<assistant>«(think)a$»", "<user>q$<assistant>a$<user>r$<assistant>«(think)b$»"],
            id="rewrites earlier turns",
        ),
        pytest.param(
            each(TURN) + "{{ '<assistant>(think)' if add_generation_prompt else eos_token }}",
            ["<user>q$\n<assistant>«a$»\n<user>r$\n<assistant>«b$»\n$"],
            id="prompts otherwise, and closes the conversation",
        ),
        pytest.param(
            each("<{{ m.role }}>{{ m.content }}"),
            ["<user>q<assistant>«a$»", "<user>q<assistant>a<user>r<assistant>«b$»"],
            id="no end",
        ),
        pytest.param(
            each("{% if loop.last %}{% generation %}" + TURN + "{% endgeneration %}{% else %}" + TURN + "{% endif %}"),
            ["<user>q$\n«<assistant>a$\n»<user>r$\n«<assistant>b$\n»"],
            id="marks its own",
        ),
    ],
)
def test_responses_are_found_in_each_kind_of_template(tmp_path, template, expected):
    path = save_jsonl(tmp_path / "a.jsonl", [{"messages": TWO_TURNS}])
    assert shown(path, tokenizer=tokenizer_with(tmp_path / "tokenizer", template)) == expected


def test_a_new_template_is_not_served_from_the_cache(tmp_path):
    path = save_jsonl(tmp_path / "a.jsonl", [{"prompt": "q", "response": "a"}])
    for mark in "12":
        tokenizer = tokenizer_with(tmp_path / "tokenizer", mark + each(TURN) + PROMPT)
        assert shown(path, tokenizer=tokenizer) == [f"{mark}<user>q$\n<assistant>«a$»\n"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", "fails on this record (roles must alternate)"),
        ("{% for %}", "fails on this record"),
        ("{{ messages.clear() }}", "unsafe"),
        (each(TURN), "leaves out a tool call"),
        (each("{{ m.tool_calls }}"), "the content of a response"),
    ],
)
def test_a_template_that_cannot_show_a_record_is_named(tmp_path, template, message):
    messages = [*turns("q"), {"role": "assistant", "tool_calls": [CALL]}, *turns("r", "done")]
    path = save_jsonl(tmp_path / "a.jsonl", [{"messages": messages}])
    error = error_of(lambda: shown(path, tokenizer=tokenizer_with(tmp_path / "tokenizer", template)))
    assert "a.jsonl, line 1" in error and message in error


def test_smollm2_gives_the_tokens_and_the_mask_of_transformers(tmp_path):
    try:
        load_tokenizer(SMOLLM)
    except DataError as error:
        pytest.skip(str(error))
    reference = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    # transformers gives a mask only for a template with marks, so they are added to its copy.
    marked, count = re.subn(
        r"\{\{'<\|im_start\|>' \+ message.*?\}\}",
        "<|im_start|>{{ message.role }}\n{% if message.role == 'assistant' %}{% generation %}{{ message.content }}"
        "<|im_end|>{% endgeneration %}{% else %}{{ message.content }}<|im_end|>{% endif %}{{ '\n' }}",
        reference.chat_template,
        flags=re.DOTALL,
    )
    assert count == 1
    chats = [
        turns("Grüße?", "世界 🙂", "assistant", "  assistant\n\nagain "),
        [{"role": "system", "content": "Be brief."}, *turns("Say hi", "hi")],
        turns("2+2?", "4"),
    ]
    records = [{"messages": chats[0]}, {"messages": chats[1]}, {"prompt": "2+2?", "response": "4"}]
    found = tokens_and_masks(save_jsonl(tmp_path / "a.jsonl", records), tokenizer=SMOLLM)
    for chat, (ids, mask) in zip(chats, found, strict=True):
        assert ids == reference.apply_chat_template(chat)["input_ids"]
        expected = reference.apply_chat_template(chat, chat_template=marked, return_assistant_tokens_mask=True)
        assert (ids, mask) == (expected["input_ids"], list(map(bool, expected["assistant_masks"])))


def test_tools_and_named_templates_render_as_in_transformers(tmp_path):
    tools = [{"name": "add", "description": "<é>"}]
    with_tools = (
        "{{ tools | tojson(indent=1) }}\n  {% if true %}\n" + each("{{ m | tojson }}{{ eos_token }}") + "{% endif %}"
    )
    ByteTokenizer().save(tmp_path)
    templates = [{"name": "default", "template": each(TURN)}, {"name": "tool_use", "template": with_tools}]
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END, "chat_template": templates})
    )
    path = save_jsonl(tmp_path / "a.jsonl", [{"messages": TWO_TURNS, "tools": tools}, {"messages": TWO_TURNS}])
    reference = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert [ids for ids, _ in tokens_and_masks(path, tokenizer=str(tmp_path))] == [
        reference.apply_chat_template(TWO_TURNS, tools=given)["input_ids"] for given in (tools, None)
    ]


@given(
    st.lists(st.tuples(st.integers(1, 12), st.integers(0, 8)), min_size=1, max_size=6),
    st.integers(1, 30),
    st.sampled_from([0, 0.3]),
)
def test_packing_trains_on_each_response_once_and_keeps_it_with_its_prompt(tmp_path_factory, sizes, seq_len, held_out):
    letters = map(chr, itertools.count(1))  # each token is its own place in the stream
    pairs = [["".join(itertools.islice(letters, size)) for size in pair] for pair in sizes]
    path = save_jsonl(tmp_path_factory.mktemp("pack") / "a.jsonl", [{"prompt": q, "response": a} for q, a in pairs])
    cfg = DataConfig(paths=[str(path)], seq_len=seq_len, val_fraction=held_out)
    of_an_earlier_release = LoaderState(is_strict=False)  # it cuts long chats
    corpus = Corpus([PlannedPhase(0, cfg)], None, 0, Mesh.alone(), of_an_earlier_release)
    validation = [batch for batches in corpus.validation_batches(200, 1, 1) for batch in batches]
    found = []
    for batch in corpus.train_batch(0, corpus.loader_state.phases[0].groups[0].cursors[0].per_epoch, 1) + validation:
        ids, targets, documents = (batch[key][0] for key in ("input_ids", "targets", "document_ids"))
        assert len(ids) == seq_len and (targets >= 0).any()
        for at in (targets >= 0).nonzero()[:, 0]:
            found.append((bytes(ids[: at + 1][documents[: at + 1] == documents[at]].tolist()), int(targets[at])))
    expected = {}
    for prompt, response in pairs:
        whole = (prompt + response).encode() + b"\xff"
        for at in range(len(prompt), len(whole)):
            expected[whole[at - 1], whole[at]] = whole[:at] if len(whole) <= seq_len + 1 else None
    assert sorted((seen[-1], target) for seen, target in found) == sorted(expected)
    assert all(expected[seen[-1], target] in (seen, None) for seen, target in found)


def test_chats_that_do_not_fit_are_counted(tmp_path, caplog):
    path = save_jsonl(tmp_path / "a.jsonl", [{"prompt": "q" * size, "response": "a"} for size in (7, 8, 20)])
    open_corpus(path, seq_len=8, long_chats="drop")
    assert "2 chats do not fit data_cfg.seq_len=8, so they are left out" in caplog.text
    assert "all would fit 21" in caplog.text


def test_the_loss_of_a_run_is_that_of_the_responses_alone_in_any_layout(tmp_path, ranks):
    pairs = [(f"{a}+{a * 7}=", str(a * 8)) for a in range(10, 14)]
    path = save_jsonl(tmp_path / "a.jsonl", [{"prompt": q, "response": a} for q, a in pairs])
    sizes = "num_layers=2", "vocab_size=256", "global_batch_size=4", "micro_batch_size=1", "seq_len=12"
    overrides = *sizes, "val_fraction=0", "train_iters=3"
    exp = tiny_experiment(path, tmp_path / "one", *overrides)
    metrics, model, losses = run(exp), PackedModel(exp.model_cfg, seed=exp.trainer_cfg.seed), []
    for prompt, response in pairs:
        ids = torch.tensor([*(prompt + response).encode(), 255])
        (logits,) = model.forward([ids[None, :-1]])
        losses.append(torch.nn.functional.cross_entropy(logits[0], ids[1:], reduction="none")[len(prompt) - 1 :])
    assert metrics[0]["loss"] == pytest.approx(torch.cat(losses).mean().item(), rel=1e-5)
    assert_same_curve(run(tiny_experiment(path, tmp_path / "four", *overrides, PP2), ranks, 4), metrics)
