"""Most templates put the same text around every conversation of one shape, so its responses need finding only once."""

import itertools
import re
from typing import NamedTuple

from megatron_pp.data.sft.chat_template import Span

_BLANK = "\ufdd3{}\ufdd3"  # a noncharacter, which no template holds
_ANY_BLANK = re.compile(_BLANK.format(r"\d+"))

_Edge = tuple[int, int]
"""A place in a text: how many contents come before it, and how many other characters."""


class Rendered(NamedTuple):
    """One document of a chat."""

    text: str
    spans: list[Span]
    """The characters that are trained on."""
    stops: list[int]
    """Where each token that ends a trained turn ends."""


def blanks(count: int) -> list[str]:
    """Contents to render a pattern with."""
    return [_BLANK.format(number) for number in range(count)]


class ChatPattern(NamedTuple):
    around: list[str]
    """The text before each content, and after the last."""
    added: str
    """The stop that is added to the template's text, if that has none."""
    span_edges: list[_Edge]
    stops: list[_Edge]

    @staticmethod
    def of(rendered: Rendered, whole: str, count: int) -> "ChatPattern | None":
        """From a conversation of `count` blanks, which the template rendered as `whole`. None if it has no pattern."""
        found = list(_ANY_BLANK.finditer(whole))
        if [blank[0] for blank in found] != blanks(count) or not rendered.text.startswith(whole):
            return None

        def edge(at: int) -> _Edge:
            before = [len(blank[0]) for blank in found if blank.end() <= at]
            return len(before), at - sum(before)

        span_edges = [edge(at) for at in itertools.chain(*rendered.spans)]
        return ChatPattern(
            _ANY_BLANK.split(whole), rendered.text[len(whole) :], span_edges, [*map(edge, rendered.stops)]
        )

    def match(self, whole: str, contents: list[str]) -> Rendered | None:
        """None unless `whole` is exactly this pattern around `contents`."""
        if whole != "".join(itertools.chain(*zip(self.around, [*contents, ""], strict=True))):
            return None
        lengths = [0, *itertools.accumulate(map(len, contents))]
        edges = [lengths[count] + others for count, others in self.span_edges]
        stops = [lengths[count] + others for count, others in self.stops]
        return Rendered(whole + self.added, list(zip(edges[::2], edges[1::2], strict=True)), stops)
