"""Reads SFT records, conversations and prompt/response pairs, into one form (`Chat`) from the many that datasets use.

Only the dialects are mapped: ShareGPT's names, pairs, and letter case. Everything else in a message stays as it is, for
the chat template to read.

Each message first becomes a `_Turn`, which also says whether a loss flag masks it. `_chat` then adds the record's
system prompt, merges tool calls into their responses, and picks the responses to train on. Whatever a record holds that
training would drop is refused, unless `allow_dropping` names it. It then becomes a note, which is a warning that is
counted and stored with the tokens.
"""

import json
import re
from typing import Any, NamedTuple

from megatron_pp.config.data import Dropping, RecordKeys
from megatron_pp.data.formats.text_file import is_unicode
from megatron_pp.data.readers import loss_flags
from megatron_pp.data.readers.fields import Fields, folded, strings_in
from megatron_pp.data.readers.filled_nulls import without_filled_nulls
from megatron_pp.data.readers.json_records import parsed_if_json
from megatron_pp.data.readers.side_fields import LONGEST_SWITCH, notes_on_side_fields
from megatron_pp.data.readers.token_records import BESIDE_IDS_KEYS, IDS_KEY

MAX_MESSAGES = 4096
"""The most messages in one chat. Finding the responses in a template's output takes time quadratic in their number."""
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_SYSTEM_KEYS = ("system", "system_prompt")
_CONTEXT_KEYS = ("input", "context")
_LIST_KEYS = {"tools": ("tools", "functions"), "documents": ("documents",)}
SIDE_KEYS = (
    *_SYSTEM_KEYS,
    *_CONTEXT_KEYS,
    *REASONING_KEYS,
    "history",
    "chat_template_kwargs",
    "functions",
    *_LIST_KEYS,
)
NOT_VARIABLES = {"messages", "chat_template", "tokenize", "add_generation_prompt", "continue_final_message"}
_CALLERS = ("function_call", "tool_call")
"""The speakers whose content is one or more tool calls, as JSON."""
ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "environment")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai", *_CALLERS), "assistant"),
    **dict.fromkeys(("function", "observation", "ipython", "tool_response"), "tool"),
}
_METADATA_FIELDS = re.compile(r"role|name|type|(.*_)?id|toolcallid|uuid")
"""The fields that say who speaks, or that pair a call with its result. They are not meant for the model to read."""
_MEDIA = re.compile("image|audio|video|file")

Message = dict[str, Any]


class Chat(NamedTuple):
    """One conversation, ready for a chat template."""

    messages: list[Message]
    """The messages as chat templates take them, ending with a response. No field holds None."""
    responses: list[int]
    """The indices of the messages that are trained on."""
    variables: dict[str, Any]
    """The template's other inputs: tools, documents, and settings such as enable_thinking."""
    where: str
    """The file and the line or row of the record, for messages."""
    notes: list[str]
    """Warnings about what the record holds or asks for, and training ignores."""
    is_pair: bool = False
    """Whether it was a bare prompt and response, with no roles."""
    dropping: Dropping = Dropping()

    def size(self) -> int:
        return sum(map(len, strings_in(self.messages)))


class _Turn(NamedTuple):
    message: Message
    is_masked: bool = False
    is_only_calls: bool = False
    """Whether it came from a speaker such as `function_call`."""


def text_fields(message: Message) -> list[str]:
    """Returns the fields that a model could be meant to read."""
    return [
        field
        for field, value in message.items()
        if not _METADATA_FIELDS.fullmatch(field) and any(text and not text.isspace() for text in strings_in(value))
    ]


def conversation(record: Fields, key: str, keys: RecordKeys) -> Chat:
    """Returns the chat of a record whose field `key` holds a list of messages."""
    notes: list[str] = []
    record = without_filled_nulls(record, [key], notes)
    turns = _turns(record, key, keys.dropping, notes)
    notes += notes_on_side_fields(record, [turn.message for turn in turns], {key}, keys, is_pair=False)
    return _chat(record, [], turns, keys, {key}, notes)


