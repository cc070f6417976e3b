"""The default chat format, for a tokenizer that has no chat template. It is a template, so an export can carry it."""

import functools
import json
from collections.abc import Iterator
from typing import Literal

import jinja2

from megatron_pp.data.formats.notes import Notes
from megatron_pp.data.readers.chat import Chat, Message, text_fields
from megatron_pp.data.sft.chat_template import require_known_roles
from megatron_pp.data.sft.dropped_content import omission_of_field
from megatron_pp.data.sft.template_inputs import as_json, with_argument_objects, with_text_content

DefaultFormat = Literal["pair", "conversation"]
"""A variant of the default format: a bare prompt and response, or turns under the names of their roles."""

_SOURCES: dict[DefaultFormat, str] = {
    "pair": """\
{%- for message in messages %}
    {{- message.content }}{{ eos_token if message.role == 'assistant' }}
{%- endfor %}""",
    "conversation": """\
{%- if tools %}{{ 'Tools:\\n' + tools | tojson + '\\n\\n' }}{% endif %}
{%- if documents %}{{ 'Documents:\\n' + documents | tojson + '\\n\\n' }}{% endif %}
{%- for message in messages %}
    {{- message.role | capitalize + ':\\n' + (message.content or '') }}
    {%- for call in message.tool_calls or [] %}
        {{- '\\n' if message.content or not loop.first }}
        {{- {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}
    {%- endfor %}
    {{- eos_token if message.role == 'assistant' else '\\n\\n' }}
{%- endfor %}
{{- 'Assistant:\\n' if add_generation_prompt }}""",
}


def format_of(chat: Chat) -> DefaultFormat:
    return "pair" if chat.is_pair and not any(map(chat.variables.get, ("tools", "documents"))) else "conversation"


def format_for_both(one: DefaultFormat | None, other: DefaultFormat | None) -> DefaultFormat | None:
    """Returns the format to serve a model in after training on both. Conversations take precedence over pairs."""
    return one if one == "conversation" else other or one


def template_of(own_format: DefaultFormat, start_text: str) -> str:
    """Returns the format as a chat template. `start_text` is what the tokenizer puts before each document."""
    return f"{{{{ {json.dumps(start_text, ensure_ascii=False)} }}}}\n{_SOURCES[own_format]}"


def prompt_in(own_format: DefaultFormat, messages: list[Message]) -> str:
    """Returns the prompt that makes the model answer `messages` in this format."""
    render, _ = _compiled(own_format)
    return render(messages=messages, add_generation_prompt=True)


def exchanges(chat: Chat, notes: Notes) -> Iterator[tuple[str, str, bool]]:
    """Yields for each response the text before it, its own text without the end token, and whether it is trained on."""
    require_known_roles(chat, "")
    messages = [with_argument_objects(with_text_content(message)) for message in chat.messages]
    lost = (
        omission_of_field(field, message["role"], True)
        for number, message in enumerate(messages)
        if len(message) > 2 and (number in chat.responses or message["role"] != "assistant")
        for field in text_fields(message)
        if field not in ("content", "tool_calls")
    )
    described = {omission.name: omission.what for omission in lost}
    cause = "the tokenizer has no chat template, and the plain format leaves out "
    notes.update(chat.dropping.notes(chat.where, described, "name a tokenizer whose template shows it", cause))
    render, header = _compiled(format_of(chat))
    variables = chat.variables
    first = 0
    for number, message in enumerate(messages):
        if message["role"] == "assistant":
            prompt = render(variables, messages=messages[first:number], add_generation_prompt=True)
            response = render(messages=[message], eos_token="").removeprefix(header)
            yield prompt, response, number in chat.responses
            variables = {}  # tools and documents come only before the first prompt
            first = number + 1


@functools.cache
def _compiled(own_format: DefaultFormat) -> tuple[functools.partial[str], str]:
    """Returns a function that renders messages, and the text that opens a response."""
    environment = jinja2.Environment()
    environment.filters["tojson"] = as_json  # as transformers' own, which escapes no HTML
    render = functools.partial(environment.from_string(_SOURCES[own_format]).render)
    return render, render(messages=[], add_generation_prompt=True)
