"""Most templates put the same text around every conversation of one shape, so its responses need finding only once."""

import itertools
import re
from typing import NamedTuple

_BLANK = "\ufdd3{}\ufdd3"  # a noncharacter, which no template holds
_ANY_BLANK = re.compile(_BLANK.format(r"\d+"))

Span = tuple[int, int]


def blanks(count: int) -> list[str]:
    """Contents to render a pattern with."""
    return [_BLANK.format(number) for number in range(count)]


class ChatPattern(NamedTuple):
    around: list[str]
    """The text before each content, and after the last."""
    edges: list[tuple[int, int]]
    """Of the trained spans: how many contents come before each, and how many other characters."""

    @staticmethod
    def of(text: str, spans: list[Span], count: int) -> "ChatPattern | None":
        """From a conversation of `count` blanks. None where the edge of a span could depend on a content."""
        found = list(_ANY_BLANK.finditer(text))
        if [blank[0] for blank in found] != blanks(count) or {blank.end() for blank in found} & {it[1] for it in spans}:
            return None
        edges = []
        for edge in itertools.chain(*spans):
            before = [len(blank[0]) for blank in found if blank.end() <= edge]
            edges.append((len(before), edge - sum(before)))
        return ChatPattern(_ANY_BLANK.split(text), edges)

    def spans_in(self, text: str, contents: list[str]) -> list[Span] | None:
        """None unless `text` is exactly this pattern around `contents`."""
        if text != "".join(itertools.chain(*zip(self.around, [*contents, ""], strict=True))):
            return None
        lengths = [0, *itertools.accumulate(map(len, contents))]
        edges = [lengths[count] + others for count, others in self.edges]
        return list(zip(edges[::2], edges[1::2], strict=True))