def prompt_and_response(record: Fields, prompt_key: str, response_key: str, keys: RecordKeys) -> Chat:
    """Returns the chat of a record that has a prompt and a response. Each is a string or a list of messages."""
    used = {prompt_key, response_key}
    notes: list[str] = []
    record = without_filled_nulls(record, used, notes)
    prompt = _turns_of_field(record, prompt_key, "user", keys.dropping, notes)
    response = _turns_of_field(record, response_key, "assistant", keys.dropping, notes)
    has_roles = any(isinstance(record.values[key], list) for key in used)
    if repeated := _repeated_length(prompt, response):
        prompt, response = response[:repeated], response[repeated:]
    elif not isinstance(record.values[prompt_key], list):
        for key in map(record.find, _CONTEXT_KEYS):
            if key and key not in used and record.values[key]:
                prompt[0].message["content"] += f"\n\n{record.text(key)}"
    if not isinstance(record.values[response_key], list):
        for key in map(record.find, REASONING_KEYS):
            if key and key not in used and _is_reasoning_for(response[0].message, record.values[key]):
                response[0].message[folded(key)] = record.text(key)
                used.add(key)
    prompt = _history(record) + prompt
    notes += notes_on_side_fields(record, [turn.message for turn in prompt + response], used, keys, is_pair=True)
    chat = _chat(record, prompt, response, keys, used, notes)
    return chat._replace(is_pair=len(chat.messages) == 2 and not has_roles)


def _repeated_length(prompt: list[_Turn], response: list[_Turn]) -> int:
    """Returns how many of a response's turns repeat the prompt. In UltraFeedback, it is the whole conversation."""
    asked = [turn.message for turn in prompt]
    given = [turn.message for turn in response]
    if given[0]["role"] == "assistant":
        return 0
    return next((end for end in range(len(asked), len(given)) if given[end - len(asked) : end] == asked), 0)


def _is_reasoning_for(response: Message, value: Any) -> bool:
    """Returns whether a field's value is reasoning that the response lacks, and not a mere switch such as `off`."""
    return isinstance(value, str) and len(value) > LONGEST_SWITCH and value.strip() not in response["content"]


def _turns_of_field(record: Fields, key: str, role: str, dropping: Dropping, notes: list[str]) -> list[_Turn]:
    """Returns the turns of a prompt or of a response. A plain string becomes one message from `role`."""
    value = record.values[key]
    if isinstance(value, list):
        return _turns(record, key, dropping, notes)
    return [_Turn({"role": role, "content": str(value) if type(value) is int else record.text(key)})]


