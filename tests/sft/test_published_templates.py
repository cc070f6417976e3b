"""Every family's real chat template gives the tokens of transformers, with each response and its stop as targets."""

import itertools
import json
import re

import jinja2
import pytest

from megatron_pp import DataError
from tests.data.test_corpus import open_corpus
from tests.sft.published_templates import PUBLISHED, names_of, save_byte_tokenizer, templates
from tests.sft.test_chat import save_jsonl, turns

pytestmark = pytest.mark.long

SYSTEM = {"role": "system", "content": "Be briefX."}
PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "A town."}}, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Its heightX.", "parameters": PORT}}]


def said(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def calling(*ports, **fields):
    calls = [
        {"id": f"{port.lower():0<9}", "type": "function", "function": {"name": "tide", "arguments": {"port": port}}}
        for port in ports
    ]
    results = [{"role": "tool", "tool_call_id": it["id"], "content": f"metres{it['id']}X"} for it in calls]
    return [said("", tool_calls=calls, **fields), *results]


# Each word that ends with X stands in one place only, so that its absence shows a loss.
RECORDS = {
    "plain": {"messages": turns("Grüße oneX?", "世界 twoX.")},
    "system": {"messages": [SYSTEM, *turns("oneX?", "twoX.", "threeX?", "fourX.")]},
    "multi-turn": {"messages": turns("oneX?", "twoX.", "threeX?", "fourX.", "fiveX?", "sixX.")},
    "reasoning": {
        "messages": [
            *(*turns("oneX?"), said("twoX.", reasoning_content="hmX")),
            *(*turns("threeX?"), said("fourX.", reasoning_content="wellX")),
        ],
        "enable_thinking": True,
    },
    "reasoning in the content": {
        "messages": turns("oneX?", "<think>\nhmX\n</think>\n\ntwoX.", "threeX?", "<think>\nwellX\n</think>\n\nfourX.")
    },
    "no thinking": {"messages": turns("oneX?", "twoX.", "threeX?", "fourX."), "enable_thinking": False},
    "tools": {
        "messages": [*turns("oneX?"), *calling("BrestX"), said("twoX."), *turns("threeX?", "fourX.")],
        "tools": TOOLS,
    },
    "tool call alone": {"messages": [*turns("oneX?"), *calling("BrestX"), said("twoX.")]},
    "two calls": {"messages": [*turns("oneX?"), *calling("BrestX", "CorkX"), said("twoX.")], "tools": TOOLS},
    "reasoning and tools": {
        "messages": [
            *turns("oneX?"),
            *calling("BrestX", reasoning_content="hmX"),
            said("twoX.", reasoning_content="wellX"),
        ],
        "tools": TOOLS,
    },
}


def words_in(value):
    return set(re.findall(r"[A-Za-z0-9]+X", json.dumps(value, ensure_ascii=False).replace("\\n", " ")))


def as_text(messages):
    """Returns the messages with their arguments as JSON text, as OpenAI's files have them."""
    copy = json.loads(json.dumps(messages))
    for call in (call for message in copy for call in message.get("tool_calls", ())):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    return copy


def marked_text(theirs, messages, variables):
    """Returns what the template's `{% generation %}` blocks enclose, or all its text if it has none."""
    if "endgeneration" not in theirs.chat_template:
        return theirs.apply_chat_template(messages, tokenize=False, **variables)
    found = theirs.apply_chat_template(messages, return_assistant_tokens_mask=True, **variables)
    return theirs.decode(list(itertools.compress(found["input_ids"], found["assistant_masks"])))


def reference_texts(theirs, record):
    """Returns each response with the text of the conversation up to it. None if the template fails or loses a word."""
    variables = {key: value for key, value in record.items() if key != "messages"}

    def texts_of(messages):
        for index in (at for at, message in enumerate(messages) if message["role"] == "assistant"):
            text = theirs.apply_chat_template(messages[: index + 1], tokenize=False, **variables)
            needed = words_in([*(it for it in messages[:index] if it["role"] != "assistant"), variables])
            if not needed <= words_in(text):  # Mistral's shows the system prompt only until it is answered
                prompt = theirs.apply_chat_template(
                    messages[:index], tokenize=False, add_generation_prompt=True, **variables
                )
                text = prompt + text.rpartition("[/INST]")[2] if "[/INST]" in text else text
            is_whole = needed | words_in(messages[index]) <= words_in(text)
            is_marked = words_in(messages[index]) <= words_in(marked_text(theirs, messages[: index + 1], variables))
            yield (messages[index], text) if is_whole and is_marked else None

    for messages in (record["messages"], as_text(record["messages"])):
        try:
            texts = list(texts_of(messages))
        except (TypeError, jinja2.TemplateError):
            continue
        return texts if all(texts) else None
    return None


def trained_documents(path, folder):
    corpus = open_corpus(path, tokenizer=str(folder), seq_len=8192)
    (stream,) = corpus.streams
    spans = itertools.pairwise(stream.document_starts(0, stream.num_documents + 1))
    return [(stream.read(*it).tolist(), stream.read_mask(*it).tolist()) for it in spans], corpus.chat_format.stop_ids


def check_response(theirs, documents, response, text, stops):
    ids = theirs.encode(text, add_special_tokens=False)
    last_word = len(theirs.encode(text[: text.rindex("X")], add_special_tokens=False))
    stop = next((at for at in range(last_word, len(ids)) if ids[at] in stops), len(ids))  # GLM's text has no stop
    ((ours, mask),) = [it for it in documents if it[0][: len(ids[: stop + 1])] == ids[: stop + 1] and it[1][last_word]]
    assert ours[stop] in stops and mask[stop]
    start = stop - [*mask[stop::-1], False].index(False) + 1
    assert words_in(theirs.decode(ours[start : stop + 1])) == words_in(response)
    assert not stops & set(ours[start:stop])
    return ours[stop]


@pytest.mark.parametrize("published", PUBLISHED, ids=lambda it: it.names[:12])
def test_each_response_has_the_tokens_of_transformers_and_is_trained_up_to_its_stop(tmp_path, published, subtests):
    assert names_of(published)
    for name in names_of(published):
        theirs = save_byte_tokenizer(tmp_path / name, templates()[name], published.start, published.stops)
        stops = set(theirs.convert_tokens_to_ids(list(published.stops)))
        for kind, record in RECORDS.items():
            with subtests.test(template=name, conversation=kind):
                path = save_jsonl(tmp_path / name / f"{kind}.jsonl", [record])
                if (expected := reference_texts(theirs, record)) is None:
                    assert kind not in ("plain", "multi-turn")
                    with pytest.raises(DataError, match="chat template"):
                        trained_documents(path, tmp_path / name)
                    continue
                documents, stop_ids = trained_documents(path, tmp_path / name)
                assert stop_ids == {check_response(theirs, documents, *it, stops) for it in expected}
                trained = [theirs.decode(list(itertools.compress(*document))) for document in documents]
                assert words_in(trained) == words_in([response for response, _ in expected])
                if "tools" in kind:
                    path = save_jsonl(path.with_stem("as text"), [record | {"messages": as_text(record["messages"])}])
                    assert trained_documents(path, tmp_path / name)[0] == documents
