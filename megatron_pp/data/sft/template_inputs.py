"""Chooses the form in which a chat is handed to its template.

A template gets the messages as the record has them, if it can take them so. But datasets and templates disagree on
three points. Tool arguments are an object or JSON text, a content is a string, a list of parts, or absent, and a tool
is a bare function or has a type. Given the other form, a template raises, prints Python's repr, quotes JSON a second
time, or prints nothing. It then gets the form that it can take, as a server would hand it over.
"""

import json
from collections.abc import Callable, Iterator
from typing import Any

from megatron_pp.data.readers.chat import Chat, Message, kind_of_part, wrapped_call
from megatron_pp.data.readers.fields import strings_in
from megatron_pp.data.readers.json_records import parsed_if_json
from megatron_pp.data.sft.chat_template import ChatTemplate
from megatron_pp.data.sft.dropped_content import end_of_copy
from megatron_pp.errors import DataError


def in_form_for(template: ChatTemplate, chat: Chat) -> tuple[Chat, str]:
    """Returns the chat in the first form that the template takes, and its text."""
    try:
        return _with_messages_for(template, chat)
    except DataError:
        tools = chat.variables.get("tools")
        if not isinstance(tools, list) or not tools:
            raise
        if not all(isinstance(tool, dict) and "name" in tool for tool in tools):
            raise
    # LLaMA-Factory's data lists bare functions.
    tools = [{"type": "function", "function": tool} for tool in tools]
    return _with_messages_for(template, chat._replace(variables=chat.variables | {"tools": tools}))


def _with_messages_for(template: ChatTemplate, chat: Chat) -> tuple[Chat, str]:
    """Returns the chat and its text in the first form that is rendered intact, or else the first that renders."""
    if all(isinstance(message.get("content"), str) and "tool_calls" not in message for message in chat.messages):
        return chat, template.text(chat, chat.messages)
    tried: list[list[Message]] = []
    rendered: list[tuple[Chat, str]] = []
    errors: list[DataError] = []
    for messages in _forms(chat.messages):
        if messages in tried:
            continue
        tried.append(messages)
        try:
            text = template.text(chat, messages)
        except DataError as error:
            errors.append(error)
            continue
        rendered.append((chat._replace(messages=messages), text))
        if all(_is_intact(message, text, message is messages[-1]) for message in messages):
            return rendered[-1]
    if not rendered:
        raise errors[0]
    return rendered[0]  # what it leaves out is reported later, by name


def with_text_content(message: Message) -> Message:
    """Returns a message whose content is a string.

    Text parts are joined, reasoning parts become `reasoning_content`, and a tool's object becomes JSON.
    """
    content = message.get("content", "")
    if isinstance(content, str):
        return message | {"content": content}
    if not isinstance(content, list) or not all(map(kind_of_part, content)):
        return message | {"content": as_json(content)}
    texts = {
        kind: "".join(text for part in content if kind_of_part(part) == kind for text in _texts_of_part(part))
        for kind in ("text", "reasoning")
    }
    reasoning = message.get("reasoning_content", "") + texts["reasoning"]
    return message | {"content": texts["text"]} | ({"reasoning_content": reasoning} if reasoning else {})


def with_argument_objects(message: Message) -> Message:
    """Returns a message in which the arguments of tool calls are objects, and not JSON text."""
    return _with_arguments(message, lambda arguments: parsed_if_json(arguments or {}))


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _with_argument_texts(message: Message) -> Message:
    return _with_arguments(message, lambda arguments: arguments if isinstance(arguments, str) else as_json(arguments))


def _with_arguments(message: Message, convert: Callable[[Any], Any]) -> Message:
    if "tool_calls" not in message:
        return message
    calls = [wrapped_call(call) for call in message["tool_calls"]]
    for call in calls:
        call["function"]["arguments"] = convert(call["function"]["arguments"])
    return message | {"tool_calls": calls}


def _forms(messages: list[Message]) -> Iterator[list[Message]]:
    """Yields the forms to try a template with, starting with the record's own."""
    for contents in (messages, [with_text_content(message) for message in messages]):
        yield contents
        yield [with_argument_objects(message) for message in contents]
        yield [_with_argument_texts(message) for message in contents]


def _texts_of_part(part: Any) -> Iterator[str]:
    """Returns the texts of a content part, without any id or signature beside them."""
    if not isinstance(part, dict):
        return strings_in(part)
    return strings_in([value for key, value in part.items() if key.lower() in ("text", part.get("type"))])


def _is_intact(message: Message, text: str, is_last: bool) -> bool:
    """Returns whether the rendered `text` shows a message's content parts and tool arguments properly.

    Templates drop the reasoning of earlier turns on purpose, so only that of the last message must be there.
    """
    content = message.get("content", "")
    if not isinstance(content, str):
        parts = content if isinstance(content, list) else [content]
        wanted = [part for part in parts if is_last or kind_of_part(part) != "reasoning"]
        if _is_repr_in(text, content):
            return False
        for part in wanted:
            strings = _texts_of_part(part) if kind_of_part(part) else strings_in(part)
            if any(end_of_copy(text, string) is None for string in strings):
                return False
    for call in message.get("tool_calls", ()):
        arguments = wrapped_call(call)["function"]["arguments"]
        if isinstance(arguments, str):
            if not arguments or arguments not in text or as_json(arguments) in text:
                return False
        elif _is_repr_in(text, arguments) or any(end_of_copy(text, value) is None for value in strings_in(arguments)):
            return False
    return True


def _is_repr_in(text: str, value: Any) -> bool:
    return repr(value) in text and repr(value) != as_json(value)