def _history(record: Fields) -> list[_Turn]:
    """Returns the earlier turns that a record lists under `history`, as [prompt, response] pairs."""
    turns = parsed_if_json(record.get("history")) or []
    if not isinstance(turns, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
        raise record.error("'history' is not a list of [prompt, response] pairs; fix or remove it")
    pairs = [Fields(dict(zip(("user", "assistant"), turn, strict=True)), f"{record.where}, history") for turn in turns]
    return [_Turn({"role": role, "content": pair.text(role)}) for pair in pairs for role in pair.values]


def _chat(
    record: Fields, given: list[_Turn], trained: list[_Turn], keys: RecordKeys, used: set[str], notes: list[str]
) -> Chat:
    """Builds a chat from the turns that are only `given` as context and those whose responses are `trained` on.

    `used` names the record's fields that the turns were made of.
    """
    given = [*_system_turn(record, (given + trained)[0].message, keys.dropping, notes), *given]
    if len(given) + len(trained) > MAX_MESSAGES:
        raise record.error(f"more than {MAX_MESSAGES:,} messages; split the conversation")
    notes += _ignoring_flags(record, _flags_of_record(record, used), keys.dropping)
    messages: list[Message] = []
    responses: list[int] = []
    for index, (message, is_masked, is_only_calls) in enumerate(given + trained):
        trains = message["role"] == "assistant" and not is_masked and index >= len(given)
        if is_only_calls and _joins_last_response(messages, trains, responses):
            messages[-1]["tool_calls"] = [*messages[-1].get("tool_calls", ()), *message["tool_calls"]]
            continue
        if trains:
            responses.append(len(messages))
        messages.append(message)
    if not responses:
        if any(turn.is_masked and turn.message["role"] == "assistant" for turn in trained):
            raise record.error("a loss flag leaves no assistant message to train on; change it or remove the record")
        roles = ", ".join(dict.fromkeys(f"{message['role']!r:.40}" for message in messages))
        raise record.error(f"no assistant message to train on among {roles:.200}; add one or remove the record")
    end = responses[-1] + 1
    if end < len(messages):
        notes.append("messages after the last response are left out")
    if any(_is_empty(messages[index]) for index in responses):
        notes.append("a response is empty, and teaches the model to say nothing")
    variables = _variables(record, keys, used)
    return Chat(messages[:end], responses, variables, record.where, sorted(set(notes)), dropping=keys.dropping)


def _is_empty(response: Message) -> bool:
    content = response.get("content")
    return not (isinstance(content, str) and content.strip()) and text_fields(response) in ([], ["refusal"])


def _system_turn(record: Fields, first: Message, dropping: Dropping, notes: list[str]) -> list[_Turn]:
    """Returns the record's system prompt as a turn to put first, unless the conversation has its own."""
    key = record.find(*_SYSTEM_KEYS)
    if not key or not (system := record.text(key)):
        return []
    if first["role"] != "system":
        return [_Turn({"role": "system", "content": system})]
    if first.get("content") != system:
        loss = f"{key!r} is left out, since the conversation has another system message of its own"
        notes += dropping.notes(record.where, {folded(key): loss}, "keep one of the two")
    return []


def _joins_last_response(messages: list[Message], trains: bool, responses: list[int]) -> bool:
    """Returns whether a tool call that is a message of its own should be merged into the response before it."""
    return bool(messages) and messages[-1]["role"] == "assistant" and (len(messages) - 1 in responses[-1:]) == trains


def _flags_of_record(record: Fields, used: set[str]) -> list[str]:
    """Returns the record's fields that look like loss flags.

    It passes over a weight of 1, which changes nothing, and a mask that belongs to token ids in the same record.
    """
    flags = [key for key in record.values if key not in used and loss_flags.looks_like_flag(str(key), False)]
    return [
        key
        for key in flags
        if record.values[key] not in (None, "", [])
        and not (folded(key).endswith("weight") and record.flag(key))
        and not (folded(key) in BESIDE_IDS_KEYS and record.find(IDS_KEY))
    ]


def _ignoring_flags(fields: Fields, flags: list[str], dropping: Dropping) -> list[str]:
    """Returns notes on loss flags that are not followed, or raises DataError unless `allow_dropping` names them."""
    losses = {folded(key): f"{key!r} looks like a loss flag, but is not one that is followed" for key in flags}
    return dropping.notes(fields.where, losses, 'mark each response that is not to be learnt with "weight": 0')


def _variables(record: Fields, keys: RecordKeys, used: set[str]) -> dict[str, Any]:
    """Returns the variables that a record gives to the chat template."""
    stated = parsed_if_json(record.get("chat_template_kwargs")) or {}
    if not isinstance(stated, dict) or NOT_VARIABLES & stated.keys():
        raise record.error("'chat_template_kwargs' is not an object of the template's variables; fix or remove it")
    variables = {}
    for name in keys.variables:
        if (key := record.find(name)) and key not in used and (value := record.values[key]) != "":
            is_switch = isinstance(value, str) and folded(value) in ("true", "false")  # as a CSV file holds one
            variables[name] = record.flag(key) if is_switch else value
    for name, spellings in _LIST_KEYS.items():
        for key in filter(None, map(record.find, spellings)):
            items = parsed_if_json(record.values[key])
            if items in ("", None) or variables.get(name):
                continue
            if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
                raise record.error(f"{key!r} is not a list of objects; fix or remove it")
            if folded(key) == "functions":  # OpenAI's older name, from before tools had a type
                items = [{"type": "function", "function": item} for item in items]
            variables[name] = items
    variables |= stated
    _require_unicode(record, variables)
    return variables


def _turns(record: Fields, key: str, dropping: Dropping, notes: list[str]) -> list[_Turn]:
    items = parsed_if_json(record.values[key])
    if not isinstance(items, list) or not items or not all(isinstance(item, dict) for item in items):
        raise record.error(f"{key!r} is not a list of messages; {_fix_for_messages(items)}")
    numbered = (Fields(item, f"{record.where}, message {number}") for number, item in enumerate(items, 1))
    return [_turn(fields, dropping, notes) for fields in numbered]


def _fix_for_messages(value: Any) -> str:
    if isinstance(value, str) and value.lstrip().startswith("[{'"):
        return "it is printed as Python, not as JSON, so save the table as JSON Lines or Parquet"
    if isinstance(value, dict) and "0" in value:
        return "it is a whole column, so save the table with to_json(orient='records', lines=True)"
    return 'write [{"role": "user", "content": "..."}, ...]'


def _turn(fields: Fields, dropping: Dropping, notes: list[str]) -> _Turn:
    """Returns one message with its role, content and tool calls in their usual form, and its loss flags taken out."""
    role_key = fields.find("role", "from")
    content_key = fields.find("content", "value", "text")
    if role_key is None:
        raise fields.error("its 'role' is missing or null; fix or remove the record")
    speaker = folded(fields.text(role_key))
    message: Message = {"role": ROLES.get(speaker, speaker)}
    if content_key and speaker not in _CALLERS:
        message["content"] = _content(fields, content_key, message["role"])
    others = [key for key, value in fields.values.items() if value is not None and key not in (role_key, content_key)]
    flags = _flags(fields, others, message["role"], dropping, notes) if others else {}
    message |= {folded(str(key)): fields.values[key] for key in others if folded(str(key)) not in flags}
    is_only_calls = speaker in _CALLERS and not message.get("tool_calls")
    if is_only_calls or message.get("function_call"):
        calls = parsed_if_json(message.pop("function_call", None) or fields.get("content", "value", "text"))
        calls = [wrapped_call(_checked_call(fields, call)) for call in _as_list(calls or [None])]
        message["tool_calls"] = message.get("tool_calls") or calls
    elif calls := parsed_if_json(message.pop("tool_calls", None)):
        message["tool_calls"] = [_checked_call(fields, call) for call in _as_list(calls)]
    if "content" not in message and not text_fields(message):
        raise fields.error("its 'content' is missing or null; fix or remove the record")
    if others or not isinstance(message.get("content"), str):
        _require_unicode(fields, message)
    return _Turn(message, not all(flags.values()), is_only_calls)


def _flags(fields: Fields, others: list[str], role: str, dropping: Dropping, notes: list[str]) -> dict[str, bool]:
    """Returns the message's known loss flags. It refuses an unknown flag, and a prompt that is marked for training."""
    flags = loss_flags.flags_of(fields)
    unknown = [key for key in map(str, others) if folded(key) not in flags and loss_flags.looks_like_flag(key, True)]
    notes += _ignoring_flags(fields, [key for key in unknown if fields.values[key] not in ("", [])], dropping)
    if role != "assistant" and all(flags.values()):
        loss = f"a {role} message is marked for training, but only responses are trained on"
        marks = {key: loss for key in flags if key != loss_flags.SLIME_KEY}
        notes += dropping.notes(fields.where, marks, "remove the mark")
    return flags


def _content(message: Fields, key: str, role: str) -> Any:
    """Returns a message's content: a string, or a list of text and reasoning parts. A tool's may be any JSON."""
    content = message.values[key]
    is_result = role in ("tool", "environment")
    if not isinstance(content, list):
        return content if is_result and not isinstance(content, str) else message.text(key)
    for part in content:
        is_media = isinstance(part, dict) and _MEDIA.match(str(part.get("type")).removeprefix("input_"))
        if (is_media or not is_result) and kind_of_part(part) is None:
            raise message.error(f"has a part that is not text ({part!r:.40}); remove the part or the record")
    return content


def kind_of_part(part: Any) -> str | None:
    """Returns `text` or `reasoning` for such a part of a content, else None."""
    if not isinstance(part, dict):
        return "text" if isinstance(part, str) else None
    if part.get("type") in REASONING_KEYS:
        return "reasoning"
    return "text" if isinstance(Fields(part, "").get("text"), str) else None


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _checked_call(message: Fields, call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise message.error('a tool call has no name; write {"function": {"name": "...", "arguments": {...}}}')
    return call


def wrapped_call(call: dict[str, Any]) -> dict[str, Any]:
    """Returns a tool call in OpenAI's shape: with a type, and a function that has a name and arguments."""
    function = call.get("function", call)
    arguments = function.get("arguments", function.get("parameters", {}))  # the second is Llama 3's name
    outer = {key: value for key, value in call.items() if key not in ("name", "arguments", "parameters")}
    return {"type": "function"} | outer | {"function": {"name": function["name"], "arguments": arguments}}


def _require_unicode(fields: Fields, value: Any) -> None:
    if value and not is_unicode(json.dumps(value, ensure_ascii=False, default=str)):
        raise fields.error("has half of a surrogate pair, which is no character; fix the record")
