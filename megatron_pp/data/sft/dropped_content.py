"""Finds what a chat template leaves out of a response, or out of the conversation that the response depends on.

A model that is trained on such a chat would learn an answer without its grounds, so each omission is reported by name.
There are two checks:

- `Omissions` probes the template, once for each shape of conversation. It renders the chat with a unique word in place
  of each content, reasoning and tool call, and looks for those words. It renders the chat without each other field, and
  checks that the text changes.
- `missing_from` looks for each response's real text in what was rendered of it. That catches a template which cuts a
  content by what it holds, as DeepSeek's cuts everything before `</think>`.

The reasoning of earlier responses is not checked: templates drop it by design, also when the model is served.
"""

import json
import re
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from megatron_pp.data.readers.chat import REASONING_KEYS, Chat, Message, kind_of_part, text_fields, wrapped_call
from megatron_pp.data.readers.fields import strings_in
from megatron_pp.data.sft.chat_template import ChatTemplate

_PROBE = re.compile(r"probe\d+word")
_TAG = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{1,40}\]")
_WORD = re.compile(r"\w+")
_PROBED_FIELDS = ("content", "tool_calls", *REASONING_KEYS)
_LISTS = ("tools", "documents")


class Omission(NamedTuple):
    """A part of a chat that a template leaves out."""

    name: str
    """Its name in `allow_dropping`."""
    what: str
    """Its description in messages."""
    is_of_response: bool = False


def omission_of_field(field: str, role: str, is_of_response: bool) -> Omission:
    """Returns the omission of one field of a message from `role`."""
    if field in REASONING_KEYS:
        return Omission("reasoning", "a response's reasoning", is_of_response)
    if field == "tool_calls":
        return Omission(field, "a tool call", is_of_response)
    if field != "content":
        return Omission(field, f"the {field!r} of a message from {role!r}", is_of_response)
    if is_of_response:
        return Omission("content", "the content of a response, or a part of it", True)
    return Omission(role, f"a message from {role!r}")


def settings_of(chat: Chat) -> Hashable:
    """Returns a cache key for those of a chat's variables that may change how the template renders any conversation."""
    return repr({name: bool(value) if name in _LISTS else value for name, value in chat.variables.items()})


class Omissions:
    """Finds what one template leaves out of one chat, by probing it."""

    def __init__(self, template: ChatTemplate, chat: Chat) -> None:
        self._template = template
        self._chat = chat
        self._shapes = tuple(map(_shape, chat.messages))
        self._settings = settings_of(chat)

    def hidden(self, count: int, as_prompt: bool) -> frozenset[Omission]:
        """Returns what is missing from the first `count` messages. They end with a response unless `as_prompt`."""
        question = "hidden", self._shapes[:count], self._settings, as_prompt
        return self._template.remembered(question, lambda: self._hidden(self._chat.messages[:count], as_prompt))

    def _hidden(self, messages: list[Message], as_prompt: bool) -> frozenset[Omission]:
        def render(chat: Chat, messages: list[Message]) -> str | None:
            return self._template.text_if_any(chat, messages, as_prompt)

        chat = self._chat
        probes = _Probes()
        response = None if as_prompt else len(messages) - 1
        probed = [probes.put_into(message, number == response) for number, message in enumerate(messages)]
        if (text := render(chat, probed)) is None:
            return frozenset()
        shown = set(_PROBE.findall(text))
        hidden = {omission for word, omission in probes.omissions.items() if word not in shown}
        for name in _LISTS:
            if chat.variables.get(name):
                without_list = chat._replace(variables=chat.variables | {name: []})
                if text == render(without_list, probed):
                    hidden.add(Omission(name, f"the {name}"))
        places: dict[Omission, set[int]] = {}
        for number, message in enumerate(messages):
            if number == response or message["role"] != "assistant":
                for field in set(text_fields(message)).difference(_PROBED_FIELDS):
                    places.setdefault(omission_of_field(field, message["role"], number == response), set()).add(number)
        for omission, numbers in places.items():
            without = [
                _without(message, omission.name) if number in numbers else message
                for number, message in enumerate(probed)
            ]
            if text == render(chat, without):
                hidden.add(omission)
        return frozenset(hidden)


