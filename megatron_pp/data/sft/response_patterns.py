"""A fast path for finding the responses in a rendered chat.

Most templates put the same text around every conversation of one shape. So the responses are found once, in a
conversation of placeholders, and their locations are shifted by the lengths of each real chat's contents.
"""

import itertools
import re
from typing import NamedTuple

from megatron_pp.data.sft.chat_template import Span

_BLANK = "\ufdd3{}\ufdd3"  # a noncharacter, which no template holds
_ANY_BLANK = re.compile(_BLANK.format(r"\d+"))


class _Edge(NamedTuple):
    """A location in a rendered chat that does not depend on the lengths of its contents."""

    contents: int
    """The number of contents before it."""
    characters: int
    """The number of other characters before it."""


class Rendered(NamedTuple):
    """One document of a chat."""

    text: str
    spans: list[Span]
    """The ranges of characters that are trained on."""
    stops: list[int]
    """The end of each stop token, which is the token that ends a trained turn."""


def blanks(count: int) -> list[str]:
    """Returns the placeholder contents that a pattern is rendered with."""
    return [_BLANK.format(number) for number in range(count)]


class ChatPattern(NamedTuple):
    """The text that a template puts around the contents of any conversation of one shape, and its trained spans."""

    around: list[str]
    """The text before each content, and after the last."""
    added: str
    """The stop token that is appended if the template's text has none."""
    span_edges: list[_Edge]
    stops: list[_Edge]

    @staticmethod
    def of(rendered: Rendered, whole: str, count: int) -> "ChatPattern | None":
        """Returns the pattern of `count` placeholders that the template rendered as `whole`, or None if it has none."""
        found = list(_ANY_BLANK.finditer(whole))
        if [blank[0] for blank in found] != blanks(count) or not rendered.text.startswith(whole):
            return None

        def edge(at: int) -> _Edge:
            before = [len(blank[0]) for blank in found if blank.end() <= at]
            return _Edge(len(before), at - sum(before))

        span_edges = [edge(at) for at in itertools.chain(*rendered.spans)]
        stops = [edge(at) for at in rendered.stops]
        added = rendered.text[len(whole) :]
        return ChatPattern(_ANY_BLANK.split(whole), added, span_edges, stops)

    def match(self, whole: str, contents: list[str]) -> Rendered | None:
        """Returns the document of a chat, or None unless its text `whole` is exactly this pattern around `contents`."""
        if whole != "".join(itertools.chain(*zip(self.around, [*contents, ""], strict=True))):
            return None
        lengths = [0, *itertools.accumulate(map(len, contents))]
        edges = [lengths[edge.contents] + edge.characters for edge in self.span_edges]
        stops = [lengths[edge.contents] + edge.characters for edge in self.stops]
        return Rendered(whole + self.added, list(zip(edges[::2], edges[1::2], strict=True)), stops)
