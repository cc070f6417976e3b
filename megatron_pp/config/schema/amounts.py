"""Parses counts of tokens, lists of steps and lists of paths in the forms that people type, such as 300B."""

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Annotated, Any

from megatron_pp.config.schema.keys import Count, Spelling
from megatron_pp.errors import ConfigError
from megatron_pp.utils.urls import refused_value

_POWERS = {"": 0, "k": 3, "thousand": 3, "m": 6, "million": 6, "b": 9, "bn": 9, "g": 9, "billion": 9}
_POWERS |= {"t": 12, "trillion": 12}
# One comma alone may be a decimal mark, so only two or more are read as separators.
_AMOUNT = re.compile(r"(\d{1,3}(?:,\d{3}){2,}|(?:\d[\d_]*\.?\d*|\.\d+)(?:e\+?\d{1,2})?) *([a-z]*?) *(?:tokens)?")
_STEP_RANGE = re.compile(r" *(\d{1,18}) *(?:-|\.\.) *(\d{1,18}) *")
_LONGEST_RANGE = 100_000


def _read_tokens(value: Any, key: str) -> Any:
    if not isinstance(value, str):
        return value
    match = _AMOUNT.fullmatch(value.strip().lower())
    if match and match[2] in _POWERS:
        count = Decimal(match[1].replace(",", "")).scaleb(_POWERS[match[2]])
        if count == int(count):
            return int(count)
    problem = f"{key}={refused_value(value)} is not a whole number of tokens"
    raise ConfigError(problem, advice="write it as 300B, 1.5T, 20M, 1.5e12 or 4096")


def _read_steps(value: Any, key: str) -> Any:
    steps: list[Any] = []
    for item in _one_or_many(value, key):
        if isinstance(item, str) and (match := _STEP_RANGE.fullmatch(item)):
            item = range(int(match[1]), int(match[2]) + 1)
            if not 0 < len(item) <= _LONGEST_RANGE:
                raise ConfigError(
                    f"{key} has the range {match[0]}", advice=f"write FIRST-LAST, of up to {_LONGEST_RANGE:,} steps"
                )
        steps += item if isinstance(item, range) else [item]
    return steps


def _one_or_many(value: Any, key: str) -> Any:
    return value if isinstance(value, Sequence) and not isinstance(value, str) else [value]


Tokens = Annotated[Count, Spelling(_read_tokens)]
Steps = Annotated[list[Count], Spelling(_read_steps)]
Paths = Annotated[list[str], Spelling(_one_or_many)]
