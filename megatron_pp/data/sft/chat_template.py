"""Runs a tokenizer's Jinja chat template as transformers does, but on a fixed date."""

import datetime
import functools
import hashlib
import json
import re
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jinja2
import jinja2.meta
from jinja2 import nodes

from megatron_pp.data.readers.chat import NOT_VARIABLES, ROLES, SIDE_KEYS, Chat, Message
from megatron_pp.errors import DataError

OTHER_TEMPLATE = "put another template in the tokenizer's folder as chat_template.jinja"
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_ASKING = ("defined", "undefined", "none", "default", "d")
"""The Jinja tests and filters by which a template asks whether a variable was given."""
_CLOCK = "strftime_now"
_ANSWERS_KEPT = 4096

_Answer = TypeVar("_Answer")
Span = tuple[int, int]


class ChatTemplate:
    """The chat template of one tokenizer, with a cache of what has been found out about its behaviour."""

    def __init__(self, tokenizer: Any, date: datetime.date) -> None:
        """Takes a tokenizer of transformers, and the `date` that the template sees as today."""
        self._tokenizer = tokenizer
        self._answers: dict[Hashable, Any] = {}
        named = tokenizer.chat_template
        self._sources: list[str] = list(named.values()) if isinstance(named, dict) else [named]
        self._dated = {source: _with_fixed_clock(source, date) for source in self._sources}
        dates = [date.isoformat()] if any(_CLOCK in source for source in self._sources) else []
        self.fingerprint = json.dumps([named, tokenizer.special_tokens_map, *dates], sort_keys=True)
        self.digest = digest_of(self._sources)
        self.end_token: str = tokenizer.eos_token
        self.start_token: str = tokenizer.bos_token or ""
        added = getattr(tokenizer, "added_tokens_decoder", {}).values()
        self.special_tokens = (self.end_token, *(token.content for token in added if token.special))
        self._added_tokens = {self.end_token, *(token.content for token in added if token.content.strip())}

    @functools.cached_property
    def variables(self) -> tuple[str, ...]:
        """Returns the names that the template reads, which a record's field of the same name may therefore set."""
        names = {name for source in self._sources for name in _variables_in(source)}
        taken = {*NOT_VARIABLES, *SIDE_KEYS, *self._tokenizer.special_tokens_map, _CLOCK, "raise_exception"}
        return tuple(sorted(names - (taken - {"thinking"})))  # DeepSeek's switch has the name of a side field

    @functools.cached_property
    def marks(self) -> re.Pattern[str]:
        """Returns a pattern for any added token. Only such a token can end a turn, since a server stops at an id."""
        return re.compile("|".join(map(re.escape, sorted(self._added_tokens, key=len, reverse=True))))

    def remembered(self, question: Hashable, answer: Callable[[], _Answer]) -> _Answer:
        """Returns `answer()`, and caches it for the next chat that raises the same question about this template."""
        try:
            return self._answers[question]
        except KeyError:
            if len(self._answers) >= _ANSWERS_KEPT:
                self._answers = {}
            self._answers[question] = found = answer()
            return found

    def source(self, chat: Chat) -> str:
        """Returns the source of the template that applies to a chat. A tokenizer may have another for tools."""
        try:
            return self._tokenizer.get_chat_template(tools=chat.variables.get("tools"))
        except ValueError as error:
            raise DataError(
                f"{chat.where}: the tokenizer has no default chat template", advice=OTHER_TEMPLATE
            ) from error

    def text(self, chat: Chat, messages: list[Message], add_generation_prompt: bool = False) -> str:
        """Renders `messages` with the variables of `chat`."""
        return self._applied(chat, messages, tokenize=False, add_generation_prompt=add_generation_prompt)

    def text_if_any(self, chat: Chat, messages: list[Message], add_generation_prompt: bool = False) -> str | None:
        """Does the same as `text`, but returns None if the template fails on the messages."""
        try:
            return self.text(chat, messages, add_generation_prompt)
        except DataError:
            return None

    def generation_blocks(self, chat: Chat, messages: list[Message]) -> list[Span]:
        """Returns the characters that `{% generation %}` blocks enclose. Most templates have none."""
        source = self.source(chat)
        if not self.remembered(("has blocks", source), lambda: bool(_GENERATION_TAG.search(source))):
            return []
        from transformers.utils.chat_template_utils import render_jinja_template

        variables = self._tokenizer.special_tokens_map | chat.variables
        _, (spans,) = render_jinja_template(
            [messages], chat_template=self._dated[source], return_assistant_tokens_mask=True, **variables
        )
        return list(spans)

    def require_plain_encoding(self, chat: Chat, text: str) -> None:
        """Raises DataError if the tokenizer would spell out a control token that a message holds.

        Some tokenizers do that, and the rendered text cannot show it.
        """
        if not getattr(self._tokenizer, "sanitize_control_tokens", False):
            return
        plain = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        if plain != self._applied(chat, chat.messages, return_dict=False):
            raise DataError(
                f"{chat.where}: a message holds a control token, which this tokenizer would encode as ordinary text",
                advice="remove it, or turn off sanitize_control_tokens in tokenizer_config.json to train on the token",
            )

    def _applied(self, chat: Chat, messages: list[Message], **options: Any) -> Any:
        source = self._dated[self.source(chat)]
        try:
            return self._tokenizer.apply_chat_template(messages, chat_template=source, **options, **chat.variables)
        except Exception as error:  # a template is a program, and can raise anything
            raise DataError(
                f"{chat.where}: the tokenizer's chat template fails on this record ({error})",
                advice=f"fix the record, or {OTHER_TEMPLATE}",
            ) from error


