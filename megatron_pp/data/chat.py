"""Conversations and prompt/response pairs, from the shapes that datasets give them to one."""

import json
from typing import Any, NamedTuple

from megatron_pp.data.fields import Fields, folded
from megatron_pp.data.json_records import parsed_if_json
from megatron_pp.data.text_file import is_unicode

MAX_MESSAGES = 4096
"""Finding the responses in a template's output takes time quadratic in this."""
_SYSTEM_KEYS = ("system", "system_prompt")
_CONTEXT_KEYS = ("input", "context")
SIDE_KEYS = (*_SYSTEM_KEYS, *_CONTEXT_KEYS, "history", "tools", "functions", "documents", "chat_template_kwargs")
_TRAINS_KEYS = ("weight", "loss", "train", "training", "trainable")
"""What OpenAI, ms-swift, Axolotl and others call a message's flag. torchtune's `masked` is its opposite."""
_NOT_VARIABLES = {"messages", "chat_template", "tokenize", "add_generation_prompt", "continue_final_message"}
_CALLERS = ("function_call", "tool_call")
"""Speakers whose content is a tool call, or several, as JSON."""
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai", *_CALLERS), "assistant"),
    **dict.fromkeys(("function", "observation", "ipython", "tool_response"), "tool"),
}

Message = dict[str, Any]


class Chat(NamedTuple):
    messages: list[Message]
    """As chat templates take them, ending with a response."""
    responses: list[int]
    """Which messages are trained on."""
    variables: dict[str, Any]
    """What else the template is given: tools, documents, and the record's chat_template_kwargs."""
    where: str
    notes: list[str]
    """What the record asks for, or holds, in vain."""
    is_pair: bool = False
    """Whether it was a bare prompt and response, with no roles."""

    def size(self) -> int:
        return sum(len(message["content"]) for message in self.messages)


def text_fields(message: Message) -> list[str]:
    """Those that a model could be meant to read: not the role, nor the names and ids that pair calls with results."""
    return [
        field
        for field, value in message.items()
        if isinstance(value, str) and value.strip() and field not in ("role", "name", "type") and field[-2:] != "id"
    ]


def conversation(record: Fields, key: str) -> Chat:
    return _chat(record, [], _messages(record, key))


def prompt_and_response(record: Fields, prompt_key: str, response_key: str) -> Chat:
    """Either side is a string or a list of messages."""
    prompt, response = _side(record, prompt_key, "user"), _side(record, response_key, "assistant")
    has_roles = any(isinstance(record.values[key], list) for key in (prompt_key, response_key))
    if not isinstance(record.values[prompt_key], list):
        for key in map(record.find, _CONTEXT_KEYS):
            if key and key not in (prompt_key, response_key) and record.values[key]:
                prompt[0]["content"] += f"\n\n{record.text(key)}"
    chat = _chat(record, _history(record) + prompt, response)
    return chat._replace(is_pair=len(chat.messages) == 2 and not has_roles)


def _side(record: Fields, key: str, role: str) -> list[Message]:
    value = record.values[key]
    if isinstance(value, list):
        return _messages(record, key)
    return [{"role": role, "content": str(value) if type(value) is int else record.text(key)}]


