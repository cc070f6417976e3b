"""Has transformers render a conversation, and finds the responses in the result and what the template left out."""

import datetime
import functools
import json
import re
from typing import Any, NamedTuple

from megatron_pp.data.chat import Chat, Message, text_fields
from megatron_pp.data.chat_pattern import ChatPattern, blanks
from megatron_pp.data.notes import Notes
from megatron_pp.errors import DataError

_STAND_IN = "\ufdd2\ufdef\ufdd2"  # noncharacters, which Unicode reserves for a program's own use
_MARKS_RESPONSES = re.compile(r"\{%-?\s*generation\s*-?%\}")
_OTHER_TEMPLATE = "put another template in the tokenizer's folder as chat_template.jinja"
_SHAPES_KEPT = 1024

_Place = tuple[int, str]
"""The number of a message and one of its fields, or -1 and a variable."""


class Rendered(NamedTuple):
    text: str
    spans: list[tuple[int, int]]
    """The characters that are trained on."""


class ChatTemplate:
    def __init__(self, tokenizer: Any, end_marks: tuple[str, ...]) -> None:
        """`tokenizer` is transformers' own. `end_marks` are whatever could end a turn, its eos_token first."""
        self._tokenizer, self._end_marks = tokenizer, end_marks
        self._strftime = datetime.datetime.now().strftime  # one date for all records, even past midnight
        self._hidden_by_shape: dict[Any, set[_Place]] = {}
        self._pattern_of_shape = functools.lru_cache(_SHAPES_KEPT)(self._find_pattern)
        self.fingerprint = json.dumps([tokenizer.chat_template, tokenizer.special_tokens_map], sort_keys=True)

    def render(self, chat: Chat, notes: Notes) -> list[Rendered]:
        """One text, and one more for each response that the template rewrites once later turns follow it."""
        whole, contents = self._text(chat, chat.messages), [message["content"] for message in chat.messages]
        if (pattern := self._pattern(chat)) and (spans := pattern.spans_in(whole, contents)):
            return [Rendered(whole, spans)]
        return self._turn_by_turn(chat, whole, notes)

    def _pattern(self, chat: Chat) -> ChatPattern | None:
        if chat.variables or not all(len(message) == 2 and message["content"].strip() for message in chat.messages):
            return None
        return self._pattern_of_shape(tuple(message["role"] for message in chat.messages), tuple(chat.responses))

    def _find_pattern(self, roles: tuple[str, ...], responses: tuple[int, ...]) -> ChatPattern | None:
        messages = [{"role": role, "content": blank} for role, blank in zip(roles, blanks(len(roles)), strict=True)]
        chat, notes = Chat(messages, list(responses), {}, "", []), Notes()
        try:
            first, *others = self._turn_by_turn(chat, self._text(chat, messages), notes)
        except DataError:
            return None
        return None if others or notes else ChatPattern.of(*first, len(roles))

    def _turn_by_turn(self, chat: Chat, whole: str, notes: Notes) -> list[Rendered]:
        self._require_responses_shown(chat, whole)
        hidden = self._hidden(chat, chat.messages)
        trains_all = len(chat.responses) == sum(message["role"] == "assistant" for message in chat.messages)
        loses_prompt = any(number >= 0 and chat.messages[number]["role"] != "assistant" for number, _ in hidden)
        if trains_all and not loses_prompt and (spans := self._marked_spans(chat)):
            notes.update(_complaints(chat, hidden))
            return [self._ended(Rendered(whole, spans))]
        texts: list[Rendered] = []
        lost: set[_Place] = set()
        for index in reversed(chat.responses):
            text = whole if index == len(chat.messages) - 1 else self._text(chat, chat.messages[: index + 1])
            start = self._response_start(chat, index, text)
            if hidden:
                text, start = self._after_its_prompt(chat, index, text, start, lost)
            turn = text.rstrip()
            if not texts or not texts[-1].text.startswith(turn):
                # Some templates close the whole conversation with one more token.
                shorter = turn.removesuffix(self._end_marks[0]).rstrip()
                if texts and shorter.endswith(self._end_marks) and texts[-1].text.startswith(shorter):
                    turn = shorter
                else:
                    texts.append(Rendered(text, []))
            texts[-1].spans.insert(0, (min(start, len(turn)), len(turn)))
        notes.update(_complaints(chat, lost))
        return [self._ended(rendered) for rendered in reversed(texts)]

    def _response_start(self, chat: Chat, index: int, text: str) -> int:
        before = chat.messages[:index]
        if before and "add_generation_prompt" in self._source(chat):
            prompt = self._text(chat, before, add_generation_prompt=True)
            if text.startswith(prompt) and len(prompt) < len(text):
                return len(prompt)
        # No prompt shows how the finished turn begins, so see where another response would differ.
        return _common_length(text, self._text(chat, [*before, {"role": "assistant", "content": _STAND_IN}]))

    def _after_its_prompt(self, chat: Chat, index: int, text: str, start: int, lost: set[_Place]) -> tuple[str, int]:
        """Mistral's template shows the system prompt only until it is answered. The model must learn with it.

        What the response is trained without, even so, is added to `lost`.
        """
        before, hidden = chat.messages[:index], self._hidden(chat, chat.messages[: index + 1])
        in_prompt = {(number, field) for number, field in hidden if number < index}
        if before and in_prompt and (regained := in_prompt - self._hidden(chat, before, add_generation_prompt=True)):
            prompt = self._text(chat, before, add_generation_prompt=True)
            # What stands between a prompt and its response, such as a space, belongs to the response.
            ending = prompt[-16:]
            while (at := text.rfind(ending, max(0, start - 64), start)) < 0:
                ending = ending[1:]
            text, start, hidden = prompt + text[at + len(ending) :], len(prompt), hidden - regained
        # An earlier response's own fields, such as its reasoning, are trained on in that response's text.
        lost |= {place for place in hidden if place[0] == index or place[0] not in chat.responses}
        return text, start

    def _hidden(self, chat: Chat, messages: list[Message], add_generation_prompt: bool = False) -> set[_Place]:
        """What the template does not show. It is tried with a word of its own in each place, once for each shape."""
        places = [(number, field) for number, message in enumerate(messages) for field in text_fields(message)]
        kinds = tuple((message["role"], "tool_calls" in message) for message in messages)
        given = [name for name in ("tools", "documents") if name in chat.variables]
        settings = repr({name: value for name, value in chat.variables.items() if name not in given})
        shape = tuple(places), kinds, tuple(given), settings, add_generation_prompt
        if shape not in self._hidden_by_shape:
            if len(self._hidden_by_shape) >= _SHAPES_KEPT:
                self._hidden_by_shape.clear()
            probe = [dict(message) for message in messages]
            for number, field in places:
                probe[number][field] = f"probe{number}{field}word"
            text = self._text_if_any(chat, probe, add_generation_prompt)
            hidden = {place for place in places if text and probe[place[0]][place[1]] not in text}
            for name in given:
                without = chat._replace(variables=chat.variables | {name: None})
                if text and text == self._text_if_any(without, probe, add_generation_prompt):
                    hidden.add((-1, name))
            self._hidden_by_shape[shape] = hidden
        return self._hidden_by_shape[shape]

    def _ended(self, rendered: Rendered) -> Rendered:
        """A model that is never shown an end never stops."""
        text, spans = rendered
        if text.rstrip().endswith(self._end_marks):
            return rendered
        end = self._end_marks[0]
        return Rendered(text + end, [*spans, (len(text), len(text) + len(end))])

    def _require_responses_shown(self, chat: Chat, text: str) -> None:
        names = [call["function"]["name"] for message in chat.messages for call in message.get("tool_calls", ())]
        # Only a word, since templates trim a response and rearrange its reasoning.
        last = chat.messages[-1]
        words = [] if "tool_calls" in last else re.findall(r"\w+", last["content"][-64:])[-1:]
        for what, expected in (("tool calls", names), ("the response", words)):
            if not all(word in text for word in expected):
                raise DataError(
                    f"{chat.where}: the tokenizer's chat template leaves {what} out", advice=f"{_OTHER_TEMPLATE}"
                )

    def _source(self, chat: Chat) -> str:
        return self._tokenizer.get_chat_template(tools=chat.variables.get("tools"))

    def _marked_spans(self, chat: Chat) -> list[tuple[int, int]]:
        """Where `{% generation %}` says that the model writes."""
        if not _marks_responses(source := self._source(chat)):
            return []
        from transformers.utils.chat_template_utils import render_jinja_template

        variables = {**self._tokenizer.special_tokens_map, "strftime_now": self._strftime, **chat.variables}
        _, (spans,) = render_jinja_template(
            [chat.messages], chat_template=source, return_assistant_tokens_mask=True, **variables
        )
        return list(spans)

    def _text_if_any(self, chat: Chat, messages: list[Message], add_generation_prompt: bool) -> str | None:
        try:
            return self._text(chat, messages, add_generation_prompt)
        except DataError:
            return None

    def _text(self, chat: Chat, messages: list[Message], add_generation_prompt: bool = False) -> str:
        variables = {"strftime_now": self._strftime, **chat.variables}
        try:
            return self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=add_generation_prompt, **variables
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise DataError(
                f"{chat.where}: the tokenizer's chat template fails on this record ({error})",
                advice=f"fix the record, or {_OTHER_TEMPLATE}",
            ) from error


@functools.cache
def _marks_responses(source: str) -> bool:
    return bool(_MARKS_RESPONSES.search(source))


def _complaints(chat: Chat, hidden: set[_Place]) -> list[str]:
    def described(number: int, field: str) -> str:
        return f"the {field}" if number < 0 else f"the {field} of a message from {chat.messages[number]['role']!r}"

    return sorted({f"the chat template leaves out {described(*place)}" for place in hidden})


def _common_length(one: str, other: str) -> int:
    return next((at for at, (ours, theirs) in enumerate(zip(one, other, strict=False)) if ours != theirs), len(one))