def digest_of(sources: list[str]) -> str:
    """Returns a digest of templates. It ignores line endings, as Jinja does, since saving may change them."""
    return hashlib.sha256(json.dumps(sorted(source.splitlines() for source in sources)).encode()).hexdigest()[:32]


def require_known_roles(chat: Chat, template_source: str) -> None:
    """Raises DataError for a role that is not a usual one and that the template does not name.

    Many templates print any role, so a misspelt `assistant` would become a prompt and go untrained.
    """
    for number, message in enumerate(chat.messages, 1):
        role = message["role"]
        if role not in ROLES and f"'{role}'" not in template_source and f'"{role}"' not in template_source:
            raise DataError(
                f"{chat.where}, message {number}: unknown role {role!r:.40}",
                advice="use system, user, assistant, tool, or a role that the chat template names",
            )


def _with_fixed_clock(source: str, date: datetime.date) -> str:
    """Returns a template whose `strftime_now` prints `date`. It uses a macro, since transformers takes no function."""
    if _CLOCK not in source:
        return source
    codes = sorted(set(re.findall(r"(?<!\{)%-?[A-Za-z]", source)))
    replacements = "".join(
        f" | map('replace', {json.dumps(code)}, {json.dumps(date.strftime(code))})" for code in codes
    )
    body = f"format.split('%%'){replacements} | join('%')"
    return "{% macro " + _CLOCK + "(format) %}{{ " + body + " }}{% endmacro %}\n" + source


def _variables_in(source: str) -> set[str]:
    """Returns the variables that a template reads.

    One that it sets counts only if it also asks whether it was given.
    """
    environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
    plain = _GENERATION_TAG.sub(lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}", source)
    try:
        tree = environment.parse(plain)
        read = jinja2.meta.find_undeclared_variables(tree)
    except jinja2.TemplateError:  # rendering reports it, with the record
        return set()
    own = {name.name for name in tree.find_all(nodes.Name) if name.ctx == "store"}
    questions = [*tree.find_all(nodes.Test), *tree.find_all(nodes.Filter)]
    asked = {test.node.name for test in questions if test.name in _ASKING and isinstance(test.node, nodes.Name)}
    return read - (own - asked)