class _Probes:
    """Replaces the texts of messages by unique words, and records what it means if a word is not rendered."""

    def __init__(self) -> None:
        self.omissions: dict[str, Omission] = {}
        self._count = 0

    def put_into(self, message: Message, is_response: bool) -> Message:
        """Returns a copy of a message with probe words in place of its content, reasoning and tool calls."""
        role = message["role"]
        probed = dict(message)
        present = text_fields(message)

        def word(field: str) -> str:
            self._count += 1
            word = f"probe{self._count}word"
            # What an earlier response said beside a tool call is reasoning too, to gpt-oss's template.
            is_past_reasoning = field in REASONING_KEYS or (field == "content" and "tool_calls" in message)
            if is_response or role != "assistant" or not is_past_reasoning:
                self.omissions[word] = omission_of_field(field, role, is_response)
            return word

        if "content" in present:
            content = message["content"]
            if isinstance(content, list):
                kinds = ("reasoning" if kind_of_part(part) == "reasoning" else "content" for part in content)
                probed["content"] = [_filled(part, word(kind)) for part, kind in zip(content, kinds, strict=True)]
            else:
                probed["content"] = _filled(content, word("content"))
        words: dict[str, str] = {}  # one reasoning under two names needs to appear only once
        for field in (key for key in REASONING_KEYS if key in present):
            if (same := repr(message[field])) not in words:
                words[same] = word(field)
            probed[field] = _filled(message[field], words[same])
        if "tool_calls" in message:
            probed["tool_calls"] = [
                _filled_call(call, word("tool_calls"), word("tool_calls")) for call in message["tool_calls"]
            ]
        return probed


def missing_from(rendered: str, response: Message) -> Iterable[Omission]:
    """Yields what a response holds that is not in `rendered`, which is the text of its turn."""
    for field in REASONING_KEYS:
        if isinstance(reasoning := response.get(field), str) and not _holds_in_order(rendered, reasoning):
            yield omission_of_field(field, "assistant", True)
    if isinstance(content := response.get("content"), str) and not _holds_in_order(rendered, content):
        _, has_reasoning, answer = content.rpartition("</think>")
        is_reasoning = has_reasoning and _holds_in_order(rendered, answer)
        yield omission_of_field("reasoning" if is_reasoning else "content", "assistant", True)
    for call in response.get("tool_calls", ()):
        if any(end_of_copy(rendered, text) is None for text in strings_in(wrapped_call(call)["function"])):
            yield omission_of_field("tool_calls", "assistant", True)


def end_of_copy(text: str, part: str, start: int = 0) -> int | None:
    """Returns where a copy of `part` ends in `text`, or None if there is none. The copy may be trimmed or escaped."""
    part = part.strip()
    if (at := text.find(part, start)) >= 0:
        return at + len(part)
    for spelling in (part, json.dumps(part)):
        at = start
        for word in _WORD.findall(spelling):
            if (at := text.find(word, at)) < 0:
                break
            at += len(word)
        else:
            return at
    return None


def _holds_in_order(rendered: str, text: str) -> bool:
    """Returns whether `text` is in `rendered`, apart from tags such as `<think>`, which a template may rewrite."""
    if text in rendered:
        return True
    at: int | None = 0
    for piece in _TAG.split(text):
        if at is not None:
            at = end_of_copy(rendered, piece, at)
    return at is not None


def _shape(message: Message) -> Hashable:
    """Returns a cache key for a message's structure, without its texts."""
    content = message.get("content")
    parts = tuple(map(kind_of_part, content)) if isinstance(content, list) else type(content).__name__
    calls = tuple(type(wrapped_call(call)["function"]["arguments"]).__name__ for call in message.get("tool_calls", ()))
    reasonings = len({repr(message[key]) for key in REASONING_KEYS if key in message})
    return message["role"], tuple(message), tuple(text_fields(message)), parts, calls, reasonings


def _filled(value: Any, word: str) -> Any:
    """Returns a value with `word` in place of everything in it, apart from its types."""
    if isinstance(value, dict):
        return {key: item if key == "type" else _filled(item, word) for key, item in value.items()}
    return [_filled(item, word) for item in value] if isinstance(value, list) else word


def _filled_call(call: dict[str, Any], name: str, argument: str) -> dict[str, Any]:
    function = call.get("function", call)
    key = "parameters" if "parameters" in function and "arguments" not in function else "arguments"
    arguments = {"argument": argument}
    filled = function | {"name": name, key: json.dumps(arguments) if isinstance(function.get(key), str) else arguments}
    return call | {"function": filled} if "function" in call else filled


def _without(message: Message, field: str) -> Message:
    return {key: value for key, value in message.items() if key != field}
