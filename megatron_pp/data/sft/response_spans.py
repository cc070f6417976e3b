"""Assistant-only loss masking: renders a chat with its template, and finds each response and its stop token.

A chat template is an arbitrary program, and few mark what the assistant wrote. So the spans are found by rendering
parts of the conversation, and small probe conversations, and comparing the texts.

A response is trained in the text that the template renders for the conversation up to it. Where that text is the start
of a later response's, the two share one document. Where the template rewrites a turn once others follow it, as Qwen3's
drops the reasoning and gpt-oss's swaps the last token, the response gets a document of its own.

The targets begin where the generation prompt ends, and end with the stop, the token that ends the turn. That is the
template's closing token if it has one. In GLM's template, which has none, it is the token that opens the next speaker's
turn. Failing both, the tokenizer's end token is added.

`render` tries the cheap cases first: a prompt that is rendered already, and a cached pattern for the chat's shape
(response_patterns.py). Otherwise `Turns.one_by_one` goes through the responses from the last to the first.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from megatron_pp.data.formats.notes import Notes
from megatron_pp.data.readers.chat import Chat, Message
from megatron_pp.data.readers.fields import strings_in
from megatron_pp.data.sft.chat_template import OTHER_TEMPLATE, ChatTemplate, Span, require_known_roles
from megatron_pp.data.sft.dropped_content import Omission, Omissions, missing_from, settings_of
from megatron_pp.data.sft.response_patterns import ChatPattern, Rendered, blanks
from megatron_pp.data.sft.template_inputs import in_form_for
from megatron_pp.errors import DataError

_ASKED = "probeaskedword"
_ANSWERED = "probeansweredword"
_FOLLOWED = "probefollowedword"
_OTHER_RESPONSE = "\ufdd2"  # a noncharacter, with which no real response starts
_MARKUP = re.compile(r"<.+>|\[.+\]")
_ONLY_TAGS = re.compile(r"(\s|<[^<>]*>)*")


class _Closing(NamedTuple):
    """What a template prints after the content of a response that ends the conversation."""

    up_to_stop: str
    """The text up to the end of the stop token. It is empty if the template has no such token."""
    rest: str


class _Turn(NamedTuple):
    text: str
    """The rendered conversation up to the end of a response."""
    spans: list[Span]
    stop: int
    """The end of the stop token in `text`."""


def render(template: ChatTemplate, chat: Chat, notes: Notes) -> list[Rendered]:
    """Returns one text, and one more for each response that the template rewrites once later turns follow it."""
    require_known_roles(chat, template.source(chat))
    chat, whole = in_form_for(template, chat)
    template.require_plain_encoding(chat, whole)
    turns = Turns(template, chat)
    if chat.is_pair and (joined := turns.after_rendered_prompt()):
        return [joined]
    if any(template.end_token in text for message in chat.messages for text in strings_in(message.get("content"))):
        notes[f"a message holds {template.end_token}, as if it had been through a template already"] += 1
    if pattern := turns.pattern():
        contents = [message["content"] for message in chat.messages]
        if rendered := pattern.match(whole, contents):
            return [rendered]
    return turns.one_by_one(whole, notes)


class Turns:
    """Finds the responses of one chat in what one template renders."""

    def __init__(self, template: ChatTemplate, chat: Chat) -> None:
        self._template = template
        self._chat = chat
        self._has_parts = isinstance(chat.messages[-1].get("content"), list)
        self._settings = settings_of(chat), self._has_parts

    def one_by_one(self, whole: str, notes: Notes) -> list[Rendered]:
        """Returns the chat's documents, finding each response separately. `whole` is the text of the whole chat."""
        chat = self._chat
        omissions = Omissions(self._template, chat)
        texts: list[Rendered] = []
        lost: set[Omission] = set()
        for index in reversed(chat.responses):
            text = whole if index == len(chat.messages) - 1 else self._text(chat.messages[: index + 1])
            turn = self._turn(index, text, omissions, lost)
            if not texts or not texts[-1].text.startswith(turn.text[: turn.spans[-1][1]]):
                texts.append(Rendered(turn.text, [], []))
            texts[-1].spans[:0] = turn.spans
            texts[-1].stops.insert(0, turn.stop)
        described = {omission.name: omission.what for omission in sorted(lost)}
        fix = "change that role to 'system'" if [*described] == ["developer"] else OTHER_TEMPLATE
        notes.update(chat.dropping.notes(chat.where, described, fix, "the tokenizer's chat template leaves out "))
        return texts[::-1]

    def pattern(self) -> ChatPattern | None:
        """Returns the text that the template puts around any plain conversation of this shape, if there is one."""
        chat = self._chat
        is_plain = all(
            len(message) == 2 and isinstance(message.get("content"), str) and message["content"].strip()
            for message in chat.messages
        )
        if not is_plain or "tools" in chat.variables or "documents" in chat.variables:
            return None
        shape = tuple(message["role"] for message in chat.messages), tuple(chat.responses)
        return self._template.remembered(("pattern", shape, self._settings), self._find_pattern)

    def _find_pattern(self) -> ChatPattern | None:
        pairs = zip(self._chat.messages, blanks(len(self._chat.messages)), strict=True)
        blank = self._chat._replace(messages=[message | {"content": content} for message, content in pairs])
        notes = Notes()
        try:
            whole = self._text(blank.messages)
            first, *others = Turns(self._template, blank).one_by_one(whole, notes)
        except DataError:
            return None
        return None if others or notes else ChatPattern.of(first, whole, len(blank.messages))

    def after_rendered_prompt(self) -> Rendered | None:
        """Returns a pair as it stands if its prompt has been through the template already, and else None."""
        prompt, response = (message["content"] for message in self._chat.messages)
        opening, header = self._template.remembered(("frame", self._settings), self._frame_of_prompt)
        if not header or header not in prompt or not _ONLY_TAGS.fullmatch(prompt.rpartition(header)[2]):
            return None
        if len(self._chat.messages[1]) > 2:
            raise DataError(
                f"{self._chat.where}: the prompt has been through the chat template, but the reasoning has not",
                advice="give the prompt as plain text, or put the reasoning into the response",
            )
        prompt = opening + prompt.removeprefix(opening)
        stop = self._closing().up_to_stop or self._next_speakers_mark("user") or self._template.end_token
        if response.rstrip().endswith(stop.strip()):
            response = response.rstrip()
            stop = ""
        text = prompt + response + stop
        return Rendered(text, [(len(prompt), len(text))], [len(text)])

    def _frame_of_prompt(self) -> tuple[str, str]:
        """Returns the start token that a prompt opens with, and the markup between a prompt and any response."""
        asked = [self._probe_message("user", _ASKED)]
        prompt = self._template.text_if_any(self._chat, asked, add_generation_prompt=True) or ""
        answered = (
            self._template.text_if_any(self._chat, [*asked, self._probe_message("assistant", _OTHER_RESPONSE)]) or ""
        )
        ending = _after(_ASKED, prompt)
        header = ending[: common_length(ending, _after(_ASKED, answered))].strip()
        start = self._template.start_token
        return start if prompt.startswith(start) else "", header if _MARKUP.search(header) else ""

    def _turn(self, index: int, text: str, omissions: Omissions, lost: set[Omission]) -> _Turn:
        """Finds response `index` in `text`, the conversation up to it, and adds what the template omits to `lost`."""
        chat = self._chat
        before = chat.messages[:index]
        start, after_prompt = self._start(index, text)
        hidden = omissions.hidden(index + 1, as_prompt=False)
        lost.update(missing_from(text[start:], chat.messages[index]))
        all_blocks = self._template.generation_blocks(chat, chat.messages[: index + 1])
        blocks = [(first, last) for first, last in all_blocks if last > start]
        in_history = {omission for omission in hidden if not omission.is_of_response}
        if before and in_history and (regained := in_history - omissions.hidden(index, as_prompt=True)):
            # Mistral's template shows the system prompt only until it is answered. The model must learn with it.
            prompt = self._text(before, add_generation_prompt=True)
            text = prompt + text[after_prompt:]
            start = len(prompt)
            blocks = []
            hidden -= regained
        lost.update(hidden)
        text, stop = self._with_stop(index, text, start)
        if not blocks:
            return _Turn(text, [(start, stop)], stop)
        # The blocks say what the model writes. They may take in the line break after the stop, or leave the stop out.
        end = len(text) - len(text[stop:].lstrip())
        spans = [(first, min(last, end)) for first, last in blocks if first < end] or [(start, stop)]
        if spans[-1][1] < stop:
            spans.append((spans[-1][1], stop))
        if spans[0][0] > start or len(spans) > 1:
            outside = missing_from("".join(text[first:last] for first, last in spans), chat.messages[index])
            lost.update(
                omission._replace(what=f"{omission.what} from its generation block") for omission in set(outside) - lost
            )
        return _Turn(text, spans, stop)

    def _start(self, index: int, text: str) -> tuple[int, int]:
        """Returns where response `index` starts in `text`, and where a prompt for it would end.

        The two differ if the template has no generation prompt, or one that the finished turn does not begin with.
        """
        before = self._chat.messages[:index]
        response = self._chat.messages[index]
        has_prompt = "add_generation_prompt" in self._template.source(self._chat)
        if before and has_prompt:
            prompt = self._text(before, add_generation_prompt=True)
            if text.startswith(prompt) and len(prompt) < len(text):
                return len(prompt), len(prompt)
        # The template may render earlier turns differently once they are answered, so only what follows is compared.
        marked = [*before[:-1], before[-1] | self._probe_message(before[-1]["role"], _ASKED)] if before else []
        tail = _after(_ASKED, self._template.text_if_any(self._chat, [*marked, response]) or "")
        if not tail or not text.endswith(tail):
            start = common_length(text, self._text([*before, self._probe_message("assistant", _OTHER_RESPONSE)]))
            return start, start
        offset = len(text) - len(tail)
        prompt = _after(_ASKED, self._template.text_if_any(self._chat, marked, add_generation_prompt=True) or "")
        if has_prompt and prompt and tail.startswith(prompt) and len(prompt) < len(tail):
            return offset + len(prompt), offset + len(prompt)
        start = common_length(
            tail, _after(_ASKED, self._text([*marked, self._probe_message("assistant", _OTHER_RESPONSE)]))
        )
        after_prompt = min(start, common_length(tail, prompt))
        if tail[after_prompt:start].isspace():  # Mistral's model writes the space before its answer
            start = after_prompt
        return offset + start, offset + after_prompt

    def _with_stop(self, index: int, text: str, start: int) -> tuple[str, int]:
        """Returns the text, with a stop token appended if it has none, and the end of that token."""
        closing = self._closing()
        if closing.up_to_stop:
            turn = text.removesuffix(closing.rest).rstrip()
            if len(turn) > start and turn.endswith((closing.up_to_stop.strip(), *self._template.special_tokens)):
                return text, len(turn)
        following = self._chat.messages[index + 1 : index + 2]
        is_call = "tool_calls" in self._chat.messages[index] or any(message["role"] == "tool" for message in following)
        text += self._next_speakers_mark("tool" if is_call else "user") or self._template.end_token
        return text, len(text)

    def _closing(self) -> _Closing:
        """Returns what the template prints after a last response, split at the stop token."""

        def find() -> _Closing:
            last = self._after_response(None)
            earlier = self._after_response("user") or ""
            if last is None:  # the template refuses the probe, so any special token will do
                return _Closing(self._template.end_token, "")
            marks = list(self._template.marks.finditer(last))
            # Phi-3's template closes the whole conversation with one more token, and Cohere's opens the next turn.
            shared = [mark for mark in marks if earlier.startswith(last[: mark.end()])] or marks
            stop = next(
                (mark for mark in shared if mark[0] == self._template.end_token), shared[-1] if shared else None
            )
            return _Closing(last[: stop.end()], last[stop.end() :]) if stop else _Closing("", last)

        return self._template.remembered(("closing", self._settings), find)

    def _next_speakers_mark(self, role: str) -> str:
        """Returns the token that opens a message from `role`, with any white space before it, or "" if none does."""

        def find() -> str:
            between = "" if self._closing().up_to_stop else self._after_response(role) or ""
            between = between.removeprefix(self._closing().rest)
            mark = self._template.marks.match(between, len(between) - len(between.lstrip()))
            return between[: mark.end()] if mark else ""

        return self._template.remembered(("mark", role, self._settings), find)

    def _after_response(self, next_role: str | None) -> str | None:
        """Returns what follows a response's content, up to the content of a next message from `next_role`."""
        messages = [self._probe_message("user", _ASKED), self._probe_message("assistant", _ANSWERED)]
        if next_role:
            messages.append(self._probe_message(next_role, _FOLLOWED))
        # Some templates insist on a system message, so the chat's own goes first.
        messages[:0] = [message for message in self._chat.messages[:1] if message["role"] == "system"]
        text = self._template.text_if_any(self._chat, messages) or ""
        return _after(_ANSWERED, text).partition(_FOLLOWED)[0] if _ANSWERED in text else None

    def _probe_message(self, role: str, word: str) -> Message:
        """Returns a probe message, in the form that the template has accepted for this chat."""
        return {"role": role, "content": [{"type": "text", "text": word}] if self._has_parts else word}

    def _text(self, messages: list[Message], add_generation_prompt: bool = False) -> str:
        return self._template.text(self._chat, messages, add_generation_prompt)


def _after(word: str, text: str) -> str:
    """Returns the text after the last `word`, or "" if the text lacks it."""
    _, found, rest = text.rpartition(word)
    return rest if found else ""


def common_length(one: Sequence[object], other: Sequence[object]) -> int:
    """Returns the length of the common prefix of two sequences."""
    differences = (at for at, (ours, theirs) in enumerate(zip(one, other, strict=False)) if ours != theirs)
    return next(differences, min(len(one), len(other)))
