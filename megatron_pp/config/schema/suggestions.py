"""Suggests what a mistyped name may have meant. It suggests nothing unless a known name is really alike."""

import difflib
from collections.abc import Collection

_LEAST_LIKENESS = 0.8
"""This lets a slip of a letter or two pass, but not two names that merely share a word."""
_MOST_SUGGESTIONS = 3


def did_you_mean(typed: str, known: Collection[str]) -> str | None:
    """Returns the question to ask about `typed`, or None if none of the `known` names is like it.

    Dotted names are compared by their last parts, so that a right name in the wrong section finds its home.
    """
    leaf = _leaf(typed)
    least = _LEAST_LIKENESS if len(leaf) > 2 else 1  # `mp` is no slip for `mtp`
    if misspelt := [name for name in known if _likeness(leaf, _leaf(name)) >= least]:
        closest = max(misspelt, key=lambda name: 3 * _likeness(leaf, _leaf(name)) + _likeness(typed.lower(), name))
        return f"did you mean {closest}?"
    longer = [name for name in known if f"_{leaf}_" in f"_{_leaf(name)}_"]  # as micro_batch_size is for batch_size
    return f"did you mean {' or '.join(longer)}?" if 0 < len(longer) <= _MOST_SUGGESTIONS else None


def _leaf(name: str) -> str:
    return name.lstrip("-").lower().replace("-", "_").rpartition(".")[2]


def _likeness(first: str, second: str) -> float:
    return difflib.SequenceMatcher(None, first, second).ratio()