def _history(record: Fields) -> list[Message]:
    turns = parsed_if_json(record.get("history")) or []
    if not isinstance(turns, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
        raise record.error("'history' is not a list of [prompt, response] pairs; fix or remove it")
    pairs = [Fields(dict(zip(("user", "assistant"), turn, strict=True)), f"{record.where}, history") for turn in turns]
    return [{"role": role, "content": pair.text(role)} for pair in pairs for role in pair.values]


def _chat(record: Fields, given: list[Message], trained: list[Message]) -> Chat:
    system_key = record.find(*_SYSTEM_KEYS)
    first, notes = (given + trained)[0], set()
    if system_key and (system := record.text(system_key)):
        if first["role"] != "system":
            given = [{"role": "system", "content": system}, *given]
        elif first["content"] != system:
            notes.add(f"{system_key!r} is left out, since the conversation has a system message of its own")
    if len(given) + len(trained) > MAX_MESSAGES:
        raise record.error(f"more than {MAX_MESSAGES:,} messages; split the conversation")
    messages: list[Message] = []
    responses: list[int] = []
    for index, message in enumerate(given + trained):
        trains = message.pop("weight", message["role"] == "assistant") and index >= len(given)
        if trains and message["role"] != "assistant":
            notes.add(f"a {message['role']} message is marked for training, but only responses are trained on")
            trains = False
        if message.pop("function_call", False) and _is_open_response(messages, trains, responses):
            messages[-1]["tool_calls"] = [*messages[-1].get("tool_calls", ()), *message["tool_calls"]]
            continue
        responses += [len(messages)] * bool(trains)
        messages.append(message)
    if not responses:
        raise record.error("no assistant message to train on; add one or remove the record")
    end = responses[-1] + 1
    if end < len(messages):
        notes.add("messages after the last response are left out")
    return Chat(messages[:end], responses, _variables(record), record.where, sorted(notes))


def _is_open_response(messages: list[Message], trains: bool, responses: list[int]) -> bool:
    """Whether a call that is a message of its own goes on the turn before it."""
    return bool(messages) and messages[-1]["role"] == "assistant" and (len(messages) - 1 in responses[-1:]) == trains


def _variables(record: Fields) -> dict[str, Any]:
    variables = parsed_if_json(record.get("chat_template_kwargs")) or {}
    if not isinstance(variables, dict) or _NOT_VARIABLES & variables.keys():
        raise record.error("'chat_template_kwargs' is not an object of the template's variables; fix or remove it")
    for name, keys in (("tools", ("tools", "functions")), ("documents", ("documents",))):
        for key in filter(None, map(record.find, keys)):
            items = parsed_if_json(record.values[key]) or []
            if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
                raise record.error(f"{key!r} is not a list of objects; fix or remove it")
            if folded(key) == "functions":  # OpenAI's older name, from before tools had a type
                items = [{"type": "function", "function": item} for item in items]
            if items:
                variables = {name: items} | variables
    _require_unicode(record, variables)
    return variables


def _messages(record: Fields, key: str) -> list[Message]:
    items = parsed_if_json(record.values[key])
    if not isinstance(items, list) or not items or not all(isinstance(item, dict) for item in items):
        raise record.error(f'{key!r} is not a list of messages; write [{{"role": "user", "content": "..."}}, ...]')
    return [_message(Fields(item, f"{record.where}, message {number}")) for number, item in enumerate(items, 1)]


def _message(fields: Fields) -> Message:
    """With two keys that `_chat` takes out again: `weight`, and `function_call` on a message that is only calls."""
    role_key, content_key = fields.find("role", "from"), fields.find("content", "value", "text")
    if role_key is None or (content_key is None and not fields.get("tool_calls", "function_call")):
        raise fields.error(f"its {'content' if role_key else 'role'!r} is missing or null; fix or remove the record")
    speaker = folded(fields.text(role_key))
    if (role := _ROLES.get(speaker)) is None:
        raise fields.error(f"unknown role {fields.values[role_key]!r:.40}; use system, user, assistant or tool")
    # Templates read further fields, such as reasoning_content.
    others = {
        folded(str(key)): value
        for key, value in fields.values.items()
        if value is not None and key not in (role_key, content_key)
    }
    if others:
        others = {key: value for key, value in others.items() if key not in (*_TRAINS_KEYS, "masked")}
        others |= _weight(fields)
    calls = others.pop("function_call", None)
    calls = others.pop("tool_calls", calls)
    if speaker in _CALLERS and content_key and not calls:
        calls, content_key, others["function_call"] = fields.values[content_key] or [None], None, True
    if calls := parsed_if_json(calls) or (others.get("function_call") and [None]):
        others["tool_calls"] = [_tool_call(fields, call) for call in (calls if isinstance(calls, list) else [calls])]
    _require_unicode(fields, others)
    return others | {"role": role, "content": _content(fields, content_key) if content_key else ""}


def _weight(fields: Fields) -> dict[str, bool]:
    if fields.get("train_detail"):
        raise fields.error("'train_detail' trains on a part of a message, which is not supported; remove it")
    weights = set()
    for key in filter(None, map(fields.find, (*_TRAINS_KEYS, "masked"))):
        if (flag := fields.flag(key)) is None:
            raise fields.error(f"{key!r} is {fields.values[key]!r:.40}; use 1 or true, or 0 or false")
        weights.add(flag != (folded(key) == "masked"))
    return {"weight": all(weights)} if weights else {}


def _content(message: Fields, key: str) -> str:
    parts = message.values[key]
    if not isinstance(parts, list):
        return message.text(key)
    texts = []
    for part in parts:
        fields = Fields(part if isinstance(part, dict) else {"text": part}, message.where)
        if (text_key := fields.find("text")) is None:
            raise message.error(f"has a part that is not text ({part!r:.40}); remove the part or the record")
        texts.append(fields.text(text_key))
    return "".join(texts)


def _tool_call(message: Fields, call: Any) -> dict[str, Any]:
    """OpenAI's files keep the arguments as a string, which templates would quote a second time."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise message.error('a tool call has no name; write {"function": {"name": "...", "arguments": {...}}}')
    if "arguments" not in function and "parameters" in function:  # as Llama 3 writes a call
        function = {"name": function["name"], "arguments": function["parameters"]}
    outer = call if "function" in call else {"type": "function"}
    return outer | {"function": function | {"arguments": parsed_if_json(function.get("arguments", {}))}}


def _require_unicode(fields: Fields, value: Any) -> None:
    if value and not is_unicode(json.dumps(value, ensure_ascii=False, default=str)):
        raise fields.error("has half of a surrogate pair, which is no character; fix the record")
